// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The licences under which Ferry accepts a Rust dependency.
//!
//! The `ferry` program is linked statically and distributed under BSD-2-Clause, so no dependency
//! may put the whole program under its own terms. That excludes the GPL and the LGPL.

use anyhow::{Context, Result, anyhow, ensure};
use spdx::{Expression, LicenseReq, ParseMode};

/// The SPDX identifiers of the allowed licences.
const ALLOWED: &[&str] = &[
    "0BSD",
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "BSL-1.0",
    "ISC",
    "MIT",
    // The MPL binds only the crate's own files. Ferry does not change them, and the `crates.txt`
    // that `ferry-licenses notices` writes tells where the crate's source is.
    "MPL-2.0",
    "Unicode-3.0",
    "Unlicense",
    "WTFPL",
    "Zlib",
];

/// Parses the `license` field of a crate's manifest.
pub(crate) fn parse(license: &str) -> Result<Expression> {
    // The lax mode accepts `MIT/Apache-2.0`, which older crates write for `MIT OR Apache-2.0`.
    Expression::parse_mode(license, ParseMode::LAX)
        .map_err(|error| anyhow!("'{license}' is not an SPDX expression: {}", error.reason))
}

/// Whether one licence in an expression is allowed. An exception (`WITH`) only grants more rights,
/// so it makes no difference.
pub(crate) fn is_allowed(requirement: &LicenseReq) -> bool {
    let id = requirement.license.id();
    id.is_some_and(|id| ALLOWED.contains(&id.name))
}

/// Fails unless a crate whose manifest has this `license` field can be used under allowed licences
/// alone.
pub(crate) fn check(license: Option<&str>) -> Result<()> {
    let license = license.context("its manifest has no `license` field")?;
    ensure!(
        parse(license)?.evaluate(is_allowed),
        "the licence '{license}' is not allowed"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_allowed_choice_of_licence_is_enough() {
        for license in [
            "MIT",
            "MIT/Apache-2.0",
            "GPL-2.0-only OR BSD-2-Clause",
            "Apache-2.0 WITH LLVM-exception",
            "(MIT OR Apache-2.0) AND Unicode-3.0",
        ] {
            assert!(check(Some(license)).is_ok(), "{license}");
        }
    }

    #[test]
    fn a_copyleft_unknown_or_missing_licence_is_refused() {
        for license in [
            "GPL-2.0-only",
            "LGPL-2.1-or-later",
            "MIT AND GPL-3.0-only",
            "GPL-2.0-only WITH Linux-syscall-note",
            "LicenseRef-proprietary",
            "free for all",
            "",
        ] {
            assert!(check(Some(license)).is_err(), "{license}");
        }
        assert!(check(None).is_err());
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The checks of `ferry doctor` that concern setup: which of the guests' files and the host's tools
//! exist, and whether the host can build the others. Nothing is changed.
//!
//! A *run* is one `ferry run`, which boots guests in QEMU. A *bundle* is a ready-built copy of
//! Ferry, as opposed to a checkout of its source. The *toolchain* is the Debian root file system
//! that has Ferry's compilers.

use crate::{
    kernel,
    roots::{self, Suite},
    sandbox::{Privilege, Users, has_namespaces},
    setup::Setup,
    subprocess::capture,
    toolchain,
};
use anyhow::Result;
use rustix::fs::{Access, access};
use std::{path::Path, process::Command};

/// One line of `ferry doctor`'s report. It is unrelated to the findings of `ferry run --check`.
pub enum Finding {
    /// The host has what the text names.
    Ok(String),
    /// Something is missing, but runs work. The text names what does not work.
    Note(String),
    /// No run can work. The text explains how to fix that.
    Lacks(String),
}

/// Reports on `subject`, which runs can do without. `consequence` is what follows if it is absent.
fn optional(is_present: bool, subject: &str, consequence: &str) -> Finding {
    if is_present {
        Finding::Ok(subject.into())
    } else {
        Finding::Note(format!("no {subject}: {consequence}"))
    }
}

/// Checks the privileges that `ferry exec`, `--package` and builds of kernels and modules need.
fn examine_privileges(setup: &Setup) -> Result<Vec<Finding>> {
    let tools = setup.host_tools()?;
    let namespaces = optional(
        has_namespaces(&tools),
        "namespaces",
        "`ferry exec` runs in a guest",
    );
    // Installing packages gives files to several users, which takes more privilege.
    let adding_packages = match Privilege::without_sudo(&tools, Users::Many) {
        Ok(_) => Finding::Ok("the privilege to add packages".into()),
        Err(reason) => Finding::Note(format!("--package needs sudo, since {reason}")),
    };
    Ok(vec![namespaces, adding_packages])
}

/// Whether `dir` is a writable directory, or could be created as one.
fn can_write(dir: &Path) -> bool {
    match dir.ancestors().find(|ancestor| ancestor.exists()) {
        Some(existing) => existing.is_dir() && access(existing, Access::WRITE_OK).is_ok(),
        None => false,
    }
}

fn examine_bundle(setup: &Setup) -> Result<Vec<Finding>> {
    let has_cache = setup.cache_path().is_ok_and(|cache| can_write(&cache));
    let mut findings = vec![
        Finding::Ok("a bundle, with all that a run needs".into()),
        optional(
            has_cache,
            "cache that can be written",
            "--package, --kernel and `ferry exec` need one; set FERRY_CACHE",
        ),
    ];
    findings.extend(examine_privileges(setup)?);
    Ok(findings)
}

/// Checks whether this host can make a toolchain in `cache`, as `scripts/check-host` decides.
fn examine_host(setup: &Setup, cache: &Path) -> Finding {
    let mut script = Command::new(setup.sources.join("scripts/check-host"));
    match capture(script.arg(cache)) {
        Ok(_) => Finding::Ok("a host that can set Ferry up".into()),
        Err(error) => Finding::Lacks(error.to_string().trim_start_matches("ferry: ").into()),
    }
}

fn examine_checkout(setup: &Setup) -> Result<Vec<Finding>> {
    const MADE_LATER: &str = "the first run makes it";
    let cache = setup.cache_path()?;
    let has_toolchain = toolchain::path(setup)?.is_dir();
    let toolchain = optional(has_toolchain, "toolchain", MADE_LATER);
    if !has_toolchain {
        // The other checks need the toolchain, and would make it, so they are left out.
        return Ok(vec![examine_host(setup, &cache), toolchain]);
    }

    let root_entry = roots::entry_name(setup, Suite::Trixie)?;
    let has_root = cache.join(root_entry).is_dir();
    let has_kernel = kernel::fetched_packages(setup)?.is_some();
    let mut findings = vec![
        toolchain,
        optional(has_root, "root for the guests", MADE_LATER),
        optional(has_kernel, "guest kernel", "the first run fetches it"),
    ];
    findings.extend(examine_privileges(setup)?);
    Ok(findings)
}

/// Returns the findings about the bundle or the checkout, in the order in which to print them.
pub fn examine(setup: &Setup) -> Result<Vec<Finding>> {
    if setup.bundle.is_some() {
        examine_bundle(setup)
    } else {
        examine_checkout(setup)
    }
}

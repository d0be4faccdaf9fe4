// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads `debian.lock`, which records the date and the package versions of the Debian that the
//! tests last passed with.

use anyhow::{Context, Result, ensure};
use std::{fs, path::Path};

/// The file's name at the top of the sources.
pub(crate) const NAME: &str = "debian.lock";
/// The only version of the file's format that is understood.
const FORMAT: &str = "1";

/// The contents of `debian.lock`, which are comments and `NAME=VALUE` lines.
pub(crate) struct LockFile {
    text: String,
}

impl LockFile {
    /// Reads the file in the directory `sources`.
    pub(crate) fn read(sources: &Path) -> Result<Self> {
        let text = fs::read_to_string(sources.join(NAME))
            .with_context(|| format!("cannot read {NAME}"))?;
        let lock_file = Self { text };
        let format = lock_file.get("format")?;
        ensure!(
            format == FORMAT,
            "{NAME} has format {format}, and this ferry reads {FORMAT}"
        );
        Ok(lock_file)
    }

    /// Returns the value of the line `name`, and fails if there is no such line.
    pub(crate) fn get(&self, name: &str) -> Result<&str> {
        let value = self
            .text
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
            .with_context(|| format!("{NAME} has no {name}"))?;
        Ok(value.trim())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_locked_kernel_is_of_the_series_that_ferry_is_written_for() {
        let lock_file = LockFile {
            text: include_str!("../../../debian.lock").into(),
        };
        let series_file = include_str!("../../../scripts/kernel-series");
        let series = series_file.lines().last().unwrap();
        assert_eq!(lock_file.get("format").unwrap(), FORMAT);
        let locked_version = lock_file.get("linux").unwrap();
        assert!(locked_version.starts_with(&format!("{series}.")));
    }
}

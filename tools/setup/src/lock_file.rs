// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `debian.lock`: the date and the versions of the Debian that the tests passed with.

use anyhow::{Context, Result, ensure};
use std::{fs, path::Path};

pub(crate) const NAME: &str = "debian.lock";
const FORMAT: &str = "1";

pub(crate) struct LockFile(String);

impl LockFile {
    pub(crate) fn read(sources: &Path) -> Result<Self> {
        let text = fs::read_to_string(sources.join(NAME));
        let lock = Self(text.with_context(|| format!("cannot read {NAME}"))?);
        let format = lock.get("format")?;
        ensure!(
            format == FORMAT,
            "{NAME} has format {format}, and this ferry reads {FORMAT}"
        );
        Ok(lock)
    }

    pub(crate) fn get(&self, name: &str) -> Result<&str> {
        let value = self
            .0
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        value
            .map(str::trim)
            .with_context(|| format!("{NAME} has no {name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_locked_kernel_is_of_the_series_that_ferry_is_written_for() {
        let lock = LockFile(include_str!("../../../debian.lock").into());
        let series = include_str!("../../../scripts/kernel-series")
            .lines()
            .last()
            .unwrap();
        assert_eq!(lock.get("format").unwrap(), FORMAT);
        assert!(
            lock.get("linux")
                .unwrap()
                .starts_with(&format!("{series}."))
        );
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A bundle's `manifest`, which says what the bundle was made of.

use crate::dpkg::Versions;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::{fs, path::Path};

pub(crate) const NAME: &str = "manifest";
pub(crate) const FORMAT: u64 = 1;

/// The other parts of a bundle's `lib/ferry`.
pub(crate) const HOST_TOOLS: &str = "host";
pub(crate) const KERNEL: &str = "kernel";
pub(crate) const PROVIDER: &str = "provider";
pub(crate) const ROOT_IMAGE: &str = "root.erofs";
pub(crate) const SOURCES: &str = "source";

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) format: u64,
    /// Ferry's own version.
    pub(crate) ferry: String,
    /// Differs between any two bundles that differ. It names what this one puts in the cache.
    pub(crate) id: String,
    /// The version of the kernel's packages.
    pub(crate) linux: String,
    /// A date, as the snapshot archive writes it, at which Debian had that kernel.
    pub(crate) date: String,
    /// The packages that built the bundle. Its programs for the host come from them.
    pub(crate) toolchain: Versions,
    /// The packages in the guests' root.
    pub(crate) guests: Versions,
}

impl Manifest {
    pub(crate) fn read(dir: &Path) -> Result<Self> {
        let file = dir.join(NAME);
        let cannot_read = || format!("cannot read {}", file.display());
        let text = fs::read(&file).with_context(cannot_read)?;
        let fields: serde_json::Value = serde_json::from_slice(&text).with_context(cannot_read)?;
        let format = &fields["format"];
        ensure!(
            format == FORMAT,
            "{} has format {format}, and this ferry reads format {FORMAT}; use the bundle's own ferry",
            file.display()
        );
        serde_json::from_value(fields).with_context(cannot_read)
    }

    pub(crate) fn write(&self, dir: &Path) -> Result<()> {
        Ok(fs::write(
            dir.join(NAME),
            serde_json::to_string_pretty(self)? + "\n",
        )?)
    }
}

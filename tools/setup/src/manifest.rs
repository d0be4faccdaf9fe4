// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The layout of a bundle's `lib/ferry`, and the `manifest` there, a JSON file that records what
//! the bundle was made from.
//!
//! A *bundle* is a ready-built copy of Ferry, as opposed to a checkout of its source. The
//! *toolchain* is the Debian root file system that has Ferry's compilers. A cache *entry* is a
//! directory in Ferry's cache, named by a *key*: a hash of the inputs that it is built from.

use crate::dpkg::Versions;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::{fs, path::Path};

/// The directory that has the files named below, relative to a bundle or to an installation's
/// prefix.
pub(crate) const BUNDLE_DIR: &str = "lib/ferry";
/// The manifest itself.
pub(crate) const NAME: &str = "manifest";
/// QEMU and the other programs that run on the host.
pub(crate) const HOST_TOOLS: &str = "host";
/// The guests' kernel and its modules.
pub(crate) const KERNEL: &str = "kernel";
/// `libferry`, the RoCE device's libibverbs provider, for the guests.
pub(crate) const PROVIDER: &str = "provider";
/// The guests' root file system. Such an image has the same name in a cache entry.
pub(crate) const ROOT_IMAGE: &str = "root.erofs";
/// The parts of Ferry's source from which a bundle builds what it does not have ready.
pub(crate) const SOURCES: &str = "source";

/// The version of the bundle's layout that this program writes, and the only one that it reads.
pub(crate) const FORMAT: u64 = 1;

/// The contents of a bundle's manifest.
#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// The version of the bundle's layout.
    pub(crate) format: u64,
    /// Ferry's own version.
    pub(crate) ferry: String,
    /// The key of the bundle's contents. It is part of the names of the bundle's cache entries.
    pub(crate) id: String,
    /// The version of the packages of Debian's kernel.
    pub(crate) linux: String,
    /// A date at which Debian had that kernel, in the form of the snapshot archive's URLs.
    pub(crate) date: String,
    /// The packages of the toolchain that built the bundle, and that its host programs come from.
    pub(crate) toolchain: Versions,
    /// The packages in the guests' root file system.
    pub(crate) guests: Versions,
}

impl Manifest {
    /// Reads the manifest in `dir`, a bundle's `lib/ferry`.
    pub(crate) fn read(dir: &Path) -> Result<Self> {
        let file = dir.join(NAME);
        let cannot_read = || format!("cannot read {}", file.display());
        let text = fs::read(&file).with_context(cannot_read)?;
        // The format is checked first, because another format may have other fields.
        let fields: serde_json::Value = serde_json::from_slice(&text).with_context(cannot_read)?;
        let format = &fields["format"];
        ensure!(
            format == FORMAT,
            "{} has format {format}, and this ferry reads format {FORMAT}; use the bundle's own ferry",
            file.display()
        );
        serde_json::from_value(fields).with_context(cannot_read)
    }

    /// Writes the manifest into `dir`, a bundle's `lib/ferry`.
    pub(crate) fn write(&self, dir: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        Ok(fs::write(dir.join(NAME), text)?)
    }
}

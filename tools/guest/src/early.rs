// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What init does in the initramfs.

use super::mounts;
use anyhow::{Context, Result};
use ferry_protocol::wire::INITRAMFS_MODULES;
use std::fs::{self, File};

/// Loads the modules that it takes to reach the guest's files, and makes those the root.
pub(super) fn leave_initramfs() -> Result<()> {
    let mut files = Vec::from_iter(
        fs::read_dir(INITRAMFS_MODULES)?
            .flatten()
            .map(|it| it.path()),
    );
    files.sort();
    for file in files {
        rustix::system::finit_module(File::open(&file)?, c"", 0)
            .with_context(|| format!("cannot load {}", file.display()))?;
        fs::remove_file(file)?;
    }
    mounts::make_root()
}

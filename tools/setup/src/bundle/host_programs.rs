// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Finds the files of the toolchain that a bundle needs to run QEMU and its other programs on any
//! host.
//!
//! The *toolchain* is the Debian root file system that has Ferry's compilers. A *bundle* is a
//! ready-built copy of Ferry, as opposed to a checkout of its source.

use crate::{
    host_tools::{self, HostTools, LIBRARY_DIR, LOADER},
    subprocess::capture,
};
use anyhow::{Result, ensure};
use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

const PROGRAMS: [&str; 8] = [
    HostTools::QEMU,
    HostTools::VIRTIOFSD,
    host_tools::BUBBLEWRAP,
    host_tools::CHROOT,
    host_tools::MKFS_EROFS,
    host_tools::BSDTAR,
    host_tools::FSCK_EROFS,
    host_tools::UNSHARE,
];

/// The firmware that QEMU loads for the guests' type of machine.
const FIRMWARE: [&str; 4] = [
    "usr/share/qemu/kvmvapic.bin",
    "usr/share/qemu/linuxboot_dma.bin",
    "usr/share/qemu/pvh.bin",
    "usr/share/qemu/qboot.rom",
];

/// Returns the shared libraries that `program` loads, relative to the toolchain.
fn libraries_of(tools: &HostTools, program: &str) -> Result<Vec<PathBuf>> {
    let listing = capture(tools.loader().args(["--list", program]))?;
    let mut libraries = Vec::new();
    for line in listing.lines() {
        // A library's line is `NAME => PATH (ADDRESS)`.
        let Some((name, location)) = line.trim().split_once(" => ") else {
            continue;
        };
        // Only the loader itself has a path as its name.
        if name.starts_with('/') {
            continue;
        }
        ensure!(
            location.starts_with(LIBRARY_DIR),
            "{program} takes {name} from outside the toolchain"
        );
        libraries.push(Path::new(LIBRARY_DIR).join(name));
    }
    Ok(libraries)
}

/// Returns the programs, their libraries and loader, and QEMU's firmware, relative to the
/// toolchain.
pub(super) fn needed_files(tools: &HostTools) -> Result<BTreeSet<PathBuf>> {
    let mut files: BTreeSet<PathBuf> = FIRMWARE.iter().map(PathBuf::from).collect();
    files.insert(LOADER.into());
    for program in PROGRAMS {
        files.insert(program.into());
        files.extend(libraries_of(tools, program)?);
    }
    Ok(files)
}

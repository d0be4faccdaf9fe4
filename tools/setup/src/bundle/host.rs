// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A bundle's programs for the host, with their libraries, their loader and their licences.

use super::copy_file;
use crate::{
    dpkg,
    host_tools::{self, HostTools, LIBRARIES, LOADER, output},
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
    host_tools::MAKE_IMAGE,
    host_tools::TAR,
    host_tools::UNPACK_IMAGE,
    host_tools::UNSHARE,
];
/// What QEMU loads for Ferry's machine.
const FIRMWARE: [&str; 4] = [
    "usr/share/qemu/kvmvapic.bin",
    "usr/share/qemu/linuxboot_dma.bin",
    "usr/share/qemu/pvh.bin",
    "usr/share/qemu/qboot.rom",
];

/// The libraries that `program` loads, relative to the prefix.
fn libraries(tools: &HostTools, program: &str) -> Result<Vec<PathBuf>> {
    let list = output(&mut tools.loader(&["--list", program]))?;
    let mut paths = Vec::new();
    // A line is `NAME => PATH (ADDRESS)`. The loader itself has a path for a name.
    for (name, rest) in list
        .lines()
        .filter_map(|line| line.trim().split_once(" => "))
    {
        if !name.starts_with('/') {
            ensure!(
                rest.starts_with(LIBRARIES),
                "{program} takes {name} from outside the toolchain"
            );
            paths.push(Path::new(LIBRARIES).join(name));
        }
    }
    Ok(paths)
}

pub(super) fn copy_tools(tools: &HostTools, to: &Path) -> Result<()> {
    let own = PROGRAMS.iter().chain(&FIRMWARE).chain([&LOADER]);
    let mut files = BTreeSet::from_iter(own.map(PathBuf::from));
    for program in PROGRAMS {
        files.extend(libraries(tools, program)?);
    }
    let paths = Vec::from_iter(files.iter().map(PathBuf::as_path));
    for package in dpkg::owners(tools.prefix(), &paths)? {
        files.insert(format!("usr/share/doc/{package}/copyright").into());
    }
    for file in files {
        copy_file(&tools.prefix().join(&file), &to.join(file))?;
    }
    Ok(())
}

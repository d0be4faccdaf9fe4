// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The versions of Debian's packages that this `ferry` uses.

use crate::{
    dpkg::{self, Versions},
    kernel,
    setup::Setup,
    toolchain,
};
use anyhow::Result;

/// What `debian.lock` calls each, and its package in the toolchain.
const TOOLS: [(&str, &str); 7] = [
    ("qemu", "qemu-system-x86"),
    ("virtiofsd", "virtiofsd"),
    ("rustc", "rustc"),
    ("bindgen", "bindgen"),
    ("gcc", "gcc-14"),
    ("clang", "clang-19"),
    ("rdma-core", "libibverbs1"),
];

/// Each name with its version. It sets nothing up, so what a checkout has yet to fetch is left out.
pub fn in_use(setup: &Setup) -> Result<Vec<(&'static str, String)>> {
    let mut versions = Vec::new();
    let tools = if let Some(bundle) = &setup.bundle {
        versions.push(("linux", bundle.manifest.linux.clone()));
        bundle.manifest.toolchain.clone()
    } else if toolchain::path(setup)?.is_dir() {
        versions.extend(kernel::fetched(setup)?.map(|it| ("linux", it.release.version)));
        dpkg::installed(&toolchain::path(setup)?)?
    } else {
        Versions::new()
    };
    for (name, package) in TOOLS {
        versions.extend(tools.get(package).map(|version| (name, version.clone())));
    }
    Ok(versions)
}

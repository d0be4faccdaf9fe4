// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The versions of Debian's packages that `ferry --version` prints.
//!
//! A *bundle* is a ready-built copy of Ferry, as opposed to a checkout of its source. The
//! *toolchain* is the Debian root file system that has Ferry's compilers.

use crate::{
    dpkg::{self, Versions},
    kernel,
    setup::Setup,
    toolchain,
};
use anyhow::Result;

/// The name that is printed for each tool, as in `debian.lock`, and its package in the toolchain.
const TOOLS: [(&str, &str); 7] = [
    ("qemu", "qemu-system-x86"),
    ("virtiofsd", "virtiofsd"),
    ("rustc", "rustc"),
    ("bindgen", "bindgen"),
    ("gcc", "gcc-14"),
    ("clang", "clang-19"),
    ("rdma-core", "libibverbs1"),
];

/// Returns the version of the packages of Debian's kernel, unless a checkout has yet to fetch them.
fn linux_version(setup: &Setup) -> Result<Option<String>> {
    if let Some(bundle) = &setup.bundle {
        return Ok(Some(bundle.manifest.linux.clone()));
    }
    let packages = kernel::fetched_packages(setup)?;
    Ok(packages.map(|packages| packages.release.version))
}

/// Returns the versions of the toolchain's packages, or none if a checkout has no toolchain yet.
fn toolchain_versions(setup: &Setup) -> Result<Versions> {
    if let Some(bundle) = &setup.bundle {
        return Ok(bundle.manifest.toolchain.clone());
    }
    let toolchain = toolchain::path(setup)?;
    if !toolchain.is_dir() {
        return Ok(Versions::new());
    }
    dpkg::installed_versions(&toolchain)
}

/// Returns the name and the version of the kernel and of each tool. Nothing is fetched or built, so
/// whatever a checkout does not have yet is left out.
pub fn in_use(setup: &Setup) -> Result<Vec<(&'static str, String)>> {
    let mut versions = Vec::new();
    if let Some(version) = linux_version(setup)? {
        versions.push(("linux", version));
    }
    let installed = toolchain_versions(setup)?;
    for (name, package) in TOOLS {
        if let Some(version) = installed.get(package) {
            versions.push((name, version.clone()));
        }
    }
    Ok(versions)
}

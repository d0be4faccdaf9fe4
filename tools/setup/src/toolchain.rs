// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The toolchain: the Debian root file system with rustc, clang and the other tools that build the
//! guests' kernels, their modules and their libibverbs provider.
//!
//! A checkout's toolchain is the one that built `ferry`. A bundle comes without one, and makes it
//! when it is first needed, by adding the compilers to a copy of the guests' root file system.
//!
//! A *bundle* is a ready-built copy of Ferry, as opposed to a checkout of its source. A *sandbox*
//! runs a command on the host with another directory as its `/`. A cache *entry* is a directory in
//! Ferry's cache, which is `~/.cache/ferry` by default.

use crate::{
    cache_entry::{create_once, ensure_free_space},
    dpkg,
    root_image::{self, RootImage},
    sandbox::Sandbox,
    setup::{COMPILERS_LIST, Setup},
};
use anyhow::{Context, Result};
use std::{
    fs,
    path::{Path, PathBuf},
};

/// The cache entry that is cargo's home directory, with the crates that cargo has downloaded.
pub(crate) const CARGO_ENTRY: &str = "cargo";
/// The directory of a sandbox in which cache entries are mounted, each under its own name.
pub(crate) const CACHE_MOUNT: &str = "/cache";
/// Where Ferry's sources are mounted in the sandboxes that need them.
pub(crate) const SOURCES_MOUNT: &str = "/src";
/// Where Ferry's `scripts` directory is mounted in every sandbox of the toolchain.
pub(crate) const SCRIPTS_MOUNT: &str = "/run/ferry/scripts";
/// The disk space for a bundle's toolchain, and for the kernel's packages, which are fetched next.
const GIB_FOR_TOOLCHAIN: u64 = 8;

/// Returns the toolchain's directory, which may not exist.
pub(crate) fn path(setup: &Setup) -> Result<PathBuf> {
    match setup.bundle_entry("toolchain") {
        Some(entry) => Ok(setup.cache_path()?.join(entry)),
        None => setup.checkout_toolchain_path(),
    }
}

/// Fills `dir` with the files of `guest_root` and the compilers.
fn add_compilers(setup: &Setup, guest_root: &RootImage, dir: &Path) -> Result<()> {
    ensure_free_space(setup.cache()?, GIB_FOR_TOOLCHAIN)?;
    let compilers = setup.read_package_list(COMPILERS_LIST)?;
    let image = dir.join("toolchain.erofs");
    guest_root.add_packages(setup, "the compilers", &compilers, &image)?;
    root_image::unpack(&setup.host_tools()?, &image, dir)?;
    Ok(fs::remove_file(image)?)
}

/// Returns the toolchain's directory, and makes the toolchain at first use.
pub(crate) fn prepare(setup: &Setup) -> Result<PathBuf> {
    let Some(guest_root) = RootImage::of_bundle(setup) else {
        return setup.checkout_toolchain();
    };
    // Creates the cache, and locks it against `ferry cache clean`.
    setup.cache()?;
    let path = path(setup)?;
    create_once(&path, |dir| add_compilers(setup, &guest_root, dir))
        .context("cannot add the compilers, which a bundle lacks")?;
    Ok(path)
}

/// Returns the version of the toolchain's rustc. A kernel and its modules need the same one.
pub(crate) fn rustc_version(setup: &Setup) -> Result<String> {
    let mut versions = dpkg::installed_versions(&prepare(setup)?)?;
    let version = versions.remove("rustc");
    version.context("the toolchain lacks rustc")
}

/// Returns the path of `scripts/NAME` in a sandbox of the toolchain.
pub(crate) fn script(name: &str) -> String {
    format!("{SCRIPTS_MOUNT}/{name}")
}

/// Returns a sandbox that has the toolchain as its `/`, and Ferry's scripts.
pub(crate) fn sandbox(setup: &Setup) -> Result<Sandbox> {
    let sandbox = setup.sandbox(&prepare(setup)?)?;
    Ok(sandbox.read_only(setup.sources.join("scripts"), SCRIPTS_MOUNT))
}

/// Returns a sandbox of the toolchain in which cargo keeps its downloads in the cache.
pub(crate) fn sandbox_for_cargo(setup: &Setup) -> Result<Sandbox> {
    let sandbox = sandbox(setup)?;
    let cargo_home = setup.cache()?.join(CARGO_ENTRY);
    fs::create_dir_all(&cargo_home)?;
    let mount_point = Path::new(CACHE_MOUNT).join(CARGO_ENTRY);
    Ok(sandbox
        .writable(cargo_home, &mount_point)
        .env("CARGO_HOME", &mount_point))
}

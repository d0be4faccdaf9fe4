// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The toolchain: the Debian root that has Rust, clang and all else that builds for the guests.
//!
//! A checkout's is the one that built `ferry`. A bundle has none, and makes one at first need by
//! adding the compilers to its guests' root.

use crate::{
    dpkg,
    entry::{made_once, need_space},
    root_image::{self, RootImage},
    sandbox::Sandbox,
    setup::{COMPILERS_LIST, Setup},
};
use anyhow::{Context, Result};
use std::{
    fs,
    path::{Path, PathBuf},
};

/// The entry of the cache that has the crates which cargo has downloaded.
pub(crate) const CARGO: &str = "cargo";
/// Where Ferry's sources are in a sandbox.
pub(crate) const SOURCES: &str = "/src";
/// Where Ferry's scripts are in every sandbox of the toolchain.
pub(crate) const SCRIPTS: &str = "/run/ferry/scripts";
/// GiB for a bundle's toolchain, and the kernel's packages that come next.
const SPACE: u64 = 8;

/// Where the toolchain's files are, whether they are there yet or not.
pub(crate) fn path(setup: &Setup) -> Result<PathBuf> {
    match setup.bundle_entry("toolchain") {
        Some(entry) => Ok(setup.cache_path()?.join(entry)),
        None => setup.checkout_toolchain_path(),
    }
}

/// The toolchain's files, made if need be.
pub(crate) fn files(setup: &Setup) -> Result<PathBuf> {
    let Some(guests) = RootImage::of_bundle(setup) else {
        return setup.checkout_toolchain();
    };
    let make = |dir: &Path| {
        need_space(setup.cache()?, SPACE)?;
        let image = dir.join("toolchain.erofs");
        guests.extend(
            setup,
            "the compilers",
            &setup.packages(COMPILERS_LIST)?,
            &image,
        )?;
        root_image::unpack(&setup.host_tools()?, &image, dir)?;
        Ok(fs::remove_file(image)?)
    };
    setup.cache()?;
    let path = path(setup)?;
    made_once(&path, make).context("cannot add the compilers, which a bundle lacks")?;
    Ok(path)
}

/// The version of the toolchain's Rust compiler, which a kernel and its modules must share.
pub(crate) fn rustc_version(setup: &Setup) -> Result<String> {
    dpkg::installed(&files(setup)?)?
        .remove("rustc")
        .context("the toolchain lacks rustc")
}

pub(crate) fn sandbox(setup: &Setup) -> Result<Sandbox> {
    Ok(setup
        .sandbox(&files(setup)?)?
        .read_only(setup.sources.join("scripts"), SCRIPTS))
}

/// Lets cargo in `sandbox` keep its downloads in the cache.
pub(crate) fn with_crates(setup: &Setup, sandbox: Sandbox) -> Result<Sandbox> {
    let crates = setup.cache()?.join(CARGO);
    fs::create_dir_all(&crates)?;
    Ok(sandbox
        .writable(crates, "/cache/cargo")
        .variable("CARGO_HOME", "/cache/cargo"))
}

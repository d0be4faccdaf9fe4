// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry prepare` and `ferry path`: the hidden subcommands with which the Makefile and the tests
//! build the parts of a run, and find them in the cache.
//!
//! A *run* is one `ferry run`, which boots guests in QEMU. The *toolchain* is the Debian root file
//! system that has Ferry's compilers.

use crate::{
    boot::BootKernel,
    guest_files::{GuestFiles, RootChoice},
    kernel::{FERRY_DRIVER, Kernel, KernelTree, Source},
    roots,
    setup::Setup,
    toolchain::{self, SOURCES_MOUNT},
};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use std::path::PathBuf;

/// Something whose path `ferry path` prints.
#[derive(Clone, Copy, ValueEnum)]
pub enum Place {
    /// The cache itself
    Cache,
    /// The Debian root that has the compilers
    Toolchain,
    /// The guests' root, as an erofs image
    RootImage,
    /// The guests' root, as a directory
    RootFiles,
}

/// Returns the path of `place`. A missing toolchain or root file system is made first.
pub fn path(setup: &Setup, place: Place) -> Result<PathBuf> {
    match place {
        Place::Cache => setup.cache_path(),
        Place::Toolchain => toolchain::prepare(setup),
        Place::RootImage => Ok(roots::default_root(setup)?.image),
        Place::RootFiles => roots::default_root(setup)?.unpacked(setup),
    }
}

/// Returns the whole source of the kernels that Ferry builds, and unpacks it at first use.
pub fn kernel_source(setup: &Setup) -> Result<PathBuf> {
    Ok(Source::prepare(setup)?.path)
}

/// Returns the build directory of `kernel`, against which modules are built.
pub fn kernel_tree(setup: &Setup, kernel: &Kernel, driver: &str) -> Result<PathBuf> {
    Ok(KernelTree::prepare(setup, kernel, Some(driver))?.objtree)
}

/// Runs make with `arguments` in the build directory of `kernel`, with the checkout at `/src`.
pub fn kbuild(setup: &Setup, kernel: &Kernel, arguments: &[String]) -> Result<()> {
    let tree = KernelTree::prepare(setup, kernel, None)?;
    let sandbox = tree.sandbox.clone().writable(&setup.sources, SOURCES_MOUNT);
    let status = tree.make(&sandbox)?.args(arguments).status()?;
    ensure!(status.success(), "make failed");
    Ok(())
}

/// Builds all that a run needs with the default root file system, `kernel` and `driver`.
pub fn run_parts(setup: &Setup, kernel: &Kernel, driver: &str) -> Result<()> {
    let needs_libferry = true;
    GuestFiles::prepare(setup, &RootChoice::default(), needs_libferry)?;
    BootKernel::prepare(setup, kernel, driver)?;
    Ok(())
}

/// Builds a `ferry.ko` for `kernel` that runs its KUnit suites when it is loaded.
pub fn kunit_module(setup: &Setup, kernel: &Kernel) -> Result<()> {
    KernelTree::prepare(setup, kernel, Some(FERRY_DRIVER))?.build_kunit_module()
}

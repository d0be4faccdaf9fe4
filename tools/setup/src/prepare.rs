// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry prepare` and `ferry path`, with which the Makefile and the tests make and find things.

use crate::{
    boot::BootKernel,
    guest_files::{GuestFiles, RootChoice},
    kernel::{self, Kernel, KernelTree},
    roots::{self, Suite},
    setup::Setup,
    toolchain::{self, SOURCES},
};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use std::path::PathBuf;

#[derive(Clone, Copy, ValueEnum)]
pub enum Place {
    Cache,
    Toolchain,
    /// The guests' root
    RootImage,
    /// The same as a directory
    RootFiles,
}

/// Makes what is at `place`, unless it is there.
pub fn path(setup: &Setup, place: Place) -> Result<PathBuf> {
    match place {
        Place::Cache => setup.cache_path(),
        Place::Toolchain => toolchain::files(setup),
        Place::RootImage => Ok(roots::of_suite(setup, Suite::Trixie)?.image),
        Place::RootFiles => roots::of_suite(setup, Suite::Trixie)?.files(setup),
    }
}

/// The whole source of the kernels that Ferry builds.
pub fn kernel_source(setup: &Setup) -> Result<PathBuf> {
    kernel::unpack_source(setup)
}

/// The directory of `kernel` that modules are built against.
pub fn kernel_tree(setup: &Setup, kernel: &Kernel, driver: &str) -> Result<PathBuf> {
    Ok(KernelTree::prepare(setup, kernel, driver)?.tree)
}

/// Runs make in the kernel's tree, with the checkout at `/src`.
pub fn kbuild(setup: &Setup, kernel: &Kernel, arguments: &[String]) -> Result<()> {
    let kernel = KernelTree::prepare(setup, kernel, "")?;
    let sandbox = kernel.sandbox.clone().writable(&setup.sources, SOURCES);
    ensure!(
        kernel.make(&sandbox)?.args(arguments).status()?.success(),
        "make failed"
    );
    Ok(())
}

/// Makes all that a run of the default root on `kernel` needs.
pub fn run_parts(setup: &Setup, kernel: &Kernel, driver: &str) -> Result<()> {
    GuestFiles::prepare(setup, &RootChoice::default(), true)?;
    BootKernel::prepare(setup, kernel, driver).map(drop)
}

/// Builds a `ferry.ko` that runs its KUnit suites when it is loaded.
pub fn kunit_module(setup: &Setup, kernel: &Kernel) -> Result<()> {
    KernelTree::prepare(setup, kernel, "ferry")?.kunit_module()
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry test-kernel`: builds the kernels that only the slow tests boot, such as those for arm64.
//!
//! These kernels live in the checkout's `build/kernels` and not in the cache, and make runs on them
//! at every call. The tests give such a directory to `--kernel`, like a kernel that a user has
//! built.
//!
//! The *fast* kernel is a small one that boots quickly, and the *debug* kernel adds KASAN, lockdep
//! and the like.

use crate::{
    cache_entry::lock,
    kernel::{Compiler, DEBUG_FRAGMENT, FAST_FRAGMENT, KernelBuild, Source, read_fragments},
    setup::Setup,
    toolchain::{self, SOURCES_MOUNT},
};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use std::{
    path::{Path, PathBuf},
    process::Stdio,
};

/// The directory of the checkout that has a build directory for each kernel.
const KERNELS_DIR: &str = "build/kernels";
/// Where `scripts/patches/check` applies Ferry's kernel patches to a copy of the kernel's source.
const PATCHED_SOURCE: &str = "build/kernels/patched.source";
const ARM64_FRAGMENT: &str = "scripts/configs/arm64.config";

/// A kernel that only the slow tests boot.
#[derive(Clone, Copy, ValueEnum)]
pub enum TestKernel {
    /// The debug kernel with control flow integrity, NFS, RDS, SRP and iSER
    Cfi,
    /// For arm64, with pages of 4 KiB
    #[value(name = "arm64-4k")]
    Arm64With4kPages,
    /// For arm64, with pages of 64 KiB
    #[value(name = "arm64-64k")]
    Arm64With64kPages,
    /// The fast kernel, from the source in build/kernels/patched.source
    Patched,
}

impl TestKernel {
    /// Returns the name of the kernel's build directory.
    fn name(self) -> &'static str {
        match self {
            Self::Cfi => "cfi",
            Self::Arm64With4kPages => "arm64-4k",
            Self::Arm64With64kPages => "arm64-64k",
            Self::Patched => "patched",
        }
    }

    fn fragments(self) -> &'static [&'static str] {
        match self {
            Self::Cfi => &[FAST_FRAGMENT, DEBUG_FRAGMENT, "scripts/configs/cfi.config"],
            Self::Arm64With4kPages => &[ARM64_FRAGMENT, "scripts/configs/arm64-4k.config"],
            Self::Arm64With64kPages => &[ARM64_FRAGMENT, "scripts/configs/arm64-64k.config"],
            Self::Patched => &[FAST_FRAGMENT],
        }
    }

    fn compiler(self) -> Compiler {
        match self {
            Self::Cfi => Compiler::Clang,
            Self::Arm64With4kPages | Self::Arm64With64kPages => Compiler::ClangForArm64,
            Self::Patched => Compiler::Gcc,
        }
    }

    fn srctree(self, setup: &Setup) -> Result<PathBuf> {
        match self {
            Self::Patched => Ok(setup.sources.join(PATCHED_SOURCE)),
            _ => Ok(Source::prepare(setup)?.path),
        }
    }
}

/// Configures `kernel` with its own settings and then `extra_settings`, and runs make on it.
///
/// Without `make_arguments`, make builds the kernel's image and its modules. The checkout is
/// writable at `/src`, so the arguments can also build Ferry's modules with `M=/src`.
pub fn build(
    setup: &Setup,
    kernel: TestKernel,
    extra_settings: &[String],
    make_arguments: &[String],
) -> Result<()> {
    ensure!(
        setup.bundle.is_none(),
        "the tests' kernels are built in a checkout"
    );
    for setting in extra_settings {
        ensure!(
            setting.starts_with("CONFIG_") && setting.contains('='),
            "'{setting}' is not a setting such as CONFIG_WERROR=y; make's arguments go after --"
        );
    }
    let mut settings = read_fragments(setup, kernel.fragments())?;
    settings.extend_from_slice(extra_settings);

    let srctree = kernel.srctree(setup)?;
    let relative_objtree = Path::new(KERNELS_DIR).join(kernel.name());
    let objtree = setup.sources.join(&relative_objtree);
    let _lock = lock(&objtree)?;
    let build = KernelBuild {
        name: kernel.name(),
        compiler: kernel.compiler(),
        settings: &settings,
        srctree: &srctree,
        objtree: &objtree,
        sandbox: toolchain::sandbox(setup)?.writable(&setup.sources, SOURCES_MOUNT),
        objtree_mount: Path::new(SOURCES_MOUNT).join(&relative_objtree),
    };
    build.configure()?;

    let mut make = build.make()?;
    make.arg("--silent").stdin(Stdio::null());
    if make_arguments.is_empty() {
        make.args(kernel.compiler().default_goals());
    } else {
        make.args(make_arguments);
    }
    let status = make.status()?;
    ensure!(status.success(), "make failed in {}", objtree.display());
    build.mark_complete()
}

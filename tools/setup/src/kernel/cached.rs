// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--kernel fast` and `--kernel debug`, which Ferry builds once and keeps in the cache.
//!
//! A kernel is built anew if its settings, its source or the version of rustc change.
//!
//! The *fast* kernel is a small one that boots quickly, and the *debug* kernel adds KASAN, lockdep
//! and the like. A cache *entry* is a directory in Ferry's cache, named by a *key*: a hash of the
//! inputs that it is built from.

use super::{
    Builder, KernelTree, LINUX_MOUNT,
    build::{Compiler, KernelBuild, read_fragments},
    build_dir,
    config::Config,
    source::Source,
};
use crate::{
    archive::KernelPackages,
    cache_entry::{key, lock, name_of},
    setup::Setup,
    subprocess::{Progress, run_step},
    toolchain::{self, CACHE_MOUNT},
};
use anyhow::Result;
use std::path::{Path, PathBuf};

/// The settings of the fast kernel.
pub(crate) const FAST_FRAGMENT: &str = ".config.fragment";
/// The settings that the debug kernel has beyond those of the fast kernel.
pub(crate) const DEBUG_FRAGMENT: &str = ".config.debug.fragment";
/// About how many lines make prints while it builds a kernel. Only the progress report uses the
/// number.
const BUILD_LINES: usize = 2100;

/// How one of the cached kernels is built.
#[derive(Clone, Copy)]
pub(super) struct Flavor {
    name: &'static str,
    fragments: &'static [&'static str],
    compiler: Compiler,
}

pub(super) const FAST: Flavor = Flavor {
    name: "fast",
    fragments: &[FAST_FRAGMENT],
    compiler: Compiler::Gcc,
};

pub(super) const DEBUG: Flavor = Flavor {
    name: "debug",
    fragments: &[FAST_FRAGMENT, DEBUG_FRAGMENT],
    // KASAN instruments Rust only in a kernel that clang builds.
    compiler: Compiler::Clang,
};

/// A kernel's cache entry, which is its build directory. The kernel may not be built yet.
struct Entry {
    name: String,
    path: PathBuf,
    flavor: Flavor,
    settings: Vec<String>,
}

impl Entry {
    fn locate(setup: &Setup, flavor: Flavor, source: &Source) -> Result<Self> {
        let settings = read_fragments(setup, flavor.fragments)?;
        let rustc_version = toolchain::rustc_version(setup)?;
        let inputs = settings.iter().chain([&source.version, &rustc_version]);
        let name = format!("kernel-{}-{}", flavor.name, key(inputs));
        Ok(Self {
            path: setup.cache_path()?.join(&name),
            name,
            flavor,
            settings,
        })
    }

    /// Returns the entry's path in a sandbox.
    fn mount_point(&self) -> PathBuf {
        Path::new(CACHE_MOUNT).join(&self.name)
    }

    /// Builds the kernel, or the remainder of an interrupted build, unless the kernel is complete.
    fn build_once(&self, setup: &Setup, source: &Source) -> Result<()> {
        if build_dir::is_complete(&self.path) {
            return Ok(());
        }
        let _lock = lock(&self.path)?;
        // Another process may have built the kernel while this one waited.
        if build_dir::is_complete(&self.path) {
            return Ok(());
        }

        let build = KernelBuild {
            name: self.flavor.name,
            compiler: self.flavor.compiler,
            settings: &self.settings,
            srctree: &source.path,
            objtree: &self.path,
            sandbox: toolchain::sandbox(setup)?.writable(&self.path, self.mount_point()),
            objtree_mount: self.mount_point(),
        };
        build.configure()?;

        let description = format!(
            "building the {} kernel in {}, once",
            self.flavor.name,
            self.path.display()
        );
        let mut make = build.make()?;
        make.args(self.flavor.compiler.default_goals());
        let progress = Progress::Lines(BUILD_LINES);
        run_step(&description, &mut make, &build.log(), progress)?;
        build.mark_complete()
    }
}

/// Returns the names of the cache entries of the fast and the debug kernel, and of their source.
pub(super) fn entry_names(setup: &Setup, packages: &KernelPackages) -> Result<Vec<String>> {
    let source = Source::locate(setup, packages)?;
    let mut names = vec![name_of(&source.path)];
    for flavor in [FAST, DEBUG] {
        names.push(Entry::locate(setup, flavor, &source)?.name);
    }
    Ok(names)
}

/// Returns the kernel of `flavor`, and builds it at first use.
pub(super) fn prepare(setup: &Setup, flavor: Flavor) -> Result<KernelTree<'_>> {
    let source = Source::prepare(setup)?;
    let entry = Entry::locate(setup, flavor, &source)?;
    entry.build_once(setup, &source)?;

    let sandbox = toolchain::sandbox(setup)?
        .read_only(&source.path, LINUX_MOUNT)
        .read_only(&entry.path, entry.mount_point());
    Ok(KernelTree {
        setup,
        builder: Builder::Ferry,
        name: flavor.name.into(),
        release: build_dir::release(&entry.path)?,
        config: Config::of_objtree(&entry.path)?,
        image: entry.path.join("vmlinux"),
        sandbox,
        objtree_mount: entry.mount_point(),
        objtree: entry.path,
        srctree: source.path,
        identity: entry.name,
    })
}

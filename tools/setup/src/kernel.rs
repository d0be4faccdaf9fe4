// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' kernel, as something to build modules against.
//!
//! It is Debian's binary kernel (`debian`), one that Ferry builds from source and keeps in the
//! cache (`cached`), or one that the user has built (`user`). Each of those three modules makes a
//! [`KernelTree`].
//!
//! The *toolchain* is the Debian root file system that has Ferry's compilers, and a *sandbox* runs
//! a command on the host with such a directory as its `/`. A cache *entry* is a directory in
//! Ferry's cache, named by a *key*: a hash of the inputs that it is built from.

mod build;
mod build_dir;
mod cached;
mod config;
mod debian;
mod source;
mod user;

pub(crate) use build::{Compiler, KernelBuild, read_fragments};
pub(crate) use cached::{DEBUG_FRAGMENT, FAST_FRAGMENT};
pub(crate) use config::BOOT_MODULES;
pub use config::Config;
pub(crate) use debian::{DebianKernel, fetch_symbols};
pub(crate) use source::Source;

use crate::{
    archive::KernelPackages, cache_entry::name_of, sandbox::Sandbox, setup::Setup, toolchain,
};
use anyhow::Result;
use std::{
    path::{Path, PathBuf},
    process::Command,
    thread,
};

/// Where the kernel's source is mounted in a sandbox.
pub(crate) const LINUX_MOUNT: &str = "/linux";
/// Where an out-of-tree module's source is mounted in a sandbox. This is Kbuild's `M=`.
pub(crate) const MODULE_SOURCE_MOUNT: &str = "/run/source";
/// Where an out-of-tree module's objects are written in a sandbox. This is Kbuild's `MO=`.
pub(crate) const MODULE_OUTPUT_MOUNT: &str = "/run/output";
/// The name of Ferry's own driver module.
pub(crate) const FERRY_DRIVER: &str = "ferry";

/// The value of the `--kernel` option.
#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    /// Debian's binary kernel.
    Debian,
    /// A small kernel that boots quickly, built from `.config.fragment`.
    Fast,
    /// The fast kernel with KASAN, lockdep and the other checkers of `.config.debug.fragment`.
    Debug,
    /// The build directory of a kernel that the user has built.
    Tree(PathBuf),
}

/// Who has built a [`KernelTree`].
pub(crate) enum Builder {
    Debian(DebianKernel),
    Ferry,
    User,
}

/// A kernel that has been built, and that modules can be built against.
pub(crate) struct KernelTree<'a> {
    pub(crate) setup: &'a Setup,
    pub(crate) builder: Builder,
    /// The name of the directory in which modules for this kernel are built.
    pub(crate) name: String,
    /// A text that changes whenever the kernel does. It is part of the key of each module's build.
    pub(crate) identity: String,
    /// The kernel's release, as `uname -r` prints it.
    pub(crate) release: String,
    pub(crate) config: Config,
    /// The file for QEMU's `-kernel` option.
    pub(crate) image: PathBuf,
    /// Kbuild's output directory, on the host.
    pub(crate) objtree: PathBuf,
    /// The kernel's source, on the host.
    pub(crate) srctree: PathBuf,
    /// A sandbox that has the kernel's compilers, `objtree` and `srctree`.
    pub(crate) sandbox: Sandbox,
    /// The path of `objtree` in `sandbox`.
    pub(crate) objtree_mount: PathBuf,
}

/// A file or directory that is part of the source of out-of-tree modules.
pub(crate) struct ModuleFile {
    pub(crate) host_path: PathBuf,
    /// The path that Kbuild sees, relative to `M=`.
    pub(crate) name: PathBuf,
}

/// Returns the packages of Debian's kernel, if they are in the cache already.
pub(crate) fn fetched_packages(setup: &Setup) -> Result<Option<KernelPackages>> {
    // The name of the packages' entry can depend on the mirror that the toolchain came from. So
    // looking for the entry could make a missing toolchain, which this function must not do.
    if !toolchain::path(setup)?.is_dir() {
        return Ok(None);
    }
    KernelPackages::locate(setup)
}

/// Returns prefixes of the names of the cache entries that `--kernel debian`, `fast` and `debug`
/// use.
pub(crate) fn used_cache_entries(setup: &Setup) -> Result<Vec<String>> {
    let Some(packages) = fetched_packages(setup)? else {
        // Until the kernel's release is known, any kernel in the cache may be the one that is
        // needed. A kernel takes long to build, so all of them count as used.
        let kinds = ["debs-", "debian-", "kernel-", "linux-"];
        return Ok(kinds.map(String::from).into());
    };
    let mut names = cached::entry_names(setup, &packages)?;
    names.push(debian::entry_name(setup, &packages)?);
    names.push(name_of(&packages.dir));
    Ok(names)
}

impl<'a> KernelTree<'a> {
    /// Fetches or builds whatever is missing of `kernel`.
    ///
    /// `driver` is the RDMA driver that the guests will load. A user's kernel is refused if its
    /// configuration does not suit that driver.
    pub(crate) fn prepare(setup: &'a Setup, kernel: &Kernel, driver: Option<&str>) -> Result<Self> {
        match kernel {
            Kernel::Debian => debian::prepare(setup),
            Kernel::Fast => cached::prepare(setup, cached::FAST),
            Kernel::Debug => cached::prepare(setup, cached::DEBUG),
            Kernel::Tree(objtree) => user::open(setup, objtree, driver),
        }
    }

    /// Returns the files that only Debian's kernel has, if this is Debian's kernel.
    pub(crate) fn debian(&self) -> Option<&DebianKernel> {
        match &self.builder {
            Builder::Debian(debian) => Some(debian),
            Builder::Ferry | Builder::User => None,
        }
    }

    /// Returns a command that runs make in the kernel's build directory. `sandbox` must be
    /// [`Self::sandbox`], with any further mounts.
    pub(crate) fn make(&self, sandbox: &Sandbox) -> Result<Command> {
        let mut make = sandbox.command("make")?;
        make.args(["--no-print-directory", &jobs_option()]);
        make.arg("-C").arg(&self.objtree_mount);
        if self.config.is_on("CC_IS_CLANG") {
            make.arg("LLVM=1");
        }
        // BTF for modules needs pahole, which the toolchain lacks, and a guest would spend time on
        // verifying it. So it is turned off.
        make.arg("CONFIG_DEBUG_INFO_BTF_MODULES=");
        // Kbuild is told the version of pahole that the kernel was configured with, since it cannot
        // ask pahole itself.
        let pahole_version = self.config.value("PAHOLE_VERSION");
        make.arg(format!("PAHOLE_VERSION={pahole_version}"));
        Ok(make)
    }

    /// Returns a command that runs make on the out-of-tree modules whose source is `files`. The
    /// objects go into the host's directory `output`.
    pub(crate) fn make_modules(&self, files: &[ModuleFile], output: &Path) -> Result<Command> {
        let mut sandbox = self.sandbox.clone().writable(output, MODULE_OUTPUT_MOUNT);
        for file in files {
            let mount_point = Path::new(MODULE_SOURCE_MOUNT).join(&file.name);
            sandbox = sandbox.read_only(&file.host_path, mount_point);
        }
        let mut make = self.make(&sandbox)?;
        make.arg(format!("M={MODULE_SOURCE_MOUNT}"));
        make.arg(format!("MO={MODULE_OUTPUT_MOUNT}"));
        Ok(make)
    }
}

/// Returns make's option for one job on each of the host's cores.
fn jobs_option() -> String {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    format!("-j{cores}")
}

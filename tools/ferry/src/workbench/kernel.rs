// SPDX-License-Identifier: GPL-2.0

//! The guests' kernel: Debian's, one that Ferry builds, or one that the user has built.

mod built;
mod config;
mod debian;
mod user;

pub(super) use built::unpack_source;
pub(crate) use config::BOOT_MODULES;
pub(super) use debian::fetch_symbols;

use super::{Sandbox, Workbench, archive::Packages};
use crate::cli::Kernel;
use anyhow::Result;
use config::Config;
use std::{
    path::{Path, PathBuf},
    process::Command,
};

/// Where Kbuild sees the source of a module outside the tree, and where it writes.
pub(super) const SOURCE: &str = "/run/source";
pub(super) const OUTPUT: &str = "/run/output";

/// A kernel that is ready to boot, and to have modules built for it.
pub(crate) struct GuestKernel<'a> {
    pub(super) bench: &'a Workbench,
    /// Names the directory of its modules.
    pub(super) name: String,
    /// Changes whenever the kernel does.
    pub(super) identity: String,
    /// What `uname -r` says.
    pub(super) release: String,
    pub(crate) config: Config,
    /// For QEMU.
    pub(crate) image: PathBuf,
    /// Kbuild's directory, and the source that goes with it.
    pub(super) tree: PathBuf,
    pub(super) source: PathBuf,
    /// The sandbox that Kbuild runs in, and its directory there.
    sandbox: Sandbox,
    pub(super) tree_inside: PathBuf,
    /// Only Debian's has this.
    pub(super) debian: Option<debian::Entry>,
}

/// The entries of the cache that the named kernels use, whether they are there yet or not.
pub(super) fn entries(bench: &Workbench) -> Result<Vec<PathBuf>> {
    let packages = Packages::locate(bench)?;
    let mut paths = built::entries(bench, packages.as_ref())?;
    paths.extend(packages.into_iter().flat_map(|it| [debian::place(bench, &it), it.dir]));
    Ok(paths)
}

/// Whether a run on Debian's kernel has nothing to fetch or unpack.
pub(super) fn has_default(bench: &Workbench) -> Result<bool> {
    Ok(Packages::locate(bench)?.is_some_and(|packages| debian::place(bench, &packages).exists()))
}

impl<'a> GuestKernel<'a> {
    /// Fetches or builds whatever is missing. `driver` is the module that the guests need, if any.
    pub(crate) fn prepare(bench: &'a Workbench, kernel: &Kernel, driver: &str) -> Result<Self> {
        match kernel {
            Kernel::Debian => debian::prepare(bench),
            Kernel::Fast => built::prepare(bench, built::FAST),
            Kernel::Debug => built::prepare(bench, built::DEBUG),
            Kernel::Tree(tree) => user::examine(bench, tree, driver),
        }
    }

    /// Runs `program` among the kernel's files and the compilers that go with them.
    pub(super) fn enter(&self, mounts: &Sandbox, program: &str) -> Command {
        let mut sandbox = self.sandbox.clone();
        self.bench.enter(&sandbox.add(&mounts.words()).words(), program)
    }

    /// Runs make in the tree.
    pub(super) fn make(&self, mounts: &Sandbox) -> Command {
        let mut make = self.enter(mounts, "make");
        make.args(["--no-print-directory", &jobs(), "-C"]).arg(&self.tree_inside);
        make.args(self.config.is_on("CC_IS_CLANG").then_some("LLVM=1"));
        // Describing a module's types takes pahole, and in a guest the time to check them.
        make.arg("CONFIG_DEBUG_INFO_BTF_MODULES=");
        make.arg(format!("PAHOLE_VERSION={}", self.config.value("PAHOLE_VERSION")));
        make
    }

    /// Runs make on the modules that `source` shows at [`SOURCE`], with their objects in `output`.
    pub(super) fn make_modules(&self, source: &Sandbox, output: &Path) -> Command {
        let mut make = self.make(source.clone().writable(output, OUTPUT));
        make.args([format!("M={SOURCE}"), format!("MO={OUTPUT}")]);
        make
    }

    /// The kernel with its symbols. Debian's is there only once [`fetch_symbols`] has run.
    pub(super) fn symbols(&self) -> PathBuf {
        self.debian.as_ref().map_or_else(|| self.tree.join("vmlinux"), debian::Entry::symbols)
    }
}

fn jobs() -> String {
    format!("-j{}", std::thread::available_parallelism().map_or(1, usize::from))
}

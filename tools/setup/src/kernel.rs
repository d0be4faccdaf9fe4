// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' kernel as something to build modules for: Debian's, one that Ferry builds, or one
//! that the user has built.

mod built;
mod config;
mod debian;
mod user;

pub(crate) use built::unpack_source;
pub(crate) use config::BOOT_MODULES;
pub use config::Config;
pub(crate) use debian::fetch_symbols;

use crate::{archive::Packages, sandbox::Sandbox, setup::Setup, toolchain};
use anyhow::Result;
use std::{
    path::{Path, PathBuf},
    process::Command,
};

/// Where Kbuild sees the source of a module outside the tree, and where it writes.
pub(crate) const SOURCE: &str = "/run/source";
pub(crate) const OUTPUT: &str = "/run/output";

/// What `--kernel` chooses.
#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    Debian,
    Fast,
    Debug,
    /// One that the user has built.
    Tree(PathBuf),
}

/// A kernel that is built, and ready to have modules built for it.
pub(crate) struct KernelTree<'a> {
    pub(crate) setup: &'a Setup,
    /// Names the directory of its modules.
    pub(crate) name: String,
    /// Changes whenever the kernel does.
    pub(crate) identity: String,
    /// What `uname -r` says.
    pub(crate) release: String,
    pub(crate) config: Config,
    /// For QEMU.
    pub(crate) image: PathBuf,
    /// Kbuild's directory, and the source that goes with it.
    pub(crate) tree: PathBuf,
    pub(crate) source: PathBuf,
    /// The sandbox that Kbuild runs in, and its directory there.
    pub(crate) sandbox: Sandbox,
    pub(crate) tree_inside: PathBuf,
    /// Only Debian's has this.
    pub(crate) debian: Option<debian::Entry>,
}

/// What has been fetched of Debian's kernel. Without a toolchain nothing tells.
pub(crate) fn fetched(setup: &Setup) -> Result<Option<Packages>> {
    if toolchain::path(setup)?.is_dir() {
        Packages::locate(setup)
    } else {
        Ok(None)
    }
}

/// What the names of the cache's entries begin with that the named kernels use.
pub(crate) fn entries(setup: &Setup) -> Result<Vec<String>> {
    // Until the release is known any kernel may be the one, and kernels are dear.
    let Some(packages) = fetched(setup)? else {
        return Ok(["debs-", "debian-", "kernel-", "linux-"]
            .map(String::from)
            .into());
    };
    let mut names = built::entries(setup, &packages)?;
    names.push(debian::entry(setup, &packages)?);
    names.extend(
        packages
            .dir
            .file_name()
            .map(|name| name.to_string_lossy().into()),
    );
    Ok(names)
}

impl<'a> KernelTree<'a> {
    /// Fetches or builds whatever is missing. `driver` is the module that the guests need, if any.
    pub(crate) fn prepare(setup: &'a Setup, kernel: &Kernel, driver: &str) -> Result<Self> {
        match kernel {
            Kernel::Debian => debian::prepare(setup),
            Kernel::Fast => built::prepare(setup, built::FAST),
            Kernel::Debug => built::prepare(setup, built::DEBUG),
            Kernel::Tree(tree) => user::examine(setup, tree, driver),
        }
    }

    /// Runs make in the tree. `sandbox` is the kernel's own, with more mounts.
    pub(crate) fn make(&self, sandbox: &Sandbox) -> Result<Command> {
        let mut make = sandbox.command("make")?;
        make.args(["--no-print-directory", &jobs(), "-C"])
            .arg(&self.tree_inside);
        make.args(self.config.is_on("CC_IS_CLANG").then_some("LLVM=1"));
        // Describing a module's types takes pahole, and in a guest the time to check them.
        make.arg("CONFIG_DEBUG_INFO_BTF_MODULES=");
        make.arg(format!(
            "PAHOLE_VERSION={}",
            self.config.value("PAHOLE_VERSION")
        ));
        Ok(make)
    }

    /// Runs make on the modules that `files` make up, with their objects in `output`. Each file is
    /// a path on the host, and the name that it has among the modules' sources.
    pub(crate) fn make_modules(
        &self,
        files: &[(PathBuf, PathBuf)],
        output: &Path,
    ) -> Result<Command> {
        let mut sandbox = self.sandbox.clone().writable(output, OUTPUT);
        for (path, name) in files {
            sandbox = sandbox.read_only(path, Path::new(SOURCE).join(name));
        }
        let mut make = self.make(&sandbox)?;
        make.args([format!("M={SOURCE}"), format!("MO={OUTPUT}")]);
        Ok(make)
    }
}

fn jobs() -> String {
    format!(
        "-j{}",
        std::thread::available_parallelism().map_or(1, usize::from)
    )
}

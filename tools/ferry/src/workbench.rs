// SPDX-License-Identifier: GPL-2.0

//! The checkout, the cache and the Debian root, and what is built in them for the guests.

mod analyzer;
mod kernel;
mod modules;
mod step;

pub(crate) use kernel::KernelTree;

use crate::cli::PrepareOptions;
use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock};
use sha2::{Digest, Sha256};
use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    process::Command,
};

const ROOT_SCRIPT: &str = "scripts/root";

pub(crate) struct Workbench {
    checkout: PathBuf,
    cache: PathBuf,
    pub(crate) root: PathBuf,
}

impl Workbench {
    /// Finds the checkout that this program was built in.
    pub(crate) fn find() -> Result<Self> {
        let program = std::env::current_exe()?;
        let checkout = (program.ancestors().find(|dir| dir.join(ROOT_SCRIPT).is_file()))
            .with_context(|| {
                format!("{} is not inside Ferry's checkout; link to it instead", program.display())
            })?;
        let ask = |what| -> Result<PathBuf> {
            let mut answer = Command::new(checkout.join(ROOT_SCRIPT)).arg(what).output()?.stdout;
            answer.pop();
            Ok(OsString::from_vec(answer).into())
        };
        let (cache, root) = (ask("cache")?, ask("path")?);
        ensure!(root.is_dir(), "the Debian root is missing: run make in {}", checkout.display());
        Ok(Self { checkout: checkout.into(), cache, root })
    }

    /// `libferry` and all that goes with it, as `make` has installed them for the guests.
    pub(crate) fn provider(&self) -> Result<PathBuf> {
        let files = self.checkout.join("build/provider/guest");
        ensure!(files.is_dir(), "libferry is missing: run make in {}", self.checkout.display());
        Ok(files)
    }

    /// Runs `program` in the root, after `bwrap`'s `options`. It dies with the calling thread.
    pub(crate) fn enter(&self, options: &[&dyn AsRef<OsStr>], program: &str) -> Command {
        let mut command = Command::new(self.checkout.join(ROOT_SCRIPT));
        command.args(["enter", "--unshare-net"]).args(options).args(["--", program]);
        command
    }
}

/// Waits until no one else is building `path`.
fn lock(path: &Path) -> Result<File> {
    let name = format!("{}.lock", path.display());
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let file = File::create(&name).with_context(|| format!("cannot write {name}"))?;
    if flock(&file, FlockOperation::NonBlockingLockExclusive).is_err() {
        say!("waiting for another ferry to finish with {}", path.display());
        flock(&file, FlockOperation::LockExclusive)?;
    }
    Ok(file)
}

/// A short name for whatever is made of `parts`.
fn key(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let hash = parts
        .into_iter()
        .fold(Sha256::new(), |hash, part| hash.chain_update(part).chain_update([0]));
    format!("{:.12x}", hash.finalize())
}

pub(crate) fn prepare(options: &PrepareOptions) -> Result<()> {
    let bench = Workbench::find()?;
    let tree = KernelTree::prepare(&bench, options.kernel)?;
    if !options.kbuild.is_empty() {
        ensure!(tree.make().args(&options.kbuild).status()?.success(), "make failed");
        return Ok(());
    }
    tree.modules()?;
    if options.kunit {
        tree.kunit_module()?;
    }
    if options.rust_analyzer {
        tree.write_rust_project()?;
    }
    if options.print {
        println!("{}", tree.path().display());
    }
    Ok(())
}

// SPDX-License-Identifier: GPL-2.0

//! Ferry's sources, the cache and the Debian root, and what is built in them for the guests.

mod analyzer;
pub(crate) mod cache;
pub(crate) mod doctor;
pub(crate) mod exec;
pub(crate) mod gdb;
mod kernel;
mod modules;
mod packages;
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
    process::{Command, Stdio},
};

const ROOT_SCRIPT: &str = "scripts/root";
/// Marks sources that `make install` has put in place.
const INSTALLED: &str = ".installed";

pub(crate) struct Workbench {
    /// The checkout, or the installed part of one.
    sources: PathBuf,
    /// Where the modules are built: in a checkout, or else in the cache.
    build: PathBuf,
    cache: PathBuf,
    pub(crate) root: PathBuf,
}

impl Workbench {
    /// Finds the sources that this program lies among. The cache may not exist yet.
    fn locate() -> Result<Self> {
        let program = std::env::current_exe()?;
        let sources = (program.ancestors().find(|dir| dir.join(ROOT_SCRIPT).is_file()))
            .with_context(|| {
                format!(
                    "{} is apart from Ferry's other files; link to it instead",
                    program.display()
                )
            })?;
        let ask = |what| -> Result<PathBuf> {
            let mut script = Command::new(sources.join(ROOT_SCRIPT));
            let mut answer = script.arg(what).stderr(Stdio::inherit()).output()?.stdout;
            answer.pop().context("cannot tell where the cache is")?;
            Ok(OsString::from_vec(answer).into())
        };
        let (cache, root, build) = (ask("cache")?, ask("path")?, ask("build")?);
        Ok(Self { sources: sources.into(), build, cache, root })
    }

    /// Also makes the Debian root, unless it is there.
    pub(crate) fn find() -> Result<Self> {
        let bench = Self::locate()?;
        if !bench.root.is_dir() {
            let made = bench.script().arg("make").stdout(std::io::stderr()).status()?.success();
            ensure!(made, "cannot make the Debian root; `ferry doctor` may tell why");
        }
        cache::hold(&bench.cache)?;
        Ok(bench)
    }

    fn script(&self) -> Command {
        Command::new(self.sources.join(ROOT_SCRIPT))
    }

    /// `libferry` and all that goes with it, as `make` has installed them for the guests.
    pub(crate) fn provider(&self) -> Result<PathBuf> {
        let installed = self.sources.join(INSTALLED).exists();
        let files = self.sources.join(if installed { "guest" } else { "build/provider/guest" });
        ensure!(files.is_dir(), "libferry is missing from {}: run make", files.display());
        Ok(files)
    }

    /// Runs `program` in the root, after `bwrap`'s `options`. It dies with the calling thread.
    pub(crate) fn enter(&self, options: &[&dyn AsRef<OsStr>], program: &str) -> Command {
        let mut command = self.script();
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

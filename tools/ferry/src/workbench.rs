// SPDX-License-Identifier: GPL-2.0

//! Ferry's sources, the cache and the Debian root, and what is built in them for the guests.

mod analyzer;
mod archive;
pub(crate) mod cache;
pub(crate) mod doctor;
pub(crate) mod exec;
mod files;
pub(crate) mod gdb;
mod image;
mod kernel;
mod libibverbs;
mod modules;
mod provider;
mod sandbox;
mod step;
pub(crate) mod user_module;

pub(crate) use files::GuestFiles;
pub(crate) use kernel::{BOOT_MODULES, GuestKernel};
pub(crate) use modules::Modules;
pub(crate) use sandbox::Sandbox;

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
const SERIES_FILE: &str = "scripts/kernel-series";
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
        let ask = |what| ask(sources, &[what])?.pop().context("cannot tell where the cache is");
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

    /// The kernel series that Ferry is written for.
    fn series(&self) -> Result<String> {
        let text = fs::read_to_string(self.sources.join(SERIES_FILE))?;
        Ok(text.lines().last().unwrap_or_default().into())
    }

    /// The version of one of the root's packages.
    fn version_of(&self, package: &str) -> Result<String> {
        let status = fs::read_to_string(self.root.join("var/lib/dpkg/status"))?;
        let entry =
            status.split("\n\n").find(|it| it.starts_with(&format!("Package: {package}\n")));
        let version =
            entry.and_then(|it| it.lines().find_map(|line| line.strip_prefix("Version: ")));
        Ok(version.with_context(|| format!("the Debian root lacks {package}"))?.into())
    }

    /// The host's files that say how to reach the network, each with its place in the root.
    fn network_files(&self) -> Result<Vec<(PathBuf, PathBuf)>> {
        let paths = ask(&self.sources, &["network_files"])?;
        Ok(paths.chunks_exact(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect())
    }

    /// Runs `program` in the root, after `bwrap`'s `options`. It dies with the calling thread.
    fn enter_online(&self, options: &[&dyn AsRef<OsStr>], program: &str) -> Command {
        let mut command = self.script();
        command.arg("enter").args(options).args(["--", program]);
        command
    }

    /// The same without a network.
    pub(crate) fn enter(&self, options: &[&dyn AsRef<OsStr>], program: &str) -> Command {
        self.enter_online(&[&[&"--unshare-net" as _], options].concat(), program)
    }
}

/// The paths that the root's script prints.
fn ask(sources: &Path, what: &[impl AsRef<OsStr>]) -> Result<Vec<PathBuf>> {
    let mut script = Command::new(sources.join(ROOT_SCRIPT));
    let answer = script.args(what).stderr(Stdio::inherit()).output()?.stdout;
    let lines = answer.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
    Ok(lines.map(|line| OsString::from_vec(line.into()).into()).collect())
}

/// Has `make` fill a directory that then becomes `path`, unless that is there.
fn made_once(path: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let _alone = (!path.exists()).then(|| lock(path)).transpose()?;
    if !path.exists() {
        let part = path.with_extension("part");
        let _ = fs::remove_dir_all(&part);
        fs::create_dir(&part).with_context(|| format!("cannot make {}", part.display()))?;
        make(&part).inspect_err(|_| drop(fs::remove_dir_all(&part)))?;
        fs::rename(part, path)?;
    }
    Ok(())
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
    if options.source {
        println!("{}", kernel::unpack_source(&bench)?.display());
        return Ok(());
    }
    let kernel = GuestKernel::prepare(&bench, &options.kernel.kernel, &options.driver)?;
    if !options.kbuild.is_empty() {
        let made = kernel.make(&Sandbox::default()).args(&options.kbuild).status()?.success();
        ensure!(made, "make failed");
        return Ok(());
    }
    kernel.modules(&options.driver)?;
    if options.kunit {
        kernel.kunit_module()?;
    }
    if options.rust_analyzer {
        kernel.write_rust_project()?;
    }
    if options.print {
        println!("{}", kernel.tree.display());
    }
    Ok(())
}

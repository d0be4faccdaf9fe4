// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Finds the checkout or bundle that this `ferry` belongs to, and its cache.
//!
//! A *bundle* is a ready-built copy of Ferry, as opposed to a checkout of its source. A cache
//! *entry* is a directory in Ferry's cache, which is `~/.cache/ferry` by default. The *toolchain*
//! is the Debian root file system that has Ferry's compilers.

use crate::{
    cache_entry::short_digest,
    host_tools::HostTools,
    manifest::{self, Manifest},
    sandbox::Sandbox,
};
use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock};
use sha2::{Digest, Sha256};
use std::{
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

/// The script that makes a checkout's toolchain. A directory that has it is a checkout.
const ROOT_SCRIPT: &str = "scripts/root";
const KERNEL_SERIES_FILE: &str = "scripts/kernel-series";
/// Lists the packages of the toolchain that build kernels, modules and `libferry`.
pub(crate) const COMPILERS_LIST: &str = "scripts/packages/compilers.txt";
/// Lists the other packages of a checkout's toolchain, such as QEMU, virtiofsd and the linters.
const TOOLS_LIST: &str = "scripts/packages/tools.txt";

/// The unpacked or installed bundle that this program is part of.
pub(crate) struct Bundle {
    /// The bundle's `lib/ferry` directory.
    pub(crate) dir: PathBuf,
    pub(crate) manifest: Manifest,
}

/// The cache, once this process has begun to use it.
struct OpenCache {
    path: PathBuf,
    /// A shared lock on the directory. `ferry cache clean` refuses to run while one is held.
    _lock: File,
}

/// The locations of Ferry's sources, of its bundle if there is one, and of its cache.
pub struct Setup {
    /// The top of the checkout, or of the bundle's copy of the sources.
    pub(crate) sources: PathBuf,
    /// `None` if the program runs from a checkout.
    pub(crate) bundle: Option<Bundle>,
    cache: OnceLock<OpenCache>,
}

impl Setup {
    /// Finds the bundle or the checkout that contains the running program. Nothing is written.
    pub fn locate() -> Result<Self> {
        let program = env::current_exe()?;

        // In a bundle the program is PREFIX/bin/ferry, so the prefix is two levels up.
        let prefix = program.ancestors().nth(2).unwrap_or(&program);
        let dir = prefix.join(manifest::BUNDLE_DIR);
        if dir.join(manifest::NAME).exists() {
            let manifest = Manifest::read(&dir)?;
            return Ok(Self {
                sources: dir.join(manifest::SOURCES),
                bundle: Some(Bundle { dir, manifest }),
                cache: OnceLock::new(),
            });
        }

        let is_checkout = |dir: &&Path| dir.join(ROOT_SCRIPT).is_file();
        let checkout = program.ancestors().find(is_checkout).with_context(|| {
            format!(
                "{} is apart from Ferry's other files; link to it instead",
                program.display()
            )
        })?;
        Ok(Self {
            sources: checkout.into(),
            bundle: None,
            cache: OnceLock::new(),
        })
    }

    /// Returns the path of the cache, which may not exist.
    pub(crate) fn cache_path(&self) -> Result<PathBuf> {
        let path = match env::var_os("FERRY_CACHE") {
            Some(path) if !path.is_empty() => PathBuf::from(path),
            _ => dirs::cache_dir()
                .context("there is no cache: set HOME or FERRY_CACHE")?
                .join("ferry"),
        };
        Ok(std::path::absolute(path)?)
    }

    /// Returns the path of the cache, and creates the directory if it is missing. The cache cannot
    /// be cleaned from then on until `self` is dropped.
    pub fn cache(&self) -> Result<&Path> {
        if let Some(cache) = self.cache.get() {
            return Ok(&cache.path);
        }
        let path = self.cache_path()?;
        let cannot_make = || {
            format!(
                "cannot make {}; FERRY_CACHE names another place",
                path.display()
            )
        };
        fs::create_dir_all(&path).with_context(cannot_make)?;
        let lock = File::open(&path).with_context(cannot_make)?;
        flock(&lock, FlockOperation::LockShared)?;
        let cache = self.cache.get_or_init(|| OpenCache { path, _lock: lock });
        Ok(&cache.path)
    }

    /// Returns the name, `KIND-ID`, of a cache entry that belongs to this very bundle. A checkout
    /// has no such entries.
    pub(crate) fn bundle_entry(&self, kind: &str) -> Option<String> {
        let bundle = self.bundle.as_ref()?;
        Some(format!("{kind}-{}", bundle.manifest.id))
    }

    /// Returns the directory in which modules and `libferry` are built. That is `build` in a
    /// checkout, and a cache entry for a bundle, because a bundle is never written.
    pub(crate) fn build_dir(&self) -> Result<PathBuf> {
        match self.bundle_entry("modules") {
            Some(entry) => Ok(self.cache()?.join(entry)),
            None => Ok(self.sources.join("build")),
        }
    }

    /// Returns the series of Linux that Ferry is written for, such as `7.3`.
    pub(crate) fn kernel_series(&self) -> Result<String> {
        let text = fs::read_to_string(self.sources.join(KERNEL_SERIES_FILE))?;
        Ok(text.lines().last().unwrap_or_default().into())
    }

    /// Returns the names of the Debian packages in `list`, a file in `scripts/packages`.
    pub(crate) fn read_package_list(&self, list: &str) -> Result<Vec<String>> {
        let text = fs::read_to_string(self.sources.join(list))?;
        let names = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty() && !line.starts_with('#'));
        Ok(names.map(String::from).collect())
    }

    /// Returns the path of a checkout's toolchain, which may not exist. `scripts/root` computes the
    /// same name, from a hash of the package lists.
    pub(crate) fn checkout_toolchain_path(&self) -> Result<PathBuf> {
        let mut hash = Sha256::new();
        for list in [COMPILERS_LIST, TOOLS_LIST] {
            hash.update(fs::read(self.sources.join(list))?);
        }
        let entry = format!("toolchain-{}", short_digest(hash));
        Ok(self.cache_path()?.join(entry))
    }

    /// Returns the path of a checkout's toolchain, and makes the toolchain if it is missing.
    ///
    /// This program was itself built in a toolchain, but the cache may have been cleaned or changed
    /// since.
    pub(crate) fn checkout_toolchain(&self) -> Result<PathBuf> {
        let path = self.checkout_toolchain_path()?;
        if !path.is_dir() {
            let status = Command::new(self.sources.join(ROOT_SCRIPT))
                .arg("toolchain")
                .env("FERRY_CACHE", self.cache_path()?)
                .stdout(io::stderr())
                .status()?;
            ensure!(status.success(), "cannot make the toolchain");
        }
        // Locks the cache, so that `ferry cache clean` cannot remove the toolchain while it is in
        // use.
        self.cache()?;
        Ok(path)
    }

    /// Returns QEMU, virtiofsd and the other programs that Ferry runs on the host.
    pub fn host_tools(&self) -> Result<HostTools> {
        let prefix = match &self.bundle {
            Some(bundle) => bundle.dir.join(manifest::HOST_TOOLS),
            None => self.checkout_toolchain()?,
        };
        Ok(HostTools::new(&prefix))
    }

    /// Returns a sandbox whose `/` is the directory `root`.
    pub(crate) fn sandbox(&self, root: &Path) -> Result<Sandbox> {
        Ok(Sandbox::new(self.host_tools()?, self.cache()?, root))
    }
}

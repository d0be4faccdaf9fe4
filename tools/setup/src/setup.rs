// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Where this `ferry` finds its files: in a checkout or in a bundle, and in the cache.

use crate::{
    host_tools::HostTools,
    manifest::{self, Manifest},
    sandbox::Sandbox,
};
use anyhow::{Context, Result, bail, ensure};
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

/// Makes a checkout's toolchain.
const ROOT_SCRIPT: &str = "scripts/root";
const SERIES_FILE: &str = "scripts/kernel-series";
pub(crate) const COMPILERS_LIST: &str = "scripts/packages/compilers.txt";
const TOOLS_LIST: &str = "scripts/packages/tools.txt";

pub(crate) struct Bundle {
    /// Its `lib/ferry`.
    pub(crate) dir: PathBuf,
    pub(crate) manifest: Manifest,
}

pub struct Setup {
    /// The checkout, or a bundle's copy of one.
    pub(crate) sources: PathBuf,
    pub(crate) bundle: Option<Bundle>,
    /// Once it is in use, with a lock that keeps `ferry cache clean` away.
    cache: OnceLock<(PathBuf, File)>,
}

impl Setup {
    /// Finds the bundle or the checkout that this program lies in. It makes nothing.
    pub fn locate() -> Result<Self> {
        let program = env::current_exe()?;
        let cache = OnceLock::new();
        let dir = program
            .ancestors()
            .nth(2)
            .unwrap_or(&program)
            .join("lib/ferry");
        if dir.join(manifest::NAME).exists() {
            let sources = dir.join(manifest::SOURCES);
            let bundle = Bundle {
                manifest: Manifest::read(&dir)?,
                dir,
            };
            return Ok(Self {
                sources,
                bundle: Some(bundle),
                cache,
            });
        }
        let Some(sources) = program
            .ancestors()
            .find(|dir| dir.join(ROOT_SCRIPT).is_file())
        else {
            bail!(
                "{} is apart from Ferry's other files; link to it instead",
                program.display()
            );
        };
        Ok(Self {
            sources: sources.into(),
            bundle: None,
            cache,
        })
    }

    /// Where the cache is, whether it exists or not.
    pub(crate) fn cache_path(&self) -> Result<PathBuf> {
        let chosen = env::var_os("FERRY_CACHE").filter(|path| !path.is_empty());
        let path = chosen
            .map(PathBuf::from)
            .or_else(|| Some(dirs::cache_dir()?.join("ferry")));
        Ok(std::path::absolute(
            path.context("there is no cache: set HOME or FERRY_CACHE")?,
        )?)
    }

    /// The cache, made if need be, and kept from being cleaned for as long as this process lives.
    pub fn cache(&self) -> Result<&Path> {
        if let Some((path, _)) = self.cache.get() {
            return Ok(path);
        }
        let path = self.cache_path()?;
        let dir = fs::create_dir_all(&path)
            .and_then(|()| File::open(&path))
            .with_context(|| {
                format!(
                    "cannot make {}; FERRY_CACHE names another place",
                    path.display()
                )
            })?;
        flock(&dir, FlockOperation::LockShared)?;
        Ok(&self.cache.get_or_init(|| (path, dir)).0)
    }

    /// The name that a bundle's entry of this `kind` has in the cache.
    pub(crate) fn bundle_entry(&self, kind: &str) -> Option<String> {
        Some(format!("{kind}-{}", self.bundle.as_ref()?.manifest.id))
    }

    /// Where modules are built. A bundle is never written.
    pub(crate) fn build_dir(&self) -> Result<PathBuf> {
        Ok(match self.bundle_entry("modules") {
            Some(name) => self.cache()?.join(name),
            None => self.sources.join("build"),
        })
    }

    /// The kernel series that Ferry is written for.
    pub(crate) fn series(&self) -> Result<String> {
        let text = fs::read_to_string(self.sources.join(SERIES_FILE))?;
        Ok(text.lines().last().unwrap_or_default().into())
    }

    /// The packages that a file in `scripts/packages` lists.
    pub(crate) fn packages(&self, list: &str) -> Result<Vec<String>> {
        let text = fs::read_to_string(self.sources.join(list))?;
        let lines = text.lines().map(str::trim);
        Ok(lines
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .map(String::from)
            .collect())
    }

    /// Where `scripts/root` puts a checkout's toolchain, whether it is there or not.
    pub(crate) fn checkout_toolchain_path(&self) -> Result<PathBuf> {
        let mut hash = Sha256::new();
        for list in [COMPILERS_LIST, TOOLS_LIST] {
            hash.update(fs::read(self.sources.join(list))?);
        }
        Ok(self
            .cache_path()?
            .join(format!("toolchain-{:.12x}", hash.finalize())))
    }

    /// A checkout's toolchain. It has built this program, but the cache may be another one by now.
    pub(crate) fn checkout_toolchain(&self) -> Result<PathBuf> {
        let path = self.checkout_toolchain_path()?;
        if !path.is_dir() {
            let mut script = Command::new(self.sources.join(ROOT_SCRIPT));
            script
                .arg("toolchain")
                .env("FERRY_CACHE", self.cache_path()?)
                .stdout(io::stderr());
            ensure!(script.status()?.success(), "cannot make the toolchain");
        }
        self.cache()?;
        Ok(path)
    }

    pub fn host_tools(&self) -> Result<HostTools> {
        Ok(HostTools::new(&match &self.bundle {
            Some(bundle) => bundle.dir.join(manifest::HOST_TOOLS),
            None => self.checkout_toolchain()?,
        }))
    }

    pub(crate) fn sandbox(&self, root: &Path) -> Result<Sandbox> {
        Ok(Sandbox::new(self.host_tools()?, self.cache()?, root))
    }
}

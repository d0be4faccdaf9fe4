// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The source tree from which Ferry builds kernels: Debian's, or one that the user names.
//!
//! A cache *entry* is a directory in Ferry's cache, named by a *key*: a hash of the inputs that it
//! is built from.

use super::LINUX_MOUNT;
use crate::{
    archive::{DEBS_MOUNT, KernelPackages, Part},
    cache_entry::{create_once, key},
    setup::Setup,
    subprocess::{Progress, run_step},
    toolchain,
};
use anyhow::{Context, Result};
use std::{
    env, fs,
    path::{Path, PathBuf},
};

/// The environment variable that names a source tree to build in place of Debian's.
const SOURCE_VARIABLE: &str = "FERRY_KERNEL_SOURCE";

/// A source tree of Linux.
pub(crate) struct Source {
    pub(crate) path: PathBuf,
    /// A text that tells this source from others. It is part of the key of each kernel built from
    /// it.
    pub(super) version: String,
}

impl Source {
    /// Returns the source that the user has named, if any.
    fn from_environment() -> Result<Option<Self>> {
        let Some(named_path) = env::var_os(SOURCE_VARIABLE) else {
            return Ok(None);
        };
        let path = fs::canonicalize(named_path)
            .ok()
            .filter(|path| path.join("Kconfig").is_file())
            .with_context(|| format!("{SOURCE_VARIABLE} does not name a kernel's source tree"))?;
        // The top Makefile begins with the kernel's version, so its text changes with each release.
        let makefile = fs::read_to_string(path.join("Makefile"))?;
        let version = format!("{} {makefile}", path.display());
        Ok(Some(Self { path, version }))
    }

    /// Returns the cache entry for the source in `packages`, which may not be unpacked yet.
    fn of_debian(setup: &Setup, packages: &KernelPackages) -> Result<Self> {
        let version = packages.release.version.clone();
        let entry = format!("linux-{}", key([&version]));
        let path = setup.cache_path()?.join(entry);
        Ok(Self { path, version })
    }

    /// Returns the source that [`Self::prepare`] would, without unpacking anything.
    pub(super) fn locate(setup: &Setup, packages: &KernelPackages) -> Result<Self> {
        match Self::from_environment()? {
            Some(source) => Ok(source),
            None => Self::of_debian(setup, packages),
        }
    }

    /// Returns the user's source, or else Debian's, which is fetched and unpacked at first use.
    pub(crate) fn prepare(setup: &Setup) -> Result<Self> {
        if let Some(source) = Self::from_environment()? {
            return Ok(source);
        }
        let packages = KernelPackages::fetch(setup)?;
        let source = Self::of_debian(setup, &packages)?;
        create_once(&source.path, |dir| unpack(setup, &packages, dir))?;
        Ok(source)
    }
}

/// Unpacks the whole of Debian's kernel source into `dir`.
fn unpack(setup: &Setup, packages: &KernelPackages, dir: &Path) -> Result<()> {
    let sandbox = toolchain::sandbox(setup)?
        .writable(dir, LINUX_MOUNT)
        .read_only(&packages.dir, DEBS_MOUNT);
    let deb = Path::new(DEBS_MOUNT).join(packages.file_name(Part::Source)?);
    let mut script = sandbox.command(&toolchain::script("unpack-kernel-source"))?;
    script.arg(deb).arg(LINUX_MOUNT);
    let description = format!("unpacking Linux {}", packages.release.version);
    let log = dir.with_extension("log");
    run_step(&description, &mut script, &log, Progress::Time)
}

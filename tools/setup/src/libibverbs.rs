// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Finds the libibverbs of a root file system: its file, its release of rdma-core, and where it
//! looks for providers.
//!
//! A provider uses a private ABI of libibverbs, so `libferry` is built for each release.
//!
//! An argument `root` is the directory that holds the root file system. `libferry` is the
//! libibverbs provider of Ferry's RoCE device.

use crate::{cache_entry::name_of, root_file::RootFile};
use anyhow::{Context, Result};
use std::{
    path::{Path, PathBuf},
    str,
};

const SONAME: &str = "libibverbs.so.1";
/// The directories in which the dynamic loader looks for a library that is not in `ld.so.cache`.
const DEFAULT_LIBRARY_DIRS: [&str; 6] = [
    "/usr/lib/x86_64-linux-gnu",
    "/lib/x86_64-linux-gnu",
    "/usr/lib64",
    "/lib64",
    "/usr/lib",
    "/lib",
];
const DEFAULT_CONFIG_DIR: &str = "/etc/libibverbs.d";
/// The text of `tools/provider/releases`. Apart from comments, each line begins with a release of
/// rdma-core that `libferry` supports.
const SUPPORTED_RELEASES: &str = include_str!("../../provider/releases");

/// The libibverbs of a root file system.
pub(crate) struct Libibverbs {
    /// The library's path on the host.
    pub(crate) host_path: PathBuf,
    /// The release of rdma-core, such as 56, if the library's name gives it.
    pub(crate) release: Option<u32>,
    /// The library's directory in the root file system.
    pub(crate) library_dir: PathBuf,
    /// The directory in the root file system whose `.driver` files name the providers to load.
    pub(crate) config_dir: PathBuf,
}

/// Returns the releases of rdma-core that `libferry` can be built for.
pub(crate) fn supported_releases() -> impl Iterator<Item = u32> {
    SUPPORTED_RELEASES
        .lines()
        .filter_map(|line| line.split(' ').next()?.parse().ok())
}

/// Returns the C strings in the contents of a `binary` file that are absolute paths ending in
/// `name`.
fn embedded_paths(binary: &[u8], name: &str) -> Vec<PathBuf> {
    binary
        .split(|&byte| byte == 0)
        .filter_map(|string| str::from_utf8(string).ok())
        .map(Path::new)
        .filter(|path| path.is_absolute() && path.ends_with(name))
        .map(Path::to_owned)
        .collect()
}

/// Returns the release in a file name of the form `libibverbs.so.1.ABI.RELEASE.PATCH`.
fn release_in_name(file_name: &str) -> Option<u32> {
    let numbers = file_name.strip_prefix("libibverbs.so.")?;
    numbers.split('.').nth(2)?.parse().ok()
}

impl Libibverbs {
    /// Finds the library that the dynamic loader of the directory `root` would load.
    pub(crate) fn find(root: &Path) -> Result<Self> {
        let mut candidates = match RootFile::read(root, Path::new("/etc/ld.so.cache")) {
            Ok(loader_cache) => embedded_paths(&loader_cache.contents, SONAME),
            Err(_) => Vec::new(),
        };
        candidates.extend(DEFAULT_LIBRARY_DIRS.map(|dir| Path::new(dir).join(SONAME)));
        candidates
            .iter()
            .find_map(|path| Self::read(root, path))
            .context("it has no libibverbs.so.1 where its loader looks; install rdma-core in it")
    }

    /// Reads the library at `path` in `root`, if there is one for x86-64.
    fn read(root: &Path, path: &Path) -> Option<Self> {
        let library = RootFile::read(root, path).ok()?;
        if !library.is_x86_64_elf() {
            return None;
        }
        // The path of the directory of `.driver` files is compiled into the library.
        let config_dirs = embedded_paths(&library.contents, "libibverbs.d");
        let config_dir = config_dirs.into_iter().next();
        Some(Self {
            release: release_in_name(&name_of(&library.host_path)),
            host_path: library.host_path,
            library_dir: path.parent()?.into(),
            config_dir: config_dir.unwrap_or(DEFAULT_CONFIG_DIR.into()),
        })
    }

    /// Returns the library's release of rdma-core, if `libferry` can be built for it.
    pub(crate) fn supported_release(&self) -> Option<u32> {
        supported_releases().find(|&release| Some(release) == self.release)
    }
}

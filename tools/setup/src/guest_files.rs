// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' userspace, as `--suite`, `--package` and `--root` choose it: a root file system, and
//! a `libferry` that the libibverbs in it can load.
//!
//! `libferry` is the libibverbs provider of Ferry's RoCE device. A cache *entry* is a directory in
//! Ferry's cache, which is `~/.cache/ferry` by default.

use crate::{
    libibverbs::Libibverbs,
    provider,
    root_image::RootImage,
    roots::{self, Suite},
    setup::Setup,
    user_root,
};
use anyhow::{Context, Result};
use ferry_protocol::wire::DEBIAN_LIBIBVERBS;
use std::path::{Path, PathBuf};

/// The options that choose the guests' root file system.
#[derive(Default)]
pub struct RootChoice<'a> {
    /// The release of Debian.
    pub suite: Suite,
    /// Debian packages to add to the root file system.
    pub packages: &'a [String],
    /// A directory or tar archive of the user's, which takes the place of Debian.
    pub path: Option<&'a Path>,
}

/// The guests' root file system, on the host.
pub enum GuestRoot {
    /// An erofs image, which a guest gets as a disk.
    Image(PathBuf),
    /// A directory, which a guest mounts through virtiofs.
    Directory(PathBuf),
}

/// A root file system for the guests, and the `libferry` that goes with it.
pub struct GuestFiles {
    /// The root file system.
    pub root: GuestRoot,
    /// The name of the cache entry of a root file system that is an image. The name is empty for a
    /// directory.
    cache_entry: String,
    /// Two directories in the root file system: that of libibverbs, and then that of its `.driver`
    /// files.
    pub libibverbs: [PathBuf; 2],
    /// A directory with `libferry`, its headers and its manual pages, laid out as they are
    /// installed. It is `None` if `libferry` cannot be built for this root file system.
    pub provider: Option<PathBuf>,
}

/// Builds `libferry` for `libibverbs`, whose source is in `rdma_core_source` or else is fetched.
///
/// Only the RoCE device needs `libferry`, so a failure is an error only with `needs_libferry`.
fn try_build_libferry(
    setup: &Setup,
    libibverbs: &Libibverbs,
    rdma_core_source: Option<&Path>,
    needs_libferry: bool,
) -> Result<Option<PathBuf>> {
    match provider::for_libibverbs(setup, libibverbs, rdma_core_source) {
        Ok(libferry) => Ok(Some(libferry)),
        Err(error) if needs_libferry => Err(error.context("the RoCE device needs libferry")),
        Err(error) => {
            // With an unsupported rdma-core the failure is expected, and not worth a message.
            if libibverbs.supported_release().is_some() {
                print_notice!("going on without libferry: {error:#}");
            }
            Ok(None)
        }
    }
}

impl GuestFiles {
    /// Builds whatever is missing of the files that `choice` asks for. `needs_libferry` is true if
    /// a guest has the RoCE device.
    pub fn prepare(setup: &Setup, choice: &RootChoice<'_>, needs_libferry: bool) -> Result<Self> {
        match choice.path {
            Some(path) => Self::of_user(setup, path, needs_libferry),
            None => Self::of_debian(setup, choice, needs_libferry),
        }
    }

    fn of_user(setup: &Setup, path: &Path, needs_libferry: bool) -> Result<Self> {
        let option = || format!("--root {}", path.display());
        let mut root = GuestRoot::Directory(path.into());
        let mut root_dir = path.to_owned();
        let mut cache_entry = String::new();
        if !path.is_dir() {
            let image = user_root::unpack_archive(setup, path).with_context(option)?;
            root_dir = image.unpacked(setup).with_context(option)?;
            root = GuestRoot::Image(image.image);
            cache_entry = image.entry;
        }

        let libibverbs = user_root::check(&root_dir).with_context(option)?;
        // A user's files have no source of rdma-core. With `None`, the source is fetched if
        // `libferry` has to be built for another release than Debian 13's.
        let provider = try_build_libferry(setup, &libibverbs, None, needs_libferry)?;
        Ok(Self {
            root,
            cache_entry,
            libibverbs: [libibverbs.library_dir, libibverbs.config_dir],
            provider,
        })
    }

    fn of_debian(setup: &Setup, choice: &RootChoice<'_>, needs_libferry: bool) -> Result<Self> {
        let base = roots::of_suite(setup, choice.suite)?;
        // Trixie, Debian 13, is the default suite.
        let provider = if choice.suite == Suite::Trixie {
            Some(provider::for_default_root(setup)?)
        } else {
            let root_dir = base.unpacked(setup)?;
            let libibverbs = Libibverbs::find(&root_dir)?;
            let source = root_dir.join(provider::RDMA_CORE_SOURCE);
            try_build_libferry(setup, &libibverbs, Some(&source), needs_libferry)?
        };
        let root = roots::with_packages(setup, base, choice.packages)?;
        Ok(Self {
            root: GuestRoot::Image(root.image),
            cache_entry: root.entry,
            libibverbs: DEBIAN_LIBIBVERBS.map(PathBuf::from),
            provider,
        })
    }

    /// Returns the root file system as a directory, for a sandbox on the host. An image is unpacked
    /// at first use.
    pub(crate) fn root_dir(&self, setup: &Setup) -> Result<PathBuf> {
        match &self.root {
            GuestRoot::Directory(path) => Ok(path.clone()),
            GuestRoot::Image(image) => {
                let root = RootImage {
                    image: image.clone(),
                    entry: self.cache_entry.clone(),
                };
                root.unpacked(setup)
            }
        }
    }
}

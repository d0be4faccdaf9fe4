// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' files, as the user's options choose them: a root, and the `libferry` that suits it.

use crate::{
    libibverbs::Libibverbs,
    provider,
    root_image::RootImage,
    roots::{self, Suite},
    setup::Setup,
    user_root,
};
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct RootChoice<'a> {
    pub suite: Suite,
    pub packages: &'a [String],
    /// The user's own directory or archive, in place of Debian.
    pub path: Option<&'a Path>,
}

pub enum GuestRoot {
    /// An erofs image.
    Image(PathBuf),
    Directory(PathBuf),
}

pub struct GuestFiles {
    pub root: GuestRoot,
    /// The image's entry in the cache.
    entry: String,
    /// In the root: libibverbs' directory, and that of the files which name providers.
    pub libibverbs: [PathBuf; 2],
    /// `libferry` and all that goes with it, laid out as it is installed.
    pub provider: Option<PathBuf>,
}

/// A root of the user's, with its libibverbs.
fn open_user_root(setup: &Setup, path: &Path) -> Result<(GuestRoot, String, Libibverbs)> {
    if path.is_dir() {
        return Ok((
            GuestRoot::Directory(path.into()),
            String::new(),
            user_root::examine(path)?,
        ));
    }
    let root = user_root::unpack(setup, path)?;
    let libibverbs = user_root::examine(&root.files(setup)?)?;
    Ok((GuestRoot::Image(root.image), root.entry, libibverbs))
}

/// Only the RoCE device needs `libferry`, so others go on without one.
fn unless_needed(
    provider: Result<PathBuf>,
    libibverbs: &Libibverbs,
    has_roce: bool,
) -> Result<Option<PathBuf>> {
    match provider {
        Ok(provider) => Ok(Some(provider)),
        Err(why) if has_roce => Err(why.context("the RoCE device needs libferry")),
        Err(why) => {
            if libibverbs.is_supported() {
                print_notice!("going on without libferry: {why:#}");
            }
            Ok(None)
        }
    }
}

impl GuestFiles {
    /// Makes whatever of the files is missing.
    pub fn prepare(setup: &Setup, choice: &RootChoice<'_>, has_roce: bool) -> Result<Self> {
        if let Some(path) = choice.path {
            let (root, entry, libibverbs) = open_user_root(setup, path)
                .with_context(|| format!("--root {}", path.display()))?;
            let provider = provider::for_library(setup, &libibverbs, None);
            let provider = unless_needed(provider, &libibverbs, has_roce)?;
            let libibverbs = [libibverbs.directory, libibverbs.drivers];
            return Ok(Self {
                root,
                entry,
                libibverbs,
                provider,
            });
        }

        let base = roots::of_suite(setup, choice.suite)?;
        let provider = if choice.suite == Suite::Trixie {
            Some(provider::own(setup)?)
        } else {
            let files = base.files(setup)?;
            let libibverbs = Libibverbs::find(&files)?;
            let source = files.join(provider::RDMA_CORE);
            let provider = provider::for_library(setup, &libibverbs, Some(&source));
            unless_needed(provider, &libibverbs, has_roce)?
        };
        let RootImage { image, entry } = roots::with_packages(setup, base, choice.packages)?;
        let libibverbs = ferry_protocol::wire::DEBIAN_LIBIBVERBS.map(PathBuf::from);
        Ok(Self {
            root: GuestRoot::Image(image),
            entry,
            libibverbs,
            provider,
        })
    }

    /// The root as a directory, for a command on the host.
    pub(crate) fn directory(&self, setup: &Setup) -> Result<PathBuf> {
        match &self.root {
            GuestRoot::Directory(path) => Ok(path.clone()),
            GuestRoot::Image(image) => RootImage {
                image: image.clone(),
                entry: self.entry.clone(),
            }
            .files(setup),
        }
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A Debian root as an erofs image, which keeps the owners of its files, whoever made it.

use crate::{
    entry::{made_once, need_space},
    host_tools::HostTools,
    manifest::ROOT_IMAGE,
    setup::Setup,
    step::{self, Progress},
};
use anyhow::Result;
use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

/// GiB for an image and its unpacked files, with room for packages.
const SPACE_TO_EXTEND: u64 = 3;

pub(crate) struct RootImage {
    pub(crate) image: PathBuf,
    /// Its entry in the cache. A bundle's image has one too, for its unpacked files.
    pub(crate) entry: String,
}

/// Sees to it that the cache's owner can read and remove every file, and that no one gains by one.
pub(crate) fn make_harmless(dir: &Path) -> Result<()> {
    let mode = fs::symlink_metadata(dir)?.permissions().mode();
    fs::set_permissions(dir, Permissions::from_mode(mode & 0o1777 | 0o700))?;
    // One level at a time, since a directory cannot be read before it has its new mode.
    for entry in WalkDir::new(dir).min_depth(1).max_depth(1) {
        let entry = entry?;
        let kind = entry.file_type();
        if kind.is_dir() {
            make_harmless(entry.path())?;
        } else if kind.is_file() {
            let mode = entry.metadata()?.permissions().mode();
            fs::set_permissions(entry.path(), Permissions::from_mode(mode & 0o777 | 0o600))?;
        } else if !kind.is_symlink() {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// Unpacks `image` into `dir` as the user's own files.
pub(crate) fn unpack(tools: &HostTools, image: &Path, dir: &Path) -> Result<()> {
    tools.unpack_image(image, dir, &["--no-preserve-owner", "--preserve-perms"])?;
    make_harmless(dir)
}

impl RootImage {
    /// The guests' root that a bundle brings.
    pub(crate) fn of_bundle(setup: &Setup) -> Option<Self> {
        let image = setup.bundle.as_ref()?.dir.join(ROOT_IMAGE);
        Some(Self {
            image,
            entry: setup.bundle_entry("root")?,
        })
    }

    /// Has `make` write the image that it is given the path of, unless the cache has `entry`.
    pub(crate) fn made_once(
        setup: &Setup,
        entry: String,
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Self> {
        let dir = setup.cache()?.join(&entry);
        made_once(&dir, |part| make(&part.join(ROOT_IMAGE)))?;
        Ok(Self {
            image: dir.join(ROOT_IMAGE),
            entry,
        })
    }

    /// Where [`Self::files`] puts them.
    pub(crate) fn files_path(cache: &Path, entry: &str) -> PathBuf {
        cache.join(entry).join("files")
    }

    /// The same files as a directory, for commands on the host. They are unpacked at first use.
    pub(crate) fn files(&self, setup: &Setup) -> Result<PathBuf> {
        let path = Self::files_path(setup.cache()?, &self.entry);
        made_once(&path, |dir| unpack(&setup.host_tools()?, &self.image, dir))?;
        Ok(path)
    }

    /// Writes an image that has `packages` too. `what` names them for the user.
    pub(crate) fn extend(
        &self,
        setup: &Setup,
        what: &str,
        packages: &[String],
        new: &Path,
    ) -> Result<()> {
        let dir = new.parent().unwrap_or(new);
        need_space(setup.cache()?, SPACE_TO_EXTEND)?;
        let mut sandbox = setup
            .sandbox(&dir.join("work"))?
            .changing_image(&self.image, new);
        if let Some(mirror) = crate::mirror::chosen()? {
            sandbox = sandbox.variable("FERRY_MIRROR", mirror);
        }
        let script = fs::read_to_string(setup.sources.join("scripts/add-packages"))?;
        let mut shell = sandbox.online(&setup.sources)?.command("sh")?;
        shell.args(["-c", &script, "add-packages"]).args(packages);
        let log = dir.with_extension("log");
        step::run(
            &format!("installing {what}"),
            &mut shell,
            &log,
            Progress::Time,
        )
    }
}

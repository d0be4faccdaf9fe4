// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A root file system as an erofs image.
//!
//! Root file systems, or *roots*, are kept as images because an image records the owners and modes
//! of its files, even though an unprivileged user owns the image itself.
//!
//! A cache *entry* is a directory in Ferry's cache, which is `~/.cache/ferry` by default. A
//! *bundle* is a ready-built copy of Ferry, as opposed to a checkout of its source.

use crate::{
    cache_entry::{create_once, ensure_free_space},
    host_tools::{HostTools, Owners},
    manifest::ROOT_IMAGE,
    mirror::{self, MIRROR_VARIABLE},
    setup::Setup,
    subprocess::{Progress, run_step},
};
use anyhow::Result;
use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

/// The subdirectory of a root's cache entry that has the image's files, unpacked.
pub(crate) const UNPACKED_DIR: &str = "files";
/// The disk space for a new image and its unpacked files, with room for the added packages.
const GIB_TO_ADD_PACKAGES: u64 = 3;

// The bits of a file's mode.
const PERMISSION_BITS: u32 = 0o777;
const STICKY: u32 = 0o1000;
const OWNER_READ_WRITE: u32 = 0o600;
const OWNER_ALL: u32 = 0o700;

/// A root file system in an erofs image.
pub(crate) struct RootImage {
    pub(crate) image: PathBuf,
    /// The name of the root's cache entry. A bundle's image lies in the bundle, and its entry has
    /// only the unpacked files.
    pub(crate) entry: String,
}

/// Makes the unpacked root `dir` safe to keep in the cache.
///
/// The set-user-id and set-group-id bits are cleared, and devices, FIFOs and sockets are removed.
/// The owner is given the right to read and to remove every file.
pub(crate) fn sanitize(dir: &Path) -> Result<()> {
    // The directory comes first, since it may not be readable until it has its new mode.
    let dir_mode = fs::symlink_metadata(dir)?.permissions().mode();
    let dir_mode = (dir_mode & (PERMISSION_BITS | STICKY)) | OWNER_ALL;
    fs::set_permissions(dir, Permissions::from_mode(dir_mode))?;

    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let file_type = entry.file_type()?;
        if file_type.is_dir() {
            sanitize(&entry.path())?;
        } else if file_type.is_file() {
            let mode = entry.metadata()?.permissions().mode();
            let mode = (mode & PERMISSION_BITS) | OWNER_READ_WRITE;
            fs::set_permissions(entry.path(), Permissions::from_mode(mode))?;
        } else if !file_type.is_symlink() {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// Unpacks `image` into `dir`, as files of the calling user.
pub(crate) fn unpack(tools: &HostTools, image: &Path, dir: &Path) -> Result<()> {
    tools.unpack_image(image, dir, Owners::Discard)?;
    sanitize(dir)
}

impl RootImage {
    /// Returns the guests' root that the bundle has, or `None` in a checkout.
    pub(crate) fn of_bundle(setup: &Setup) -> Option<Self> {
        Some(Self {
            image: setup.bundle.as_ref()?.dir.join(ROOT_IMAGE),
            entry: setup.bundle_entry("root")?,
        })
    }

    /// Returns the root in the cache entry named `entry`. If the entry is missing, `write_image` is
    /// called with the path at which to write the image.
    pub(crate) fn cached(
        setup: &Setup,
        entry: String,
        write_image: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Self> {
        let entry_path = setup.cache()?.join(&entry);
        create_once(&entry_path, |dir| write_image(&dir.join(ROOT_IMAGE)))?;
        Ok(Self {
            image: entry_path.join(ROOT_IMAGE),
            entry,
        })
    }

    /// Returns the root as a directory, for a sandbox on the host. It is unpacked at first use.
    pub(crate) fn unpacked(&self, setup: &Setup) -> Result<PathBuf> {
        let path = setup.cache()?.join(&self.entry).join(UNPACKED_DIR);
        create_once(&path, |dir| unpack(&setup.host_tools()?, &self.image, dir))?;
        Ok(path)
    }

    /// Writes `new_image`, a copy of this root in which apt has installed `packages`. `description`
    /// names the packages for the user.
    pub(crate) fn add_packages(
        &self,
        setup: &Setup,
        description: &str,
        packages: &[String],
        new_image: &Path,
    ) -> Result<()> {
        let dir = new_image.parent().unwrap_or(new_image);
        ensure_free_space(setup.cache()?, GIB_TO_ADD_PACKAGES)?;
        let mut sandbox = setup
            .sandbox(&dir.join("work"))?
            .editing_image(&self.image, new_image)
            .with_network(&setup.sources)?;
        if let Some(url) = mirror::chosen()? {
            sandbox = sandbox.env(MIRROR_VARIABLE, url);
        }

        // The script is passed as text, since a sandbox that edits an image has no mounts. The
        // argument after the text is the shell's `$0`.
        let script = fs::read_to_string(setup.sources.join("scripts/add-packages"))?;
        let mut shell = sandbox.command("sh")?;
        shell.args(["-c", &script, "add-packages"]).args(packages);
        let description = format!("installing {description}");
        let log = dir.with_extension("log");
        run_step(&description, &mut shell, &log, Progress::Time)
    }
}

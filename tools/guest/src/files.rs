// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! File operations that several parts of the guest's setup need.

use anyhow::{Context, Result};
use std::{
    fs::{self, Permissions},
    io,
    os::unix::{
        fs::{PermissionsExt, symlink},
        net::UnixListener,
    },
    path::{Path, PathBuf},
};

/// Returns the paths in a directory, sorted by name.
pub(crate) fn sorted_entries(dir: &str) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(dir)?.flatten();
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}

/// Creates the directories that lead to `path`.
pub(crate) fn create_parent_dirs(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(parent) => fs::create_dir_all(parent),
        None => Ok(()),
    }
}

/// Makes `link` a symbolic link to `target`, and replaces any file that is there, as `ln -sf` does.
pub(crate) fn force_symlink(target: &Path, link: &Path) -> Result<()> {
    let context = || format!("cannot make {}", link.display());
    let _ = fs::remove_file(link);
    create_parent_dirs(link).with_context(context)?;
    symlink(target, link).with_context(context)
}

/// Listens on a Unix socket to which every user of the guest can connect.
pub(crate) fn listen_for_all_users(path: &str) -> io::Result<UnixListener> {
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

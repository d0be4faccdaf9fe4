// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Copies files into a bundle, so that they suit any user and depend on nothing outside the bundle.
//!
//! A *bundle* is a ready-built copy of Ferry, as opposed to a checkout of its source.

use anyhow::{Context, Result};
use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};
use walkdir::{DirEntry, WalkDir};

/// The directories that cargo, cargo-fuzz and Python leave among the sources when run by hand.
const GENERATED_DIRS: [&str; 4] = ["target", "corpus", "artifacts", "__pycache__"];
const OWNER_CAN_EXECUTE: u32 = 0o100;

/// Copies a file, or the file that a link leads to. Every user can read the copy, and can execute
/// it if the owner can execute the original.
pub(super) fn copy_file(original: &Path, copy: &Path) -> Result<()> {
    fs::create_dir_all(copy.parent().unwrap_or(copy))?;
    fs::copy(original, copy).with_context(|| format!("cannot copy {}", original.display()))?;
    let is_executable = fs::metadata(original)?.permissions().mode() & OWNER_CAN_EXECUTE != 0;
    let mode = if is_executable { 0o755 } else { 0o644 };
    Ok(fs::set_permissions(copy, Permissions::from_mode(mode))?)
}

fn is_generated(entry: &DirEntry) -> bool {
    GENERATED_DIRS.iter().any(|name| entry.file_name() == *name)
}

/// Copies a file or a whole directory. A relative link stays a link. An absolute link, which leads
/// into Ferry's cache, is replaced by its file.
pub(super) fn copy_tree(original: &Path, copy: &Path) -> Result<()> {
    let entries = WalkDir::new(original).into_iter();
    for entry in entries.filter_entry(|entry| !is_generated(entry)) {
        let entry = entry?;
        // Depth 0 is `original` itself, which may be a file.
        let destination = match entry.depth() {
            0 => copy.into(),
            _ => copy.join(entry.path().strip_prefix(original)?),
        };
        match fs::read_link(entry.path()) {
            Ok(target) if target.is_relative() => symlink(target, destination)?,
            _ if entry.file_type().is_dir() => fs::create_dir_all(destination)?,
            _ => copy_file(entry.path(), &destination)?,
        }
    }
    Ok(())
}

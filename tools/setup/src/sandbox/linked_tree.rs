// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Imitates a bind mount, for a chroot in which nothing can be mounted.
//!
//! The original files are hard-linked into place, or copied if they are on another file system.
//! Afterwards, whatever the command has changed is carried back to the originals.

use anyhow::{Context, Result};
use std::{
    collections::BTreeMap,
    fs::{self, File, Metadata},
    io,
    os::unix::fs::{MetadataExt, lchown, symlink},
    path::{Path, PathBuf},
};
use walkdir::{DirEntry, WalkDir};

/// The parts of a file's metadata that change when the file is replaced or written.
#[derive(PartialEq)]
struct FileState {
    inode: u64,
    size: u64,
    mode: u32,
    mtime: i64,
    mtime_nsec: i64,
}

impl FileState {
    fn of(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            size: metadata.size(),
            mode: metadata.mode(),
            mtime: metadata.mtime(),
            mtime_nsec: metadata.mtime_nsec(),
        }
    }
}

/// Clears `destination` for the file with `metadata`. Returns `false`, and removes nothing, if the
/// destination is that very file already, or if both are directories.
fn make_room(destination: &Path, metadata: &Metadata) -> io::Result<bool> {
    let Ok(existing) = fs::symlink_metadata(destination) else {
        return Ok(true);
    };
    let is_same_file = existing.dev() == metadata.dev() && existing.ino() == metadata.ino();
    if is_same_file || (existing.is_dir() && metadata.is_dir()) {
        return Ok(false);
    }
    if existing.is_dir() {
        fs::remove_dir_all(destination)?;
    } else {
        fs::remove_file(destination)?;
    }
    Ok(true)
}

/// Puts the file or symbolic link `source`, which has `metadata`, at `destination`. For a directory
/// it creates an empty one.
fn link_or_copy(source: &Path, metadata: &Metadata, destination: &Path) -> io::Result<()> {
    let is_needed = make_room(destination, metadata)?;
    if !is_needed {
        return Ok(());
    }

    if metadata.is_dir() {
        fs::create_dir(destination)?;
        fs::set_permissions(destination, metadata.permissions())?;
    } else if metadata.is_symlink() {
        symlink(fs::read_link(source)?, destination)?;
    } else {
        let linked = fs::hard_link(source, destination);
        // A socket or a device that cannot be linked cannot be copied either, and is left out.
        if linked.is_ok() || !metadata.is_file() {
            return Ok(());
        }
        fs::copy(source, destination)?;
        // make and cargo decide by the modification time what to build again, so the copy gets the
        // original's.
        File::open(destination)?.set_modified(metadata.modified()?)?;
    }
    lchown(destination, Some(metadata.uid()), Some(metadata.gid()))
}

/// Joins `relative` to `top`. Unlike [`Path::join`], it adds no slash for an empty path, since
/// `top` may be a file.
fn join(top: &Path, relative: &Path) -> PathBuf {
    if relative.as_os_str().is_empty() {
        top.into()
    } else {
        top.join(relative)
    }
}

/// A copy of a file or directory, made of hard links where possible.
pub(super) struct LinkedTree {
    original: PathBuf,
    copy: PathBuf,
    /// The state of each file in the copy when the copy was made, by its path relative to the copy.
    initial_states: BTreeMap<PathBuf, FileState>,
}

impl LinkedTree {
    /// Makes `copy` from `original`. The paths `hidden` below `copy` are left out, with all that
    /// they would contain.
    pub(super) fn create(original: &Path, copy: &Path, hidden: &[PathBuf]) -> Result<Self> {
        let mut tree = Self {
            original: original.canonicalize()?,
            copy: copy.into(),
            initial_states: BTreeMap::new(),
        };
        fs::create_dir_all(copy.parent().unwrap_or(copy))?;

        let mut entries = WalkDir::new(&tree.original).into_iter();
        while let Some(entry) = entries.next() {
            let result = match entry {
                Ok(entry) if tree.is_left_out(&entry, hidden) => {
                    if entry.file_type().is_dir() && entry.depth() > 0 {
                        entries.skip_current_dir();
                    }
                    continue;
                }
                Ok(entry) => tree.add(&entry),
                Err(error) => Err(error.into()),
            };
            match result {
                // Another build is at work in the original, and has just removed the file, so the
                // copy does without it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                _ => result.with_context(|| format!("cannot copy {}", tree.original.display()))?,
            }
        }
        Ok(tree)
    }

    /// Returns the path of `entry`, a file of the original, relative to the original.
    fn relative_path<'a>(&self, entry: &'a DirEntry) -> &'a Path {
        let path = entry.path();
        path.strip_prefix(&self.original).unwrap_or(path)
    }

    /// Whether `entry`, a file of the original, must not be in the copy.
    fn is_left_out(&self, entry: &DirEntry, hidden: &[PathBuf]) -> bool {
        let destination = join(&self.copy, self.relative_path(entry));
        let is_hidden = entry.depth() > 0 && hidden.contains(&destination);
        // The copy is made in Ferry's cache, which may lie inside a checkout that is being copied.
        // The copy must not be copied into itself.
        let contains_copy = self.copy.starts_with(entry.path());
        is_hidden || contains_copy
    }

    /// Puts `entry`, a file of the original, into the copy.
    fn add(&mut self, entry: &DirEntry) -> io::Result<()> {
        let relative_path = self.relative_path(entry);
        let destination = join(&self.copy, relative_path);
        link_or_copy(entry.path(), &entry.metadata()?, &destination)?;
        let state = FileState::of(&fs::symlink_metadata(destination)?);
        self.initial_states.insert(relative_path.into(), state);
        Ok(())
    }

    /// Carries back to the original each file that has been created, changed or removed in the
    /// copy, except under the paths `hidden`. Other files are not touched, so the user's own edits
    /// stay.
    pub(super) fn write_back(mut self, hidden: &[PathBuf]) -> Result<()> {
        let is_visible = |entry: &DirEntry| {
            entry.depth() == 0 || !hidden.iter().any(|path| path == entry.path())
        };
        for entry in WalkDir::new(&self.copy)
            .into_iter()
            .filter_entry(is_visible)
        {
            let entry = entry?;
            let relative_path = entry.path().strip_prefix(&self.copy)?;
            let metadata = entry.metadata()?;
            let initial_state = self.initial_states.remove(relative_path);
            if initial_state != Some(FileState::of(&metadata)) {
                let destination = join(&self.original, relative_path);
                link_or_copy(entry.path(), &metadata, &destination)
                    .with_context(|| format!("cannot write {}", destination.display()))?;
            }
        }

        // The states that remain are those of removed files. In reverse order a directory comes
        // after its contents. A directory that has gained other files meanwhile stays.
        for relative_path in self.initial_states.keys().rev() {
            let removed = join(&self.original, relative_path);
            let _ = fs::remove_file(&removed).or_else(|_| fs::remove_dir(&removed));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a line `PATH CONTENTS` for each file and directory under `dir`.
    fn listing(dir: &Path) -> Vec<String> {
        let mut lines = Vec::new();
        for entry in WalkDir::new(dir).sort_by_file_name().min_depth(1) {
            let path = entry.unwrap().into_path();
            let contents = fs::read_to_string(&path).unwrap_or_default();
            let relative_path = path.strip_prefix(dir).unwrap();
            lines.push(format!("{} {contents}", relative_path.display()));
        }
        lines
    }

    #[test]
    fn only_what_the_command_changed_is_carried_back() {
        // The original is in the temporary directory. So a jail, or chroot directory, that is also
        // there gets hard links. One in `/dev/shm`, another file system, gets copies.
        for jail_parent in [std::env::temp_dir(), "/dev/shm".into()] {
            let original_dir = tempfile::tempdir().unwrap();
            let original = original_dir.path();
            fs::create_dir_all(original.join("old")).unwrap();
            fs::create_dir_all(original.join("hidden")).unwrap();
            for name in ["edited", "hidden/file", "old/file", "replaced", "written"] {
                fs::write(original.join(name), "before").unwrap();
            }
            let jail = tempfile::tempdir_in(jail_parent).unwrap();
            let copy = jail.path().join("src");
            let hidden = [copy.join("hidden")];
            let tree = LinkedTree::create(original, &copy, &hidden).unwrap();
            assert!(!copy.join("hidden").exists());

            // The user changes the original while the command changes the copy.
            fs::write(original.join("edited"), "by the user").unwrap();
            fs::write(original.join("added"), "by the user").unwrap();
            fs::write(copy.join("written"), "by the command").unwrap();
            fs::remove_file(copy.join("replaced")).unwrap();
            fs::create_dir(copy.join("replaced")).unwrap();
            fs::write(copy.join("replaced/new"), "by the command").unwrap();
            fs::remove_dir_all(copy.join("old")).unwrap();
            tree.write_back(&hidden).unwrap();

            let expected = [
                "added by the user",
                "edited by the user",
                "hidden ",
                "hidden/file before",
                "replaced ",
                "replaced/new by the command",
                "written by the command",
            ];
            assert_eq!(listing(original), expected);
        }
    }
}

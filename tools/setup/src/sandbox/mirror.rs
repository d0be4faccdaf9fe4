// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Stands in for a bind mount where nothing can be mounted.
//!
//! The files are linked into place, or copied if they are on another file system. What a command
//! changes among them is carried back afterwards.

use anyhow::{Context, Result};
use std::{
    collections::BTreeMap,
    fs::{self, File, Metadata},
    io,
    os::unix::fs::{MetadataExt, lchown, symlink},
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

/// Changes when a file is replaced or written.
#[derive(PartialEq)]
struct Stamp {
    inode: u64,
    size: u64,
    mode: u32,
    modified: (i64, i64),
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        let modified = (file.mtime(), file.mtime_nsec());
        Self {
            inode: file.ino(),
            size: file.size(),
            mode: file.mode(),
            modified,
        }
    }
}

pub(super) struct Mirror {
    original: PathBuf,
    copy: PathBuf,
    /// Each path in the copy as it was made, relative to that.
    stamps: BTreeMap<PathBuf, Stamp>,
}

/// Puts one file, link or empty directory at `to`, in place of any other kind that is there.
fn place(from: &Path, file: &Metadata, to: &Path) -> io::Result<()> {
    match fs::symlink_metadata(to) {
        Ok(old) if old.is_dir() && file.is_dir() => return Ok(()),
        Ok(old) if old.dev() == file.dev() && old.ino() == file.ino() => return Ok(()),
        Ok(old) if old.is_dir() => fs::remove_dir_all(to)?,
        Ok(_) => fs::remove_file(to)?,
        Err(_) => {}
    }
    if file.is_dir() {
        fs::create_dir(to)?;
        fs::set_permissions(to, file.permissions())?;
    } else if file.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else if fs::hard_link(from, to).is_ok() || !file.is_file() {
        // A socket or a device that cannot be linked cannot be copied either.
        return Ok(());
    } else {
        fs::copy(from, to)?;
        // make and cargo go by this time.
        File::open(to)?.set_modified(file.modified()?)?;
    }
    lchown(to, Some(file.uid()), Some(file.gid()))
}

/// `path` within `top`. For an empty path it is `top` itself, which may be a file.
fn within(top: &Path, path: &Path) -> PathBuf {
    if path.as_os_str().is_empty() {
        top.into()
    } else {
        top.join(path)
    }
}

impl Mirror {
    /// Mirrors `original` at `copy`, but for the paths in the copy that `is_hidden`.
    pub(super) fn new(
        original: &Path,
        copy: &Path,
        is_hidden: impl Fn(&Path) -> bool,
    ) -> Result<Self> {
        let original = original.canonicalize()?;
        fs::create_dir_all(copy.parent().unwrap_or(copy))?;
        let mut stamps = BTreeMap::new();
        let mut entries = WalkDir::new(&original).into_iter();
        while let Some(entry) = entries.next() {
            let mirrored = entry.map_err(io::Error::from).and_then(|entry| {
                let path = entry
                    .path()
                    .strip_prefix(&original)
                    .map_err(io::Error::other)?;
                let to = within(copy, path);
                // The cache, and so the copy itself, may lie in a checkout.
                if (entry.depth() > 0 && is_hidden(&to)) || copy.starts_with(entry.path()) {
                    if entry.file_type().is_dir() && entry.depth() > 0 {
                        entries.skip_current_dir();
                    }
                    return Ok(());
                }
                place(entry.path(), &entry.metadata()?, &to)?;
                stamps.insert(path.into(), Stamp::of(&fs::symlink_metadata(to)?));
                Ok(())
            });
            match mirrored {
                // Another build is at work there.
                Err(why) if why.kind() == io::ErrorKind::NotFound => {}
                other => other.with_context(|| format!("cannot copy {}", original.display()))?,
            }
        }
        Ok(Self {
            original,
            copy: copy.into(),
            stamps,
        })
    }

    /// Carries back what has been made, changed or removed in the copy, and nothing else. So what
    /// someone has edited meanwhile stays.
    pub(super) fn write_back(mut self, is_hidden: impl Fn(&Path) -> bool) -> Result<()> {
        let entries = WalkDir::new(&self.copy).into_iter();
        for entry in entries.filter_entry(|it| it.depth() == 0 || !is_hidden(it.path())) {
            let entry = entry?;
            let path = entry.path().strip_prefix(&self.copy)?;
            let file = entry.metadata()?;
            if self.stamps.remove(path) != Some(Stamp::of(&file)) {
                let to = within(&self.original, path);
                place(entry.path(), &file, &to)
                    .with_context(|| format!("cannot write {}", to.display()))?;
            }
        }
        // In this order a directory comes after its files. One that has gained others stays.
        for path in self.stamps.keys().rev() {
            let gone = within(&self.original, path);
            let _ = fs::remove_file(&gone).or_else(|_| fs::remove_dir(&gone));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listing(dir: &Path) -> Vec<String> {
        let entries = WalkDir::new(dir)
            .sort_by_file_name()
            .min_depth(1)
            .into_iter()
            .flatten();
        let line = |path: &Path| {
            let text = fs::read_to_string(path).unwrap_or_default();
            format!("{} {text}", path.strip_prefix(dir).unwrap().display())
        };
        entries.map(|entry| line(entry.path())).collect()
    }

    /// `/dev/shm` is another file system than the temporary directory, so there files are copied.
    #[test]
    fn only_what_the_command_changed_is_carried_back() {
        for parent in [std::env::temp_dir(), "/dev/shm".into()] {
            let original = tempfile::tempdir().unwrap();
            let original = original.path();
            fs::create_dir_all(original.join("old")).unwrap();
            fs::create_dir_all(original.join("hidden")).unwrap();
            for name in ["edited", "hidden/file", "old/file", "replaced", "written"] {
                fs::write(original.join(name), "before").unwrap();
            }
            let jail = tempfile::tempdir_in(parent).unwrap();
            let copy = jail.path().join("src");
            let is_hidden = |path: &Path| path.ends_with("hidden");
            let mirror = Mirror::new(original, &copy, is_hidden).unwrap();
            assert!(!copy.join("hidden").exists());

            fs::write(original.join("edited"), "by the user").unwrap();
            fs::write(original.join("added"), "by the user").unwrap();
            fs::write(copy.join("written"), "by the command").unwrap();
            fs::remove_file(copy.join("replaced")).unwrap();
            fs::create_dir(copy.join("replaced")).unwrap();
            fs::write(copy.join("replaced/new"), "by the command").unwrap();
            fs::remove_dir_all(copy.join("old")).unwrap();
            mirror.write_back(is_hidden).unwrap();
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

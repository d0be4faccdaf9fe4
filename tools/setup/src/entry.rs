// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Directories that are made once, or kept up to date, under a key of all that shapes them.

use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock, statvfs};
use sha2::{Digest, Sha256};
use std::{
    fs::{self, File},
    path::Path,
};
use walkdir::WalkDir;

/// A short name for whatever is made of `parts`.
pub(crate) fn key(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update(part);
        hash.update([0]);
    }
    format!("{:.12x}", hash.finalize())
}

/// A key of the contents of the files and directories in `dir` that have these `names`.
pub(crate) fn key_of_files(dir: &Path, names: &[&str]) -> Result<String> {
    let mut contents = Vec::new();
    for name in names {
        for entry in WalkDir::new(dir.join(name)).sort_by_file_name() {
            contents.extend(fs::read(entry?.path()).ok());
        }
    }
    Ok(key(contents))
}

/// Waits until no one else is building `path`.
pub(crate) fn lock(path: &Path) -> Result<File> {
    let name = format!("{}.lock", path.display());
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let file = File::create(&name).with_context(|| format!("cannot write {name}"))?;
    if flock(&file, FlockOperation::NonBlockingLockExclusive).is_err() {
        print_notice!(
            "waiting for another ferry to finish with {}",
            path.display()
        );
        flock(&file, FlockOperation::LockExclusive)?;
    }
    Ok(file)
}

/// Has `make` fill a directory that then becomes `path`, unless that is there.
pub(crate) fn made_once(path: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let _alone = (!path.exists()).then(|| lock(path)).transpose()?;
    if !path.exists() {
        let part = path.with_extension("part");
        let _ = fs::remove_dir_all(&part);
        fs::create_dir(&part).with_context(|| format!("cannot make {}", part.display()))?;
        make(&part).inspect_err(|_| drop(fs::remove_dir_all(&part)))?;
        fs::rename(part, path)?;
    }
    Ok(())
}

/// Has `build` bring `dir` up to date, unless it was last built under this `key`.
pub(crate) fn refresh(dir: &Path, key: &str, build: impl FnOnce() -> Result<()>) -> Result<()> {
    let stamp = dir.join("key");
    let is_current = || fs::read_to_string(&stamp).is_ok_and(|last| last == key);
    let _alone = (!is_current()).then(|| lock(dir)).transpose()?;
    if !is_current() {
        let _ = fs::remove_file(&stamp);
        fs::create_dir_all(dir)?;
        build()?;
        fs::write(&stamp, key)?;
    }
    Ok(())
}

/// Fails unless the disk that has `dir` has so many GiB free.
pub(crate) fn need_space(dir: &Path, needed: u64) -> Result<()> {
    let disk = statvfs(dir)?;
    let free = (disk.f_bavail * disk.f_frsize) >> 30;
    ensure!(
        free >= needed,
        "it needs {needed} GiB of disk, and {} has {free}; FERRY_CACHE names another place",
        dir.display()
    );
    Ok(())
}

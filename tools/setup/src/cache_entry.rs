// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Directories that are built once and then reused, safely among several `ferry` processes.
//!
//! Each such directory has a *key*: a short hash of every input that its contents depend on. In the
//! cache, `~/.cache/ferry` by default, the key is part of the directory's name, so changed inputs
//! give a new *entry*. In a checkout's `build` the name is fixed, and the directory is rebuilt when
//! its key changes.

use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock, statvfs};
use sha2::{Digest, Sha256};
use std::{
    fs::{self, File},
    path::Path,
};
use walkdir::WalkDir;

/// The number of hexadecimal digits in a key.
pub(crate) const KEY_LENGTH: usize = 12;
const GIB: u64 = 1 << 30;

/// Finishes `hash`, and returns its first `KEY_LENGTH` digits as a key.
pub(crate) fn short_digest(hash: Sha256) -> String {
    format!("{:.KEY_LENGTH$x}", hash.finalize())
}

/// Returns the key of a list of inputs.
pub(crate) fn key(inputs: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hash = Sha256::new();
    for input in inputs {
        hash.update(input);
        // The separator makes ["ab", "c"] differ from ["a", "bc"].
        hash.update([0]);
    }
    short_digest(hash)
}

/// Returns the key of the contents of some files. Each of `names` is a file or a whole directory in
/// `dir`. The files' own names decide only the order in which they are hashed.
pub(crate) fn key_of_files(dir: &Path, names: &[&str]) -> Result<String> {
    let mut contents = Vec::new();
    for name in names {
        for entry in WalkDir::new(dir.join(name)).sort_by_file_name() {
            // Reading fails for a directory, which adds nothing to the key.
            if let Ok(bytes) = fs::read(entry?.path()) {
                contents.push(bytes);
            }
        }
    }
    Ok(key(contents))
}

/// Waits until no other process is building `path`, and keeps the others out until the returned
/// file is dropped.
pub(crate) fn lock(path: &Path) -> Result<File> {
    let lock_path = format!("{}.lock", path.display());
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let file = File::create(&lock_path).with_context(|| format!("cannot write {lock_path}"))?;
    let first_attempt = flock(&file, FlockOperation::NonBlockingLockExclusive);
    if first_attempt.is_err() {
        print_notice!(
            "waiting for another ferry to finish with {}",
            path.display()
        );
        flock(&file, FlockOperation::LockExclusive)?;
    }
    Ok(file)
}

/// Creates the directory `path`, unless it exists.
///
/// `fill` is given an empty temporary directory, which is renamed to `path` if `fill` succeeds. So
/// a directory at `path` is always complete.
pub(crate) fn create_once(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    let _lock = lock(path)?;
    // Another process may have created the directory while this one waited.
    if path.exists() {
        return Ok(());
    }

    let partial = path.with_extension("part");
    let _ = fs::remove_dir_all(&partial);
    fs::create_dir(&partial).with_context(|| format!("cannot make {}", partial.display()))?;
    if let Err(error) = fill(&partial) {
        let _ = fs::remove_dir_all(&partial);
        return Err(error);
    }
    Ok(fs::rename(partial, path)?)
}

/// Calls `build` to bring `dir` up to date, unless its last complete build had the same `key`.
pub(crate) fn rebuild_if_changed(
    dir: &Path,
    key: &str,
    build: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let key_file = dir.join("key");
    let is_current = || fs::read_to_string(&key_file).is_ok_and(|last_key| last_key == key);
    if is_current() {
        return Ok(());
    }
    let _lock = lock(dir)?;
    // Another process may have built the directory while this one waited.
    if is_current() {
        return Ok(());
    }

    // An interrupted build must not pass for a build with the old key.
    let _ = fs::remove_file(&key_file);
    fs::create_dir_all(dir)?;
    build()?;
    Ok(fs::write(&key_file, key)?)
}

/// Returns the last component of `path`, which for a cache entry is the entry's name.
pub(crate) fn name_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// Fails unless the file system of `dir` has `needed_gib` GiB free.
pub(crate) fn ensure_free_space(dir: &Path, needed_gib: u64) -> Result<()> {
    let file_system = statvfs(dir)?;
    let free_gib = file_system.f_bavail * file_system.f_frsize / GIB;
    ensure!(
        free_gib >= needed_gib,
        "it needs {needed_gib} GiB of disk, and {} has {free_gib}; FERRY_CACHE names another place",
        dir.display()
    );
    Ok(())
}

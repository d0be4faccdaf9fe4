// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry cache`: what is in the cache, and cleaning it.

use crate::{
    kernel, libibverbs, provider,
    roots::{self, Suite},
    setup::Setup,
    toolchain::{self, CARGO},
};
use anyhow::{Context, Result};
use ferry_protocol::Stream;
use rustix::fs::{FlockOperation, flock};
use std::{
    collections::HashSet,
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

/// What the names of entries start with. A key follows.
const KINDS: [&str; 14] = [
    "root-forky-",
    "root-sid-",
    "archive-",
    "chroot-",
    "image-",
    "libferry-",
    "root-",
    "debs-",
    "debian-",
    "linux-",
    "kernel-fast-",
    "kernel-debug-",
    "modules-",
    "toolchain-",
];

/// `FERRY_CACHE` may name a directory that has other things in it too.
fn is_ours(path: &Path) -> bool {
    let is_key = |key: &str| key.len() == 12 && key.bytes().all(|byte| byte.is_ascii_hexdigit());
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = [".lock", ".log", ".part"]
        .iter()
        .find_map(|end| name.strip_suffix(end));
    let keys = KINDS
        .iter()
        .find_map(|kind| stem.unwrap_or(&name).strip_prefix(kind));
    keys.is_some_and(|keys| keys.split('-').all(is_key))
        || (name == CARGO && path.join(".global-cache").exists())
}

/// What the names of the entries begin with that this `ferry` would use.
fn used_entries(setup: &Setup) -> Result<Vec<String>> {
    let mut used = vec![CARGO.to_owned()];
    used.extend(
        toolchain::path(setup)?
            .file_name()
            .map(|name| name.to_string_lossy().into()),
    );
    used.extend(setup.bundle_entry("modules"));
    for suite in [Suite::Trixie, Suite::Forky, Suite::Sid] {
        used.push(roots::entry(setup, suite)?);
    }
    for release in libibverbs::supported() {
        used.push(provider::entry(setup, release)?);
    }
    used.extend(kernel::entries(setup)?);
    Ok(used)
}

/// Each entry of `cache`, in order, and whether its name begins with one of `used`.
fn entries(cache: &Path, used: &[String]) -> Result<Vec<(PathBuf, bool)>> {
    let listing = match fs::read_dir(cache) {
        Err(why) if why.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.with_context(|| format!("cannot read {}", cache.display()))?,
    };
    let mut entries = Vec::new();
    for entry in listing.flatten().filter(|entry| is_ours(&entry.path())) {
        let name = entry.file_name().to_string_lossy().into_owned();
        entries.push((
            entry.path(),
            used.iter().any(|start| name.starts_with(start)),
        ));
    }
    entries.sort();
    Ok(entries)
}

/// Leaves out the files in `seen`, since a file may have several names.
fn mebibytes(path: &Path, seen: &mut HashSet<u64>) -> u64 {
    let files = WalkDir::new(path)
        .into_iter()
        .filter_map(|entry| entry.ok()?.metadata().ok());
    let blocks: u64 = files
        .filter(|file| seen.insert(file.ino()))
        .map(|file| file.blocks())
        .sum();
    (blocks * 512).div_ceil(1 << 20)
}

pub fn list(setup: &Setup) -> Result<()> {
    let cache = setup.cache_path()?;
    let mut seen = HashSet::new();
    let mut total = 0;
    let mut text = String::new();
    for (path, used) in entries(&cache, &used_entries(setup)?)?
        .iter()
        .filter(|(path, _)| path.is_dir())
    {
        let size = mebibytes(path, &mut seen);
        let name = path.strip_prefix(&cache)?;
        let state = if *used { "used" } else { "unused" };
        text += &format!("{size:>6} MiB  {state:<6}  {}\n", name.display());
        total += size;
    }
    text += &format!("{total:>6} MiB  in all  {}\n", cache.display());
    Ok(Stream::Out.write(text.as_bytes())?)
}

/// Removes the entries that this `ferry` would not use, or `all`.
pub fn clean(setup: Setup, all: bool) -> Result<()> {
    let cache = setup.cache_path()?;
    let used = if all {
        Vec::new()
    } else {
        used_entries(&setup)?
    };
    // It may hold the lock that keeps cleaning away.
    drop(setup);
    if !cache.exists() {
        return Ok(());
    }
    let dir = File::open(&cache)?;
    (flock(&dir, FlockOperation::NonBlockingLockExclusive).ok())
        .with_context(|| format!("a run or a build is using {}", cache.display()))?;
    for (path, _) in entries(&cache, &used)?
        .iter()
        .filter(|(_, is_used)| !is_used)
    {
        let removed = if path.is_dir() {
            print_notice!("removing {}", path.display());
            // Under its own name, what an interruption leaves would pass for whole.
            let part = path.with_extension("part");
            if part != *path {
                let _ = fs::remove_dir_all(&part);
            }
            fs::rename(path, &part).and_then(|()| fs::remove_dir_all(part))
        } else {
            fs::remove_file(path)
        };
        (removed.or_else(|why| {
            if why.kind() == ErrorKind::NotFound {
                Ok(())
            } else {
                Err(why)
            }
        }))
        .with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry cache` and `ferry cache clean`: list the cache's entries, and remove the unused ones.
//!
//! A cache *entry* is a directory in Ferry's cache, named by a *key*: a hash of the inputs that it
//! is built from.

use crate::{
    cache_entry::{KEY_LENGTH, name_of},
    kernel, libibverbs, provider,
    roots::{self, Suite},
    setup::Setup,
    toolchain::{self, CARGO_ENTRY},
};
use anyhow::{Context, Result, ensure};
use ferry_protocol::Stream;
use rustix::fs::{FlockOperation, flock};
use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

/// An entry's name is one of these prefixes, followed by one or more keys. The first match counts,
/// so `root-sid-` must come before `root-`. The entries `root-*` are the guests' Debian root file
/// systems, and `archive-*` are those that `--root` has unpacked from a tar archive.
const ENTRY_PREFIXES: &[&str] = &[
    "root-forky-",
    "root-sid-",
    "root-",
    "archive-",
    "chroot-",
    "debian-",
    "debs-",
    "kernel-debug-",
    "kernel-fast-",
    "libferry-",
    "linux-",
    "modules-",
    "toolchain-",
];
/// The suffixes of an entry's lock, of its build's log, and of its incomplete directory.
const COMPANION_SUFFIXES: [&str; 3] = [".lock", ".log", ".part"];
/// The unit of `st_blocks`.
const BLOCK_SIZE: u64 = 512;
const MIB: u64 = 1 << 20;

/// A directory or file that Ferry has put into the cache.
struct Entry {
    path: PathBuf,
    /// Whether this `ferry` would use the entry.
    is_used: bool,
}

fn is_key(text: &str) -> bool {
    text.len() == KEY_LENGTH && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether Ferry has made `path`. `FERRY_CACHE` may name a directory that has other files too.
fn belongs_to_ferry(path: &Path) -> bool {
    let name = name_of(path);
    if name == CARGO_ENTRY {
        // Any directory might be named `cargo`. It counts as Ferry's only if it has this database,
        // which cargo keeps at the top of its home directory.
        return path.join(".global-cache").exists();
    }
    let entry_name = COMPANION_SUFFIXES
        .iter()
        .find_map(|suffix| name.strip_suffix(suffix))
        .unwrap_or(&name);
    let keys = ENTRY_PREFIXES
        .iter()
        .find_map(|prefix| entry_name.strip_prefix(prefix));
    keys.is_some_and(|keys| keys.split('-').all(is_key))
}

/// Returns prefixes of the names of the entries that this `ferry` would use.
fn used_prefixes(setup: &Setup) -> Result<Vec<String>> {
    let mut prefixes = vec![CARGO_ENTRY.into(), name_of(&toolchain::path(setup)?)];
    if let Some(entry) = setup.bundle_entry("modules") {
        prefixes.push(entry);
    }
    for suite in [Suite::Trixie, Suite::Forky, Suite::Sid] {
        prefixes.push(roots::entry_name(setup, suite)?);
    }
    for release in libibverbs::supported_releases() {
        prefixes.push(provider::entry_name(setup, release)?);
    }
    prefixes.extend(kernel::used_cache_entries(setup)?);
    Ok(prefixes)
}

/// Returns Ferry's entries in `cache`, in the order of their names.
fn read_entries(cache: &Path, used_prefixes: &[String]) -> Result<Vec<Entry>> {
    let listing = match fs::read_dir(cache) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        result => result.with_context(|| format!("cannot read {}", cache.display()))?,
    };
    let mut entries = Vec::new();
    for item in listing.flatten() {
        let path = item.path();
        if belongs_to_ferry(&path) {
            let name = name_of(&path);
            let is_used = used_prefixes.iter().any(|prefix| name.starts_with(prefix));
            entries.push(Entry { path, is_used });
        }
    }
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(entries)
}

/// Returns the disk space of the files under `path`, in MiB. A file with several hard links counts
/// only once, so `counted_inodes` collects the files that have been seen.
fn disk_usage_mib(path: &Path, counted_inodes: &mut HashSet<u64>) -> u64 {
    let mut blocks = 0;
    for entry in WalkDir::new(path).into_iter().flatten() {
        let Ok(metadata) = entry.metadata() else {
            continue;
        };
        let is_new = counted_inodes.insert(metadata.ino());
        if is_new {
            blocks += metadata.blocks();
        }
    }
    (blocks * BLOCK_SIZE).div_ceil(MIB)
}

/// Prints each entry of the cache with its size, and whether this `ferry` would use it.
pub fn list(setup: &Setup) -> Result<()> {
    let cache = setup.cache_path()?;
    let mut counted_inodes = HashSet::new();
    let mut total_mib = 0;
    let mut text = String::new();
    for entry in read_entries(&cache, &used_prefixes(setup)?)? {
        if !entry.path.is_dir() {
            continue;
        }
        let size_mib = disk_usage_mib(&entry.path, &mut counted_inodes);
        let state = if entry.is_used { "used" } else { "unused" };
        text += &format!("{size_mib:>6} MiB  {state:<6}  {}\n", name_of(&entry.path));
        total_mib += size_mib;
    }
    text += &format!("{total_mib:>6} MiB  in all  {}\n", cache.display());
    Ok(Stream::Out.write(text.as_bytes())?)
}

fn remove_entry(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        return fs::remove_file(path);
    }
    print_notice!("removing {}", path.display());
    // The directory is renamed first. Under its own name, the remains of an interrupted removal
    // would pass for a complete entry.
    let partial = path.with_extension("part");
    if partial != path {
        let _ = fs::remove_dir_all(&partial);
    }
    fs::rename(path, &partial)?;
    fs::remove_dir_all(partial)
}

/// Removes the entries that this `ferry` would not use, or with `all` every entry.
///
/// Fails if another process is using the cache.
pub fn clean(setup: Setup, all: bool) -> Result<()> {
    let cache = setup.cache_path()?;
    let kept_prefixes = if all {
        Vec::new()
    } else {
        used_prefixes(&setup)?
    };
    // `setup` may hold a shared lock on the cache, which would conflict with the lock below.
    drop(setup);
    if !cache.exists() {
        return Ok(());
    }

    let cache_dir = File::open(&cache)?;
    let locked = flock(&cache_dir, FlockOperation::NonBlockingLockExclusive);
    ensure!(
        locked.is_ok(),
        "a run or a build is using {}",
        cache.display()
    );
    for entry in read_entries(&cache, &kept_prefixes)? {
        if entry.is_used {
            continue;
        }
        match remove_entry(&entry.path) {
            // `remove_entry` may have removed this `.part` directory already, together with its
            // entry.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            result => result.with_context(|| format!("cannot remove {}", entry.path.display()))?,
        }
    }
    Ok(())
}

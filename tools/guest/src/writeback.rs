// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Writes the dirty pages of the shares back to the host before the guest is killed.
//!
//! A `write()` to a share goes straight to the host. Two things stay in the guest's page cache:
//! stores to a mapped file, and writes to a file system whose image lies in a share.
//!
//! A *share* is a directory of the host that `--share` mounts in the guests.

use ferry_protocol::wire::Share;
use procfs::process::all_processes;
use std::{
    fs::{self, File},
    io,
    sync::mpsc,
    thread,
    time::Duration,
};

/// Returns whether any file has dirty pages. If that cannot be found out, the answer is yes.
fn has_dirty_pages() -> bool {
    // The kernel counts pages per CPU, and `/proc/vmstat` is exact only after this write has made
    // it add the counts up.
    let _ = fs::write("/proc/sys/vm/stat_refresh", "1");
    let vmstat = procfs::vmstat().unwrap_or_default();
    vmstat.get("nr_dirty") != Some(&0) || vmstat.get("nr_writeback") != Some(&0)
}

/// Writes back each file in `shares` that the process `pid` has mapped for writing.
fn flush_mappings(pid: i32, shares: &[Share]) -> io::Result<()> {
    for mapping in fs::read_dir(format!("/proc/{pid}/map_files"))?.flatten() {
        let Ok(file) = fs::read_link(mapping.path()) else {
            continue;
        };
        let is_in_share = shares.iter().any(|share| file.starts_with(&share.path));
        // The permissions of a symbolic link in `map_files` show how the mapped file was opened.
        let is_writable = mapping
            .metadata()
            .is_ok_and(|link| !link.permissions().readonly());
        if is_in_share && is_writable {
            // This fails if the file has been unmapped meanwhile, which has written it back too.
            let _ = File::open(mapping.path()).and_then(|file| file.sync_data());
        }
    }
    Ok(())
}

/// Returns once the host has all data that has been written to `shares`.
pub(crate) fn flush(shares: &[Share]) {
    if shares.is_empty() || !has_dirty_pages() {
        return;
    }
    // `sync()` starts the writeback of a FUSE file but does not wait for it, so each mapped file is
    // synced by itself.
    if let Ok(processes) = all_processes() {
        for process in processes.flatten() {
            let _ = flush_mappings(process.pid, shares);
        }
    }
    // virtiofsd handles `sync()` by flushing the host's whole file system, which can take many
    // seconds. So `sync()` is the last resort.
    if has_dirty_pages() {
        rustix::fs::sync();
    }
}

/// Like [`flush`], but gives up after `timeout`, for a guest whose kernel may be stuck.
pub(crate) fn flush_with_timeout(shares: &[Share], timeout: Duration) {
    let shares = shares.to_vec();
    let (sender, finished) = mpsc::channel();
    thread::spawn(move || {
        flush(&shares);
        sender.send(())
    });
    let _ = finished.recv_timeout(timeout);
}

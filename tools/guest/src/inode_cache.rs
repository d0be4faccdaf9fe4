// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Limits the guest's inode cache when the root file system is virtiofs.
//!
//! virtiofsd on the host holds a file descriptor for each inode that the guest has cached. The
//! guest would keep inodes until its memory ran short, and virtiofsd would run out of descriptors
//! first.

use procfs::sys::vm::{DropCache, drop_caches};
use std::{fs, thread, time::Duration};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Returns how many inodes the kernel has allocated, over all file systems.
fn inode_count() -> u64 {
    let text = fs::read_to_string("/proc/sys/fs/inode-nr").unwrap_or_default();
    let first_field = text.split_whitespace().next().unwrap_or_default();
    first_field.parse().unwrap_or(0)
}

/// Starts a thread that drops unused inodes before virtiofsd has `max_open_files` files open.
pub(crate) fn start_limiter(max_open_files: u64) {
    // Each file has two inodes, the overlay's and virtiofs's. So at this threshold, the new files
    // take a quarter of virtiofsd's limit, which leaves room for the files that are opened between
    // two polls.
    let max_growth = max_open_files / 2;
    thread::spawn(move || {
        let mut baseline = inode_count();
        loop {
            thread::sleep(POLL_INTERVAL);
            if inode_count() > baseline + max_growth {
                let _ = drop_caches(DropCache::Inodes);
                baseline = inode_count();
            }
        }
    });
}

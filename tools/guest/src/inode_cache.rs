// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Keeps a root that is a directory within the number of files that the host can have open.
//!
//! virtiofsd holds a descriptor for each file that the guest has cached, and the guest would keep
//! them all until its memory runs short.

use std::{fs, thread, time::Duration};

const INTERVAL: Duration = Duration::from_millis(100);

/// How many inodes the kernel has, of all file systems.
fn count() -> u64 {
    let text = fs::read_to_string("/proc/sys/fs/inode-nr").unwrap_or_default();
    text.split_whitespace()
        .next()
        .and_then(|number| number.parse().ok())
        .unwrap_or(0)
}

/// Drops the unused inodes whenever they have grown by half of `open_files`. Each file of the root
/// has two, the overlay's and its own, so that leaves room for those that come between two looks.
pub(super) fn limit(open_files: u64) {
    thread::spawn(move || {
        let mut floor = count();
        loop {
            thread::sleep(INTERVAL);
            if count() > floor + open_files / 2 {
                let _ = fs::write("/proc/sys/vm/drop_caches", "2");
                floor = count();
            }
        }
    });
}

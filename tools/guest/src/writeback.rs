// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Gets what only the guest's page cache holds to the host: the stores to a share's mapped files,
//! and the writes to a file system whose image is in a share.

use ferry_protocol::wire::Share;
use std::{
    fs::{self, File},
    io,
    path::Path,
    sync::mpsc,
    thread,
    time::Duration,
};

/// Whether the kernel holds changed pages of any file. In doubt it does.
fn has_dirty_pages() -> bool {
    // Each CPU keeps a part of the counts to itself until it is asked.
    let _ = fs::write("/proc/sys/vm/stat_refresh", "1");
    let counts = fs::read_to_string("/proc/vmstat").unwrap_or_default();
    !(counts.contains("\nnr_dirty 0\n") && counts.contains("\nnr_writeback 0\n"))
}

/// Writes back the files of `shares` that a process has mapped for writing.
fn flush_mappings(process: &Path, shares: &[Share]) -> io::Result<()> {
    for mapping in fs::read_dir(process.join("map_files"))?.flatten() {
        let Ok(file) = fs::read_link(mapping.path()) else {
            continue;
        };
        let is_shared = shares.iter().any(|share| file.starts_with(&share.path));
        let is_writable = mapping
            .metadata()
            .is_ok_and(|link| !link.permissions().readonly());
        if is_shared && is_writable {
            // The mapping may have gone meanwhile, and that has written it back.
            let _ = File::open(mapping.path()).and_then(|file| file.sync_data());
        }
    }
    Ok(())
}

pub(super) fn flush(shares: &[Share]) {
    if shares.is_empty() || !has_dirty_pages() {
        return;
    }
    // `sync` only starts the writeback of a FUSE file, and does not wait for it.
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let _ = flush_mappings(&entry.path(), shares);
    }
    // virtiofsd answers `sync` by flushing the host's whole file system, which can take many
    // seconds. So it is called only if something is left.
    if has_dirty_pages() {
        rustix::fs::sync();
    }
}

/// The same for a guest that may be stuck.
pub(super) fn flush_within(shares: &[Share], limit: Duration) {
    let shares = shares.to_vec();
    let (done, wait) = mpsc::channel();
    thread::spawn(move || {
        flush(&shares);
        done.send(())
    });
    let _ = wait.recv_timeout(limit);
}

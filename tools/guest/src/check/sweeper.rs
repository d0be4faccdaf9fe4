// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Deletes the journals of processes that have exited, since journals take up the guest's memory.
//!
//! A *journal* is the file in which, under `ferry run --check`, a preloaded library records the
//! verbs calls of one process. The device server on the host asks about those calls when it has
//! found a mistake, and now and then requests a *sweep*: one pass that deletes the journals which
//! it no longer needs.

use super::journal::{self, Journal};
use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

/// A sweep always keeps this many of the newest journals, since an RDMA object can outlive the
/// process that made it.
const KEPT_JOURNALS: usize = 32;
/// How long a journal stays after its process has exited. The exit itself can cause mistakes, such
/// as destroying an MR that is in use, about which the device has yet to ask.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

/// Remembers, from one sweep to the next, which processes have exited.
#[derive(Default)]
pub(super) struct Sweeper {
    /// For each journal, when a sweep first found that its process had exited.
    exit_times: HashMap<PathBuf, Instant>,
}

impl Sweeper {
    /// Deletes the journals that no later question can be about.
    pub(super) fn sweep(&mut self) {
        let earlier_exit_times = std::mem::take(&mut self.exit_times);
        let old_paths = journal::paths().into_iter().rev().skip(KEPT_JOURNALS);
        for journal in old_paths.filter_map(Journal::open) {
            let is_running = Path::new(&format!("/proc/{}", journal.pid())).exists();
            if is_running {
                continue;
            }
            let exit_time = match earlier_exit_times.get(journal.path()) {
                Some(&time) => time,
                None => Instant::now(),
            };
            // A journal that records the use of a stale MR, one whose pages were unmapped, must
            // stay: those records are collected only when the user's command has ended.
            if exit_time.elapsed() >= GRACE_PERIOD && journal.stale_uses().next().is_none() {
                journal.delete();
            } else {
                self.exit_times.insert(journal.path().into(), exit_time);
            }
        }
    }
}

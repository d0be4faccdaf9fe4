// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Notices when a guest rings doorbells faster than its NIC does the work.
//!
//! QEMU then queues the writes in the vfio-user socket, and an admin command may be among them. The
//! server cannot see that queue, so it infers the queue from the pauses between writes. During such
//! a *backlog* the server calls `Engine::run_later`, so that the admin command is reached sooner.

use std::time::{Duration, Instant};

/// A write that arrives within this time after the previous write was handled has been waiting in
/// the queue. A longer gap is a *pause*.
const MAX_PAUSE: Duration = Duration::from_micros(20);
/// A burst of up to this many queued writes is not yet a backlog.
const MAX_BURST: u32 = 16;
/// The limit of `WriteBacklog::score`, so that a few pauses end even a long backlog.
const MAX_SCORE: u32 = 16 * MAX_BURST;

/// The recent history of one NIC's MMIO writes.
#[derive(Default)]
pub(super) struct WriteBacklog {
    last_write_handled: Option<Instant>,
    /// Each write that has been queued adds 1, and each write that follows a pause halves the
    /// score.
    score: u32,
}

impl WriteBacklog {
    /// Records the arrival of a write. Returns whether more writes are probably queued behind it.
    pub(super) fn write_arrived(&mut self) -> bool {
        let was_queued = self
            .last_write_handled
            .is_some_and(|time| time.elapsed() < MAX_PAUSE);
        self.score = if was_queued {
            MAX_SCORE.min(self.score + 1)
        } else {
            self.score / 2
        };
        self.score > MAX_BURST
    }

    /// Records that a write has been handled, and the server is about to wait for the next.
    pub(super) fn write_handled(&mut self) {
        self.last_write_handled = Some(Instant::now());
    }
}

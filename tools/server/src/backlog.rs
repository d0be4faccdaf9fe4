// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Notices when a guest writes faster than its NIC works.

use std::time::{Duration, Instant};

/// Tells from the pauses between a guest's writes whether QEMU has more of them queued.
#[derive(Default)]
pub(super) struct Backlog {
    pub(super) last_done: Option<Instant>,
    /// The writes in a row that were there at once.
    prompt: u32,
}

impl Backlog {
    /// Reading a write that is waiting takes less than this.
    const PAUSE: Duration = Duration::from_micros(20);
    /// A burst of up to so many is served write by write.
    const BURST: u32 = 16;

    pub(super) fn is_behind(&mut self) -> bool {
        let prompt = self
            .last_done
            .is_some_and(|done| done.elapsed() < Self::PAUSE);
        self.prompt = if prompt {
            self.prompt.saturating_add(1)
        } else {
            self.prompt / 2
        }
        .min(16 * Self::BURST);
        self.prompt > Self::BURST
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a NIC's last run has left, for threads that do not hold its lock.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

const NEVER: u64 = u64::MAX;

/// Times on the network's clock. They are written under the NIC's lock.
#[derive(Default)]
pub struct Activity {
    due: AtomicU64,
    last_traffic: AtomicU64,
}

impl Activity {
    /// When the NIC is next to be run.
    pub fn due(&self) -> Option<Duration> {
        Some(self.due.load(Relaxed))
            .filter(|&due| due != NEVER)
            .map(Duration::from_nanos)
    }

    /// When one of its send queues last moved anything.
    pub fn last_traffic(&self) -> Duration {
        Duration::from_nanos(self.last_traffic.load(Relaxed))
    }

    pub(crate) fn set_due(&self, due: Option<Duration>) {
        self.due.store(
            due.and_then(|due| due.as_nanos().try_into().ok())
                .unwrap_or(NEVER),
            Relaxed,
        );
    }

    pub(crate) fn note_traffic(&self, now: Duration) {
        self.last_traffic.store(now.as_nanos() as u64, Relaxed);
    }
}

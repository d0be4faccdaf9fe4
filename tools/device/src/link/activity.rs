// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! When a NIC next has work, and when it last sent. A NIC does its work only when a thread *runs*
//! it. The device server's timer thread (`tools/server/src/engine.rs`) reads these times to choose
//! the NICs to run, without taking their locks.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// The value of `Activity::due` while the NIC has no work planned.
const NEVER: u64 = u64::MAX;

/// Two times on the network's clock, which are written under a NIC's lock and read without it.
#[derive(Default)]
pub struct Activity {
    /// In nanoseconds.
    due: AtomicU64,
    /// In nanoseconds.
    last_traffic: AtomicU64,
}

impl Activity {
    /// Returns when the NIC has to be run next, or `None` if it has no work planned.
    pub fn due(&self) -> Option<Duration> {
        match self.due.load(Relaxed) {
            NEVER => None,
            nanos => Some(Duration::from_nanos(nanos)),
        }
    }

    /// Returns when one of the NIC's send queues last moved data.
    pub fn last_traffic(&self) -> Duration {
        Duration::from_nanos(self.last_traffic.load(Relaxed))
    }

    pub(crate) fn set_due(&self, due: Option<Duration>) {
        let nanos = match due {
            Some(due) => due.as_nanos().try_into().unwrap_or(NEVER),
            None => NEVER,
        };
        self.due.store(nanos, Relaxed);
    }

    pub(crate) fn set_last_traffic(&self, now: Duration) {
        self.last_traffic.store(now.as_nanos() as u64, Relaxed);
    }
}

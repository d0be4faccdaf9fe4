// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The Ethernet that carries frames between RoCE NICs.

use super::Switch;
use parking_lot::Mutex;
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

/// How long a reordered frame waits for another to pass it.
const REORDER_WAIT: Duration = Duration::from_millis(1);

/// A frame that a fault holds back.
struct Delayed {
    until: Duration,
    frame: Vec<u8>,
}

/// A switch whose first ports are the NICs' guests'.
pub(crate) struct Ethernet {
    pub(crate) switch: Switch,
    /// For each guest.
    delayed: Vec<Mutex<Option<Delayed>>>,
    /// Without a fault, a frame can do without its sender's lock.
    has_faults: AtomicBool,
}

impl Ethernet {
    pub(crate) fn new(switch: Switch, guests: usize) -> Self {
        let delayed = (0..guests).map(|_| Mutex::default()).collect();
        Self {
            switch,
            delayed,
            has_faults: false.into(),
        }
    }

    pub(crate) fn expect_faults(&self) {
        self.has_faults.store(true, Relaxed);
    }

    /// Whether a fault may strike at what comes in at `port`.
    pub(crate) fn has_faults(&self, port: usize) -> bool {
        self.has_faults.load(Relaxed) && port < self.delayed.len()
    }

    /// Holds a guest's frame back, and returns the one that was held before.
    pub(crate) fn delay(&self, guest: usize, frame: &[u8], now: Duration) -> Option<Vec<u8>> {
        let delayed = Delayed {
            until: now + REORDER_WAIT,
            frame: frame.into(),
        };
        self.delayed[guest]
            .lock()
            .replace(delayed)
            .map(|earlier| earlier.frame)
    }

    /// The frame that is held back, if it is due by `time`.
    pub(crate) fn release(&self, guest: usize, time: Duration) -> Option<Vec<u8>> {
        self.delayed[guest]
            .lock()
            .take_if(|it| it.until <= time)
            .map(|it| it.frame)
    }

    pub(crate) fn deadline(&self, guest: usize) -> Option<Duration> {
        if !self.has_faults(guest) {
            return None;
        }
        self.delayed[guest].lock().as_ref().map(|it| it.until)
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The Ethernet that carries frames between RoCE NICs: a switch, and the frames that
//! `--fault packet-reorder` holds back in front of the switch.

use super::switch::Switch;
use parking_lot::Mutex;
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

/// How long a frame that is held back waits for a later frame to overtake it.
const REORDER_WAIT: Duration = Duration::from_millis(1);

/// A frame that `packet-reorder` holds back.
struct DelayedFrame {
    until: Duration,
    frame: Vec<u8>,
}

/// A switch whose port N belongs to NIC N. One further port may be an uplink, to a tap interface of
/// the host.
pub(crate) struct Ethernet {
    pub(crate) switch: Switch,
    /// The frame that is held back at each NIC's port of the switch.
    delayed: Vec<Mutex<Option<DelayedFrame>>>,
    /// Whether a packet fault, such as `--fault packet-loss`, has ever been set up. Until then,
    /// forwarding a frame need not lock the sending NIC to look for faults.
    has_faults: AtomicBool,
}

impl Ethernet {
    pub(crate) fn new(switch: Switch, nic_count: usize) -> Self {
        Self {
            switch,
            delayed: (0..nic_count).map(|_| Mutex::default()).collect(),
            has_faults: AtomicBool::new(false),
        }
    }

    /// Records that a packet fault has been set up.
    pub(crate) fn enable_faults(&self) {
        self.has_faults.store(true, Relaxed);
    }

    /// Returns whether a packet fault may apply to frames that enter the switch at `port`. No fault
    /// applies to the uplink.
    pub(crate) fn has_faults(&self, port: usize) -> bool {
        self.has_faults.load(Relaxed) && port < self.delayed.len()
    }

    /// Holds `frame` back at `port`, and returns the frame that was held there before.
    pub(crate) fn delay(&self, port: usize, frame: &[u8], now: Duration) -> Option<Vec<u8>> {
        let delayed = DelayedFrame {
            until: now + REORDER_WAIT,
            frame: frame.into(),
        };
        let earlier = self.delayed[port].lock().replace(delayed)?;
        Some(earlier.frame)
    }

    /// Takes the frame that is held back at `port`, if its wait has ended by `time`.
    pub(crate) fn release(&self, port: usize, time: Duration) -> Option<Vec<u8>> {
        let mut slot = self.delayed[port].lock();
        let delayed = slot.take_if(|delayed| delayed.until <= time)?;
        Some(delayed.frame)
    }

    /// Returns when the wait ends for the frame that is held back at `port`.
    pub(crate) fn deadline(&self, port: usize) -> Option<Duration> {
        if !self.has_faults(port) {
            return None;
        }
        let slot = self.delayed[port].lock();
        slot.as_ref().map(|delayed| delayed.until)
    }
}

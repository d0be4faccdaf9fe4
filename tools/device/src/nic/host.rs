// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a NIC is plugged into: its guest's memory, an interrupt line, a clock and the log of
//! `--trace`.

use crate::{
    memory::GuestMemory,
    trace::{NicName, RecentFailures, Trace},
};
use std::{sync::Arc, time::Duration};

/// A monotonic clock, which returns the time since any fixed moment.
pub type Clock = Arc<dyn Fn() -> Duration + Send + Sync>;

/// A callback that raises the MSI-X vector which it is given.
pub type InterruptLine = Box<dyn Fn(u32) + Send>;

/// A callback that shows a line of text to the user.
pub type MessageSink = Arc<dyn Fn(&str) + Send + Sync>;

/// A NIC's connections to the world outside this crate. "Host" is meant as a PCI device sees it:
/// the machine that it is plugged into, which is the guest.
pub(crate) struct Host {
    /// The NIC's index in its network.
    pub(crate) index: usize,
    pub(crate) name: NicName,
    /// When the present MMIO access, or call of `Network::run_nic`, began. The field saves reading
    /// the clock for each WR.
    pub(crate) now: Duration,
    clock: Clock,
    pub(crate) memory: GuestMemory,
    pub(crate) interrupt: InterruptLine,
    pub(crate) trace: Option<Trace>,
    pub(crate) failures: RecentFailures,
    /// Is called once if the guest's driver is built for another version of the interface.
    pub(crate) report_driver_mismatch: Option<MessageSink>,
}

impl Host {
    pub(super) fn new(index: usize, interrupt: InterruptLine, clock: Clock) -> Self {
        Self {
            index,
            name: NicName {
                // `Network::with_guests` replaces this name.
                guest: index,
                unit: None,
            },
            clock,
            now: Duration::ZERO,
            memory: GuestMemory::default(),
            interrupt,
            trace: None,
            failures: RecentFailures::default(),
            report_driver_mismatch: None,
        }
    }

    /// Returns the device's clock as guests see it, in nanoseconds. This reads the clock, since a
    /// timestamp must not lag as [`Self::now`] does.
    pub(crate) fn timestamp(&self) -> u64 {
        (self.clock)().as_nanos() as u64
    }

    /// Moves [`Self::now`] forward, but never back: a thread may have read the clock before another
    /// that got the NIC's lock first.
    pub(crate) fn advance(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }
}

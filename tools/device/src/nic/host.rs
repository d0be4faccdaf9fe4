// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a NIC is plugged into.

use crate::{
    memory::GuestMemory,
    trace::{Failures, NicName, Trace},
};
use std::{sync::Arc, time::Duration};

/// Tells the time since any fixed moment.
pub type Clock = Arc<dyn Fn() -> Duration + Send + Sync>;

/// Raises the MSI-X vector that it is given.
pub type InterruptLine = Box<dyn Fn(u32) + Send>;

/// Shows a line of text to the user.
pub type MessageSink = Arc<dyn Fn(&str) + Send + Sync>;

pub(crate) struct Host {
    /// The NIC's number in its network.
    pub(crate) index: usize,
    pub(crate) name: NicName,
    /// When the present piece of work began.
    pub(crate) now: Duration,
    clock: Clock,
    pub(crate) memory: GuestMemory,
    pub(crate) interrupt: InterruptLine,
    pub(crate) trace: Option<Trace>,
    pub(crate) failures: Failures,
    /// Is told once if the guest's driver is built for another version of the interface.
    pub(crate) report_driver_mismatch: Option<MessageSink>,
}

impl Host {
    pub(super) fn new(index: usize, interrupt: InterruptLine, clock: Clock) -> Self {
        Self {
            index,
            name: NicName {
                guest: index,
                unit: None,
            },
            clock,
            now: Duration::ZERO,
            memory: GuestMemory::default(),
            interrupt,
            trace: None,
            failures: Failures::default(),
            report_driver_mismatch: None,
        }
    }

    /// The nanoseconds that guests see. They must not lag, as `now` does.
    pub(crate) fn timestamp(&self) -> u64 {
        (self.clock)().as_nanos() as u64
    }

    /// A thread may have read the clock before another that got the NIC's lock first.
    pub(crate) fn advance(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }
}

// SPDX-License-Identifier: GPL-2.0

//! What a NIC is plugged into.

use crate::{memory::GuestMemory, trace::Trace};
use std::time::Duration;

/// Raises the MSI-X vector that it is given.
pub type InterruptLine = Box<dyn Fn(u32) + Send>;

pub(crate) struct Host {
    /// The NIC's number in its network.
    pub(crate) index: usize,
    pub(crate) now: Duration,
    pub(crate) memory: GuestMemory,
    pub(crate) interrupt: InterruptLine,
    pub(crate) trace: Option<Trace>,
}

impl Host {
    pub(super) fn new(index: usize, interrupt: InterruptLine) -> Self {
        Self { index, now: Duration::ZERO, memory: GuestMemory::default(), interrupt, trace: None }
    }

    /// A thread may have read the clock before another that got the NIC's lock first.
    pub(crate) fn advance(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }
}

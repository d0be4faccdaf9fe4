// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The asynchronous event notification queue (AENQ), and the interrupt that it shares with the
//! admin completion queue.
//!
//! `failure!` only logs a line, which `ferry run` shows if the user's program fails.

use super::{Nic, ring::Ring};
use crate::fault::Injection;
use ferry_abi::{
    event::{AenqEntry, AenqGroup, Eqe},
    regs,
};
use std::time::Duration;

const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// The bit of `INTR_MASK` that masks the admin interrupt.
const ADMIN_INTERRUPT_MASKED: u32 = 1;
/// No [`AenqGroup`] has this bit in its number. Setting the bit turns any number into that of an
/// unknown group.
const UNKNOWN_GROUP_BIT: u16 = 8;

/// The state of the AENQ.
#[derive(Default)]
pub(super) struct AsyncEvents {
    /// `None` until the driver has set the queue up.
    ring: Option<Ring>,
    /// A bit for each group of events that the driver has asked for.
    enabled_groups: u32,
    /// When the next keep-alive event is due, or `None` unless the driver has asked for them.
    next_keep_alive: Option<Duration>,
    /// The vector that is raised once the admin interrupt is unmasked.
    pending_vector: Option<u32>,
}

impl AsyncEvents {
    pub(super) fn enabled_groups(&self) -> u32 {
        self.enabled_groups
    }

    pub(super) fn enable(&mut self, groups: u32, now: Duration) {
        self.enabled_groups = groups;
        let wants_keep_alives = groups & AenqGroup::KeepAlive.bit() != 0;
        self.next_keep_alive = wants_keep_alives.then(|| now + KEEP_ALIVE_INTERVAL);
    }

    /// Returns when the next keep-alive event is due.
    pub(super) fn deadline(&self) -> Option<Duration> {
        self.next_keep_alive
    }
}

impl Nic {
    /// Sets the AENQ up, as the driver has described it in the registers.
    pub(super) fn set_up_aenq(&mut self) {
        let entry_size = size_of::<AenqEntry>();
        self.events.ring =
            self.registers
                .ring(regs::AENQ_BASE, regs::AENQ_CAPS, entry_size, &self.host);
    }

    /// Raises the vector that the driver has put into `caps_register`, which is `ACQ_CAPS` or
    /// `AENQ_CAPS`. If the interrupt is masked, it stays pending.
    pub(super) fn raise_admin_interrupt(&mut self, caps_register: usize) {
        let vector = regs::QUEUE_MSIX_VECTOR.get(self.registers.get(caps_register));
        self.events.pending_vector = Some(vector);
        self.raise_pending_interrupt();
    }

    pub(super) fn raise_pending_interrupt(&mut self) {
        if self.registers.get(regs::INTR_MASK) & ADMIN_INTERRUPT_MASKED != 0 {
            return;
        }
        let Some(vector) = self.events.pending_vector.take() else {
            return;
        };
        if vector < self.config.vectors() {
            (self.host.interrupt)(vector);
        }
    }

    /// Writes `event` to the AENQ, if the driver has enabled its `group`.
    pub(crate) fn report_async_event(&mut self, group: AenqGroup, event: AenqEntry) {
        if self.events.enabled_groups & group.bit() != 0 {
            self.write_aenq_entry(AenqEntry {
                group: group as u16,
                timestamp: self.host.now.as_micros() as u64,
                ..event
            });
        }
    }

    /// Returns how many events the driver has yet to consume, according to its doorbell.
    fn unconsumed_events(&self, ring: &Ring) -> usize {
        let consumed = self.registers.get(regs::AENQ_CONS_DB);
        (ring.cursor.count() as u32).wrapping_sub(consumed) as usize
    }

    pub(crate) fn has_room_for_event(&self) -> bool {
        let ring = self.events.ring.as_ref();
        ring.is_some_and(|ring| self.unconsumed_events(ring) < ring.cursor.depth())
    }

    /// Enters the fatal state if the 32-bit count of consumed events that the driver has written to
    /// the AENQ's doorbell cannot be right, because it is ahead of the device or more than a ring
    /// behind.
    pub(super) fn check_aenq_doorbell(&mut self, consumed: u32) {
        let Some(ring) = &self.events.ring else {
            return;
        };
        if self.unconsumed_events(ring) > ring.cursor.depth() {
            failure!(
                self.host,
                "the asynchronous event queue is broken: its doorbell cannot be {consumed}"
            );
            self.enter_fatal_state();
        }
    }

    fn write_aenq_entry(&mut self, event: AenqEntry) {
        if !self.is_working() {
            return;
        }
        let has_room = self.has_room_for_event();
        let Some(ring) = &mut self.events.ring else {
            return;
        };
        if !has_room {
            trace!(
                self.host,
                "dropped an asynchronous event: the queue is full"
            );
            return;
        }
        match ring.push(&self.host.memory, event) {
            Ok(()) => self.raise_admin_interrupt(regs::AENQ_CAPS),
            Err(error) => trace!(self.host, "cannot report an asynchronous event: {error}"),
        }
    }

    pub(super) fn send_keep_alive_if_due(&mut self) {
        let now = self.host.now;
        if self.events.next_keep_alive.is_some_and(|due| due <= now) {
            self.events.next_keep_alive = Some(now + KEEP_ALIVE_INTERVAL);
            self.report_async_event(AenqGroup::KeepAlive, AenqEntry::default());
        }
    }

    /// Reports a fatal error, and stops the device until it is reset.
    pub(crate) fn enter_fatal_state(&mut self) {
        // A stopped device does no DMA, so no copy to or from the guest's memory may go on.
        self.host.memory.revoke_grants();
        self.report_async_event(AenqGroup::FatalError, AenqEntry::default());
        self.registers.has_fatal_error = true;
    }

    /// Carries out `--fault warning`.
    pub(crate) fn report_warning(&mut self) {
        self.report_async_event(AenqGroup::Warning, AenqEntry::default());
        self.report_async_event(AenqGroup::Notification, AenqEntry::default());
    }

    /// Carries out `--fault event-wild`. The AENQ gets an event of an unknown group. Each EQ gets
    /// an event of a random type, and a completion event for a random CQ.
    pub(crate) fn report_garbage_events(&mut self, injection: &mut Injection) {
        let bytes: [u8; size_of::<AenqEntry>()] = injection.random_bytes();
        let mut event: AenqEntry = zerocopy::transmute!(bytes);
        event.group |= UNKNOWN_GROUP_BIT;
        self.write_aenq_entry(event);
        if !self.is_working() {
            return;
        }
        for eqn in 0..self.config.max_eq {
            let bytes: [u8; size_of::<Eqe>()] = injection.random_bytes();
            let mut eqe: Eqe = zerocopy::transmute!(bytes);
            self.eqs.write(eqn, eqe, &self.host);
            eqe.common = Eqe::EVENT_TYPE.put(Eqe::EVENT_TYPE_COMPLETION);
            self.eqs.write(eqn, eqe, &self.host);
        }
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Asynchronous events, and the interrupt that announces them and admin completions.

use super::{Nic, Ring};
use crate::fault::Strike;
use ferry_abi::{
    event::{AenqEntry, AenqGroup, Eqe},
    regs,
};
use std::time::Duration;

const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct AsyncEvents {
    ring: Option<Ring>,
    enabled: u32,
    keep_alive: Option<Duration>,
    /// A vector that was to be raised while it was masked.
    held: Option<u32>,
}

impl AsyncEvents {
    pub(super) fn enabled(&self) -> u32 {
        self.enabled
    }

    pub(super) fn enable(&mut self, groups: u32, now: Duration) {
        self.enabled = groups;
        self.keep_alive =
            (groups & AenqGroup::KeepAlive.bit() != 0).then(|| now + KEEP_ALIVE_INTERVAL);
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.keep_alive
    }
}

impl Nic {
    pub(super) fn set_up_async_events(&mut self) {
        let size = size_of::<AenqEntry>();
        self.events.ring = self
            .registers
            .ring(regs::AENQ_BASE, regs::AENQ_CAPS, size, &self.host);
    }

    /// Raises the vector that the register `caps` names.
    pub(super) fn raise_admin_interrupt(&mut self, caps: usize) {
        self.events.held = Some(regs::QUEUE_MSIX_VECTOR.get(self.registers.get(caps)));
        self.raise_held_interrupt();
    }

    pub(super) fn raise_held_interrupt(&mut self) {
        if self.registers.get(regs::INTR_MASK) & 1 == 0 {
            if let Some(vector) = self
                .events
                .held
                .take()
                .filter(|&v| v < self.config.vectors())
            {
                (self.host.interrupt)(vector);
            }
        }
    }

    pub(crate) fn report(&mut self, group: AenqGroup, event: AenqEntry) {
        if self.events.enabled & group.bit() != 0 {
            let timestamp = self.host.now.as_micros() as u64;
            self.write_async_event(AenqEntry {
                group: group as u16,
                timestamp,
                ..event
            });
        }
    }

    /// How many events the driver's doorbell says that it has yet to consume, and the queue's depth.
    fn unconsumed_events(&self) -> Option<(u32, u32)> {
        let cursor = self.events.ring.as_ref()?.cursor;
        let consumed = self.registers.get(regs::AENQ_CONS_DB);
        Some((
            (cursor.count() as u32).wrapping_sub(consumed),
            cursor.depth() as u32,
        ))
    }

    pub(crate) fn has_room_for_event(&self) -> bool {
        self.unconsumed_events()
            .is_some_and(|(unconsumed, depth)| unconsumed < depth)
    }

    /// Fails the device if the doorbell's count, which has 32 bits, is of no event in the queue.
    pub(super) fn check_event_doorbell(&mut self, consumed: u32) {
        if self
            .unconsumed_events()
            .is_some_and(|(unconsumed, depth)| unconsumed > depth)
        {
            failure!(
                self.host,
                "the asynchronous event queue is broken: its doorbell cannot be {consumed}"
            );
            self.fail();
        }
    }

    fn write_async_event(&mut self, event: AenqEntry) {
        let (working, has_room) = (self.is_working(), self.has_room_for_event());
        let Some(ring) = self.events.ring.as_mut().filter(|_| working) else {
            return;
        };
        if !has_room {
            return trace!(
                self.host,
                "dropped an asynchronous event: the queue is full"
            );
        }
        match ring.push(&self.host.memory, event) {
            Ok(()) => self.raise_admin_interrupt(regs::AENQ_CAPS),
            Err(why) => trace!(self.host, "cannot report an asynchronous event: {why}"),
        }
    }

    pub(super) fn keep_alive(&mut self) {
        if self
            .events
            .keep_alive
            .is_some_and(|due| due <= self.host.now)
        {
            self.events.keep_alive = Some(self.host.now + KEEP_ALIVE_INTERVAL);
            self.report(AenqGroup::KeepAlive, AenqEntry::default());
        }
    }

    /// Stops the device until it is reset.
    pub(crate) fn fail(&mut self) {
        self.host.memory.revoke_leases();
        self.report(AenqGroup::FatalError, AenqEntry::default());
        self.registers.fatal = true;
    }

    pub(crate) fn warn(&mut self) {
        self.report(AenqGroup::Warning, AenqEntry::default());
        self.report(AenqGroup::Notification, AenqEntry::default());
    }

    /// Writes an event of no known group, and to each EQ events of any kind and for any CQ.
    pub(crate) fn report_wild_events(&mut self, strike: &mut Strike) {
        let mut event: AenqEntry = zerocopy::transmute!(strike.random::<64>());
        event.group |= 8;
        self.write_async_event(event);
        if self.is_working() {
            for eq in 0..self.config.max_eq {
                let event: Eqe = zerocopy::transmute!(strike.random::<16>());
                self.eqs.write(eq, event, &self.host);
                self.eqs.write(
                    eq,
                    Eqe {
                        common: Eqe::EVENT_TYPE_COMPLETION,
                        ..event
                    },
                    &self.host,
                );
            }
        }
    }
}

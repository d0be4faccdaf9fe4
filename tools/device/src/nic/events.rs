// SPDX-License-Identifier: GPL-2.0

//! Asynchronous events, event queues, and the interrupts that announce them.

use super::{Nic, ring::Ring};
use crate::{
    error::{Refusal, check},
    world::World,
};
use ferry_abi::{
    admin::{CqId, CreateEq, DestroyEq, EqId},
    event::{AsyncEvent, Event, Group},
    regs,
};
use std::time::Duration;

/// Holds an event from every CQ that can be configured.
pub(super) const MAX_EQ_DEPTH: u32 = 4096;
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
        self.keep_alive = (groups & Group::KeepAlive.bit() != 0).then(|| now + KEEP_ALIVE_INTERVAL);
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.keep_alive
    }
}

pub(super) struct Eq {
    ring: Ring,
    pub(super) vector: u32,
    armed: bool,
    /// Events were written that no interrupt has announced.
    unannounced: bool,
    pub(super) users: u32,
}

impl Nic {
    pub(super) fn set_up_async_events(&mut self, world: &mut World) {
        let size = size_of::<AsyncEvent>();
        self.state.events.ring =
            self.ring_from_registers(regs::AENQ_BASE, regs::AENQ_CAPS, size, world);
    }

    /// Raises the vector that the register `caps` names.
    pub(super) fn raise_admin_interrupt(&mut self, caps: usize) {
        self.state.events.held = Some(regs::QUEUE_VECTOR.get(self.state.registers.get(caps)));
        self.raise_held_interrupt();
    }

    pub(super) fn raise_held_interrupt(&mut self) {
        if self.state.registers.get(regs::INTERRUPT_MASK) & 1 == 0 {
            if let Some(vector) =
                self.state.events.held.take().filter(|&v| v < self.config.vectors())
            {
                (self.interrupt)(vector);
            }
        }
    }

    fn report(&mut self, group: Group, world: &mut World) {
        if self.state.events.enabled & group.bit() != 0 {
            let timestamp = world.now.as_micros() as u64;
            self.write_async_event(
                AsyncEvent { group: group as u16, timestamp, ..Default::default() },
                world,
            );
        }
    }

    fn write_async_event(&mut self, event: AsyncEvent, world: &mut World) {
        let (working, consumed) =
            (self.is_working(), self.state.registers.get(regs::AENQ_DOORBELL));
        let Some(ring) = self.state.events.ring.as_mut().filter(|_| working) else { return };
        if usize::from(ring.cursor.doorbell().wrapping_sub(consumed as u16)) >= ring.cursor.depth()
        {
            return trace!(world, self.index, "dropped an asynchronous event: the queue is full");
        }
        match ring.push(&self.memory, event) {
            Ok(()) => self.raise_admin_interrupt(regs::AENQ_CAPS),
            Err(why) => trace!(world, self.index, "cannot report an asynchronous event: {why}"),
        }
    }

    pub(super) fn keep_alive(&mut self, world: &mut World) {
        if self.state.events.keep_alive.is_some_and(|due| due <= world.now) {
            self.state.events.keep_alive = Some(world.now + KEEP_ALIVE_INTERVAL);
            self.report(Group::KeepAlive, world);
        }
    }

    /// Stops the device until it is reset.
    pub(crate) fn fail(&mut self, world: &mut World) {
        self.report(Group::Fatal, world);
        self.state.registers.fatal = true;
    }

    pub(crate) fn warn(&mut self, world: &mut World) {
        self.report(Group::Warning, world);
        self.report(Group::Notification, world);
    }

    /// Writes an event of no known group, and to each EQ events of any kind and for any CQ.
    pub(crate) fn report_nonsense(&mut self, world: &mut World) {
        let mut event: AsyncEvent = zerocopy::transmute!(world.faults.random::<64>());
        event.group |= 8;
        self.write_async_event(event, world);
        if self.is_working() {
            for eq in 0..self.config.max_eq {
                let event: Event = zerocopy::transmute!(world.faults.random::<16>());
                self.write_event(eq, event, world);
                self.write_event(eq, Event { control: Event::COMPLETION, ..event }, world);
            }
        }
    }

    pub(super) fn create_eq(&mut self, command: &CreateEq) -> Result<EqId, Refusal> {
        let CreateEq { depth, vector, entry_words, base, events } = *command;
        check("the entry size", entry_words, usize::from(entry_words) * 4 == size_of::<Event>())?;
        check("the events", events, events == CreateEq::COMPLETION_EVENTS)?;
        check("the vector", vector, u32::from(vector) < self.config.vectors())?;
        check("the depth", depth, u32::from(depth) <= MAX_EQ_DEPTH)?;
        let ring = Ring::new(base.get(), depth.into(), size_of::<Event>())?;
        let eq = Eq { ring, vector: vector.into(), armed: false, unannounced: false, users: 0 };
        Ok(EqId(self.state.eqs.insert(eq)? as u16))
    }

    pub(super) fn destroy_eq(&mut self, command: &DestroyEq) -> Result<(), Refusal> {
        if self.state.eqs.get(command.eq.0)?.users > 0 {
            return Err(Refusal::Busy("EQ"));
        }
        self.state.eqs.remove(command.eq.0).map(drop)
    }

    pub(super) fn report_completion(&mut self, eq: EqId, cq: CqId, world: &mut World) {
        let event = Event { control: Event::KIND.put(Event::COMPLETION), cq, ..Default::default() };
        self.write_event(eq.0.into(), event, world);
    }

    fn write_event(&mut self, number: u32, event: Event, world: &mut World) {
        let Ok(eq) = self.state.eqs.get_mut(number) else { return };
        if let Err(why) = eq.ring.push(&self.memory, event) {
            return trace!(world, self.index, "cannot write to EQ {number}: {why}");
        }
        eq.unannounced = true;
        if eq.armed {
            self.arm_eq(number);
        }
    }

    /// Raises an EQ's interrupt now if it has news, or else when it next does.
    pub(super) fn arm_eq(&mut self, number: u32) {
        if let Ok(eq) = self.state.eqs.get_mut(number) {
            eq.armed = !std::mem::take(&mut eq.unannounced);
            if !eq.armed {
                (self.interrupt)(eq.vector);
            }
        }
    }
}

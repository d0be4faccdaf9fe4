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
use std::{collections::BTreeSet, time::Duration};

/// Holds an event from every CQ that an EFA can be configured with.
pub(crate) const MAX_EQ_DEPTH: u32 = 4096;
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct AsyncEvents {
    ring: Option<Ring>,
    enabled: u32,
    keep_alive: Option<Duration>,
    /// A vector that was to be raised while it was masked.
    held: Option<u32>,
}

impl AsyncEvents {
    pub(crate) fn enabled(&self) -> u32 {
        self.enabled
    }

    pub(crate) fn enable(&mut self, groups: u32, now: Duration) {
        self.enabled = groups;
        self.keep_alive = (groups & Group::KeepAlive.bit() != 0).then(|| now + KEEP_ALIVE_INTERVAL);
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.keep_alive
    }
}

pub(crate) struct Eq {
    ring: Ring,
    pub(crate) vector: u32,
    pub(crate) armed: bool,
    /// The RoCE device's events. They are written only while the queue is armed, so it cannot overflow.
    pub(crate) backlog: BTreeSet<CqId>,
    /// Events were written that no interrupt has announced.
    unannounced: bool,
    pub(crate) users: u32,
}

fn completion_event(cq: CqId) -> Event {
    Event { control: Event::KIND.put(Event::COMPLETION), cq, ..Default::default() }
}

impl Nic {
    pub(crate) fn set_up_async_events(&mut self, world: &mut World) {
        let size = size_of::<AsyncEvent>();
        self.state.events.ring =
            self.ring_from_registers(regs::AENQ_BASE, regs::AENQ_CAPS, size, world);
    }

    /// Raises the vector that the register `caps` names.
    pub(crate) fn raise_admin_interrupt(&mut self, caps: usize) {
        self.state.events.held = Some(regs::QUEUE_VECTOR.get(self.state.registers.get(caps)));
        self.raise_held_interrupt();
    }

    pub(crate) fn raise_held_interrupt(&mut self) {
        if self.state.registers.get(regs::INTERRUPT_MASK) & 1 == 0 {
            if let Some(vector) =
                self.state.events.held.take().filter(|&v| v < self.config.vectors())
            {
                (self.interrupt)(vector);
            }
        }
    }

    pub(crate) fn report(&mut self, group: Group, event: AsyncEvent, world: &mut World) {
        if self.state.events.enabled & group.bit() != 0 {
            let timestamp = world.now.as_micros() as u64;
            self.write_async_event(AsyncEvent { group: group as u16, timestamp, ..event }, world);
        }
    }

    pub(crate) fn has_room_for_event(&self) -> bool {
        let consumed = self.state.registers.get(regs::AENQ_DOORBELL) as u16;
        self.state.events.ring.as_ref().is_some_and(|ring| {
            usize::from(ring.cursor.doorbell().wrapping_sub(consumed)) < ring.cursor.depth()
        })
    }

    fn write_async_event(&mut self, event: AsyncEvent, world: &mut World) {
        let (working, has_room) = (self.is_working(), self.has_room_for_event());
        let Some(ring) = self.state.events.ring.as_mut().filter(|_| working) else { return };
        if !has_room {
            return trace!(world, self.index, "dropped an asynchronous event: the queue is full");
        }
        match ring.push(&self.memory, event) {
            Ok(()) => self.raise_admin_interrupt(regs::AENQ_CAPS),
            Err(why) => trace!(world, self.index, "cannot report an asynchronous event: {why}"),
        }
    }

    pub(crate) fn keep_alive(&mut self, world: &mut World) {
        if self.state.events.keep_alive.is_some_and(|due| due <= world.now) {
            self.state.events.keep_alive = Some(world.now + KEEP_ALIVE_INTERVAL);
            self.report(Group::KeepAlive, AsyncEvent::default(), world);
        }
    }

    /// Stops the device until it is reset.
    pub(crate) fn fail(&mut self, world: &mut World) {
        self.report(Group::Fatal, AsyncEvent::default(), world);
        self.state.registers.fatal = true;
    }

    pub(crate) fn warn(&mut self, world: &mut World) {
        self.report(Group::Warning, AsyncEvent::default(), world);
        self.report(Group::Notification, AsyncEvent::default(), world);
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

    pub(crate) fn create_eq(&mut self, command: &CreateEq) -> Result<EqId, Refusal> {
        let CreateEq { depth, vector, entry_words, base, events } = *command;
        check("the entry size", entry_words, usize::from(entry_words) * 4 == size_of::<Event>())?;
        check("the events", events, events == CreateEq::COMPLETION_EVENTS)?;
        check("the vector", vector, u32::from(vector) < self.config.vectors())?;
        check("the depth", depth, u32::from(depth) <= MAX_EQ_DEPTH)?;
        let ring = Ring::new(base.get(), depth.into(), size_of::<Event>())?;
        let eq = Eq {
            ring,
            vector: vector.into(),
            armed: false,
            backlog: BTreeSet::new(),
            unannounced: false,
            users: 0,
        };
        Ok(EqId(self.state.eqs.insert(eq)? as u16))
    }

    pub(crate) fn destroy_eq(&mut self, command: &DestroyEq) -> Result<(), Refusal> {
        if self.state.eqs.get(command.eq.0)?.users > 0 {
            return Err(Refusal::Busy("EQ"));
        }
        self.state.eqs.remove(command.eq.0).map(drop)
    }

    pub(crate) fn report_completion(&mut self, eq: EqId, cq: CqId, world: &mut World) {
        self.write_event(eq.0.into(), completion_event(cq), world);
    }

    fn write_event(&mut self, number: u32, event: Event, world: &mut World) {
        let Ok(eq) = self.state.eqs.get_mut(number) else { return };
        if let Err(why) = eq.ring.push(&self.memory, event) {
            return trace!(world, self.index, "cannot write to EQ {number}: {why}");
        }
        eq.unannounced = true;
        if eq.armed {
            self.arm_eq(number, world);
        }
    }

    /// Raises an EQ's interrupt now if it has news, or else when it next does.
    pub(crate) fn arm_eq(&mut self, number: u32, world: &mut World) {
        if let Ok(eq) = self.state.eqs.get_mut(number) {
            for cq in std::iter::from_fn(|| eq.backlog.pop_first()).take(eq.ring.cursor.depth()) {
                match eq.ring.push(&self.memory, completion_event(cq)) {
                    Ok(()) => eq.unannounced = true,
                    Err(why) => trace!(world, self.index, "cannot write to EQ {number}: {why}"),
                }
            }
            eq.armed = !std::mem::take(&mut eq.unannounced);
            if !eq.armed {
                (self.interrupt)(eq.vector);
            }
        }
    }
}

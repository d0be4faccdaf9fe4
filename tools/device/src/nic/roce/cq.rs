// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use super::{
    Counter, Nic,
    queue::{Queue, check_shape},
};
use crate::{
    error::{Refusal, check_reserved},
    fault::Site,
    memory::{DmaFault, GuestMemory},
    world::World,
};
use ferry_abi::{
    admin::{Buffer, CqId, DestroyCq, EqId},
    roce::{
        admin::{CreateCq, ResizeCq},
        event::ObjectEvent,
        io::Cqe,
        queue::{Shape, header},
    },
};
use std::sync::atomic::{Ordering, fence};
use zerocopy::IntoBytes;

/// The two ways to be armed, which index what is kept for each.
const ARMS: [usize; 2] = [header::ARM_ANY, header::ARM_SOLICITED];

pub(super) struct Cq {
    pub(super) queue: Queue,
    pub(super) eq: EqId,
    /// The number of queues that complete here.
    pub(super) users: u32,
    pub(super) broken: bool,
    /// The arming words as they were at the last event.
    served: [u32; 2],
    /// For each way to be armed: the count after the last fresh entry that it covers.
    fresh: [Option<u32>; 2],
    /// An entry was written while the queue was armed for it.
    owes_event: bool,
}

/// Where a queue's completions go.
#[derive(Clone, Copy, Default)]
pub(super) struct Sink {
    pub(super) cq: CqId,
    pub(super) cookie: u32,
}

impl Queue {
    fn push(&mut self, memory: &GuestMemory, mut entry: Cqe) -> Result<(), DmaFault> {
        entry.flags = entry.flags & !1 | u8::from(self.count & self.shape.depth == 0);
        memory.publish_entry(self.entry(self.count), &entry, size_of::<Cqe>())?;
        self.advance();
        Ok(())
    }

    fn unread(&self, memory: &GuestMemory) -> Result<u32, DmaFault> {
        Ok(self.count.wrapping_sub(self.get(memory, header::COUNT)?))
    }
}

impl Cq {
    fn is_armed(&self, memory: &GuestMemory, way: usize) -> bool {
        self.queue.get(memory, ARMS[way]).is_ok_and(|word| word != self.served[way])
    }

    /// Whether fresh entries call for an event. If so, the queue is no longer armed.
    fn take_event(&mut self, memory: &GuestMemory) -> bool {
        // Arming may have crossed an entry. One that has been read since needs no event.
        let unread = self.queue.unread(memory).unwrap_or(0);
        let fresh = std::mem::take(&mut self.fresh);
        let crossed = |way: usize| {
            fresh[way].is_some_and(|end| self.queue.count.wrapping_sub(end) < unread)
                && self.is_armed(memory, way)
        };
        if crossed(0) || crossed(1) {
            self.disarm(memory);
        }
        std::mem::take(&mut self.owes_event)
    }

    fn disarm(&mut self, memory: &GuestMemory) {
        if !std::mem::replace(&mut self.owes_event, true) {
            self.served = ARMS.map(|word| self.queue.get(memory, word).unwrap_or(0));
        }
    }
}

impl Nic {
    fn completion_ring(&self, memory: Buffer, flags: u8, depth: u32) -> Result<Queue, Refusal> {
        let shape = Shape { depth, stride: size_of::<Cqe>() as u32 };
        check_shape::<Cqe>(shape, self.config.max_cq_depth)?;
        Ok(Queue::new(self.queue_pages(memory, flags, shape.bytes())?, 0, shape))
    }

    pub(super) fn add_cq(&mut self, command: &CreateCq, flags: u8) -> Result<CqId, Refusal> {
        check_reserved(command.reserved == 0)?;
        let queue = self.completion_ring(command.memory, flags, command.depth)?;
        let (eq, pages) = (self.state.eqs.get_mut(command.eq.0)?, queue.pages.len());
        let id = self.state.roce.cqs.insert(Cq {
            queue,
            eq: command.eq,
            users: 0,
            broken: false,
            served: [0; 2],
            fresh: [None; 2],
            owes_event: false,
        })?;
        eq.users += 1;
        self.state.roce.queue_pages += pages;
        Ok(CqId(id as u16))
    }

    pub(super) fn resize_cq(&mut self, command: &ResizeCq, flags: u8) -> Result<(), Refusal> {
        check_reserved(command.reserved == 0)?;
        let mut new = self.completion_ring(command.memory, flags, command.depth)?;
        let roce = &mut self.state.roce;
        let cq = roce.cqs.get_mut(command.cq.0)?;
        let unread = cq.queue.unread(&self.memory)?;
        if cq.broken || unread > new.shape.depth.min(cq.queue.shape.depth) {
            return Err(Refusal::Illegal("the CQ's entries do not fit"));
        }
        for back in (1..=unread).rev() {
            let entry =
                self.memory.read_value(cq.queue.entry(cq.queue.count.wrapping_sub(back)))?;
            new.push(&self.memory, entry)?;
        }
        let moved = new.count.wrapping_sub(cq.queue.count);
        cq.fresh = cq.fresh.map(|end| end.map(|end| end.wrapping_add(moved)));
        roce.queue_pages = roce.queue_pages - cq.queue.pages.len() + new.pages.len();
        cq.queue = new;
        Ok(())
    }

    pub(super) fn remove_cq(&mut self, &DestroyCq { cq: id }: &DestroyCq) -> Result<(), Refusal> {
        let roce = &mut self.state.roce;
        if roce.cqs.get(id.0)?.users > 0 {
            return Err(Refusal::Busy("CQ"));
        }
        let cq = roce.cqs.remove(id.0)?;
        roce.queue_pages -= cq.queue.pages.len();
        roce.forget_notices(id.0.into(), &[ObjectEvent::CqOverrun]);
        let eq = self.state.eqs.get_mut(cq.eq.0)?;
        eq.users -= 1;
        eq.backlog.remove(&id);
        Ok(())
    }

    /// Writes a completion, and says whether the queue took it.
    pub(super) fn complete(
        &mut self,
        sink: Sink,
        entry: Cqe,
        solicited: bool,
        world: &mut World,
    ) -> bool {
        let (memory, roce) = (&self.memory, &mut self.state.roce);
        let Some(cq) = roce.cqs.get_mut(sink.cq.0).ok().filter(|cq| !cq.broken) else {
            return false;
        };
        let ways = 0..=usize::from(solicited || entry.status != 0);
        let mut entry = Cqe { cookie: sink.cookie, ..entry };
        if world.faults.strike(self.index, Site::Completion).is_some() {
            world.faults.scramble(&mut entry.as_mut_bytes()[..16]);
        }
        if !cq.owes_event && ways.clone().any(|way| cq.is_armed(memory, way)) {
            cq.disarm(memory);
        }
        let has_room = cq.queue.unread(memory).is_ok_and(|unread| unread < cq.queue.shape.depth);
        if !has_room || cq.queue.push(memory, entry).is_err() {
            cq.broken = true;
            trace!(world, self.index, "cq {:?} has overrun", sink.cq);
            roce.notify(ObjectEvent::CqOverrun, sink.cq.0.into());
            return false;
        }
        if cq.fresh[0].is_none() {
            roce.fresh_cqs.push(sink.cq);
        }
        ways.for_each(|way| cq.fresh[way] = Some(cq.queue.count));
        true
    }

    pub(super) fn announce_completions(&mut self, world: &mut World) {
        if self.state.roce.fresh_cqs.is_empty() {
            return;
        }
        // Software arms and then polls, so one of us sees the other's store.
        fence(Ordering::SeqCst);
        let mut eqs = 0u64;
        while let Some(id) = self.state.roce.fresh_cqs.pop() {
            let Ok(cq) = self.state.roce.cqs.get_mut(id.0) else { continue };
            if let (true, Ok(eq)) = (cq.take_event(&self.memory), self.state.eqs.get_mut(cq.eq.0)) {
                self.counters.add(Counter::CQ_EVENTS, 1);
                eq.backlog.insert(id);
                eqs |= u64::from(eq.armed) << cq.eq.0;
            }
        }
        while eqs != 0 {
            self.arm_eq(eqs.trailing_zeros(), world);
            eqs &= eqs - 1;
        }
    }
}

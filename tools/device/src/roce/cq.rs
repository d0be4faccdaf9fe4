// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Completion queues.

use super::{
    notices::Notices,
    queue::{Queue, QueuePages, check_shape},
};
use crate::{
    config::Config,
    error::{AdminError, check_reserved},
    fault::InjectionPoint,
    memory::{DmaFault, GuestMemory},
    nic::{Counter, Nic},
    table::Table,
};
use ferry_abi::{
    admin::{CqId, CtrlBuffInfo, DestroyCq, EqId},
    roce::{
        admin::{CreateCq, ModerateCq, ResizeCq},
        event::ObjectEvent,
        io::Cqe,
        queue::{CqeFormat, RingLayout, header},
    },
};
use std::{
    sync::atomic::{Ordering, fence},
    time::Duration,
};
use zerocopy::IntoBytes;

/// Where an entry's timestamp is, from its start.
const TIMESTAMP: u64 = size_of::<Cqe>() as u64;
/// The two ways to be armed, which index what is kept for each.
const ARMS: [usize; 2] = [header::ARM_NEXT_COMP, header::ARM_SOLICITED];

struct Cq {
    queue: Queue,
    eq: EqId,
    /// The number of queues that complete here.
    users: u32,
    broken: bool,
    /// The arming words as they were at the last event.
    served: [u32; 2],
    /// For each way to be armed: the count after the last fresh entry that it covers.
    fresh: [Option<u32>; 2],
    /// An entry was written while the queue was armed for it.
    owes_event: bool,
    moderation: Moderation,
}

/// Holds an event back until there have been `count` completions, or for `period`.
#[derive(Default)]
struct Moderation {
    count: u16,
    period: Duration,
    /// The completions since the last event.
    since: u32,
    /// That of the event which is being held.
    deadline: Option<Duration>,
}

impl Moderation {
    /// Whether the event that it holds is to be raised now.
    fn release(&mut self, now: Duration) -> bool {
        let is_full = self.since >= self.count.into();
        let is_due = self
            .deadline
            .take_if(|deadline| is_full || *deadline <= now)
            .is_some();
        self.since = if is_due { 0 } else { self.since };
        is_due
    }
}

/// Where a queue's completions go.
#[derive(Clone, Copy, Default)]
pub(super) struct Sink {
    pub(super) cq: CqId,
    pub(super) cookie: u32,
}

/// What a completion is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Request,
    Receive { solicited: bool },
}

impl Queue {
    fn has_timestamps(&self) -> bool {
        self.shape.stride as usize > size_of::<Cqe>()
    }

    /// `timestamp` gives the bytes that follow the entry, if the ring has room for them.
    fn push(
        &mut self,
        memory: &GuestMemory,
        mut entry: Cqe,
        timestamp: impl FnOnce() -> Result<u64, DmaFault>,
    ) -> Result<(), DmaFault> {
        if self.has_timestamps() {
            memory.write(self.entry(self.count) + TIMESTAMP, timestamp()?.as_bytes())?;
        }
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
        self.queue
            .get(memory, ARMS[way])
            .is_ok_and(|word| word != self.served[way])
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

fn read_ring(
    memory: CtrlBuffInfo,
    flags: u8,
    (depth, timestamps): (u32, bool),
    nic: &Nic,
    pages: &QueuePages,
) -> Result<Queue, AdminError> {
    let shape = RingLayout {
        depth,
        stride: CqeFormat::new(timestamps).stride(),
    };
    check_shape::<Cqe>(shape, nic.config.max_cq_depth)?;
    Ok(Queue::new(
        pages.read(memory, flags, shape.queue_size(), nic)?,
        0,
        shape,
    ))
}

pub(super) struct Cqs {
    table: Table<Cq>,
    /// Those with entries that have not been checked against their arming.
    fresh: Vec<CqId>,
    /// Those whose events are being held.
    held: Vec<CqId>,
}

impl Cqs {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            table: Table::new("CQ", config.max_cq),
            fresh: Vec::new(),
            held: Vec::new(),
        }
    }

    pub(super) fn create(
        &mut self,
        command: &CreateCq,
        flags: u8,
        nic: &mut Nic,
        pages: &mut QueuePages,
    ) -> Result<CqId, AdminError> {
        check_reserved(command.flags & !CreateCq::TIMESTAMPS == 0)?;
        let (queue, eq) = (
            read_ring(
                command.memory,
                flags,
                (command.depth, command.flags != 0),
                nic,
                pages,
            )?,
            command.eqn,
        );
        nic.eqs.check_exists(eq).and(self.table.next_slot())?;
        nic.eqs.attach_cq(eq)?;
        pages.count(&queue, 1);
        let (served, fresh, moderation) = Default::default();
        let cq = Cq {
            queue,
            eq,
            users: 0,
            broken: false,
            served,
            fresh,
            owes_event: false,
            moderation,
        };
        self.table.insert(cq).map(|id| CqId(id as u16))
    }

    pub(super) fn resize(
        &mut self,
        command: &ResizeCq,
        flags: u8,
        nic: &Nic,
        pages: &mut QueuePages,
    ) -> Result<(), AdminError> {
        check_reserved(command.reserved == 0)?;
        let (cq, memory) = (self.table.get_mut(command.cqn.0)?, &nic.host.memory);
        let mut new = read_ring(
            command.memory,
            flags,
            (command.depth, cq.queue.has_timestamps()),
            nic,
            pages,
        )?;
        let unread = cq.queue.unread(memory)?;
        if cq.broken || unread > new.shape.depth.min(cq.queue.shape.depth) {
            return Err(AdminError::Illegal("the CQ's entries do not fit"));
        }
        for back in (1..=unread).rev() {
            let old = cq.queue.entry(cq.queue.count.wrapping_sub(back));
            new.push(memory, memory.read_value(old)?, || {
                memory.read_value(old + TIMESTAMP)
            })?;
        }
        let moved = new.count.wrapping_sub(cq.queue.count);
        cq.fresh = cq.fresh.map(|end| end.map(|end| end.wrapping_add(moved)));
        pages.count(&new, 1);
        pages.count(&std::mem::replace(&mut cq.queue, new), -1);
        Ok(())
    }

    pub(super) fn moderate(
        &mut self,
        &ModerateCq {
            cqn: cq,
            cq_count: count,
            cq_period: period,
            reserved,
        }: &ModerateCq,
    ) -> Result<(), AdminError> {
        check_reserved(reserved == 0)?;
        let moderation = &mut self.table.get_mut(cq.0)?.moderation;
        (moderation.count, moderation.period, moderation.since) =
            (count, Duration::from_micros(period.into()), 0);
        Ok(())
    }

    /// When the next event that is being held is due.
    pub(super) fn deadline(&self) -> Option<Duration> {
        self.held
            .iter()
            .filter_map(|id| self.table.get(id.0).ok()?.moderation.deadline)
            .min()
    }

    pub(super) fn destroy(
        &mut self,
        &DestroyCq { cq_idx: id }: &DestroyCq,
        nic: &mut Nic,
        pages: &mut QueuePages,
        notices: &mut Notices,
    ) -> Result<(), AdminError> {
        if self.table.get(id.0)?.users > 0 {
            return Err(AdminError::Busy("CQ"));
        }
        let cq = self.table.remove(id.0)?;
        pages.count(&cq.queue, -1);
        notices.forget(id.0.into(), &[ObjectEvent::CqErr]);
        nic.eqs.detach_cq(cq.eq, id)
    }

    pub(super) fn sink(&self, cq: CqId, cookie: u32) -> Result<Sink, AdminError> {
        self.table.get(cq.0).map(|_| Sink { cq, cookie })
    }

    pub(super) fn count(&mut self, sink: Sink, change: i32) -> Result<(), AdminError> {
        self.table
            .get_mut(sink.cq.0)
            .map(|cq| cq.users = cq.users.wrapping_add_signed(change))
    }

    /// Writes a completion, and says whether the queue took it.
    pub(super) fn complete(
        &mut self,
        sink: Sink,
        entry: Cqe,
        origin: Origin,
        nic: &mut Nic,
        notices: &mut Notices,
    ) -> bool {
        let Some(cq) = self.table.get_mut(sink.cq.0).ok().filter(|cq| !cq.broken) else {
            return false;
        };
        let solicited = origin == Origin::Receive { solicited: true };
        let (request, qp) = (
            (origin == Origin::Request).then_some(entry.tag.into()),
            entry.qp_num.0,
        );
        let (memory, ways) = (
            &nic.host.memory,
            0..=usize::from(solicited || entry.status != 0),
        );
        let mut entry = Cqe {
            cookie: sink.cookie,
            ..entry
        };
        if let Some(mut injection) = nic.faults.inject_at(InjectionPoint::Cqe) {
            injection.corrupt_field(&mut entry.as_mut_bytes()[..16]);
        }
        if !cq.owes_event && ways.clone().any(|way| cq.is_armed(memory, way)) {
            cq.disarm(memory);
        }
        let has_room = cq
            .queue
            .unread(memory)
            .is_ok_and(|unread| unread < cq.queue.shape.depth);
        if !has_room
            || cq
                .queue
                .push(memory, entry, || Ok(nic.host.timestamp()))
                .is_err()
        {
            cq.broken = true;
            failure!(nic.host, "cq {:?} has overrun", sink.cq);
            if let Some(checker) = nic.checker.as_ref().filter(|_| !has_room) {
                checker.report_cq_overrun(sink.cq.0, cq.queue.shape.depth, qp, request);
            }
            notices.notify(ObjectEvent::CqErr, sink.cq.0.into());
            return false;
        }
        cq.moderation.since = cq.moderation.since.saturating_add(1);
        if cq.fresh[0].is_none() {
            self.fresh.push(sink.cq);
        }
        ways.for_each(|way| cq.fresh[way] = Some(cq.queue.count));
        true
    }

    /// Raises the events that new entries call for.
    pub(super) fn announce(&mut self, nic: &mut Nic) {
        if self.fresh.is_empty() && self.held.is_empty() {
            return;
        }
        // Software arms and then polls, so one of us sees the other's store.
        fence(Ordering::SeqCst);
        let (mut eqs, now) = (0u64, nic.host.now);
        while let Some(id) = self.fresh.pop() {
            let Ok(cq) = self.table.get_mut(id.0) else {
                continue;
            };
            if cq.take_event(&nic.host.memory) && cq.moderation.deadline.is_none() {
                cq.moderation.deadline = Some(now + cq.moderation.period);
                self.held.push(id);
            }
        }
        self.held.retain(|&id| {
            let Ok(cq) = self.table.get_mut(id.0) else {
                return false;
            };
            if cq.moderation.release(now) {
                nic.counters.add(Counter::CQ_EVENTS, 1);
                eqs |= u64::from(nic.eqs.defer(cq.eq, id)) << cq.eq.0;
            }
            cq.moderation.deadline.is_some()
        });
        while eqs != 0 {
            nic.eqs.arm(eqs.trailing_zeros(), &nic.host);
            eqs &= eqs - 1;
        }
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn describe(&self) -> impl Iterator<Item = String> {
        self.table.iter().map(|(id, Cq { queue, eq, .. })| {
            format!(
                "cq {id:#x} depth={} entries={} eq={eq:?}",
                queue.shape.depth, queue.count
            )
        })
    }
}

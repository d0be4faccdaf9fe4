// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The RoCE device's CQs: their admin commands, the writing of CQEs, and completion events.
//!
//! Terms:
//!
//! - An EQ is an event queue, which tells the driver which CQs have completion events.
//! - An entry's *count* is its sequence number in its queue: the number of entries before it.
//! - `QueuePages` counts the pages in all of a NIC's queues, which `--set page-budget` limits.
//! - The *checker* looks for a program's mistakes under `ferry run --check`.
//! - `failure!` only logs a line, which `ferry run` shows if the user's program fails.

mod arming;
mod moderation;
mod ring;

use super::{
    events::PendingEvents,
    queue::{Queue, QueuePages},
};
use crate::{
    config::Config,
    error::{AdminError, check_reserved},
    fault::InjectionPoint,
    nic::{Counter, Nic},
    table::Table,
};
use arming::Arming;
use ferry_abi::{
    admin::{CqId, DestroyCq, EqId},
    roce::{
        admin::{CreateCq, ModerateCq, ResizeCq},
        event::ObjectEvent,
        io::{Cqe, WcStatus},
        queue::CqeFormat,
    },
};
use moderation::Moderation;
use std::{
    mem::offset_of,
    sync::atomic::{Ordering, fence},
    time::Duration,
};
use zerocopy::IntoBytes;

/// The CQ on which a work queue completes, and the work queue's *cookie*: a number that software
/// has chosen, and that each CQE repeats so that software can find the queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct CqBinding {
    cqn: CqId,
    cookie: u32,
}

/// The kind of WR that a CQE is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CqeKind {
    Send,
    Receive,
    /// A receive whose message has asked for a solicited event.
    SolicitedReceive,
}

/// A CQ cannot take a CQE, because it has overrun or its memory is gone.
pub(crate) struct BrokenCq;

struct Cq {
    queue: Queue,
    eqn: EqId,
    /// The number of work queues that complete on this CQ.
    users: u32,
    is_broken: bool,
    arming: Arming,
    moderation: Moderation,
}

/// The CQs of a NIC.
pub(crate) struct CqTable {
    table: Table<Cq>,
    /// The CQs that have had CQEs since the last [`Self::raise_events`].
    with_new_cqes: Vec<CqId>,
    /// The CQs that have an event which their moderation delays.
    with_delayed_event: Vec<CqId>,
}

impl CqTable {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            table: Table::new("CQ", config.max_cq),
            with_new_cqes: Vec::new(),
            with_delayed_event: Vec::new(),
        }
    }

    pub(crate) fn create(
        &mut self,
        command: &CreateCq,
        flags: u8,
        nic: &mut Nic,
        pages: &mut QueuePages,
    ) -> Result<CqId, AdminError> {
        check_reserved(command.flags & !CreateCq::TIMESTAMPS == 0)?;
        let format = CqeFormat::new(command.flags & CreateCq::TIMESTAMPS != 0);
        let queue = ring::open(command.memory, flags, command.depth, format, nic, pages)?;
        nic.eqs.check_exists(command.eqn)?;
        // Nothing may fail once the CQ has been attached to its EQ. So check first that the table
        // has room.
        self.table.next_slot()?;
        nic.eqs.attach_cq(command.eqn)?;
        // 1 adds the queue's pages to the NIC's total, as -1 subtracts them in `destroy`.
        pages.charge(&queue, 1);
        let index = self.table.insert(Cq {
            queue,
            eqn: command.eqn,
            users: 0,
            is_broken: false,
            arming: Arming::new(),
            moderation: Moderation::default(),
        })?;
        Ok(CqId(index as u16))
    }

    pub(crate) fn resize(
        &mut self,
        command: &ResizeCq,
        flags: u8,
        nic: &Nic,
        pages: &mut QueuePages,
    ) -> Result<(), AdminError> {
        check_reserved(command.reserved == 0)?;
        let cq = self.table.get_mut(command.cqn.0)?;
        let memory = &nic.host.memory;
        let format = ring::format(&cq.queue);
        let mut new_queue = ring::open(command.memory, flags, command.depth, format, nic, pages)?;
        let unpolled = ring::unpolled_cqes(&cq.queue, memory)?;
        if cq.is_broken || unpolled > cq.queue.layout.depth || unpolled > new_queue.layout.depth {
            return Err(AdminError::Illegal("the CQ's entries do not fit"));
        }
        ring::copy_newest(&cq.queue, &mut new_queue, unpolled, memory)?;
        cq.arming
            .shift_counts(new_queue.count.wrapping_sub(cq.queue.count));
        pages.replace(&mut cq.queue, new_queue);
        Ok(())
    }

    pub(crate) fn moderate(&mut self, command: &ModerateCq) -> Result<(), AdminError> {
        check_reserved(command.reserved == 0)?;
        let cq = self.table.get_mut(command.cqn.0)?;
        cq.moderation.configure(
            command.cq_count,
            Duration::from_micros(command.cq_period.into()),
        );
        Ok(())
    }

    pub(crate) fn destroy(
        &mut self,
        command: &DestroyCq,
        nic: &mut Nic,
        pages: &mut QueuePages,
        events: &mut PendingEvents,
    ) -> Result<(), AdminError> {
        let cqn = command.cq_idx;
        if self.table.get(cqn.0)?.users > 0 {
            return Err(AdminError::Busy("CQ"));
        }
        let cq = self.table.remove(cqn.0)?;
        pages.charge(&cq.queue, -1);
        events.discard_for_object(cqn.0.into(), &[ObjectEvent::CqErr]);
        nic.eqs.detach_cq(cq.eqn, cqn)
    }

    /// Returns the binding for a new work queue, if the CQ exists.
    pub(crate) fn binding(&self, cqn: CqId, cookie: u32) -> Result<CqBinding, AdminError> {
        self.table.get(cqn.0)?;
        Ok(CqBinding { cqn, cookie })
    }

    /// Adds `change`, which is 1 or -1, to the number of work queues that complete on a CQ.
    pub(crate) fn add_users(&mut self, binding: CqBinding, change: i32) -> Result<(), AdminError> {
        let cq = self.table.get_mut(binding.cqn.0)?;
        cq.users = cq.users.wrapping_add_signed(change);
        Ok(())
    }

    /// Writes `cqe`, with the cookie of `binding`. A CQ that cannot take it is broken from then on.
    pub(crate) fn write_cqe(
        &mut self,
        binding: CqBinding,
        cqe: Cqe,
        kind: CqeKind,
        nic: &mut Nic,
        events: &mut PendingEvents,
    ) -> Result<(), BrokenCq> {
        let cqn = binding.cqn;
        let cq = self.table.get_mut(cqn.0).map_err(|_| BrokenCq)?;
        if cq.is_broken {
            return Err(BrokenCq);
        }
        let mut entry = Cqe {
            cookie: binding.cookie,
            ..cqe
        };
        if let Some(mut injection) = nic.faults.inject_at(InjectionPoint::Cqe) {
            // The injected fault corrupts one of the fields before `imm_data`, since software finds
            // the WR by those.
            injection.corrupt_field(&mut entry.as_mut_bytes()[..offset_of!(Cqe, imm_data)]);
        }

        let memory = &nic.host.memory;
        let is_solicited =
            kind == CqeKind::SolicitedReceive || cqe.status != WcStatus::Success as u8;
        cq.arming.before_cqe(is_solicited, &cq.queue, memory);
        let depth = cq.queue.layout.depth;
        // This is `None` if the ring's header cannot be read.
        let unpolled_cqes = ring::unpolled_cqes(&cq.queue, memory).ok();
        if unpolled_cqes.is_some_and(|cqes| cqes < depth) {
            let written = ring::push(&mut cq.queue, memory, entry, || Ok(nic.host.timestamp()));
            if written.is_ok() {
                cq.moderation.count_cqe();
                if !cq.arming.has_new_cqes() {
                    self.with_new_cqes.push(cqn);
                }
                cq.arming.after_cqe(is_solicited, &cq.queue);
                return Ok(());
            }
        }

        cq.is_broken = true;
        let is_full = unpolled_cqes.is_some_and(|cqes| cqes >= depth);
        if is_full {
            failure!(nic.host, "cq {cqn:?} has overrun");
        } else {
            failure!(nic.host, "cq {cqn:?} has lost its ring's memory");
        }
        if let (Some(checker), true) = (&nic.checker, is_full) {
            // A send CQE's `tag` is its WQE's count, by which the checker knows the WR.
            let send_serial = (kind == CqeKind::Send).then_some(cqe.tag.into());
            checker.report_cq_overrun(cqn.0, depth, cqe.qp_num.0, send_serial);
        }
        events.add_for_object(ObjectEvent::CqErr, cqn.0.into());
        Err(BrokenCq)
    }

    /// Raises the completion events that are due, with at most one interrupt for each EQ.
    pub(crate) fn raise_events(&mut self, nic: &mut Nic) {
        if self.with_new_cqes.is_empty() && self.with_delayed_event.is_empty() {
            return;
        }
        // Software arms a CQ and then polls it. The device writes a CQE and then reads the arming.
        // With a barrier on each side, at least one of the two sees the other's store.
        fence(Ordering::SeqCst);
        let now = nic.host.now;
        while let Some(cqn) = self.with_new_cqes.pop() {
            let Ok(cq) = self.table.get_mut(cqn.0) else {
                continue;
            };
            let has_event = cq.arming.take_event(&cq.queue, &nic.host.memory);
            if has_event && cq.moderation.deadline().is_none() {
                cq.moderation.delay_event(now);
                self.with_delayed_event.push(cqn);
            }
        }

        // A bit for each armed EQ that has new events. The loop at the end arms each such EQ again,
        // which delivers all of its events with one interrupt.
        let mut eq_mask = 0u64;
        self.with_delayed_event.retain(|&cqn| {
            let Ok(cq) = self.table.get_mut(cqn.0) else {
                return false;
            };
            if cq.moderation.is_event_due(now) {
                cq.moderation.end_delay();
                nic.counters.add(Counter::CQ_EVENTS, 1);
                let is_eq_armed = nic.eqs.defer(cq.eqn, cqn);
                eq_mask |= u64::from(is_eq_armed) << cq.eqn.0;
            }
            cq.moderation.deadline().is_some()
        });
        while eq_mask != 0 {
            let eqn = eq_mask.trailing_zeros();
            nic.eqs.arm(eqn, &nic.host);
            eq_mask &= !(1 << eqn);
        }
    }

    /// Returns when the next delayed event is due.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.with_delayed_event
            .iter()
            .filter_map(|cqn| self.table.get(cqn.0).ok())
            .filter_map(|cq| cq.moderation.deadline())
            .min()
    }

    pub(crate) fn len(&self) -> usize {
        self.table.len()
    }

    /// Returns a line about each CQ, for `ferry ctl objects`.
    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        self.table.iter().map(|(cqn, cq)| {
            format!(
                "cq {cqn:#x} depth={} entries={} eq={:?}",
                cq.queue.layout.depth, cq.queue.count, cq.eqn
            )
        })
    }
}

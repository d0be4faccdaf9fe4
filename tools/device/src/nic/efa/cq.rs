// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use super::{Counter, Doorbell, Nic, ring::Ring};
use crate::{
    error::{Refusal, check, check_reserved},
    fault::Site,
    world::World,
};
use ferry_abi::{
    admin::{CqCreated, CqId, CreateCq, DestroyCq, EqId, UarId},
    io::{self, Cqe},
};
use zerocopy::IntoBytes;

pub(crate) struct Cq {
    pub(crate) uar: UarId,
    pub(crate) eq: Option<EqId>,
    pub(crate) depth: u16,
    /// The number of send and receive queues that complete here.
    pub(crate) users: u32,
    /// The entries written, in all rings.
    pub(crate) produced: u64,
    pub(crate) source_gid: bool,
    rings: Vec<Ring>,
    armed: bool,
    /// `produced` at the last event.
    announced: u64,
}

/// Where a send or receive queue's completions go.
#[derive(Clone, Copy)]
pub(crate) struct Sink {
    pub(crate) cq: CqId,
    pub(crate) ring: u16,
}

impl Nic {
    pub(crate) fn create_cq(&mut self, command: &CreateCq) -> Result<CqCreated, Refusal> {
        let CreateCq { mode, entry, depth, sub_cqs, uar, .. } = *command;
        let known = CreateCq::ENTRY_WORDS.mask() as u8 | CreateCq::SOURCE_GID;
        check_reserved(
            command.reserved == 0 && mode & !CreateCq::INTERRUPTS == 0 && entry & !known == 0,
        )?;
        let source_gid = entry & CreateCq::SOURCE_GID != 0;
        let size = CreateCq::ENTRY_WORDS.get(entry) as usize * 4;
        let valid = size == size_of::<Cqe>() || (size == Cqe::SHORT_SIZE && !source_gid);
        check("the entry size", size as u64, valid)?;
        check("the depth", depth, u32::from(depth) <= self.config.max_cq_depth)?;
        check("the number of sub-CQs", sub_cqs, u32::from(sub_cqs) == self.config.sub_cqs)?;
        let ring_size = u64::from(depth) * size as u64;
        let rings = (0..sub_cqs.into())
            .map(|ring: u64| {
                Ring::new(command.base.get().saturating_add(ring * ring_size), depth.into(), size)
            })
            .collect::<Result<_, _>>()?;
        let eq = (mode & CreateCq::INTERRUPTS != 0).then_some(command.eq);

        let state = &mut self.state;
        let owner = state.uars.get_mut(uar.0)?;
        let events = eq.map(|eq| state.eqs.get_mut(eq.0)).transpose()?;
        let cq = Cq {
            uar,
            eq,
            depth,
            users: 0,
            produced: 0,
            source_gid,
            rings,
            armed: false,
            announced: 0,
        };
        let id = state.cqs.insert(cq)?;
        owner.users += 1;
        let mut reply = CqCreated { cq: CqId(id as u16), depth, ..Default::default() };
        if let Some(events) = events {
            events.users += 1;
            reply.doorbell = Doorbell::Cq(id).offset(uar, &self.config);
            reply.flags = CqCreated::HAS_DOORBELL;
        }
        Ok(reply)
    }

    pub(crate) fn destroy_cq(&mut self, command: &DestroyCq) -> Result<(), Refusal> {
        if self.state.cqs.get(command.cq.0)?.users > 0 {
            return Err(Refusal::Busy("CQ"));
        }
        let cq = self.state.cqs.remove(command.cq.0)?;
        self.state.uars.get_mut(cq.uar.0)?.users -= 1;
        if let Some(eq) = cq.eq {
            self.state.eqs.get_mut(eq.0)?.users -= 1;
        }
        Ok(())
    }

    /// A write without the arm bit leaves the queue armed: pollers write the doorbell too.
    pub(crate) fn ring_cq(&mut self, id: u32, value: u32, world: &mut World) {
        let Ok(cq) = self.state.cqs.get_mut(id) else { return };
        if value & io::CQ_DOORBELL_ARM != 0 {
            cq.armed = true;
            // The doorbell may have crossed entries that its writer has not seen.
            let unread = cq.produced as u16 != io::CQ_DOORBELL_CONSUMED.get(value) as u16;
            if unread && cq.produced != cq.announced {
                self.announce(CqId(id as u16), world);
            }
        }
    }

    fn announce(&mut self, id: CqId, world: &mut World) {
        let Ok(cq) = self.state.cqs.get_mut(id.0) else { return };
        if let (true, Some(eq)) = (std::mem::take(&mut cq.armed), cq.eq) {
            cq.announced = cq.produced;
            self.counters.add(Counter::CQ_EVENTS, 1);
            self.report_completion(eq, id, world);
        }
    }

    pub(crate) fn write_cqe(&mut self, sink: Sink, mut entry: Cqe, world: &mut World) {
        if world.faults.strike(self.index, Site::Completion).is_some() {
            world.faults.scramble(&mut entry.as_mut_bytes()[..8]);
        }
        let Ok(cq) = self.state.cqs.get_mut(sink.cq.0) else { return };
        cq.produced += 1;
        match cq.rings[usize::from(sink.ring)].push(&self.memory, entry) {
            Ok(()) => self.announce(sink.cq, world),
            Err(why) => trace!(world, self.index, "cannot write to CQ {:?}: {why}", sink.cq),
        }
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Completion queues.

use super::doorbell::Doorbell;
use crate::{
    config::Config,
    error::{AdminError, check_reserved, check_value},
    fault::InjectionPoint,
    nic::{Counter, Nic, Ring},
    table::Table,
};
use ferry_abi::{
    admin::{CqId, CreateCq, CreateCqResp, DestroyCq, EqId, UarId, caps},
    io::{self, Cqe},
};
use zerocopy::IntoBytes;

struct Cq {
    uar: UarId,
    eq: Option<EqId>,
    depth: u16,
    /// The number of send and receive queues that complete here.
    users: u32,
    /// The entries written, in all rings.
    produced: u64,
    source_gid: bool,
    wide_ids: bool,
    rings: Vec<Ring>,
    armed: bool,
    /// `produced` at the last event.
    announced: u64,
    /// `produced` when the checker last looked, or `None` if it is not to look again.
    checked: Option<u64>,
}

/// Where a send or receive queue's completions go.
#[derive(Clone, Copy)]
pub(super) struct Sink {
    pub(super) cq: CqId,
    pub(super) ring: u16,
}

pub(super) struct Cqs(Table<Cq>);

impl Cq {
    fn announce(&mut self, id: CqId, nic: &mut Nic) {
        if let (true, Some(eq)) = (std::mem::take(&mut self.armed), self.eq) {
            self.announced = self.produced;
            nic.counters.add(Counter::CQ_EVENTS, 1);
            nic.eqs.report_completion(eq, id, &nic.host);
        }
    }
}

impl Cqs {
    pub(super) fn new(config: &Config) -> Self {
        Self(Table::new("CQ", config.max_cq))
    }

    pub(super) fn create(
        &mut self,
        command: &CreateCq,
        nic: &mut Nic,
    ) -> Result<CreateCqResp, AdminError> {
        let CreateCq {
            cq_caps_1: mode,
            cq_caps_2: entry,
            sub_cq_depth: depth,
            num_sub_cqs: sub_cqs,
            uar,
            ..
        } = *command;
        let ids = if nic.config.has_cap(caps::SQ_64_BIT_REQ_ID) {
            CreateCq::SQ_COMP_64_BIT_REQ_ID
        } else {
            0
        };
        let known = CreateCq::CQ_ENTRY_SIZE_WORDS.mask() as u8 | CreateCq::SET_SRC_ADDR | ids;
        check_reserved(
            command.reserved == 0
                && mode & !CreateCq::INTERRUPT_MODE_ENABLED == 0
                && entry & !known == 0,
        )?;
        let source_gid = entry & CreateCq::SET_SRC_ADDR != 0;
        let size = CreateCq::CQ_ENTRY_SIZE_WORDS.get(entry) as usize * 4;
        let valid = size == size_of::<Cqe>() || (size == Cqe::BASE_SIZE && !source_gid);
        check_value("the entry size", size as u64, valid)?;
        check_value(
            "the depth",
            depth,
            u32::from(depth) <= nic.config.max_cq_depth,
        )?;
        check_value(
            "the number of sub-CQs",
            sub_cqs,
            u32::from(sub_cqs) == nic.config.sub_cqs,
        )?;
        let ring_size = u64::from(depth) * size as u64;
        let rings = (0..sub_cqs.into())
            .map(|ring: u64| {
                Ring::new(
                    command.base_addr.get().saturating_add(ring * ring_size),
                    depth.into(),
                    size,
                )
            })
            .collect::<Result<_, _>>()?;
        let eq = (mode & CreateCq::INTERRUPT_MODE_ENABLED != 0).then_some(command.eqn);
        nic.uars.check_exists(uar.0)?;
        eq.map_or(Ok(()), |eq| nic.eqs.check_exists(eq))?;

        let (users, produced, announced, wide_ids) = (0, 0, 0, entry & ids != 0);
        let cq = Cq {
            uar,
            eq,
            depth,
            users,
            produced,
            source_gid,
            wide_ids,
            rings,
            armed: false,
            announced,
            checked: Some(0),
        };
        let id = self.0.insert(cq)?;
        nic.uars.add_users(uar.0, 1)?;
        let mut reply = CreateCqResp {
            cq_idx: CqId(id as u16),
            sub_cq_actual_depth: depth,
            ..Default::default()
        };
        if let Some(eq) = eq {
            nic.eqs.attach_cq(eq)?;
            reply.db_offset = Doorbell::Cq(id).offset(uar, &nic.config);
            reply.flags = CreateCqResp::DB_VALID;
        }
        Ok(reply)
    }

    pub(super) fn destroy(&mut self, command: &DestroyCq, nic: &mut Nic) -> Result<(), AdminError> {
        if self.0.get(command.cq_idx.0)?.users > 0 {
            return Err(AdminError::Busy("CQ"));
        }
        let cq = self.0.remove(command.cq_idx.0)?;
        nic.uars.add_users(cq.uar.0, -1)?;
        cq.eq
            .map_or(Ok(()), |eq| nic.eqs.detach_cq(eq, command.cq_idx))
    }

    pub(super) fn uar_of(&self, id: u32) -> Result<UarId, AdminError> {
        self.0.get(id).map(|cq| cq.uar)
    }

    pub(super) fn count(&mut self, sink: Sink, change: i32) -> Result<(), AdminError> {
        self.0
            .get_mut(sink.cq.0)
            .map(|cq| cq.users = cq.users.wrapping_add_signed(change))
    }

    pub(super) fn wants_source_gid(&self, sink: Sink) -> bool {
        self.0.get(sink.cq.0).is_ok_and(|cq| cq.source_gid)
    }

    pub(super) fn has_wide_ids(&self, id: u32) -> bool {
        self.0.get(id).is_ok_and(|cq| cq.wide_ids)
    }

    /// A write without the arm bit leaves the queue armed: pollers write the doorbell too.
    pub(super) fn ring(&mut self, id: u32, value: u32, nic: &mut Nic) {
        let Ok(cq) = self.0.get_mut(id) else { return };
        if value & io::CQ_DB_ARM != 0 {
            cq.armed = true;
            // The doorbell may have crossed entries that its writer has not seen.
            let unread = cq.produced as u16 != io::CQ_DB_CONSUMER_INDEX.get(value) as u16;
            if unread && cq.produced != cq.announced {
                cq.announce(CqId(id as u16), nic);
            }
        }
    }

    pub(super) fn write(&mut self, sink: Sink, mut entry: Cqe, nic: &mut Nic) {
        if let Some(mut injection) = nic.faults.inject_at(InjectionPoint::Cqe) {
            injection.corrupt_field(&mut entry.as_mut_bytes()[..8]);
        }
        let Ok(cq) = self.0.get_mut(sink.cq.0) else {
            return;
        };
        cq.produced += 1;
        match cq.rings[usize::from(sink.ring)].push(&nic.host.memory, entry) {
            Ok(()) => cq.announce(sink.cq, nic),
            Err(why) => failure!(nic.host, "cannot write to CQ {:?}: {why}", sink.cq),
        }
    }

    /// How many entries it holds and how many it has had, if there are new ones.
    pub(super) fn take_load(&mut self, sink: Sink, is_last: bool) -> Option<(u32, u64)> {
        let cq = self.0.get_mut(sink.cq.0).ok()?;
        let before = cq.checked?;
        cq.checked = (!is_last || cq.produced == 0).then_some(cq.produced);
        (cq.produced > before).then(|| (u32::from(cq.depth) * cq.rings.len() as u32, cq.produced))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn describe(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(id, cq)| {
            let eq = cq.eq.map_or(String::new(), |eq| format!(" eq={eq:?}"));
            format!(
                "cq {id:#x} uar={:?} depth={} entries={}{eq}",
                cq.uar, cq.depth, cq.produced
            )
        })
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! An EFA's CQs.
//!
//! A CQ of an EFA is one or more rings of the same depth, called sub-CQs. Each send or receive
//! queue completes in one of them. The device does not track which CQEs have been polled, so a CQ
//! that overruns is overwritten without an error.
//!
//! Each CQ belongs to a *UAR* (user access region), which is one process's part of the doorbell
//! BAR. The *checker* is `ferry run --check`, which finds such overruns by asking the guest how
//! many CQEs the program has polled.
//!
//! `failure!` only logs a line, which `ferry run` shows if the user's program fails.

use super::doorbell::Doorbell;
use crate::{
    check::CqUsage,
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
use std::mem::offset_of;
use zerocopy::IntoBytes;

/// How many bytes at the start of a CQE the injected fault `completion-wild` can corrupt: the
/// fields that both sends and receives use.
const CORRUPTIBLE_BYTES: usize = offset_of!(Cqe, ah);

struct Cq {
    uar: UarId,
    /// `None` if the CQ has no completion events.
    eqn: Option<EqId>,
    sub_cq_depth: u16,
    sub_cqs: Vec<Ring>,
    /// The number of send and receive queues that complete in the CQ.
    users: u32,
    /// Whether a receive's CQE has the sender's GID, when the receiver has no AH for the sender.
    has_src_addr: bool,
    /// Whether a send's CQE has room for all 64 bits of the request ID, by which software knows the
    /// WR.
    has_64_bit_req_ids: bool,
    is_armed: bool,
    /// The number of CQEs that have been written to all sub-CQs.
    produced: u64,
    /// The value of `produced` at the last completion event.
    produced_at_event: u64,
    /// The value of `produced` when the checker last looked for an overrun. `None` once
    /// `stop_checking_usage` has ended the checks.
    produced_at_check: Option<u64>,
}

impl Cq {
    /// Disarms the CQ, and raises a completion event if it was armed.
    fn raise_event_if_armed(&mut self, cqn: CqId, nic: &mut Nic) {
        if !self.is_armed {
            return;
        }
        self.is_armed = false;
        if let Some(eqn) = self.eqn {
            self.produced_at_event = self.produced;
            nic.counters.add(Counter::CQ_EVENTS, 1);
            nic.eqs.report_completion(eqn, cqn, &nic.host);
        }
    }
}

/// Names the sub-CQ in which a send or receive queue completes.
#[derive(Clone, Copy)]
pub(super) struct SubCq {
    pub(super) cqn: CqId,
    pub(super) index: u16,
}

/// An EFA's CQs.
pub(super) struct CqTable(Table<Cq>);

/// Checks the parameters of a `CreateCq` command, and returns the sub-CQs that it describes. They
/// lie one after the other in memory.
fn sub_cqs_of(command: &CreateCq, config: &Config) -> Result<Vec<Ring>, AdminError> {
    // `cq_caps_1` and `cq_caps_2` are the command's two bytes of flags.
    let mut known_caps_2 = CreateCq::CQ_ENTRY_SIZE_WORDS.mask() as u8 | CreateCq::SET_SRC_ADDR;
    if config.has_cap(caps::SQ_64_BIT_REQ_ID) {
        known_caps_2 |= CreateCq::SQ_COMP_64_BIT_REQ_ID;
    }
    check_reserved(
        command.reserved == 0
            && command.cq_caps_1 & !CreateCq::INTERRUPT_MODE_ENABLED == 0
            && command.cq_caps_2 & !known_caps_2 == 0,
    )?;
    let has_src_addr = command.cq_caps_2 & CreateCq::SET_SRC_ADDR != 0;
    let cqe_size = CreateCq::CQ_ENTRY_SIZE_WORDS.get(command.cq_caps_2) as usize * size_of::<u32>();
    let is_valid_size =
        cqe_size == size_of::<Cqe>() || (cqe_size == Cqe::BASE_SIZE && !has_src_addr);
    check_value("the entry size", cqe_size as u64, is_valid_size)?;
    let depth = u32::from(command.sub_cq_depth);
    check_value("the depth", depth, depth <= config.max_cq_depth)?;
    let count = u32::from(command.num_sub_cqs);
    check_value("the number of sub-CQs", count, count == config.sub_cqs)?;

    let ring_size = u64::from(depth) * cqe_size as u64;
    let mut sub_cqs = Vec::new();
    for index in 0..u64::from(count) {
        let base = command.base_addr.get().saturating_add(index * ring_size);
        sub_cqs.push(Ring::new(base, depth, cqe_size)?);
    }
    Ok(sub_cqs)
}

impl CqTable {
    pub(super) fn new(config: &Config) -> Self {
        Self(Table::new("CQ", config.max_cq))
    }

    pub(super) fn create(
        &mut self,
        command: &CreateCq,
        nic: &mut Nic,
    ) -> Result<CreateCqResp, AdminError> {
        let sub_cqs = sub_cqs_of(command, &nic.config)?;
        let uar = command.uar;
        let has_events = command.cq_caps_1 & CreateCq::INTERRUPT_MODE_ENABLED != 0;
        nic.uars.check_exists(uar.0)?;
        if has_events {
            nic.eqs.check_exists(command.eqn)?;
        }

        let index = self.0.insert(Cq {
            uar,
            eqn: has_events.then_some(command.eqn),
            sub_cq_depth: command.sub_cq_depth,
            sub_cqs,
            users: 0,
            has_src_addr: command.cq_caps_2 & CreateCq::SET_SRC_ADDR != 0,
            has_64_bit_req_ids: command.cq_caps_2 & CreateCq::SQ_COMP_64_BIT_REQ_ID != 0,
            is_armed: false,
            produced: 0,
            produced_at_event: 0,
            produced_at_check: Some(0),
        })?;
        nic.uars.add_users(uar.0, 1)?;
        let mut reply = CreateCqResp {
            cq_idx: CqId(index as u16),
            sub_cq_actual_depth: command.sub_cq_depth,
            ..Default::default()
        };
        if has_events {
            nic.eqs.attach_cq(command.eqn)?;
            reply.db_offset = Doorbell::Cq(index).offset(uar, &nic.config);
            reply.flags = CreateCqResp::DB_VALID;
        }
        Ok(reply)
    }

    pub(super) fn destroy(&mut self, command: &DestroyCq, nic: &mut Nic) -> Result<(), AdminError> {
        let cqn = command.cq_idx;
        if self.0.get(cqn.0)?.users > 0 {
            return Err(AdminError::Busy("CQ"));
        }
        let cq = self.0.remove(cqn.0)?;
        nic.uars.add_users(cq.uar.0, -1)?;
        if let Some(eqn) = cq.eqn {
            nic.eqs.detach_cq(eqn, cqn)?;
        }
        Ok(())
    }

    pub(super) fn uar_of(&self, index: u32) -> Result<UarId, AdminError> {
        Ok(self.0.get(index)?.uar)
    }

    /// Adds `change`, which is 1 or -1, to the number of queues that complete in a CQ.
    pub(super) fn add_users(&mut self, cqn: CqId, change: i32) -> Result<(), AdminError> {
        let cq = self.0.get_mut(cqn.0)?;
        cq.users = cq.users.wrapping_add_signed(change);
        Ok(())
    }

    pub(super) fn has_src_addr(&self, cqn: CqId) -> bool {
        self.0.get(cqn.0).is_ok_and(|cq| cq.has_src_addr)
    }

    pub(super) fn has_64_bit_req_ids(&self, index: u32) -> bool {
        self.0.get(index).is_ok_and(|cq| cq.has_64_bit_req_ids)
    }

    /// Handles a write to a CQ's doorbell. A write without the arm bit does not disarm the CQ,
    /// since a program also writes the doorbell when it polls.
    pub(super) fn write_doorbell(&mut self, index: u32, value: u32, nic: &mut Nic) {
        let Ok(cq) = self.0.get_mut(index) else {
            return;
        };
        if value & io::CQ_DB_ARM == 0 {
            return;
        }
        cq.is_armed = true;
        // CQEs may have been written between the program's last poll and this write. Such CQEs need
        // an event at once, unless they have had one.
        let has_unpolled_cqes = cq.produced as u16 != io::CQ_DB_CONSUMER_INDEX.get(value) as u16;
        if has_unpolled_cqes && cq.produced != cq.produced_at_event {
            cq.raise_event_if_armed(CqId(index as u16), nic);
        }
    }

    pub(super) fn write_cqe(&mut self, sub_cq: SubCq, mut cqe: Cqe, nic: &mut Nic) {
        if let Some(mut injection) = nic.faults.inject_at(InjectionPoint::Cqe) {
            injection.corrupt_field(&mut cqe.as_mut_bytes()[..CORRUPTIBLE_BYTES]);
        }
        let Ok(cq) = self.0.get_mut(sub_cq.cqn.0) else {
            return;
        };
        cq.produced += 1;
        match cq.sub_cqs[usize::from(sub_cq.index)].push(&nic.host.memory, cqe) {
            Ok(()) => cq.raise_event_if_armed(sub_cq.cqn, nic),
            Err(error) => failure!(nic.host, "cannot write to CQ {:?}: {error}", sub_cq.cqn),
        }
    }

    /// For the checker: returns a CQ's usage, if CQEs have been written since the last call.
    pub(super) fn take_new_usage(&mut self, cqn: CqId) -> Option<CqUsage> {
        let cq = self.0.get_mut(cqn.0).ok()?;
        if cq.produced_at_check? == cq.produced {
            return None;
        }
        cq.produced_at_check = Some(cq.produced);
        Some(CqUsage {
            cqn: cqn.0,
            depth: u32::from(cq.sub_cq_depth) * cq.sub_cqs.len() as u32,
            written: cq.produced,
        })
    }

    /// Stops checking a CQ for overruns, because a provider may skip the CQEs of a QP that is gone,
    /// and those would look like overwritten ones. A CQ that has never had a CQE has none to skip,
    /// and so is still checked.
    pub(super) fn stop_checking_usage(&mut self, cqn: CqId) {
        if let Ok(cq) = self.0.get_mut(cqn.0) {
            if cq.produced > 0 {
                cq.produced_at_check = None;
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn describe(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(cqn, cq)| {
            let eq = cq.eqn.map_or(String::new(), |eqn| format!(" eq={eqn:?}"));
            format!(
                "cq {cqn:#x} uar={:?} depth={} entries={}{eq}",
                cq.uar, cq.sub_cq_depth, cq.produced
            )
        })
    }
}

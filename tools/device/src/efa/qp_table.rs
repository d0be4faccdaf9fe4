// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The table of QPs of an EFA: their creation, their destruction, and their lookup by number.
//!
//! A *UAR* (user access region) is one process's part of the doorbell BAR. A CQ consists of one or
//! more rings, called *sub-CQs*.
//!
//! An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an EFA
//! and the RoCE device have in common.

use super::{
    adapter::Adapter,
    counters::AttachedCounters,
    cq::SubCq,
    doorbell::Doorbell,
    failure::Failure,
    qp::{Qp, RecvQueue, SendQueue},
    wqe::WqeFormat,
};
use crate::{
    config::Config,
    error::{AdminError, check_reserved, check_value},
    nic::Ring,
    table::{SlotId, Table},
};
use ferry_abi::{
    admin::*,
    io::{RxDesc, TxWqe, TxWqe128},
    ring::Cursor,
};

/// The valid service levels: 0 is the default, and 8 asks for low latency.
const SERVICE_LEVELS: [u8; 2] = [0, 8];

pub(super) struct QpTable {
    table: Table<Qp>,
    /// A QP's number modulo this power of two is its index. The higher bits of the number tell the
    /// QP from earlier ones with that index.
    index_modulus: u32,
}

/// Checks the flags, the type and the service level of a new QP, and returns the type.
fn check_attributes(command: &CreateQp, config: &Config) -> Result<QpType, AdminError> {
    let mut known_flags = CreateQp::UNSOLICITED_WRITE_RECV;
    if config.has_cap(caps::SQ_64_BIT_REQ_ID) {
        known_flags |= CreateQp::SQ_64_BIT_REQ_ID;
    }
    check_reserved(command.reserved == 0 && command.flags & !known_flags == 0)?;
    let Some(qp_type) = QpType::from_raw(command.qp_type) else {
        return Err(AdminError::BadValue("the QP type", command.qp_type.into()));
    };
    let wants_unsolicited_writes = command.flags & CreateQp::UNSOLICITED_WRITE_RECV != 0;
    if wants_unsolicited_writes && !config.has_cap(caps::UNSOLICITED_WRITE_RECV) {
        return Err(AdminError::Unsupported("unsolicited writes"));
    }
    check_value(
        "the service level",
        command.sl,
        SERVICE_LEVELS.contains(&command.sl),
    )?;
    Ok(qp_type)
}

/// Returns the format of a new QP's WQEs. No flag asks for wide WQEs, which have 128 bytes and not
/// 64, so the device infers them from the size and the depth of the ring.
fn wqe_format(command: &CreateQp, config: &Config) -> Result<WqeFormat, AdminError> {
    let depth = command.send_queue_depth;
    let wide_ring_size = depth.checked_mul(size_of::<TxWqe128>() as u32);
    let is_wide = depth > 0 && wide_ring_size == Some(command.send_queue_ring_size);
    if is_wide && !config.wide_wqes {
        return Err(AdminError::Unsupported("WQEs of 128 bytes"));
    }
    Ok(WqeFormat {
        is_wide,
        has_64_bit_req_ids: command.flags & CreateQp::SQ_64_BIT_REQ_ID != 0,
    })
}

/// Checks the size of a new QP's send ring, and returns a cursor at its start.
fn send_cursor(
    command: &CreateQp,
    format: WqeFormat,
    config: &Config,
) -> Result<Cursor, AdminError> {
    let ring_size = command.send_queue_ring_size;
    let wqe_size = format.wqe_size() as u32;
    let depth = ring_size / wqe_size;
    let min_depth = command.send_queue_depth.max(config.min_sq_depth);
    // The limit is on the ring's size, so a ring of wide WQEs has half the depth.
    let max_depth = config.max_sq_depth * size_of::<TxWqe>() as u32 / wqe_size;
    let is_valid = ring_size % wqe_size == 0 && (min_depth..=max_depth).contains(&depth);
    match Cursor::new(depth) {
        Some(cursor) if is_valid => Ok(cursor),
        _ => Err(AdminError::BadValue(
            "the send ring's size",
            ring_size.into(),
        )),
    }
}

/// Checks and returns a new QP's receive ring, which is `None` if its size is 0.
fn recv_ring(command: &CreateQp, config: &Config) -> Result<Option<Ring>, AdminError> {
    let ring_size = command.recv_queue_ring_size;
    let entry_size = size_of::<RxDesc>() as u32;
    let depth = ring_size / entry_size;
    let is_valid = ring_size % entry_size == 0
        && (command.recv_queue_depth..=config.max_rq_depth).contains(&depth);
    check_value("the receive ring's size", ring_size, is_valid)?;
    if depth == 0 {
        return Ok(None);
    }
    let ring = Ring::new(command.rq_base_addr.get(), depth, entry_size as usize)?;
    Ok(Some(ring))
}

/// Checks that a new QP's PD and CQs exist, and that the CQs suit the QP.
fn check_pd_and_cqs(
    command: &CreateQp,
    format: WqeFormat,
    adapter: &Adapter,
) -> Result<(), AdminError> {
    adapter.nic.pds.check_exists(command.pd.0)?;
    for cq_index in [command.send_cq_idx, command.recv_cq_idx] {
        if adapter.cqs.uar_of(cq_index)? != command.uar {
            return Err(AdminError::Illegal("a CQ belongs to another UAR"));
        }
    }
    if format.has_64_bit_req_ids && !adapter.cqs.has_64_bit_req_ids(command.send_cq_idx) {
        return Err(AdminError::Illegal(
            "the QP has request IDs of 64 bits, and its send CQ does not",
        ));
    }
    Ok(())
}

/// Adds `change`, which is 1 or -1, to the number of users of a QP's PD, UAR and CQs.
fn add_users(qp: &Qp, change: i32, adapter: &mut Adapter) -> Result<(), AdminError> {
    adapter.nic.pds.add_users(qp.pd.0, change)?;
    adapter.nic.uars.add_users(qp.uar.0, change)?;
    adapter.cqs.add_users(qp.sq.sub_cq.cqn, change)?;
    adapter.cqs.add_users(qp.rq.sub_cq.cqn, change)
}

impl QpTable {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            table: Table::new("QP", config.max_qp),
            index_modulus: config.max_qp.next_power_of_two(),
        }
    }

    pub(super) fn create(
        &mut self,
        command: &CreateQp,
        adapter: &mut Adapter,
    ) -> Result<CreateQpResp, AdminError> {
        let config = &adapter.nic.config;
        let qp_type = check_attributes(command, config)?;
        let format = wqe_format(command, config)?;
        let cursor = send_cursor(command, format, config)?;
        let ring = recv_ring(command, config)?;
        check_pd_and_cqs(command, format, adapter)?;

        let uar = command.uar;
        let SlotId { index, generation } = self.table.next_slot()?;
        // `generation` counts the earlier QPs that have had this index.
        let qp_num = Qpn((generation.wrapping_mul(self.index_modulus) | index) as u16);
        let bar_offset = adapter.sq_bar.allocate(uar, command.send_queue_ring_size)?;
        // The queues are spread over the sub-CQs, and a QP's send queue and receive queue get
        // different sub-CQs if there are several.
        let send_sub_cq = SubCq {
            cqn: CqId(command.send_cq_idx as u16),
            index: (index % config.sub_cqs) as u16,
        };
        let recv_sub_cq = SubCq {
            cqn: CqId(command.recv_cq_idx as u16),
            index: ((index + 1) % config.sub_cqs) as u16,
        };
        let qp = Qp {
            index,
            qp_num,
            pd: command.pd,
            uar,
            qp_type,
            has_unsolicited_writes: command.flags & CreateQp::UNSOLICITED_WRITE_RECV != 0,
            counters: AttachedCounters::default(),
            state: QpState::Reset,
            qkey: 0,
            rnr_retry: ModifyQp::RNR_RETRY_INFINITE,
            sq_psn: 0,
            sq_db_offset: Doorbell::Send(index).offset(uar, config),
            rq_db_offset: Doorbell::Recv(index).offset(uar, config),
            sq: SendQueue::new(send_sub_cq, bar_offset, cursor, format),
            rq: RecvQueue::new(recv_sub_cq, ring),
        };
        let reply = CreateQpResp {
            qp_handle: QpHandle(index),
            qp_num,
            reserved: 0,
            send_sub_cq_idx: send_sub_cq.index,
            recv_sub_cq_idx: recv_sub_cq.index,
            sq_db_offset: qp.sq_db_offset,
            rq_db_offset: qp.rq_db_offset,
            llq_descriptors_offset: bar_offset,
        };
        qp.clear_doorbells(adapter);
        add_users(&qp, 1, adapter)?;
        self.table.insert(qp)?;
        Ok(reply)
    }

    /// Destroys a QP. Its outstanding WRs get no CQEs.
    pub(super) fn destroy(
        &mut self,
        command: &DestroyQp,
        adapter: &mut Adapter,
    ) -> Result<(), AdminError> {
        let qp = self.table.remove(command.qp_handle.0)?;
        // Under `ferry run --check`, this ends the tracking of the QP's WRs.
        qp.leave_checker(adapter);
        adapter.nic.scheduler.cancel(qp.index);
        adapter.sq_bar.free(qp.sq.bar_offset, qp.sq.ring_size());
        adapter.event_counters.detach_all(&qp.counters)?;
        add_users(&qp, -1, adapter)
    }

    pub(super) fn get_mut(&mut self, index: u32) -> Result<&mut Qp, AdminError> {
        self.table.get_mut(index)
    }

    /// Returns the QP that a peer's WR names as its destination.
    pub(super) fn find(&mut self, qp_num: Qpn) -> Result<&mut Qp, Failure> {
        match self.table.get_mut(u32::from(qp_num.0) % self.index_modulus) {
            Ok(qp) if qp.qp_num == qp_num => Ok(qp),
            _ => Err(Failure::BadDestQp(qp_num, "does not exist")),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Qp> {
        self.table.iter().map(|(_, qp)| qp)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Qp> {
        self.table.values_mut()
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    /// Returns one more than the highest index that a QP has had.
    pub(super) fn slot_count(&self) -> u32 {
        self.table.slot_count()
    }
}

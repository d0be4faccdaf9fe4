// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The table of queue pairs: their creation and destruction.

use super::{
    adapter::Adapter,
    counters::Attachments,
    cq::Sink,
    doorbell::Doorbell,
    failure::Failure,
    qp::{Qp, RecvQueue, SendQueue},
};
use crate::{
    config::Config,
    error::{AdminError, check_reserved, check_value},
    nic::Ring,
    table::Table,
};
use ferry_abi::{
    admin::*,
    io::{RxDesc, TxWqe, TxWqe128},
    ring::Cursor,
};

/// The default, and the one for low latency.
const SERVICE_LEVELS: [u8; 2] = [0, 8];

pub(super) struct Qps {
    table: Table<Qp>,
    /// A QPN modulo this is the QP's index; the rest tells it from earlier QPs of that index.
    qpn_span: u32,
}

/// The size of its descriptors. No flag says it.
fn descriptor_size(command: &CreateQp, config: &Config) -> Result<u32, AdminError> {
    let wide = size_of::<TxWqe128>() as u32;
    match command.send_queue_depth.checked_mul(wide) == Some(command.send_queue_ring_size)
        && command.send_queue_depth > 0
    {
        true if !config.wide_wqes => Err(AdminError::Unsupported("wide descriptors")),
        true => Ok(wide),
        false => Ok(size_of::<TxWqe>() as u32),
    }
}

fn send_ring(command: &CreateQp, size: u32, config: &Config) -> Result<Cursor, AdminError> {
    let most = config.max_sq_depth * size_of::<TxWqe>() as u32 / size;
    let (bytes, depths) = (
        command.send_queue_ring_size,
        command.send_queue_depth.max(config.min_sq_depth)..=most,
    );
    Cursor::new(bytes / size)
        .filter(|_| bytes % size == 0 && depths.contains(&(bytes / size)))
        .ok_or(AdminError::BadValue("the send ring's size", bytes.into()))
}

fn recv_ring(command: &CreateQp, config: &Config) -> Result<Option<Ring>, AdminError> {
    let (bytes, size) = (command.recv_queue_ring_size, size_of::<RxDesc>());
    let (depth, depths) = (
        bytes / size as u32,
        command.recv_queue_depth..=config.max_rq_depth,
    );
    check_value(
        "the receive ring's size",
        bytes,
        bytes as usize % size == 0 && depths.contains(&depth),
    )?;
    (depth > 0)
        .then(|| Ring::new(command.rq_base_addr.get(), depth, size))
        .transpose()
}

/// Changes the counts of all that a QP uses.
fn count_users(qp: &Qp, change: i32, adapter: &mut Adapter) -> Result<(), AdminError> {
    adapter.nic.pds.add_users(qp.pd.0, change)?;
    adapter.nic.uars.add_users(qp.uar.0, change)?;
    [qp.sq.sink, qp.rq.sink]
        .into_iter()
        .try_for_each(|sink| adapter.cqs.count(sink, change))
}

impl Qps {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            table: Table::new("QP", config.max_qp),
            qpn_span: config.max_qp.next_power_of_two(),
        }
    }

    pub(super) fn create(
        &mut self,
        command: &CreateQp,
        adapter: &mut Adapter,
    ) -> Result<CreateQpResp, AdminError> {
        let CreateQp {
            pd,
            uar,
            flags,
            send_cq_idx: send_cq,
            recv_cq_idx: recv_cq,
            sl: service_level,
            ..
        } = *command;
        let config = &adapter.nic.config;
        let ids = if config.has_cap(caps::SQ_64_BIT_REQ_ID) {
            CreateQp::SQ_64_BIT_REQ_ID
        } else {
            0
        };
        check_reserved(
            command.reserved == 0 && flags & !(CreateQp::UNSOLICITED_WRITE_RECV | ids) == 0,
        )?;
        let transport = QpType::from_raw(command.qp_type).ok_or(AdminError::BadValue(
            "the transport",
            command.qp_type.into(),
        ))?;
        let (unsolicited_writes, wide_ids) = (
            flags & CreateQp::UNSOLICITED_WRITE_RECV != 0,
            flags & ids != 0,
        );
        if unsolicited_writes && !config.has_cap(caps::UNSOLICITED_WRITE_RECV) {
            return Err(AdminError::Unsupported("unsolicited writes"));
        }
        check_value(
            "the service level",
            service_level,
            SERVICE_LEVELS.contains(&service_level),
        )?;
        let size = descriptor_size(command, config)?;
        let (cursor, ring) = (
            send_ring(command, size, config)?,
            recv_ring(command, config)?,
        );
        adapter.nic.pds.check_exists(pd.0)?;
        for cq in [send_cq, recv_cq] {
            if adapter.cqs.uar_of(cq)? != uar {
                return Err(AdminError::Illegal("a CQ belongs to another UAR"));
            }
        }
        if wide_ids && !adapter.cqs.has_wide_ids(send_cq) {
            return Err(AdminError::Illegal(
                "its ids have 64 bits, and those of its CQ do not",
            ));
        }

        let crate::table::SlotId { index, generation } = self.table.next_slot()?;
        let qpn = Qpn((generation.wrapping_mul(self.qpn_span) | index) as u16);
        let offset = adapter
            .descriptors
            .claim(uar, command.send_queue_ring_size)?;
        let sink = |cq, ring| Sink {
            cq: CqId(cq as u16),
            ring: (ring % config.sub_cqs) as u16,
        };
        let (send, recv) = (sink(send_cq, index), sink(recv_cq, index + 1));
        let reply = CreateQpResp {
            qp_handle: QpHandle(index),
            qp_num: qpn,
            reserved: 0,
            send_sub_cq_idx: send.ring,
            recv_sub_cq_idx: recv.ring,
            sq_db_offset: Doorbell::Send(index).offset(uar, config),
            rq_db_offset: Doorbell::Recv(index).offset(uar, config),
            llq_descriptors_offset: offset,
        };
        let qp = Qp {
            index,
            qpn,
            pd,
            uar,
            transport,
            unsolicited_writes,
            wide_ids,
            counters: Attachments::default(),
            state: QpState::Reset,
            qkey: 0,
            rnr_retry: ModifyQp::RNR_RETRY_INFINITE,
            sq_psn: 0,
            doorbells: [reply.sq_db_offset, reply.rq_db_offset],
            sq: SendQueue::new(send, offset, cursor, size as usize),
            rq: RecvQueue::new(recv, ring),
        };
        qp.clear_doorbells(adapter);
        count_users(&qp, 1, adapter)?;
        self.table.insert(qp).map(|_| reply)
    }

    pub(super) fn destroy(
        &mut self,
        command: &DestroyQp,
        adapter: &mut Adapter,
    ) -> Result<(), AdminError> {
        let qp = self.table.remove(command.qp_handle.0)?;
        qp.suspect_overruns(true, adapter);
        adapter
            .nic
            .checker
            .iter_mut()
            .for_each(|checker| checker.forget_qp(qp.qpn.0.into()));
        adapter.nic.scheduler.cancel(qp.index);
        adapter.descriptors.release(qp.sq.offset, qp.sq.bytes());
        adapter.event_counters.detach_all(&qp.counters)?;
        count_users(&qp, -1, adapter)
    }

    pub(super) fn get_mut(&mut self, index: u32) -> Result<&mut Qp, AdminError> {
        self.table.get_mut(index)
    }

    /// The QP that a peer names.
    pub(super) fn find(&mut self, qpn: Qpn) -> Result<&mut Qp, Failure> {
        let found = self.table.get_mut(u32::from(qpn.0) % self.qpn_span).ok();
        found
            .filter(|qp| qp.qpn == qpn)
            .ok_or(Failure::Destination(qpn, "does not exist"))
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

    /// One more than the highest index that has been used.
    pub(super) fn span(&self) -> u32 {
        self.table.slot_count()
    }
}

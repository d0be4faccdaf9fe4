// SPDX-License-Identifier: GPL-2.0

//! Queue pairs: their creation, attributes and states.

use super::{Doorbell, Nic, cq::Sink, recv::RecvQueue, ring::Ring, send::SendQueue};
use crate::{
    error::{Failure, Refusal, check, check_reserved},
    fabric::{Fabric, Source},
    nic::may_go,
    world::World,
};
use ferry_abi::{
    admin::*,
    io::{RecvDescriptor, SendDescriptor},
    ring::Cursor,
};

/// The default, and the one for low latency.
const SERVICE_LEVELS: [u8; 2] = [0, 8];

pub(crate) struct Qp {
    pub(crate) qpn: Qpn,
    pub(crate) pd: PdId,
    pub(crate) uar: UarId,
    pub(crate) transport: Transport,
    pub(crate) unsolicited_writes: bool,
    pub(crate) state: QpState,
    pub(crate) qkey: u32,
    pub(crate) rnr_retry: u8,
    sq_psn: u32,
    /// Its send and receive doorbells, when they were last polled.
    pub(crate) polled: [u16; 2],
    pub(crate) sq: SendQueue,
    pub(crate) rq: RecvQueue,
}

fn state_from(raw: u32) -> Result<QpState, Refusal> {
    QpState::from_raw(raw).ok_or(Refusal::Value("a QP's state", raw.into()))
}

impl Nic {
    /// The low bits of a QPN are the QP's index; the rest tell it from earlier QPs of that index.
    fn qpn_span(&self) -> u32 {
        self.config.max_qp.next_power_of_two()
    }

    pub(crate) fn qp_index(&self, qpn: Qpn) -> u32 {
        u32::from(qpn.0) % self.qpn_span()
    }

    fn send_ring(&self, command: &CreateQp) -> Result<Cursor, Refusal> {
        let (bytes, size) = (command.sq_bytes, size_of::<SendDescriptor>() as u32);
        let depths = command.sq_depth.max(self.config.min_sq_depth)..=self.config.max_sq_depth;
        Cursor::new(bytes / size)
            .filter(|_| bytes % size == 0 && depths.contains(&(bytes / size)))
            .ok_or(Refusal::Value("the send ring's size", bytes.into()))
    }

    fn recv_ring(&self, command: &CreateQp) -> Result<Option<Ring>, Refusal> {
        let (bytes, size) = (command.rq_bytes, size_of::<RecvDescriptor>());
        let depth = bytes / size as u32;
        let depths = command.rq_depth..=self.config.max_rq_depth;
        check(
            "the receive ring's size",
            bytes,
            bytes as usize % size == 0 && depths.contains(&depth),
        )?;
        (depth > 0).then(|| Ring::new(command.rq_base.get(), depth, size)).transpose()
    }

    pub(crate) fn create_qp(&mut self, command: &CreateQp) -> Result<QpCreated, Refusal> {
        let CreateQp { pd, uar, flags, send_cq, recv_cq, service_level, .. } = *command;
        check_reserved(command.reserved == 0 && flags & !CreateQp::UNSOLICITED_WRITES == 0)?;
        let transport = Transport::from_raw(command.transport)
            .ok_or(Refusal::Value("the transport", command.transport.into()))?;
        let unsolicited_writes = flags != 0;
        if unsolicited_writes && !self.config.has(caps::UNSOLICITED_WRITES) {
            return Err(Refusal::Unsupported("unsolicited writes"));
        }
        check("the service level", service_level, SERVICE_LEVELS.contains(&service_level))?;
        let (cursor, ring) = (self.send_ring(command)?, self.recv_ring(command)?);
        self.state.pds.get(pd.0)?;
        for cq in [send_cq, recv_cq] {
            if self.state.cqs.get(cq)?.uar != uar {
                return Err(Refusal::Illegal("a CQ belongs to another UAR"));
            }
        }

        let (index, generation) = self.state.qps.vacancy()?;
        let qpn = Qpn((generation.wrapping_mul(self.qpn_span()) | index) as u16);
        let offset = self.claim_descriptors(uar, command.sq_bytes)?;
        let sink =
            |cq, ring| Sink { cq: CqId(cq as u16), ring: (ring % self.config.sub_cqs) as u16 };
        let (send, recv) = (sink(send_cq, index), sink(recv_cq, index + 1));
        self.state.qps.insert(Qp {
            qpn,
            pd,
            uar,
            transport,
            unsolicited_writes,
            state: QpState::Reset,
            qkey: 0,
            rnr_retry: ModifyQp::RNR_FOREVER,
            sq_psn: 0,
            polled: [0; 2],
            sq: SendQueue::new(send, offset, cursor),
            rq: RecvQueue::new(recv, ring),
        })?;
        self.count_users(pd, uar, [send, recv], 1)?;
        self.clear_doorbells(index);
        Ok(QpCreated {
            handle: QpHandle(index),
            qpn,
            reserved: 0,
            send_sub_cq: send.ring,
            recv_sub_cq: recv.ring,
            sq_doorbell: Doorbell::Send(index).offset(uar, &self.config),
            rq_doorbell: Doorbell::Recv(index).offset(uar, &self.config),
            sq_offset: offset,
        })
    }

    fn count_users(
        &mut self,
        pd: PdId,
        uar: UarId,
        sinks: [Sink; 2],
        change: i32,
    ) -> Result<(), Refusal> {
        let count = |users: &mut u32| *users = users.wrapping_add_signed(change);
        count(&mut self.state.pds.get_mut(pd.0)?.users);
        count(&mut self.state.uars.get_mut(uar.0)?.users);
        sinks
            .iter()
            .try_for_each(|sink| self.state.cqs.get_mut(sink.cq.0).map(|cq| count(&mut cq.users)))
    }

    pub(crate) fn destroy_qp(
        &mut self,
        command: &DestroyQp,
        fabric: &mut Fabric,
    ) -> Result<(), Refusal> {
        let qp = self.state.qps.remove(command.handle.0)?;
        fabric.cancel(|source| source == Source { nic: self.index, qp: command.handle.0 });
        self.state.descriptors.release(qp.sq.offset, qp.sq.bytes());
        self.count_users(qp.pd, qp.uar, [qp.sq.sink, qp.rq.sink], -1)
    }

    pub(crate) fn query_qp(&self, command: &QueryQp) -> Result<QpAttributes, Refusal> {
        let qp = self.state.qps.get(command.handle.0)?;
        Ok(QpAttributes {
            state: qp.state as u32,
            qkey: qp.qkey,
            sq_psn: qp.sq_psn,
            draining: (qp.state == QpState::Sqd && !qp.sq.pending.is_empty()).into(),
            rnr_retry: qp.rnr_retry,
            reserved: 0,
        })
    }

    pub(crate) fn modify_qp(
        &mut self,
        command: &ModifyQp,
        world: &mut World,
        fabric: &mut Fabric,
    ) -> Result<(), Refusal> {
        check_reserved(command.reserved == 0 && command.mask & !ModifyQp::ALL == 0)?;
        let given = |bit| command.mask & bit != 0;
        let qp = self.state.qps.get_mut(command.handle.0)?;
        let mut next = None;
        if given(ModifyQp::STATE) {
            let to = state_from(command.state)?;
            let stated = given(ModifyQp::CURRENT_STATE).then(|| state_from(command.current_state));
            // Only a reset leaves the error state, whatever the driver believes.
            let from =
                stated.transpose()?.filter(|_| qp.state != QpState::Error).unwrap_or(qp.state);
            if !may_go(from, to) {
                return Err(Refusal::Transition(from, to));
            }
            next = Some(to);
        }
        if given(ModifyQp::RNR_RETRY) {
            if !self.config.has(caps::RNR_RETRY) || qp.transport != Transport::Srd {
                return Err(Refusal::Unsupported("an RNR retry count for this QP"));
            }
            check(
                "the RNR retry count",
                command.rnr_retry,
                command.rnr_retry <= ModifyQp::RNR_FOREVER,
            )?;
            qp.rnr_retry = command.rnr_retry;
        }
        if given(ModifyQp::QKEY) {
            qp.qkey = command.qkey;
        }
        if given(ModifyQp::SQ_PSN) {
            qp.sq_psn = command.sq_psn;
        }
        if let Some(state) = next {
            self.enter(command.handle.0, state, world, fabric);
        }
        Ok(())
    }

    pub(crate) fn enter(
        &mut self,
        index: u32,
        state: QpState,
        world: &mut World,
        fabric: &mut Fabric,
    ) {
        let Ok(qp) = self.state.qps.get_mut(index) else { return };
        qp.state = state;
        match state {
            QpState::Reset => {
                qp.sq.reset();
                qp.rq.reset();
                qp.rnr_retry = ModifyQp::RNR_FOREVER;
                self.clear_doorbells(index);
            }
            QpState::Error => {
                for ticket in self.tickets(|qp, _| qp == index) {
                    self.retire(ticket, Err(Failure::Flushed), world, fabric);
                }
                self.take_requests(index, world, fabric);
                self.flush_receives(index, world);
            }
            QpState::Rts => return self.take_requests(index, world, fabric),
            _ => return,
        }
        fabric.cancel(|source| source == Source { nic: self.index, qp: index });
    }

    /// Puts a QP whose doorbell makes no sense into the error state.
    pub(crate) fn break_qp(
        &mut self,
        index: u32,
        why: &str,
        world: &mut World,
        fabric: &mut Fabric,
    ) {
        if let Ok(qp) = self.state.qps.get(index) {
            trace!(world, self.index, "qp {:?} enters the error state: {why}", qp.qpn);
            self.enter(index, QpState::Error, world, fabric);
        }
    }
}

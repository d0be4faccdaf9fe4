// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A QP of an EFA as a responder: checks what a peer's WR may do, places sends in receive WRs, and
//! completes the receive WRs. A [`Failure`] that is returned here is the one that the peer's WR
//! gets.
//!
//! The receive ring has one *descriptor* for each SGE. An *unsolicited write* is an RDMA write with
//! immediate data that consumes no receive WR. A `req_id` is software's number for a WR, which the
//! CQE repeats.
//!
//! An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an EFA
//! and the RoCE device have in common.

use super::Qp;
use crate::{
    efa::{adapter::Adapter, failure::Failure, wr::Header},
    fault::InjectionPoint,
    memory::DmaRange,
    nic::{Counter, Nic},
};
use ferry_abi::{
    admin::{AhId, CounterEvent, QpState, QpType, access},
    io::{Cqe, QueueType, SendOpType},
};

impl Qp {
    /// Handles the receive doorbell, whose value `count` is the number of descriptors ever posted,
    /// modulo 2^16.
    pub(in crate::efa) fn ring_recv_doorbell(&mut self, count: u16, adapter: &mut Adapter) {
        if self.state == QpState::Reset {
            trace!(
                adapter.nic.host,
                "qp {:?} ignored a receive doorbell: it is in reset", self.qp_num
            );
            return;
        }
        if !self.rq.is_valid_doorbell(count) {
            self.reject_doorbell("its receive doorbell overruns the ring", adapter);
            return;
        }
        self.rq.doorbell = count;
        if self.state == QpState::Error {
            self.flush_receives(adapter);
        }
    }

    /// Reads the receive doorbell again, if it is polled and no receive seems to be posted.
    ///
    /// Polling loses the order between doorbells. A peer's send may be found before a receive that
    /// was posted earlier, and the send must not fail with "receiver not ready" (RNR) because of
    /// this reversal.
    fn refresh_recv_doorbell(&mut self, adapter: &Adapter) {
        let Some(doorbells) = &adapter.doorbells else {
            return;
        };
        if self.rq.posted() > 0 {
            return;
        }
        let Some(value) = doorbells.load(self.rq_db_offset) else {
            return;
        };
        if self.rq.is_valid_doorbell(value as u16) {
            self.rq.doorbell = value as u16;
        }
    }

    pub(super) fn flush_receives(&mut self, adapter: &mut Adapter) {
        self.refresh_recv_doorbell(adapter);
        while let Some(receive) = self.rq.fetch(&adapter.nic) {
            self.fail_receive(receive.req_id, Failure::Flushed, adapter);
        }
    }

    fn fail_receive(&self, req_id: u16, failure: Failure, adapter: &mut Adapter) {
        let Adapter { nic, cqs, .. } = adapter;
        let status = self.log_completion("receive", req_id.into(), Err(failure), &nic.host);
        nic.counters.add(Counter::FAILED_WRS, 1);
        let cqe = Cqe::new(
            self.qp_num,
            QueueType::Recv,
            req_id,
            SendOpType::Send as u8,
            status,
        );
        cqs.write_cqe(self.rq.sub_cq, cqe, nic);
        self.count_event(CounterEvent::RecvCompErr, adapter);
    }

    /// Checks that the QP's type, state and qkey let it accept a peer's WR.
    pub(in crate::efa) fn check_header(
        &self,
        header: &Header,
        nic: &mut Nic,
    ) -> Result<(), Failure> {
        let problem = if self.qp_type != header.qp_type {
            "has another transport"
        } else if self.state == QpState::Error {
            "is in the error state"
        } else if self.state < QpState::Rtr {
            "is not ready to receive"
        } else if self.qkey != header.qkey {
            nic.counters.add(Counter::QKEY_VIOLATIONS, 1);
            "has another qkey"
        } else {
            return Ok(());
        };
        Err(Failure::BadDestQp(header.dest_qp_num, problem))
    }

    /// Checks a peer's RDMA read or write. Then fills `dma_ranges` with the memory of `length`
    /// bytes of the remote buffer, from `offset`.
    pub(in crate::efa) fn translate_remote(
        &self,
        header: &Header,
        offset: u32,
        length: u32,
        dma_ranges: &mut Vec<DmaRange>,
        adapter: &Adapter,
    ) -> Result<(), Failure> {
        let nic = &adapter.nic;
        // An EFA allows RDMA only from a peer for which the QP's PD has an AH.
        if adapter.ahs.find(self.pd, header.src_gid).is_none() {
            return Err(Failure::UnknownPeer);
        }
        let must_agree = header.imm_data.is_some();
        if must_agree && self.has_unsolicited_writes != header.has_unsolicited_writes {
            return Err(Failure::FeatureMismatch);
        }
        let required = match header.op_type {
            SendOpType::RdmaRead => access::REMOTE_READ,
            _ => access::REMOTE_WRITE,
        };
        dma_ranges.clear();
        nic.mrs
            .translate(
                self.pd,
                &header.remote,
                required,
                offset,
                length,
                dma_ranges,
            )
            .map_err(|error| Failure::BadRkey(header.remote.key, error))
    }

    /// Returns whether a send, or a write with immediate data, consumes a receive WR.
    fn consumes_receive(&self, header: &Header) -> bool {
        header.op_type == SendOpType::Send || !self.has_unsolicited_writes
    }

    /// Checks that the QP has a receive WR for a send or a write with immediate data, if one is
    /// needed. `--fault rnr` is injected here.
    pub(in crate::efa) fn check_ready(
        &mut self,
        header: &Header,
        adapter: &mut Adapter,
    ) -> Result<(), Failure> {
        if !self.consumes_receive(header) {
            return Ok(());
        }
        if header.qp_type == QpType::Srd {
            let injection = adapter.nic.faults.inject_at(InjectionPoint::MessageArrival);
            if injection.is_some() {
                return Err(Failure::ReceiverNotReady);
            }
        }
        self.refresh_recv_doorbell(adapter);
        if self.rq.posted() == 0 {
            return Err(Failure::ReceiverNotReady);
        }
        Ok(())
    }

    /// Places the data of a send, and completes its receive. For a write with immediate data, which
    /// has been placed already, only writes the CQE. `dma_ranges` is scratch space.
    pub(in crate::efa) fn receive(
        &mut self,
        header: &Header,
        send_data: &[u8],
        dma_ranges: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Result<(), Failure> {
        if !self.consumes_receive(header) {
            self.complete_receive(header, None, adapter);
            return Ok(());
        }
        let receive = self
            .rq
            .fetch(&adapter.nic)
            .ok_or(Failure::ReceiverNotReady)?;
        let mut result = receive.validity;
        if result.is_ok() && header.op_type == SendOpType::Send {
            result = self.scatter(header, send_data, dma_ranges, &adapter.nic);
        }
        let Err(failure) = result else {
            self.complete_receive(header, Some(receive.req_id), adapter);
            return Ok(());
        };

        // `ferry run --check` reports an MR that was deregistered while this receive was posted.
        if let (Failure::BadLkey(lkey, error), Some(checker)) = (failure, &adapter.nic.checker) {
            checker.on_bad_receive_lkey(self.qp_num.0.into(), lkey.0, error);
        }
        self.fail_receive(receive.req_id, failure, adapter);
        match failure {
            Failure::TooLong { length, limit } => Err(Failure::ReceiveTooShort { length, limit }),
            _ => Err(Failure::BadReceive),
        }
    }

    /// Writes the data of a send to the SGEs of the receive WR that was fetched last.
    fn scatter(
        &self,
        header: &Header,
        data: &[u8],
        dma_ranges: &mut Vec<DmaRange>,
        nic: &Nic,
    ) -> Result<(), Failure> {
        let capacity = self.rq.sg_list.iter().map(|sge| sge.length).sum();
        if header.byte_len() > capacity {
            return Err(Failure::TooLong {
                length: header.byte_len().into(),
                limit: capacity,
            });
        }
        // On UD, the bytes that are set aside for a GRH are skipped, and may span several SGEs.
        let mut grh_remaining = header.grh_size();
        let mut data_remaining = header.length;
        dma_ranges.clear();
        for sge in &self.rq.sg_list {
            let offset = grh_remaining.min(sge.length);
            let length = data_remaining.min(sge.length - offset);
            grh_remaining -= offset;
            data_remaining -= length;
            if length > 0 {
                nic.mrs
                    .translate(
                        self.pd,
                        sge,
                        access::LOCAL_WRITE,
                        offset,
                        length,
                        dma_ranges,
                    )
                    .map_err(|error| Failure::BadLkey(sge.key, error))?;
            }
        }
        nic.host.memory.scatter(data, dma_ranges)?;
        Ok(())
    }

    /// Writes the CQE for a message that has arrived. `req_id` identifies the receive WR which the
    /// message has consumed, and is `None` for an unsolicited write.
    fn complete_receive(&self, header: &Header, req_id: Option<u16>, adapter: &mut Adapter) {
        let Adapter { nic, ahs, cqs, .. } = adapter;
        let is_unsolicited = req_id.is_none();
        let req_id = req_id.unwrap_or(0);
        let kind = if is_unsolicited {
            "unsolicited write"
        } else {
            "receive"
        };
        let status = self.log_completion(kind, req_id.into(), Ok(()), &nic.host);
        let src_ah = ahs.find(self.pd, header.src_gid);

        let mut cqe = Cqe::new(
            self.qp_num,
            QueueType::Recv,
            req_id,
            header.op_type as u8,
            status,
        );
        cqe.length = header.byte_len() as u16;
        cqe.ah = src_ah.unwrap_or(AhId::UNKNOWN);
        cqe.src_qp_num = header.src_qp_num;
        if let Some(imm_data) = header.imm_data {
            cqe.imm = imm_data;
            cqe.flags |= Cqe::HAS_IMM;
        }
        if is_unsolicited {
            cqe.flags |= Cqe::UNSOLICITED;
        }
        if header.op_type == SendOpType::RdmaWrite {
            // `cqe.length` has 16 bits, and only a write can be longer. The upper 16 bits of its
            // length go into `cqe.extension`.
            let length_hi = (header.byte_len() >> u16::BITS) as u16;
            cqe.extension[..size_of::<u16>()].copy_from_slice(&length_hi.to_le_bytes());
        } else if src_ah.is_none() && cqs.has_src_addr(self.rq.sub_cq.cqn) {
            cqe.extension = header.src_gid;
        }
        cqs.write_cqe(self.rq.sub_cq, cqe, nic);

        if !is_unsolicited {
            nic.counters.add(Counter::RECV_WRS, 1);
            self.count_event(CounterEvent::RecvComp, adapter);
        }
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Executes a peer's requests: takes receive WRs, writes guest memory and completes receives.
//!
//! An RDMA read is executed later, as its response goes out.
//!
//! Terms:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - A *part* of a request is as much of it as one burst carries.
//! - A QP *holds* a receive WR from a message's first packet until its last.
//! - A `Payload::Value` has been copied to a buffer. A `Payload::Reference` is still in the
//!   sender's memory, to be copied once to the receiver's.
//! - The *direct link* hands data straight from one NIC to another, without making frames of it.
//! - "IBA" is volume 1 of the InfiniBand Architecture Specification.
//! - An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an
//!   EFA and the RoCE device have in common.

use super::{Qp, copy::CopyPurpose, rejection::Rejection};
use crate::{
    check::{NO_RECEIVE, SHORT_RECEIVE},
    fault::InjectionPoint,
    link::Payload,
    memory::{DmaDirection, DmaGrant, DmaRange},
    nic::{Counter, Nic},
    roce::{
        adapter::Adapter,
        batch::IncomingBurst,
        cq::{BrokenCq, CqeKind},
        packet::{self, Route},
        sg_list::{MessageRange, translate_sg_list},
        transport::{Burst, Message, PacketRange, PsnOrder, RequestPart},
        wr_error::{DropReason, WrError},
    },
};
use ferry_abi::{
    admin::{Key, QpState},
    roce::{
        GSI_QPN, access,
        event::ObjectEvent,
        io::{Cqe, GRH_SIZE, SendWqe, WqeOpcode},
    },
};

/// How far the execution of a part of a request has come.
enum Execution {
    /// Guest memory has been written. `original` is the value that an atomic operation has found.
    Done { original: Option<u64> },
    /// The payload has yet to be copied from the sender's memory to this target.
    NeedsCopy(DmaGrant),
}

/// Returns whether `part` ends a send, or an RDMA write with immediate data.
fn completes_receive(part: &RequestPart) -> bool {
    let message = &part.message;
    part.packets.ends_message
        && (message.opcode == WqeOpcode::Send || message.has_flag(SendWqe::WITH_IMM))
}

/// Returns the bytes in front of the payload in a receive buffer: a GRH for a datagram, or none.
fn grh_size(route: &Route) -> u32 {
    if route.qp_type.is_datagram() {
        GRH_SIZE as u32
    } else {
        0
    }
}

/// Returns the CQE for the receive that `part` completes.
fn receive_cqe(part: &RequestPart, route: &Route) -> Cqe {
    let message = &part.message;
    let mut cqe = Cqe {
        opcode: message.opcode as u8,
        sl: route.vlan_priority(),
        byte_len: grh_size(route) + part.offset + part.packets.length,
        imm_data: message.imm_data,
        src_qp: route.src_qp_num,
        ..Default::default()
    };
    if message.has_flag(SendWqe::WITH_IMM) {
        cqe.flags |= Cqe::WITH_IMM;
    }
    if message.has_flag(SendWqe::WITH_INV) {
        cqe.flags |= Cqe::WITH_INV;
    }
    if route.qp_type.is_datagram() {
        cqe.flags |= Cqe::GRH;
        if route.is_ipv4() {
            cqe.flags |= Cqe::IPV4;
        }
        cqe.vlan_id = route.source.vlan.map_or(0, |vlan| vlan.get());
    }
    cqe
}

impl Qp {
    /// Acts on a burst of a request. Returns the target of its payload if that is yet to be copied.
    pub(super) fn receive_request(
        &mut self,
        packets: &PacketRange,
        message: &Message,
        incoming: &IncomingBurst<'_>,
        dma_ranges: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Result<Option<(DmaGrant, CopyPurpose)>, DropReason> {
        // The first request at a connected QP in RTR raises an event (IBA C11-35).
        if !self.is_established && self.state == QpState::Rtr && !self.qp_type.is_datagram() {
            adapter
                .events
                .add_for_object(ObjectEvent::CommEst, self.qp_num.0);
        }
        self.is_established = true;
        self.count_psn_errors(packets, &mut adapter.nic);

        let part = match self
            .responder
            .validate(packets, message, &self.transport_attr)
        {
            Ok(Some(part)) => part,
            Ok(None) => return Ok(None),
            Err(reason) => return Err(DropReason::Discarded(reason)),
        };
        match self.execute(&part, incoming, dma_ranges, adapter) {
            Ok(Execution::NeedsCopy(target)) => Ok(Some((target, CopyPurpose::Request(part)))),
            Ok(Execution::Done { original }) => {
                self.finish_request(&part, &incoming.routed.route, original, adapter)?;
                Ok(None)
            }
            Err(rejection) => Err(self.reject(rejection, adapter)),
        }
    }

    fn count_psn_errors(&self, packets: &PacketRange, nic: &mut Nic) {
        if !self.transport_attr.is_reliable {
            return;
        }
        let counter = match self.responder.order_of(packets.psn) {
            PsnOrder::Expected => return,
            PsnOrder::Duplicate => Counter::DUPLICATE_REQUESTS,
            PsnOrder::OutOfSequence => Counter::OUT_OF_SEQUENCE,
        };
        nic.counters.add(counter, packets.packet_count());
    }

    /// Finds the memory for a part of a request, and writes it.
    fn execute(
        &mut self,
        part: &RequestPart,
        incoming: &IncomingBurst<'_>,
        dma_ranges: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Result<Execution, Rejection> {
        self.check_earlier_reads(dma_ranges, adapter)?;
        let message = &part.message;
        if message.opcode == WqeOpcode::Send {
            // The call is only a check: an XRC request must name an SRQ in the QP's XRC domain.
            self.key_scope(message, adapter)?;
            self.take_receive(part, incoming, dma_ranges, adapter)?;
        } else {
            self.translate_remote_access(part, incoming.waiter, dma_ranges, adapter)?;
            // An RDMA write takes a receive WR only for immediate data (IBA C10-87).
            if completes_receive(part) {
                self.take_receive(part, incoming, dma_ranges, adapter)?;
            }
        }

        let memory = &adapter.nic.host.memory;
        if message.opcode.is_atomic() || message.opcode == WqeOpcode::AtomicWrite {
            // The 64-bit word is aligned, and so lies in one range.
            let address = dma_ranges.first().map_or(0, |range| range.address);
            let original = memory.update(address, |original| message.apply_atomic(original))?;
            let original = message.opcode.is_atomic().then_some(original);
            return Ok(Execution::Done { original });
        }
        match &incoming.routed.payload {
            Payload::Value(range) => {
                memory.scatter(&incoming.payload_bytes[range.clone()], dma_ranges)?;
                Ok(Execution::Done { original: None })
            }
            Payload::Reference(_) => Ok(Execution::NeedsCopy(
                memory.grant(dma_ranges, DmaDirection::Write)?,
            )),
        }
    }

    /// Checks that the RDMA reads which have not been answered yet will succeed, since no request
    /// may be executed behind a read that is refused.
    fn check_earlier_reads(
        &mut self,
        dma_ranges: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Result<(), Rejection> {
        while let Some(read) = self.responder.unchecked_read() {
            if !self.can_serve_read(&read, dma_ranges, adapter) {
                // The read's own response goes out first, and refuses it or raises its page fault.
                // If the read succeeds after all, this NAK has the requester retransmit without
                // using up a retry.
                return Err(Rejection::PageFault);
            }
            self.responder.mark_read_checked(&read);
        }
        Ok(())
    }

    /// Holds the receive WR that `part` needs. For a send, also lists its memory in `dma_ranges`.
    fn take_receive(
        &mut self,
        part: &RequestPart,
        incoming: &IncomingBurst<'_>,
        dma_ranges: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Result<(), Rejection> {
        let route = &incoming.routed.route;
        let psn = part.packets.psn;
        let has_receive = self.hold_receive(part, adapter)?;
        if !has_receive {
            self.report_lost_message(&NO_RECEIVE, route, psn, String::new(), &adapter.nic);
            return Err(Rejection::NoReceive);
        }
        let result = match self.rq.current.wqe_error {
            Some(error) => Err(error),
            None if part.message.opcode == WqeOpcode::Send => {
                self.translate_receive(part, route, dma_ranges, &adapter.nic)
            }
            None => Ok(()),
        };
        let Err(error) = result else {
            return Ok(());
        };
        match error {
            WrError::Lkey(_, reason) => {
                let must_wait = self.raise_responder_page_fault(reason, incoming.waiter, adapter);
                if must_wait {
                    return Err(Rejection::PageFault);
                }
            }
            // The receive stays posted, because the kernel stops using the GSI QP after an error.
            WrError::TooLong { .. } if self.qp_num.0 == GSI_QPN => {
                return Err(Rejection::InvalidRequest(
                    "it is too long for a management datagram",
                ));
            }
            WrError::TooLong { length, limit } => {
                let detail = format!("it needs {length} bytes, and the receive has {limit}");
                self.report_lost_message(&SHORT_RECEIVE, route, psn, detail, &adapter.nic);
            }
            _ => {}
        }
        Err(Rejection::ReceiveFails(error))
    }

    /// Holds a receive WR for `part`. Returns `false` if none is posted, or if the injected fault
    /// `rnr` pretends so.
    fn hold_receive(
        &mut self,
        part: &RequestPart,
        adapter: &mut Adapter,
    ) -> Result<bool, Rejection> {
        let continues_send = part.message.opcode == WqeOpcode::Send && !part.packets.starts_message;
        if self.transport_attr.is_reliable && !continues_send {
            let injection = adapter.nic.faults.inject_at(InjectionPoint::MessageArrival);
            if injection.is_some() {
                return Ok(false);
            }
        }
        self.rq
            .hold(part.message.remote.remote_srqn, adapter)
            .map_err(Rejection::QpFails)
    }

    /// Lists in `dma_ranges` where a part of a send goes in the receive WR that is held. For a
    /// datagram, this also writes the GRH.
    fn translate_receive(
        &self,
        part: &RequestPart,
        route: &Route,
        dma_ranges: &mut Vec<DmaRange>,
        nic: &Nic,
    ) -> Result<(), WrError> {
        let wr = &self.rq.current;
        let offset = grh_size(route) + part.offset;
        let length = part.packets.length;
        let capacity = wr.sg_list.iter().map(|sge| u64::from(sge.length)).sum();
        if u64::from(offset + length) > capacity {
            return Err(WrError::TooLong {
                length: (offset + length).into(),
                limit: capacity,
            });
        }
        // The direct link tells the length of a send, so that one page fault can cover the whole
        // message.
        let message_length = (offset + length).max(part.message.length);
        let translate = |offset, length, dma_ranges: &mut Vec<DmaRange>| {
            let range = MessageRange {
                offset,
                length,
                message_length,
            };
            translate_sg_list(
                &nic.mrs,
                wr.pd,
                &wr.sg_list,
                access::LOCAL_WRITE,
                range,
                dma_ranges,
            )
        };
        if route.qp_type.is_datagram() {
            translate(0, grh_size(route), dma_ranges)?;
            let grh = packet::datagram_grh(route, &Burst::Request(part.packets, part.message));
            nic.host.memory.scatter(&grh, dma_ranges)?;
        }
        translate(offset, length, dma_ranges)
    }

    /// Ends a part of a request whose memory has been written. `original` is the value that an
    /// atomic operation has found.
    pub(super) fn finish_request(
        &mut self,
        part: &RequestPart,
        route: &Route,
        original: Option<u64>,
        adapter: &mut Adapter,
    ) -> Result<(), DropReason> {
        let (byte_counter, length) = match part.message.opcode {
            WqeOpcode::Send => (Counter::RECV_BYTES, part.packets.length),
            WqeOpcode::RdmaWrite => (Counter::WRITE_RECV_BYTES, part.packets.length),
            _ => (Counter::WRITE_RECV_BYTES, part.message.length),
        };
        adapter.nic.counters.count_traffic(Counter::RX, length);
        adapter.nic.counters.add(byte_counter, length);
        if completes_receive(part) {
            if let Err(rejection) = self.complete_receive(part, route, adapter) {
                return Err(self.reject(rejection, adapter));
            }
        }
        self.responder.accept(part, original, &self.transport_attr);
        Ok(())
    }

    /// Invalidates the rkey that a send names, if any, and completes the receive WR that is held.
    fn complete_receive(
        &mut self,
        part: &RequestPart,
        route: &Route,
        adapter: &mut Adapter,
    ) -> Result<(), Rejection> {
        let message = &part.message;
        if message.has_flag(SendWqe::WITH_INV) {
            let rkey = Key(message.imm_data);
            let scope = self.key_scope(message, adapter)?;
            adapter
                .mws
                .invalidate_for_peer(scope, rkey, &mut adapter.nic)
                .map_err(|reason| Rejection::ReceiveFails(WrError::KeyOperation(rkey, reason)))?;
        }
        let kind = if message.has_flag(SendWqe::SOLICITED) {
            CqeKind::SolicitedReceive
        } else {
            CqeKind::Receive
        };
        self.rq
            .complete(receive_cqe(part, route), kind, adapter)
            .map_err(|BrokenCq| Rejection::QpFails(WrError::BrokenCq))
    }

    /// Refuses the burst with the expected PSN.
    fn reject(&mut self, rejection: Rejection, adapter: &mut Adapter) -> DropReason {
        let attr = &self.transport_attr;
        self.responder
            .reject(rejection.nak(attr.min_rnr_timer), attr);
        if attr.is_reliable {
            // Earlier responses and the NAK go out before the QP enters the error state.
            self.rejection = Some(rejection);
        } else {
            self.report_local_error(rejection, adapter);
        }
        rejection.drop_reason()
    }

    /// Tells the QP's own software of a rejection, if that is an error of the QP or of its receive.
    pub(super) fn report_local_error(&mut self, rejection: Rejection, adapter: &mut Adapter) {
        match rejection {
            Rejection::QpFails(error) => {
                self.fail_with_event(ObjectEvent::QpFatal, &error, adapter)
            }
            Rejection::ReceiveFails(error) => match self.rq.fail(error, adapter) {
                Err(BrokenCq) => {
                    self.fail_with_event(ObjectEvent::QpFatal, &WrError::BrokenCq, adapter)
                }
                // Anyone can send a datagram that is too long, so such a datagram must not put the
                // QP in the error state.
                Ok(())
                    if self.qp_type.is_datagram() && matches!(error, WrError::TooLong { .. }) => {}
                Ok(()) => self.enter_state(QpState::Error, adapter),
            },
            _ => {}
        }
    }
}

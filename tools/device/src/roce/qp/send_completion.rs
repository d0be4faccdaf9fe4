// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Takes the peer's responses to a QP's requests, and completes or flushes its send WRs.
//!
//! Terms:
//!
//! - A send WR's *tag* is its sequence number in the send queue.
//! - A queue's *header* precedes its ring in guest memory. Software and the device exchange their
//!   positions and flags there.
//! - A `DmaGrant` lets a long payload be copied from guest to guest while no NIC is locked.
//!   Whatever can take access away, such as an admin command, *revokes* the NIC's grants.
//! - `trace!` writes to the NIC's log. `failure!` also keeps the line, to explain a failed run.
//! - "IBA" is volume 1 of the InfiniBand Architecture Specification.
//! - An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an
//!   EFA and the RoCE device have in common.

use super::{Qp, copy::CopyPurpose, send_queue::SendQueue};
use crate::{
    link::Payload,
    memory::{DmaDirection, DmaGrant, DmaRange},
    nic::{Counter, Nic},
    roce::{
        adapter::Adapter,
        batch::{IncomingBurst, nak_counters},
        cq::CqeKind,
        send_wr::SendWr,
        sg_list::{MessageRange, translate_sg_list},
        transport::{FatalNak, Nak, Placement, RequestError, Requester, Response},
        wr_error::WrError,
    },
};
use ferry_abi::{
    admin::QpState,
    roce::{
        access,
        event::ObjectEvent,
        io::{Cqe, SendWqe, WcStatus, WqeOpcode},
        queue::header,
    },
};

/// The most SGE lists that a NIC keeps for reuse.
const MAX_SPARE_SG_LISTS: usize = 256;

/// Stores the data of a response in its WR's buffers. If the data is still in the peer's memory,
/// this returns the target for the copy instead.
fn place_response(
    sq: &SendQueue,
    response: &Response,
    placement: &Placement,
    incoming: &IncomingBurst<'_>,
    dma_ranges: &mut Vec<DmaRange>,
    nic: &Nic,
) -> Result<Option<DmaGrant>, WrError> {
    let wr = &sq.in_flight[placement.index];
    let range = MessageRange {
        offset: placement.offset,
        length: placement.length,
        message_length: wr.length,
    };
    translate_sg_list(
        &nic.mrs,
        sq.pd,
        &wr.sg_list,
        access::LOCAL_WRITE,
        range,
        dma_ranges,
    )?;
    let memory = &nic.host.memory;
    match (response, &incoming.routed.payload) {
        (Response::AtomicAck(_, original), _) => {
            memory.scatter(&original.to_le_bytes(), dma_ranges)?
        }
        (_, Payload::Value(range)) => {
            memory.scatter(&incoming.payload_bytes[range.clone()], dma_ranges)?
        }
        (_, Payload::Reference(_)) => {
            return Ok(Some(memory.grant(dma_ranges, DmaDirection::Write)?));
        }
    }
    Ok(None)
}

/// Adds a completed WR to its NIC's counters.
fn count_completion(wr: &SendWr, result: &Result<(), WrError>, nic: &mut Nic) {
    let wr_counters = match wr.opcode() {
        Some(WqeOpcode::Send) => Some(Counter::SENDS),
        Some(WqeOpcode::RdmaRead) => Some(Counter::READS),
        Some(WqeOpcode::RdmaWrite) => Some(Counter::WRITES),
        _ => None,
    };
    match result {
        Ok(()) => nic.counters.count_successful_wr(wr_counters, wr.length),
        Err(_) => nic.counters.count_failed_wr(wr_counters),
    }
    if let Err(WrError::Transport(RequestError::RetryExceeded(_))) = result {
        nic.counters.add(Counter::UNRESPONSIVE, 1);
    }
}

impl Qp {
    /// Acts on a response. Returns the target of its payload if that is yet to be copied.
    pub(super) fn receive_response(
        &mut self,
        response: &Response,
        incoming: &IncomingBurst<'_>,
        dma_ranges: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Option<(DmaGrant, CopyPurpose)> {
        let nic = &mut adapter.nic;
        if let Some(counters) = nak_counters(response) {
            nic.counters.add(counters.received, 1);
        }
        let sq = self.sq.as_mut()?;
        if let Response::Nak(_, Nak::Fatal(FatalNak::RemoteAccess)) = response {
            sq.rkey_violation = incoming.routed.rkey_violation.clone();
        }
        if let Some(placement) = sq
            .requester
            .receive(response, &self.transport_attr, nic.host.now)
        {
            match place_response(sq, response, &placement, incoming, dma_ranges, nic) {
                Ok(Some(target)) => return Some((target, CopyPurpose::Response(placement))),
                Ok(None) => {
                    self.finish_response(&placement, adapter);
                    return None;
                }
                Err(error) => {
                    // The response could not be stored, so the request has to be sent again.
                    sq.requester.rewind();
                    self.handle_local_buffer_error(placement.index, error, adapter);
                }
            }
        }
        self.complete_finished_sends(adapter);
        None
    }

    /// Ends a response whose data is in its WR's buffers.
    pub(super) fn finish_response(&mut self, placement: &Placement, adapter: &mut Adapter) {
        let Some(sq) = &mut self.sq else { return };
        let nic = &mut adapter.nic;
        nic.counters.count_traffic(Counter::RX, placement.length);
        sq.requester
            .placed(placement, &self.transport_attr, nic.host.now);
        self.complete_finished_sends(adapter);
    }

    /// Asks again for a response whose copy was revoked.
    pub(super) fn lose_response(&mut self, adapter: &mut Adapter) {
        let Some(sq) = &mut self.sq else { return };
        sq.requester.rewind();
        self.complete_finished_sends(adapter);
    }

    /// Completes the WRs whose messages the requester has finished with.
    pub(super) fn complete_finished_sends(&mut self, adapter: &mut Adapter) {
        while let Some(sq) = &mut self.sq {
            let Some(mut result) = sq.requester.pop_completed() else {
                return;
            };
            let Some(wr) = sq.in_flight.pop_front() else {
                return;
            };
            if let Err(WrError::Transport(RequestError::Nak(FatalNak::RemoteAccess))) = result {
                if let Some(violation) = sq.rkey_violation.take() {
                    result = Err(WrError::RemoteRkey(*violation));
                }
            }
            self.complete_send(wr, result, adapter);
        }
    }

    /// Completes a send WR. The first error stops the send queue of an unreliable QP, and all of a
    /// reliable QP.
    pub(super) fn complete_send(
        &mut self,
        wr: SendWr,
        result: Result<(), WrError>,
        adapter: &mut Adapter,
    ) {
        let handle = self.wr_handle(wr.tag);
        let Some(sq) = &mut self.sq else { return };
        let nic = &mut adapter.nic;
        let qp_num = self.qp_num;
        let tag = wr.tag;
        sq.last_completion = nic.host.now;
        match result {
            // Tell software how far the WRs have succeeded, since an unsignaled WR gets no CQE.
            Ok(()) => {
                sq.queue
                    .write_header(&nic.host.memory, header::SUCCEEDED, tag.wrapping_add(1));
                trace!(nic.host, "qp {qp_num:?} request {tag} completed");
            }
            // A flush only follows from another failure, so it is logged but not kept as the
            // explanation of a failed run.
            Err(error @ WrError::Flushed) => {
                trace!(nic.host, "qp {qp_num:?} request {tag} failed: {error}")
            }
            Err(error) => failure!(nic.host, "qp {qp_num:?} request {tag} failed: {error}"),
        }
        count_completion(&wr, &result, nic);

        let mut error_state = None;
        if result.is_err() && matches!(self.state, QpState::Rts | QpState::Sqd) {
            let state = if self.transport_attr.is_reliable {
                QpState::Error
            } else {
                QpState::Sqe
            };
            // The state is written first, so that software which sees the CQE also sees the state.
            sq.queue
                .write_header(&nic.host.memory, header::QP_STATE, state as u32);
            error_state = Some(state);
        }

        let (status, byte_len) = match result {
            Ok(()) => (WcStatus::Success as u8, wr.length),
            Err(error) => (error.status(), 0),
        };
        let mut cqe_result = Ok(());
        // An error gets a CQE even if the WR is unsignaled (IBA 10.7.3.1).
        if wr.has_flag(SendWqe::SIGNALED) || status != WcStatus::Success as u8 {
            let cqe = Cqe {
                status,
                opcode: wr.wqe.opcode,
                tag,
                byte_len,
                qp_num,
                ..Default::default()
            };
            cqe_result = adapter
                .cqs
                .write_cqe(sq.cq, cqe, CqeKind::Send, nic, &mut adapter.events);
        }
        if let Some(checker) = &nic.checker {
            checker.on_completion(handle);
        }
        if adapter.spare_sg_lists.len() < MAX_SPARE_SG_LISTS {
            adapter.spare_sg_lists.push(wr.sg_list);
        }

        if cqe_result.is_err() {
            self.fail_with_event(ObjectEvent::QpFatal, &WrError::BrokenCq, adapter);
        } else if let Some(state) = error_state {
            self.enter_state(state, adapter);
        } else {
            self.report_if_drained(adapter);
        }
    }

    /// Completes all outstanding and posted send WRs with a flush error.
    pub(super) fn flush_sends(&mut self, adapter: &mut Adapter) {
        let Some(sq) = &mut self.sq else { return };
        sq.requester = Requester::new(sq.requester.sq_psn());
        if let Some(next) = sq.next_wr.take() {
            sq.in_flight.push_back(next.wr);
        }
        // The limit keeps a guest that goes on posting from holding the device here.
        let max_wrs = sq.in_flight.len() + sq.queue.layout.depth as usize;
        for _ in 0..max_wrs {
            let Some(wr) = self.take_oldest_wr(adapter) else {
                return;
            };
            self.complete_send(wr, Err(WrError::Flushed), adapter);
        }
    }

    /// Removes the oldest WR that is in flight, or else fetches the next that is posted.
    fn take_oldest_wr(&mut self, adapter: &mut Adapter) -> Option<SendWr> {
        if let Some(wr) = self.sq.as_mut()?.in_flight.pop_front() {
            return Some(wr);
        }
        let (wr, _opcode) = self.fetch_wqe(adapter)?;
        Some(wr)
    }
}

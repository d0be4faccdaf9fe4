// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The first half of a send queue's turn: fetches WQEs, and makes bursts of them.
//! `tools/device/src/roce/qp/send_turn.rs` has the second half.
//!
//! Terms:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - A NIC serves its QPs round robin. In one *turn*, a QP sends up to 256 KiB.
//! - A *batch* is the bursts that a QP sends in one turn.
//! - The *link* is the code that carries bursts to other NICs, directly or as Ethernet frames.
//! - A payload goes *by value* if it is first copied to a buffer. Otherwise it stays in the
//!   sender's memory, to be copied once to the receiver's.
//! - The *checker* looks for a program's mistakes under `ferry run --check`.
//! - A send WR's *tag* is its sequence number in the send queue, the `count` of its `Queue`.
//! - An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an
//!   EFA and the RoCE device have in common.
//! - `failure!` only logs a line, which `ferry run` shows if the user's program fails.

use super::{
    Qp,
    send_queue::{NextWr, SendQueue},
};
use crate::{
    check::WrHandle,
    fault::{FaultKind, InjectionPoint},
    link::Payload,
    nic::{Counter, LOCAL_READ, Nic},
    roce::{
        adapter::Adapter,
        batch::{Batch, RoutedBurst},
        mw::KeyScope,
        packet::Route,
        paging::{FaultSource, Role, Waiter},
        send_wr::{SendWr, WrAction},
        sg_list::{MessageRange, translate_sg_list},
        transport::{Burst, Transmission},
        wr_error::WrError,
    },
};
use ferry_abi::{
    admin::QpState,
    roce::{admin::QpType, event::ObjectEvent, io::WqeOpcode},
};
use std::time::Duration;

/// Returns the payload of a request burst. `handle` names its WR for the checker.
///
/// The lkeys are checked anew for each burst, since an MR can be deregistered while a WR waits.
fn fetch_payload(
    sq: &SendQueue,
    transmission: &Transmission,
    qp_type: QpType,
    handle: WrHandle,
    batch: &mut Batch,
    nic: &Nic,
) -> Result<Payload, WrError> {
    // The SGEs of an RDMA read or an atomic operation are used when its response arrives.
    if !transmission.message.opcode.sends_data() {
        return Ok(Payload::EMPTY);
    }
    let wr = &sq.in_flight[transmission.index];
    let range = MessageRange {
        offset: transmission.offset,
        length: transmission.packets.length,
        message_length: wr.length,
    };
    if let Some(data) = wr.inline_data() {
        return Ok(batch
            .payloads
            .push(&data[range.offset as usize..][..range.length as usize]));
    }
    let memory = &nic.host.memory;
    let dma_ranges = &mut batch.dma_ranges;
    translate_sg_list(&nic.mrs, sq.pd, &wr.sg_list, LOCAL_READ, range, dma_ranges)?;
    if let Some(checker) = &nic.checker {
        checker.check_buffer_unchanged(handle, range.offset, dma_ranges, memory);
    }
    // A datagram always goes by value. The receiving QP serves many senders, and so cannot wait for
    // a copy between taking a receive WR and completing it.
    if qp_type.is_datagram() {
        Ok(batch.payloads.read(memory, dma_ranges)?)
    } else {
        Ok(batch.payloads.gather(memory, dma_ranges)?)
    }
}

impl Qp {
    /// Begins a turn of the send queue by adding its bursts to `batch`. The link then carries them,
    /// and calls [`Self::end_turn`].
    pub(crate) fn transmit(&mut self, batch: &mut Batch, adapter: &mut Adapter) {
        let Some(sq) = &mut self.sq else { return };
        sq.turn_due = None;
        sq.is_page_fault_resolved = false;
        sq.requester.resume_if_due(adapter.nic.host.now);
        batch.port_mtu = adapter.port.mtu;
        if self.is_flushing_sends() {
            self.flush_sends(adapter);
        }
        while let (Some(max_bytes), Some(sq)) = (batch.bytes_left(), &self.sq) {
            if let Some(transmission) = sq.requester.poll(&self.transport_attr, max_bytes) {
                self.send_burst(&transmission, batch, adapter);
                continue;
            }
            let Some(next) = self.take_ready_wr(adapter) else {
                break;
            };
            self.start_wr(next, batch, adapter);
        }
    }

    /// Returns whether the QP has sent a request that its peer has yet to answer.
    pub(crate) fn awaits_response(&self) -> bool {
        self.transport_attr.is_reliable
            && self
                .sq
                .as_ref()
                .is_some_and(|sq| sq.requester.awaits_response())
    }

    /// Returns whether the QP would fetch a WQE now, to execute it or to flush it.
    pub(super) fn can_fetch_wqe(&self) -> bool {
        let Some(sq) = &self.sq else { return false };
        if self.state != QpState::Rts {
            return self.is_flushing_sends();
        }
        sq.next_wr.is_none() && sq.requester.wants_message(&self.transport_attr)
    }

    /// Copies the next WQE out of the ring, if one is posted. Returns it with its opcode, or with
    /// the reason why it is malformed.
    pub(super) fn fetch_wqe(
        &mut self,
        adapter: &mut Adapter,
    ) -> Option<(SendWr, Result<WqeOpcode, WrError>)> {
        let posted = self
            .sq
            .as_ref()?
            .queue
            .posted_wqes(&adapter.nic.host.memory);
        // The checker normally sees a WQE at its doorbell. The device can find a WQE before that
        // doorbell, and so shows it to the checker here.
        self.check_new_wqes(adapter);
        match posted {
            Ok(0) => return None,
            Ok(_) => {}
            Err(error) => {
                self.fail_with_event(ObjectEvent::QpFatal, &error, adapter);
                return None;
            }
        }
        let queue = &mut self.sq.as_mut()?.queue;
        let sg_list = adapter.spare_sg_lists.pop().unwrap_or_default();
        let mut wr = SendWr::new(queue.count, sg_list);
        let opcode = wr.read(queue, &adapter.nic.host.memory);
        queue.advance();
        Some((wr, opcode))
    }

    /// Fetches and decodes the next WQE, and applies the faults that are injected at send WRs.
    fn prepare_next_wr(&mut self, adapter: &mut Adapter) -> Option<NextWr> {
        let (mut wr, opcode) = self.fetch_wqe(adapter)?;
        let nic = &mut adapter.nic;
        let mut action =
            opcode.and_then(|opcode| wr.decode(opcode, self.qp_type, adapter.port.mtu));
        if let Ok(action) = &action {
            trace!(
                nic.host,
                "qp {:?} request {}: {}",
                self.qp_num,
                wr.tag,
                wr.describe(action, self.qp_type, &self.attr)
            );
        }
        let mut not_before = Duration::ZERO;
        // The GSI QP gets no faults here, so that the `nth=` of `ferry run --fault` does not count
        // the connection manager's messages.
        if self.qp_type != QpType::Gsi {
            match nic.faults.inject_at(InjectionPoint::SendWr) {
                Some(injection) if injection.kind == FaultKind::RequestFail => {
                    action = Err(WrError::Injected(injection.status as u8));
                }
                Some(injection) => not_before = nic.host.now + injection.delay,
                None => {}
            }
        }
        Some(NextWr {
            wr,
            action,
            not_before,
        })
    }

    /// Returns the next WR, if there is one that may start now.
    fn take_ready_wr(&mut self, adapter: &mut Adapter) -> Option<NextWr> {
        if self.state == QpState::Rts && self.can_fetch_wqe() {
            let next = self.prepare_next_wr(adapter)?;
            self.sq.as_mut()?.next_wr = Some(next);
        }
        let sq = self.sq.as_mut()?;
        let now = adapter.nic.host.now;
        if sq.next_wr_due(&self.transport_attr)? > now {
            return None;
        }
        if let (Some(checker), Some(next)) = (&adapter.nic.checker, &mut sq.next_wr) {
            let handle = WrHandle {
                qp_num: self.qp_num.0,
                serial: next.wr.tag.into(),
            };
            // The checker holds a WR back, to give software the time to make a mistake with it.
            if let Some(remaining) = checker.remaining_hold(handle, now) {
                next.not_before = now + remaining;
                return None;
            }
        }
        sq.next_wr.take()
    }

    /// Hands a WR to the requester. A malformed WR, or a local one (a registration, a bind or an
    /// invalidation), completes at once instead.
    fn start_wr(&mut self, next: NextWr, batch: &mut Batch, adapter: &mut Adapter) {
        let Some(sq) = &mut self.sq else { return };
        let result = match next.action {
            Ok(WrAction::Transmit(message)) => {
                sq.requester.push(message, &self.transport_attr);
                sq.in_flight.push_back(next.wr);
                return;
            }
            Ok(WrAction::Local(opcode)) => {
                let scope = KeyScope {
                    pd: sq.pd,
                    qp_num: self.qp_num,
                };
                next.wr
                    .execute_locally(opcode, scope, &mut adapter.mws, &mut adapter.nic)
            }
            Err(error) => Err(error),
        };
        batch.charge_for_local_wr();
        self.complete_send(next.wr, result, adapter);
    }

    /// Adds the burst that the requester has asked for to `batch`, with its payload and its route.
    fn send_burst(
        &mut self,
        transmission: &Transmission,
        batch: &mut Batch,
        adapter: &mut Adapter,
    ) {
        let Some(sq) = &mut self.sq else { return };
        let nic = &mut adapter.nic;
        let wr = &sq.in_flight[transmission.index];
        let packets = transmission.packets;
        let handle = WrHandle {
            qp_num: self.qp_num.0,
            serial: wr.tag.into(),
        };
        let payload = match fetch_payload(sq, transmission, self.qp_type, handle, batch, nic) {
            Ok(payload) => payload,
            Err(error) => {
                self.handle_local_buffer_error(transmission.index, error, adapter);
                return;
            }
        };
        if let Some(checker) = &nic.checker {
            checker.on_packet_sent(handle, packets.psn.get());
        }
        let destination = wr.destination(self.qp_type, &self.attr);
        sq.requester
            .transmitted(transmission, &self.transport_attr, nic.host.now);
        nic.counters.count_traffic(Counter::TX, packets.length);
        if transmission.is_retransmission {
            nic.counters
                .count_traffic(Counter::RETRANSMITTED, packets.length);
        }
        if self.qp_type == QpType::Ud {
            let injection = nic.faults.inject_at(InjectionPoint::Datagram);
            if injection.is_some() {
                failure!(nic.host, "message dropped: a fault was injected");
                batch.lose_datagram(packets.psn);
                return;
            }
        }
        let route = Route {
            qp_type: self.qp_type,
            source: adapter.port.gid_entry(destination.av.sgid_index),
            av: destination.av,
            dest_qp_num: destination.remote_qpn,
            src_qp_num: self.qp_num,
            qkey: destination.remote_qkey,
            msn: 0,
        };
        let burst = Burst::Request(packets, transmission.message);
        batch.push(RoutedBurst::new(route, burst, payload), nic);
    }

    /// Fails the WR at `index` of those in flight, because its own buffers cannot be used. If only
    /// a page is missing, the requester waits for that page instead.
    pub(super) fn handle_local_buffer_error(
        &mut self,
        index: usize,
        error: WrError,
        adapter: &mut Adapter,
    ) {
        let Some(sq) = &mut self.sq else { return };
        if let WrError::Lkey(_, reason) = error {
            let source = FaultSource {
                qp_index: self.index,
                role: Role::Requester,
                waiter: Waiter {
                    nic: adapter.nic.host.index,
                    qp_index: self.index,
                },
            };
            let must_wait = adapter.raise_page_fault(reason, source);
            if must_wait {
                sq.requester.pause_for_page(adapter.nic.host.now);
                return;
            }
        }
        sq.requester.fail(index, error);
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The responder: the half of a QP that executes its peer's requests, once each and in order, and
//! answers them (IBA 9.7.4 and 9.7.5).
//!
//! The responder checks PSNs, the sequence of opcodes and lengths. Its owner checks rkeys and
//! receive WQEs, and moves the bytes.
//!
//! Terms:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - The *owner* is the code that drives this state machine and does its I/O: a QP, or a test.
//! - "IBA" is volume 1 of the InfiniBand Architecture Specification.

use super::{
    attr::TransportAttr,
    burst::{Nak, PacketRange, Response, packet_count},
    error::FatalNak,
    message::Message,
    psn::{Psn, PsnOrder},
};
use ferry_abi::roce::{MAX_MSG_SIZE, io::WqeOpcode};
use std::collections::VecDeque;

/// The part of a request that the owner is to execute: a burst of a send or an RDMA write, a burst
/// of an RDMA read's response, or all of any other request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RequestPart {
    pub(crate) message: Message,
    /// The offset in the message at which the part starts.
    pub(crate) offset: u32,
    pub(crate) packets: PacketRange,
}

/// A send or an RDMA write whose first packet has arrived, and whose last has not.
#[derive(Clone, Copy)]
struct PartialMessage {
    message: Message,
    received_bytes: u32,
}

/// The result of an executed atomic operation, atomic write or flush, kept to answer a duplicate.
struct SavedResult {
    psn: Psn,
    /// The value that an atomic operation has found in memory.
    original: Option<u64>,
}

/// What a [`PendingResponse`] has to send.
enum ResponseData {
    /// The data of an RDMA read, which is fetched as it is sent.
    Read { request: Message, sent_bytes: u32 },
    /// The value that an atomic operation has found in memory.
    Atomic(u64),
    /// Nothing, for a flush or an atomic write.
    Empty,
}

impl ResponseData {
    fn for_read(request: &Message) -> Self {
        Self::Read {
            request: *request,
            sent_bytes: 0,
        }
    }

    fn for_result(original: Option<u64>) -> Self {
        original.map_or(Self::Empty, Self::Atomic)
    }
}

/// A response that holds one of the `max_dest_rd_atomic` resources until it has been sent.
struct PendingResponse {
    psn: Psn,
    mtu: u32,
    /// The MSN that the response carries.
    msn: u32,
    data: ResponseData,
    /// The response is for a duplicate request. The requester may have had the first response after
    /// all, and then no longer counts the request against its `max_rd_atomic`.
    is_duplicate: bool,
}

impl PendingResponse {
    fn last_psn(&self) -> Psn {
        match self.data {
            ResponseData::Read { request, .. } => {
                self.psn.plus(packet_count(request.length, self.mtu) - 1)
            }
            ResponseData::Atomic(_) | ResponseData::Empty => self.psn,
        }
    }
}

/// The responder of one QP.
///
/// The owner has each request burst [validated](Self::validate), executes it, and then
/// [accepts](Self::accept) or [rejects](Self::reject) it. It sends what [`Self::next_response`]
/// returns.
#[derive(Default)]
pub(crate) struct Responder {
    /// The PSN of the next new request, which the specification calls the ePSN.
    expected_psn: Psn,
    /// The message sequence number (MSN): the count of requests taken in full (IBA C9-148).
    msn: u32,
    partial_message: Option<PartialMessage>,
    pending_responses: VecDeque<PendingResponse>,
    /// The newest results, at most `max_dest_rd_atomic` of them.
    saved_results: VecDeque<SavedResult>,
    /// The RDMA reads whose memory the owner has not checked yet, each as one part for all bytes.
    unchecked_reads: VecDeque<RequestPart>,
    /// The ACK or NAK to send. It goes out after the pending responses, since no request may be
    /// acknowledged before the response to an earlier RDMA read (IBA C9-101).
    acknowledgement: Option<Response>,
    /// The expected PSN has had a NAK. Later PSNs get no further one (IBA C9-114).
    has_sent_nak: bool,
}

impl Responder {
    /// Creates a responder whose first request must have `rq_psn`.
    pub(crate) fn new(rq_psn: Psn) -> Self {
        Self {
            expected_psn: rq_psn,
            ..Self::default()
        }
    }

    pub(crate) fn expected_psn(&self) -> Psn {
        self.expected_psn
    }

    /// Returns the MSN for the AETH of the next response.
    pub(crate) fn msn(&self) -> u32 {
        match self.pending_responses.front() {
            Some(pending) => pending.msn,
            None => self.msn,
        }
    }

    /// Compares the PSN of a request with the expected one (IBA C9-74).
    pub(crate) fn order_of(&self, psn: Psn) -> PsnOrder {
        psn.compare_with(self.expected_psn)
    }

    /// Validates a request burst (IBA 9.7.4.1). The error is the reason why the burst is dropped.
    ///
    /// If this returns a part, the owner executes it and calls [`Self::accept`] or
    /// [`Self::reject`]. With neither call, the burst counts as lost. A valid RDMA read gives
    /// `None`, because it is executed as its response goes out.
    pub(crate) fn validate(
        &mut self,
        packets: &PacketRange,
        message: &Message,
        attr: &TransportAttr,
    ) -> Result<Option<RequestPart>, &'static str> {
        if self.has_fatal_nak() {
            return Err("the peer's QP is in the error state");
        }
        self.check_psn(packets, message, attr)?;
        let part = match self.check_new_request(packets, message, attr) {
            Ok(part) => part,
            Err(reason) => {
                self.reject(Nak::Fatal(FatalNak::InvalidRequest(reason)), attr);
                return Err(reason);
            }
        };
        if message.opcode == WqeOpcode::RdmaRead {
            self.accept_read(packets.psn, message, attr);
            return Ok(None);
        }
        Ok(Some(part))
    }

    /// Succeeds if a burst is the next in sequence. Otherwise prepares the response that is due.
    fn check_psn(
        &mut self,
        packets: &PacketRange,
        message: &Message,
        attr: &TransportAttr,
    ) -> Result<(), &'static str> {
        // Nothing is retransmitted to an unreliable QP, so each new message sets its expected PSN.
        if !attr.is_reliable && packets.starts_message {
            self.expected_psn = packets.psn;
            self.partial_message = None;
        }
        match self.order_of(packets.psn) {
            PsnOrder::Expected => Ok(()),
            _ if !attr.is_reliable => {
                self.partial_message = None;
                Err("the peer missed a part of it")
            }
            PsnOrder::Duplicate => {
                self.answer_duplicate(packets.psn, message, attr);
                Err("the peer's QP has had that PSN already")
            }
            PsnOrder::OutOfSequence => {
                // The NAK has the expected PSN, for the requester to go back to (IBA C9-121).
                if !self.has_sent_nak {
                    self.reject(Nak::PsnSequence, attr);
                }
                Err("the peer's QP expects another PSN")
            }
        }
    }

    /// Checks a burst that has the expected PSN. The error is the reason why it is invalid.
    fn check_new_request(
        &mut self,
        packets: &PacketRange,
        headers: &Message,
        attr: &TransportAttr,
    ) -> Result<RequestPart, &'static str> {
        let part = self.place_in_message(packets, headers)?;
        check_length(&part, attr.path_mtu)?;
        // The requester must keep within the responder's resources (IBA C9-86).
        if part.message.is_rd_atomic() && !self.has_free_resource(attr) {
            self.pending_responses
                .retain(|pending| !pending.is_duplicate);
            if !self.has_free_resource(attr) {
                return Err("its QP has no room for more reads and atomics");
            }
        }
        Ok(part)
    }

    /// Checks that a burst starts a message or continues the one that is arriving (IBA C9-81).
    fn place_in_message(
        &self,
        packets: &PacketRange,
        headers: &Message,
    ) -> Result<RequestPart, &'static str> {
        match self.partial_message {
            None if packets.starts_message => Ok(RequestPart {
                message: *headers,
                offset: 0,
                packets: *packets,
            }),
            Some(partial)
                if !packets.starts_message && partial.message.opcode == headers.opcode =>
            {
                // Only the first packet has the RETH, and only the last has the immediate data.
                let message = Message {
                    length: partial.message.length,
                    remote: partial.message.remote,
                    ..*headers
                };
                Ok(RequestPart {
                    message,
                    offset: partial.received_bytes,
                    packets: *packets,
                })
            }
            _ => Err("its packets do not make one message"),
        }
    }

    fn has_free_resource(&self, attr: &TransportAttr) -> bool {
        attr.is_reliable && self.pending_responses.len() < attr.max_dest_rd_atomic.into()
    }

    /// Returns the response to a new request.
    fn new_response(&self, psn: Psn, data: ResponseData, attr: &TransportAttr) -> PendingResponse {
        PendingResponse {
            psn,
            mtu: attr.path_mtu,
            msn: self.msn,
            data,
            is_duplicate: false,
        }
    }

    /// Moves on to the request with `psn`. Any ACK or NAK that has not gone out is obsolete.
    fn advance_to(&mut self, psn: Psn) {
        self.expected_psn = psn;
        self.acknowledgement = None;
        self.has_sent_nak = false;
    }

    /// Queues the response to a new RDMA read. The owner checks the read's memory as the response
    /// goes out, or before a later request is executed.
    fn accept_read(&mut self, psn: Psn, request: &Message, attr: &TransportAttr) {
        // If the list is full, its oldest read needs no check any more: a requester exceeds
        // `max_dest_rd_atomic` reads only after it has had the oldest one's response.
        if self.unchecked_reads.len() >= attr.max_dest_rd_atomic.into() {
            self.unchecked_reads.pop_front();
        }
        let packets = PacketRange {
            length: request.length,
            ..PacketRange::empty(psn, attr.path_mtu)
        };
        self.unchecked_reads.push_back(RequestPart {
            message: *request,
            offset: 0,
            packets,
        });
        self.msn = self.msn.wrapping_add(1);
        let response = self.new_response(psn, ResponseData::for_read(request), attr);
        self.pending_responses.push_back(response);
        self.advance_to(psn.plus(packets.packet_count()));
    }

    /// Returns the oldest RDMA read that has been accepted, but whose memory has not been checked.
    ///
    /// No request may be executed behind one that is refused. So before the owner executes a part,
    /// it checks each such read and calls [`Self::mark_read_checked`], or else rejects the part.
    pub(crate) fn unchecked_read(&self) -> Option<RequestPart> {
        self.unchecked_reads.front().copied()
    }

    /// Records that the owner has checked or fetched the memory of `part`. An RDMA read counts as
    /// checked once that has happened for its last packet.
    pub(crate) fn mark_read_checked(&mut self, part: &RequestPart) {
        let last_psn = part.packets.last_psn();
        self.unchecked_reads
            .retain(|read| read.packets.last_psn() != last_psn);
    }

    /// Answers a duplicate request, and leaves the expected PSN as it is (IBA 9.7.5.1.4).
    fn answer_duplicate(&mut self, psn: Psn, request: &Message, attr: &TransportAttr) {
        let expected_psn = self.expected_psn;
        let packets_behind = expected_psn.since(psn);
        let data = match request.opcode {
            // A send or an RDMA write is acknowledged, and not executed again (IBA C9-105).
            WqeOpcode::Send | WqeOpcode::RdmaWrite => {
                if self.acknowledgement.is_none() {
                    self.acknowledgement = Some(Response::Ack(expected_psn.previous()));
                }
                return;
            }
            // An RDMA read is executed again (IBA C9-107), unless its response would take PSNs
            // that no request has had yet.
            WqeOpcode::RdmaRead => {
                if packet_count(request.length, attr.path_mtu) > packets_behind {
                    return;
                }
                ResponseData::for_read(request)
            }
            // An atomic operation gets its saved result (IBA o9-66), or else no answer (o9-67).
            _ => match self.saved_results.iter().rfind(|saved| saved.psn == psn) {
                Some(saved) => ResponseData::for_result(saved.original),
                None => return,
            },
        };
        // The requester has gone back, and will ask again for everything from `psn` on. So the
        // responses that reach so far need not be sent (IBA C9-110).
        self.pending_responses
            .retain(|pending| expected_psn.since(pending.last_psn()) > packets_behind);
        if matches!(self.acknowledgement, Some(Response::Ack(_))) {
            self.acknowledgement = None;
        }
        if self.has_free_resource(attr) {
            let mut response = self.new_response(psn, data, attr);
            response.is_duplicate = true;
            self.pending_responses.push_back(response);
        }
    }

    /// Records that the owner has executed `part`. `original` is the value that an atomic operation
    /// has found in memory.
    pub(crate) fn accept(
        &mut self,
        part: &RequestPart,
        original: Option<u64>,
        attr: &TransportAttr,
    ) {
        let packets = part.packets;
        self.advance_to(packets.psn.plus(packets.packet_count()));
        if packets.ends_message {
            self.msn = self.msn.wrapping_add(1);
            self.partial_message = None;
        } else {
            self.partial_message = Some(PartialMessage {
                message: part.message,
                received_bytes: part.offset + packets.length,
            });
        }
        if part.message.is_rd_atomic() {
            let psn = packets.psn;
            self.saved_results.push_back(SavedResult { psn, original });
            while self.saved_results.len() > attr.max_dest_rd_atomic.into() {
                self.saved_results.pop_front();
            }
            let response = self.new_response(psn, ResponseData::for_result(original), attr);
            self.pending_responses.push_back(response);
        } else if attr.is_reliable {
            self.acknowledgement = Some(Response::Ack(packets.last_psn()));
        }
    }

    /// Records that the burst with the expected PSN cannot be executed.
    ///
    /// A reliable responder answers with `nak` at that PSN (IBA C9-111). An unreliable one drops
    /// the message, unless the owner is going to offer the burst again after a page fault.
    pub(crate) fn reject(&mut self, nak: Nak, attr: &TransportAttr) {
        if attr.is_reliable {
            self.acknowledgement = Some(Response::Nak(self.expected_psn, nak));
            self.has_sent_nak = true;
        } else if !matches!(nak, Nak::PageFault) {
            self.partial_message = None;
        }
    }

    /// Takes the next response. Its payload is at most `max_bytes`, or else one packet.
    ///
    /// The response to an RDMA read comes with the part that names its bytes. The owner fetches
    /// those and calls [`Self::mark_read_checked`], or calls [`Self::abort_read`] if it cannot.
    pub(crate) fn next_response(
        &mut self,
        max_bytes: u32,
    ) -> Option<(Response, Option<RequestPart>)> {
        let Some(pending) = self.pending_responses.front_mut() else {
            let acknowledgement = self.acknowledgement.take()?;
            return Some((acknowledgement, None));
        };
        let mut read_part = None;
        let response = match &mut pending.data {
            ResponseData::Atomic(original) => Response::AtomicAck(pending.psn, *original),
            ResponseData::Empty => Response::Read(PacketRange::empty(pending.psn, pending.mtu)),
            ResponseData::Read {
                request,
                sent_bytes,
            } => {
                let offset = *sent_bytes;
                let psn = pending.psn.plus(offset / pending.mtu);
                let packets = PacketRange::next_of_message(
                    psn,
                    offset,
                    request.length,
                    pending.mtu,
                    max_bytes,
                );
                *sent_bytes += packets.length;
                read_part = Some(RequestPart {
                    message: *request,
                    offset,
                    packets,
                });
                Response::Read(packets)
            }
        };
        if read_part.is_none_or(|part| part.packets.ends_message) {
            self.pending_responses.pop_front();
        }
        Some((response, read_part))
    }

    /// Sends `nak` in place of the RDMA read response that [`Self::next_response`] has just
    /// returned, and of all later responses. The NAK has that response's PSN (IBA C9-112).
    pub(crate) fn abort_read(&mut self, part: &RequestPart, nak: Nak) {
        self.pending_responses.clear();
        self.acknowledgement = Some(Response::Nak(part.packets.psn, nak));
    }

    pub(crate) fn has_response(&self) -> bool {
        !self.pending_responses.is_empty() || self.acknowledgement.is_some()
    }

    /// Returns whether the next response is a NAK that ends the connection.
    pub(crate) fn is_fatal_nak_next(&self) -> bool {
        self.pending_responses.is_empty() && self.has_fatal_nak()
    }

    fn has_fatal_nak(&self) -> bool {
        matches!(self.acknowledgement, Some(Response::Nak(_, Nak::Fatal(_))))
    }
}

/// Checks the sizes of a part's packets, and the length of its message (IBA 9.7.4.1.6).
fn check_length(part: &RequestPart, path_mtu: u32) -> Result<(), &'static str> {
    let packets = &part.packets;
    if !packets.suits_path_mtu(path_mtu) {
        return Err("its packets do not have the size of the path's MTU");
    }
    let received_bytes = u64::from(part.offset) + u64::from(packets.length);
    let stated_length = u64::from(part.message.length);
    let has_stated_length = match part.message.opcode {
        WqeOpcode::Send => true,
        WqeOpcode::RdmaWrite => {
            received_bytes <= stated_length
                && packets.ends_message == (received_bytes == stated_length)
        }
        // All other requests are one packet without a payload.
        _ => packets.ends_message && packets.length == 0,
    };
    if !has_stated_length {
        return Err("it does not have the length that it states");
    }
    if received_bytes.max(stated_length) > MAX_MSG_SIZE.into() {
        return Err("it is longer than any message may be");
    }
    Ok(())
}

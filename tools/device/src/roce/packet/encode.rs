// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Cuts a burst into packets, and writes their transport headers.
//!
//! A *burst* is a run of consecutive packets of one message, or one acknowledgement. "IBA" is
//! volume 1 of the InfiniBand Architecture Specification.

use super::{
    encapsulation,
    headers::{NUMBER, WORD_SIZE, aeth, bth, feth},
    opcode::{Extra, MessageKind, Opcode, Position, Service},
    route::Route,
};
use crate::roce::transport::{Burst, FatalNak, Message, Nak, PacketRange, Psn, Response};
use ferry_abi::roce::io::{GRH_SIZE, SendWqe, WqeOpcode};

/// Within a burst, every packet whose PSN is a multiple of this asks for an ACK. That is often
/// enough to keep the requester from reaching its limit of unacknowledged packets.
const ACK_REQ_INTERVAL: u32 = 32;
/// The timer of an RNR NAK for a page fault, which stands for 10.24 ms. Ferry marks such a NAK with
/// a reserved bit of the BTH. Only a NIC that does not know that bit waits for this timer.
const PAGE_FAULT_RNR_TIMER: u32 = 20;

/// The size of a burst on the wire.
pub(crate) struct WireSize {
    pub(crate) frames: u32,
    pub(crate) bytes: u32,
}

/// Returns the packets of a burst. An acknowledgement is one packet without a payload.
fn packets_of(burst: &Burst) -> PacketRange {
    match *burst {
        Burst::Request(packets, _) | Burst::Response(Response::Read(packets)) => packets,
        // The MTU of 1 is arbitrary, since the packet is empty.
        Burst::Response(response) => PacketRange::empty(response.psn(), 1),
    }
}

/// Returns the opcode of the packet at `index` in a burst of `packet_count` packets.
fn opcode_of(route: &Route, burst: &Burst, index: u32, packet_count: u32) -> Opcode {
    let packets = packets_of(burst);
    let starts_message = packets.starts_message && index == 0;
    let ends_message = packets.ends_message && index + 1 == packet_count;
    let kind = match burst {
        Burst::Request(_, message) => MessageKind::Request(message.opcode),
        Burst::Response(Response::Read(_)) => MessageKind::ReadResponse,
        Burst::Response(Response::AtomicAck(..)) => MessageKind::AtomicAcknowledge,
        Burst::Response(Response::Ack(_) | Response::Nak(..)) => MessageKind::Acknowledge,
    };
    let extra = match burst {
        _ if !ends_message => Extra::Plain,
        Burst::Request(_, message) if message.has_flag(SendWqe::WITH_IMM) => Extra::WithImm,
        Burst::Request(_, message) if message.has_flag(SendWqe::WITH_INV) => Extra::WithInv,
        _ => Extra::Plain,
    };
    Opcode {
        service: Service::of(route.qp_type),
        kind,
        position: Position::new(starts_message, ends_message),
        extra,
    }
}

/// Returns the size of the frames that [`encode`] would make of a burst.
pub(crate) fn wire_size(route: &Route, burst: &Burst) -> WireSize {
    let packets = packets_of(burst);
    let frames = packets.packet_count();
    let headers_size = |index| opcode_of(route, burst, index, frames).headers_size();
    let transport_headers = if frames == 1 {
        headers_size(0)
    } else {
        // All packets between a burst's first and last have the same headers.
        headers_size(0) + (frames - 2) * headers_size(1) + headers_size(frames - 1)
    };
    let padded_payload = packets.length.next_multiple_of(WORD_SIZE as u32);
    WireSize {
        frames,
        bytes: frames * encapsulation::overhead(route) + transport_headers + padded_payload,
    }
}

/// Returns the global route header (GRH) that precedes a datagram in its receive buffer.
pub(crate) fn datagram_grh(route: &Route, burst: &Burst) -> [u8; GRH_SIZE] {
    let transport_size = wire_size(route, burst).bytes - encapsulation::overhead(route);
    encapsulation::grh(route, transport_size)
}

/// Builds each frame of a burst in the buffer `frame`, and passes it to `send`.
pub(crate) fn encode(
    route: &Route,
    burst: &Burst,
    payload: &[u8],
    frame: &mut Vec<u8>,
    mut send: impl FnMut(&[u8]),
) {
    let packets = packets_of(burst);
    let packet_count = packets.packet_count();
    let mut payloads = payload.chunks(packets.mtu as usize);
    for index in 0..packet_count {
        let opcode = opcode_of(route, burst, index, packet_count);
        let Some(raw_opcode) = opcode.to_raw() else {
            return;
        };
        let payload = payloads.next().unwrap_or_default();
        let padded_size = payload.len().next_multiple_of(WORD_SIZE);
        let pad_count = padded_size - payload.len();
        let psn = packets.psn.plus(index);
        let ends_burst = index + 1 == packet_count;

        let mut opcode_word = bth::OPCODE.put(raw_opcode)
            | bth::MIG_REQ
            | bth::PAD_COUNT.put(pad_count as u32)
            | bth::PKEY_FULL_MEMBER
            | bth::DEFAULT_PARTITION;
        if is_solicited(burst, opcode) {
            opcode_word |= bth::SOLICITED_EVENT;
        }
        let psn_word = psn_word(route, burst, psn, ends_burst);

        let transport_size = opcode.headers_size() + padded_size as u32;
        encapsulation::build_frame(frame, route, transport_size, |frame| {
            put_u32(frame, opcode_word);
            put_u32(frame, NUMBER.get(route.dest_qp_num.0));
            put_u32(frame, psn_word);
            match burst {
                Burst::Request(_, message) => put_request_headers(frame, opcode, route, message),
                Burst::Response(response) => put_response_headers(frame, opcode, route, response),
            }
            frame.extend(payload);
            frame.extend(&[0; WORD_SIZE][..pad_count]);
        });
        send(frame);
    }
}

/// Returns whether a packet asks for a solicited event. Only one that completes a receive can.
fn is_solicited(burst: &Burst, opcode: Opcode) -> bool {
    let Burst::Request(_, message) = burst else {
        return false;
    };
    let takes_receive = message.opcode == WqeOpcode::Send || opcode.extra != Extra::Plain;
    opcode.position.ends_message() && takes_receive && message.has_flag(SendWqe::SOLICITED)
}

/// Returns the word of a packet's BTH that has the PSN, the request for an ACK, and the mark of a
/// page fault.
fn psn_word(route: &Route, burst: &Burst, psn: Psn, ends_burst: bool) -> u32 {
    let psn = psn.get();
    match burst {
        Burst::Request(..) => {
            // A responder need not acknowledge a packet that does not ask for it (IBA C9-116).
            let wants_ack = ends_burst || psn % ACK_REQ_INTERVAL == 0;
            if route.qp_type.is_reliable() && wants_ack {
                psn | bth::ACK_REQ
            } else {
                psn
            }
        }
        Burst::Response(Response::Nak(_, Nak::PageFault)) => psn | bth::PAGE_FAULT,
        Burst::Response(_) => psn,
    }
}

fn put_u32(frame: &mut Vec<u8>, value: u32) {
    frame.extend(value.to_be_bytes());
}

fn put_u64(frame: &mut Vec<u8>, value: u64) {
    frame.extend(value.to_be_bytes());
}

/// Appends the extended headers of a request packet.
fn put_request_headers(frame: &mut Vec<u8>, opcode: Opcode, route: &Route, message: &Message) {
    let remote = &message.remote;
    if opcode.has_deth() {
        put_u32(frame, route.qkey);
        put_u32(frame, route.src_qp_num.0);
    }
    if opcode.has_xrceth() {
        put_u32(frame, remote.remote_srqn.0);
    }
    let mut dma_length = message.length;
    if message.opcode == WqeOpcode::Flush {
        // A placement type or a length that does not fit becomes all ones, which is invalid too.
        let placement_type = remote.placement_type.rotate_right(feth::ACCESS_SHIFT);
        let placement_type = placement_type.min(feth::PLACEMENT_TYPE.mask());
        dma_length = remote.operand.try_into().unwrap_or(u32::MAX);
        put_u32(
            frame,
            placement_type | feth::SELECTIVITY_LEVEL.put(remote.flushes_whole_mr()),
        );
    }
    if opcode.has_reth() {
        put_u64(frame, remote.remote_addr);
        put_u32(frame, remote.rkey.0);
        put_u32(frame, dma_length);
    }
    if message.opcode.is_atomic() {
        put_u64(frame, remote.remote_addr);
        put_u32(frame, remote.rkey.0);
        put_u64(frame, remote.operand);
        put_u64(frame, remote.compare);
    }
    if message.opcode.is_masked() {
        put_u64(frame, message.masks.operand);
        put_u64(frame, message.masks.compare);
    }
    if message.opcode == WqeOpcode::AtomicWrite {
        // The operand is a payload, so its bytes are in the order that they will have in memory.
        frame.extend(remote.operand.to_le_bytes());
    }
    if opcode.extra != Extra::Plain {
        put_u32(frame, message.imm_data);
    }
}

/// Appends the extended headers of a response packet.
fn put_response_headers(frame: &mut Vec<u8>, opcode: Opcode, route: &Route, response: &Response) {
    if !opcode.has_aeth() {
        return;
    }
    let (syndrome_type, value) = match *response {
        Response::Nak(_, Nak::Rnr { timer }) => (aeth::RNR_NAK, timer.into()),
        Response::Nak(_, Nak::PageFault) => (aeth::RNR_NAK, PAGE_FAULT_RNR_TIMER),
        Response::Nak(_, Nak::PsnSequence) => (aeth::NAK, aeth::NAK_PSN_SEQUENCE),
        Response::Nak(_, Nak::Fatal(fatal)) => (aeth::NAK, nak_code(fatal)),
        Response::Ack(_) | Response::Read(_) | Response::AtomicAck(..) => {
            (aeth::ACK, aeth::NO_CREDITS)
        }
    };
    put_u32(
        frame,
        aeth::TYPE.put(syndrome_type) | aeth::VALUE.put(value) | NUMBER.put(route.msn),
    );
    if let Response::AtomicAck(_, original) = *response {
        put_u64(frame, original);
    }
}

fn nak_code(nak: FatalNak) -> u32 {
    match nak {
        FatalNak::InvalidRequest(_) => aeth::NAK_INVALID_REQUEST,
        FatalNak::RemoteAccess => aeth::NAK_REMOTE_ACCESS,
        FatalNak::RemoteOperation => aeth::NAK_REMOTE_OPERATION,
    }
}

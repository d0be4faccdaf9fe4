// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The transport's headers. `drivers/infiniband/sw/rxe/rxe_hdr.h` has their layouts.

use super::{
    frame::{self, Frame},
    opcode::{Kind, Opcode, Service},
};
use crate::{
    link::Payload,
    roce::{
        envelope::{Envelope, Route},
        failure::Failure,
        transport::{ATOMIC_SIZE, Burst, Extent, Masks, Message, Nak, Psn, Response},
    },
};
use ferry_abi::{
    Field,
    admin::Key,
    roce::{
        access,
        admin::{QpNumber, SrqNumber},
        io::{GRH_SIZE, RdmaSegment, SendWqe, WcStatus, WqeOpcode},
    },
};

// The first word of the base transport header.
const OPCODE: Field = Field::new(31, 24);
const SOLICITED: u32 = 1 << 23;
const MIGRATED: u32 = 1 << 22;
const PAD: Field = Field::new(21, 20);
const VERSION: Field = Field::new(19, 16);
/// The only partition, without the bit for its full members.
const PARTITION: u32 = 0x7fff;
const FULL_MEMBER: u32 = 0x8000;
/// A QP's or an SRQ's number, a PSN or an MSN, in its word.
const NUMBER: Field = Field::new(23, 0);
// Beside the PSN.
const ACK_REQUEST: u32 = 1 << 31;
/// A reserved bit. It marks an RNR NAK as one for a page fault, and other makers' NICs ignore it.
const PAGE_FAULT: u32 = 1 << 24;
/// An acknowledgement is asked for so often within a message, well before the window is full.
const ACK_INTERVAL: u32 = 32;

/// RoCE v2's congestion notification packet: its opcode, and the bytes of its BTH and padding.
const CNP_OPCODE: u32 = 0x81;
const CNP_SIZE: usize = 12 + 16;

// The acknowledge extended header.
const SYNDROME: Field = Field::new(31, 29);
const DETAIL: Field = Field::new(28, 24);
const ACK: u32 = 0;
const RNR_NAK: u32 = 1;
const NAK: u32 = 3;
/// In an ACK: receives are not counted out as credits.
const NO_CREDITS: u32 = 0x1f;
/// The code for 10.24 ms, which another maker's NIC waits for a page.
const PAGE_FAULT_TIMER: u32 = 20;

// The flush extended header.
const PLACEMENT: Field = Field::new(3, 0);
const SELECTIVITY: Field = Field::new(5, 4);
const PLACEMENT_SHIFT: u32 = access::FLUSH_GLOBAL.trailing_zeros();

/// What a good frame holds.
#[expect(
    clippy::large_enum_variant,
    reason = "a box would be an allocation for each packet"
)]
pub(in crate::roce) enum Packet {
    /// A burst of one packet. Its payload is a part of the frame.
    Transport(Envelope),
    /// A peer asks this QP to slow down.
    CongestionNotification(QpNumber),
}

/// Why a frame is no packet for this port.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(in crate::roce) enum Defect {
    #[error("it is malformed: {0}")]
    Malformed(&'static str),
    #[error("its invariant CRC is wrong")]
    Crc,
    #[error("it is for another partition")]
    Partition,
}

fn extent_of(burst: &Burst) -> Extent {
    match *burst {
        Burst::Request(extent, _) | Burst::Response(Response::Data(extent)) => extent,
        Burst::Response(Response::Ack(psn) | Response::Nak(psn, _) | Response::Atomic(psn, _)) => {
            Extent::empty(psn, 1)
        }
    }
}

/// That of a burst's packet number `index`, of `count`.
fn opcode_of(route: &Route, burst: &Burst, index: u32, count: u32) -> Opcode {
    let extent = extent_of(burst);
    let (first, last) = (
        extent.first && index == 0,
        extent.last && index + 1 == count,
    );
    let (kind, flags) = match burst {
        Burst::Request(_, message) => (Kind::Request(message.operation), message.flags),
        Burst::Response(Response::Data(_)) => (Kind::ReadResponse, 0),
        Burst::Response(Response::Atomic(..)) => (Kind::AtomicAcknowledge, 0),
        Burst::Response(_) => (Kind::Acknowledge, 0),
    };
    let carried = if last {
        SendWqe::WITH_IMM | SendWqe::WITH_INV
    } else {
        0
    };
    Opcode {
        service: Service::of(route.transport),
        kind,
        first,
        last,
        flags: flags & carried,
    }
}

/// The number of a burst's frames, and their bytes.
pub(in crate::roce) fn measure(route: &Route, burst: &Burst) -> (u32, u32) {
    let extent = extent_of(burst);
    let count = extent.packets();
    let size = |index| frame::overhead(route) + opcode_of(route, burst, index, count).headers();
    let headers = match count {
        1 => size(0),
        _ => size(0) + (count - 2) * size(1) + size(count - 1),
    };
    (count, headers + extent.length.next_multiple_of(4))
}

/// The network header that a datagram's receiver gets.
pub(in crate::roce) fn datagram_header(route: &Route, burst: &Burst) -> [u8; GRH_SIZE] {
    frame::network_header(route, measure(route, burst).1 - frame::overhead(route))
}

fn put_request(frame: &mut Vec<u8>, opcode: Opcode, route: &Route, message: &Message) {
    let Message {
        operation,
        length,
        immediate,
        remote,
        masks,
        ..
    } = *message;
    let mut put = |words: &[u32]| frame.extend(words.iter().flat_map(|word| word.to_be_bytes()));
    let halves = |value: u64| [(value >> 32) as u32, value as u32];
    if opcode.service == Service::Ud {
        put(&[route.qkey, route.source.0]);
    } else if opcode.has_xrceth() {
        put(&[remote.remote_srqn.0]);
    }
    let mut length = length;
    if operation == WqeOpcode::Flush {
        // What the header has no room for must stay invalid.
        let kinds = remote
            .placement_type
            .rotate_right(PLACEMENT_SHIFT)
            .min(PLACEMENT.mask());
        put(&[kinds | SELECTIVITY.put(remote.whole_mr != 0)]);
        length = remote.operand.try_into().unwrap_or(u32::MAX);
    }
    if opcode.has_reth() {
        put(&halves(remote.remote_addr));
        put(&[remote.rkey.0, length]);
    }
    match operation {
        _ if operation.is_atomic() => {
            put(&halves(remote.remote_addr));
            put(&[remote.rkey.0]);
            put(&halves(remote.operand));
            put(&halves(remote.compare));
            if operation.is_masked() {
                put([masks.operand, masks.compare].map(halves).as_flattened());
            }
        }
        // It is a payload, and so is as it will be in memory.
        WqeOpcode::AtomicWrite => put(&halves(remote.operand.swap_bytes())),
        _ if opcode.flags != 0 => put(&[immediate]),
        _ => {}
    }
}

fn put_response(frame: &mut Vec<u8>, route: &Route, response: &Response) {
    let (syndrome, detail) = match *response {
        Response::Nak(_, Nak::NotReady(timer)) => (RNR_NAK, timer.into()),
        Response::Nak(_, Nak::PageFault) => (RNR_NAK, PAGE_FAULT_TIMER),
        Response::Nak(_, Nak::Sequence) => (NAK, 0),
        Response::Nak(_, Nak::Error(why)) => match WcStatus::from_raw(why.status()) {
            Some(WcStatus::RemInvReqErr) => (NAK, 1),
            Some(WcStatus::RemAccessErr) => (NAK, 2),
            _ => (NAK, 3),
        },
        _ => (ACK, NO_CREDITS),
    };
    frame.extend(
        (SYNDROME.put(syndrome) | DETAIL.put(detail) | NUMBER.put(route.msn)).to_be_bytes(),
    );
    if let Response::Atomic(_, old) = response {
        frame.extend(old.to_be_bytes());
    }
}

/// Makes each of a burst's frames in `frame`, and gives it to `send`.
pub(in crate::roce) fn encode(
    (route, burst): (&Route, &Burst),
    payload: &[u8],
    frame: &mut Vec<u8>,
    mut send: impl FnMut(&[u8]),
) {
    let extent = extent_of(burst);
    let (count, mut parts) = (extent.packets(), payload.chunks(extent.mtu as usize));
    for index in 0..count {
        let (opcode, part) = (
            opcode_of(route, burst, index, count),
            parts.next().unwrap_or_default(),
        );
        let Some(raw) = opcode.raw() else { return };
        let (psn, pad) = (extent.psn.plus(index).get(), part.len().wrapping_neg() % 4);
        let mut first = OPCODE.put(raw) | MIGRATED | PAD.put(pad as u32) | FULL_MEMBER | PARTITION;
        let mut third = psn;
        match burst {
            Burst::Request(_, message) => {
                let completes = message.operation == WqeOpcode::Send || opcode.flags != 0;
                if opcode.last && completes && message.has(SendWqe::SOLICITED) {
                    first |= SOLICITED;
                }
                if route.transport.is_reliable() && (index + 1 == count || psn % ACK_INTERVAL == 0)
                {
                    third |= ACK_REQUEST;
                }
            }
            Burst::Response(Response::Nak(_, Nak::PageFault)) => third |= PAGE_FAULT,
            Burst::Response(_) => {}
        }
        frame::build(
            frame,
            route,
            opcode.headers() + (part.len() + pad) as u32,
            |frame| {
                frame.extend(
                    [first, NUMBER.get(route.destination.0), third]
                        .map(u32::to_be_bytes)
                        .as_flattened(),
                );
                match burst {
                    Burst::Request(_, message) => put_request(frame, opcode, route, message),
                    Burst::Response(response) if opcode.has_aeth() => {
                        put_response(frame, route, response)
                    }
                    Burst::Response(_) => {}
                }
                frame.extend(part);
                frame.extend(&[0; 3][..pad]);
            },
        );
        send(frame);
    }
}

/// Headers whose length has been checked.
struct Words<'a>(&'a [u8]);

impl Words<'_> {
    fn word(&mut self) -> u32 {
        let (word, rest) = self.0.split_first_chunk().unwrap_or((&[0; 4], &[]));
        self.0 = rest;
        u32::from_be_bytes(*word)
    }

    fn pair(&mut self) -> u64 {
        (u64::from(self.word()) << 32) | u64::from(self.word())
    }
}

fn take_request(
    words: &mut Words<'_>,
    opcode: Opcode,
    operation: WqeOpcode,
) -> Result<Message, Defect> {
    let (mut remote, mut masks, mut length) = (RdmaSegment::default(), Masks::default(), 0);
    if opcode.has_xrceth() {
        remote.remote_srqn = SrqNumber(NUMBER.get(words.word()));
    }
    if operation == WqeOpcode::Flush {
        let word = words.word();
        (remote.placement_type, remote.whole_mr) = (
            PLACEMENT.get(word) << PLACEMENT_SHIFT,
            SELECTIVITY.get(word),
        );
        if remote.whole_mr > 1 {
            return Err(Defect::Malformed("a flush has no such selectivity"));
        }
    }
    if opcode.has_reth() {
        (remote.remote_addr, remote.rkey, length) = (words.pair(), Key(words.word()), words.word());
    }
    match operation {
        _ if operation.is_atomic() => {
            (remote.remote_addr, remote.rkey, length) =
                (words.pair(), Key(words.word()), ATOMIC_SIZE);
            (remote.operand, remote.compare) = (words.pair(), words.pair());
            if operation.is_masked() {
                (masks.operand, masks.compare) = (words.pair(), words.pair());
            }
        }
        WqeOpcode::AtomicWrite if length != ATOMIC_SIZE => {
            return Err(Defect::Malformed("an atomic write must have 8 bytes"));
        }
        WqeOpcode::AtomicWrite => remote.operand = words.pair().swap_bytes(),
        WqeOpcode::Flush => remote.operand = std::mem::take(&mut length).into(),
        _ => {}
    }
    let immediate = if opcode.flags != 0 { words.word() } else { 0 };
    Ok(Message {
        operation,
        length,
        flags: opcode.flags,
        immediate,
        remote,
        masks,
    })
}

fn take_response(
    words: &mut Words<'_>,
    opcode: Opcode,
    extent: Extent,
    is_marked: bool,
) -> Result<Response, Defect> {
    let word = if opcode.has_aeth() { words.word() } else { 0 };
    let nak = match (opcode.kind, SYNDROME.get(word), DETAIL.get(word)) {
        (Kind::ReadResponse, ACK, _) => return Ok(Response::Data(extent)),
        (Kind::AtomicAcknowledge, ACK, _) => return Ok(Response::Atomic(extent.psn, words.pair())),
        (_, ACK, _) => return Ok(Response::Ack(extent.psn)),
        (_, RNR_NAK, _) if is_marked => Nak::PageFault,
        (_, RNR_NAK, timer) => Nak::NotReady(timer as u8),
        (_, NAK, 0) => Nak::Sequence,
        (_, NAK, 1) => Nak::Error(Failure::Invalid("it has sent a NAK")),
        (_, NAK, 2) => Nak::Error(Failure::Denied),
        (_, NAK, 3) => Nak::Error(Failure::BadReceive),
        _ => return Err(Defect::Malformed("its syndrome is reserved")),
    };
    Ok(Response::Nak(extent.psn, nak))
}

fn check_partition(first_word: u32) -> Result<(), Defect> {
    if first_word & PARTITION == PARTITION {
        Ok(())
    } else {
        Err(Defect::Partition)
    }
}

pub(in crate::roce) fn decode(frame: &Frame<'_>) -> Result<Packet, Defect> {
    const WRONG_LENGTH: Defect = Defect::Malformed("its length does not suit its opcode");
    let part = frame.transport().ok_or(Defect::Malformed(
        "it is too short, or its IP header is bad",
    ))?;
    if !frame.is_intact(&part) {
        return Err(Defect::Crc);
    }
    let mut words = Words(&frame.bytes[part.clone()]);
    let [first, second, third] = [(); 3].map(|()| words.word());
    let destination = QpNumber(NUMBER.get(second));
    if OPCODE.get(first) == CNP_OPCODE && VERSION.get(first) == 0 {
        if part.len() != CNP_SIZE {
            return Err(WRONG_LENGTH);
        }
        check_partition(first)?;
        return Ok(Packet::CongestionNotification(destination));
    }
    let opcode = Opcode::from_raw(OPCODE.get(first) as u8).filter(|_| VERSION.get(first) == 0);
    let opcode = opcode.ok_or(Defect::Malformed("its opcode or version is unknown"))?;
    let length = (part.len() as u32)
        .checked_sub(opcode.headers() + PAD.get(first))
        .filter(|&length| part.len() % 4 == 0 && (length == 0 || opcode.has_payload()))
        .ok_or(WRONG_LENGTH)?;
    check_partition(first)?;
    let (qkey, source) = if opcode.service == Service::Ud {
        (words.word(), words.word())
    } else {
        (0, 0)
    };
    let route = Route {
        transport: opcode.transport(),
        origin: frame.origin,
        address: frame.address,
        destination,
        source: QpNumber(NUMBER.get(source)),
        qkey,
        msn: 0,
    };
    let psn = Psn::new(third.into());
    let extent = Extent {
        psn,
        length,
        mtu: length.max(1),
        first: opcode.first,
        last: opcode.last,
    };
    let burst = match opcode.kind {
        Kind::Request(operation) => {
            let mut message = take_request(&mut words, opcode, operation)?;
            message.flags |= if first & SOLICITED != 0 {
                SendWqe::SOLICITED
            } else {
                0
            };
            Burst::Request(extent, message)
        }
        _ => Burst::Response(take_response(
            &mut words,
            opcode,
            extent,
            third & PAGE_FAULT != 0,
        )?),
    };
    let start = part.start + opcode.headers() as usize;
    let payload = Payload::Value(start..start + length as usize);
    Ok(Packet::Transport(Envelope {
        route,
        burst,
        payload,
    }))
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Checks a received frame, and reads its transport headers.
//!
//! A frame can come from any machine, so nothing in it is trusted. One that fails a check here is
//! dropped without a response (IBA 9.6 and CA17-24).
//!
//! A *burst* is a run of consecutive packets of one message, or one acknowledgement. "IBA" is
//! volume 1 of the InfiniBand Architecture Specification.

use super::{
    frame::Frame,
    headers::{NUMBER, WORD_SIZE, aeth, bth, feth},
    opcode::{Extra, MessageKind, Opcode},
    route::Route,
};
use crate::roce::transport::{
    ATOMIC_SIZE, AtomicMasks, Burst, FatalNak, Message, Nak, PacketRange, Psn, Response,
};
use ferry_abi::{
    admin::Key,
    roce::{
        admin::{QpNumber, SrqNumber},
        io::{RdmaSegment, SendWqe, WqeOpcode},
    },
};
use std::ops::Range;

/// The opcode of RoCE v2's congestion notification packet (CNP).
const CNP_OPCODE: u8 = 0x81;
/// The size of a CNP, which has 16 reserved bytes behind its BTH.
const CNP_SIZE: usize = bth::SIZE + 16;

const WRONG_LENGTH: PacketError = PacketError::Malformed("its length does not suit its opcode");
const UNKNOWN_OPCODE: PacketError = PacketError::Malformed("its opcode or version is unknown");

/// The contents of a valid frame.
pub(crate) enum Packet {
    /// A request or a response, as a burst of one packet.
    Transport {
        route: Route,
        burst: Burst,
        /// Where the payload is in the frame.
        payload: Range<usize>,
    },
    /// A peer asks the QP with this number to slow down.
    CongestionNotification(QpNumber),
}

/// The reason why a frame is not a valid packet.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum PacketError {
    #[error("it is malformed: {0}")]
    Malformed(&'static str),
    #[error("its invariant CRC is wrong")]
    Icrc,
    #[error("it is for another partition")]
    Pkey,
}

/// Reads big-endian fields from headers whose length has been checked. Past the end it reads zeros.
struct HeaderReader<'a>(&'a [u8]);

impl HeaderReader<'_> {
    fn u32(&mut self) -> u32 {
        let (word, remaining) = self.0.split_first_chunk().unwrap_or((&[0; 4], &[]));
        self.0 = remaining;
        u32::from_be_bytes(*word)
    }

    fn u64(&mut self) -> u64 {
        let high = u64::from(self.u32());
        let low = u64::from(self.u32());
        (high << 32) | low
    }
}

/// The fields of a base transport header that the device acts on.
struct Bth {
    opcode: u8,
    is_solicited: bool,
    pad_count: u32,
    version: u32,
    is_default_partition: bool,
    dest_qp_num: QpNumber,
    /// A reserved bit is set, with which Ferry marks an RNR NAK that is for a page fault.
    has_page_fault_mark: bool,
    psn: Psn,
}

impl Bth {
    fn read(reader: &mut HeaderReader<'_>) -> Self {
        let opcode_word = reader.u32();
        let dest_qp_word = reader.u32();
        let psn_word = reader.u32();
        Self {
            opcode: bth::OPCODE.get(opcode_word) as u8,
            is_solicited: opcode_word & bth::SOLICITED_EVENT != 0,
            pad_count: bth::PAD_COUNT.get(opcode_word),
            version: bth::VERSION.get(opcode_word),
            is_default_partition: opcode_word & bth::DEFAULT_PARTITION == bth::DEFAULT_PARTITION,
            dest_qp_num: QpNumber(NUMBER.get(dest_qp_word)),
            has_page_fault_mark: psn_word & bth::PAGE_FAULT != 0,
            psn: Psn::new(psn_word.into()),
        }
    }

    /// Checks the P_Key (IBA C9-43). The port is a full member of the default partition, so the
    /// sender may be a limited one.
    fn check_pkey(&self) -> Result<(), PacketError> {
        if self.is_default_partition {
            Ok(())
        } else {
            Err(PacketError::Pkey)
        }
    }
}

/// Checks a frame's ICRC, lengths and P_Key, and returns its contents.
pub(crate) fn decode(frame: &Frame<'_>) -> Result<Packet, PacketError> {
    let Some(transport_part) = frame.transport_part() else {
        return Err(PacketError::Malformed(
            "it is too short, or its IP header is bad",
        ));
    };
    if !frame.has_valid_icrc(&transport_part) {
        return Err(PacketError::Icrc);
    }
    let mut reader = HeaderReader(&frame.bytes[transport_part.clone()]);
    let bth = Bth::read(&mut reader);
    // The transport headers have only one version (IBA C9-36).
    if bth.version != 0 {
        return Err(UNKNOWN_OPCODE);
    }
    if bth.opcode == CNP_OPCODE {
        if transport_part.len() != CNP_SIZE {
            return Err(WRONG_LENGTH);
        }
        bth.check_pkey()?;
        return Ok(Packet::CongestionNotification(bth.dest_qp_num));
    }
    let opcode = Opcode::from_raw(bth.opcode).ok_or(UNKNOWN_OPCODE)?;
    let length = payload_length(transport_part.len(), opcode, bth.pad_count)?;
    bth.check_pkey()?;

    let mut route = Route {
        qp_type: opcode.sender_qp_type(),
        source: frame.source,
        av: frame.av,
        dest_qp_num: bth.dest_qp_num,
        src_qp_num: QpNumber(0),
        qkey: 0,
        msn: 0,
    };
    if opcode.has_deth() {
        route.qkey = reader.u32();
        route.src_qp_num = QpNumber(NUMBER.get(reader.u32()));
    }
    let packets = PacketRange {
        psn: bth.psn,
        length,
        // The packet does not state its sender's MTU. With its own length as the MTU, the range is
        // exactly one packet.
        mtu: length.max(1),
        starts_message: opcode.position.starts_message(),
        ends_message: opcode.position.ends_message(),
    };
    let burst = match opcode.kind {
        MessageKind::Request(operation) => {
            Burst::Request(packets, read_request(&mut reader, &bth, opcode, operation)?)
        }
        _ => Burst::Response(read_response(&mut reader, &bth, opcode, packets)?),
    };
    let payload_offset = transport_part.start + opcode.headers_size() as usize;
    Ok(Packet::Transport {
        route,
        burst,
        payload: payload_offset..payload_offset + length as usize,
    })
}

/// Returns the bytes of payload in a packet whose headers and padded payload have `size` bytes.
fn payload_length(size: usize, opcode: Opcode, pad_count: u32) -> Result<u32, PacketError> {
    let length = (size as u32)
        .checked_sub(opcode.headers_size() + pad_count)
        .ok_or(WRONG_LENGTH)?;
    if size % WORD_SIZE != 0 || (length > 0 && !opcode.has_payload()) {
        return Err(WRONG_LENGTH);
    }
    Ok(length)
}

/// Reads the extended headers of a request packet, other than the DETH, which the caller has read.
fn read_request(
    reader: &mut HeaderReader<'_>,
    bth: &Bth,
    opcode: Opcode,
    operation: WqeOpcode,
) -> Result<Message, PacketError> {
    let mut remote = RdmaSegment::default();
    let mut masks = AtomicMasks::default();
    let mut length = 0;
    if opcode.has_xrceth() {
        remote.remote_srqn = SrqNumber(NUMBER.get(reader.u32()));
    }
    if operation == WqeOpcode::Flush {
        let word = reader.u32();
        remote.placement_type = feth::PLACEMENT_TYPE.get(word) << feth::ACCESS_SHIFT;
        remote.whole_mr = feth::SELECTIVITY_LEVEL.get(word);
        if remote.whole_mr > 1 {
            return Err(PacketError::Malformed("a flush has no such selectivity"));
        }
    }
    if opcode.has_reth() {
        remote.remote_addr = reader.u64();
        remote.rkey = Key(reader.u32());
        let dma_length = reader.u32();
        if operation == WqeOpcode::Flush {
            // A flush moves no bytes. As in a WQE, the length of its range is its operand.
            remote.operand = dma_length.into();
        } else {
            length = dma_length;
        }
    }
    if operation.is_atomic() {
        remote.remote_addr = reader.u64();
        remote.rkey = Key(reader.u32());
        remote.operand = reader.u64();
        remote.compare = reader.u64();
        length = ATOMIC_SIZE;
    }
    if operation.is_masked() {
        masks.operand = reader.u64();
        masks.compare = reader.u64();
    }
    if operation == WqeOpcode::AtomicWrite {
        // IBA oA19-28.
        if length != ATOMIC_SIZE {
            return Err(PacketError::Malformed("an atomic write must have 8 bytes"));
        }
        // The operand is a payload, so its bytes are in the order that they will have in memory.
        remote.operand = reader.u64().swap_bytes();
    }

    let mut flags = match opcode.extra {
        Extra::Plain => 0,
        Extra::WithImm => SendWqe::WITH_IMM,
        Extra::WithInv => SendWqe::WITH_INV,
    };
    if bth.is_solicited {
        flags |= SendWqe::SOLICITED;
    }
    let imm_data = if opcode.extra == Extra::Plain {
        0
    } else {
        reader.u32()
    };
    Ok(Message {
        opcode: operation,
        length,
        flags,
        imm_data,
        remote,
        masks,
    })
}

/// Reads the extended headers of a response packet.
fn read_response(
    reader: &mut HeaderReader<'_>,
    bth: &Bth,
    opcode: Opcode,
    packets: PacketRange,
) -> Result<Response, PacketError> {
    // Only the middle packets of an RDMA read response have no AETH.
    if !opcode.has_aeth() {
        return Ok(Response::Read(packets));
    }
    let aeth_word = reader.u32();
    let syndrome_type = aeth::TYPE.get(aeth_word);
    if syndrome_type == aeth::ACK {
        return Ok(match opcode.kind {
            MessageKind::ReadResponse => Response::Read(packets),
            MessageKind::AtomicAcknowledge => Response::AtomicAck(bth.psn, reader.u64()),
            _ => Response::Ack(bth.psn),
        });
    }
    let nak = match (syndrome_type, aeth::VALUE.get(aeth_word)) {
        (aeth::RNR_NAK, _) if bth.has_page_fault_mark => Nak::PageFault,
        (aeth::RNR_NAK, timer) => Nak::Rnr { timer: timer as u8 },
        (aeth::NAK, aeth::NAK_PSN_SEQUENCE) => Nak::PsnSequence,
        (aeth::NAK, aeth::NAK_INVALID_REQUEST) => {
            Nak::Fatal(FatalNak::InvalidRequest("it has sent a NAK"))
        }
        (aeth::NAK, aeth::NAK_REMOTE_ACCESS) => Nak::Fatal(FatalNak::RemoteAccess),
        (aeth::NAK, aeth::NAK_REMOTE_OPERATION) => Nak::Fatal(FatalNak::RemoteOperation),
        // IBA C9-120.
        _ => return Err(PacketError::Malformed("its syndrome is reserved")),
    };
    Ok(Response::Nak(bth.psn, nak))
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The opcode in the BTH, and the extended headers that each opcode calls for.
//!
//! `include/rdma/ib_pack.h` has the same numbers, as `IB_OPCODE_*`.

use super::headers::{
    ATOMIC_ACK_ETH_SIZE, ATOMIC_ETH_SIZE, ATOMIC_MASKS_SIZE, DETH_SIZE, IMMDT_OR_IETH_SIZE,
    RETH_SIZE, XRCETH_SIZE, aeth, bth, feth,
};
use crate::roce::transport::ATOMIC_SIZE;
use ferry_abi::roce::{admin::QpType, io::WqeOpcode};

/// The bits of an opcode that give the operation. The others give the [`Service`].
const OPERATION_BITS: u8 = 0x1f;

// InfiniBand has no masked atomic operations, so Ferry takes their opcodes from the range that is
// left to manufacturers. Only RC QPs have them.
const MASKED_COMPARE_SWAP: u8 = 0xd3;
const MASKED_FETCH_ADD: u8 = 0xd4;

/// The transport service, with the upper bits of its opcodes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Service {
    Rc = 0x00,
    Uc = 0x20,
    Ud = 0x60,
    Xrc = 0xa0,
}

/// The kind of message that a packet belongs to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MessageKind {
    Request(WqeOpcode),
    ReadResponse,
    /// An ACK or a NAK.
    Acknowledge,
    AtomicAcknowledge,
}

/// The position of a packet in its message.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Position {
    First,
    Middle,
    Last,
    Only,
}

/// The 32-bit word that the last packet of a send or an RDMA write can have in front of its
/// payload.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extra {
    Plain,
    /// Immediate data.
    WithImm,
    /// An invalidate extended header (IETH), with an rkey.
    WithInv,
}

/// What the opcode of a packet means.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Opcode {
    pub(super) service: Service,
    pub(super) kind: MessageKind,
    pub(super) position: Position,
    pub(super) extra: Extra,
}

/// Decodes the [`OPERATION_BITS`] of an opcode.
fn decode_operation(bits: u8) -> Option<(MessageKind, Position, Extra)> {
    use Extra::{Plain, WithImm, WithInv};
    use MessageKind::{Acknowledge, AtomicAcknowledge, ReadResponse, Request};
    use Position::{First, Last, Middle, Only};
    use WqeOpcode::{AtomicWrite, CompareSwap, FetchAdd, Flush, RdmaRead, RdmaWrite, Send};

    Some(match bits {
        0x00 => (Request(Send), First, Plain),
        0x01 => (Request(Send), Middle, Plain),
        0x02 => (Request(Send), Last, Plain),
        0x03 => (Request(Send), Last, WithImm),
        0x04 => (Request(Send), Only, Plain),
        0x05 => (Request(Send), Only, WithImm),
        0x06 => (Request(RdmaWrite), First, Plain),
        0x07 => (Request(RdmaWrite), Middle, Plain),
        0x08 => (Request(RdmaWrite), Last, Plain),
        0x09 => (Request(RdmaWrite), Last, WithImm),
        0x0a => (Request(RdmaWrite), Only, Plain),
        0x0b => (Request(RdmaWrite), Only, WithImm),
        0x0c => (Request(RdmaRead), Only, Plain),
        0x0d => (ReadResponse, First, Plain),
        0x0e => (ReadResponse, Middle, Plain),
        0x0f => (ReadResponse, Last, Plain),
        0x10 => (ReadResponse, Only, Plain),
        0x11 => (Acknowledge, Only, Plain),
        0x12 => (AtomicAcknowledge, Only, Plain),
        0x13 => (Request(CompareSwap), Only, Plain),
        0x14 => (Request(FetchAdd), Only, Plain),
        0x16 => (Request(Send), Last, WithInv),
        0x17 => (Request(Send), Only, WithInv),
        0x1c => (Request(Flush), Only, Plain),
        0x1d => (Request(AtomicWrite), Only, Plain),
        _ => return None,
    })
}

impl Service {
    pub(super) fn of(qp_type: QpType) -> Self {
        match qp_type {
            QpType::Rc => Self::Rc,
            QpType::Uc => Self::Uc,
            QpType::Ud | QpType::Gsi => Self::Ud,
            QpType::XrcInitiator | QpType::XrcTarget => Self::Xrc,
        }
    }
}

impl Position {
    pub(super) fn new(starts_message: bool, ends_message: bool) -> Self {
        match (starts_message, ends_message) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    pub(super) fn starts_message(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    pub(super) fn ends_message(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

impl Opcode {
    /// Decodes the opcode of a BTH. Returns `None` if the device does not have it.
    pub(super) fn from_raw(raw: u8) -> Option<Self> {
        match raw {
            MASKED_COMPARE_SWAP => return Some(Self::masked_atomic(WqeOpcode::MaskedCompareSwap)),
            MASKED_FETCH_ADD => return Some(Self::masked_atomic(WqeOpcode::MaskedFetchAdd)),
            _ => {}
        }
        let service = [Service::Rc, Service::Uc, Service::Ud, Service::Xrc]
            .into_iter()
            .find(|&service| service as u8 == raw & !OPERATION_BITS)?;
        let (kind, position, extra) = decode_operation(raw & OPERATION_BITS)?;
        let is_supported = match (service, kind) {
            (Service::Rc | Service::Xrc, _) => true,
            // InfiniBand has no UC send with invalidate. Ferry does, with RC's operation bits.
            (Service::Uc, MessageKind::Request(operation)) => operation.sends_data(),
            (Service::Ud, MessageKind::Request(WqeOpcode::Send)) => {
                position == Position::Only && extra != Extra::WithInv
            }
            _ => false,
        };
        is_supported.then_some(Self {
            service,
            kind,
            position,
            extra,
        })
    }

    fn masked_atomic(operation: WqeOpcode) -> Self {
        Self {
            service: Service::Rc,
            kind: MessageKind::Request(operation),
            position: Position::Only,
            extra: Extra::Plain,
        }
    }

    /// Encodes the opcode for a BTH. Returns `None` if there is no such packet.
    pub(super) fn to_raw(self) -> Option<u8> {
        match self.kind {
            MessageKind::Request(WqeOpcode::MaskedCompareSwap) => Some(MASKED_COMPARE_SWAP),
            MessageKind::Request(WqeOpcode::MaskedFetchAdd) => Some(MASKED_FETCH_ADD),
            _ => {
                let operation = Some((self.kind, self.position, self.extra));
                let bits =
                    (0..=OPERATION_BITS).find(|&bits| decode_operation(bits) == operation)?;
                Some(self.service as u8 | bits)
            }
        }
    }

    /// Returns the type of the QP that sends packets with this opcode.
    pub(super) fn sender_qp_type(self) -> QpType {
        match (self.service, self.kind) {
            (Service::Rc, _) => QpType::Rc,
            (Service::Uc, _) => QpType::Uc,
            (Service::Ud, _) => QpType::Ud,
            (Service::Xrc, MessageKind::Request(_)) => QpType::XrcInitiator,
            (Service::Xrc, _) => QpType::XrcTarget,
        }
    }

    pub(super) fn has_deth(self) -> bool {
        self.service == Service::Ud
    }

    pub(super) fn has_xrceth(self) -> bool {
        self.sender_qp_type() == QpType::XrcInitiator
    }

    pub(super) fn has_reth(self) -> bool {
        use WqeOpcode::{AtomicWrite, Flush, RdmaRead, RdmaWrite};
        self.position.starts_message()
            && matches!(
                self.kind,
                MessageKind::Request(RdmaWrite | RdmaRead | Flush | AtomicWrite)
            )
    }

    pub(super) fn has_aeth(self) -> bool {
        !matches!(self.kind, MessageKind::Request(_)) && self.position != Position::Middle
    }

    pub(super) fn has_payload(self) -> bool {
        match self.kind {
            MessageKind::Request(operation) => operation.sends_data(),
            MessageKind::ReadResponse => true,
            MessageKind::Acknowledge | MessageKind::AtomicAcknowledge => false,
        }
    }

    /// Returns the size of the BTH and the extended headers. The operand of an atomic write counts
    /// as a header here, although it is a payload on the wire.
    pub(super) fn headers_size(self) -> u32 {
        let mut size = bth::SIZE as u32;
        if self.has_deth() {
            size += DETH_SIZE;
        }
        if self.has_xrceth() {
            size += XRCETH_SIZE;
        }
        if self.has_reth() {
            size += RETH_SIZE;
        }
        if self.has_aeth() {
            size += aeth::SIZE;
        }
        if self.extra != Extra::Plain {
            size += IMMDT_OR_IETH_SIZE;
        }
        size + match self.kind {
            MessageKind::Request(WqeOpcode::CompareSwap | WqeOpcode::FetchAdd) => ATOMIC_ETH_SIZE,
            MessageKind::Request(WqeOpcode::MaskedCompareSwap | WqeOpcode::MaskedFetchAdd) => {
                ATOMIC_ETH_SIZE + ATOMIC_MASKS_SIZE
            }
            MessageKind::Request(WqeOpcode::AtomicWrite) => ATOMIC_SIZE,
            MessageKind::Request(WqeOpcode::Flush) => feth::SIZE,
            MessageKind::AtomicAcknowledge => ATOMIC_ACK_ETH_SIZE,
            _ => 0,
        }
    }
}

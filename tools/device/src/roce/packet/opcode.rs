// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Opcodes, and the headers that each calls for. `include/rdma/ib_pack.h` has their numbers.

use ferry_abi::roce::{
    admin::QpType,
    io::{SendWqe, WqeOpcode},
};

/// An opcode's upper bits.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Service {
    Rc = 0x00,
    Uc = 0x20,
    Ud = 0x60,
    Xrc = 0xa0,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Request(WqeOpcode),
    ReadResponse,
    Acknowledge,
    AtomicAcknowledge,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Opcode {
    pub(super) service: Service,
    pub(super) kind: Kind,
    pub(super) first: bool,
    pub(super) last: bool,
    /// [`SendWqe::WITH_IMM`], [`SendWqe::WITH_INV`] or 0.
    pub(super) flags: u8,
}

const LOWER_BITS: u8 = 0x1f;
/// InfiniBand has no masked atomic operations. These are from the range that it leaves to makers.
const MASKED: [(u8, WqeOpcode); 2] = [
    (0xd3, WqeOpcode::MaskedCompareSwap),
    (0xd4, WqeOpcode::MaskedFetchAdd),
];
/// Whether a packet is its message's first, and whether its last.
const FIRST: (bool, bool) = (true, false);
const MIDDLE: (bool, bool) = (false, false);
const LAST: (bool, bool) = (false, true);
const ONLY: (bool, bool) = (true, true);

/// What an opcode's lower bits stand for.
fn meaning(bits: u8) -> Option<(Kind, (bool, bool), u8)> {
    use {Kind::*, WqeOpcode::*};
    const IMMEDIATE: u8 = SendWqe::WITH_IMM;
    const PARTS: [((bool, bool), u8); 6] = [
        (FIRST, 0),
        (MIDDLE, 0),
        (LAST, 0),
        (LAST, IMMEDIATE),
        (ONLY, 0),
        (ONLY, IMMEDIATE),
    ];
    let part = |operation, index: u8| {
        let (place, flags) = PARTS[usize::from(index)];
        (Request(operation), place, flags)
    };
    Some(match bits {
        0x00..=0x05 => part(Send, bits),
        0x06..=0x0b => part(RdmaWrite, bits - 0x06),
        0x0c => (Request(RdmaRead), ONLY, 0),
        0x0d..=0x10 => (
            ReadResponse,
            [FIRST, MIDDLE, LAST, ONLY][usize::from(bits - 0x0d)],
            0,
        ),
        0x11 => (Acknowledge, ONLY, 0),
        0x12 => (AtomicAcknowledge, ONLY, 0),
        0x13 => (Request(CompareSwap), ONLY, 0),
        0x14 => (Request(FetchAdd), ONLY, 0),
        0x16 => (Request(Send), LAST, SendWqe::WITH_INV),
        0x17 => (Request(Send), ONLY, SendWqe::WITH_INV),
        0x1c => (Request(Flush), ONLY, 0),
        0x1d => (Request(AtomicWrite), ONLY, 0),
        _ => return None,
    })
}

impl Service {
    pub(super) fn of(transport: QpType) -> Self {
        match transport {
            QpType::Rc => Self::Rc,
            QpType::Uc => Self::Uc,
            QpType::Ud | QpType::Gsi => Self::Ud,
            QpType::XrcInitiator | QpType::XrcTarget => Self::Xrc,
        }
    }
}

impl Opcode {
    pub(super) fn from_raw(raw: u8) -> Option<Self> {
        if let Some(&(_, operation)) = MASKED.iter().find(|&&(its, _)| its == raw) {
            let (service, kind) = (Service::Rc, Kind::Request(operation));
            return Some(Self {
                service,
                kind,
                first: true,
                last: true,
                flags: 0,
            });
        }
        let services = [Service::Rc, Service::Uc, Service::Ud, Service::Xrc];
        let service = services
            .into_iter()
            .find(|&it| it as u8 == raw & !LOWER_BITS)?;
        let (kind, (first, last), flags) = meaning(raw & LOWER_BITS)?;
        let exists = match (service, kind) {
            (Service::Rc | Service::Xrc, _) => true,
            // InfiniBand has no UC send that invalidates. The device does, with RC's lower bits.
            (Service::Uc, Kind::Request(operation)) => operation.sends_data(),
            (Service::Ud, Kind::Request(WqeOpcode::Send)) => {
                first && last && flags != SendWqe::WITH_INV
            }
            _ => false,
        };
        exists.then_some(Self {
            service,
            kind,
            first,
            last,
            flags,
        })
    }

    pub(super) fn raw(self) -> Option<u8> {
        let wanted = Some((self.kind, (self.first, self.last), self.flags));
        let bits = (0..=LOWER_BITS).find(|&bits| meaning(bits) == wanted);
        let masked = || {
            MASKED
                .iter()
                .find(|&&(_, it)| self.kind == Kind::Request(it))
                .map(|it| it.0)
        };
        bits.map(|bits| self.service as u8 | bits).or_else(masked)
    }

    /// That of the QP which sends it.
    pub(super) fn transport(self) -> QpType {
        match (self.service, self.kind) {
            (Service::Rc, _) => QpType::Rc,
            (Service::Uc, _) => QpType::Uc,
            (Service::Ud, _) => QpType::Ud,
            (Service::Xrc, Kind::Request(_)) => QpType::XrcInitiator,
            (Service::Xrc, _) => QpType::XrcTarget,
        }
    }

    pub(super) fn has_xrceth(self) -> bool {
        self.transport() == QpType::XrcInitiator
    }

    pub(super) fn has_reth(self) -> bool {
        use WqeOpcode::*;
        self.first
            && matches!(
                self.kind,
                Kind::Request(RdmaWrite | RdmaRead | Flush | AtomicWrite)
            )
    }

    pub(super) fn has_aeth(self) -> bool {
        !matches!(self.kind, Kind::Request(_)) && (self.first || self.last)
    }

    pub(super) fn has_payload(self) -> bool {
        matches!(
            self.kind,
            Kind::ReadResponse | Kind::Request(WqeOpcode::Send | WqeOpcode::RdmaWrite)
        )
    }

    /// The bytes of its transport headers. An atomic write's operand counts among them.
    pub(super) fn headers(self) -> u32 {
        let own = match self.kind {
            Kind::Request(WqeOpcode::CompareSwap | WqeOpcode::FetchAdd) => 28,
            Kind::Request(operation) if operation.is_masked() => 44,
            Kind::Request(WqeOpcode::AtomicWrite) | Kind::AtomicAcknowledge => 8,
            Kind::Request(WqeOpcode::Flush) => 4,
            _ => 0,
        };
        let optional = [
            (self.service == Service::Ud, 8),
            (self.has_xrceth(), 4),
            (self.has_reth(), 16),
            (self.has_aeth(), 4),
            (self.flags != 0, 4),
        ];
        optional
            .into_iter()
            .fold(12 + own, |sum, (has, size)| sum + u32::from(has) * size)
    }
}

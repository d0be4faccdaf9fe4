// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What requesters and responders say to each other.

use crate::roce::failure::Failure;
use ferry_abi::roce::io::{RdmaSegment, WqeOpcode};

/// The bytes that an atomic operation works on.
pub(crate) const ATOMIC_SIZE: u32 = 8;

/// A packet sequence number. It has 24 bits, and wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Psn(u32);

impl Psn {
    pub(crate) const MAX: u32 = (1 << 24) - 1;
    /// From this distance on, a number counts as one of the past.
    pub(super) const HALF: u32 = 1 << 23;

    pub(crate) fn new(count: u64) -> Self {
        Self(count as u32 & Self::MAX)
    }

    pub(crate) fn get(self) -> u32 {
        self.0
    }

    pub(crate) fn plus(self, packets: u32) -> Self {
        Self(self.0.wrapping_add(packets) & Self::MAX)
    }

    pub(crate) fn previous(self) -> Self {
        self.plus(Self::MAX)
    }

    /// How many packets it comes after `earlier`.
    pub(super) fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & Self::MAX
    }
}

/// The number of packets that carry `length` bytes.
pub(super) fn packets(length: u32, mtu: u32) -> u32 {
    length.div_ceil(mtu).max(1)
}

/// The headers of a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Message {
    pub(crate) operation: WqeOpcode,
    /// A responder may not rely on that of a send, which packets do not carry.
    pub(crate) length: u32,
    /// As in a send descriptor.
    pub(crate) flags: u8,
    pub(crate) immediate: u32,
    pub(crate) remote: RdmaSegment,
    pub(crate) masks: Masks,
}

/// Those of a masked atomic operation.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Masks {
    pub(crate) compare: u64,
    pub(crate) operand: u64,
}

impl Message {
    pub(crate) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Whether an acknowledgement does not do for an answer, so that `max_rd_atomic` counts it.
    pub(super) fn awaits_response(&self) -> bool {
        !self.operation.sends_data()
    }

    pub(super) fn is_atomic(&self) -> bool {
        self.operation.is_atomic()
    }

    /// What an atomic operation or an atomic write makes of a word.
    pub(crate) fn apply(&self, old: u64) -> u64 {
        let (
            RdmaSegment {
                compare, operand, ..
            },
            mask,
        ) = (self.remote, self.masks.operand);
        match self.operation {
            WqeOpcode::FetchAdd => old.wrapping_add(operand),
            WqeOpcode::CompareSwap if old != compare => old,
            // Nothing carries out of a bit that is clear in both, and then its sum is put in.
            WqeOpcode::MaskedFetchAdd => {
                (old & !mask).wrapping_add(operand & !mask) ^ ((old ^ operand) & mask)
            }
            WqeOpcode::MaskedCompareSwap if (old ^ compare) & self.masks.compare != 0 => old,
            WqeOpcode::MaskedCompareSwap => (old & !mask) | (operand & mask),
            _ => operand,
        }
    }
}

/// A run of consecutive packets of one message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub(crate) psn: Psn,
    /// The bytes of payload in all of them.
    pub(crate) length: u32,
    /// The bytes in each but the message's last. It is not 0.
    pub(crate) mtu: u32,
    pub(crate) first: bool,
    pub(crate) last: bool,
}

impl Extent {
    /// One packet with no payload.
    pub(crate) fn empty(psn: Psn, mtu: u32) -> Self {
        Self {
            psn,
            length: 0,
            mtu,
            first: true,
            last: true,
        }
    }

    /// As many packets of a payload of `total` bytes, from `offset`, as `room` allows, but at least one.
    pub(super) fn cut(psn: Psn, (offset, total): (u32, u32), mtu: u32, room: u32) -> Self {
        let length = (total - offset).min((room - room % mtu).max(mtu));
        Self {
            psn,
            length,
            mtu,
            first: offset == 0,
            last: offset + length == total,
        }
    }

    pub(crate) fn packets(&self) -> u32 {
        packets(self.length, self.mtu)
    }

    pub(crate) fn last_psn(&self) -> Psn {
        self.psn.plus(self.packets() - 1)
    }

    /// The payload of its longest packet.
    pub(crate) fn longest(&self) -> u32 {
        self.length.min(self.mtu)
    }

    /// Whether its packets have the sizes that a path with this `mtu` allows.
    pub(super) fn fits(&self, mtu: u32) -> bool {
        match (self.last, self.packets()) {
            (true, 1) => self.length <= mtu && (self.first || self.length > 0),
            (true, _) => self.mtu == mtu,
            (false, packets) => self.mtu == mtu && packets.checked_mul(mtu) == Some(self.length),
        }
    }
}

/// Why a responder has not carried out a request.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Nak {
    /// Packets are missing, from this one on.
    Sequence,
    /// It has no receive. With InfiniBand's code for how long to wait.
    NotReady(u8),
    /// It waits for a page. Between Ferry's NICs this is an RNR NAK that spends no retry.
    PageFault,
    /// It has entered the error state.
    Error(Failure),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Response {
    /// Acknowledges this packet and all before it.
    Ack(Psn),
    /// Acknowledges those before this one.
    Nak(Psn, Nak),
    /// For a read. A flush and an atomic write get an empty one.
    Data(Extent),
    /// With the old value.
    Atomic(Psn, u64),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Burst {
    Request(Extent, Message),
    Response(Response),
}

impl Burst {
    /// Its packets, if they are a request or can have a payload.
    pub(crate) fn extent(&self) -> Option<&Extent> {
        match self {
            Self::Request(extent, _) | Self::Response(Response::Data(extent)) => Some(extent),
            Self::Response(_) => None,
        }
    }
}

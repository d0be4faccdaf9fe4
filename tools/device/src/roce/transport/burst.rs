// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a requester and a responder send to each other.
//!
//! The unit is a *burst*: consecutive packets of one message, or one acknowledgement. A link that
//! carries real packets cuts a burst into them, and delivers each as a burst of one packet.
//!
//! "IBA" is volume 1 of the InfiniBand Architecture Specification.

use super::{error::FatalNak, message::Message, psn::Psn};

/// Returns the number of packets that carry `length` bytes. An empty message has one packet.
pub(super) fn packet_count(length: u32, mtu: u32) -> u32 {
    length.div_ceil(mtu).max(1)
}

/// Consecutive packets of one request or of one RDMA read response.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PacketRange {
    /// The PSN of the range's first packet.
    pub(crate) psn: Psn,
    /// The bytes of payload in all of the packets together.
    pub(crate) length: u32,
    /// The bytes of payload in each packet but the message's last. It is never 0.
    pub(crate) mtu: u32,
    /// The range includes the message's first packet.
    pub(crate) starts_message: bool,
    /// The range includes the message's last packet.
    pub(crate) ends_message: bool,
}

impl PacketRange {
    /// Returns a message's only packet, without a payload.
    pub(crate) fn empty(psn: Psn, mtu: u32) -> Self {
        Self {
            psn,
            length: 0,
            mtu,
            starts_message: true,
            ends_message: true,
        }
    }

    /// Returns the next packets of a message of `message_length` bytes, from `offset` on: as many
    /// whole packets as fit in `max_bytes`, but at least one.
    pub(super) fn next_of_message(
        psn: Psn,
        offset: u32,
        message_length: u32,
        mtu: u32,
        max_bytes: u32,
    ) -> Self {
        let whole_packet_bytes = (max_bytes - max_bytes % mtu).max(mtu);
        let length = (message_length - offset).min(whole_packet_bytes);
        Self {
            psn,
            length,
            mtu,
            starts_message: offset == 0,
            ends_message: offset + length == message_length,
        }
    }

    pub(crate) fn packet_count(&self) -> u32 {
        packet_count(self.length, self.mtu)
    }

    pub(crate) fn last_psn(&self) -> Psn {
        self.psn.plus(self.packet_count() - 1)
    }

    /// Returns the bytes of payload in the range's longest packet.
    pub(crate) fn longest_payload(&self) -> u32 {
        self.length.min(self.mtu)
    }

    /// Returns whether the packets have sizes that `path_mtu` allows.
    ///
    /// A first or middle packet has exactly the path MTU, an only packet has at most that, and a
    /// last packet has at most that and is not empty (IBA C9-69, C9-70 and C9-71).
    pub(super) fn suits_path_mtu(&self, path_mtu: u32) -> bool {
        let packets = self.packet_count();
        if !self.ends_message {
            self.mtu == path_mtu && packets.checked_mul(path_mtu) == Some(self.length)
        } else if packets == 1 {
            self.length <= path_mtu && (self.starts_message || self.length > 0)
        } else {
            self.mtu == path_mtu
        }
    }
}

/// A negative acknowledgement: the reason why a responder has not executed a request
/// (IBA 9.7.5.2).
#[derive(Clone, Copy, Debug)]
pub(crate) enum Nak {
    /// Packets are missing, from the NAK's PSN on.
    PsnSequence,
    /// Receiver not ready: no receive WQE is posted. `timer` encodes how long the requester must
    /// wait, as `min_rnr_timer` does.
    Rnr { timer: u8 },
    /// The responder waits for a page of an on-demand paging MR. On the wire this is an RNR NAK,
    /// with a mark that tells Ferry's requester not to count it against `rnr_retry`.
    PageFault,
    /// The responder's QP has entered the error state.
    Fatal(FatalNak),
}

/// What a responder sends.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Response {
    /// Acknowledges the packet with this PSN, and all before it.
    Ack(Psn),
    /// Refuses the packet with this PSN, and acknowledges all before it.
    Nak(Psn, Nak),
    /// Packets of an RDMA read response. A flush and an atomic write get an empty one.
    Read(PacketRange),
    /// Acknowledges an atomic operation, with the value that the remote word had before.
    AtomicAck(Psn, u64),
}

impl Response {
    /// Returns the PSN of the response's first packet.
    pub(crate) fn psn(&self) -> Psn {
        match *self {
            Self::Ack(psn) | Self::Nak(psn, _) | Self::AtomicAck(psn, _) => psn,
            Self::Read(packets) => packets.psn,
        }
    }
}

/// Consecutive packets of one request, or of one response.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Burst {
    Request(PacketRange, Message),
    Response(Response),
}

impl Burst {
    /// Returns the packets of a request or of an RDMA read response. Other responses have `None`.
    pub(crate) fn packets(&self) -> Option<&PacketRange> {
        match self {
            Self::Request(packets, _) | Self::Response(Response::Read(packets)) => Some(packets),
            Self::Response(_) => None,
        }
    }
}

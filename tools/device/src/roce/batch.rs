// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Bursts on their way between QPs.
//!
//! In its turn a QP fills a [`Batch`] with bursts, while its NIC is locked. A link then carries
//! them to their receivers, which see each as an [`IncomingBurst`].
//!
//! Terms:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - A NIC serves its QPs round robin. In one *turn*, a QP sends up to 256 KiB.
//! - A *link* carries traffic between NICs, either as Ethernet frames or, on the *direct link*,
//!   straight from one NIC to another.
//! - A *DMA grant* lets a long payload be copied from guest to guest while no NIC is locked.

use super::{
    packet::{self, NULL_GID, Route},
    paging::Waiter,
    transport::{Burst, Nak, Psn, Response},
    wr_error::{DropReason, RkeyViolation},
};
use crate::{
    link::{MAX_TURN_BYTES, Payload, PayloadBuffer},
    memory::DmaRange,
    nic::{Counter, FrameCounters, NakCounters, Nic},
};

/// The least that a burst or a WR counts against the bytes of a turn, however little it moves.
const MIN_COST: u32 = 1024;

/// Returns the NIC's NAK counters for a response, if it is a NAK.
pub(crate) fn nak_counters(response: &Response) -> Option<NakCounters> {
    let Response::Nak(_, nak) = response else {
        return None;
    };
    Some(match nak {
        Nak::Rnr { .. } | Nak::PageFault => Counter::RNR_NAKS,
        Nak::PsnSequence => Counter::SEQUENCE_NAKS,
        Nak::Fatal(_) => Counter::ERROR_NAKS,
    })
}

/// A burst with its addresses and its payload.
pub(crate) struct RoutedBurst {
    pub(crate) route: Route,
    pub(crate) burst: Burst,
    pub(crate) payload: Payload,
    /// For the requester's log: the reason behind a remote access NAK. Only the direct link carries
    /// the reason, since a real NAK has no room for it.
    pub(crate) rkey_violation: Option<Box<RkeyViolation>>,
}

impl RoutedBurst {
    pub(crate) fn new(route: Route, burst: Burst, payload: Payload) -> Self {
        Self {
            route,
            burst,
            payload,
            rkey_violation: None,
        }
    }

    /// Returns whether one of the burst's packets has more than `mtu` bytes of payload.
    pub(crate) fn exceeds_mtu(&self, mtu: u32) -> bool {
        self.burst
            .packets()
            .is_some_and(|packets| packets.longest_payload() > mtu)
    }

    /// Adds the burst's frames to a port's counters, even if the link makes no frames of it.
    pub(crate) fn count_frames(&self, counters: FrameCounters, nic: &mut Nic) {
        let size = packet::wire_size(&self.route, &self.burst);
        nic.counters
            .count_frames(counters, size.frames, size.bytes, self.route.is_multicast());
    }
}

/// A burst as its receiver gets it.
pub(crate) struct IncomingBurst<'a> {
    pub(crate) routed: &'a RoutedBurst,
    /// The bytes that a [`Payload::Value`] is a range of.
    pub(crate) payload_bytes: &'a [u8],
    /// The QP to wake if the burst has to wait for a page.
    pub(crate) waiter: Waiter,
}

/// The bursts that a QP's requester or its responder sends in one turn.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) bursts: Vec<RoutedBurst>,
    pub(crate) payloads: PayloadBuffer,
    /// Scratch space for the DMA ranges of one payload.
    pub(crate) dma_ranges: Vec<DmaRange>,
    /// The active MTU of the sender's port.
    pub(crate) port_mtu: u32,
    /// The PSN of the last packet, if the QP is unreliable.
    last_unreliable_psn: Option<Psn>,
    /// The bytes of the turn that have been used.
    cost: u32,
}

impl Batch {
    /// Empties the batch, and returns how many bytes of the turn it had used.
    pub(crate) fn clear(&mut self) -> u32 {
        self.bursts.clear();
        self.payloads.clear();
        self.last_unreliable_psn = None;
        std::mem::take(&mut self.cost)
    }

    /// Returns how many bytes of the turn are left, or `None` if the batch is full.
    pub(crate) fn bytes_left(&self) -> Option<u32> {
        (self.cost < MAX_TURN_BYTES).then(|| MAX_TURN_BYTES - self.cost)
    }

    /// Adds a burst, and counts it as sent.
    pub(crate) fn push(&mut self, routed: RoutedBurst, nic: &mut Nic) {
        let packets = routed.burst.packets();
        if !routed.route.qp_type.is_reliable() {
            self.last_unreliable_psn = packets.map(|packets| packets.last_psn());
        }
        let length = packets.map_or(0, |packets| packets.length);
        self.cost += length.max(MIN_COST);
        routed.count_frames(Counter::FRAMES_OUT, nic);
        self.bursts.push(routed);
    }

    /// Accounts for a WR that sends nothing, so that a queue full of such WRs still ends its turn.
    pub(crate) fn charge_for_local_wr(&mut self) {
        self.cost += MIN_COST;
    }

    /// Accounts for the datagram with `psn`, which is lost as it leaves the QP.
    pub(crate) fn lose_datagram(&mut self, psn: Psn) {
        self.last_unreliable_psn = Some(psn);
        self.cost += MIN_COST;
    }

    /// Returns the ACK that the link makes up for an unreliable QP once it has taken the whole
    /// batch. No peer acknowledges such a QP's packets, but its WRs complete only on an ACK.
    pub(crate) fn link_ack(&self) -> Option<Response> {
        self.last_unreliable_psn.map(Response::Ack)
    }

    /// Returns whether a payload is still in guest memory, to be copied under a DMA grant.
    pub(crate) fn holds_grants(&self) -> bool {
        self.bursts
            .iter()
            .any(|routed| matches!(routed.payload, Payload::Reference(_)))
    }

    /// Checks that one of the batch's bursts can leave the sender's port.
    pub(crate) fn check_sendable(&self, routed: &RoutedBurst) -> Result<(), DropReason> {
        if routed.route.source.gid == NULL_GID {
            return Err(DropReason::Discarded("its source GID is gone"));
        }
        if routed.exceeds_mtu(self.port_mtu) {
            return Err(DropReason::EXCEEDS_MTU);
        }
        Ok(())
    }
}

/// The memory that turns work in. It is kept from one turn to the next, to save allocations.
#[derive(Default)]
pub(crate) struct TurnBuffers {
    pub(crate) requests: Batch,
    pub(crate) responses: Batch,
    /// Scratch space for the DMA ranges at a burst's receiver.
    pub(crate) dma_ranges: Vec<DmaRange>,
    /// Scratch space for one frame.
    pub(crate) frame: Vec<u8>,
}

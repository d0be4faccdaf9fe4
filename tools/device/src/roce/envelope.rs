// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A burst on its way: with its addresses, and its payload.

use super::{
    packet,
    paging::Waiter,
    port::{Source, ip},
    qp::Loss,
    transport::{Burst, Psn},
};
use crate::{
    link::{MAX_TURN_BYTES, Payload, PayloadBuffer},
    memory::DmaRange,
    nic::{Counter, FrameCounters, Nic},
};
use ferry_abi::roce::{
    admin::{QpNumber, QpType},
    io::AddressVector,
};

/// What a request costs of its queue's turn, however little it moves.
const REQUEST_COST: u32 = 1024;

/// What the network's headers say.
#[derive(Clone, Copy)]
pub(super) struct Route {
    /// The sender's.
    pub(super) transport: QpType,
    /// The sender's entry of its GID table, which may be empty.
    pub(super) origin: Source,
    pub(super) address: AddressVector,
    pub(super) destination: QpNumber,
    /// Only a datagram carries these two.
    pub(super) source: QpNumber,
    pub(super) qkey: u32,
    /// In a response: how many messages the responder has completed.
    pub(super) msn: u32,
}

impl Route {
    pub(super) fn is_ipv4(&self) -> bool {
        ip(self.origin.gid).is_ipv4() && ip(self.address.dgid).is_ipv4()
    }

    /// What a frame carries of the service level: three bits in its VLAN tag, if it has one.
    pub(super) fn priority(&self) -> u8 {
        self.origin.vlan.map_or(0, |_| {
            AddressVector::SL.get(self.address.sl_tclass_flowlabel) as u8 & 7
        })
    }
}

pub(super) struct Envelope {
    pub(super) route: Route,
    pub(super) burst: Burst,
    pub(super) payload: Payload,
}

impl Envelope {
    /// Whether it has a packet with more payload than `mtu`.
    pub(super) fn exceeds(&self, mtu: u32) -> bool {
        self.burst
            .extent()
            .is_some_and(|extent| extent.longest() > mtu)
    }

    /// Counts the frames that it has on a wire, whether or not the link is one.
    pub(super) fn count(&self, direction: FrameCounters, nic: &mut Nic) {
        let (frames, bytes) = packet::measure(&self.route, &self.burst);
        nic.counters.count_frames(
            direction,
            frames,
            bytes,
            ip(self.route.address.dgid).is_multicast(),
        );
    }
}

/// What a turn keeps for the next.
#[derive(Default)]
pub(crate) struct Buffers {
    pub(super) requests: Outbox,
    pub(super) responses: Outbox,
    pub(super) spans: Vec<DmaRange>,
    pub(super) frame: Vec<u8>,
}

/// What one half of a QP sends in one turn.
#[derive(Default)]
pub(super) struct Outbox {
    pub(super) envelopes: Vec<Envelope>,
    pub(super) payloads: PayloadBuffer,
    /// For listing a payload's memory.
    pub(super) spans: Vec<DmaRange>,
    /// That of the sender's port.
    pub(super) mtu: u32,
    /// The last packet of an unreliable QP, which the link acknowledges once it has taken all.
    pub(super) last_unreliable: Option<Psn>,
    /// In bytes.
    cost: u32,
}

impl Outbox {
    /// Returns what its bursts have cost.
    pub(super) fn clear(&mut self) -> u32 {
        self.envelopes.clear();
        self.payloads.clear();
        self.last_unreliable = None;
        std::mem::take(&mut self.cost)
    }

    /// The bytes that may still be added, if any.
    pub(super) fn room(&self) -> Option<u32> {
        MAX_TURN_BYTES
            .checked_sub(self.cost)
            .filter(|&room| room > 0)
    }

    pub(super) fn charge_request(&mut self) {
        self.cost += REQUEST_COST;
    }

    /// A datagram is lost as it leaves.
    pub(super) fn skip(&mut self, psn: Psn) {
        self.last_unreliable = Some(psn);
        self.charge_request();
    }

    /// Why one of its envelopes cannot leave the port, if it cannot.
    pub(super) fn cannot_send(&self, envelope: &Envelope) -> Option<Loss> {
        match envelope.route.origin.gid == [0; 16] {
            true => Some(Loss::Dropped("its source GID is gone")),
            false => envelope.exceeds(self.mtu).then_some(Loss::TOO_LONG),
        }
    }

    pub(super) fn push(&mut self, envelope: Envelope, nic: &mut Nic) {
        let Envelope { route, burst, .. } = &envelope;
        if !route.transport.is_reliable() {
            self.last_unreliable = burst.extent().map(|extent| extent.last_psn());
        }
        self.cost += burst
            .extent()
            .map_or(0, |extent| extent.length)
            .max(REQUEST_COST);
        envelope.count(Counter::FRAMES_OUT, nic);
        self.envelopes.push(envelope);
    }
}

/// An envelope as its receiver gets it.
pub(super) struct Arrival<'a> {
    pub(super) envelope: &'a Envelope,
    /// What a payload that has come by value is a part of.
    pub(super) payloads: &'a [u8],
    /// Whom to wake once a page that it needs has come.
    pub(super) waiter: Waiter,
}

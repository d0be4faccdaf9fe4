// SPDX-License-Identifier: GPL-2.0

//! A burst on its way: with its addresses, and its payload.

use super::{
    paging::Waiter,
    transport::{Burst, Psn},
};
use crate::{
    link::{BURST, Payload, PayloadBuffer},
    memory::Span,
};
use ferry_abi::roce::{
    admin::{QpNumber, Transport},
    io::{Address, GRH_SIZE},
};
use std::net::Ipv6Addr;

/// The UDP header, the base and datagram transport headers, and the checksum at the end.
const DATAGRAM_OVERHEAD: u32 = 8 + 12 + 8 + 4;
const UDP: u8 = 17;
/// What a request costs of its queue's turn, however little it moves.
const REQUEST_COST: u32 = 1024;

/// What the network's headers say.
#[derive(Clone, Copy)]
pub(super) struct Route {
    /// The sender's.
    pub(super) transport: Transport,
    /// Zeros if the sender's entry of the GID table is empty.
    pub(super) source_gid: [u8; 16],
    pub(super) address: Address,
    pub(super) destination: QpNumber,
    /// Only a datagram carries these two.
    pub(super) source: QpNumber,
    pub(super) qkey: u32,
}

impl Route {
    pub(super) fn is_ipv4(&self) -> bool {
        Ipv6Addr::from(self.source_gid).to_ipv4_mapped().is_some()
    }

    /// The IP header that a datagram of `length` bytes has on a wire.
    pub(super) fn network_header(&self, length: u32) -> [u8; GRH_SIZE] {
        let Address { gid, flow, hop_limit, .. } = self.address;
        let payload = (length.next_multiple_of(4) + DATAGRAM_OVERHEAD) as u16;
        let mut header = [0; GRH_SIZE];
        if self.is_ipv4() {
            let [high, low] = (payload + 20).to_be_bytes();
            let class = Address::TRAFFIC_CLASS.get(flow) as u8;
            header[20..30]
                .copy_from_slice(&[0x45, class, high, low, 0, 0, 0x40, 0, hop_limit, UDP]);
            header[32..36].copy_from_slice(&self.source_gid[12..]);
            header[36..].copy_from_slice(&gid[12..]);
            let words =
                header.chunks(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]])));
            let sum = words.fold(0, |sum, word| (sum + word) % 0xffff);
            header[30..32].copy_from_slice(&(!sum as u16).to_be_bytes());
        } else {
            let first = (6 << 28) | (flow & !Address::SERVICE_LEVEL.mask());
            header[..4].copy_from_slice(&first.to_be_bytes());
            header[4..6].copy_from_slice(&payload.to_be_bytes());
            (header[6], header[7]) = (UDP, hop_limit);
            header[8..24].copy_from_slice(&self.source_gid);
            header[24..].copy_from_slice(&gid);
        }
        header
    }
}

pub(super) struct Envelope {
    pub(super) route: Route,
    pub(super) burst: Burst,
    pub(super) payload: Payload,
}

/// What one half of a QP sends in one turn.
#[derive(Default)]
pub(super) struct Outbox {
    pub(super) envelopes: Vec<Envelope>,
    pub(super) payloads: PayloadBuffer,
    /// For listing a payload's memory.
    pub(super) spans: Vec<Span>,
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
        BURST.checked_sub(self.cost).filter(|&room| room > 0)
    }

    pub(super) fn charge_request(&mut self) {
        self.cost += REQUEST_COST;
    }

    /// A datagram is lost as it leaves.
    pub(super) fn skip(&mut self, psn: Psn) {
        self.last_unreliable = Some(psn);
        self.charge_request();
    }

    pub(super) fn push(&mut self, route: Route, burst: Burst, payload: Payload) {
        if !route.transport.is_reliable() {
            self.last_unreliable = burst.extent().map(|extent| extent.last_psn());
        }
        self.cost += burst.extent().map_or(0, |extent| extent.length).max(REQUEST_COST);
        self.envelopes.push(Envelope { route, burst, payload });
    }
}

/// An envelope as its receiver gets it.
pub(super) struct Arrival<'a> {
    pub(super) envelope: &'a Envelope,
    pub(super) payloads: &'a PayloadBuffer,
    /// Whom to wake once a page that it needs has come.
    pub(super) waiter: Waiter,
}

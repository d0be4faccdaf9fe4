// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Finds the NIC that each burst of a turn is for, and delivers the burst there if that NIC is a
//! *neighbour*: one that would take the burst's frames straight from the switch. Any other burst is
//! *framed*, which means that it has to go to the Ethernet as real frames.
//!
//! Terms:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - A NIC serves its QPs round robin. In one *turn*, a QP sends up to 256 KiB.
//! - A *batch* is the bursts that a QP sends in one turn.
//! - A payload goes *by value* if it is first copied to a buffer. Otherwise it stays in the
//!   sender's memory, to be copied once to the receiver's.
//! - A *DMA grant* lets a long payload be copied from guest to guest while no NIC is locked.
//!   Whatever can take access away, such as an admin command, *revokes* the NIC's grants.
//! - `failure!` only logs a line, which `ferry run` shows if the user's program fails.
//! - A `Runner` is a thread's access to all NICs, of which it locks one at a time.

use crate::{
    link::{Payload, Runner},
    memory::{DmaRange, Revoked},
    nic::{Counter, Device},
    roce::{
        batch::{Batch, IncomingBurst, RoutedBurst},
        device::Roce,
        packet::{Gid, MacAddress, Route, Vlan},
        paging::Waiter,
        qp::TurnOutcome,
        transport::{Nak, Response},
        wr_error::DropReason,
    },
};
use std::time::Duration;

const UNREACHABLE: DropReason = DropReason::Discarded("its destination cannot be reached");
const INDIRECT: DropReason =
    DropReason::Discarded("its next hop is not its destination, and may not forward it");
const OTHER_RETURN_PATH: DropReason =
    DropReason::Discarded("the peer answers through another next hop");

/// Who would take a route's frames from the switch.
#[derive(Clone, Copy, PartialEq)]
enum NextHop {
    /// The NIC that the frames are for.
    Neighbour(usize),
    /// A guest's ordinary network interface or no one, although some NIC has the destination GID.
    Indirect,
    /// A network interface or no one, and no NIC has the destination GID.
    Unknown,
    /// The members of a multicast group, and the other guests' network interfaces.
    Multicast,
}

/// The parts of a route that determine its [`NextHop`].
#[derive(Clone, Copy, PartialEq)]
struct Destination {
    dgid: Gid,
    dmac: MacAddress,
    vlan: Vlan,
}

/// The reason why a burst has not been executed by a neighbour.
enum SendError {
    Dropped(DropReason),
    /// A DMA grant for the payload has been revoked, so the burst has to be prepared again.
    Revoked,
}

impl From<DropReason> for SendError {
    fn from(reason: DropReason) -> Self {
        Self::Dropped(reason)
    }
}

/// What a [`Sender`] has found out about a QP's path, and what it has left to do.
pub(super) struct SenderReport {
    /// The neighbour that was reached last.
    pub(super) last_peer: usize,
    /// Whether the last destination was a neighbour, or `None` if nothing was looked up.
    pub(super) has_neighbour: Option<bool>,
    /// The indices in the batch of the bursts that have to go as frames.
    pub(super) framed: Vec<usize>,
    /// The peer's own path leads to a router first, so it sends its responses as frames.
    pub(super) is_answered_in_frames: bool,
}

/// Carries the bursts of one NIC in one turn.
pub(super) struct Sender<'a, 'network> {
    pub(super) runner: &'a mut Runner<'network, Roce>,
    /// Scratch space for the receiving QP.
    dma_ranges: &'a mut Vec<DmaRange>,
    /// The NIC that sends.
    from: usize,
    /// The QP whose turn it is. That QP is woken if one of the bursts has had to wait for a page.
    waiter: Waiter,
    /// The neighbour that was reached last, which a lookup tries first.
    last_peer: usize,
    last_lookup: Option<(Destination, NextHop)>,
    framed: Vec<usize>,
    is_answered_in_frames: bool,
}

impl<'a, 'network> Sender<'a, 'network> {
    pub(super) fn new(
        runner: &'a mut Runner<'network, Roce>,
        dma_ranges: &'a mut Vec<DmaRange>,
        from: usize,
        waiter: Waiter,
        last_peer: usize,
    ) -> Self {
        Self {
            runner,
            dma_ranges,
            from,
            waiter,
            last_peer,
            last_lookup: None,
            framed: Vec::new(),
            is_answered_in_frames: false,
        }
    }

    pub(super) fn finish(self) -> SenderReport {
        SenderReport {
            last_peer: self.last_peer,
            has_neighbour: self
                .last_lookup
                .map(|(_, hop)| matches!(hop, NextHop::Neighbour(_))),
            framed: self.framed,
            is_answered_in_frames: self.is_answered_in_frames,
        }
    }

    /// Delivers the bursts of `batch` that are for neighbours, and notes the others as framed.
    pub(super) fn send_batch(&mut self, batch: &Batch) -> TurnOutcome {
        let mut outcome = TurnOutcome {
            link_response: batch.link_ack(),
            ..Default::default()
        };
        for (index, routed) in batch.bursts.iter().enumerate() {
            let Err(error) = self.send_burst(index, batch) else {
                continue;
            };
            // No peer acknowledges an unreliable QP's packets, so the link makes up a response that
            // tells the QP how much has been sent.
            let unreliable_psn = match routed.burst.packets() {
                Some(packets) if !routed.route.qp_type.is_reliable() => Some(packets.psn),
                _ => None,
            };
            match (error, unreliable_psn) {
                (SendError::Revoked, _) => {
                    outcome.link_response = unreliable_psn.map(|psn| Response::Ack(psn.previous()));
                    outcome.was_revoked = true;
                    break;
                }
                (SendError::Dropped(DropReason::PageFault), Some(psn)) => {
                    outcome.link_response = Some(Response::Nak(psn, Nak::PageFault));
                    break;
                }
                (SendError::Dropped(reason), Some(_)) => {
                    failure!(
                        self.runner.lock(self.from).nic().host,
                        "message dropped: {reason}"
                    );
                }
                (SendError::Dropped(reason), None) => {
                    outcome.first_drop = outcome.first_drop.or(Some(reason));
                }
            }
        }
        outcome
    }

    /// Carries back the responses that the QP at the end of `route` owes, if it is on a neighbour.
    pub(super) fn fetch_responses(
        &mut self,
        route: &Route,
        responses: &mut Batch,
        outcome: &mut TurnOutcome,
    ) {
        let Some(peer) = self.find_neighbour(route) else {
            return;
        };
        if !self.can_reach(peer) {
            return;
        }
        let Roce { adapter, qps } = self.runner.visit(peer);
        let Ok(qp) = qps.find(route.dest_qp_num) else {
            return;
        };
        let return_av = qp.route(adapter).av;
        let returns_through_router =
            return_av.dgid == route.source.gid && return_av.dmac != route.source.mac;
        if peer != self.from && returns_through_router {
            qp.schedule_responder_turn(Duration::ZERO, &mut adapter.nic);
            outcome.first_drop = outcome.first_drop.or(Some(OTHER_RETURN_PATH));
            self.is_answered_in_frames = true;
            return;
        }
        responses.payloads.by_value = false;
        outcome.peer_has_more = qp.respond(self.waiter, responses, adapter);
        // A response that would need frames is for a GID that has just been removed, and is lost.
        let mut peer_sender =
            Sender::new(self.runner, self.dma_ranges, peer, self.waiter, self.from);
        let peer_outcome = peer_sender.send_batch(responses);
        outcome.first_drop = outcome.first_drop.or(peer_outcome.first_drop);
    }

    fn can_reach(&mut self, nic: usize) -> bool {
        self.runner.topology.connects(self.from, nic) && self.runner.lock(nic).nic().is_online()
    }

    /// Returns the NIC that would take the frames of `route` straight from the switch, if any.
    pub(super) fn find_neighbour(&mut self, route: &Route) -> Option<usize> {
        match self.next_hop(route) {
            NextHop::Neighbour(nic) => Some(nic),
            _ => None,
        }
    }

    /// Returns the next hop of `route`, which is looked up only if it differs from the last route.
    fn next_hop(&mut self, route: &Route) -> NextHop {
        let destination = Destination {
            dgid: route.av.dgid,
            dmac: route.av.dmac,
            vlan: route.source.vlan,
        };
        match self.last_lookup {
            Some((last_destination, hop)) if last_destination == destination => return hop,
            _ => {}
        }
        let hop = self.look_up(route);
        if let NextHop::Neighbour(nic) = hop {
            self.last_peer = nic;
        }
        self.last_lookup = Some((destination, hop));
        hop
    }

    fn look_up(&mut self, route: &Route) -> NextHop {
        if route.is_multicast() {
            return NextHop::Multicast;
        }
        let vlan = route.source.vlan;
        // A NIC loops back what is for its own GIDs, whatever the MAC address is.
        let own_port = &self.runner.lock(self.from).adapter.port;
        if own_port.has_gid(route.av.dgid, vlan) {
            return NextHop::Neighbour(self.from);
        }
        let mut hop = NextHop::Unknown;
        for nic in std::iter::once(self.last_peer).chain(0..self.runner.nic_count()) {
            let port = &self.runner.lock(nic).adapter.port;
            if port.accepts(&route.av, vlan) {
                return NextHop::Neighbour(nic);
            }
            if port.has_gid_on_any_vlan(route.av.dgid) {
                hop = NextHop::Indirect;
            }
        }
        hop
    }

    /// Delivers the burst at `index` of `batch` to a neighbour, or notes that it has to be framed.
    fn send_burst(&mut self, index: usize, batch: &Batch) -> Result<(), SendError> {
        let routed = &batch.bursts[index];
        batch.check_sendable(routed)?;
        let hop = self.next_hop(&routed.route);
        if let NextHop::Neighbour(nic) = hop {
            if !self.can_reach(nic) {
                return Err(UNREACHABLE.into());
            }
            routed.count_frames(Counter::FRAMES_IN, self.runner.lock(nic).nic_mut());
            return self.deliver(routed, batch, nic);
        }
        if matches!(routed.payload, Payload::Reference(_)) {
            // The neighbour has gone since the last turn. `Revoked` has the burst prepared again,
            // and the next turn takes the payload by value.
            return Err(SendError::Revoked);
        }
        self.framed.push(index);
        // The frames may yet arrive. The errors below are only kept to explain a timeout, if one
        // follows.
        match hop {
            NextHop::Unknown => Err(UNREACHABLE.into()),
            NextHop::Indirect if routed.route.qp_type.is_reliable() => Err(INDIRECT.into()),
            _ => Ok(()),
        }
    }

    /// Gives a burst to its QP on `nic`. If the burst is dropped, that NIC's `RX_DROPS` counts it.
    fn deliver(
        &mut self,
        routed: &RoutedBurst,
        batch: &Batch,
        nic: usize,
    ) -> Result<(), SendError> {
        let port_mtu = self.runner.visit(nic).adapter.port.mtu;
        if routed.exceeds_mtu(port_mtu) {
            return Err(DropReason::EXCEEDS_MTU.into());
        }
        let result = self.receive_and_copy(routed, batch, nic);
        match result {
            Ok(()) | Err(SendError::Revoked | SendError::Dropped(DropReason::PageFault)) => {}
            Err(SendError::Dropped(_)) => {
                self.runner
                    .lock(nic)
                    .nic_mut()
                    .counters
                    .add(Counter::RX_DROPS, 1);
            }
        }
        result
    }

    /// Has a QP on `nic` receive a burst, and copies a payload that is in the sender's memory.
    fn receive_and_copy(
        &mut self,
        routed: &RoutedBurst,
        batch: &Batch,
        nic: usize,
    ) -> Result<(), SendError> {
        let qp_num = routed.route.dest_qp_num;
        let incoming = IncomingBurst {
            routed,
            payload_bytes: batch.payloads.bytes(),
            waiter: self.waiter,
        };
        let Roce { adapter, qps } = self.runner.lock(nic);
        let qp = qps.find(qp_num).map_err(|_| DropReason::NO_SUCH_QP)?;
        let pending_copy = qp.receive(&incoming, self.dma_ranges, adapter)?;
        let (Some(copy), Payload::Reference(source)) = (pending_copy, &routed.payload) else {
            return Ok(());
        };

        // The NIC is unlocked during the copy, so the QP may be gone afterwards.
        let copied = self.runner.copy(source, &copy.target);
        let Roce { adapter, qps } = self.runner.lock(nic);
        let finished = match qps.find(qp_num) {
            Ok(qp) => qp.finish_copy(copy, &copied, &routed.route, adapter),
            Err(_) => Err(DropReason::NO_SUCH_QP),
        };
        copied.map_err(|Revoked| SendError::Revoked)?;
        Ok(finished?)
    }
}

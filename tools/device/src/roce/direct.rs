// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A send queue's turn on the direct link, which hands whole bursts over.
//!
//! The turn carries the requester's bursts to the peer, and then the responses that are owed back.
//! So a responder needs no turns of its own, and a connection's bursts keep their order.
//!
//! That is only a shortcut for frames that a NIC would take straight from the switch. All others
//! are made, and go to the Ethernet as on the packet link. So routers, bridges and firewalls in the
//! guests decide the same on both links.

use super::{
    device::Roce,
    envelope::{Arrival, Buffers, Envelope, Outbox, Route},
    paging::Waiter,
    port::{Vlan, ip},
    qp::{Feedback, Loss},
    transport::{Nak, Response},
    wire::{PAUSE, Wire},
};
use crate::{
    link::{Payload, Runner},
    memory::{DmaRange, Revoked},
    nic::{Counter, Device, WorkItem},
};
use ferry_abi::roce::admin::QpNumber;
use std::time::Duration;

const UNREACHABLE: Loss = Loss::Dropped("its destination cannot be reached");
const INDIRECT: Loss = Loss::Dropped("its next hop is not its destination, and may not forward it");

/// Who would take a route's frames from the switch.
#[derive(Clone, Copy, PartialEq)]
enum NextHop {
    /// The NIC that they are for.
    Neighbour(usize),
    /// A network interface or no one, although some NIC has their GID.
    Indirect,
    /// The same, and no NIC has their GID.
    Unknown,
    /// The members of a multicast group, and the other guests' interfaces.
    Group,
}

/// The GID, the Ethernet address and the VLAN that frames go to.
type Destination = ([u8; 16], [u8; 6], Vlan);

/// Carries one NIC's bursts.
struct Sender<'a, 'l> {
    link: &'a mut Runner<'l, Roce>,
    spans: &'a mut Vec<DmaRange>,
    from: usize,
    /// The queue whose turn it is.
    waiter: Waiter,
    /// The last neighbour, and so the first NIC to ask for an address.
    peer: usize,
    /// What has last been looked up in this turn.
    known: Option<(Destination, NextHop)>,
    /// The indices of the envelopes that have to go as frames.
    framed: Vec<usize>,
}

/// Returns what the turn has cost.
pub(super) fn take_turn(
    link: &mut Runner<'_, Roce>,
    buffers: &mut Buffers,
    from: usize,
    item: WorkItem,
) -> u32 {
    let Buffers {
        requests,
        responses,
        spans,
        ..
    } = buffers;
    let switch = &link.ethernet.switch;
    let Roce { adapter, qps, .. } = link.lock(from);
    let Some(qp) = qps.at(item.qp_index) else {
        return 0;
    };
    if qp.uses_frames && switch.is_congested(from, qp.next_hop) {
        qp.postpone(PAUSE, adapter);
        return 0;
    }
    let peer = qp.send.as_ref().map_or(0, |send| send.last_peer);
    let path = (!qp.has_neighbour && !qp.transport.is_datagram()).then(|| qp.route(adapter));
    let waiter = Waiter {
        nic: from,
        qp: item.qp_index,
    };
    let mut sender = Sender {
        link,
        spans,
        from,
        waiter,
        peer,
        known: None,
        framed: Vec::new(),
    };

    // A frame needs its payload by value, which a datagram's always is.
    let needs_frames = path.is_some_and(|path| sender.neighbour(&path).is_none());
    requests.payloads.by_value = needs_frames;
    let Roce { adapter, qps, .. } = sender.link.lock(from);
    let Some(qp) = qps.at(item.qp_index) else {
        return 0;
    };
    if needs_frames {
        qp.set_uses_frames(true, adapter);
    }
    let responder = qp.transmit(requests, adapter);
    let mut feedback = sender.send_all(requests);
    let is_answered_by_frames =
        responder.is_some_and(|route| sender.fetch_responses(&route, responses, &mut feedback));

    let Sender {
        peer,
        known,
        framed,
        ..
    } = sender;
    let next_hop = framed
        .last()
        .map(|&index| requests.envelopes[index].route.address.dmac);
    let mut cost = responses.clear();
    if !framed.is_empty() {
        cost += Wire::new(link).send_requests(buffers, from, &framed);
    }
    let Roce { adapter, qps, .. } = link.lock(from);
    if let Some(qp) = qps.at(item.qp_index) {
        if let Some(send) = &mut qp.send {
            send.last_peer = peer;
        }
        if let Some((_, hop)) = known {
            qp.has_neighbour = matches!(hop, NextHop::Neighbour(_));
            qp.next_hop = next_hop.unwrap_or(qp.next_hop);
            let uses_frames = !qp.has_neighbour || next_hop.is_some() || is_answered_by_frames;
            qp.set_uses_frames(uses_frames, adapter);
        }
        qp.end_turn(&feedback, adapter);
    }
    cost + buffers.requests.clear()
}

impl Sender<'_, '_> {
    fn send_all(&mut self, outbox: &Outbox) -> Feedback {
        let mut feedback = Feedback {
            answer: outbox.last_unreliable.map(Response::Ack),
            ..Default::default()
        };
        for (index, envelope) in outbox.envelopes.iter().enumerate() {
            let sent = self.send(index, outbox);
            let psn = envelope
                .burst
                .extent()
                .map(|extent| extent.psn)
                .filter(|_| !envelope.route.transport.is_reliable());
            match (sent, psn) {
                (Ok(Ok(())), _) => {}
                (Err(Revoked), psn) => {
                    return Feedback {
                        answer: psn.map(|psn| Response::Ack(psn.previous())),
                        revoked: true,
                        ..feedback
                    };
                }
                (Ok(Err(Loss::Rejected(nak @ Nak::PageFault))), Some(psn)) => {
                    return Feedback {
                        answer: Some(Response::Nak(psn, nak)),
                        ..feedback
                    };
                }
                (Ok(Err(loss)), Some(_)) => {
                    failure!(
                        self.link.lock(self.from).nic().host,
                        "message dropped: {loss}"
                    )
                }
                (Ok(Err(loss)), None) => drop(feedback.loss.get_or_insert(loss)),
            }
        }
        feedback
    }

    /// Brings back what the responder at the end of `route` owes, if that is a neighbour.
    ///
    /// Returns true if its own path leads elsewhere first, so that it answers with frames instead.
    fn fetch_responses(
        &mut self,
        route: &Route,
        responses: &mut Outbox,
        feedback: &mut Feedback,
    ) -> bool {
        let Some(to) = self.neighbour(route).filter(|&to| self.reaches(to)) else {
            return false;
        };
        let Roce { adapter, qps, .. } = self.link.visit(to);
        let Ok(qp) = qps.find(route.destination) else {
            return false;
        };
        let way_back = qp.route(adapter).address;
        if to != self.from && way_back.dgid == route.origin.gid && way_back.dmac != route.origin.mac
        {
            qp.plan_responses(Duration::ZERO, adapter);
            feedback
                .loss
                .get_or_insert(Loss::Dropped("the peer answers through another next hop"));
            return true;
        }
        responses.payloads.by_value = false;
        feedback.peer_has_more = qp.respond(self.waiter, responses, adapter);
        let mut back = Sender {
            link: self.link,
            spans: self.spans,
            from: to,
            waiter: self.waiter,
            peer: self.from,
            known: None,
            framed: Vec::new(),
        };
        // Any that would need frames are for an address that has just gone, and are lost.
        feedback.loss = feedback.loss.or(back.send_all(responses).loss);
        false
    }

    fn reaches(&mut self, to: usize) -> bool {
        self.link.topology.connects(self.from, to) && self.link.lock(to).nic().is_online()
    }

    fn neighbour(&mut self, route: &Route) -> Option<usize> {
        match self.next_hop(route) {
            NextHop::Neighbour(nic) => Some(nic),
            _ => None,
        }
    }

    fn next_hop(&mut self, route: &Route) -> NextHop {
        let destination = (route.address.dgid, route.address.dmac, route.origin.vlan);
        if let Some((_, hop)) = self.known.filter(|(known, _)| *known == destination) {
            return hop;
        }
        let hop = self.look_up(route);
        if let NextHop::Neighbour(nic) = hop {
            self.peer = nic;
        }
        self.known = Some((destination, hop));
        hop
    }

    fn look_up(
        &mut self,
        Route {
            address, origin, ..
        }: &Route,
    ) -> NextHop {
        if ip(address.dgid).is_multicast() {
            return NextHop::Group;
        }
        // A NIC loops back what is for its own GIDs, whatever the Ethernet address.
        if self
            .link
            .lock(self.from)
            .adapter
            .port
            .has_gid(address.dgid, origin.vlan)
        {
            return NextHop::Neighbour(self.from);
        }
        let mut hop = NextHop::Unknown;
        for nic in [self.peer].into_iter().chain(0..self.link.nic_count()) {
            let port = &self.link.lock(nic).adapter.port;
            if port.takes(address, origin.vlan) {
                return NextHop::Neighbour(nic);
            } else if port.has_gid_on_any_vlan(address.dgid) {
                hop = NextHop::Indirect;
            }
        }
        hop
    }

    /// Hands over the envelope at `index`, or notes that it has to go as frames.
    fn send(&mut self, index: usize, outbox: &Outbox) -> Result<Result<(), Loss>, Revoked> {
        let envelope = &outbox.envelopes[index];
        let route = &envelope.route;
        if let Some(loss) = outbox.cannot_send(envelope) {
            return Ok(Err(loss));
        }
        let hop = self.next_hop(route);
        if let NextHop::Neighbour(to) = hop {
            if !self.reaches(to) {
                return Ok(Err(UNREACHABLE));
            }
            envelope.count(Counter::FRAMES_IN, self.link.lock(to).nic_mut());
            return self.deliver(envelope, outbox, to, route.destination);
        }
        if matches!(envelope.payload, Payload::Reference(_)) {
            // The neighbour has gone since the last turn. The next takes this payload by value.
            return Err(Revoked);
        }
        self.framed.push(index);
        // What becomes of a frame is not known here. These explain a silence, if one follows.
        Ok(match hop {
            NextHop::Unknown => Err(UNREACHABLE),
            NextHop::Indirect if route.transport.is_reliable() => Err(INDIRECT),
            _ => Ok(()),
        })
    }

    fn deliver(
        &mut self,
        envelope: &Envelope,
        outbox: &Outbox,
        to: usize,
        number: QpNumber,
    ) -> Result<Result<(), Loss>, Revoked> {
        let Roce { adapter, qps, .. } = self.link.visit(to);
        if envelope.exceeds(adapter.port.mtu) {
            return Ok(Err(Loss::TOO_LONG));
        }
        let arrival = Arrival {
            envelope,
            payloads: outbox.payloads.bytes(),
            waiter: self.waiter,
        };
        let received = qps
            .find(number)
            .map_err(|_| Loss::MISSING)
            .and_then(|qp| qp.receive(&arrival, self.spans, adapter));
        let result = match (received, &envelope.payload) {
            (Ok(Some(transfer)), Payload::Reference(source)) => {
                let copied = self.link.copy(source, &transfer.target);
                let Roce { adapter, qps, .. } = self.link.lock(to);
                let qp = qps.find(number).map_err(|_| Loss::MISSING);
                let result =
                    qp.and_then(|qp| qp.finish(transfer, &envelope.route, copied.is_ok(), adapter));
                copied.map(|()| result)?
            }
            (received, _) => received.map(drop),
        };
        if !matches!(result, Ok(()) | Err(Loss::Rejected(Nak::PageFault))) {
            self.link
                .lock(to)
                .nic_mut()
                .counters
                .add(Counter::RX_DROPS, 1);
        }
        Ok(result)
    }
}

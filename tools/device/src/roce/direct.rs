// SPDX-License-Identifier: GPL-2.0

//! A send queue's turn on the direct link, which hands whole bursts over.
//!
//! The turn carries the requester's bursts to the peer, and then the responses that are owed back.
//! So a responder needs no turns of its own, and a connection's bursts keep their order.

use super::{
    device::Roce,
    envelope::{Arrival, Buffers, Envelope, Outbox, Route},
    paging::Waiter,
    port::{Vlan, ip},
    qp::{Feedback, Loss},
    transport::{Nak, Response},
};
use crate::{
    link::{Payload, Runner},
    memory::{Revoked, Span},
    nic::{Counter, Device, Ticket},
};
use ferry_abi::roce::{MULTICAST_QPN, admin::QpNumber};

/// Carries one NIC's bursts.
struct Sender<'a, 'l> {
    link: &'a mut Runner<'l, Roce>,
    spans: &'a mut Vec<Span>,
    from: usize,
    /// The queue whose turn it is.
    waiter: Waiter,
    /// The NIC that had the last address, and that address if it has been looked up in this turn.
    peer: usize,
    known: Option<([u8; 16], Vlan)>,
}

/// Returns what the turn has cost.
pub(super) fn take_turn(
    link: &mut Runner<'_, Roce>,
    buffers: &mut Buffers,
    from: usize,
    ticket: Ticket,
) -> u32 {
    let Buffers { requests, responses, spans, .. } = buffers;
    let Roce { adapter, qps, .. } = link.lock(from);
    let Some(qp) = qps.at(ticket.qp) else { return 0 };
    let responder = qp.transmit(requests, adapter);
    let (waiter, peer) =
        (Waiter { nic: from, qp: ticket.qp }, qp.send.as_ref().map_or(0, |it| it.last_peer));
    let mut sender = Sender { link, spans, from, waiter, peer, known: None };
    let mut feedback = sender.send_all(requests);
    if let Some((route, to)) =
        responder.and_then(|route| Some((route, sender.resolve(&route).ok()?)))
    {
        let Roce { adapter, qps, .. } = sender.link.visit(to);
        if let Ok(qp) = qps.find(route.destination) {
            feedback.peer_has_more = qp.respond(waiter, responses, adapter);
        }
        let (link, spans) = (&mut *sender.link, &mut *sender.spans);
        let back =
            Sender { link, spans, from: to, waiter, peer: from, known: None }.send_all(responses);
        feedback.loss = feedback.loss.or(back.loss);
    }
    let peer = sender.peer;
    let Roce { adapter, qps, .. } = link.lock(from);
    if let Some(qp) = qps.at(ticket.qp) {
        qp.send.iter_mut().for_each(|send| send.last_peer = peer);
        qp.end_turn(&feedback, adapter);
    }
    [requests, responses].into_iter().map(Outbox::clear).sum()
}

impl Sender<'_, '_> {
    fn send_all(&mut self, outbox: &Outbox) -> Feedback {
        let mut feedback =
            Feedback { answer: outbox.last_unreliable.map(Response::Ack), ..Default::default() };
        for envelope in &outbox.envelopes {
            let sent = self.send(envelope, outbox);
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
                    return Feedback { answer: Some(Response::Nak(psn, nak)), ..feedback };
                }
                (Ok(Err(loss)), Some(_)) => {
                    failure!(self.link.lock(self.from).nic().host, "message dropped: {loss}")
                }
                (Ok(Err(loss)), None) => drop(feedback.loss.get_or_insert(loss)),
            }
        }
        feedback
    }

    fn reaches(&mut self, to: usize) -> bool {
        self.link.topology.connects(self.from, to) && self.link.lock(to).nic().is_online()
    }

    /// The NIC that has a route's address, if it answers.
    fn resolve(&mut self, route: &Route) -> Result<usize, Loss> {
        const UNREACHABLE: Loss = Loss::Dropped("its destination cannot be reached");
        let (gid, vlan) = (route.address.gid, route.origin.vlan);
        if self.known != Some((gid, vlan)) {
            // A NIC's own addresses come first: every guest may have the same one on a private link.
            let mut nics = [self.from, self.peer].into_iter().chain(0..self.link.nics());
            self.peer = nics
                .find(|&nic| self.link.lock(nic).adapter.port.has_gid(gid, vlan))
                .ok_or(UNREACHABLE)?;
            self.known = Some((gid, vlan));
        }
        if self.reaches(self.peer) { Ok(self.peer) } else { Err(UNREACHABLE) }
    }

    fn send(&mut self, envelope: &Envelope, outbox: &Outbox) -> Result<Result<(), Loss>, Revoked> {
        let route = &envelope.route;
        if let Some(loss) = outbox.cannot_send(envelope) {
            return Ok(Err(loss));
        }
        if route.destination.0 != MULTICAST_QPN
            || !route.transport.is_datagram()
            || !ip(route.address.gid).is_multicast()
        {
            return match self.resolve(route) {
                Ok(to) => {
                    envelope.count(Counter::FRAMES_IN, self.link.lock(to).nic_mut());
                    self.deliver(envelope, outbox, to, route.destination)
                }
                Err(loss) => Ok(Err(loss)),
            };
        }
        // Members that cannot take the datagram at once miss it.
        for to in 0..self.link.nics() {
            let members = self
                .reaches(to)
                .then(|| self.link.lock(to).adapter.port.members(route))
                .unwrap_or_default();
            if !members.is_empty() {
                envelope.count(Counter::FRAMES_IN, self.link.lock(to).nic_mut());
            }
            for member in members {
                if let Err(loss) = self.deliver(envelope, outbox, to, member)? {
                    trace!(
                        self.link.lock(to).nic().host,
                        "qp {member:?} missed a multicast: {loss}"
                    );
                }
            }
        }
        Ok(Ok(()))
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
        let arrival = Arrival { envelope, payloads: outbox.payloads.bytes(), waiter: self.waiter };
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
            self.link.lock(to).nic_mut().counters.add(Counter::RX_DROPS, 1);
        }
        Ok(result)
    }
}

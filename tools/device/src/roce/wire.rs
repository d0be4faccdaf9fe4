// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The packet link: bursts leave a NIC as frames, and frames from anywhere come to its QPs.
//!
//! The thread that brings a request also sends the first responses. The rest are left to turns of
//! the responder's own.
//!
//! The direct link also sends this way what is not for a neighbouring NIC.

use super::{
    device::Roce,
    envelope::{Arrival, Buffers, Envelope, Outbox},
    packet::{self, Defect, Frame, Packet},
    paging::Waiter,
    port::ip,
    qp::{Feedback, Loss, RESPONDER},
    transport::{Burst, Nak, Response},
};
use crate::{
    fault::{FaultKind, InjectionPoint},
    link::{Ethernet, Payload, Runner},
    memory::DmaRange,
    nic::{Counter, Device, WorkItem},
};
use ferry_abi::roce::{MULTICAST_QPN, admin::QpNumber};
use std::time::Duration;

/// How long a QP pauses for a port that is congested.
pub(super) const PAUSE: Duration = Duration::from_micros(500);

/// One thread's way onto the Ethernet.
pub(crate) struct Wire<'a, 'l> {
    runner: &'a mut Runner<'l, Roce>,
    ethernet: &'l Ethernet,
    spans: Vec<DmaRange>,
    /// The NICs and the places of the QPs that have been given requests, and responses.
    responders: Vec<(usize, u32)>,
    requesters: Vec<(usize, u32)>,
}

impl<'a, 'l> Wire<'a, 'l> {
    pub(crate) fn new(runner: &'a mut Runner<'l, Roce>) -> Self {
        let ethernet = runner.ethernet;
        let (spans, responders, requesters) = Default::default();
        Self {
            runner,
            ethernet,
            spans,
            responders,
            requesters,
        }
    }

    /// Passes on frames that have come in at a port of the switch.
    pub(crate) fn forward<'f>(mut self, port: usize, frames: impl Iterator<Item = &'f [u8]>) {
        frames.for_each(|frame| self.send_frame(port, frame));
        self.follow_up(&mut Buffers::default());
    }

    /// Sends the frame of `nic` that a fault has held back, if no other has passed it in time.
    pub(super) fn release(mut self, nic: usize) {
        let now = self.runner.lock(nic).nic().host.now;
        if let Some(frame) = self.ethernet.release(nic, now) {
            self.switch(nic, &frame);
            self.follow_up(&mut Buffers::default());
        }
    }

    /// Returns what the turn has cost.
    pub(super) fn take_turn(mut self, buffers: &mut Buffers, nic: usize, item: WorkItem) -> u32 {
        let Roce { adapter, qps, .. } = self.runner.lock(nic);
        let Some(qp) = qps.at(item.qp_index) else {
            return 0;
        };
        if item.serial == RESPONDER {
            qp.responses.is_scheduled = false;
            self.retry_held(nic, item.qp_index);
            return self.respond(buffers, nic, item.qp_index) + self.follow_up(buffers);
        }
        if self.ethernet.switch.is_congested(nic, qp.next_hop) {
            qp.postpone(PAUSE, adapter);
            return 0;
        }
        let Buffers {
            requests, frame, ..
        } = buffers;
        requests.payloads.by_value = true;
        qp.transmit(requests, adapter);
        qp.next_hop = requests
            .envelopes
            .last()
            .map_or(qp.next_hop, |it| it.route.address.dmac);
        let loss = self.send_all(nic, requests, &requests.envelopes, frame);
        let answer = requests.last_unreliable.map(Response::Ack);
        let cost = requests.clear() + self.follow_up(buffers);
        let Roce { adapter, qps, .. } = self.runner.lock(nic);
        if let Some(qp) = qps.at(item.qp_index) {
            qp.end_turn(
                &Feedback {
                    answer,
                    loss,
                    ..Default::default()
                },
                adapter,
            );
        }
        cost
    }

    /// Sends the requests at `indices` for the direct link, and returns what their answers have cost.
    pub(super) fn send_requests(
        mut self,
        buffers: &mut Buffers,
        nic: usize,
        indices: &[usize],
    ) -> u32 {
        let Buffers {
            requests, frame, ..
        } = buffers;
        let envelopes = indices.iter().map(|&index| &requests.envelopes[index]);
        self.send_all(nic, requests, envelopes, frame);
        self.follow_up(buffers)
    }

    /// Has the QPs that have been given something act on it. Returns what that has cost.
    fn follow_up(&mut self, buffers: &mut Buffers) -> u32 {
        let responders = std::mem::take(&mut self.responders).into_iter();
        let cost = responders.map(|(nic, index)| self.respond(buffers, nic, index));
        let cost = cost.fold(0, u32::saturating_add);
        // A frame that a fault has held back may have been a request.
        for (nic, index) in std::mem::take(&mut self.responders) {
            let Roce { adapter, qps, .. } = self.runner.lock(nic);
            qps.at(index)
                .into_iter()
                .for_each(|qp| qp.plan_responses(Duration::ZERO, adapter));
        }
        for (nic, index) in std::mem::take(&mut self.requesters) {
            let Roce { adapter, qps, .. } = self.runner.lock(nic);
            qps.at(index)
                .into_iter()
                .for_each(|qp| qp.plan_next_turn(false, &mut adapter.nic));
        }
        cost.min(u32::MAX / 4)
    }

    fn respond(
        &mut self,
        Buffers {
            responses, frame, ..
        }: &mut Buffers,
        nic: usize,
        index: u32,
    ) -> u32 {
        let Roce { adapter, qps, .. } = self.runner.lock(nic);
        // Another thread that is sending this QP's responses looks for more before it stops.
        let Some(qp) = qps.at(index).filter(|qp| !qp.responses.are_leaving) else {
            return 0;
        };
        if self
            .ethernet
            .switch
            .is_congested(nic, qp.route(adapter).address.dmac)
        {
            qp.plan_responses(PAUSE, adapter);
            return 0;
        }
        (qp.responses.are_leaving, responses.payloads.by_value) = (true, true);
        qp.respond(Waiter { nic, qp: index }, responses, adapter);
        self.send_all(nic, responses, &responses.envelopes, frame);
        let Roce { adapter, qps, .. } = self.runner.lock(nic);
        if let Some(qp) = qps.at(index) {
            qp.responses.are_leaving = false;
            qp.plan_responses(Duration::ZERO, adapter);
        }
        responses.clear()
    }

    /// Sends `envelopes`, which are of `outbox`. Returns why the first that could not leave did not.
    fn send_all<'e>(
        &mut self,
        from: usize,
        outbox: &Outbox,
        envelopes: impl IntoIterator<Item = &'e Envelope>,
        frame: &mut Vec<u8>,
    ) -> Option<Loss> {
        let mut loss = None;
        for envelope @ Envelope {
            route,
            burst,
            payload,
        } in envelopes
        {
            let Payload::Value(range) = payload else {
                continue;
            };
            if let Some(why) = outbox.cannot_send(envelope) {
                if !route.transport.is_reliable() {
                    failure!(self.runner.lock(from).nic().host, "message dropped: {why}");
                }
                loss.get_or_insert(why);
                continue;
            }
            let (gid, port) = (route.address.dgid, &self.runner.lock(from).adapter.port);
            // A group that the interface has joined can be in the table of GIDs too.
            let is_multicast = ip(gid).is_multicast();
            let is_local = !is_multicast && port.has_gid(gid, route.origin.vlan);
            let loops_back = is_local || is_multicast;
            packet::encode((route, burst), outbox.payloads.get(range), frame, |frame| {
                if is_local {
                    self.ethernet.switch.mirror(frame);
                } else {
                    self.send_frame(from, frame);
                }
                if loops_back && self.runner.topology.connects(from, from) {
                    Frame::parse(frame)
                        .into_iter()
                        .for_each(|frame| self.receive(from, &frame));
                }
            });
        }
        loss
    }

    /// Puts a frame on the Ethernet, past the faults that injection at a guest's RoCE packets.
    fn send_frame(&mut self, from: usize, bytes: &[u8]) {
        let Some(frame) = self
            .ethernet
            .has_faults(from)
            .then(|| Frame::parse(bytes))
            .flatten()
        else {
            return self.switch(from, bytes);
        };
        let nic = self.runner.visit(from).nic_mut();
        let (injection, now) = (nic.faults.inject_at(InjectionPoint::Packet), nic.host.now);
        if let Some(injection) = &injection {
            trace!(nic.host, "fault {}", injection.kind);
        }
        match injection.map(|mut injection| {
            (
                injection.kind,
                usize::from_le_bytes(injection.random_bytes()),
            )
        }) {
            None => self.switch(from, bytes),
            Some((FaultKind::PacketDuplicate, _)) => (0..2).for_each(|_| self.switch(from, bytes)),
            Some((FaultKind::PacketCorrupt, choice)) => self.switch(from, &frame.corrupted(choice)),
            Some((FaultKind::PacketReorder, _)) => {
                return self
                    .ethernet
                    .delay(from, bytes, now)
                    .iter()
                    .for_each(|it| self.switch(from, it));
            }
            Some(_) => return,
        }
        self.ethernet
            .release(from, Duration::MAX)
            .iter()
            .for_each(|it| self.switch(from, it));
    }

    fn switch(&mut self, from: usize, bytes: &[u8]) {
        let (frame, switch) = (Frame::parse(bytes), &self.ethernet.switch);
        if frame.is_some() && !self.runner.topology.connects(from, from) {
            return;
        }
        for to in switch.route(from, bytes) {
            match &frame {
                Some(_) if !self.runner.topology.connects(from, to) => {}
                Some(frame)
                    if to < self.runner.nic_count()
                        && self
                            .runner
                            .lock(to)
                            .adapter
                            .port
                            .takes(&frame.address, frame.origin.vlan) =>
                {
                    self.receive(to, frame)
                }
                _ => switch.deliver(to, bytes),
            }
        }
    }

    fn receive(&mut self, nic: usize, frame: &Frame<'_>) {
        let adapter = &mut self.runner.visit(nic).adapter;
        let envelope = match packet::decode(frame) {
            _ if !adapter.nic.is_online() => return,
            Ok(Packet::Transport(envelope)) => envelope,
            Ok(Packet::CongestionNotification(qp)) => {
                trace!(
                    adapter.nic.host,
                    "qp {qp:?} ignores a congestion notification"
                );
                let length = frame.bytes.len() as u32;
                return adapter
                    .nic
                    .counters
                    .count_frames(Counter::FRAMES_IN, 1, length, false);
            }
            Err(defect) => {
                trace!(adapter.nic.host, "packet dropped: {defect}");
                let counter = match defect {
                    Defect::Malformed(_) => Counter::MALFORMED_PACKETS,
                    Defect::Crc => Counter::ICRC_ERRORS,
                    Defect::Partition => Counter::PKEY_VIOLATIONS,
                };
                return adapter.nic.counters.add(counter, 1);
            }
        };
        let route = &envelope.route;
        if !frame.is_multicast() {
            envelope.count(Counter::FRAMES_IN, &mut adapter.nic);
            return self.deliver(nic, route.destination, &envelope, frame);
        }
        let is_datagram = route.destination.0 == MULTICAST_QPN && route.transport.is_datagram();
        let members = if is_datagram {
            adapter.port.members(route)
        } else {
            Vec::new()
        };
        if !members.is_empty() {
            envelope.count(Counter::FRAMES_IN, &mut adapter.nic);
        }
        members
            .into_iter()
            .for_each(|member| self.deliver(nic, member, &envelope, frame));
    }

    fn deliver(&mut self, nic: usize, number: QpNumber, envelope: &Envelope, frame: &Frame<'_>) {
        let Roce { adapter, qps, .. } = self.runner.lock(nic);
        let is_reliable = envelope.route.transport.is_reliable();
        let loss = match qps.find(number) {
            _ if envelope.exceeds(adapter.port.mtu) => Loss::TOO_LONG,
            Err(_) => Loss::MISSING,
            Ok(qp) => {
                let (place, payloads) = ((nic, qp.index), frame.bytes);
                let arrival = Arrival {
                    envelope,
                    payloads,
                    waiter: Waiter { nic, qp: qp.index },
                };
                let received = match qp.responses.holds_frames() {
                    true => Err(Loss::Rejected(Nak::PageFault)),
                    false => qp.receive(&arrival, &mut self.spans, adapter),
                };
                let list = match envelope.burst {
                    Burst::Request(..) => &mut self.responders,
                    Burst::Response(_) => &mut self.requesters,
                };
                if is_reliable && list.last() != Some(&place) {
                    list.push(place);
                }
                match received {
                    Ok(_) => return,
                    Err(Loss::Rejected(Nak::PageFault))
                        if is_reliable || qp.hold(frame.bytes, adapter) =>
                    {
                        return;
                    }
                    Err(loss) => loss,
                }
            }
        };
        failure!(
            adapter.nic.host,
            "packet for qp {number:?} dropped: {}",
            loss.at_receiver()
        );
        adapter.nic.counters.add(Counter::RX_DROPS, 1);
    }

    /// Gives an unreliable QP the frames again that have waited for its pages.
    fn retry_held(&mut self, nic: usize, index: u32) {
        let Roce { adapter, qps, .. } = self.runner.lock(nic);
        let Some(qp) = qps.at(index) else { return };
        while let Some(held) = qp.responses.held.pop_front() {
            let packet = Frame::parse(&held.frame).as_ref().map(packet::decode);
            let Some(Ok(Packet::Transport(envelope))) = packet else {
                continue;
            };
            let arrival = Arrival {
                envelope: &envelope,
                payloads: &held.frame,
                waiter: Waiter { nic, qp: index },
            };
            match qp.receive(&arrival, &mut self.spans, adapter) {
                Ok(_) => {}
                Err(Loss::Rejected(Nak::PageFault)) if adapter.nic.host.now < held.until => {
                    return qp.responses.held.push_front(held);
                }
                Err(_) => adapter.nic.counters.add(Counter::RX_DROPS, 1),
            }
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Send queues: from the doorbell to the fabric, and from the fabric to the completion.

use super::{Counter, Nic, Request, cq::Sink, request::operation_of};
use crate::{
    error::Failure,
    fabric::{Fabric, Source, Ticket},
    fault::{Kind, Site},
    world::World,
};
use ferry_abi::{
    admin::{Key, QpState, Transport},
    io::{Cqe, Operation, Outcome, Queue, Registration, SendDescriptor},
    ring::Cursor,
};
use std::{collections::BTreeMap, time::Duration};

/// Requests this close together are part of a burst.
const BURST_GAP: Duration = Duration::from_micros(500);

pub(crate) struct SendQueue {
    pub(crate) sink: Sink,
    /// Where the ring is in the descriptor BAR.
    pub(crate) offset: u32,
    /// By serial number, which is the order of posting.
    pub(crate) pending: BTreeMap<u64, Request>,
    cursor: Cursor,
    doorbell: u16,
    /// The id of the last request, and when it was taken up.
    last: Option<(u16, Duration)>,
}

impl SendQueue {
    pub(crate) fn new(sink: Sink, offset: u32, cursor: Cursor) -> Self {
        Self { sink, offset, pending: BTreeMap::new(), cursor, doorbell: 0, last: None }
    }

    pub(crate) fn bytes(&self) -> u32 {
        (self.cursor.depth() * size_of::<SendDescriptor>()) as u32
    }

    pub(crate) fn reset(&mut self) {
        self.cursor.rewind();
        *self = Self::new(self.sink, self.offset, self.cursor);
    }

    /// Whether the poster has other requests outstanding beside request `id`.
    ///
    /// The device completes a request long before the next is posted, so it often cannot see them.
    /// But a poster that has reaped its last request reuses that one's id, and one in a burst cannot.
    fn has_company(&self, id: u16, now: Duration) -> bool {
        !self.pending.is_empty()
            || self.cursor.distance_to(self.doorbell) > 0
            || self.last.is_some_and(|(last, then)| last != id && now - then < BURST_GAP)
    }
}

impl Nic {
    pub(crate) fn ring_send(
        &mut self,
        index: u32,
        doorbell: u16,
        world: &mut World,
        fabric: &mut Fabric,
    ) {
        let Ok(qp) = self.state.qps.get_mut(index) else { return };
        let sq = &mut qp.sq;
        let batch = u32::from(doorbell.wrapping_sub(sq.doorbell));
        if qp.state == QpState::Reset {
            trace!(world, self.index, "qp {:?} ignored a send doorbell: it is in reset", qp.qpn);
        } else if sq.cursor.distance_to(doorbell) + sq.pending.len() > sq.cursor.depth() {
            self.break_qp(index, "its send doorbell overruns the ring", world, fabric);
        } else if (1..batch).contains(&self.config.max_tx_batch) && self.polling.is_none() {
            // Polling cannot tell one doorbell from several.
            self.break_qp(index, "one doorbell has too many requests", world, fabric);
        } else {
            sq.doorbell = doorbell;
            self.take_requests(index, world, fabric);
        }
    }

    /// Copies every descriptor that has been rung out of the ring, in order.
    pub(crate) fn take_requests(&mut self, index: u32, world: &mut World, fabric: &mut Fabric) {
        while let Ok(qp) = self.state.qps.get_mut(index) {
            let sq = &mut qp.sq;
            if qp.state == QpState::Sqd || sq.cursor.distance_to(sq.doorbell) == 0 {
                return;
            }
            let offset = sq.offset as usize + sq.cursor.index() * size_of::<SendDescriptor>();
            sq.cursor.advance();
            let descriptor = self.descriptor(offset);
            match self.start(index, descriptor, world, fabric) {
                Ok(true) => {}
                result => self.complete_send(index, &descriptor, 0, result.map(drop), world),
            }
        }
    }

    /// Starts on a descriptor, and says whether it is now the fabric's to finish.
    fn start(
        &mut self,
        index: u32,
        descriptor: SendDescriptor,
        world: &mut World,
        fabric: &mut Fabric,
    ) -> Result<bool, Failure> {
        let qp = self.state.qps.get(index).map_err(|_| Failure::Flushed)?;
        match qp.state {
            QpState::Rts => {}
            QpState::Error => return Err(Failure::Flushed),
            state => return Err(Failure::State(state)),
        }
        let fault = world.faults.strike(self.index, Site::Request);
        if let Some(fault) = fault.as_ref().filter(|fault| fault.kind == Kind::RequestFail) {
            return Err(Failure::Injected(fault.outcome));
        }

        let (pd, qpn, id) = (qp.pd, qp.qpn, descriptor.id);
        let registration: Registration = zerocopy::transmute!(descriptor.body);
        let key: Key = registration.key;
        let local = match operation_of(&descriptor)? {
            Operation::Register => {
                trace!(world, self.index, "qp {qpn:?} request {id}: {registration:?}");
                self.fast_register(pd, &registration)
            }
            Operation::Invalidate => {
                trace!(world, self.index, "qp {qpn:?} request {id}: Invalidate {key:?}");
                self.invalidate(pd, key)
            }
            operation => {
                let request = self.decode(qp, descriptor, operation)?;
                trace!(world, self.index, "qp {qpn:?} request {id}: {request}");
                self.launch(index, request, fault.map(|fault| fault.delay), world, fabric);
                return Ok(true);
            }
        };
        local.map(|()| false).map_err(|why| Failure::Lkey(key, why))
    }

    fn reorders(&self, request: &Request) -> bool {
        self.config.reorder != 0 && request.packet.transport == Transport::Srd
    }

    fn launch(
        &mut self,
        index: u32,
        mut request: Request,
        delay: Option<Duration>,
        world: &World,
        fabric: &mut Fabric,
    ) {
        let reorders = self.reorders(&request);
        let Ok(qp) = self.state.qps.get_mut(index) else { return };
        let (sq, id) = (&mut qp.sq, request.descriptor.id);
        let ticket = Ticket { source: Source { nic: self.index, qp: index }, serial: self.serial };
        let hold =
            if reorders && sq.has_company(id, world.now) { fabric.hold() } else { Duration::ZERO };
        // In order, a request gets its ticket when the one before it on its path ends.
        if reorders || !sq.pending.values().rev().any(|other| other.shares_path(&request)) {
            fabric.schedule(ticket, world.now, delay.unwrap_or(hold));
        }
        request.twice = request.packet.operation == Operation::Write
            && fabric.is_one_in(self.config.write_twice);
        sq.last = Some((id, world.now));
        request.not_before = world.now + delay.unwrap_or_default();
        sq.pending.insert(self.serial, request);
        self.serial += 1;
    }

    /// The request that a ticket is for, unless it has ended or the NIC has stopped.
    pub(crate) fn request(&self, ticket: Ticket) -> Option<Request> {
        let qp = self.state.qps.get(ticket.source.qp).ok().filter(|_| self.is_working())?;
        qp.sq.pending.get(&ticket.serial).copied()
    }

    /// Stores a request's progress.
    pub(crate) fn keep(&mut self, ticket: Ticket, request: Request) {
        if let Ok(qp) = self.state.qps.get_mut(ticket.source.qp) {
            qp.sq.pending.insert(ticket.serial, request);
        }
    }

    /// The tickets of the pending requests that `pick` wants, given each with its QP's index.
    pub(crate) fn tickets(&self, pick: impl Fn(u32, &Request) -> bool) -> Vec<Ticket> {
        let mut tickets = Vec::new();
        for (index, qp) in self.state.qps.iter() {
            let source = Source { nic: self.index, qp: index };
            let picked = qp.sq.pending.iter().filter(|(_, request)| pick(index, request));
            tickets.extend(picked.map(|(&serial, _)| Ticket { source, serial }));
        }
        tickets
    }

    /// Ends a pending request.
    pub(crate) fn retire(
        &mut self,
        ticket: Ticket,
        result: Result<(), Failure>,
        world: &mut World,
        fabric: &mut Fabric,
    ) {
        let index = ticket.source.qp;
        let Some(request) = self.request(ticket) else { return };
        let reorders = self.reorders(&request);
        let Ok(qp) = self.state.qps.get_mut(index) else { return };
        let pending = &mut qp.sq.pending;
        pending.remove(&ticket.serial);
        if !reorders {
            if let Some((&serial, next)) =
                pending.range(ticket.serial..).find(|(_, next)| next.shares_path(&request))
            {
                let delay = next.not_before.saturating_sub(world.now);
                fabric.schedule(Ticket { serial, ..ticket }, world.now, delay);
            }
        } else if result.is_ok()
            && pending.range(..ticket.serial).any(|(_, older)| older.shares_path(&request))
        {
            self.counters.add(Counter::REORDERED_WRS, 1);
        }
        self.complete_send(index, &request.descriptor, request.packet.length, result, world);
    }

    fn complete_send(
        &mut self,
        index: u32,
        descriptor: &SendDescriptor,
        length: u32,
        result: Result<(), Failure>,
        world: &mut World,
    ) {
        let Ok(qp) = self.state.qps.get(index) else { return };
        let (qpn, sink, id) = (qp.qpn, qp.sq.sink, descriptor.id);
        let operation = SendDescriptor::OPERATION.get(descriptor.control) as u8;
        let kind = match Operation::from_raw(operation) {
            Some(Operation::Send) => Some(Counter::SENDS),
            Some(Operation::Read) => Some(Counter::READS),
            Some(Operation::Write) => Some(Counter::WRITES),
            _ => None,
        };
        self.counters.count_request(kind, result.is_ok().then_some(length));
        let outcome = self.trace_outcome(qpn, "request", id, result, world);
        if outcome != Outcome::Success || descriptor.control & SendDescriptor::SIGNALED != 0 {
            self.write_cqe(sink, Cqe::new(qpn, Queue::Send, id, operation, outcome), world);
        }
    }

    pub(crate) fn trace_outcome(
        &self,
        qpn: ferry_abi::admin::Qpn,
        what: &str,
        id: u16,
        result: Result<(), Failure>,
        world: &mut World,
    ) -> Outcome {
        let outcome = result.map_or_else(Failure::outcome, |()| Outcome::Success);
        match result {
            Ok(()) => trace!(world, self.index, "qp {qpn:?} {what} {id} completed"),
            Err(why) => {
                let code = outcome as u8;
                trace!(
                    world,
                    self.index, "qp {qpn:?} {what} {id} failed, vendor_err {code}: {why}"
                );
            }
        }
        outcome
    }
}

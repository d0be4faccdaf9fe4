// SPDX-License-Identifier: GPL-2.0

//! Send queues: noticing posts, taking requests, retrying and completing them.

use super::{Counter, Failure, Nic, Rebuff, Request, cq::Sink, queue::Queue, states::BITS_24};
use crate::{
    fabric::{Fabric, Source, Ticket},
    fault::{Kind, Site},
    world::World,
};
use ferry_abi::{
    admin::{QpState, UarId},
    roce::{
        UAR_SIZE,
        admin::{QpNumber, Transport},
        event::ObjectEvent,
        io::{Cqe, Operation, SendDescriptor},
        queue::header,
    },
};
use std::{
    sync::atomic::{Ordering, fence},
    time::Duration,
};

/// The count of retries for a receiver that is not ready which means for ever.
const RNR_FOREVER: u8 = 7;
/// The shortest wait for an answer, as on hardware, and the one of a QP that waits for ever.
const LEAST_TIMEOUT: Duration = Duration::from_millis(1);
const PATIENT_TIMEOUT: Duration = Duration::from_millis(50);

pub(super) struct SendQueue {
    pub(super) queue: Queue,
    pub(super) sink: Sink,
    /// Kept from one request to the next, so that none allocates.
    request: Option<Box<Request>>,
    /// `request` has been taken from the ring, and has not ended.
    busy: bool,
    /// The serial number of its ticket. While it has one, posts need no doorbell.
    ticket: Option<u64>,
    idle_since: Option<Duration>,
}

impl SendQueue {
    pub(super) fn new(queue: Queue, sink: Sink) -> Self {
        Self { queue, sink, request: None, busy: false, ticket: None, idle_since: None }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.busy
    }

    /// Drops the request and the ticket, and says whether there was a ticket.
    pub(super) fn abandon(&mut self) -> bool {
        self.busy = false;
        self.ticket.take().is_some()
    }
}

/// Whether requests are taken from the ring in `state`, if only to be flushed.
fn takes_requests(state: QpState) -> bool {
    matches!(state, QpState::Rts | QpState::Sqe | QpState::Error)
}

impl Nic {
    fn send_queue(&mut self, index: u32) -> Option<&mut SendQueue> {
        self.state.roce.qps.get_mut(index).ok()?.send.as_mut()
    }

    pub(crate) fn ring_roce(
        &mut self,
        offset: usize,
        value: u32,
        world: &mut World,
        fabric: &mut Fabric,
    ) {
        let roce = &self.state.roce;
        let is_its = |uar: UarId| usize::from(uar.0) * UAR_SIZE as usize == offset;
        let found =
            roce.find_qp(QpNumber(value)).and_then(|index| Ok((index, roce.qps.get(index)?)));
        match found {
            Ok((index, qp)) if qp.owner.is_some_and(|(_, uar)| is_its(uar)) => {
                if qp.state == QpState::Error {
                    self.flush_receive_queue(index, world);
                }
                self.wake(index, world, fabric);
            }
            _ => trace!(
                world,
                self.index, "ignored doorbell {offset:#x}: its UAR has no QP {value:#x}"
            ),
        }
    }

    fn issue_ticket(&mut self, index: u32) -> Option<Ticket> {
        self.serial += 1;
        let ticket = Ticket { source: Source { nic: self.index, qp: index }, serial: self.serial };
        self.send_queue(index)?.ticket = Some(ticket.serial);
        Some(ticket)
    }

    /// Gives a send queue a turn now, whatever it was waiting for.
    pub(super) fn hurry(&mut self, index: u32, world: &World, fabric: &mut Fabric) {
        if let Some(ticket) = self.issue_ticket(index) {
            fabric.schedule(ticket, world.now, Duration::ZERO);
        }
    }

    /// Gives a send queue a turn, unless it has one coming.
    pub(super) fn wake(&mut self, index: u32, world: &World, fabric: &mut Fabric) {
        let Ok(qp) = self.state.roce.qps.get(index) else { return };
        if let Some(send) = qp.send.as_ref().filter(|send| send.ticket.is_none()) {
            if takes_requests(qp.state) {
                send.queue.set(&self.memory, header::WATCHED, 1);
                self.hurry(index, world, fabric);
            }
        }
    }

    /// Uses up a ticket if it is still valid, and returns the queue's next one.
    pub(crate) fn begin_turn(&mut self, ticket: Ticket) -> Option<Ticket> {
        let valid = self.send_queue(ticket.source.qp)?.ticket == Some(ticket.serial);
        (valid && self.is_working()).then(|| self.issue_ticket(ticket.source.qp))?
    }

    /// Ends a turn that found nothing to do. The queue is watched on for a while, or asks for a doorbell.
    pub(crate) fn rest(&mut self, index: u32, world: &mut World, fabric: &mut Fabric) {
        let (memory, Ok(qp)) = (&self.memory, self.state.roce.qps.get_mut(index)) else { return };
        let Some(send) = &mut qp.send else { return };
        let idle = world.now - *send.idle_since.get_or_insert(world.now);
        if let Some(serial) =
            send.ticket.filter(|_| qp.state == QpState::Rts && idle < world.linger)
        {
            let source = Source { nic: self.index, qp: index };
            return fabric.schedule(Ticket { source, serial }, world.now, World::NEXT_RUN);
        }
        (send.ticket, send.idle_since) = (None, None);
        send.queue.set(memory, header::WATCHED, 0);
        // A poster stores its count and then reads that word, so one of us sees the other's store.
        fence(Ordering::SeqCst);
        if send.queue.posted(memory).is_ok_and(|posted| posted > 0) {
            self.wake(index, world, fabric);
        }
    }

    /// Lends out the request that is under way, or else the next one.
    pub(crate) fn next_request(
        &mut self,
        index: u32,
        world: &mut World,
        fabric: &mut Fabric,
    ) -> Option<Box<Request>> {
        let qp = self.state.roce.qps.get_mut(index).ok()?;
        let (state, send) = (qp.state, qp.send.as_mut()?);
        let mut request = if send.busy {
            send.request.take()?
        } else {
            match send.queue.posted(&self.memory) {
                _ if !takes_requests(state) => return None,
                Ok(0) => return None,
                Ok(_) => self.take_request(index, world)?,
                Err(why) => {
                    self.break_down(index, ObjectEvent::QpFatal, &why, world, fabric);
                    return None;
                }
            }
        };
        if matches!(state, QpState::Sqe | QpState::Error) {
            (request.packet, request.not_before) = (Err(Failure::Flushed), Duration::ZERO);
        }
        if let Ok(Some(packet)) = &mut request.packet {
            let gid = self.state.roce.gids.get(usize::from(packet.address.source_index));
            packet.source_gid = gid.copied().unwrap_or_default();
        }
        Some(request)
    }

    fn take_request(&mut self, index: u32, world: &mut World) -> Option<Box<Request>> {
        let qp = self.state.roce.qps.get_mut(index).ok()?;
        let send = qp.send.as_mut()?;
        let mut request = send.request.take().unwrap_or_default();
        let operation = request.read(&send.queue, &self.memory);
        self.serial += 1;
        (request.tag, request.serial) = (send.queue.count, self.serial);
        (send.busy, send.idle_since) = (true, None);
        send.queue.advance();
        (request.pd, request.qp) = (qp.owner?.0, qp.number);
        (request.done, request.not_before) = (0, Duration::ZERO);
        request.note_progress();
        request.packet =
            operation.and_then(|operation| request.decode(operation, qp, self.config.mtu));
        let (number, tag) = (qp.number, request.tag);
        match (&request.packet, operation) {
            _ if qp.state != QpState::Rts => return Some(request),
            (Ok(Some(packet)), _) => {
                trace!(world, self.index, "qp {number:?} request {tag}: {packet}")
            }
            (Ok(None), Ok(operation)) => {
                trace!(world, self.index, "qp {number:?} request {tag}: {operation:?}")
            }
            _ => {}
        }
        // The kernel's management traffic would make the occasions hard to count.
        if qp.transport != Transport::Gsi {
            match world.faults.strike(self.index, Site::Request) {
                Some(fault) if fault.kind == Kind::RequestFail => {
                    request.packet = Err(Failure::Injected(fault.outcome as u8));
                }
                Some(fault) => request.not_before = world.now + fault.delay,
                None => {}
            }
        }
        Some(request)
    }

    /// Takes back a request that has not ended.
    pub(crate) fn keep_request(&mut self, index: u32, request: Box<Request>) {
        if let Some(send) = self.send_queue(index) {
            send.request = Some(request);
        }
    }

    /// How long a reliable request waits after `why`, unless it has run out of retries.
    pub(crate) fn retry(
        &mut self,
        request: &mut Request,
        why: Rebuff,
        length: u32,
        world: &mut World,
    ) -> Result<Duration, Failure> {
        let roce = &self.state.roce;
        let qp = roce.find_qp(request.qp).and_then(|index| roce.qps.get(index));
        let limits = qp.map_err(|_| Failure::Flushed)?.attributes;
        let retries = &mut request.retries;
        if (retries.unanswered, retries.not_ready) == (0, 0) && !matches!(why, Rebuff::Refused(_)) {
            trace!(world, self.index, "qp {:?} request {} waits: {why}", request.qp, request.tag);
        }
        let wait = match why {
            Rebuff::Refused(failure) => return Err(failure),
            Rebuff::Paging => PATIENT_TIMEOUT,
            Rebuff::NotReady(wait) => {
                if limits.rnr_retry != RNR_FOREVER && retries.not_ready >= limits.rnr_retry {
                    return Err(Failure::NotReady);
                }
                (retries.not_ready, retries.unanswered) = (retries.not_ready.saturating_add(1), 0);
                wait
            }
            Rebuff::Dropped(cause) => {
                self.counters.add(Counter::RETRANSMIT_TIMEOUTS, 1);
                retries.unanswered = retries.unanswered.saturating_add(1);
                if limits.timeout == 0 {
                    PATIENT_TIMEOUT
                } else {
                    // The last try is waited for like the others.
                    if retries.unanswered > limits.retry {
                        self.counters.add(Counter::UNRESPONSIVE, 1);
                        request.packet = Err(Failure::Unanswered(cause));
                    }
                    Duration::from_nanos(4096 << limits.timeout).max(LEAST_TIMEOUT)
                }
            }
        };
        self.count_traffic(Counter::RETRANSMITTED, length);
        Ok(wait)
    }

    /// Takes back a request that has ended, and completes it.
    pub(crate) fn end_request(
        &mut self,
        index: u32,
        request: Box<Request>,
        result: Result<(), Failure>,
        world: &mut World,
        fabric: &mut Fabric,
    ) {
        let Ok(qp) = self.state.roce.qps.get_mut(index) else { return };
        let (number, tag, state) = (qp.number, request.tag, qp.state);
        let packet = request.packet.ok().flatten().filter(|_| result.is_ok());
        let (length, packets) = packet.map_or((0, 0), |packet| (packet.length, packet.packets));
        qp.attributes.sq_psn = (qp.attributes.sq_psn + packets) & BITS_24;
        let (operation, signaled) =
            (request.descriptor.operation, request.has(SendDescriptor::SIGNALED));
        let (reliable, Some(send)) = (qp.transport.is_reliable(), &mut qp.send) else { return };
        let sink = send.sink;
        (send.request, send.busy) = (Some(request), false);
        match result {
            Ok(()) => {
                send.queue.set(&self.memory, header::SUCCEEDED, tag.wrapping_add(1));
                trace!(world, self.index, "qp {number:?} request {tag} completed");
            }
            Err(why) => trace!(world, self.index, "qp {number:?} request {tag} failed: {why}"),
        }
        let kind = match Operation::from_raw(operation) {
            Some(Operation::Send) => Some(Counter::SENDS),
            Some(Operation::Read) => Some(Counter::READS),
            Some(Operation::Write) => Some(Counter::WRITES),
            _ => None,
        };
        self.counters.count_request(kind, result.is_ok().then_some(length));
        // The state comes first, so that whoever sees the completion sees it too.
        if result.is_err() && matches!(state, QpState::Rts | QpState::Sqd) {
            self.publish_state(index, if reliable { QpState::Error } else { QpState::Sqe });
        }
        let status = result.map_or_else(Failure::status, |()| 0);
        let entry = Cqe { status, operation, tag, length, qp: number, ..Default::default() };
        if (signaled || status != 0) && !self.complete(sink, entry, false, world) {
            self.break_down(index, ObjectEvent::QpFatal, &"its CQ is broken", world, fabric);
        } else if result.is_err() && matches!(state, QpState::Rts | QpState::Sqd) {
            self.enter_state(
                index,
                if reliable { QpState::Error } else { QpState::Sqe },
                world,
                fabric,
            );
        } else if state == QpState::Sqd {
            self.note_drained(index);
        }
    }

    fn publish_state(&self, index: u32, state: QpState) {
        if let Ok(Some(send)) = self.state.roce.qps.get(index).map(|qp| &qp.send) {
            send.queue.set(&self.memory, header::STATE, state as u32);
        }
    }

    /// Flushes the requests that a QP in the error state has now.
    pub(super) fn flush_requests(&mut self, index: u32, world: &mut World, fabric: &mut Fabric) {
        for _ in 0..=self.send_queue(index).map_or(0, |send| send.queue.shape.depth) {
            let Some(request) = self.next_request(index, world, fabric) else { return };
            self.end_request(index, request, Err(Failure::Flushed), world, fabric);
        }
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Does the requester's I/O: from the send ring to bursts, and from responses to completions.

use super::{Loss, Purpose, Qp};
use crate::{
    check::WrHandle,
    fault::{FaultKind, InjectionPoint},
    link::Payload,
    memory::{DmaGrant, DmaRange, GuestMemory},
    nic::{Counter, NEXT_RUN, Nic, WorkItem},
    roce::{
        adapter::Adapter,
        cq::{Origin, Sink},
        envelope::{Arrival, Envelope, Outbox, Route},
        failure::Failure,
        mw::User,
        paging::{Role, Waiter},
        queue::Queue,
        transport::{Burst, Limits, Nak, Placement, Requester, Response, Transmission},
        work::{Staged, Task, Work, list_buffers},
    },
};
use ferry_abi::{
    admin::{PdId, QpState, UarId},
    roce::{
        access,
        admin::QpType,
        event::ObjectEvent,
        io::{Cqe, SendWqe, WqeOpcode},
        queue::header,
    },
};
use std::{
    collections::VecDeque,
    sync::atomic::{Ordering, fence},
    time::Duration,
};

/// The most lists of buffers that a NIC keeps for later requests.
const SPARE_LISTS: usize = 256;

/// What the link has to say of a turn's bursts.
#[derive(Default)]
pub(in crate::roce) struct Feedback {
    /// In place of the peer of an unreliable QP.
    pub(in crate::roce) answer: Option<Response>,
    /// The first burst that was not taken.
    pub(in crate::roce) loss: Option<Loss>,
    /// A lease was revoked, so that burst and those after it have not been sent.
    pub(in crate::roce) revoked: bool,
    pub(in crate::roce) peer_has_more: bool,
}

pub(in crate::roce) struct SendQueue {
    pub(in crate::roce) queue: Queue,
    pub(in crate::roce) sink: Sink,
    pub(in crate::roce) pd: PdId,
    pub(in crate::roce) uar: UarId,
    /// The NIC that its last turn reached, and so the first to ask for an address.
    pub(in crate::roce) last_peer: usize,
    pub(super) requester: Requester,
    /// One for each of the requester's messages.
    pub(super) in_flight: VecDeque<Work>,
    /// How many of its requests the checker has counted.
    pub(super) checked: u64,
    staged: Option<Staged>,
    /// When its item is due, if it has one.
    due: Option<Duration>,
    is_watched: bool,
    last_work: Duration,
    /// A page fault has been answered since its turn began.
    has_page: bool,
    /// For the trace: the request that waits, and why it last got no answer.
    waiting: Option<u32>,
    silence: &'static str,
}

impl SendQueue {
    pub(in crate::roce) fn new(queue: Queue, sink: Sink, pd: PdId, uar: UarId) -> Self {
        Self {
            queue,
            sink,
            pd,
            uar,
            last_peer: 0,
            requester: Requester::default(),
            in_flight: VecDeque::new(),
            checked: 0,
            staged: None,
            due: None,
            is_watched: false,
            last_work: Duration::ZERO,
            has_page: false,
            waiting: None,
            silence: "the request or its answer was lost",
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.staged.is_some() || !self.in_flight.is_empty()
    }

    pub(super) fn abandon(&mut self, qp: u32, nic: &mut Nic) {
        (self.requester, self.in_flight, self.staged) = Default::default();
        if self.due.take().is_some() {
            nic.scheduler.cancel(qp);
        }
    }

    /// Tells posters whether they can do without a doorbell. The checker wants one for each post.
    pub(super) fn watch(&mut self, is_watched: bool, nic: &Nic) {
        let is_watched = is_watched && nic.checker.is_none();
        if std::mem::replace(&mut self.is_watched, is_watched) != is_watched {
            self.queue
                .set(&nic.host.memory, header::DEVICE_POLLING, is_watched.into());
        }
    }

    /// Makes sure of a turn by `due`.
    fn schedule(&mut self, qp: u32, due: Duration, nic: &mut Nic) {
        let (item, now) = (
            WorkItem {
                qp_index: qp,
                serial: 0,
            },
            nic.host.now,
        );
        let due = due.max(now);
        if self.due.is_none_or(|later| due < later) {
            self.due
                .replace(due)
                .into_iter()
                .for_each(|later| nic.scheduler.unschedule(item, later));
            nic.scheduler.schedule(item, now, due - now);
        }
    }

    /// When the staged request can be begun, unless it waits for others to end.
    fn staged_due(&self, limits: &Limits) -> Option<Duration> {
        let staged = self.staged.as_ref()?;
        // What does not go to the peer ends at once, and completions come in order.
        let is_valid_transition = match staged.task {
            Ok(Task::Transmit(_)) => self.requester.wants_more(limits),
            _ => self.requester.is_idle(),
        };
        is_valid_transition.then_some(staged.not_before)
    }

    fn has_posts(&self, memory: &GuestMemory) -> bool {
        self.queue.posted(memory).is_ok_and(|posted| posted > 0)
    }
}

impl Qp {
    pub(super) fn is_flushing(&self) -> bool {
        matches!(self.state, QpState::Sqe | QpState::Error)
    }

    /// Gives its send queue a turn now, if requests are taken from the ring in its state.
    pub(super) fn wake(&mut self, Adapter { nic, .. }: &mut Adapter) {
        let takes_requests = self.state == QpState::Rts || self.is_flushing();
        if let Some(send) = self.send.as_mut().filter(|_| takes_requests) {
            send.watch(true, nic);
            send.schedule(self.index, nic.host.now, nic);
        }
    }

    /// A page fault that its requester may be waiting for has been answered.
    pub(in crate::roce) fn resume(&mut self, Adapter { nic, .. }: &mut Adapter) {
        if let Some(send) = self.send.as_mut().filter(|send| send.is_busy()) {
            send.has_page = true;
            send.requester.resume();
            send.schedule(self.index, nic.host.now, nic);
        }
    }

    /// Gives up its turn for a later one.
    pub(in crate::roce) fn postpone(&mut self, delay: Duration, Adapter { nic, .. }: &mut Adapter) {
        if let Some(send) = &mut self.send {
            send.due = None;
            send.schedule(self.index, nic.host.now + delay, nic);
        }
    }

    /// Begins a turn by putting out bursts. Returns the way to the responder, if that owes answers.
    pub(in crate::roce) fn transmit(
        &mut self,
        outbox: &mut Outbox,
        adapter: &mut Adapter,
    ) -> Option<Route> {
        let send = self.send.as_mut()?;
        (send.due, send.has_page, outbox.mtu) = (None, false, adapter.port.mtu);
        send.requester.resume_if_due(adapter.nic.host.now);
        if self.is_flushing() {
            self.flush_sends(adapter);
        }
        while let Some(room) = outbox.room() {
            match self.send.as_ref()?.requester.poll(&self.limits, room) {
                Some(transmission) => self.emit(&transmission, outbox, adapter),
                None => match self.begin_request(outbox, adapter) {
                    Some(()) => {}
                    None => break,
                },
            }
        }
        let is_waiting = self.limits.reliable && self.send.as_ref()?.requester.is_waiting();
        is_waiting.then(|| self.route(adapter))
    }

    fn emit(&mut self, transmission: &Transmission, outbox: &mut Outbox, adapter: &mut Adapter) {
        let Transmission {
            index,
            offset,
            extent,
            message,
            is_repeat,
        } = *transmission;
        let (qp, Some(send), nic) = (self.number.0, &mut self.send, &mut adapter.nic) else {
            return;
        };
        let (work, memory) = (&send.in_flight[index], &nic.host.memory);
        let id = WrHandle {
            qp_num: qp,
            serial: work.tag.into(),
        };
        let (spans, payloads, part) = (
            &mut outbox.spans,
            &mut outbox.payloads,
            (offset, extent.length, work.length),
        );
        // Buffers are looked up anew for each burst, since a region may go while a request waits.
        let payload = match work.inline() {
            // Those of a read or an atomic operation are looked at when the response comes.
            _ if !message.operation.sends_data() => Ok(Payload::EMPTY),
            Some(bytes) => Ok(payloads.push(&bytes[offset as usize..][..extent.length as usize])),
            None => list_buffers((send.pd, &nic.mrs), &work.body, 0, part, spans).and_then(|()| {
                nic.checker
                    .iter()
                    .for_each(|checker| checker.check_buffer_unchanged(id, offset, spans, memory));
                // A datagram's receive is taken and completed in one step, since any QP may send to it.
                Ok(if self.transport.is_datagram() {
                    payloads.read(memory, spans)?
                } else {
                    payloads.gather(memory, spans)?
                })
            }),
        };
        let payload = match payload {
            Ok(payload) => payload,
            Err(why) => return self.fail_locally(index, why, adapter),
        };
        nic.checker
            .iter()
            .for_each(|checker| checker.on_packet_sent(id, extent.psn.get()));
        let to = work.destination(self.transport, &self.attributes);
        send.requester
            .transmitted(transmission, &self.limits, nic.host.now);
        nic.counters.count_traffic(Counter::TX, extent.length);
        if is_repeat {
            nic.counters
                .count_traffic(Counter::RETRANSMITTED, extent.length);
        }
        if self.transport == QpType::Ud && nic.faults.inject_at(InjectionPoint::Datagram).is_some()
        {
            failure!(nic.host, "message dropped: a fault was injected");
            return outbox.skip(extent.psn);
        }
        let origin = adapter.port.source(to.av.sgid_index);
        let (address, destination, qkey) = (to.av, to.remote_qpn, to.remote_qkey);
        let route = Route {
            transport: self.transport,
            origin,
            address,
            destination,
            source: self.number,
            qkey,
            msn: 0,
        };
        outbox.push(
            Envelope {
                route,
                burst: Burst::Request(extent, message),
                payload,
            },
            nic,
        );
    }

    /// A request's own buffers cannot be used. If that is for want of a page, it waits.
    fn fail_locally(&mut self, index: usize, why: Failure, adapter: &mut Adapter) {
        let (
            Some(send),
            Adapter {
                nic,
                page_faults,
                notices,
                ..
            },
        ) = (&mut self.send, adapter)
        else {
            return;
        };
        let (slot, waiter) = (
            (self.index, Role::Requester),
            Waiter {
                nic: nic.host.index,
                qp: self.index,
            },
        );
        match why {
            Failure::Lkey(_, why) if page_faults.awaits(why, slot, waiter, nic, notices) => {
                send.requester.await_page(nic.host.now)
            }
            _ => send.requester.fail(index, why),
        }
    }

    /// Copies the next descriptor out of the ring.
    fn take_work(&mut self, adapter: &mut Adapter) -> Option<(Work, Result<WqeOpcode, Failure>)> {
        let posted = self.send.as_ref()?.queue.posted(&adapter.nic.host.memory);
        // Its doorbell may be yet to come.
        self.check_posts(adapter);
        let (send, host) = (self.send.as_mut()?, &adapter.nic.host);
        match posted {
            Ok(0) => None,
            Ok(_) => {
                let mut work = Work::new(
                    send.queue.count,
                    adapter.spare_lists.pop().unwrap_or_default(),
                );
                let operation = work.read(&send.queue, &host.memory);
                send.queue.advance();
                Some((work, operation))
            }
            Err(why) => {
                self.fail(ObjectEvent::QpFatal, &why, adapter);
                None
            }
        }
    }

    fn stage(&mut self, adapter: &mut Adapter) -> Option<Staged> {
        let (mut work, operation) = self.take_work(adapter)?;
        let (nic, number, tag) = (&mut adapter.nic, self.number, work.tag);
        let mut task = operation.and_then(|it| work.decode(it, self.transport, adapter.port.mtu));
        if let Ok(task) = &task {
            trace!(
                nic.host,
                "qp {number:?} request {tag}: {}",
                work.describe(task, self.transport, &self.attributes)
            );
        }
        let mut not_before = Duration::ZERO;
        // The kernel's management traffic would make the occasions hard to count.
        match (self.transport != QpType::Gsi)
            .then(|| nic.faults.inject_at(InjectionPoint::SendWr))
            .flatten()
        {
            Some(injection) if injection.kind == FaultKind::RequestFail => {
                task = Err(Failure::Injected(injection.status as u8))
            }
            Some(injection) => not_before = nic.host.now + injection.delay,
            None => {}
        }
        Some(Staged {
            work,
            task,
            not_before,
        })
    }

    fn can_take(&self) -> bool {
        let has_room =
            |send: &SendQueue| send.staged.is_none() && send.requester.wants_more(&self.limits);
        self.is_flushing()
            || (self.state == QpState::Rts && self.send.as_ref().is_some_and(has_room))
    }

    /// Hands the next request to the requester, or ends it if it does not go to the peer.
    fn begin_request(&mut self, outbox: &mut Outbox, adapter: &mut Adapter) -> Option<()> {
        if self.state == QpState::Rts && self.can_take() {
            let staged = self.stage(adapter)?;
            self.send.as_mut()?.staged = Some(staged);
        }
        let send = self.send.as_mut()?;
        send.staged_due(&self.limits)
            .filter(|&due| due <= adapter.nic.host.now)?;
        if let Some((checker, staged)) = adapter.nic.checker.as_ref().zip(send.staged.as_mut()) {
            let (id, now) = (
                WrHandle {
                    qp_num: self.number.0,
                    serial: staged.work.tag.into(),
                },
                adapter.nic.host.now,
            );
            if let Some(left) = checker.remaining_hold(id, now) {
                staged.not_before = now + left;
                return None;
            }
        }
        let (Staged { work, task, .. }, user) = (
            send.staged.take()?,
            User {
                pd: send.pd,
                qp: self.number,
            },
        );
        let result = match task {
            Ok(Task::Transmit(message)) => {
                send.requester.push(message, &self.limits);
                send.in_flight.push_back(work);
                return Some(());
            }
            Ok(Task::Local(operation)) => {
                work.run_locally(operation, user, &mut adapter.mws, &mut adapter.nic)
            }
            Err(why) => Err(why),
        };
        outbox.charge_request();
        self.end_request(work, result, adapter);
        Some(())
    }

    pub(super) fn receive_response(
        &mut self,
        response: &Response,
        arrival: &Arrival<'_>,
        spans: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Option<(DmaGrant, Purpose)> {
        let (send, nic) = (self.send.as_mut()?, &adapter.nic);
        if let Some(placement) = send.requester.receive(response, &self.limits, nic.host.now) {
            let (work, memory) = (&send.in_flight[placement.index], &nic.host.memory);
            let part = (placement.offset, placement.length, work.length);
            let placed = list_buffers(
                (send.pd, &nic.mrs),
                &work.body,
                access::LOCAL_WRITE,
                part,
                spans,
            )
            .and_then(|()| {
                Ok(match (response, &arrival.envelope.payload) {
                    (Response::Atomic(_, old), _) => {
                        memory.scatter(&old.to_le_bytes(), spans).map(|()| None)
                    }
                    (_, Payload::Value(range)) => memory
                        .scatter(&arrival.payloads[range.clone()], spans)
                        .map(|()| None),
                    (_, Payload::Reference(_)) => memory
                        .grant(spans, crate::memory::DmaDirection::Write)
                        .map(Some),
                }?)
            });
            match placed {
                Ok(Some(target)) => return Some((target, Purpose::Response(placement))),
                Ok(None) => self.finish_response(&placement, true, adapter),
                Err(why) => {
                    send.requester.rewind();
                    self.fail_locally(placement.index, why, adapter);
                }
            }
        }
        self.complete_requests(adapter);
        None
    }

    pub(super) fn finish_response(
        &mut self,
        placement: &Placement,
        copied: bool,
        adapter: &mut Adapter,
    ) {
        let Some(send) = &mut self.send else { return };
        if copied {
            adapter
                .nic
                .counters
                .count_traffic(Counter::RX, placement.length);
            send.requester
                .placed(placement, &self.limits, adapter.nic.host.now);
        } else {
            send.requester.rewind();
        }
        self.complete_requests(adapter);
    }

    pub(in crate::roce) fn end_turn(&mut self, feedback: &Feedback, adapter: &mut Adapter) {
        let (Some(send), nic) = (&mut self.send, &mut adapter.nic) else {
            return;
        };
        let now = nic.host.now;
        if let Some(answer) = &feedback.answer {
            send.requester.receive(answer, &self.limits, now);
        }
        if feedback.revoked {
            send.requester.rewind();
        }
        if send.has_page {
            send.requester.resume();
        }
        if let Some((loss, work)) = feedback
            .loss
            .zip(send.in_flight.front())
            .filter(|_| self.limits.reliable)
        {
            if let Loss::Dropped(why) = loss {
                send.silence = why;
            }
            if send.waiting.replace(work.tag) != Some(work.tag)
                && !matches!(loss, Loss::Rejected(Nak::PageFault))
            {
                trace!(
                    nic.host,
                    "qp {:?} request {} waits: {loss}", self.number, work.tag
                );
            }
        }
        if !nic.is_working() {
            return send.schedule(self.index, now, nic);
        }
        // Only here, so that a turn that comes late is not taken for a peer that is.
        if !feedback.peer_has_more && send.requester.time_out(&self.limits, now, send.silence) {
            nic.counters.add(Counter::RETRANSMIT_TIMEOUTS, 1);
        }
        self.complete_requests(adapter);
        self.plan_next_turn(feedback.peer_has_more, &mut adapter.nic);
    }

    /// With nothing to do, the queue is watched on for a while, or asks for a doorbell.
    pub(in crate::roce) fn plan_next_turn(&mut self, is_due: bool, nic: &mut Nic) {
        let (can_take, Some(send)) = (self.can_take(), &mut self.send) else {
            return;
        };
        let (now, memory) = (nic.host.now, &nic.host.memory);
        let mut due = send
            .requester
            .deadline()
            .into_iter()
            .chain(send.staged_due(&self.limits))
            .min();
        if is_due
            || send.requester.poll(&self.limits, 0).is_some()
            || (can_take && send.has_posts(memory))
        {
            due = Some(now);
        } else if can_take
            && self.state == QpState::Rts
            && now - send.last_work < nic.busy_poll_time
        {
            due = Some(now + NEXT_RUN);
        } else if can_take || due.is_none() {
            send.watch(false, nic);
            // A poster stores its count and then reads that word, so one of us sees the other's store.
            fence(Ordering::SeqCst);
            due = if can_take && send.has_posts(memory) {
                Some(now)
            } else {
                due
            };
        }
        if let Some(due) = due {
            if due <= now + NEXT_RUN {
                send.watch(true, nic);
            }
            send.schedule(self.index, due, nic);
        }
    }

    fn complete_requests(&mut self, adapter: &mut Adapter) {
        while let Some(send) = &mut self.send {
            let Some(result) = send.requester.complete() else {
                return;
            };
            let Some(work) = send.in_flight.pop_front() else {
                return;
            };
            self.end_request(work, result, adapter);
        }
    }

    fn end_request(&mut self, work: Work, result: Result<(), Failure>, adapter: &mut Adapter) {
        let (
            Some(send),
            Adapter {
                nic,
                cqs,
                notices,
                spare_lists,
                ..
            },
        ) = (&mut self.send, &mut *adapter)
        else {
            return;
        };
        let (qp, tag, operation) = (self.number, work.tag, work.descriptor.opcode);
        send.last_work = nic.host.now;
        match result {
            Ok(()) => {
                send.queue
                    .set(&nic.host.memory, header::SUCCEEDED, tag.wrapping_add(1));
                trace!(nic.host, "qp {qp:?} request {tag} completed");
            }
            Err(why @ Failure::Flushed) => {
                trace!(nic.host, "qp {qp:?} request {tag} failed: {why}")
            }
            Err(why) => failure!(nic.host, "qp {qp:?} request {tag} failed: {why}"),
        }
        let kind = match WqeOpcode::from_raw(operation) {
            Some(WqeOpcode::Send) => Some(Counter::SENDS),
            Some(WqeOpcode::RdmaRead) => Some(Counter::READS),
            Some(WqeOpcode::RdmaWrite) => Some(Counter::WRITES),
            _ => None,
        };
        let (status, length) = result.map_or_else(|why| (why.status(), 0), |()| (0, work.length));
        match result {
            Ok(()) => nic.counters.count_successful_wr(kind, length),
            Err(_) => nic.counters.count_failed_wr(kind),
        }
        nic.counters.add(
            Counter::UNRESPONSIVE,
            matches!(result, Err(Failure::Unanswered(_))).into(),
        );
        let stops = result.is_err() && matches!(self.state, QpState::Rts | QpState::Sqd);
        let next = if self.limits.reliable {
            QpState::Error
        } else {
            QpState::Sqe
        };
        if stops {
            // The state comes first, so that whoever sees the completion sees it too.
            send.queue
                .set(&nic.host.memory, header::QP_STATE, next as u32);
        }
        let entry = Cqe {
            status,
            opcode: operation,
            tag,
            byte_len: length,
            qp_num: qp,
            ..Default::default()
        };
        let is_lost = (work.has(SendWqe::SIGNALED) || status != 0)
            && !cqs.complete(send.sink, entry, Origin::Request, nic, notices);
        nic.checker.iter().for_each(|checker| {
            checker.on_completion(WrHandle {
                qp_num: qp.0,
                serial: tag.into(),
            })
        });
        if spare_lists.len() < SPARE_LISTS {
            spare_lists.push(work.body);
        }
        if is_lost {
            self.fail(ObjectEvent::QpFatal, &Failure::BrokenCq, adapter);
        } else if stops {
            self.enter(next, adapter);
        } else {
            self.note_drained(adapter);
        }
    }

    /// Flushes the requests that it has now.
    pub(super) fn flush_sends(&mut self, adapter: &mut Adapter) {
        let Some(send) = &mut self.send else { return };
        send.requester = Requester::new(send.requester.psn());
        send.in_flight
            .extend(send.staged.take().map(|staged| staged.work));
        for _ in 0..send.in_flight.len() + send.queue.shape.depth as usize {
            let begun = self
                .send
                .as_mut()
                .and_then(|send| send.in_flight.pop_front());
            let Some(work) = begun.or_else(|| Some(self.take_work(adapter)?.0)) else {
                return;
            };
            self.end_request(work, Err(Failure::Flushed), adapter);
        }
    }
}

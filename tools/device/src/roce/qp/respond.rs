// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Does the responder's I/O: what peers may do to this NIC's receives and memory.

use super::{Loss, Purpose, Qp, count_nak};
use crate::{
    check::{NO_RECEIVE, SHORT_RECEIVE},
    error::KeyError,
    fault::InjectionPoint,
    link::Payload,
    memory::{DmaFault, DmaGrant, DmaRange},
    nic::Counter,
    roce::{
        adapter::Adapter,
        envelope::{Arrival, Envelope, Outbox, Route},
        failure::Failure,
        mw::User,
        packet,
        paging::{Role, Waiter},
        receives::Source,
        transport::{ATOMIC_SIZE, Burst, Extent, Message, Nak, Response, Step},
        work::list_buffers,
    },
};
use ferry_abi::{
    Split64,
    admin::{Key, QpState},
    roce::{
        GSI_QPN, access,
        event::ObjectEvent,
        io::{Cqe, GRH_SIZE, SendWqe, Sge, WqeOpcode},
    },
};
use std::cmp::Ordering;

/// How a QP's own program learns of an error, if not by the event that suits the NAK.
#[derive(Clone, Copy)]
pub(super) enum Report {
    /// The receive that the QP holds fails.
    Receive(Failure),
    Fatal(Failure),
}

/// What each side is told of a step that is not carried out.
struct Rejection(Nak, Option<Report>);

impl From<Failure> for Rejection {
    fn from(why: Failure) -> Self {
        Self(Nak::Error(why), None)
    }
}

impl From<DmaFault> for Rejection {
    fn from(why: DmaFault) -> Self {
        Self::fatal(why.into())
    }
}

impl Rejection {
    fn fatal(why: Failure) -> Self {
        Self(Nak::Error(Failure::BadReceive), Some(Report::Fatal(why)))
    }

    fn of_receive(why: Failure) -> Self {
        let told = match why {
            Failure::TooLong(..) => Failure::Invalid("it is longer than the receive"),
            Failure::Management(key, why) | Failure::Access(key, why) => Failure::Rkey(key, why),
            _ => Failure::BadReceive,
        };
        Self(Nak::Error(told), Some(Report::Receive(why)))
    }
}

/// The permissions that a request needs, of the QP and of the region.
fn needs(message: &Message) -> Result<u8, Failure> {
    const FLUSHES: u8 = access::FLUSH_GLOBAL | access::FLUSH_PERSISTENT;
    let aligned = message.remote.remote_addr % u64::from(ATOMIC_SIZE) == 0;
    match message.operation {
        WqeOpcode::RdmaWrite => Ok(access::REMOTE_WRITE),
        WqeOpcode::RdmaRead => Ok(access::REMOTE_READ),
        WqeOpcode::AtomicWrite if aligned => Ok(access::REMOTE_WRITE),
        operation if operation.is_atomic() && aligned => Ok(access::REMOTE_ATOMIC),
        WqeOpcode::Flush => u8::try_from(message.remote.placement_type)
            .ok()
            .filter(|&kinds| kinds != 0 && kinds & !FLUSHES == 0)
            .ok_or(Failure::Invalid("there is no such kind of flush")),
        _ => Err(Failure::Invalid("the address is not aligned")),
    }
}

/// Checks all of a request's remote range, and lists the part of it that a step touches.
fn list_remote(
    step: &Step,
    user: User,
    needed: u8,
    spans: &mut Vec<DmaRange>,
    adapter: &Adapter,
) -> Result<(), KeyError> {
    let (
        Message {
            operation,
            length,
            remote,
            ..
        },
        mrs,
    ) = (step.message, &adapter.nic.mrs);
    spans.clear();
    let (length, part) = match operation {
        WqeOpcode::Flush if remote.whole_mr != 0 => {
            return adapter.mws.allows(user, remote.rkey, needed, mrs);
        }
        WqeOpcode::Flush => (remote.operand.try_into().unwrap_or(u32::MAX), 0),
        WqeOpcode::RdmaRead | WqeOpcode::RdmaWrite => (length, step.extent.length),
        _ => (ATOMIC_SIZE, ATOMIC_SIZE),
    };
    let range = Sge {
        length,
        key: remote.rkey,
        addr: Split64::new(remote.remote_addr),
    };
    let (range, needed) = adapter.mws.resolve(user, range, needed, mrs)?;
    mrs.translate(user.pd, &range, needed, step.offset, part, spans)
}

fn completes_receive(step: &Step) -> bool {
    let message = &step.message;
    step.extent.last && (message.operation == WqeOpcode::Send || message.has(SendWqe::WITH_IMM))
}

fn headroom(route: &Route) -> u32 {
    if route.transport.is_datagram() {
        GRH_SIZE as u32
    } else {
        0
    }
}

fn completion_of(
    &Step {
        message,
        offset,
        extent,
    }: &Step,
    route: &Route,
) -> Cqe {
    let datagram = route.transport.is_datagram();
    let flags = [
        (message.has(SendWqe::WITH_IMM), Cqe::WITH_IMM),
        (message.has(SendWqe::WITH_INV), Cqe::WITH_INV),
        (datagram, Cqe::GRH),
        (datagram && route.is_ipv4(), Cqe::IPV4),
    ];
    Cqe {
        flags: flags
            .into_iter()
            .fold(0, |all, (set, flag)| if set { all | flag } else { all }),
        opcode: message.operation as u8,
        sl: route.priority(),
        byte_len: headroom(route) + offset + extent.length,
        imm_data: message.immediate,
        src_qp: route.source,
        vlan_id: route
            .origin
            .vlan
            .filter(|_| datagram)
            .map_or(0, |vlan| vlan.get()),
        ..Default::default()
    }
}

impl Qp {
    pub(super) fn receive_request(
        &mut self,
        extent: &Extent,
        message: &Message,
        arrival: &Arrival<'_>,
        spans: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Result<Option<(DmaGrant, Purpose)>, Loss> {
        let is_first = !std::mem::replace(&mut self.established, true);
        if is_first && self.state == QpState::Rtr && !self.transport.is_datagram() {
            adapter.notices.notify(ObjectEvent::CommEst, self.number.0);
        }
        match self.responder.place_of(extent.psn) {
            Ordering::Less if self.limits.reliable => adapter
                .nic
                .counters
                .add(Counter::DUPLICATE_REQUESTS, extent.packets()),
            Ordering::Greater if self.limits.reliable => adapter
                .nic
                .counters
                .add(Counter::OUT_OF_SEQUENCE, extent.packets()),
            _ => {}
        }
        let admitted = self.responder.admit(extent, message, &self.limits);
        let Some(step) = admitted.map_err(Loss::Dropped)? else {
            return Ok(None);
        };
        let placed = self.locate(&step, arrival, spans, adapter).and_then(|()| {
            let (memory, word) = (
                &adapter.nic.host.memory,
                spans.first().map_or(0, |it| it.address),
            );
            let update = || memory.update(word, |old| step.message.apply(old));
            let old = match (step.message.operation, &arrival.envelope.payload) {
                (operation, _) if operation.is_atomic() => Some(update()?),
                (WqeOpcode::AtomicWrite, _) => update().map(|_| None)?,
                // A flush has none, and every earlier write is in memory already.
                (_, Payload::Value(range)) => memory
                    .scatter(&arrival.payloads[range.clone()], spans)
                    .map(|()| None)?,
                (_, Payload::Reference(_)) => {
                    return Ok((
                        Some(memory.grant(spans, crate::memory::DmaDirection::Write)?),
                        None,
                    ));
                }
            };
            Ok((None, old))
        });
        match placed {
            Ok((Some(target), _)) => Ok(Some((target, Purpose::Request(step)))),
            Ok((None, old)) => self
                .conclude(&step, &arrival.envelope.route, old, adapter)
                .map(|()| None),
            Err(rejection) => Err(self.reject(rejection, adapter)),
        }
    }

    fn reject(&mut self, Rejection(nak, report): Rejection, adapter: &mut Adapter) -> Loss {
        self.responder.reject(nak, &self.limits);
        match report {
            _ if self.limits.reliable => self.report = report,
            Some(report) => self.make_report(report, adapter),
            None => {}
        }
        Loss::Rejected(nak)
    }

    fn make_report(&mut self, report: Report, adapter: &mut Adapter) {
        match report {
            Report::Fatal(why) => self.fail(ObjectEvent::QpFatal, &why, adapter),
            Report::Receive(why) if !self.receives.fail(why, adapter) => {
                self.fail(ObjectEvent::QpFatal, &Failure::BrokenCq, adapter)
            }
            // Anyone can send a datagram that is too long, so that must not end the QP.
            Report::Receive(Failure::TooLong(..)) if self.transport.is_datagram() => {}
            Report::Receive(_) => self.enter(QpState::Error, adapter),
        }
    }

    /// Who a request's keys are checked for.
    fn user(&self, message: &Message, adapter: &mut Adapter) -> Result<User, Failure> {
        let pd = match (&self.send, &self.receives.source) {
            (Some(send), _) => Some(send.pd),
            (None, &Source::Xrc(own)) => (adapter.srqs.find(message.remote.remote_srqn).ok())
                .filter(|srq| srq.xrc.is_some_and(|(xrcd, _)| xrcd == own))
                .map(|srq| srq.pd),
            _ => None,
        };
        Ok(User {
            pd: pd.ok_or(Failure::Invalid("its XRC domain has no such SRQ"))?,
            qp: self.number,
        })
    }

    fn awaits_page(&self, why: KeyError, waiter: Waiter, adapter: &mut Adapter) -> bool {
        let Adapter {
            nic,
            page_faults,
            notices,
            ..
        } = adapter;
        page_faults.awaits(why, (self.index, Role::Responder), waiter, nic, notices)
    }

    /// Lists the memory that a step of anything but a send names by its rkey.
    fn locate_remote(
        &mut self,
        step: &Step,
        waiter: Waiter,
        spans: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Result<(), Rejection> {
        let message = &step.message;
        let (user, needed, key) = (
            self.user(message, adapter)?,
            needs(message)?,
            message.remote.rkey,
        );
        if self.attributes.qp_access_flags & needed != needed {
            return Err(Failure::Invalid("its QP does not allow the operation").into());
        }
        let Err(why) = list_remote(step, user, needed, spans, adapter) else {
            return Ok(());
        };
        // Only a write's last packet tells of its immediate data.
        let has_immediate = self.limits.reliable
            && message.has(SendWqe::WITH_IMM)
            && step.extent.last
            && step.extent.packets() == 1;
        Err(if self.awaits_page(why, waiter, adapter) {
            Rejection(Nak::PageFault, None)
        } else if has_immediate
            && matches!(
                self.receives.hold(message.remote.remote_srqn, adapter),
                Ok(true)
            )
        {
            Rejection::of_receive(Failure::Access(key, why))
        } else {
            Failure::Rkey(key, why).into()
        })
    }

    /// Whether all of a read could be answered now. It reports nothing, and raises no page fault.
    fn can_serve(&self, read: &Step, spans: &mut Vec<DmaRange>, adapter: &mut Adapter) -> bool {
        let Ok(user) = self.user(&read.message, adapter) else {
            return false;
        };
        self.attributes.qp_access_flags & access::REMOTE_READ != 0
            && list_remote(read, user, access::REMOTE_READ, spans, adapter).is_ok()
            && spans
                .iter()
                .all(|span| adapter.nic.host.memory.is_readable(span))
    }

    /// Lists the memory that a step touches, and takes the receive that it needs.
    fn locate(
        &mut self,
        step: &Step,
        arrival: &Arrival<'_>,
        spans: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Result<(), Rejection> {
        while let Some(read) = self.responder.unchecked_read() {
            if !self.can_serve(&read, spans, adapter) {
                // The read's own response comes first, and refuses it or raises its page fault.
                // This NAK has the requester try again, at no cost, if the read succeeds after all.
                return Err(Rejection(Nak::PageFault, None));
            }
            self.responder.note_readable(&read);
        }
        let is_send = step.message.operation == WqeOpcode::Send;
        if is_send {
            self.user(&step.message, adapter)?;
        } else {
            self.locate_remote(step, arrival.waiter, spans, adapter)?;
            if !completes_receive(step) {
                return Ok(());
            }
        }
        let (route, psn) = (&arrival.envelope.route, step.extent.psn);
        let packet = (route, psn);
        let injected = self.limits.reliable
            && (step.extent.first || !is_send)
            && adapter
                .nic
                .faults
                .inject_at(InjectionPoint::MessageArrival)
                .is_some();
        if injected
            || !self
                .receives
                .hold(step.message.remote.remote_srqn, adapter)
                .map_err(Rejection::fatal)?
        {
            self.check_drop(&NO_RECEIVE, packet, String::new(), &adapter.nic);
            return Err(Rejection(Nak::NotReady(self.limits.rnr_timer), None));
        }
        let flawless = self.receives.current.flaw.map_or(Ok(()), Err);
        match flawless.and_then(|()| {
            if is_send {
                self.list_receive(step, route, spans, adapter)
            } else {
                Ok(())
            }
        }) {
            Ok(()) => Ok(()),
            Err(Failure::Lkey(_, why)) if self.awaits_page(why, arrival.waiter, adapter) => {
                Err(Rejection(Nak::PageFault, None))
            }
            // The kernel takes a failed receive on the GSI QP for the QP's end.
            Err(Failure::TooLong(..)) if self.number.0 == GSI_QPN => {
                Err(Failure::Invalid("it is too long for a management datagram").into())
            }
            Err(why) => {
                if let Failure::TooLong(length, room) = why {
                    let detail = format!("it needs {length} bytes, and the receive has {room}");
                    self.check_drop(&SHORT_RECEIVE, packet, detail, &adapter.nic);
                }
                Err(Rejection::of_receive(why))
            }
        }
    }

    /// Lists where a step goes in the receive that is held, and writes any network header.
    fn list_receive(
        &self,
        step: &Step,
        route: &Route,
        spans: &mut Vec<DmaRange>,
        Adapter { nic, .. }: &Adapter,
    ) -> Result<(), Failure> {
        let (receive, length) = (&self.receives.current, step.extent.length);
        let start = headroom(route) + step.offset;
        let room = receive
            .buffers
            .iter()
            .map(|sge| u64::from(sge.length))
            .sum();
        if u64::from(start + length) > room {
            return Err(Failure::TooLong((start + length).into(), room));
        }
        // Where the sender has said how long it is, one page fault covers the rest.
        let end = (start + length).max(step.message.length);
        let list = |skip, length, spans: &mut Vec<DmaRange>| {
            list_buffers(
                (receive.pd, &nic.mrs),
                &receive.buffers,
                access::LOCAL_WRITE,
                (skip, length, end),
                spans,
            )
        };
        if route.transport.is_datagram() {
            list(0, headroom(route), spans)?;
            nic.host.memory.scatter(
                &packet::datagram_header(route, &Burst::Request(step.extent, step.message)),
                spans,
            )?;
        }
        list(start, length, spans)
    }

    /// Ends a step whose memory has been written. An atomic operation has found `old`.
    pub(super) fn conclude(
        &mut self,
        step: &Step,
        route: &Route,
        old: Option<u64>,
        adapter: &mut Adapter,
    ) -> Result<(), Loss> {
        let (bytes, length) = match step.message.operation {
            WqeOpcode::Send => (Counter::RECV_BYTES, step.extent.length),
            WqeOpcode::RdmaWrite => (Counter::WRITE_RECV_BYTES, step.extent.length),
            _ => (Counter::WRITE_RECV_BYTES, step.message.length),
        };
        adapter.nic.counters.count_traffic(Counter::RX, length);
        adapter.nic.counters.add(bytes, length);
        if completes_receive(step) {
            self.complete_receive(step, route, adapter)
                .map_err(|why| self.reject(why, adapter))?;
        }
        self.responder.accept(step, old, &self.limits);
        Ok(())
    }

    fn complete_receive(
        &mut self,
        step: &Step,
        route: &Route,
        adapter: &mut Adapter,
    ) -> Result<(), Rejection> {
        let (message, key) = (&step.message, Key(step.message.immediate));
        if message.has(SendWqe::WITH_INV) {
            let user = self.user(message, adapter)?;
            let invalidated = adapter.mws.invalidate(user, key, true, &mut adapter.nic);
            invalidated.map_err(|why| Rejection::of_receive(Failure::Management(key, why)))?;
        }
        let solicited = message.has(SendWqe::SOLICITED);
        match self
            .receives
            .complete(completion_of(step, route), solicited, adapter)
        {
            true => Ok(()),
            false => Err(Rejection::fatal(Failure::BrokenCq)),
        }
    }

    /// What a step of a read returns.
    fn fetch(
        &mut self,
        step: &Step,
        waiter: Waiter,
        outbox: &mut Outbox,
        adapter: &mut Adapter,
    ) -> Result<Payload, Rejection> {
        self.locate_remote(step, waiter, &mut outbox.spans, adapter)?;
        let payload = outbox
            .payloads
            .gather(&adapter.nic.host.memory, &outbox.spans)?;
        self.responder.note_readable(step);
        adapter
            .nic
            .counters
            .count_traffic(Counter::TX, step.extent.length);
        adapter
            .nic
            .counters
            .add(Counter::READ_RESP_BYTES, step.extent.length);
        Ok(payload)
    }

    /// Puts out the responses that it owes, and says whether there are more.
    pub(in crate::roce) fn respond(
        &mut self,
        waiter: Waiter,
        outbox: &mut Outbox,
        adapter: &mut Adapter,
    ) -> bool {
        outbox.mtu = adapter.port.mtu;
        // The error state revokes leases, so what comes before it has to arrive first.
        let has_leases = |outbox: &Outbox| {
            outbox
                .envelopes
                .iter()
                .any(|it| matches!(it.payload, Payload::Reference(_)))
        };
        while let Some(room) = outbox
            .room()
            .filter(|_| !(self.responder.is_about_to_fail() && has_leases(outbox)))
        {
            let route = self.route(adapter);
            let Some((response, step)) = self.responder.respond(room) else {
                break;
            };
            count_nak(&response, false, &mut adapter.nic);
            let envelope = |payload| Envelope {
                route,
                burst: Burst::Response(response),
                payload,
            };
            match step.map(|step| (step, self.fetch(&step, waiter, outbox, adapter))) {
                None => outbox.push(envelope(Payload::EMPTY), &mut adapter.nic),
                Some((_, Ok(payload))) => outbox.push(envelope(payload), &mut adapter.nic),
                Some((step, Err(Rejection(nak, report)))) => {
                    self.responder.abort_read(&step, nak);
                    self.report = report;
                }
            }
            match (response, self.report) {
                (Response::Nak(_, Nak::Error(_)), Some(report)) => {
                    self.make_report(report, adapter)
                }
                (Response::Nak(_, Nak::Error(why @ Failure::Rkey(..))), None) => {
                    self.fail(ObjectEvent::QpAccessErr, &why, adapter)
                }
                (Response::Nak(_, Nak::Error(why)), None) => {
                    self.fail(ObjectEvent::QpReqErr, &why, adapter)
                }
                _ => {}
            }
        }
        self.responder.has_response()
    }
}

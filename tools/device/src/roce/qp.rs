// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A queue pair: its attributes and states.

mod check;
mod respond;
mod responses;
mod send;
mod wait;

pub(super) use responses::RESPONDER;
pub(super) use send::{Feedback, SendQueue};

use super::{
    adapter::Adapter,
    envelope::{Arrival, Route},
    failure::Failure,
    paging::Role,
    port::{GIDS, MAX_RD_ATOMIC, ip},
    receives::{Receives, Source},
    transport::{Burst, Limits, Nak, Placement, Psn, Requester, Responder, Response, Step},
};
use crate::{
    check::WRONG_QKEY,
    error::{AdminError, check_reserved, check_value},
    memory::{DmaGrant, DmaRange},
    nic::{Counter, Nic, is_valid_transition},
};
use ferry_abi::{
    admin::QpState,
    roce::{
        MULTICAST_QPN, access,
        admin::{QpAttr, QpNumber, QpType},
        event::ObjectEvent,
        queue::header,
    },
};
use std::{
    fmt,
    sync::atomic::{Ordering, fence},
};

pub(super) struct Qp {
    /// Its place in its table.
    pub(super) index: u32,
    pub(super) number: QpNumber,
    pub(super) transport: QpType,
    state: QpState,
    attributes: QpAttr,
    limits: Limits,
    /// An XRC target has none.
    pub(super) send: Option<SendQueue>,
    pub(super) receives: Receives,
    responder: Responder,
    /// What its own program is to be told, once the responder's NAK has gone out.
    report: Option<respond::Report>,
    pub(super) responses: responses::Responses,
    /// Where its last request frames went.
    pub(super) next_hop: [u8; 6],
    /// On the direct link: its path was last found to lead straight to a NIC.
    pub(super) has_neighbour: bool,
    /// On the direct link: the requests of its last turn, or their responses, went as frames.
    pub(super) uses_frames: bool,
    established: bool,
    /// For each [`Role`], the serial number of the transfer that is running.
    transfers: [Option<u64>; 2],
}

/// A copy that has to run outside the NIC's lock, before [`Qp::finish`].
pub(super) struct Transfer {
    pub(super) target: DmaGrant,
    serial: u64,
    purpose: Purpose,
}

enum Purpose {
    Request(Step),
    Response(Placement),
}

/// Why a QP has not taken a burst.
#[derive(Clone, Copy)]
pub(super) enum Loss {
    Dropped(&'static str),
    /// Only a reliable sender hears of it.
    Rejected(Nak),
}

impl Loss {
    pub(super) const MISSING: Self = Self::Dropped("the peer's QP does not exist");
    pub(super) const TOO_LONG: Self = Self::Dropped("its packets are longer than the link's MTU");

    /// Its words, which are for the sender's trace, for the receiver's.
    pub(super) fn at_receiver(self) -> String {
        self.to_string().replace("the peer", "the receiver")
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dropped(why) => f.write_str(why),
            Self::Rejected(Nak::Sequence) => f.write_str("the peer's QP expects another PSN"),
            Self::Rejected(Nak::NotReady(_)) => Failure::NotReady.fmt(f),
            Self::Rejected(Nak::PageFault) => f.write_str("the peer waits for a page"),
            Self::Rejected(Nak::Error(why)) => why.fmt(f),
        }
    }
}

/// Counts a response if it is a NAK.
fn count_nak(response: &Response, is_received: bool, nic: &mut Nic) {
    let counters = match response {
        Response::Nak(_, Nak::NotReady(_) | Nak::PageFault) => Counter::RNR_NAKS,
        Response::Nak(_, Nak::Sequence) => Counter::SEQUENCE_NAKS,
        Response::Nak(_, Nak::Error(_)) => Counter::ERROR_NAKS,
        _ => return,
    };
    let counter = if is_received {
        counters.received
    } else {
        counters.sent
    };
    nic.counters.add(counter, 1);
}

/// `present` with what `given` names, if all of that is valid.
fn merge(mut present: QpAttr, given: &QpAttr) -> Result<QpAttr, AdminError> {
    macro_rules! take {
        ($($bit:ident $field:ident $range:expr;)*) => {$(
            if given.attr_mask & QpAttr::$bit != 0 {
                check_value(stringify!($field), given.$field, $range.contains(&given.$field))?;
                present.$field = given.$field;
            }
        )*};
    }
    take! {
        QKEY qkey 0..=u32::MAX;
        SQ_PSN sq_psn 0..=Psn::MAX;
        RQ_PSN rq_psn 0..=Psn::MAX;
        ACCESS_FLAGS qp_access_flags 0..=u8::MAX;
        PATH_MTU path_mtu 1..=5;
        TIMEOUT timeout 0..=31;
        RETRY_CNT retry_cnt 0..=7;
        RNR_RETRY rnr_retry 0..=7;
        MIN_RNR_TIMER min_rnr_timer 0..=31;
        MAX_RD_ATOMIC max_rd_atomic 0..=MAX_RD_ATOMIC;
        MAX_DEST_RD_ATOMIC max_dest_rd_atomic 0..=MAX_RD_ATOMIC;
        EN_SQD_ASYNC_NOTIFY sq_draining 0..=1;
    }
    if given.attr_mask & QpAttr::DEST_QPN != 0 {
        check_value(
            "the peer",
            given.dest_qp_num.0,
            given.dest_qp_num.0 <= MULTICAST_QPN,
        )?;
        present.dest_qp_num = given.dest_qp_num;
    }
    if given.attr_mask & QpAttr::AV != 0 {
        let index = given.av.sgid_index;
        check_value("the source GID's index", index, u16::from(index) < GIDS)?;
        present.av = given.av;
    }
    check_reserved(
        given.attr_mask < QpAttr::EN_SQD_ASYNC_NOTIFY << 1
            && present.qp_access_flags & !access::REMOTE == 0,
    )?;
    Ok(present)
}

impl Qp {
    pub(super) fn new(
        index: u32,
        number: QpNumber,
        transport: QpType,
        send: Option<SendQueue>,
        source: Source,
    ) -> Self {
        let attributes = QpAttr::default();
        Self {
            index,
            number,
            transport,
            state: QpState::Reset,
            attributes,
            limits: Limits::new(transport, &attributes, true),
            send,
            receives: Receives::new(number, source),
            responder: Responder::default(),
            report: None,
            responses: Default::default(),
            next_hop: [0; 6],
            has_neighbour: false,
            uses_frames: false,
            established: false,
            transfers: [None; 2],
        }
    }

    fn is_sending(&self) -> bool {
        self.send.as_ref().is_some_and(SendQueue::is_busy)
    }

    pub(super) fn query(&self) -> QpAttr {
        let own = self.attributes;
        QpAttr {
            qp_state: self.state as u8,
            sq_draining: (self.state == QpState::Sqd && self.is_sending()).into(),
            sq_psn: self
                .send
                .as_ref()
                .map_or(own.sq_psn, |send| send.requester.psn().get()),
            rq_psn: if self.transport.is_datagram() {
                own.rq_psn
            } else {
                self.responder.psn().get()
            },
            ..own
        }
    }

    pub(super) fn modify(
        &mut self,
        given: &QpAttr,
        adapter: &mut Adapter,
    ) -> Result<(), AdminError> {
        let (merged, has) = (merge(self.attributes, given)?, |bit| {
            given.attr_mask & bit != 0
        });
        let to = QpState::from_raw(given.qp_state.into())
            .ok_or(AdminError::BadValue("a QP's state", given.qp_state.into()));
        let to = has(QpAttr::STATE).then_some(to).transpose()?;
        if let Some(to) = to.filter(|&to| !is_valid_transition(self.state, to)) {
            return Err(AdminError::BadTransition(self.state, to));
        }
        // Requests that are under way keep their numbers.
        if let Some(send) = self
            .send
            .as_mut()
            .filter(|it| has(QpAttr::SQ_PSN) && !it.is_busy())
        {
            send.requester = Requester::new(Psn::new(merged.sq_psn.into()));
        }
        if has(QpAttr::RQ_PSN) {
            self.restart_responder(Psn::new(merged.rq_psn.into()));
        }
        self.attributes = merged;
        if has(QpAttr::AV) {
            self.has_neighbour = false;
        }
        self.update_limits(adapter);
        to.into_iter().for_each(|to| self.enter(to, adapter));
        Ok(())
    }

    fn update_limits(&mut self, adapter: &Adapter) {
        let always_fence = adapter.nic.config.always_fence;
        let limits = Limits::new(self.transport, &self.attributes, always_fence);
        let is_on_a_wire = adapter.port.has_wire || self.uses_frames;
        self.limits = if is_on_a_wire {
            limits.on_a_wire()
        } else {
            limits
        };
    }

    /// Frames need the packet link's window and timers, whichever link they are on.
    pub(super) fn set_uses_frames(&mut self, uses_frames: bool, adapter: &Adapter) {
        if std::mem::replace(&mut self.uses_frames, uses_frames) != uses_frames {
            self.update_limits(adapter);
        }
    }

    fn restart_responder(&mut self, psn: Psn) {
        (self.responder, self.report) = (Responder::new(psn), None);
        self.transfers[Role::Responder as usize] = None;
    }

    /// Stops all that it is doing, without completions for its own queues.
    pub(super) fn abandon_work(&mut self, adapter: &mut Adapter) {
        if let Some(send) = &mut self.send {
            send.abandon(self.index, &mut adapter.nic);
        }
        if std::mem::take(&mut self.responses.is_scheduled) {
            adapter.nic.scheduler.cancel(self.index);
        }
        self.responses.held.clear();
        self.restart_responder(Psn::default());
        (self.established, self.transfers) = (false, [None; 2]);
        self.receives.abandon(adapter);
        adapter.page_faults.forget(self.index);
        adapter
            .nic
            .checker
            .iter_mut()
            .for_each(|checker| checker.forget_qp(self.number.0));
    }

    /// In the error state, all that is outstanding has been flushed when this returns.
    fn enter(&mut self, state: QpState, adapter: &mut Adapter) {
        let (memory, before) = (
            &adapter.nic.host.memory,
            std::mem::replace(&mut self.state, state),
        );
        let mut recv = match &mut self.receives.source {
            Source::Own(queue, ..) => Some(queue),
            _ => None,
        };
        if let Some(queue) = &mut recv {
            queue.set(
                memory,
                header::DEVICE_POLLING,
                (state != QpState::Error).into(),
            );
        }
        for queue in self
            .send
            .as_mut()
            .map(|send| &mut send.queue)
            .into_iter()
            .chain(recv)
        {
            if before == QpState::Reset {
                queue.restart(queue.get(memory, header::COUNT).unwrap_or(queue.count));
                queue.set(memory, header::SUCCEEDED, queue.count);
            }
            queue.set(memory, header::QP_STATE, state as u32);
        }
        match state {
            QpState::Reset => {
                self.attributes = QpAttr::default();
                self.limits = Limits::new(self.transport, &self.attributes, true);
                self.send
                    .iter_mut()
                    .for_each(|send| send.watch(false, &adapter.nic));
                return self.abandon_work(adapter);
            }
            QpState::Error if before != QpState::Error => {
                memory.revoke_grants();
                self.restart_responder(self.responder.psn());
                self.transfers = [None; 2];
                // Posters that still saw the queue watched have stored their count by now.
                fence(Ordering::SeqCst);
                self.receives.flush(adapter);
                if matches!(self.receives.source, Source::Shared(..)) {
                    adapter
                        .notices
                        .notify(ObjectEvent::QpLastWqeReached, self.number.0);
                }
                self.flush_sends(adapter);
            }
            QpState::Error | QpState::Sqe => self.flush_sends(adapter),
            QpState::Sqd => self.note_drained(adapter),
            _ => {}
        }
        self.wake(adapter);
    }

    /// Raises the event that was asked for, if it is in SQD and has nothing under way.
    fn note_drained(&mut self, adapter: &mut Adapter) {
        if self.state == QpState::Sqd
            && !self.is_sending()
            && std::mem::take(&mut self.attributes.sq_draining) != 0
        {
            adapter
                .notices
                .notify(ObjectEvent::SqDrained, self.number.0);
        }
    }

    /// Enters the error state, with an event because no completion says so.
    fn fail(&mut self, event: ObjectEvent, why: &dyn fmt::Display, adapter: &mut Adapter) {
        if self.state != QpState::Error {
            failure!(
                adapter.nic.host,
                "qp {:?} enters the error state: {why}",
                self.number
            );
            adapter.notices.notify(event, self.number.0);
            self.enter(QpState::Error, adapter);
        }
    }

    pub(super) fn ring(&mut self, adapter: &mut Adapter) {
        if self.state == QpState::Error {
            self.receives.flush(adapter);
        }
        self.check_posts(adapter);
        self.wake(adapter);
    }

    /// The way to its peer, if it is connected.
    pub(super) fn route(&self, adapter: &Adapter) -> Route {
        let QpAttr {
            av: path,
            dest_qp_num: peer,
            ..
        } = self.attributes;
        Route {
            transport: self.transport,
            origin: adapter.port.source(path.sgid_index),
            address: path,
            destination: peer,
            source: self.number,
            qkey: 0,
            msn: self.responder.msn(),
        }
    }

    /// Why it takes no notice of a burst, if it does not.
    fn ignores(&self, route: &Route, role: Role, adapter: &Adapter) -> Option<&'static str> {
        let suits = match (self.transport, role) {
            (QpType::Gsi | QpType::Ud, _) => route.transport.is_datagram(),
            (QpType::XrcTarget, Role::Responder) => route.transport == QpType::XrcInitiator,
            (QpType::XrcInitiator, Role::Requester) => route.transport == QpType::XrcTarget,
            (QpType::XrcTarget | QpType::XrcInitiator, _) => false,
            (transport, _) => route.transport == transport,
        };
        let (own, datagram) = (&self.attributes, self.transport.is_datagram());
        let on_path = || {
            let source = adapter.port.source(own.av.sgid_index);
            (route.origin.gid, route.address.dgid, route.origin.vlan)
                == (own.av.dgid, source.gid, source.vlan)
        };
        [
            (!suits, "the peer's QP has another transport"),
            (
                self.state == QpState::Error,
                "the peer's QP is in the error state",
            ),
            (
                self.state < QpState::Rtr,
                "the peer's QP is not ready to receive",
            ),
            (
                datagram && route.qkey != own.qkey,
                "the peer's QP has another qkey",
            ),
            (!datagram && !on_path(), "the peer's QP has another peer"),
            (
                self.transfers[role as usize].is_some(),
                "the peer's QP is busy with another sender",
            ),
        ]
        .into_iter()
        .find_map(|(applies, why)| applies.then_some(why))
    }

    /// Acts on a burst, short of copying a payload that has come by reference.
    pub(super) fn receive(
        &mut self,
        arrival: &Arrival<'_>,
        spans: &mut Vec<DmaRange>,
        adapter: &mut Adapter,
    ) -> Result<Option<Transfer>, Loss> {
        let (route, burst) = (&arrival.envelope.route, &arrival.envelope.burst);
        let role = if matches!(burst, Burst::Request(..)) {
            Role::Responder
        } else {
            Role::Requester
        };
        if let Some(why) = self.ignores(route, role, adapter) {
            if self.transport.is_datagram() && route.qkey != self.attributes.qkey {
                adapter.nic.counters.add(Counter::QKEY_VIOLATIONS, 1);
                if let Some(extent) = burst
                    .extent()
                    .filter(|_| route.transport.is_datagram() && self.state >= QpState::Rtr)
                {
                    let detail = format!(
                        "it has {:#x}, and the receiver {:#x}",
                        route.qkey, self.attributes.qkey
                    );
                    self.check_drop(&WRONG_QKEY, (route, extent.psn), detail, &adapter.nic);
                }
            }
            return Err(Loss::Dropped(why));
        }
        let begun = match burst {
            Burst::Request(extent, message) => {
                self.receive_request(extent, message, arrival, spans, adapter)?
            }
            Burst::Response(response) => {
                count_nak(response, true, &mut adapter.nic);
                self.receive_response(response, arrival, spans, adapter)
            }
        };
        Ok(begun.map(|(target, purpose)| {
            let serial = *self.transfers[role as usize].insert(adapter.nic.next_serial());
            Transfer {
                target,
                serial,
                purpose,
            }
        }))
    }

    /// Ends a transfer, unless the QP has given it up meanwhile. If it has not been `copied`, its
    /// burst is lost.
    pub(super) fn finish(
        &mut self,
        transfer: Transfer,
        route: &Route,
        copied: bool,
        adapter: &mut Adapter,
    ) -> Result<(), Loss> {
        let running = self
            .transfers
            .iter_mut()
            .find(|it| **it == Some(transfer.serial));
        *running.ok_or(Loss::Dropped("the peer's QP has stopped"))? = None;
        match transfer.purpose {
            _ if !adapter.nic.is_online() => return Err(Loss::Dropped("the peer has stopped")),
            Purpose::Request(_) if !copied => {}
            Purpose::Request(step) => return self.conclude(&step, route, None, adapter),
            Purpose::Response(placement) => self.finish_response(&placement, copied, adapter),
        }
        Ok(())
    }

    pub(super) fn describe(&self) -> String {
        let Self {
            number,
            transport,
            state,
            attributes: own,
            ..
        } = self;
        let pd = self
            .send
            .as_ref()
            .map_or(String::new(), |send| format!(" pd={:?}", send.pd));
        let peer = match transport.is_datagram() {
            true => format!("qkey={:#x}", own.qkey),
            false => format!("peer={} peer_qp={:?}", ip(own.av.dgid), own.dest_qp_num),
        };
        format!("qp {number:?}{pd} transport={transport:?} state={state:?} {peer}").to_lowercase()
    }
}

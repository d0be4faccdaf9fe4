// SPDX-License-Identifier: GPL-2.0

//! Queue pairs: their creation and destruction.

use super::{
    INDEX, Nic, State,
    cq::Sink,
    number_of,
    queue::{Queue, check_shape},
    receives::Receive,
    send::SendQueue,
};
use crate::{
    error::{Refusal, check_reserved},
    fabric::Fabric,
    world::World,
};
use ferry_abi::{
    admin::{CqId, DestroyQp, PdId, QpState, UarId},
    roce::{
        GSI_QPN,
        admin::{CreateQp, QpAttributes, QpNumber, SrqNumber, Transport, XrcdId},
        event::ObjectEvent,
        io::{RecvDescriptor, SendDescriptor},
        queue::Shape,
    },
};

/// Where a QP's receives come from.
pub(super) enum Receives {
    None,
    Own(Queue, Sink),
    Shared(SrqNumber, Sink),
    /// Each request names a shared queue of this domain.
    Xrc(XrcdId),
}

pub(super) struct Qp {
    pub(super) number: QpNumber,
    pub(super) transport: Transport,
    /// An XRC target has neither, and uses the PD of the shared queue.
    pub(super) owner: Option<(PdId, UarId)>,
    pub(super) state: QpState,
    pub(super) attributes: QpAttributes,
    pub(super) send: Option<SendQueue>,
    pub(super) receives: Receives,
    /// The one that the arriving message has taken.
    pub(super) receive: Receive,
    /// The bytes of that message that have arrived.
    pub(super) arrived: u32,
    pub(super) established: bool,
}

impl Qp {
    fn sinks(&self) -> impl Iterator<Item = Sink> + use<> {
        let recv = match self.receives {
            Receives::Own(_, sink) | Receives::Shared(_, sink) => Some(sink),
            _ => None,
        };
        self.send.as_ref().map(|send| send.sink).into_iter().chain(recv)
    }
}

impl State {
    /// The place in the table of the QP with this number.
    pub(super) fn find_qp(&self, number: QpNumber) -> Result<u32, Refusal> {
        let index = if number.0 == GSI_QPN { self.gsi } else { Some(INDEX.get(number.0)) };
        index
            .filter(|&index| self.qps.get(index).is_ok_and(|qp| qp.number == number))
            .ok_or(Refusal::Missing("QP", number.0))
    }
}

impl Nic {
    fn queues_of(
        &self,
        command: &CreateQp,
        transport: Transport,
        flags: u8,
    ) -> Result<(Option<SendQueue>, Receives), Refusal> {
        let CreateQp { send, recv, srq, .. } = *command;
        let roce = &self.state.roce;
        if transport == Transport::XrcTarget {
            let CreateQp { xrcd, transport, .. } = *command;
            check_reserved(*command == CreateQp { xrcd, transport, ..Default::default() })?;
            return roce.xrcds.get(xrcd.0).map(|_| (None, Receives::Xrc(xrcd)));
        }
        self.state.pds.get(command.pd.0)?;
        self.state.uars.get(command.uar.0)?;
        let sink = |cq: CqId, cookie| roce.cqs.get(cq.0).map(|_| Sink { cq, cookie });
        let recv_sink = || sink(command.recv_cq, command.recv_cookie);
        let has_own = transport != Transport::XrcInitiator && srq.0 == 0;
        check_shape::<SendDescriptor>(send, self.config.max_sq_depth)?;
        match has_own {
            true => check_shape::<RecvDescriptor>(recv, self.config.max_rq_depth)?,
            false => check_reserved(recv == Shape::default())?,
        }
        let pages = self.queue_pages(command.memory, flags, send.bytes() + recv.bytes())?;
        let receives = match transport {
            Transport::XrcInitiator => Receives::None,
            _ if has_own => {
                Receives::Own(Queue::new(pages.clone(), send.bytes(), recv), recv_sink()?)
            }
            _ if roce.find_srq(srq)?.xrc.is_none() => Receives::Shared(srq, recv_sink()?),
            _ => return Err(Refusal::Illegal("the SRQ is for XRC")),
        };
        let sink = sink(command.send_cq, command.send_cookie)?;
        Ok((Some(SendQueue::new(Queue::new(pages, 0, send), sink)), receives))
    }

    pub(super) fn add_qp(&mut self, command: &CreateQp, flags: u8) -> Result<QpNumber, Refusal> {
        check_reserved(command.reserved == 0)?;
        let transport = Transport::from_raw(command.transport)
            .ok_or(Refusal::Value("the transport", command.transport.into()))?;
        let (send, receives) = self.queues_of(command, transport, flags)?;
        let vacancy = self.state.roce.qps.vacancy()?;
        let number = match transport {
            Transport::Gsi if self.state.roce.gsi.is_some() => return Err(Refusal::Busy("GSI QP")),
            Transport::Gsi => {
                self.state.roce.gsi = Some(vacancy.0);
                QpNumber(GSI_QPN)
            }
            _ => QpNumber(number_of(vacancy)),
        };
        let qp = Qp {
            number,
            transport,
            owner: send.as_ref().map(|_| (command.pd, command.uar)),
            state: QpState::Reset,
            attributes: QpAttributes::default(),
            send,
            receives,
            receive: Receive::default(),
            arrived: 0,
            established: false,
        };
        self.count_qp(&qp, 1)?;
        self.state.roce.qps.insert(qp).map(|_| number)
    }

    /// Changes the counts of all that a QP uses.
    fn count_qp(&mut self, qp: &Qp, change: i32) -> Result<(), Refusal> {
        let count = |users: &mut u32| *users = users.wrapping_add_signed(change);
        if let Some((pd, uar)) = qp.owner {
            count(&mut self.state.pds.get_mut(pd.0)?.users);
            count(&mut self.state.uars.get_mut(uar.0)?.users);
        }
        let roce = &mut self.state.roce;
        match qp.receives {
            Receives::Shared(srq, _) => count(&mut roce.srqs.get_mut(INDEX.get(srq.0))?.users),
            Receives::Xrc(xrcd) => count(roce.xrcds.get_mut(xrcd.0)?),
            _ => {}
        }
        let pages = qp.send.as_ref().map_or(0, |send| send.queue.pages.len() as isize);
        roce.queue_pages = roce.queue_pages.wrapping_add_signed(pages * change as isize);
        qp.sinks().try_for_each(|sink| roce.cqs.get_mut(sink.cq.0).map(|cq| count(&mut cq.users)))
    }

    pub(super) fn remove_qp(
        &mut self,
        command: &DestroyQp,
        world: &mut World,
        fabric: &mut Fabric,
    ) -> Result<(), Refusal> {
        use ObjectEvent::*;
        let number = QpNumber(command.handle.0);
        let index = self.state.roce.find_qp(number)?;
        self.abandon_work(index, world, fabric);
        let roce = &mut self.state.roce;
        let qp = roce.qps.remove(index)?;
        roce.gsi.take_if(|gsi| *gsi == index);
        let events = [QpFatal, QpInvalidRequest, QpAccess, QpEstablished, QpDrained, QpLastReceive];
        roce.forget_notices(number.0, &events);
        if qp.transport == Transport::Ud {
            self.leave_groups(number, None);
        }
        self.count_qp(&qp, -1)
    }
}

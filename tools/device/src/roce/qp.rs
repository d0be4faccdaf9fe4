// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A QP of the RoCE device. It owns the transport's requester and responder, and does their I/O.
//!
//! The child modules divide a QP's work:
//!
//! - [`attr`] and [`state`]: modify and query, and the changes of state.
//! - [`send_queue`], [`send`], [`send_turn`] and [`send_completion`]: the requester's side, from
//!   the send queue's WQEs to bursts, and from responses to CQEs.
//! - [`incoming`]: the checks of every burst that arrives. `copy` tracks the copying of long
//!   payloads.
//! - [`execute`], [`remote_access`] and [`rejection`]: the responder's execution of requests.
//! - [`respond`] and [`responder_turn`]: the sending of responses.
//! - [`check`] and [`describe`]: what the checker and `ferry ctl` are shown.
//!
//! Terms:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - A NIC serves its QPs round robin. In one *turn*, a QP sends up to 256 KiB.
//! - The *direct link* hands data straight from one NIC to another, without making frames of it.
//! - The *checker* looks for a program's mistakes under `ferry run --check`.
//! - An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an
//!   EFA and the RoCE device have in common.

mod attr;
mod check;
mod copy;
mod describe;
mod execute;
mod incoming;
mod rejection;
mod remote_access;
mod respond;
mod responder_turn;
mod send;
mod send_completion;
mod send_queue;
mod send_turn;
mod state;

pub(crate) use attr::MAX_RD_ATOMIC;
pub(crate) use responder_turn::RESPONDER_TURN;
pub(crate) use send_queue::SendQueue;
pub(crate) use send_turn::TurnOutcome;

use super::{
    adapter::Adapter,
    packet::{MacAddress, Route},
    recv_queue::{RecvQueue, RecvSource},
    transport::{Responder, TransportAttr},
};
use copy::RunningCopies;
use ferry_abi::{
    admin::QpState,
    roce::{
        UAR_SIZE,
        admin::{QpAttr, QpNumber, QpType},
    },
};
use rejection::Rejection;
use responder_turn::ResponderTurn;

pub(crate) struct Qp {
    /// The QP's index in its NIC's table.
    pub(crate) index: u32,
    pub(crate) qp_num: QpNumber,
    pub(crate) qp_type: QpType,
    state: QpState,
    /// The attributes as software has set them. `transport_attr` is derived from them.
    attr: QpAttr,
    transport_attr: TransportAttr,

    /// The send queue, with the requester. An XRC target has none.
    pub(crate) sq: Option<SendQueue>,
    pub(crate) rq: RecvQueue,
    responder: Responder,
    pub(crate) responder_turn: ResponderTurn,
    /// The reason for the responder's latest NAK. If the NAK is fatal, the QP's own software learns
    /// of the error once the NAK has gone out.
    rejection: Option<Rejection>,
    /// A request has arrived since the QP left the reset state.
    is_established: bool,
    running_copies: RunningCopies,

    /// The MAC address that the QP's last request frames went to.
    pub(crate) next_hop: MacAddress,
    /// On the direct link: the QP's path was last found to lead straight to a NIC.
    pub(crate) has_neighbour: bool,
    /// On the direct link: the requests of the last turn, or their responses, went as frames.
    pub(crate) uses_frames: bool,
}

impl Qp {
    /// Creates a QP in the reset state.
    pub(crate) fn new(
        index: u32,
        qp_num: QpNumber,
        qp_type: QpType,
        sq: Option<SendQueue>,
        recv_source: RecvSource,
    ) -> Self {
        let attr = QpAttr::default();
        Self {
            index,
            qp_num,
            qp_type,
            state: QpState::Reset,
            attr,
            transport_attr: TransportAttr::new(qp_type, &attr),
            sq,
            rq: RecvQueue::new(qp_num, recv_source),
            responder: Responder::default(),
            responder_turn: ResponderTurn::default(),
            rejection: None,
            is_established: false,
            running_copies: RunningCopies::default(),
            next_hop: MacAddress::default(),
            has_neighbour: false,
            uses_frames: false,
        }
    }

    /// Returns the offset in the doorbell BAR of the QP's doorbell, if it has one.
    pub(crate) fn doorbell_offset(&self) -> Option<usize> {
        let sq = self.sq.as_ref()?;
        Some(usize::from(sq.uar.0) * UAR_SIZE as usize)
    }

    /// Acts on a doorbell, which software rings after a post to a queue that the device does not
    /// poll. A receive queue needs a doorbell only in the error state.
    pub(crate) fn ring_doorbell(&mut self, adapter: &mut Adapter) {
        if self.state == QpState::Error {
            self.rq.flush(adapter);
        }
        self.check_new_wqes(adapter);
        self.wake_send_queue(&mut adapter.nic);
    }

    /// Returns the route to a connected QP's peer, with the MSN for the next response.
    pub(crate) fn route(&self, adapter: &Adapter) -> Route {
        Route {
            qp_type: self.qp_type,
            source: adapter.port.gid_entry(self.attr.av.sgid_index),
            av: self.attr.av,
            dest_qp_num: self.attr.dest_qp_num,
            src_qp_num: self.qp_num,
            qkey: 0,
            msn: self.responder.msn(),
        }
    }

    /// Returns whether a send WR has been fetched and has not completed.
    fn has_outstanding_sends(&self) -> bool {
        self.sq.as_ref().is_some_and(SendQueue::has_outstanding_wrs)
    }

    /// Returns whether the QP's state makes every send WR complete with a flush error.
    fn is_flushing_sends(&self) -> bool {
        matches!(self.state, QpState::Sqe | QpState::Error)
    }
}

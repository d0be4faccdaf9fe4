// SPDX-License-Identifier: GPL-2.0

//! This crate's view of the send queue and the receive queue of a kernel client's QP.
//!
//! Posts record their work requests (WRs) here, and completions are checked against them. A
//! completion names its WR by a *token*, which the driver got in place of the client's `wr_id`.

use super::outstanding::{Outstanding, QueueKind};
use crate::{
    bindings,
    values::qp::{Cap, SigType, State}, //
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc, //
    },
};

/// The queue that a list of WRs is posted to, with what is needed to decode and record them.
#[derive(Clone, Copy)]
pub(crate) struct PostTarget<'a> {
    pub(crate) outstanding: &'a Outstanding,
    /// The QP's type decides which C structure each send WR is the start of.
    pub(crate) qp_type: bindings::ib_qp_type,
    pub(crate) sq_sig_type: SigType,
    /// Whether the client has moved the QP to the error state.
    pub(crate) in_error: bool,
}

impl<'a> PostTarget<'a> {
    /// Describes an SRQ.
    pub(crate) fn srq(outstanding: &'a Outstanding) -> Self {
        Self {
            outstanding,
            // `qp_type` and `sq_sig_type` concern only send WRs, so their values are arbitrary.
            qp_type: bindings::ib_qp_type_IB_QPT_RC,
            sq_sig_type: SigType::AllWr,
            in_error: false,
        }
    }
}

/// The outstanding WRs of a kernel client's QP.
pub(crate) struct WorkQueues {
    send: Arc<Outstanding>,
    recv: Arc<Outstanding>,
    /// Whether `recv` is an SRQ's. Its WRs then survive a reset of the QP.
    has_srq: bool,
    /// The address of the send CQ, which is only compared with that of a CQ being polled.
    send_cq: usize,
    /// The address of the receive CQ, which is only compared with that of a CQ being polled.
    recv_cq: usize,
    sq_sig_type: SigType,
    /// Whether the client has moved the QP to the error state.
    in_error: Atomic<bool>,
    /// Whether the client has modified the QP, which shows that the client has finished setting the
    /// QP up.
    has_been_modified: Atomic<bool>,
}

impl WorkQueues {
    /// Makes the queues of a new QP. `srq` holds the WRs of the QP's SRQ, if it has one.
    pub(crate) fn new(
        send_cq: *mut bindings::ib_cq,
        recv_cq: *mut bindings::ib_cq,
        srq: Option<Arc<Outstanding>>,
        sq_sig_type: SigType,
    ) -> Result<KBox<Self>> {
        let queues = Self {
            send: Outstanding::new(QueueKind::Send)?,
            has_srq: srq.is_some(),
            recv: match srq {
                Some(srq) => srq,
                None => Outstanding::new(QueueKind::Recv)?,
            },
            send_cq: send_cq.addr(),
            recv_cq: recv_cq.addr(),
            sq_sig_type,
            in_error: Atomic::new(false),
            has_been_modified: Atomic::new(false),
        };
        Ok(KBox::new(queues, GFP_KERNEL)?)
    }

    /// Allocates room for as many WRs as the QP can hold.
    pub(crate) fn reserve(&self, cap: &Cap) {
        self.send.reserve(cap.max_send_wr);
        if !self.has_srq {
            self.recv.reserve(cap.max_recv_wr);
        }
    }

    pub(crate) fn set_modified(&self) {
        self.has_been_modified.store(true, Release);
    }

    /// Records that the client has moved the QP to `state`.
    pub(crate) fn set_state(&self, state: State) {
        self.in_error.store(state == State::Err, Relaxed);
        if state == State::Reset {
            self.send.clear();
            if !self.has_srq {
                self.recv.clear();
            }
        }
    }

    /// Returns the send queue or the receive queue for a post, or `None` if receives belong on the
    /// QP's SRQ.
    pub(crate) fn post_target(
        &self,
        kind: QueueKind,
        qp_type: bindings::ib_qp_type,
    ) -> Option<PostTarget<'_>> {
        let outstanding = match kind {
            QueueKind::Send => &self.send,
            QueueKind::Recv if self.has_srq => return None,
            QueueKind::Recv => &self.recv,
        };
        Some(PostTarget {
            outstanding,
            qp_type,
            sq_sig_type: self.sq_sig_type,
            in_error: self.in_error.load(Relaxed),
        })
    }

    /// Returns the queue that `token` belongs to, if the queue may complete on the CQ at address
    /// `cq`.
    pub(crate) fn queue_of(&self, token: u64, cq: usize) -> Option<&Outstanding> {
        match QueueKind::of_token(token) {
            QueueKind::Send => (self.send_cq == cq).then_some(&*self.send),
            // An SRQ can hold WRs while a QP on it is still being set up, and their completions
            // would point to that QP. The QP's own queues need no such check: a client posts to
            // them only once it has set the QP up.
            QueueKind::Recv if self.has_srq && !self.has_been_modified.load(Acquire) => None,
            QueueKind::Recv => (self.recv_cq == cq).then_some(&*self.recv),
        }
    }
}

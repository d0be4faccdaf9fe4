// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Queue pairs (QPs), and the verbs that modify, query and destroy them.
//!
//! [`create`] builds a QP out of [`work_queue`]s. [`post`] and [`batch`] are the two ways to post
//! to them, and share the translation of send WRs in [`send_wqe`].

mod batch;
mod create;
mod post;
mod send_wqe;
mod work_queue;

pub(crate) use create::{create_qp, create_qp_ex, open_qp};
pub(crate) use post::{post_recv, post_send};

use crate::{
    bindings as c,
    command::UverbsBuffer,
    cq::CqAttachment,
    error::{destroy_result, return_status, to_result},
    object::{UseRef, VerbsObject},
    pd::Pd,
    queue_pages::QueuePages,
    srq::Srq,
};
use batch::BatchState;
use ferry_abi::admin::QpState;
use send_wqe::SendRules;
use std::{cell::UnsafeCell, ffi::c_int};
use work_queue::WorkQueue;

/// A queue pair. In an XRC target QP, all the optional fields are `None`.
///
/// The fields are dropped in order, so the queues must be declared before the pages that they lie
/// in.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Qp {
    verbs: UnsafeCell<c::verbs_qp>,
    sq: Option<SendQueue>,
    /// The QP's own receive queue. A QP with an SRQ has none, nor does an XRC initiator QP.
    rq: Option<WorkQueue<()>>,
    srq: Option<AttachedSrq>,
    /// The memory of `sq` and `rq`.
    pages: Option<QueuePages>,
    pd: Option<UseRef<Pd>>,
}

/// A QP's send queue.
struct SendQueue {
    queue: WorkQueue<BatchState>,
    rules: SendRules,
}

/// The SRQ from which a QP takes its receive WRs.
struct AttachedSrq {
    /// Completes the SRQ's WRs on the QP's receive CQ. The attachment points into the SRQ, so it
    /// must be dropped before `_srq`.
    recv_cq: CqAttachment,
    /// Keeps the SRQ from being destroyed.
    _srq: UseRef<Srq>,
}

// SAFETY: `Qp` is `repr(C)`, and its first field is a `verbs_qp` in an `UnsafeCell`. That starts
// with an `ibv_qp`.
unsafe impl VerbsObject for Qp {
    type Verbs = c::ibv_qp;
}

impl Qp {
    #[inline]
    fn qp_num(&self) -> u32 {
        // SAFETY: `self` starts with an `ibv_qp`, whose `qp_num` is not written after its creation.
        unsafe { (*self.as_verbs()).qp_num }
    }

    /// Returns the state that the device has last written to the start of the send queue's memory,
    /// or `None` if the QP has no send queue or the value there is not a state.
    #[inline]
    pub(crate) fn state(&self) -> Option<QpState> {
        self.sq.as_ref()?.queue.qp_state()
    }

    /// Discards the QP's outstanding WRs and unpolled CQEs, after it has entered the reset state.
    #[cold]
    fn reset(&self) {
        if let Some(sq) = &self.sq {
            sq.queue.reset();
        }
        if let Some(rq) = &self.rq {
            rq.reset();
        }
        if let Some(srq) = &self.srq {
            srq.recv_cq.purge();
        }
    }
}

/// Implements `ibv_modify_qp()`.
///
/// # Safety
///
/// `ibv_qp` must be a live QP of this provider, and `attr` must be readable.
#[inline(always)]
pub(crate) unsafe extern "C" fn modify_qp(
    ibv_qp: *mut c::ibv_qp,
    attr: *mut c::ibv_qp_attr,
    attr_mask: c_int,
) -> c_int {
    return_status(|| {
        let mut cmd = UverbsBuffer::core_only();
        // SAFETY: `ibv_qp` is live, `attr` is readable, and `cmd` is passed with its size.
        to_result(unsafe {
            c::ibv_cmd_modify_qp(ibv_qp, attr, attr_mask, cmd.as_mut_ptr(), cmd.size())
        })?;
        if attr_mask as u32 & c::IBV_QP_STATE == 0 {
            return Ok(());
        }
        // SAFETY: `attr` is readable.
        let qp_state = unsafe { (*attr).qp_state };
        if qp_state == c::IBV_QPS_RESET {
            // SAFETY: `ibv_qp` is a live QP of this provider.
            let qp = unsafe { Qp::from_verbs(ibv_qp) };
            qp.reset();
        }
        Ok(())
    })
}

/// Implements `ibv_query_qp()`.
///
/// # Safety
///
/// `qp` must be a live QP of this provider, and `attr` and `init_attr` must be valid for writing.
pub(crate) unsafe extern "C" fn query_qp(
    qp: *mut c::ibv_qp,
    attr: *mut c::ibv_qp_attr,
    attr_mask: c_int,
    init_attr: *mut c::ibv_qp_init_attr,
) -> c_int {
    let mut cmd = UverbsBuffer::core_only();
    // SAFETY: `qp` is live, both structures are writable, and `cmd` is passed with its size.
    unsafe { c::ibv_cmd_query_qp(qp, attr, attr_mask, init_attr, cmd.as_mut_ptr(), cmd.size()) }
}

/// Implements `ibv_destroy_qp()`.
///
/// # Safety
///
/// `qp` must be a live QP of this provider, and must not be used again if this succeeds.
pub(crate) unsafe extern "C" fn destroy_qp(qp: *mut c::ibv_qp) -> c_int {
    return_status(|| {
        // SAFETY: `qp` is live.
        destroy_result(unsafe { c::ibv_cmd_destroy_qp(qp) })?;
        // SAFETY: `qp` comes from `into_verbs`. The device has stopped using its queues, and the
        // program does not use it again.
        unsafe { Qp::free(qp) };
        Ok(())
    })
}

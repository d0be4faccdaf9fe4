// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Queue pairs.

mod batch;
mod create;
mod descriptor;
mod ledger;
mod post;
mod queue;

pub(crate) use create::{create, create_ex, open};
pub(crate) use ledger::Ledger;
pub(crate) use post::{post_recv, post_send};

use crate::{
    bindings as c,
    command::Message,
    cq::Subscription,
    error::{check, check_destroyed, status},
    memory::Pages,
    object::{Held, Object},
    pd::Pd,
    srq::Srq,
};
use batch::Batch;
use descriptor::Rules;
use ferry_abi::admin::QpState;
use queue::WorkQueue;
use std::{cell::UnsafeCell, ffi::c_int};

/// An XRC target has only libibverbs' part.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Qp {
    verbs: UnsafeCell<c::verbs_qp>,
    send: Option<Sender>,
    recv: Option<WorkQueue<()>>,
    /// In place of `recv`. The subscription is dropped first.
    shared: Option<(Subscription, Held<Srq>)>,
    /// What the two queues lie in.
    pages: Option<Pages>,
    pd: Option<Held<Pd>>,
}

struct Sender {
    queue: WorkQueue<Batch>,
    rules: Rules,
}

// SAFETY: See its definition. A `verbs_qp` starts with an `ibv_qp`.
unsafe impl Object for Qp {
    type Verbs = c::ibv_qp;
}

impl Qp {
    #[inline]
    fn number(&self) -> u32 {
        // SAFETY: It does not change once the QP has been made.
        unsafe { (*self.head()).qp_num }
    }

    /// The state as the device last wrote it, if the QP has a queue for it to write to.
    #[inline]
    pub(crate) fn state(&self) -> Option<QpState> {
        self.send.as_ref()?.queue.state()
    }

    /// Drops all requests and completions, as the device has done.
    #[cold]
    fn reset(&self) {
        self.send.iter().for_each(|sender| sender.queue.reset());
        self.recv.iter().for_each(WorkQueue::reset);
        self.shared
            .iter()
            .for_each(|(subscription, _)| subscription.purge());
    }
}

#[inline(always)]
pub(crate) unsafe extern "C" fn modify(
    qp: *mut c::ibv_qp,
    attributes: *mut c::ibv_qp_attr,
    mask: c_int,
) -> c_int {
    let mut command = Message::new(());
    // SAFETY: The verbs' contract.
    status(|| unsafe {
        check(c::ibv_cmd_modify_qp(
            qp,
            attributes,
            mask,
            command.as_ptr(),
            command.size(),
        ))?;
        if mask as u32 & c::IBV_QP_STATE != 0 && (*attributes).qp_state == c::IBV_QPS_RESET {
            Qp::from_verbs(qp).reset();
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn query(
    qp: *mut c::ibv_qp,
    attributes: *mut c::ibv_qp_attr,
    mask: c_int,
    init: *mut c::ibv_qp_init_attr,
) -> c_int {
    let mut command = Message::new(());
    // SAFETY: The verbs' contract.
    unsafe { c::ibv_cmd_query_qp(qp, attributes, mask, init, command.as_ptr(), command.size()) }
}

pub(crate) unsafe extern "C" fn destroy(qp: *mut c::ibv_qp) -> c_int {
    // SAFETY: The verbs' contract. It is freed once the device has no use for it.
    status(|| unsafe { check_destroyed(c::ibv_cmd_destroy_qp(qp)).map(|()| Qp::free(qp)) })
}

// SPDX-License-Identifier: GPL-2.0

//! What this crate keeps for a queue pair (QP).
//!
//! A driver names a QP through a weak reference, the *link*, which holds the QP's events back until
//! its creator is ready for them. A QP is *live* while the Rust part that follows its
//! `struct ib_qp` is initialized.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{
    link::LinkOwner,
    object::{impl_core_object, Object},
    qp_ref::KernelQueues, //
};
use crate::bindings;
use kernel::prelude::*;

/// A QP's number has 24 bits.
const MAX_QP_NUM: u32 = (1 << 24) - 1;

/// This crate's part of a QP: its end of the driver's [`Ref`](super::qp_ref::Ref)s.
pub(crate) type Extra = LinkOwner<bindings::ib_qp, KernelQueues>;

impl_core_object!(ib_qp, Extra = Extra);

/// Gives a new QP its number, and attaches the driver's references to it.
///
/// If the number has more than 24 bits, this drops the QP's Rust part and fails with `EIO`.
///
/// # Safety
///
/// `qp` is a live QP whose driver's part is a `Q`. The RDMA core has not been told yet that it is
/// live.
pub(crate) unsafe fn publish<Q>(qp: *mut bindings::ib_qp, qp_num: u32) -> Result {
    if qp_num > MAX_QP_NUM {
        // SAFETY: The QP is live. Neither the core nor a reference can reach its Rust part yet.
        unsafe { Object::<_, Q>::destroy(qp) };
        return Err(EIO);
    }
    // SAFETY: The QP is valid, and the core does not read it until `create_qp` returns.
    unsafe { (*qp).qp_num = qp_num };
    // SAFETY: The QP is live.
    let object = unsafe { Object::<_, Q>::from_raw(qp) };
    // SAFETY: The link's owner is in the QP's Rust part, which is dropped before the QP is freed.
    unsafe { object.extra.attach(qp) };
    Ok(())
}

/// Lets events through to the handlers of a QP and of its CQs, unless an earlier call has.
///
/// # Safety
///
/// `qp` is a live QP that has been [published](publish), and its creator has finished setting it
/// up. The driver's part of the QP is a `Q`, and the driver's part of each of its CQs is a `C`.
pub(crate) unsafe fn release_events<Q, C>(qp: *mut bindings::ib_qp) {
    // SAFETY: The QP is live.
    let object = unsafe { Object::<_, Q>::from_raw(qp) };
    // SAFETY: `publish` has attached the link, and the QP's creator has finished setting it up.
    let is_first_call = unsafe { object.extra.release_events() };
    if !is_first_call {
        return;
    }
    if let Some(queues) = object.extra.payload() {
        // From here on, a kernel client's QP may complete the WRs of its SRQ.
        queues.set_modified();
    }

    // SAFETY: The QP is valid, and its send CQ is constant once it is set up.
    let send_cq = unsafe { (*qp).send_cq };
    // SAFETY: The QP is valid, and its receive CQ is constant once it is set up.
    let recv_cq = unsafe { (*qp).recv_cq };
    for cq in [send_cq, recv_cq] {
        // An XRC QP lacks one CQ or both.
        if cq.is_null() {
            continue;
        }
        // SAFETY: The core keeps a QP's CQs live for as long as the QP.
        let cq = unsafe { Object::<_, C>::from_raw(cq) };
        cq.extra.subscription.release_events();
    }
}

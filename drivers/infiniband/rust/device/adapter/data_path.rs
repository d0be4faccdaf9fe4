// SPDX-License-Identifier: GPL-2.0

//! The operations by which kernel clients post to QPs, and poll and arm CQs. None may sleep.
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers. An object is *live* while the Rust part that follows its C structure is
//! initialized. That part holds this crate's data (`extra`) and the driver's (`data`).
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::Adapter;
use crate::{
    bindings::{self, ib_cq_notify_flags},
    device::operations::Operations,
    objects::{outstanding::QueueKind, wr_list::WrList},
    values::wc::CqNotify, //
};
use core::{mem::MaybeUninit, slice};
use kernel::{error::from_result, prelude::*};

impl<T: Operations> Adapter<T> {
    /// Has `post_to_driver` consume a list of WRs for one of a QP's queues.
    ///
    /// # Safety
    ///
    /// `qp` is a live QP of a device of `T`. `first_wr` is null, or starts a list of WRs for the
    /// queue `kind`, which are valid until they complete. `bad_wr` is valid for writes.
    unsafe fn post<W>(
        qp: *mut bindings::ib_qp,
        kind: QueueKind,
        first_wr: *const W,
        bad_wr: *mut *const W,
        post_to_driver: impl Fn(&T::Qp, &mut WrList<'_, T, W>) -> Result,
    ) -> c_int {
        // SAFETY: The QP is valid, and its type does not change.
        let qp_type = unsafe { (*qp).qp_type };
        // SAFETY: The QP is live during the call.
        let qp = unsafe { Self::object(qp) };
        // Only a kernel client's QP has these queues, which record its outstanding WRs.
        let queues = qp.extra.payload().as_deref();
        let Some(target) = queues.and_then(|queues| queues.post_target(kind, qp_type)) else {
            // SAFETY: `bad_wr` is valid for writes.
            unsafe { bad_wr.write(first_wr) };
            return EINVAL.to_errno();
        };
        // SAFETY: The list is being posted to this queue, and `bad_wr` is valid for writes.
        unsafe {
            WrList::post(first_wr, target, bad_wr, |wrs| {
                post_to_driver(&qp.data, wrs)
            })
        }
    }

    /// # Safety
    ///
    /// `qp` is a live QP of a device of `T`. `first_wr` is null, or starts a list of WRs that are
    /// valid until they complete. `bad_wr` is valid for writes.
    pub(super) unsafe extern "C" fn post_send(
        qp: *mut bindings::ib_qp,
        first_wr: *const bindings::ib_send_wr,
        bad_wr: *mut *const bindings::ib_send_wr,
    ) -> c_int {
        // SAFETY: The QP is live, the list holds valid send WRs, and `bad_wr` is valid for writes.
        unsafe {
            Self::post(qp, QueueKind::Send, first_wr, bad_wr, |qp, wrs| {
                T::post_send(qp, wrs)
            })
        }
    }

    /// # Safety
    ///
    /// `qp` is a live QP of a device of `T`. `first_wr` is null, or starts a list of WRs that are
    /// valid until they complete. `bad_wr` is valid for writes.
    pub(super) unsafe extern "C" fn post_recv(
        qp: *mut bindings::ib_qp,
        first_wr: *const bindings::ib_recv_wr,
        bad_wr: *mut *const bindings::ib_recv_wr,
    ) -> c_int {
        // SAFETY: The QP is live, the list holds valid receives, and `bad_wr` is valid for writes.
        unsafe {
            Self::post(qp, QueueKind::Recv, first_wr, bad_wr, |qp, wrs| {
                T::post_recv(qp, wrs)
            })
        }
    }

    /// # Safety
    ///
    /// `cq` is a live CQ of a device of `T`. `out` is valid for writes of `num_entries`
    /// completions, and nothing else uses them.
    pub(super) unsafe extern "C" fn poll_cq(
        cq: *mut bindings::ib_cq,
        num_entries: c_int,
        out: *mut bindings::ib_wc,
    ) -> c_int {
        from_result(|| {
            if num_entries <= 0 {
                return Ok(0);
            }
            // SAFETY: The CQ is live during the call.
            let cq = unsafe { Self::object(cq) };
            let poller = cq.extra.poller.as_ref().ok_or(EINVAL)?;
            let out = out.cast::<MaybeUninit<bindings::ib_wc>>();
            // SAFETY: `out` is valid for writes of that many elements, and nothing else uses them.
            let out = unsafe { slice::from_raw_parts_mut(out, num_entries as usize) };
            let count = poller.poll(out, |completions| T::poll_cq(&cq.data, completions))?;
            Ok(count as c_int)
        })
    }

    /// Arms a CQ. Returns 1 if the client has asked about missed events, and must poll again.
    ///
    /// # Safety
    ///
    /// `cq` is a live CQ of a device of `T`.
    pub(super) unsafe extern "C" fn req_notify_cq(
        cq: *mut bindings::ib_cq,
        flags: ib_cq_notify_flags,
    ) -> c_int {
        from_result(|| {
            let kind = flags.0 & ib_cq_notify_flags::IB_CQ_SOLICITED_MASK.0;
            let notify = if kind == ib_cq_notify_flags::IB_CQ_SOLICITED.0 {
                CqNotify::Solicited
            } else {
                CqNotify::NextComp
            };
            // SAFETY: The CQ is live during the call.
            let cq = unsafe { Self::object(cq) };
            let poller = cq.extra.poller.as_ref().ok_or(EINVAL)?;
            // The CQ's completion events are dropped until the CQ has first been armed.
            cq.extra.subscription.set_armed();
            let driver_has_more = T::req_notify_cq(&cq.data, notify)?;

            // The poller, which checks the driver's completions, may be holding one back until the
            // post verb of its WR returns. Asking the poller also arranges an event for that
            // completion, so it is asked even if the client wants no report.
            let has_missed_events = poller.has_missed_events(driver_has_more);
            let wants_report = flags.0 & ib_cq_notify_flags::IB_CQ_REPORT_MISSED_EVENTS.0 != 0;
            Ok(c_int::from(has_missed_events && wants_report))
        })
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The *direct verbs* of `ferrydv.h` are functions that a program calls in this library itself,
//! bypassing libibverbs. This file has those that are not also ordinary verbs:
//! `ferrydv_modify_qp()`, `ferrydv_get_qp_state()` and `ferrydv_query_device()`. They accept
//! objects of any provider, and refuse those of others with `EOPNOTSUPP`.
//!
//! The direct verbs that post, poll and arm are the very functions that libibverbs calls, and are
//! exported where they are defined.

use crate::{
    bindings as c,
    context::Context,
    cq,
    device::is_ferry_context,
    error::{EOPNOTSUPP, Result, ensure, return_status, to_result},
    object::VerbsObject,
    qp::{self, Qp},
    srq,
};
use std::ffi::c_int;

/// Fails with `EOPNOTSUPP` unless `qp` belongs to this provider.
///
/// # Safety
///
/// `qp` must be a live QP of any provider.
#[inline]
unsafe fn ensure_ferry_qp(qp: *mut c::ibv_qp) -> Result {
    // SAFETY: `qp` is live, and its `context` never changes.
    let context = unsafe { (*qp).context };
    // SAFETY: The context of a live QP is open.
    ensure(unsafe { is_ferry_context(context) }, EOPNOTSUPP)
}

/// Does what `ibv_modify_qp()` does, without libibverbs' dispatch.
///
/// # Safety
///
/// `qp` must be a live QP of any provider, and `attr` must be readable.
// SAFETY: No other library defines symbols with the prefix `ferrydv_`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrydv_modify_qp(
    qp: *mut c::ibv_qp,
    attr: *mut c::ibv_qp_attr,
    attr_mask: c_int,
) -> c_int {
    return_status(|| {
        // SAFETY: `qp` is live.
        unsafe { ensure_ferry_qp(qp) }?;
        // SAFETY: `qp` has been found to belong to this provider, and `attr` is readable.
        to_result(unsafe { qp::modify_qp(qp, attr, attr_mask) })?;
        if attr_mask as u32 & c::IBV_QP_STATE != 0 {
            // SAFETY: `attr` is readable.
            let qp_state = unsafe { (*attr).qp_state };
            // SAFETY: `qp` is live, and `ibv_modify_qp()` writes this field in the same way.
            unsafe { (*qp).state = qp_state };
        }
        Ok(())
    })
}

/// Asks the kernel for the state of `qp`.
///
/// # Safety
///
/// `qp` must be a live QP of this provider.
unsafe fn query_qp_state(qp: *mut c::ibv_qp) -> Result<c::ibv_qp_state> {
    let mut attr = c::ibv_qp_attr::default();
    let mut init_attr = c::ibv_qp_init_attr::default();
    // SAFETY: `qp` is live, and both structures are writable.
    to_result(unsafe { qp::query_qp(qp, &mut attr, c::IBV_QP_STATE as c_int, &mut init_attr) })?;
    Ok(attr.qp_state)
}

/// Stores the state of `qp` in `state`. The device writes the state to the send queue's memory, so
/// only an XRC target QP, which has no queues, needs a system call.
///
/// # Safety
///
/// `qp` must be a live QP of any provider, and `state` must be valid for writing.
// SAFETY: No other library defines symbols with the prefix `ferrydv_`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrydv_get_qp_state(
    qp: *mut c::ibv_qp,
    state: *mut c::ibv_qp_state,
) -> c_int {
    return_status(|| {
        // SAFETY: `qp` is live.
        unsafe { ensure_ferry_qp(qp) }?;
        // SAFETY: `qp` is live, and has been found to belong to this provider.
        let ferry_qp = unsafe { Qp::from_verbs(qp) };
        let qp_state = match ferry_qp.state() {
            // The device numbers the states as verbs do.
            Some(qp_state) => qp_state as c::ibv_qp_state,
            // SAFETY: `qp` is live, and has been found to belong to this provider.
            None => unsafe { query_qp_state(qp) }?,
        };
        // SAFETY: `state` is valid for writing.
        unsafe { state.write(qp_state) };
        Ok(())
    })
}

/// Stores in `device_attr` the attributes that the device had when it was opened.
///
/// # Safety
///
/// `context` must be an open context of any provider, and `device_attr` must be valid for writing.
// SAFETY: No other library defines symbols with the prefix `ferrydv_`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrydv_query_device(
    context: *mut c::ibv_context,
    device_attr: *mut c::ibv_device_attr,
) -> c_int {
    return_status(|| {
        // SAFETY: `context` is open.
        ensure(unsafe { is_ferry_context(context) }, EOPNOTSUPP)?;
        // SAFETY: `context` is open, and has been found to belong to this provider.
        let context = unsafe { Context::from_verbs(context) };
        // SAFETY: `device_attr` is valid for writing.
        unsafe { device_attr.write(context.device.attr) };
        Ok(())
    })
}

/// Fails to compile unless each function has the type that `ferrydv.h` declares: the elements of an
/// array must have one type.
macro_rules! assert_declared_as {
    ($($declared:ident = $defined:path,)*) => {
        $(const _: () = { let _ = [c::$declared, $defined]; };)*
    };
}

assert_declared_as! {
    ferrydv_arm_cq = cq::req_notify_cq,
    ferrydv_get_qp_state = ferrydv_get_qp_state,
    ferrydv_modify_qp = ferrydv_modify_qp,
    ferrydv_poll_cq_array = cq::poll_cq,
    ferrydv_post_recv = qp::post_recv,
    ferrydv_post_send = qp::post_send,
    ferrydv_post_srq_recv = srq::post_srq_recv,
    ferrydv_query_device = ferrydv_query_device,
}

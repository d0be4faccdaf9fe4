// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The direct verbs of `ferrydv.h` that are not also ordinary ones.
//!
//! Those that post, poll and arm are the very functions that libibverbs calls, and are exported
//! where they are defined. These ones may be given another provider's objects.

use crate::{
    bindings as c,
    context::Context,
    device::is_ours,
    error::{EOPNOTSUPP, check, ensure, status},
    object::Object,
    qp::{self, Qp},
};
use std::ffi::c_int;

// SAFETY: The name is in this library's own prefix.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrydv_modify_qp(
    qp: *mut c::ibv_qp,
    attributes: *mut c::ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: The verbs' contract, once the QP is known to be ours.
    status(|| unsafe {
        ensure(is_ours((*qp).context), EOPNOTSUPP)?;
        check(qp::modify(qp, attributes, mask))?;
        if mask as u32 & c::IBV_QP_STATE != 0 {
            (*qp).state = (*attributes).qp_state;
        }
        Ok(())
    })
}

// SAFETY: The name is in this library's own prefix.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrydv_get_qp_state(
    qp: *mut c::ibv_qp,
    state: *mut c::ibv_qp_state,
) -> c_int {
    // SAFETY: The verbs' contract, once the QP is known to be ours.
    status(|| unsafe {
        ensure(is_ours((*qp).context), EOPNOTSUPP)?;
        // The device numbers states as verbs do.
        *state = match Qp::from_verbs(qp).state() {
            Some(known) => known as c::ibv_qp_state,
            None => {
                let (mut attributes, mut init) = Default::default();
                check(qp::query(
                    qp,
                    &mut attributes,
                    c::IBV_QP_STATE as c_int,
                    &mut init,
                ))?;
                attributes.qp_state
            }
        };
        Ok(())
    })
}

// SAFETY: The name is in this library's own prefix.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferrydv_query_device(
    context: *mut c::ibv_context,
    attributes: *mut c::ibv_device_attr,
) -> c_int {
    // SAFETY: The verbs' contract, once the context is known to be ours.
    status(|| unsafe {
        ensure(is_ours(context), EOPNOTSUPP)?;
        *attributes = Context::from_verbs(context).attributes;
        Ok(())
    })
}

/// Fails to compile unless each function has the type that the header gives it.
macro_rules! declared_as {
    ($($declared:ident = $defined:path,)*) => {
        $(const _: () = { let _ = [c::$declared, $defined]; };)*
    };
}

declared_as! {
    ferrydv_arm_cq = crate::cq::arm,
    ferrydv_get_qp_state = ferrydv_get_qp_state,
    ferrydv_modify_qp = ferrydv_modify_qp,
    ferrydv_poll_cq_array = crate::cq::poll,
    ferrydv_post_recv = qp::post_recv,
    ferrydv_post_send = qp::post_send,
    ferrydv_post_srq_recv = crate::srq::post,
    ferrydv_query_device = ferrydv_query_device,
}

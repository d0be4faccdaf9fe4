// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Memory windows (MWs). The provider keeps no state of its own for them.

use crate::{
    bindings as c,
    command::UverbsBuffer,
    error::{destroy_result, return_pointer, return_status, to_result},
    object::{HeapBox, VerbsObject},
    qp,
};
use ferry_abi::roce::key;
use std::{cell::UnsafeCell, ffi::c_int, ptr};

/// A memory window.
#[repr(C)]
#[derive(Default)]
struct Mw(UnsafeCell<c::ibv_mw>);

// SAFETY: `Mw` is `repr(C)`, and its only field is an `ibv_mw` in an `UnsafeCell`.
unsafe impl VerbsObject for Mw {
    type Verbs = c::ibv_mw;
}

/// Implements `ibv_alloc_mw()`.
///
/// # Safety
///
/// `pd` must be a live PD of this provider.
pub(crate) unsafe extern "C" fn alloc_mw(
    pd: *mut c::ibv_pd,
    mw_type: c::ibv_mw_type,
) -> *mut c::ibv_mw {
    return_pointer(|| {
        let mw = HeapBox::new(Mw::default())?;
        let mut cmd = UverbsBuffer::core_only();
        let mut resp = UverbsBuffer::core_only();
        // SAFETY: `pd` is live, `mw` is new, and each buffer is passed with its size.
        to_result(unsafe {
            c::ibv_cmd_alloc_mw(
                pd,
                mw_type,
                mw.verbs_ptr(),
                cmd.as_mut_ptr(),
                cmd.size(),
                resp.as_mut_ptr(),
                resp.size(),
            )
        })?;
        Ok(mw.into_verbs())
    })
}

/// Implements `ibv_dealloc_mw()`.
///
/// # Safety
///
/// `mw` must come from [`alloc_mw`], and must not be used again if this succeeds.
pub(crate) unsafe extern "C" fn dealloc_mw(mw: *mut c::ibv_mw) -> c_int {
    return_status(|| {
        // SAFETY: `mw` is live.
        destroy_result(unsafe { c::ibv_cmd_dealloc_mw(mw) })?;
        // SAFETY: `alloc_mw` got `mw` from `into_verbs`, and the program does not use it again.
        unsafe { Mw::free(mw) };
        Ok(())
    })
}

/// Implements `ibv_bind_mw()`, for an MW of type 1: chooses the MW's next rkey, and posts a bind
/// WR.
///
/// # Safety
///
/// `qp` must be a live QP of this provider, and `mw` a live MW that no other thread uses. `mw_bind`
/// must be readable, and the MR in it null or live.
pub(crate) unsafe extern "C" fn bind_mw(
    qp: *mut c::ibv_qp,
    mw: *mut c::ibv_mw,
    mw_bind: *mut c::ibv_mw_bind,
) -> c_int {
    // SAFETY: `mw` is live.
    let old_rkey = unsafe { (*mw).rkey };
    // SAFETY: `mw_bind` is readable.
    let mw_bind = unsafe { &*mw_bind };
    // As in `ibv_inc_rkey()`, only the lowest byte of the rkey, which `ferry_abi` calls its
    // variant, is incremented.
    let rkey = key::with_variant(old_rkey, old_rkey.wrapping_add(1));
    let mut wr = c::ibv_send_wr {
        wr_id: mw_bind.wr_id,
        opcode: c::IBV_WR_BIND_MW,
        send_flags: mw_bind.send_flags,
        ..Default::default()
    };
    wr.__bindgen_anon_2.bind_mw = c::ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
        mw,
        rkey,
        bind_info: mw_bind.bind_info,
    };
    return_status(|| {
        let mut bad_wr = ptr::null_mut();
        // SAFETY: `qp` is live, and `wr` is a list of one WR whose MW is live and whose MR is null
        // or live.
        to_result(unsafe { qp::post_send(qp, &mut wr, &mut bad_wr) })?;
        // SAFETY: `mw` is live, and no other thread uses it.
        unsafe { (*mw).rkey = rkey };
        Ok(())
    })
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Memory windows.

use crate::{
    bindings as c,
    command::Message,
    error::{check, check_destroyed, pointer, status},
    object::{Heap, Object},
    qp,
};
use ferry_abi::roce::key;
use std::{cell::UnsafeCell, ffi::c_int, ptr};

#[repr(C)]
#[derive(Default)]
struct Mw(UnsafeCell<c::ibv_mw>);

// SAFETY: See its definition.
unsafe impl Object for Mw {
    type Verbs = c::ibv_mw;
}

/// The key of the window that `key` names, with the variant that `wanted` has.
pub(crate) fn with_variant(key: u32, wanted: u32) -> u32 {
    (key & !key::VARIANT.mask()) | (wanted & key::VARIANT.mask())
}

pub(crate) unsafe extern "C" fn alloc(pd: *mut c::ibv_pd, kind: c::ibv_mw_type) -> *mut c::ibv_mw {
    pointer(|| {
        let mw = Heap::new(Mw::default())?;
        let (mut command, mut response) = (Message::new(()), Message::new(()));
        let (size, room) = (command.size(), response.size());
        let (command, response) = (command.as_ptr(), response.as_ptr());
        // SAFETY: The verbs' contract, and the buffers have these sizes.
        check(unsafe { c::ibv_cmd_alloc_mw(pd, kind, mw.verbs(), command, size, response, room) })?;
        Ok(mw.into_verbs())
    })
}

pub(crate) unsafe extern "C" fn dealloc(mw: *mut c::ibv_mw) -> c_int {
    // SAFETY: The verbs' contract.
    status(|| unsafe { check_destroyed(c::ibv_cmd_dealloc_mw(mw)).map(|()| Mw::free(mw)) })
}

/// Binds a window of type 1, whose next key is ours to choose.
pub(crate) unsafe extern "C" fn bind(
    qp: *mut c::ibv_qp,
    mw: *mut c::ibv_mw,
    bind: *mut c::ibv_mw_bind,
) -> c_int {
    // SAFETY: The verbs' contract.
    let (key, bind) = unsafe { ((*mw).rkey, &*bind) };
    let rkey = with_variant(key, key.wrapping_add(1));
    let mut request = c::ibv_send_wr {
        wr_id: bind.wr_id,
        opcode: c::IBV_WR_BIND_MW,
        send_flags: bind.send_flags,
        ..Default::default()
    };
    request.__bindgen_anon_2.bind_mw = c::ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
        mw,
        rkey,
        bind_info: bind.bind_info,
    };
    // SAFETY: The verbs' contract, which covers all that the request points to.
    status(|| unsafe {
        check(qp::post_send(qp, &mut request, &mut ptr::null_mut()))?;
        (*mw).rkey = rkey;
        Ok(())
    })
}

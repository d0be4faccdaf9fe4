// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! XRC domains.

use crate::{
    bindings as c,
    command::Message,
    error::{EINVAL, Result, check, check_destroyed, ensure, pointer, status},
    object::{Heap, Object},
};
use std::{cell::UnsafeCell, ffi::c_int};

#[repr(C)]
#[derive(Default)]
struct Xrcd(UnsafeCell<c::verbs_xrcd>);

// SAFETY: See its definition.
unsafe impl Object for Xrcd {
    type Verbs = c::verbs_xrcd;
}

/// Fails unless an argument names a domain of `context`.
///
/// # Safety
///
/// `xrcd` is null or alive.
pub(crate) unsafe fn ensure_of(context: *mut c::ibv_context, xrcd: *mut c::ibv_xrcd) -> Result {
    // SAFETY: By the caller's promise.
    ensure(
        unsafe { xrcd.as_ref() }.is_some_and(|xrcd| xrcd.context == context),
        EINVAL,
    )
}

pub(crate) unsafe extern "C" fn open(
    context: *mut c::ibv_context,
    init: *mut c::ibv_xrcd_init_attr,
) -> *mut c::ibv_xrcd {
    pointer(|| {
        let xrcd = Heap::new(Xrcd::default())?;
        let (verbs, known) = (xrcd.verbs(), size_of::<c::verbs_xrcd>() as c_int);
        let (mut command, mut response) = (Message::new(()), Message::new(()));
        let (size, room) = (command.size(), response.size());
        let (command, response) = (command.as_ptr(), response.as_ptr());
        // SAFETY: The verbs' contract, and the buffers have these sizes.
        check(unsafe {
            c::ibv_cmd_open_xrcd(context, verbs, known, init, command, size, response, room)
        })?;
        Ok(xrcd.into_verbs().cast())
    })
}

pub(crate) unsafe extern "C" fn close(xrcd: *mut c::ibv_xrcd) -> c_int {
    let xrcd = xrcd.cast();
    // SAFETY: The verbs' contract. An `ibv_xrcd` is the start of its `verbs_xrcd`.
    status(|| unsafe { check_destroyed(c::ibv_cmd_close_xrcd(xrcd)).map(|()| Xrcd::free(xrcd)) })
}

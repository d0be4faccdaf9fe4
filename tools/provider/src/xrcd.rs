// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! XRC domains (XRCDs). The provider keeps no state of its own for them.

use crate::{
    bindings as c,
    command::UverbsBuffer,
    error::{EINVAL, Result, destroy_result, ensure, return_pointer, return_status, to_result},
    object::{HeapBox, VerbsObject},
};
use std::{cell::UnsafeCell, ffi::c_int};

/// An XRC domain.
#[repr(C)]
#[derive(Default)]
struct Xrcd(UnsafeCell<c::verbs_xrcd>);

// SAFETY: `Xrcd` is `repr(C)`, and its only field is a `verbs_xrcd` in an `UnsafeCell`.
unsafe impl VerbsObject for Xrcd {
    type Verbs = c::verbs_xrcd;
}

/// Fails with `EINVAL` unless `xrcd` is an XRCD of `context`.
///
/// # Safety
///
/// `xrcd` must be null or a live XRCD of any provider.
pub(crate) unsafe fn ensure_in_context(
    context: *mut c::ibv_context,
    xrcd: *mut c::ibv_xrcd,
) -> Result {
    // SAFETY: `xrcd` is null or live.
    let xrcd = unsafe { xrcd.as_ref() }.ok_or(EINVAL)?;
    ensure(xrcd.context == context, EINVAL)
}

/// Implements `ibv_open_xrcd()`.
///
/// # Safety
///
/// `context` must be an open context of this provider, and `attr` must be readable.
pub(crate) unsafe extern "C" fn open_xrcd(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_xrcd_init_attr,
) -> *mut c::ibv_xrcd {
    return_pointer(|| {
        let xrcd = HeapBox::new(Xrcd::default())?;
        let mut cmd = UverbsBuffer::core_only();
        let mut resp = UverbsBuffer::core_only();
        // SAFETY: `context` is open, `attr` is readable, and the new XRCD and both buffers are
        // passed with their sizes.
        to_result(unsafe {
            c::ibv_cmd_open_xrcd(
                context,
                xrcd.verbs_ptr(),
                size_of::<c::verbs_xrcd>() as c_int,
                attr,
                cmd.as_mut_ptr(),
                cmd.size(),
                resp.as_mut_ptr(),
                resp.size(),
            )
        })?;
        // A `verbs_xrcd` starts with its `ibv_xrcd`.
        Ok(xrcd.into_verbs().cast())
    })
}

/// Implements `ibv_close_xrcd()`.
///
/// # Safety
///
/// `xrcd` must come from [`open_xrcd`], and must not be used again if this succeeds.
pub(crate) unsafe extern "C" fn close_xrcd(xrcd: *mut c::ibv_xrcd) -> c_int {
    let xrcd = xrcd.cast::<c::verbs_xrcd>();
    return_status(|| {
        // SAFETY: `xrcd` is the live `verbs_xrcd` that `open_xrcd` returned.
        destroy_result(unsafe { c::ibv_cmd_close_xrcd(xrcd) })?;
        // SAFETY: `open_xrcd` got `xrcd` from `into_verbs`, and the program does not use it again.
        unsafe { Xrcd::free(xrcd) };
        Ok(())
    })
}

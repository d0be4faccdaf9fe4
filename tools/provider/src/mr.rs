// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Memory regions (MRs). The provider keeps no state of its own for them.

use crate::{
    bindings as c,
    command::UverbsBuffer,
    error::{destroy_result, return_pointer, return_status, to_result},
    object::{HeapBox, VerbsObject},
    pd::Pd,
};
use std::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
    ptr,
};

/// A memory region.
#[repr(C)]
#[derive(Default)]
struct Mr(UnsafeCell<c::verbs_mr>);

// SAFETY: `Mr` is `repr(C)`, and its only field is a `verbs_mr` in an `UnsafeCell`.
unsafe impl VerbsObject for Mr {
    type Verbs = c::verbs_mr;
}

/// Allocates an MR, and has the uverbs `command` fill it in. Returns the MR, or null with the error
/// in `errno`.
fn new_mr(command: impl FnOnce(*mut c::verbs_mr) -> c_int) -> *mut c::ibv_mr {
    return_pointer(|| {
        let mr = HeapBox::new(Mr::default())?;
        to_result(command(mr.verbs_ptr()))?;
        // A `verbs_mr` starts with its `ibv_mr`.
        Ok(mr.into_verbs().cast())
    })
}

/// Implements `ibv_reg_mr()` and `ibv_reg_mr_iova2()`.
///
/// # Safety
///
/// `pd` must be a live PD of this provider.
pub(crate) unsafe extern "C" fn reg_mr(
    pd: *mut c::ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut c::ibv_mr {
    let mut cmd = UverbsBuffer::core_only();
    let mut resp = UverbsBuffer::core_only();
    // SAFETY: `pd` is live, `mr` is new, and each buffer is passed with its size. The kernel checks
    // the range of addresses.
    new_mr(|mr| unsafe {
        c::ibv_cmd_reg_mr(
            pd,
            addr,
            length,
            iova,
            access,
            mr,
            cmd.as_mut_ptr(),
            cmd.size(),
            resp.as_mut_ptr(),
            resp.size(),
        )
    })
}

/// Implements `ibv_reg_dmabuf_mr()`.
///
/// # Safety
///
/// `pd` must be a live PD of this provider.
pub(crate) unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut c::ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> *mut c::ibv_mr {
    let driver_attrs = ptr::null_mut();
    // SAFETY: `pd` is live, `mr` is new, and `driver_attrs` may be null.
    new_mr(|mr| unsafe {
        c::ibv_cmd_reg_dmabuf_mr(pd, offset, length, iova, fd, access, mr, driver_attrs)
    })
}

/// Implements `ibv_import_mr()`.
///
/// # Safety
///
/// `pd` must be a live PD of this provider.
pub(crate) unsafe extern "C" fn import_mr(pd: *mut c::ibv_pd, mr_handle: u32) -> *mut c::ibv_mr {
    // SAFETY: `pd` is live, and `mr` is new.
    new_mr(|mr| unsafe { c::ibv_cmd_query_mr(pd, mr, mr_handle) })
}

/// Implements `ibv_rereg_mr()`.
///
/// # Safety
///
/// `mr` must be a live MR of this provider that no other thread uses. With
/// `IBV_REREG_MR_CHANGE_PD`, `pd` must be null or a live PD of any provider.
pub(crate) unsafe extern "C" fn rereg_mr(
    mr: *mut c::verbs_mr,
    flags: c_int,
    pd: *mut c::ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> c_int {
    let flags = flags as u32;
    let iova = addr.addr() as u64;
    return_status(|| {
        if flags & c::IBV_REREG_MR_CHANGE_PD != 0 {
            // SAFETY: `mr` is live.
            let context = unsafe { (*mr).ibv_mr.context };
            // SAFETY: The MR's context belongs to this provider, and `pd` is null or live.
            unsafe { Pd::in_context(context, pd) }?;
        }
        let mut cmd = UverbsBuffer::core_only();
        let mut resp = UverbsBuffer::core_only();
        // SAFETY: `mr` is live, `pd` has been checked if `flags` makes libibverbs read it, and each
        // buffer is passed with its size.
        to_result(unsafe {
            c::ibv_cmd_rereg_mr(
                mr,
                flags,
                addr,
                length,
                iova,
                access,
                pd,
                cmd.as_mut_ptr(),
                cmd.size(),
                resp.as_mut_ptr(),
                resp.size(),
            )
        })?;
        if flags & c::IBV_REREG_MR_CHANGE_ACCESS != 0 {
            // SAFETY: `mr` is live, and no other thread uses it.
            unsafe { (*mr).access = access };
        }
        Ok(())
    })
}

/// Implements `ibv_dereg_mr()`.
///
/// # Safety
///
/// `mr` must be a live MR of this provider, and must not be used again if this succeeds.
pub(crate) unsafe extern "C" fn dereg_mr(mr: *mut c::verbs_mr) -> c_int {
    return_status(|| {
        // SAFETY: `mr` is live.
        destroy_result(unsafe { c::ibv_cmd_dereg_mr(mr) })?;
        // SAFETY: `new_mr` got `mr` from `into_verbs`, and the program does not use it again.
        unsafe { Mr::free(mr) };
        Ok(())
    })
}

/// Implements `ibv_unimport_mr()`, which leaves the kernel's MR alone.
///
/// # Safety
///
/// `mr` must be a live MR of this provider, and must not be used again.
pub(crate) unsafe extern "C" fn unimport_mr(mr: *mut c::ibv_mr) {
    // SAFETY: `new_mr` got `mr` from `into_verbs`, and the program does not use it again.
    unsafe { Mr::free(mr.cast()) }
}

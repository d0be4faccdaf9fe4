// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Memory regions.

use crate::{
    bindings as c,
    command::Message,
    error::{check, check_destroyed, pointer, status},
    object::{Heap, Object},
    pd::Pd,
};
use std::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
    ptr,
};

#[repr(C)]
#[derive(Default)]
struct Mr(UnsafeCell<c::verbs_mr>);

// SAFETY: See its definition.
unsafe impl Object for Mr {
    type Verbs = c::verbs_mr;
}

/// Makes a region that `command` fills in.
fn make(command: impl FnOnce(*mut c::verbs_mr) -> c_int) -> *mut c::ibv_mr {
    pointer(|| {
        let mr = Heap::new(Mr::default())?;
        check(command(mr.verbs()))?;
        Ok(mr.into_verbs().cast())
    })
}

pub(crate) unsafe extern "C" fn register(
    pd: *mut c::ibv_pd,
    start: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut c::ibv_mr {
    let (mut command, mut response) = (Message::new(()), Message::new(()));
    let (size, room) = (command.size(), response.size());
    let (command, response) = (command.as_ptr(), response.as_ptr());
    // SAFETY: The verbs' contract, and the buffers have these sizes.
    make(|mr| unsafe {
        c::ibv_cmd_reg_mr(
            pd, start, length, iova, access, mr, command, size, response, room,
        )
    })
}

pub(crate) unsafe extern "C" fn register_dmabuf(
    pd: *mut c::ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> *mut c::ibv_mr {
    // SAFETY: The verbs' contract.
    make(|mr| unsafe {
        c::ibv_cmd_reg_dmabuf_mr(pd, offset, length, iova, fd, access, mr, ptr::null_mut())
    })
}

pub(crate) unsafe extern "C" fn import(pd: *mut c::ibv_pd, handle: u32) -> *mut c::ibv_mr {
    // SAFETY: The verbs' contract.
    make(|mr| unsafe { c::ibv_cmd_query_mr(pd, mr, handle) })
}

pub(crate) unsafe extern "C" fn reregister(
    mr: *mut c::verbs_mr,
    flags: c_int,
    pd: *mut c::ibv_pd,
    start: *mut c_void,
    length: usize,
    access: c_int,
) -> c_int {
    let (mut command, mut response) = (Message::new(()), Message::new(()));
    let (size, room) = (command.size(), response.size());
    let (command, response) = (command.as_ptr(), response.as_ptr());
    let (flags, iova) = (flags as u32, start.addr() as u64);
    // SAFETY: The verbs' contract, and the buffers have these sizes.
    status(|| unsafe {
        if flags & c::IBV_REREG_MR_CHANGE_PD != 0 {
            Pd::of((*mr).ibv_mr.context, pd)?;
        }
        check(c::ibv_cmd_rereg_mr(
            mr, flags, start, length, iova, access, pd, command, size, response, room,
        ))?;
        if flags & c::IBV_REREG_MR_CHANGE_ACCESS != 0 {
            (*mr).access = access;
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn deregister(mr: *mut c::verbs_mr) -> c_int {
    // SAFETY: The verbs' contract.
    status(|| unsafe { check_destroyed(c::ibv_cmd_dereg_mr(mr)).map(|()| Mr::free(mr)) })
}

pub(crate) unsafe extern "C" fn unimport(mr: *mut c::ibv_mr) {
    // SAFETY: The verbs' contract. An `ibv_mr` is the start of its `verbs_mr`.
    unsafe { Mr::free(mr.cast()) }
}

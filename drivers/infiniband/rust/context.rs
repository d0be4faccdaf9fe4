// SPDX-License-Identifier: GPL-2.0

//! User contexts.

use crate::{
    bindings,
    mmap,
    object::{status, Object},
    Operations, //
};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed}, //
};

/// With whether the core has begun to destroy what the process has left behind.
pub(crate) type ContextObject<T> =
    Object<bindings::ib_ucontext, <T as Operations>::Context, Atomic<bool>>;

/// Whether a destroy for `context` may fail. One that the core makes by itself may not: it would
/// warn, and leak the object.
///
/// # Safety
///
/// `context` is null, or a live context of a device of `T`.
pub(crate) unsafe fn takes_errors<T: Operations>(context: *mut bindings::ib_ucontext) -> bool {
    if context.is_null() {
        return false;
    }
    // SAFETY: It is not null, so it is a live context of a device of `T`.
    let is_closing = &unsafe { ContextObject::<T>::get(context) }.extra;
    // The core's `hw_destroy_rwsem` orders the flag.
    !is_closing.load(Relaxed)
}

pub(crate) fn ops<T: Operations>() -> &'static bindings::ib_device_ops {
    ops! {
        alloc_ucontext: Some(alloc_ucontext::<T>),
        dealloc_ucontext: Some(dealloc_ucontext::<T>),
        disassociate_ucontext: Some(disassociate_ucontext),
        ufile_hw_cleanup: Some(ufile_hw_cleanup::<T>),
        mmap: Some(mmap::mmap::<T>),
        mmap_free: Some(mmap::free),
        size_ib_ucontext: size_of::<ContextObject<T>>(),
    }
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn alloc_ucontext<T: Operations>(
    context: *mut bindings::ib_ucontext,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes an allocation of the size that the table names with its device set,
    // and this call's udata, whose context is that allocation. The driver gets only the `Caller`.
    status(unsafe {
        ContextObject::<T>::create(
            context,
            (*context).device,
            udata,
            Atomic::new(false),
            |driver: &T, user, place| place.fill(driver.alloc_context(user.ok_or(EINVAL)?)),
        )
    })
}

/// # Safety
///
/// `context` is a live context of a device of `T`, which has no objects left and is not used again.
unsafe extern "C" fn dealloc_ucontext<T: Operations>(context: *mut bindings::ib_ucontext) {
    // SAFETY: The core has destroyed the context's objects, and frees it next.
    unsafe { ContextObject::<T>::destroy(context) };
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn ufile_hw_cleanup<T: Operations>(file: *mut bindings::ib_uverbs_file) {
    // SAFETY: The core passes a file that still has its live context.
    let context = unsafe { ContextObject::<T>::get(bindings::ib_uverbs_file_context(file)) };
    context.extra.store(true, Relaxed);
}

/// Its presence lets the core remove a device whose files are open. The core does all the work.
extern "C" fn disassociate_ucontext(_: *mut bindings::ib_ucontext) {}

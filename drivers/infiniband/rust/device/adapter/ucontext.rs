// SPDX-License-Identifier: GPL-2.0

//! The operations on user contexts.
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers. An object is *live* while the Rust part that follows its C structure is
//! initialized. That part holds this crate's data (`extra`) and the driver's (`data`), which
//! `place.fill` builds.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{copy_to_attr, to_status, Adapter};
use crate::{
    bindings,
    device::operations::{Operations, Refused},
    objects::{mmap, object::Object, ucontext::Extra}, //
};
use kernel::{error::from_result, prelude::*};

impl<T: Operations> Adapter<T> {
    /// # Safety
    ///
    /// `context` is the core's allocation for a new context of a device of `T`. `udata` belongs to
    /// the running system call, whose context is that allocation.
    pub(super) unsafe extern "C" fn alloc_ucontext(
        context: *mut bindings::ib_ucontext,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        // SAFETY: The core has set the context's device, and the core keeps the device's state
        // until this callback has returned.
        let driver = unsafe { Self::driver(context) };
        // `Self::create` would give the driver a `User`, which leads to the driver's part of the
        // context, but the context is not live yet.
        // SAFETY: The allocation is new, and has the size that `size_ib_ucontext` names. The
        // context of `udata` is the object itself, whose C part outlives its Rust part.
        to_status(unsafe {
            Object::<_, T::Context>::create(context, udata, Extra::new(), |caller, place| {
                let mut caller = caller.ok_or(EINVAL)?;
                place.fill(driver.alloc_context(&mut caller))
            })
        })
    }

    /// # Safety
    ///
    /// `context` is a live context of a device of `T`, and `attrs` belongs to the running system
    /// call.
    pub(super) unsafe extern "C" fn query_ucontext(
        context: *mut bindings::ib_ucontext,
        attrs: *mut bindings::uverbs_attr_bundle,
    ) -> c_int {
        from_result(|| {
            let attr = T::QUERY_UCONTEXT_ATTR.ok_or(EOPNOTSUPP)?;
            // SAFETY: The context belongs to a device of `T`, and the core keeps the device's state
            // until this callback has returned.
            let driver = unsafe { Self::driver(context) };
            // SAFETY: The context is live during the call.
            let context = unsafe { Self::data(context) };
            let response = driver.query_ucontext(context)?;
            // SAFETY: `attrs` belongs to the running system call.
            unsafe { copy_to_attr(attrs, attr.id, &response) }?;
            Ok(0)
        })
    }

    /// Learns that the core is about to destroy the objects that a process has left behind.
    ///
    /// # Safety
    ///
    /// `file` is valid, and has a live context of a device of `T`.
    pub(super) unsafe extern "C" fn ufile_hw_cleanup(file: *mut bindings::ib_uverbs_file) {
        // SAFETY: `file` is valid.
        let context = unsafe { bindings::ib_uverbs_file_context(file) };
        // SAFETY: The file's context is live, and belongs to a device of `T`.
        let context = unsafe { Self::object(context) };
        // From here on, the driver cannot refuse to destroy an object of this context.
        context.extra.set_closing();
    }

    /// Does nothing. Without this operation, unregistering a device would wait until every process
    /// has closed it.
    pub(super) extern "C" fn disassociate_ucontext(_context: *mut bindings::ib_ucontext) {}

    /// # Safety
    ///
    /// `context` is a live context of a device of `T`. It has no objects, and is not used again.
    pub(super) unsafe extern "C" fn dealloc_ucontext(context: *mut bindings::ib_ucontext) {
        // SAFETY: The context is live, and nothing uses it any more.
        unsafe { Self::destroy(context) };
    }

    /// # Safety
    ///
    /// `context` is a live context of a device of `T`, and `mmap` is setting up `vma` on its file.
    pub(super) unsafe extern "C" fn mmap(
        context: *mut bindings::ib_ucontext,
        vma: *mut bindings::vm_area_struct,
    ) -> c_int {
        // SAFETY: The context is live and one of this crate's, and `mmap` is setting up `vma`.
        let result = unsafe { mmap::mmap(context, vma) };
        if result.is_err() {
            // SAFETY: The context belongs to a device of `T`, and the core keeps the device's state
            // until this callback has returned.
            let driver = unsafe { Self::driver(context) };
            driver.note_refusal(Refused::Mmap);
        }
        to_status(result)
    }
}

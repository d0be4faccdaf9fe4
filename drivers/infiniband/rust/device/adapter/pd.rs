// SPDX-License-Identifier: GPL-2.0

//! The operations on protection domains (PDs).
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers. An object is *live* while the Rust part that follows its C structure is
//! initialized. `place.fill` builds the driver's data there. `ask_to_destroy` lets the driver
//! refuse a process's call to destroy an object.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{to_status, Adapter};
use crate::{bindings, device::operations::Operations, objects::udata::Udata};
use kernel::{error::from_result, prelude::*};

impl<T: Operations> Adapter<T> {
    /// # Safety
    ///
    /// `pd` is the core's allocation for a new PD of a device of `T`. `udata` is null, or belongs
    /// to the running system call.
    pub(super) unsafe extern "C" fn alloc_pd(
        pd: *mut bindings::ib_pd,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        // SAFETY: `pd` is the core's new allocation, and the core destroys a process's PD before
        // the context of `udata`.
        to_status(unsafe {
            Self::create(pd, udata, (), |driver, user, place| {
                place.fill(driver.alloc_pd(user))
            })
        })
    }

    /// # Safety
    ///
    /// `pd` is a live PD of a device of `T`. No object uses it, and the core does not either after
    /// this has succeeded. `udata` is null, or belongs to the running system call.
    pub(super) unsafe extern "C" fn dealloc_pd(
        pd: *mut bindings::ib_pd,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        from_result(|| {
            // SAFETY: `udata` is null, or belongs to the running system call.
            let context = unsafe { Udata::context_of(udata) };
            // SAFETY: The PD is live. `context` is null or the PD's own, which outlives it.
            unsafe { Self::ask_to_destroy(pd, context, T::try_dealloc_pd) }?;
            // SAFETY: The PD is live, and nothing uses it once this verb succeeds.
            unsafe { Self::destroy(pd) };
            Ok(0)
        })
    }
}

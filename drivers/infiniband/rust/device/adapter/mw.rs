// SPDX-License-Identifier: GPL-2.0

//! The operations on memory windows (MWs).
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers. An object is *live* while the Rust part that follows its C structure is
//! initialized. `place.fill` builds the driver's data there. `ask_to_destroy` lets the driver
//! refuse a process's call to destroy an object.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{uobject_context, Adapter};
use crate::{
    bindings,
    device::operations::mw::MwOperations,
    objects::udata::Udata,
    values::mr::MwType, //
};
use core::ptr;
use kernel::{error::from_result, prelude::*};

impl<T: MwOperations> Adapter<T> {
    /// # Safety
    ///
    /// `mw` is the core's allocation for a new MW in a live PD of a device of `T`. `udata` belongs
    /// to the running system call.
    pub(super) unsafe extern "C" fn alloc_mw(
        mw: *mut bindings::ib_mw,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        from_result(|| {
            // The driver is not shown the udata, so the process must not send driver data.
            // SAFETY: `udata` belongs to the running system call.
            unsafe { Udata::refuse_request(udata) }?;
            // SAFETY: The MW is valid, and the core has set its type.
            let mw_type = MwType::try_from(unsafe { (*mw).type_ })?;
            // SAFETY: The MW is valid, and the core has set its PD.
            let pd = unsafe { (*mw).pd };
            // SAFETY: The PD belongs to the same device, and is live during the call.
            let pd = unsafe { Self::data(pd) };

            let mut rkey = 0;
            // SAFETY: `mw` is the core's new allocation, and the udata is null.
            unsafe {
                Self::create(mw, ptr::null_mut(), (), |driver, _, place| {
                    place.fill(driver.alloc_mw(pd, mw_type, &mut rkey))
                })
            }?;
            // SAFETY: The MW is valid, and the core does not read it until this verb returns.
            unsafe { (*mw).rkey = rkey };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `mw` is a live MW of a device of `T`. Nothing uses it after this has succeeded.
    pub(super) unsafe extern "C" fn dealloc_mw(mw: *mut bindings::ib_mw) -> c_int {
        from_result(|| {
            // SAFETY: The MW is valid, and its uobject does not change.
            let uobject = unsafe { (*mw).uobject };
            // SAFETY: An MW's uobject is valid for as long as the MW.
            let context = unsafe { uobject_context(uobject) };
            // SAFETY: The MW is live. `context` is the MW's own, which outlives it.
            unsafe { Self::ask_to_destroy(mw, context, T::try_dealloc_mw) }?;
            // SAFETY: The MW is live, and nothing uses it once this verb succeeds.
            unsafe { Self::destroy(mw) };
            Ok(0)
        })
    }
}

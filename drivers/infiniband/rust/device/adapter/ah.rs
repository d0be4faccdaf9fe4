// SPDX-License-Identifier: GPL-2.0

//! The operations on address handles (AHs).
//!
//! The RDMA core calls these functions, and they call the driver `T`. A *device of `T`* is one that
//! this driver registers. An object is *live* while the Rust part that follows its C structure is
//! initialized. `place.fill` builds the driver's data there. `ask_to_destroy` lets the driver
//! refuse a process's call to destroy an object.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{to_status, uobject_context, Adapter};
use crate::{bindings, device::operations::Operations, values::ah_attr::AhAttr};
use kernel::{error::from_result, prelude::*};

impl<T: Operations> Adapter<T> {
    /// Serves both `create_ah` and `create_user_ah`.
    ///
    /// # Safety
    ///
    /// `ah` is the core's allocation for a new AH in a live PD of a device of `T`. `init_attr` is
    /// valid for reads. `udata` is null, or belongs to the running system call.
    pub(super) unsafe extern "C" fn create_ah(
        ah: *mut bindings::ib_ah,
        init_attr: *mut bindings::rdma_ah_init_attr,
        udata: *mut bindings::ib_udata,
    ) -> c_int {
        // SAFETY: `init_attr` is valid for reads during the call.
        let init_attr = unsafe { &*init_attr };
        let sleepable = bindings::rdma_create_ah_flags_RDMA_CREATE_AH_SLEEPABLE;
        if T::AH_MAY_SLEEP && init_attr.flags & sleepable == 0 {
            return EOPNOTSUPP.to_errno();
        }
        // SAFETY: The core has pointed `ah_attr` to an initialized address vector.
        let attr = unsafe { AhAttr::read(init_attr.ah_attr) };
        // SAFETY: The AH is valid, and the core has set its PD.
        let pd = unsafe { (*ah).pd };
        // SAFETY: The PD belongs to the same device, and is live during the call.
        let pd = unsafe { Self::data(pd) };

        // SAFETY: `ah` is the core's new allocation, and the core destroys a process's AH before
        // the context of `udata`.
        to_status(unsafe {
            Self::create(ah, udata, (), |driver, user, place| {
                place.fill(driver.create_ah(pd, &attr, user))
            })
        })
    }

    /// # Safety
    ///
    /// `ah` is a live AH of a device of `T`. `out` is valid for writes, and nothing else uses it.
    pub(super) unsafe extern "C" fn query_ah(
        ah: *mut bindings::ib_ah,
        out: *mut bindings::rdma_ah_attr,
    ) -> c_int {
        from_result(|| {
            // SAFETY: The AH belongs to a device of `T`, and the core keeps the device's state
            // until this callback has returned.
            let driver = unsafe { Self::driver(ah) };
            // SAFETY: The AH is live during the call.
            let ah = unsafe { Self::data(ah) };
            let attr = driver.query_ah(ah)?;

            // SAFETY: `out` is valid for writes.
            unsafe { out.write_bytes(0, 1) };
            // SAFETY: Zeros are a valid `rdma_ah_attr`, and nothing else uses `out`.
            attr.store(unsafe { &mut *out });
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// `ah` is a live AH of a device of `T`. Nothing uses it after this has succeeded.
    pub(super) unsafe extern "C" fn destroy_ah(ah: *mut bindings::ib_ah, flags: u32) -> c_int {
        from_result(|| {
            let sleepable = bindings::rdma_destroy_ah_flags_RDMA_DESTROY_AH_SLEEPABLE;
            if T::AH_MAY_SLEEP && flags & sleepable == 0 {
                return Err(EOPNOTSUPP);
            }
            // SAFETY: The AH is valid, and its uobject does not change.
            let uobject = unsafe { (*ah).uobject };
            // SAFETY: An AH's uobject is null, or valid for as long as the AH.
            let context = unsafe { uobject_context(uobject) };
            // SAFETY: The AH is live. `context` is null or the AH's own, which outlives it.
            unsafe { Self::ask_to_destroy(ah, context, T::try_destroy_ah) }?;
            // SAFETY: The AH is live, and nothing uses it once this verb succeeds.
            unsafe { Self::destroy(ah) };
            Ok(0)
        })
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use crate::{
    bindings,
    object::{status, Object},
    Operations, //
};
use kernel::prelude::*;

pub(crate) type PdObject<T> = Object<bindings::ib_pd, <T as Operations>::Pd>;

pub(crate) fn ops<T: Operations>() -> &'static bindings::ib_device_ops {
    ops! {
        alloc_pd: Some(alloc_pd::<T>),
        dealloc_pd: Some(dealloc_pd::<T>),
        size_ib_pd: size_of::<PdObject<T>>(),
    }
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn alloc_pd<T: Operations>(
    pd: *mut bindings::ib_pd,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes an allocation of the size that the table names with its device set,
    // and this call's udata or null. It destroys a user's PD before its context.
    status(unsafe {
        PdObject::<T>::create(pd, (*pd).device, udata, (), |driver: &T, user, place| {
            place.fill(driver.alloc_pd(user))
        })
    })
}

/// # Safety
///
/// `pd` is a live PD of a device of `T` that no object uses, and `udata` is null or belongs to the
/// running system call. Once this succeeds, the core does not use it again.
unsafe extern "C" fn dealloc_pd<T: Operations>(
    pd: *mut bindings::ib_pd,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a PD that nothing uses, and frees it next unless this fails.
    unsafe {
        match PdObject::<T>::ask(pd, (*pd).device, udata, T::try_dealloc_pd) {
            Ok(()) => PdObject::<T>::destroy(pd),
            Err(why) => why.to_errno(),
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Address handles.

use crate::{
    bindings,
    object::{status, Object},
    pd::PdObject,
    Gid,
    Operations, //
};
use kernel::prelude::*;

pub(crate) type AhObject<T> = Object<bindings::ib_ah, <T as Operations>::Ah>;

/// Where an address handle leads.
#[non_exhaustive]
pub struct AhAttr {
    /// The peer's address.
    pub gid: Gid,
}

pub(crate) fn ops<T: Operations>() -> &'static bindings::ib_device_ops {
    ops! {
        create_user_ah: Some(create_ah::<T>),
        destroy_ah: Some(destroy_ah::<T>),
        size_ib_ah: size_of::<AhObject<T>>(),
    }
}

/// # Safety
///
/// Only for the core to call, as `create_ah` or `create_user_ah` of a device of `T`.
pub(crate) unsafe extern "C" fn create_ah<T: Operations>(
    ah: *mut bindings::ib_ah,
    init: *mut bindings::rdma_ah_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes valid attributes, in which a GID is 16 bytes, and a handle whose PD
    // is set and live.
    let (flags, gid, pd) = unsafe {
        let gid = (&raw const (*(*init).ah_attr).grh.dgid)
            .cast::<[u8; 16]>()
            .read();
        ((*init).flags, Gid(gid), PdObject::<T>::data((*ah).pd))
    };
    if flags & bindings::RDMA_CREATE_AH_SLEEPABLE == 0 {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: The core passes an allocation of the size that the table names with its device set,
    // and this call's udata or null. It destroys a user's AH before its context.
    status(unsafe {
        AhObject::<T>::create(ah, (*ah).device, udata, (), |driver: &T, user, place| {
            place.fill(driver.create_ah(pd, &AhAttr { gid }, user))
        })
    })
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn destroy_ah<T: Operations>(ah: *mut bindings::ib_ah, flags: u32) -> c_int {
    if flags & bindings::RDMA_DESTROY_AH_SLEEPABLE == 0 {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: The core passes an AH that nothing uses, and frees it next.
    unsafe { AhObject::<T>::destroy(ah) }
}

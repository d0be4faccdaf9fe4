// SPDX-License-Identifier: GPL-2.0

//! Memory windows.

use crate::{
    bindings,
    context,
    device::Device,
    object::{status, Object},
    pd::PdObject,
    Builder,
    Operations,
    Udata, //
};
use core::ptr;
use kernel::prelude::*;

type MwObject<T> = Object<bindings::ib_mw, <T as Windows>::Mw>;

c_enum! {
    /// How a window is bound.
    WindowType {
        /// By a verb, for all QPs of its domain.
        One = ib_mw_type_IB_MW_TYPE_1,
        /// By a work request, for that request's QP.
        Two = ib_mw_type_IB_MW_TYPE_2,
    }
}

/// A driver whose processes can bind windows to their regions.
pub trait Windows: Operations {
    /// A memory window.
    type Mw: Send + Sync;

    /// Makes a window that is bound to nothing, and sets its `key`.
    fn alloc_mw(
        &self,
        pd: &Self::Pd,
        kind: WindowType,
        key: &mut u32,
    ) -> impl PinInit<Self::Mw, Error>;

    /// [May refuse](crate#destruction) a process's call to destroy a window.
    fn try_dealloc_mw(&self, _mw: &Self::Mw) -> Result {
        Ok(())
    }
}

impl<T: Windows> Builder<'_, T> {
    /// Offers memory windows.
    pub fn windows(self) -> Self {
        self.with(ops! {
            alloc_mw: Some(alloc_mw::<T>),
            dealloc_mw: Some(dealloc_mw::<T>),
            size_ib_mw: size_of::<MwObject<T>>(),
        })
    }
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn alloc_mw<T: Windows>(
    mw: *mut bindings::ib_mw,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes this call's udata.
    if let Err(why) = unsafe { Udata::refuse_request(udata) } {
        return why.to_errno();
    }
    let mut key = 0;
    // SAFETY: The core passes an allocation of the size that the table names, with its device, its
    // type and its live PD set. No one else knows of it yet.
    status(unsafe {
        let (pd, kind) = (PdObject::<T>::data((*mw).pd), (*mw).type_);
        MwObject::<T>::create(
            mw,
            (*mw).device,
            ptr::null_mut(),
            (),
            |driver: &T, _, place| place.fill(driver.alloc_mw(pd, kind.try_into()?, &mut key)),
        )
        .map(|()| (*mw).rkey = key)
    })
}

/// # Safety
///
/// `mw` is a live window of a device of `T`. Once this succeeds, the core does not use it again.
unsafe extern "C" fn dealloc_mw<T: Windows>(mw: *mut bindings::ib_mw) -> c_int {
    // SAFETY: The core passes a live window. Only a process makes one, so it has a uobject, with
    // its live context.
    let asked = unsafe {
        match context::takes_errors::<T>((*(*mw).uobject).context) {
            true => Device::<T>::driver((*mw).device).try_dealloc_mw(MwObject::<T>::data(mw)),
            false => Ok(()),
        }
    };
    if let Err(why) = asked {
        return why.to_errno();
    }
    // SAFETY: The core passes a window that nothing uses, and frees it next.
    unsafe { MwObject::<T>::destroy(mw) }
}

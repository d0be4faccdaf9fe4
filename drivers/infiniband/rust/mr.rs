// SPDX-License-Identifier: GPL-2.0

//! Memory regions.

use crate::{
    bindings,
    object::{Filled, Object, Place},
    pd::PdObject,
    umem::Source,
    Builder,
    Operations,
    Udata,
    UserMemory, //
};
use core::{mem::MaybeUninit, ptr};
use kernel::{prelude::*, sync::atomic::Atomic};

/// The extra part is the number of pages that `map_mr_sg` has set.
pub(crate) type MrObject<T> = Object<bindings::ib_mr, <T as Operations>::Mr, Atomic<usize>>;

c_flags! {
    /// What a region allows. Hints that a driver may ignore have been removed.
    AccessFlags;
    /// A way to use a region, beside reading it locally.
    Access {
        /// The device writes for a receive or a read.
        LocalWrite = IB_ACCESS_LOCAL_WRITE,
        /// A peer writes.
        RemoteWrite = IB_ACCESS_REMOTE_WRITE,
        /// A peer reads.
        RemoteRead = IB_ACCESS_REMOTE_READ,
    }
}

impl AccessFlags {
    pub(crate) fn from_verb(raw: c_int) -> Self {
        Self::from_raw(raw as u32 & !bindings::IB_ACCESS_OPTIONAL)
    }
}

/// The keys of a new region, for the driver to set.
#[derive(Clone, Copy, Default)]
pub struct Keys {
    /// For work requests of this device.
    pub local: u32,
    /// For peers.
    pub remote: u32,
}

/// Allocates a region in `pd` and has `build` make the driver's part. Returns an error pointer if
/// either fails.
///
/// # Safety
///
/// `pd` is a live PD of a device of `T`.
pub(crate) unsafe fn create<T: Operations>(
    pd: *mut bindings::ib_pd,
    build: impl FnOnce(&T, &T::Pd, &mut Keys, Place<'_, T::Mr>) -> Result<Filled>,
) -> *mut bindings::ib_mr {
    let mut memory = match KBox::<MrObject<T>>::new_uninit(GFP_KERNEL | __GFP_ZERO) {
        Ok(memory) => memory,
        Err(why) => return Error::from(why).to_ptr(),
    };
    let mr = memory.as_mut_ptr().cast::<bindings::ib_mr>();
    let mut keys = Keys::default();
    // SAFETY: The caller vouches for the PD, and so for its device. The allocation is new, and on
    // success is kept until `dereg_mr`.
    let made = unsafe {
        let domain = PdObject::<T>::data(pd);
        MrObject::<T>::create(
            mr,
            (*pd).device,
            ptr::null_mut(),
            Atomic::new(0),
            |driver: &T, _, place| build(driver, domain, &mut keys, place),
        )
    };
    if let Err(why) = made {
        return why.to_ptr();
    }
    let mr = KBox::into_raw(memory).cast::<bindings::ib_mr>();
    // SAFETY: The C part is zeroed, and no one else knows of it yet.
    unsafe { ((*mr).lkey, (*mr).rkey) = (keys.local, keys.remote) };
    mr
}

pub(crate) fn ops<T: Operations>() -> &'static bindings::ib_device_ops {
    ops! {
        reg_user_mr: Some(reg_user_mr::<T>),
        dereg_mr: Some(dereg_mr::<T>),
    }
}

impl<T: Operations> Builder<'_, T> {
    /// Lets processes register dma-bufs. They reach [`Operations::reg_user_mr`] as any memory does.
    pub fn dma_buf(self) -> Self {
        self.with(ops! {
            reg_user_mr_dmabuf: Some(reg_user_mr_dmabuf::<T>),
        })
    }
}

/// # Safety
///
/// `pd` is a live PD of a device of `T`, and `udata` belongs to the running system call.
unsafe fn register<T: Operations>(
    pd: *mut bindings::ib_pd,
    source: Source,
    length: u64,
    iova: u64,
    access: c_int,
    udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    // SAFETY: The caller vouches for both, and the device is registered while its verb runs.
    let mr = unsafe {
        let (memory, udata) = (
            UserMemory::new((*pd).device, source, length, access),
            Udata::from_raw(udata),
        );
        create(pd, |driver: &T, pd, keys, place| {
            place.fill(driver.reg_user_mr(
                pd,
                memory,
                iova,
                AccessFlags::from_verb(access),
                keys,
                udata.ok_or(EINVAL)?,
            ))
        })
    };
    if kernel::error::from_err_ptr(mr).is_ok() {
        // SAFETY: The region is new, and no one else knows of it yet.
        unsafe { ((*mr).iova, (*mr).length) = (iova, length) };
    }
    mr
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a device of `T`.
unsafe extern "C" fn reg_user_mr<T: Operations>(
    pd: *mut bindings::ib_pd,
    start: u64,
    length: u64,
    iova: u64,
    access: c_int,
    _: *mut bindings::ib_dmah,
    udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes a live PD and this call's udata.
    unsafe { register::<T>(pd, Source::Address(start), length, iova, access, udata) }
}

/// # Safety
///
/// As for [`reg_user_mr`].
unsafe extern "C" fn reg_user_mr_dmabuf<T: Operations>(
    pd: *mut bindings::ib_pd,
    offset: u64,
    length: u64,
    iova: u64,
    fd: c_int,
    access: c_int,
    _: *mut bindings::ib_dmah,
    attrs: *mut bindings::uverbs_attr_bundle,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes a live PD and this call's attributes.
    unsafe {
        register::<T>(
            pd,
            Source::DmaBuf { fd, offset },
            length,
            iova,
            access,
            bindings::rdma_rs_attrs_udata(attrs),
        )
    }
}

/// # Safety
///
/// As for [`reg_user_mr`].
unsafe extern "C" fn dereg_mr<T: Operations>(
    mr: *mut bindings::ib_mr,
    _: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes a region from `create` that nothing uses, and forgets it.
    unsafe {
        MrObject::<T>::destroy(mr);
        drop(KBox::from_raw(mr.cast::<MaybeUninit<MrObject<T>>>()));
    }
    0
}

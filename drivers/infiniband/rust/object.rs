// SPDX-License-Identifier: GPL-2.0

//! A driver's object behind the core's, in one allocation.

use crate::{
    bindings,
    context,
    device::Device,
    mmap::Mappings,
    udata::User,
    Operations, //
};
use core::{mem::MaybeUninit, ptr};
use kernel::{prelude::*, types::Opaque};

/// What the core allocates for an object whose C part is a `C`.
///
/// `kzalloc` aligns a block to the largest power of two that divides its size, which is enough.
///
/// # Invariants
///
/// Between a successful [`Object::create`] and [`Object::destroy`] the object is *live*:
/// `mappings`, `extra` and `data` are initialised and do not move.
#[repr(C)]
pub(crate) struct Object<C, D, X = (), M = Mappings> {
    /// The core writes to it at any time.
    core: Opaque<C>,
    /// `()` for a kind of object that is made without a user, and so shares nothing.
    mappings: M,
    /// What this crate keeps for the object. It is dropped before the driver's part.
    pub(crate) extra: X,
    pub(crate) data: D,
}

impl From<Mappings> for () {
    fn from(_: Mappings) {}
}

impl<C, D, X, M: From<Mappings>> Object<C, D, X, M> {
    /// Initialises all but the C part.
    ///
    /// `build` gets the device, the user if there is one, and the place for the driver's part. If
    /// it fails, the user's new mappings are removed and `extra` is dropped.
    ///
    /// # Safety
    ///
    /// - `raw` points to an allocation for a `Self` that is not live, and stays there.
    /// - `device` is a registered [`Device<T>`].
    /// - `udata` is null or belongs to the running system call, which has a context of `device`.
    ///   That context outlives the object.
    pub(crate) unsafe fn create<T: Operations>(
        raw: *mut C,
        device: *mut bindings::ib_device,
        udata: *mut bindings::ib_udata,
        extra: X,
        build: impl FnOnce(&T, Option<&mut User<'_, T>>, Place<'_, D>) -> Result<Filled>,
    ) -> Result {
        let this = raw.cast::<Self>();
        let mut mappings = Mappings::default();
        // SAFETY: The caller vouches for `udata` and its context.
        let mut user = (!udata.is_null()).then(|| unsafe { User::new(udata, &mut mappings) });
        // SAFETY: The allocation has room for `data`, which nothing else refers to yet.
        let place = Place(unsafe { &mut *(&raw mut (*this).data).cast() });
        // SAFETY: The caller vouches for `device`.
        build(unsafe { Device::<T>::driver(device) }, user.as_mut(), place)?;
        // SAFETY: The allocation has room for both.
        // INVARIANT: `Filled` proves that `data` is initialised, so the object is now live.
        unsafe {
            (&raw mut (*this).mappings).write(mappings.into());
            (&raw mut (*this).extra).write(extra);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `raw` points to a `Self` that is live for `'a`.
    pub(crate) unsafe fn get<'a>(raw: *const C) -> &'a Self {
        // SAFETY: The caller vouches for it, and the part that C changes is `Opaque`.
        unsafe { &*raw.cast() }
    }

    /// What this crate keeps for the object that `raw` points to.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(crate) fn extra_mut(raw: *mut C) -> *mut X {
        raw.wrapping_byte_add(core::mem::offset_of!(Self, extra))
            .cast()
    }

    /// The driver's part.
    ///
    /// # Safety
    ///
    /// `raw` points to a `Self` that is live for `'a`.
    pub(crate) unsafe fn data<'a>(raw: *const C) -> &'a D {
        // SAFETY: A live object's `data` is initialised. No reference to the whole is made, since
        // an on-demand region's faults are served while its `extra` is still being written.
        unsafe { &(*raw.cast::<Self>()).data }
    }

    /// Has the driver `try_destroy` an object, if the call with `udata` is one that may fail.
    ///
    /// # Safety
    ///
    /// `raw` points to a live `Self` of `device`, which is a registered [`Device<T>`]. `udata` is
    /// null, or is what the core gave to the destroy verb.
    pub(crate) unsafe fn ask<T: Operations>(
        raw: *mut C,
        device: *mut bindings::ib_device,
        udata: *mut bindings::ib_udata,
        try_destroy: impl FnOnce(&T, &D) -> Result,
    ) -> Result {
        // SAFETY: The caller vouches for the object and its device. A destroy's udata is part of
        // attributes whose context is null or the object's own, which outlives it.
        unsafe {
            if udata.is_null() || !context::takes_errors::<T>(bindings::ib_udata_context(udata)) {
                return Ok(());
            }
            try_destroy(Device::<T>::driver(device), &Self::get(raw).data)
        }
    }

    /// Drops all but the C part, and returns 0 as destroy verbs do.
    ///
    /// # Safety
    ///
    /// `raw` points to a live `Self` that nothing uses any more.
    pub(crate) unsafe fn destroy(raw: *mut C) -> c_int {
        let this = raw.cast::<Self>();
        // SAFETY: The three are initialised, and the caller has the object to itself.
        unsafe {
            ptr::drop_in_place(&raw mut (*this).mappings);
            ptr::drop_in_place(&raw mut (*this).extra);
            ptr::drop_in_place(&raw mut (*this).data);
        }
        0
    }
}

/// The pinned place of the driver's part of an object.
pub(crate) struct Place<'a, D>(&'a mut MaybeUninit<D>);

/// Proves that a [`Place`] has been filled. Nothing may fail after that.
pub(crate) struct Filled(());

impl<D> Place<'_, D> {
    pub(crate) fn fill(self, init: impl PinInit<D, Error>) -> Result<Filled> {
        // SAFETY: The place is valid for writes and does not move. On success `Object::destroy`
        // drops the value before the memory is freed.
        unsafe { pin_init::raw_try_init(self.0.as_mut_ptr(), init) }?;
        Ok(Filled(()))
    }
}

/// The status that the core expects of a verb.
pub(crate) fn status(result: Result) -> c_int {
    result.map_or_else(Error::to_errno, |()| 0)
}

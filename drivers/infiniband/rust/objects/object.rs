// SPDX-License-Identifier: GPL-2.0

//! The layout that every verbs object shares: the RDMA core's structure, followed by the Rust part.
//!
//! A C driver embeds `struct ib_pd` and its like at the start of its own structures, and tells the
//! core their sizes. [`Object`] is such an enclosing structure for a Rust driver. Its *Rust part*
//! is all that follows the core's structure.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{mmap::Mappings, udata::Caller};
use crate::bindings;
use core::{mem::MaybeUninit, ptr};
use kernel::{prelude::*, types::Opaque};

/// One of the core's structures that start an [`Object`], such as `struct ib_pd`.
pub(crate) trait CoreObject: Sized {
    /// What this crate keeps for each object of the kind.
    type Extra;
    /// The object's list of mmap entries, [`Mappings`], or `()` to save their space in a kind of
    /// object that is never mapped.
    type Mappings: From<Mappings>;

    /// Returns the device that an object belongs to.
    ///
    /// # Safety
    ///
    /// `raw` is valid, and the core has set its `device`.
    unsafe fn device(raw: *const Self) -> *mut bindings::ib_device;
}

/// Implements [`CoreObject`] for a structure in `bindings`.
macro_rules! impl_core_object {
    ($name:ident, Extra = $extra:ty) => {
        impl_core_object!(
            $name,
            Extra = $extra,
            Mappings = $crate::objects::mmap::Mappings
        );
    };
    ($name:ident, Extra = $extra:ty, Mappings = $mappings:ty) => {
        impl $crate::objects::object::CoreObject for $crate::bindings::$name {
            type Extra = $extra;
            type Mappings = $mappings;

            unsafe fn device(raw: *const Self) -> *mut $crate::bindings::ib_device {
                // SAFETY: `raw` is valid, and the core does not change `device` once it is set.
                unsafe { (*raw).device }
            }
        }
    };
}
pub(super) use impl_core_object;

// This crate keeps nothing of its own for these kinds of object.
impl_core_object!(ib_ah, Extra = ());
impl_core_object!(ib_comp_cntr, Extra = ());
impl_core_object!(ib_mw, Extra = ());
impl_core_object!(ib_pd, Extra = ());
impl_core_object!(ib_xrcd, Extra = ());

impl From<Mappings> for () {
    fn from(_: Mappings) {}
}

/// An object whose C part is a `C`, and for which the driver keeps a `D`.
///
/// The core allocates it, unless it is an MR, and is told only its size. But `kzalloc` aligns a
/// block to the largest power of two that divides its size, which suits any Rust type of that size.
///
/// # Invariants
///
/// Between a successful [`Object::create`] and [`Object::destroy`] the object is *live*:
/// `mappings`, `extra` and `data` are initialized, and do not move.
#[repr(C)]
pub(crate) struct Object<C: CoreObject, D> {
    /// The core's part, which the core may write at any time.
    core: Opaque<C>,
    /// The mmap entries that the driver has inserted while it created the object.
    mappings: C::Mappings,
    /// This crate's part. It is dropped before the driver's part.
    pub(crate) extra: C::Extra,
    /// The driver's part.
    pub(crate) data: D,
}

impl<C: CoreObject, D> Object<C, D> {
    /// Initializes the Rust part of an object.
    ///
    /// `init_data` gets the calling process, if there is one, and the place for the driver's part.
    /// If `init_data` fails, the mmap entries that it has inserted are removed, and `extra` is
    /// dropped.
    ///
    /// # Safety
    ///
    /// - `raw` points to an allocation for a `Self` that is not live, and that does not move.
    /// - `udata` is null, or belongs to the running system call. In that case the call has a
    ///   context of one of this crate's devices, and the context outlives the object.
    pub(crate) unsafe fn create(
        raw: *mut C,
        udata: *mut bindings::ib_udata,
        extra: C::Extra,
        init_data: impl FnOnce(Option<Caller<'_>>, Place<'_, D>) -> Result<Filled>,
    ) -> Result {
        let this = raw.cast::<Self>();
        let mut mappings = Mappings::default();
        let caller = if udata.is_null() {
            None
        } else {
            // SAFETY: `udata` belongs to the running system call. Its context outlives the object,
            // and `mappings` is dropped with the object at the latest.
            Some(unsafe { Caller::new(udata, &mut mappings) })
        };

        // SAFETY: The allocation has the size of a `Self`, so the field is in bounds.
        let data_slot = unsafe { &raw mut (*this).data };
        // SAFETY: The object is not live, so nothing else refers to the field.
        let place = Place(unsafe { &mut *data_slot.cast::<MaybeUninit<D>>() });
        init_data(caller, place)?;

        // SAFETY: The allocation has the size of a `Self`, so the field is in bounds.
        let mappings_slot = unsafe { &raw mut (*this).mappings };
        // SAFETY: The field is aligned, and nothing else refers to it yet.
        unsafe { mappings_slot.write(mappings.into()) };
        // SAFETY: The field is aligned, and nothing else refers to it yet.
        // INVARIANT: `Filled` has proved that `data` is initialized, so this makes the object live.
        unsafe { Self::extra_ptr(raw).write(extra) };
        Ok(())
    }

    /// Borrows a whole object.
    ///
    /// # Safety
    ///
    /// `raw` points to a `Self` that is live for `'a`.
    pub(crate) unsafe fn from_raw<'a>(raw: *const C) -> &'a Self {
        // SAFETY: The Rust part of a live object is initialized, and the C part is `Opaque`.
        unsafe { &*raw.cast() }
    }

    /// Returns the address of this crate's part of the object at `raw`.
    pub(crate) fn extra_ptr(raw: *mut C) -> *mut C::Extra {
        let offset = core::mem::offset_of!(Self, extra);
        raw.wrapping_byte_add(offset).cast()
    }

    /// Borrows the driver's part of an object, and nothing else.
    ///
    /// Unlike [`Self::from_raw`], this may run while `extra` is being written. That happens when an
    /// on-demand paging MR takes a fault while it is being registered.
    ///
    /// # Safety
    ///
    /// `raw` points to a `Self` that is live for `'a`.
    pub(crate) unsafe fn data<'a>(raw: *const C) -> &'a D {
        // SAFETY: The `data` of a live object is initialized, and is only ever shared.
        unsafe { &(*raw.cast::<Self>()).data }
    }

    /// Drops the Rust part of an object. The allocation stays, for its owner to free.
    ///
    /// # Safety
    ///
    /// `raw` points to a live `Self` that nothing uses any more.
    pub(crate) unsafe fn destroy(raw: *mut C) {
        let this = raw.cast::<Self>();
        // SAFETY: `raw` points to a `Self`, so the field is in bounds.
        let mappings = unsafe { &raw mut (*this).mappings };
        // SAFETY: `raw` points to a `Self`, so the field is in bounds.
        let data = unsafe { &raw mut (*this).data };

        // SAFETY: The `mappings` of a live object are initialized, and nothing uses them any more.
        unsafe { ptr::drop_in_place(mappings) };
        // SAFETY: The `extra` of a live object is initialized, and nothing uses it any more.
        unsafe { ptr::drop_in_place(Self::extra_ptr(raw)) };
        // SAFETY: The `data` of a live object is initialized. Dropping `extra` has ended the last
        // of this crate's calls into it.
        unsafe { ptr::drop_in_place(data) };
    }
}

/// The uninitialized place for the driver's part of an object. It does not move.
pub(crate) struct Place<'a, D>(&'a mut MaybeUninit<D>);

/// Proof that a [`Place`] has been initialized.
///
/// Whoever gets a `Filled` must return it at once: if an error were returned instead, the driver's
/// part would not be dropped.
pub(crate) struct Filled(());

impl<D> Place<'_, D> {
    /// Runs the initializer that a driver's verb has returned.
    pub(crate) fn fill(self, init: impl PinInit<D, Error>) -> Result<Filled> {
        // SAFETY: The place is valid for writes, and does not move. On success `Object::destroy`
        // drops the value before the memory is freed.
        unsafe { pin_init::raw_try_init(self.0.as_mut_ptr(), init) }?;
        Ok(Filled(()))
    }
}

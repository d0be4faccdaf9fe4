// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The allocation and the lifetime of verbs objects, which C code holds pointers to.
//!
//! As in a C provider, each object starts with libibverbs' structure for it, so a pointer to the
//! object is also a pointer to that structure.

use crate::error::{EBUSY, ENOMEM, Result, ensure};
use std::{
    alloc::{self, Layout},
    mem::ManuallyDrop,
    ops::Deref,
    ptr::NonNull,
    sync::atomic::{AtomicUsize, Ordering},
};

/// Returns a `Vec` of `length` default values. Running out of memory is an error and not an abort.
pub(crate) fn try_default_vec<T: Default>(length: usize) -> Result<Vec<T>> {
    let mut vec = Vec::new();
    vec.try_reserve_exact(length)?;
    vec.resize_with(length, T::default);
    Ok(vec)
}

/// Owns a `T` on the heap. Unlike with a `Box`, running out of memory is an error and not an abort,
/// and other pointers to the value stay valid when the owner moves.
pub(crate) struct HeapBox<T>(NonNull<T>);

impl<T> HeapBox<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        const { assert!(size_of::<T>() > 0) };
        // SAFETY: The layout's size is not zero, as asserted above.
        let allocation = unsafe { alloc::alloc(Layout::new::<T>()) };
        let pointer = NonNull::new(allocation.cast::<T>()).ok_or(ENOMEM)?;
        // SAFETY: `pointer` has just been allocated with the layout of a `T`.
        unsafe { pointer.write(value) };
        Ok(Self(pointer))
    }

    /// Returns a pointer for shared access, which is valid until `self` is dropped.
    pub(crate) fn as_non_null(&self) -> NonNull<T> {
        self.0
    }
}

impl<T> Deref for HeapBox<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: The value exists until `self` is dropped, and nothing borrows it mutably.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for HeapBox<T> {
    fn drop(&mut self) {
        // SAFETY: `new` allocated the value with the allocator and the layout that `Box` uses, and
        // `self` is its only owner.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A structure of this provider that extends one of libibverbs'.
///
/// # Safety
///
/// `Self` must be `repr(C)` and start with a `Self::Verbs`, inside an `UnsafeCell`.
pub(crate) unsafe trait VerbsObject: Sized {
    /// libibverbs' structure.
    type Verbs;

    /// Returns a pointer to libibverbs' structure. The object cannot be freed through it.
    #[inline]
    fn as_verbs(&self) -> *mut Self::Verbs {
        (&raw const *self).cast_mut().cast()
    }

    /// Returns the object that starts with `verbs`.
    ///
    /// # Safety
    ///
    /// `verbs` must be the start of a `Self` that is live for `'a`.
    #[inline]
    unsafe fn from_verbs<'a>(verbs: *mut Self::Verbs) -> &'a Self {
        // SAFETY: `verbs` is the start of a live `Self`, and C code writes only to the part of it
        // that is in an `UnsafeCell`.
        unsafe { &*verbs.cast() }
    }

    /// Drops the object that starts with `verbs`, and frees its memory.
    ///
    /// # Safety
    ///
    /// `verbs` must come from [`HeapBox::into_verbs`] for a `Self`, and must not be used again.
    unsafe fn free(verbs: *mut Self::Verbs) {
        // SAFETY: `into_verbs` took the pointer out of a `NonNull`.
        let pointer = unsafe { NonNull::new_unchecked(verbs.cast::<Self>()) };
        drop(HeapBox(pointer));
    }
}

impl<T: VerbsObject> HeapBox<T> {
    /// Returns a pointer to libibverbs' structure that libibverbs may keep, since it is the same
    /// that [`Self::into_verbs`] returns.
    pub(crate) fn verbs_ptr(&self) -> *mut T::Verbs {
        self.0.as_ptr().cast()
    }

    /// Hands the object over to the program, until [`VerbsObject::free`].
    pub(crate) fn into_verbs(self) -> *mut T::Verbs {
        ManuallyDrop::new(self).verbs_ptr()
    }
}

/// The number of [`UseRef`]s that point to an object: the counterpart of the kernel's `usecnt`.
///
/// The kernel's own count is not enough: it is gone once the device has been removed, and the
/// kernel does not know parent domains and thread domains.
#[derive(Default)]
pub(crate) struct UseCount(AtomicUsize);

impl UseCount {
    /// Fails with `EBUSY` if another object uses this one.
    pub(crate) fn ensure_unused(&self) -> Result {
        ensure(self.0.load(Ordering::Acquire) == 0, EBUSY)
    }
}

/// An object that other objects depend on, as a QP does on its PD and its CQs.
///
/// # Safety
///
/// The object must never move, and must be freed only after [`UseCount::ensure_unused`] has
/// succeeded.
pub(crate) unsafe trait UseCounted {
    fn use_count(&self) -> &UseCount;
}

/// A reference to an object that makes the object's destroy verb fail with `EBUSY`.
pub(crate) struct UseRef<T: UseCounted>(NonNull<T>);

impl<T: UseCounted> UseRef<T> {
    pub(crate) fn new(object: &T) -> Self {
        object.use_count().0.fetch_add(1, Ordering::Relaxed);
        Self(object.into())
    }
}

impl<T: UseCounted> Deref for UseRef<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: `self` is counted in the object's use count, so the object has not been freed.
        unsafe { self.0.as_ref() }
    }
}

impl<T: UseCounted> Drop for UseRef<T> {
    fn drop(&mut self) {
        self.use_count().0.fetch_sub(1, Ordering::Release);
    }
}

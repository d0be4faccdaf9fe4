// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The lives of objects that C code holds pointers to.

use crate::error::{EBUSY, ENOMEM, Result, ensure};
use std::{
    alloc::{self, Layout},
    mem::ManuallyDrop,
    ops::Deref,
    ptr::NonNull,
    sync::atomic::{AtomicUsize, Ordering},
};

/// Like `Box`, but running out of memory is an error, and others may point to the value.
pub(crate) struct Heap<T>(NonNull<T>);

impl<T> Heap<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        const { assert!(size_of::<T>() > 0) };
        // SAFETY: The layout is not empty.
        let place = unsafe { alloc::alloc(Layout::new::<T>()) };
        let place = NonNull::new(place.cast::<T>()).ok_or(ENOMEM)?;
        // SAFETY: It was just allocated for a `T`.
        unsafe { place.write(value) };
        Ok(Self(place))
    }

    pub(crate) fn as_ptr(&self) -> NonNull<T> {
        self.0
    }
}

impl<T> Deref for Heap<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: The value lives until `self` is dropped, and is only ever shared.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Heap<T> {
    fn drop(&mut self) {
        // SAFETY: `new` allocated the value as a `Box` would have.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A structure of ours that extends one of libibverbs'.
///
/// # Safety
///
/// `Self` is `repr(C)` and starts with a `Verbs`, inside an `UnsafeCell`.
pub(crate) unsafe trait Object: Sized {
    type Verbs;

    /// libibverbs' structure. Pointers that are handed out come from [`Heap::verbs`] instead.
    #[inline]
    fn head(&self) -> *mut Self::Verbs {
        (&raw const *self).cast_mut().cast()
    }

    /// # Safety
    ///
    /// `verbs` is of a `Self` that lives for `'a`.
    #[inline]
    unsafe fn from_verbs<'a>(verbs: *mut Self::Verbs) -> &'a Self {
        // SAFETY: By the caller's promise and the trait's.
        unsafe { &*verbs.cast() }
    }

    /// # Safety
    ///
    /// `verbs` came from [`Heap::into_verbs`] for a `Self`, which nothing uses any more.
    unsafe fn free(verbs: *mut Self::Verbs) {
        // SAFETY: So it is a `Heap`'s pointer, and not null.
        drop(Heap(unsafe {
            NonNull::new_unchecked(verbs.cast::<Self>())
        }));
    }
}

impl<T: Object> Heap<T> {
    pub(crate) fn verbs(&self) -> *mut T::Verbs {
        self.0.as_ptr().cast()
    }

    /// Gives the object to the program, until [`Object::free`].
    pub(crate) fn into_verbs(self) -> *mut T::Verbs {
        ManuallyDrop::new(self).verbs()
    }
}

/// Counts the [`Held`]s of an object.
#[derive(Default)]
pub(crate) struct Users(AtomicUsize);

impl Users {
    /// The kernel counts too, but not once its device is gone, and not what only we know of.
    pub(crate) fn ensure_none(&self) -> Result {
        ensure(self.0.load(Ordering::Acquire) == 0, EBUSY)
    }
}

/// An object that others depend on.
///
/// # Safety
///
/// It stays in its place, and is freed only after [`Users::ensure_none`] has succeeded.
pub(crate) unsafe trait Counted {
    fn users(&self) -> &Users;
}

/// Keeps an object from being destroyed.
pub(crate) struct Held<T: Counted>(NonNull<T>);

impl<T: Counted> Held<T> {
    pub(crate) fn new(object: &T) -> Self {
        object.users().0.fetch_add(1, Ordering::Relaxed);
        Self(object.into())
    }
}

impl<T: Counted> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: A `Counted` is not freed while it has users.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Counted> Drop for Held<T> {
    fn drop(&mut self) {
        self.users().0.fetch_sub(1, Ordering::Release);
    }
}

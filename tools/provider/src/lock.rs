// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The data path's lock.

use std::{
    cell::UnsafeCell,
    hint,
    ops::{Deref, DerefMut},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

/// Far longer than a holder that is running keeps the lock.
const SPINS: u32 = 2000;

/// A spin lock whose waiters make way for a holder that has been preempted.
pub(crate) struct Lock<T> {
    taken: AtomicBool,
    needed: bool,
    value: UnsafeCell<T>,
}

pub(crate) struct Guard<'a, T>(&'a Lock<T>);

impl<T> Lock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            taken: AtomicBool::new(false),
            needed: true,
            value: UnsafeCell::new(value),
        }
    }

    /// Makes locking do nothing.
    ///
    /// # Safety
    ///
    /// Something else keeps two guards from existing at once.
    pub(crate) unsafe fn elide(&mut self) {
        self.needed = false;
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        if self.needed && self.taken.swap(true, Ordering::Acquire) {
            self.wait();
        }
        Guard(self)
    }

    #[cold]
    fn wait(&self) {
        loop {
            for _ in 0..SPINS {
                if !self.taken.load(Ordering::Relaxed) && !self.taken.swap(true, Ordering::Acquire)
                {
                    return;
                }
                hint::spin_loop();
            }
            thread::yield_now();
        }
    }

    /// Takes up a guard again in a later verb.
    ///
    /// # Safety
    ///
    /// The caller has left the lock taken with [`Guard::keep`], and not resumed it since.
    #[inline]
    pub(crate) unsafe fn resume(&self) -> Guard<'_, T> {
        Guard(self)
    }
}

impl<T> Guard<'_, T> {
    /// Leaves the lock taken, for [`Lock::resume`].
    #[inline]
    pub(crate) fn keep(self) {
        std::mem::forget(self);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: This is the only guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: This is the only guard.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.taken.store(false, Ordering::Release);
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The spinlock that protects each queue while it is posted to or polled.
//!
//! Unlike `std::sync::Mutex`, this lock can stay locked from one verb to the next, which
//! `ibv_wr_start()` and `ibv_start_poll()` need, and it can be turned off. A QP in a thread domain
//! turns its locks off, since the program uses that QP from one thread at a time.

use std::{
    cell::UnsafeCell,
    hint,
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

/// How often a waiter spins before it yields the CPU. So many spins take far longer than a running
/// thread holds the lock, so the holder has probably been preempted.
const SPINS_BEFORE_YIELD: u32 = 2000;

/// A spinlock around a `T`.
pub(crate) struct SpinLock<T> {
    locked: AtomicBool,
    /// Cleared by [`SpinLock::disable`].
    enabled: bool,
    value: UnsafeCell<T>,
}

// SAFETY: Only the thread that has the guard can reach the value.
unsafe impl<T: Send> Sync for SpinLock<T> {}

/// Gives access to the value of a locked [`SpinLock`], and unlocks it when dropped. At most one
/// guard of a lock exists at a time.
pub(crate) struct Guard<'a, T>(&'a SpinLock<T>);

impl<T> SpinLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            locked: AtomicBool::new(false),
            enabled: true,
            value: UnsafeCell::new(value),
        }
    }

    /// Makes [`Self::lock`] return at once, without an atomic operation.
    ///
    /// # Safety
    ///
    /// The users of the lock must ensure by other means that no two guards exist at the same time.
    pub(crate) unsafe fn disable(&mut self) {
        self.enabled = false;
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        if self.enabled {
            let was_locked = self.locked.swap(true, Ordering::Acquire);
            if was_locked {
                self.lock_contended();
            }
        }
        Guard(self)
    }

    #[cold]
    fn lock_contended(&self) {
        loop {
            for _ in 0..SPINS_BEFORE_YIELD {
                // Spinning on a load leaves the cache line shared with the holder.
                if !self.locked.load(Ordering::Relaxed) {
                    let was_locked = self.locked.swap(true, Ordering::Acquire);
                    if !was_locked {
                        return;
                    }
                }
                hint::spin_loop();
            }
            thread::yield_now();
        }
    }

    /// Returns the guard of a lock that an earlier verb has left locked. The lock stays locked
    /// unless the guard is taken out of its `ManuallyDrop`.
    ///
    /// # Safety
    ///
    /// This thread must hold the lock through [`Guard::keep_locked`], and have no other guard of
    /// it.
    #[inline]
    pub(crate) unsafe fn resume(&self) -> ManuallyDrop<Guard<'_, T>> {
        ManuallyDrop::new(Guard(self))
    }
}

impl<T> Guard<'_, T> {
    /// Gives up the guard without unlocking, so that a later verb can [`SpinLock::resume`].
    #[inline]
    pub(crate) fn keep_locked(self) {
        std::mem::forget(self);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: The value is only reached through a guard, and no other guard exists.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: No other guard exists, and this one is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.locked.store(false, Ordering::Release);
    }
}

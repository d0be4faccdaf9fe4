// SPDX-License-Identifier: GPL-2.0

//! A value that need not be dropped.

use core::{
    mem::ManuallyDrop,
    ops::{Deref, DerefMut}, //
};

/// A value that its owner can decide not to drop, such as memory that a device will not let go of.
pub struct Leakable<T> {
    value: ManuallyDrop<T>,
    leak: bool,
}

impl<T> Leakable<T> {
    /// Wraps `value`, which is dropped as usual unless [`Self::leak`] is called.
    pub fn new(value: T) -> Self {
        Self {
            value: ManuallyDrop::new(value),
            leak: false,
        }
    }

    /// The value will never be dropped.
    pub fn leak(&mut self) {
        self.leak = true;
    }
}

impl<T> Deref for Leakable<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Leakable<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for Leakable<T> {
    fn drop(&mut self) {
        if !self.leak {
            // SAFETY: This is the only place that drops the value, and nothing uses it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

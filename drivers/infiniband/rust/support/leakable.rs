// SPDX-License-Identifier: GPL-2.0

//! A value that its owner can decide to leak.

use core::{
    mem::ManuallyDrop,
    ops::{Deref, DerefMut}, //
};

/// A value that is dropped as usual, unless its owner calls [`Self::leak`] first.
///
/// A driver keeps DMA memory in a `Leakable`. If the device cannot be made to let go of the memory,
/// leaking it is the only safe course.
pub struct Leakable<T> {
    value: ManuallyDrop<T>,
    is_leaked: bool,
}

impl<T> Leakable<T> {
    /// Wraps `value`.
    pub fn new(value: T) -> Self {
        Self {
            value: ManuallyDrop::new(value),
            is_leaked: false,
        }
    }

    /// Makes sure that the value is never dropped. It can still be used.
    pub fn leak(&mut self) {
        self.is_leaked = true;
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
        if !self.is_leaked {
            // SAFETY: This is the only place that drops the value, and nothing uses it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

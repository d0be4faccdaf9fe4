// SPDX-License-Identifier: GPL-2.0

//! Memory that a device reaches.

use super::raw_device;
use crate::bindings;
use core::{
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    ptr::NonNull, //
};
use kernel::{
    device::{self, Bound},
    dma::DmaAddress,
    page::PAGE_SIZE,
    prelude::*,
    sync::aref::ARef, //
};

/// Zeroed, contiguous pages for a ring that a device shares with a process.
///
/// The kernel never reads or writes them. No one synchronises them either, so they suit only
/// machines whose DMA is coherent and not bounced.
///
/// # Invariants
///
/// `start` is `size` bytes from `alloc_pages_exact`, mapped for `device` at `dma`.
pub struct SharedPages {
    start: NonNull<c_void>,
    size: usize,
    dma: DmaAddress,
    device: ARef<device::Device>,
}

// SAFETY: Pages can be unmapped and freed by any thread.
unsafe impl Send for SharedPages {}
// SAFETY: A shared reference gives only addresses.
unsafe impl Sync for SharedPages {}

impl SharedPages {
    /// Allocates `size` bytes, rounded up to pages. A size that is too large is a quiet `ENOMEM`.
    pub fn new(device: &device::Device<Bound>, size: usize) -> Result<Self> {
        let size = size
            .max(1)
            .checked_next_multiple_of(PAGE_SIZE)
            .ok_or(ENOMEM)?;
        // SAFETY: It takes any size.
        let start = unsafe { bindings::rdma_rs_alloc_pages_exact(size) };
        let start = NonNull::new(start).ok_or(ENOMEM)?;
        let raw = raw_device(device);
        // SAFETY: The device is bound, and the pages are ours and in the linear map.
        let dma = unsafe {
            let dma = bindings::rdma_rs_dma_map_single(raw, start.as_ptr(), size);
            if bindings::rdma_rs_dma_mapping_error(raw, dma) != 0 {
                bindings::free_pages_exact(start.as_ptr(), size);
                return Err(ENOMEM);
            }
            dma
        };
        // INVARIANT: They have just been allocated and mapped.
        Ok(Self {
            start,
            size,
            dma,
            device: device.into(),
        })
    }

    /// Where the device finds them.
    pub fn dma_address(&self) -> DmaAddress {
        self.dma
    }

    /// Their size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn pages(&self) -> impl Iterator<Item = *mut bindings::page> + '_ {
        (0..self.size)
            .step_by(PAGE_SIZE)
            // SAFETY: By the type's invariant each address is in the linear map.
            .map(|at| unsafe { bindings::rdma_rs_virt_to_page(self.start.as_ptr().byte_add(at)) })
    }
}

impl Drop for SharedPages {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant. A process's mapping has its own references to the pages.
        unsafe {
            bindings::rdma_rs_dma_unmap_single(raw_device(&self.device), self.dma, self.size);
            bindings::free_pages_exact(self.start.as_ptr(), self.size);
        }
    }
}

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

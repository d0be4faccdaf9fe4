// SPDX-License-Identifier: GPL-2.0

//! Memory that a device reaches.

use super::AsRaw;
use crate::bindings;
use core::ptr::NonNull;
use kernel::{
    device::{self, Bound},
    devres::Devres,
    dma::DmaAddress,
    page::PAGE_SIZE,
    prelude::*, //
};

/// Zeroed, contiguous pages for a ring that a device shares with a process.
///
/// The kernel never reads or writes them. No one synchronises them either, so they suit only
/// machines whose DMA is coherent and not bounced.
///
/// If they are dropped after the device has been unbound, they are leaked. The device may be in
/// another IOMMU domain by then, where their address is that of someone else's mapping.
///
/// # Invariants
///
/// `start` is `size` bytes from `alloc_pages_exact`, mapped at `dma` for the device of `binding`.
pub struct SharedPages {
    start: NonNull<c_void>,
    size: usize,
    dma: DmaAddress,
    /// Revoked when the device is unbound.
    binding: Devres<()>,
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
        let binding = Devres::new(device, ())?;
        // SAFETY: It takes any size.
        let start = unsafe { bindings::alloc_zeroed_pages_exact(size) };
        let start = NonNull::new(start).ok_or(ENOMEM)?;
        let raw = device.as_raw();
        // SAFETY: The device is bound, and the pages are ours and in the linear map.
        let dma = unsafe {
            let dma = bindings::dma_map_single_bidirectional(raw, start.as_ptr(), size);
            if bindings::dma_mapping_error(raw, dma) != 0 {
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
            binding,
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
            .map(|at| unsafe { bindings::virt_to_page(self.start.as_ptr().byte_add(at)) })
    }
}

impl Drop for SharedPages {
    fn drop(&mut self) {
        let Some(_bound) = self.binding.try_access() else {
            return;
        };
        let device = self.binding.device().as_raw();
        // SAFETY: By the type's invariant this is our own mapping, and the device is still bound.
        unsafe { bindings::dma_unmap_single_bidirectional(device, self.dma, self.size) };
        // SAFETY: The pages are ours. A process's mapping has its own references to them.
        unsafe { bindings::free_pages_exact(self.start.as_ptr(), self.size) };
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Pages that a device and a process share.
//!
//! C header: [`include/linux/dma-mapping.h`](srctree/include/linux/dma-mapping.h)

use super::raw::AsRaw;
use crate::bindings;
use core::ptr::NonNull;
use kernel::{
    device::{self, Bound},
    devres::Devres,
    dma::DmaAddress,
    page::PAGE_SIZE,
    prelude::*, //
};

/// Zeroed, contiguous pages for a ring that a device reaches by DMA, and that a process maps.
///
/// The kernel never reads or writes the pages. Nothing calls `dma_sync_*` for them either, so they
/// suit only machines whose DMA is coherent and is not bounced.
///
/// If the pages are dropped after the device has been unbound from its driver, they are leaked. The
/// device may be in another IOMMU domain by then, where the same address belongs to another
/// mapping.
///
/// # Invariants
///
/// This value owns the `size` bytes at `start`, which are from `alloc_pages_exact`. They are mapped
/// at `dma_address` for the device of `binding`.
pub struct SharedPages {
    start: NonNull<c_void>,
    size: usize,
    dma_address: DmaAddress,
    /// Tells whether the device is still bound: the `Devres` holds nothing, and is revoked at
    /// unbind.
    binding: Devres<()>,
}

// SAFETY: Any thread can unmap and free pages.
unsafe impl Send for SharedPages {}
// SAFETY: A shared reference gives nothing but addresses.
unsafe impl Sync for SharedPages {}

impl SharedPages {
    /// Allocates `size` bytes, rounded up to at least one whole page, and maps them for `device`.
    ///
    /// A size that is too large fails with `ENOMEM`, without a warning in the log.
    pub fn new(device: &device::Device<Bound>, size: usize) -> Result<Self> {
        let rounded_size = size.max(1).checked_next_multiple_of(PAGE_SIZE);
        let size = rounded_size.ok_or(ENOMEM)?;
        let binding = Devres::new(device, ())?;
        // SAFETY: The function accepts any size.
        let start = unsafe { bindings::alloc_zeroed_pages_exact(size) };
        let start = NonNull::new(start).ok_or(ENOMEM)?;

        let device = device.as_raw();
        // SAFETY: The device is bound, and the pages are ours and lie in the linear map.
        let dma_address =
            unsafe { bindings::dma_map_single_bidirectional(device, start.as_ptr(), size) };
        // SAFETY: The device is valid, and the address is the result of a mapping for it.
        let status = unsafe { bindings::dma_mapping_error(device, dma_address) };
        if status != 0 {
            // SAFETY: The pages are from `alloc_pages_exact` with this size, and are not mapped.
            unsafe { bindings::free_pages_exact(start.as_ptr(), size) };
            return Err(ENOMEM);
        }
        // INVARIANT: The pages have just been allocated and mapped.
        Ok(Self {
            start,
            size,
            dma_address,
            binding,
        })
    }

    /// Returns the address at which the device reaches the pages.
    pub fn dma_address(&self) -> DmaAddress {
        self.dma_address
    }

    /// Returns the size of the pages, in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns the `struct page` of each page, in order.
    pub(crate) fn pages(&self) -> impl Iterator<Item = *mut bindings::page> + '_ {
        (0..self.size).step_by(PAGE_SIZE).map(|offset| {
            let address = self.start.as_ptr().wrapping_byte_add(offset);
            // SAFETY: By the type's invariant, the address lies in the linear map.
            unsafe { bindings::virt_to_page(address) }
        })
    }
}

impl Drop for SharedPages {
    fn drop(&mut self) {
        // If the device has been unbound, the pages are leaked on purpose.
        let Some(_bound) = self.binding.try_access() else {
            return;
        };
        let device = self.binding.device().as_raw();
        // SAFETY: By the type's invariant, `self` owns this mapping. The device stays bound while
        // `_bound` lives.
        unsafe { bindings::dma_unmap_single_bidirectional(device, self.dma_address, self.size) };
        // SAFETY: By the type's invariant, `self` owns the pages. A process's mapping holds its own
        // references to them.
        unsafe { bindings::free_pages_exact(self.start.as_ptr(), self.size) };
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A piece of a process's addresses, with the MMU notifier that watches it.

use super::{
    region::{Need, Region},
    Page,
    MAX_PAGES, //
};
use crate::bindings;
use core::{ops::Range, ptr::NonNull};
use kernel::{
    error::from_err_ptr,
    mm::Mm,
    page::PAGE_SIZE,
    prelude::*,
    sync::{aref::ARef, atomic::Relaxed}, //
};

const PAGE: u64 = PAGE_SIZE as u64;
/// The bytes of a chunk, to which it is also aligned.
pub(super) const SIZE: u64 = MAX_PAGES as u64 * PAGE;

static NOTIFIER: bindings::mmu_interval_notifier_ops = bindings::mmu_interval_notifier_ops {
    invalidate: Some(invalidate),
    invalidate_start: None,
    invalidate_finish: None,
};

/// What a region's chunks have in common.
///
/// # Invariants
///
/// `raw` is an implicit umem of our own, for the address space `_mm` and a device that outlives it.
pub(super) struct Root {
    raw: NonNull<bindings::ib_umem_odp>,
    /// The core's root holds no reference to it.
    _mm: ARef<Mm>,
}

// SAFETY: A umem can be used and released by any thread.
unsafe impl Send for Root {}

impl Root {
    /// # Safety
    ///
    /// `device` outlives the result and all its chunks.
    pub(super) unsafe fn new(device: *mut bindings::ib_device, access: c_int) -> Result<Self> {
        let mm = ARef::from(&**current!().mm().ok_or(EINVAL)?);
        // SAFETY: The caller vouches for the device.
        let raw = from_err_ptr(unsafe { bindings::ib_umem_odp_alloc_implicit(device, access) })?;
        // INVARIANT: It has just been made, for the current address space.
        let root = Self {
            raw: NonNull::new(raw).ok_or(ENOMEM)?,
            _mm: mm,
        };
        // A machine whose DMA cannot do without pinning should say so now, not at the first fault.
        root.unowned_chunk(0).map(|_| root)
    }

    pub(super) fn is_writable(&self) -> bool {
        // SAFETY: By the type's invariant, and the field does not change.
        unsafe { (*self.raw.as_ptr()).umem.writable() != 0 }
    }

    fn unowned_chunk(&self, address: u64) -> Result<Chunk> {
        // SAFETY: By the type's invariant. The function checks the range, and that the process
        // lives.
        let raw = unsafe {
            bindings::ib_umem_odp_alloc_child(
                self.raw.as_ptr(),
                address as c_ulong,
                SIZE as usize,
                &NOTIFIER,
            )
        };
        // INVARIANT: It has just been made, with no pages and no owner.
        Ok(Chunk(NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)?))
    }

    /// Makes the chunk that starts at `address`.
    ///
    /// # Safety
    ///
    /// `region` outlives the chunk, and the device has none of its pages when it is dropped.
    pub(super) unsafe fn chunk(&self, address: u64, region: &Region) -> Result<Chunk> {
        let chunk = self.unowned_chunk(address)?;
        let locked = chunk.lock();
        // SAFETY: The mutex is held.
        // INVARIANT: The caller vouches for the region.
        unsafe { (*locked.raw()).private = core::ptr::from_ref(region).cast_mut().cast() };
        drop(locked);
        Ok(chunk)
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant.
        unsafe { bindings::ib_umem_odp_release(self.raw.as_ptr()) };
    }
}

/// # Invariants
///
/// The pointer is a umem of [`MAX_PAGES`] pages, watched by [`invalidate`]. Under its mutex,
/// `private` is null or a region that outlives it, `npages` counts the pages that are marked as
/// mapped for DMA, and the device has those and no others.
pub(super) struct Chunk(NonNull<bindings::ib_umem_odp>);

// SAFETY: A umem can be used and released by any thread.
unsafe impl Send for Chunk {}

/// A chunk whose mutex is held. Nothing may allocate with `GFP_KERNEL` meanwhile.
struct Locked<'a>(&'a Chunk);

impl Chunk {
    fn lock(&self) -> Locked<'_> {
        // SAFETY: By the type's invariant the mutex is valid.
        unsafe { bindings::mutex_lock(&raw mut (*self.0.as_ptr()).umem_mutex) };
        Locked(self)
    }

    fn start(&self) -> u64 {
        // SAFETY: By the type's invariant, and the field does not change.
        unsafe { (*self.0.as_ptr()).umem.address as u64 }
    }

    /// The pages that `range` touches in this chunk.
    fn pages(&self, range: Range<u64>) -> Range<usize> {
        let offset = |address: u64| address.saturating_sub(self.start()).min(SIZE);
        (offset(range.start) / PAGE) as usize..offset(range.end).div_ceil(PAGE) as usize
    }

    fn addresses(&self, pages: &Range<usize>) -> (u64, u64) {
        (
            self.start() + pages.start as u64 * PAGE,
            pages.len() as u64 * PAGE,
        )
    }

    pub(super) fn is_empty(&self) -> bool {
        let locked = self.lock();
        // SAFETY: The mutex is held.
        unsafe { (*locked.raw()).npages == 0 }
    }

    /// Gives the device the pages of `range` that it lacks, and returns their number.
    ///
    /// The core fills in its list without the mutex. That is safe only for pages that are not
    /// mapped, which the notifier has no work with, and for one caller at a time.
    pub(super) fn fetch(&self, region: &Region, range: Range<u64>, need: Need) -> Result<u64> {
        let wanted = bindings::hmm_pfn_flags_HMM_PFN_DMA_MAPPED
            | if need == Need::Write {
                bindings::hmm_pfn_flags_HMM_PFN_WRITE
            } else {
                0
            };
        let locked = self.lock();
        let mut lacking = self
            .pages(range)
            .filter(|&page| locked.flags(page) & wanted != wanted);
        let Some(first) = lacking.next() else {
            return Ok(0);
        };
        let pages = first..lacking.next_back().unwrap_or(first) + 1;
        locked.evict(region, &pages);
        drop(locked);

        let (address, length) = self.addresses(&pages);
        // SAFETY: By the type's invariant. The function checks the range.
        let status = unsafe {
            bindings::ib_umem_odp_map_dma_and_lock(
                self.0.as_ptr(),
                address,
                length,
                (wanted & bindings::hmm_pfn_flags_HMM_PFN_WRITE) as u64,
                need != Need::Resident,
            )
        };
        kernel::error::to_result(status)?;
        // It has returned with the mutex held, and no invalidation has come since it read the
        // pages.
        let locked = Locked(self);
        let (mut count, mut result) = (0, Ok(()));
        let mut mapped = pages.clone().map(|page| {
            let page = locked
                .map(page)
                .inspect_err(|&why| result = Err(why))
                .ok()
                .flatten();
            count += u64::from(page.is_some());
            page
        });
        let told = region.map(self, address, &mut mapped);
        told.and(result).map(|()| count).inspect_err(|_| {
            locked.evict(region, &pages);
        })
    }
}

impl Locked<'_> {
    fn raw(&self) -> *mut bindings::ib_umem_odp {
        self.0 .0.as_ptr()
    }

    fn flags(&self, page: usize) -> c_ulong {
        // SAFETY: By the invariant of `Chunk` the list has so many entries. The core may be writing
        // those that are not mapped, so the read is volatile.
        unsafe {
            (*self.raw())
                .map
                .pfn_list
                .add(page % MAX_PAGES)
                .read_volatile()
        }
    }

    /// Maps a page for DMA, if the core has just found one there.
    fn map(&self, page: usize) -> Result<Option<Page>> {
        let (raw, flags) = (self.raw(), self.flags(page));
        if flags & bindings::hmm_pfn_flags_HMM_PFN_VALID == 0 {
            return Ok(None);
        }
        // SAFETY: The mutex is held and the entry is valid, so the page is the process's. The state
        // holds an integer and a pointer, and starts as zeros.
        unsafe {
            let device = (*(*raw).umem.ibdev).dma_device;
            let address = bindings::hmm_dma_map_pfn(
                device,
                &raw mut (*raw).map,
                page % MAX_PAGES,
                &mut core::mem::zeroed(),
            );
            if address == bindings::dma_addr_t::MAX {
                return Err(EFAULT);
            }
            (*raw).npages += 1;
            Ok(Some(Page {
                address,
                writable: flags & bindings::hmm_pfn_flags_HMM_PFN_WRITE != 0,
            }))
        }
    }

    /// Takes pages from the device and unmaps them. Returns how many it had.
    fn evict(&self, region: &Region, pages: &Range<usize>) -> u64 {
        let count = pages
            .clone()
            .filter(|&page| self.flags(page) & bindings::hmm_pfn_flags_HMM_PFN_DMA_MAPPED != 0)
            .count();
        if count > 0 {
            let (address, length) = self.0.addresses(pages);
            region.unmap(self.0, address, length);
            // SAFETY: The mutex is held, and the device has let go of the pages.
            unsafe { bindings::ib_umem_odp_unmap_dma_pages(self.raw(), address, address + length) };
        }
        count as u64
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        // SAFETY: This thread holds the mutex.
        unsafe { bindings::mutex_unlock(&raw mut (*self.raw()).umem_mutex) };
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant. This waits for the notifier.
        unsafe { bindings::ib_umem_odp_release(self.0.as_ptr()) };
    }
}

/// # Safety
///
/// Only for the kernel to call, with the notifier of a [`Chunk`]. That may be before it is
/// returned.
unsafe extern "C" fn invalidate(
    notifier: *mut bindings::mmu_interval_notifier,
    range: *const bindings::mmu_notifier_range,
    sequence: c_ulong,
) -> bool {
    // SAFETY: The range is valid during the call.
    if !unsafe { bindings::mmu_notifier_range_blockable(range) } {
        return false;
    }
    // SAFETY: The notifier is part of a umem, which is not released until this has returned.
    let raw = unsafe {
        NonNull::new_unchecked(kernel::container_of!(
            notifier,
            bindings::ib_umem_odp,
            notifier
        ))
    };
    // INVARIANT: The umem is a chunk's, and this one is never dropped.
    let chunk = core::mem::ManuallyDrop::new(Chunk(raw));
    let locked = chunk.lock();
    // SAFETY: The mutex is held, so by the invariant of `Chunk` the region is null or valid.
    let (region, range) = unsafe {
        bindings::mmu_interval_set_seq(notifier, sequence);
        (
            (*locked.raw()).private.cast::<Region>().as_ref(),
            (*range).start as u64..(*range).end as u64,
        )
    };
    if let Some(region) = region {
        let count = locked.evict(region, &chunk.pages(range));
        region.invalidated.add(count, Relaxed);
        // SAFETY: The mutex is held.
        if count > 0 && unsafe { (*locked.raw()).npages } == 0 {
            region.reap_later();
        }
    }
    true
}

// SPDX-License-Identifier: GPL-2.0

//! A chunk of an on-demand paging MR: an aligned range of addresses with its own MMU notifier.
//!
//! In the RDMA core's terms, an MR is an implicit ODP umem, the [`Root`], and each [`Chunk`] is a
//! child of that umem.
//!
//! The device *has* a page while the page is in the device's page table. To *evict* a page is to
//! remove it from that table, and to unmap it for DMA.
//!
//! C headers:
//! - [`include/rdma/ib_umem_odp.h`](srctree/include/rdma/ib_umem_odp.h)
//! - [`include/linux/hmm-dma.h`](srctree/include/linux/hmm-dma.h)

use super::{OdpMr, PageAccess};
use crate::{
    bindings,
    objects::odp::{Page, MAX_PAGES}, //
};
use core::{
    mem::{self, ManuallyDrop},
    ops::Range,
    ptr::{self, NonNull}, //
};
use kernel::{
    error::{from_err_ptr, to_result},
    mm::Mm,
    page::PAGE_SIZE,
    prelude::*,
    sync::{aref::ARef, atomic::Relaxed}, //
};

const PAGE_BYTES: u64 = PAGE_SIZE as u64;

/// The size of a chunk in bytes, which is also its alignment.
pub(super) const SIZE: u64 = MAX_PAGES as u64 * PAGE_BYTES;

const PFN_VALID: c_ulong = bindings::hmm_pfn_flags_HMM_PFN_VALID;
const PFN_WRITE: c_ulong = bindings::hmm_pfn_flags_HMM_PFN_WRITE;
const PFN_DMA_MAPPED: c_ulong = bindings::hmm_pfn_flags_HMM_PFN_DMA_MAPPED;

/// `DMA_MAPPING_ERROR`, which bindgen cannot evaluate.
const DMA_MAPPING_ERROR: bindings::dma_addr_t = bindings::dma_addr_t::MAX;

static NOTIFIER_OPS: bindings::mmu_interval_notifier_ops = bindings::mmu_interval_notifier_ops {
    invalidate: Some(invalidate),
    invalidate_start: None,
    invalidate_finish: None,
};

/// The parent of an MR's chunks, which holds their address space and their access flags.
///
/// # Invariants
///
/// This value owns the implicit umem at `raw`, which is for the address space `_mm` and for a
/// device that outlives it.
pub(super) struct Root {
    raw: NonNull<bindings::ib_umem_odp>,
    /// An implicit umem holds no reference to its address space, so the root holds one.
    _mm: ARef<Mm>,
}

// SAFETY: Any thread can use and release a umem.
unsafe impl Send for Root {}

impl Root {
    /// Makes a root for the address space of the current process.
    ///
    /// # Safety
    ///
    /// `device` is valid, and outlives the result and all its chunks.
    pub(super) unsafe fn new(device: *mut bindings::ib_device, access: c_int) -> Result<Self> {
        let mm = ARef::from(&**current!().mm().ok_or(EINVAL)?);
        // SAFETY: `device` is valid.
        let raw = from_err_ptr(unsafe { bindings::ib_umem_odp_alloc_implicit(device, access) })?;
        // INVARIANT: The umem has just been made, for the current address space.
        let root = Self {
            raw: NonNull::new(raw).ok_or(ENOMEM)?,
            _mm: mm,
        };
        // No chunk can be made on a machine whose DMA needs pinned pages. Try to make one, at the
        // arbitrary address 0, so that on such a machine the registration fails, and not the first
        // fault.
        drop(root.new_unowned_chunk(0)?);
        Ok(root)
    }

    pub(super) fn is_writable(&self) -> bool {
        // SAFETY: By the type's invariant the umem is valid. The flag does not change.
        unsafe { (*self.raw.as_ptr()).umem.writable() != 0 }
    }

    /// Makes a chunk whose notifier calls no MR.
    fn new_unowned_chunk(&self, start: u64) -> Result<Chunk> {
        let root = self.raw.as_ptr();
        // SAFETY: By the type's invariant, the root and its address space are valid. The function
        // checks the range, and that the process has not exited.
        let raw = unsafe {
            bindings::ib_umem_odp_alloc_child(root, start as c_ulong, SIZE as usize, &NOTIFIER_OPS)
        };
        let raw = NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)?;
        // INVARIANT: The umem has just been made. It has no pages, and `private` is null.
        Ok(Chunk { raw })
    }

    /// Makes the chunk of `mr` that begins at the process's address `start`.
    ///
    /// # Safety
    ///
    /// `mr` outlives the chunk, and the device has none of the chunk's pages when it is dropped.
    pub(super) unsafe fn new_chunk(&self, start: u64, mr: &OdpMr) -> Result<Chunk> {
        let chunk = self.new_unowned_chunk(start)?;
        let locked = chunk.lock();
        // SAFETY: The umem is valid, and its mutex is held.
        // INVARIANT: `mr` outlives the chunk.
        unsafe { (*locked.as_raw()).private = ptr::from_ref(mr).cast_mut().cast() };
        drop(locked);
        Ok(chunk)
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant, `self` owns the umem.
        unsafe { bindings::ib_umem_odp_release(self.raw.as_ptr()) };
    }
}

/// A range of [`SIZE`] bytes of a process's addresses, some of whose pages the device has.
///
/// # Invariants
///
/// This value owns the umem at `raw`, which has [`MAX_PAGES`] pages and whose notifier is
/// [`invalidate`]. Under the umem's mutex:
///
/// - `private` is null, or points to an [`OdpMr`] that outlives the chunk;
/// - `npages` counts the pages that have `HMM_PFN_DMA_MAPPED`;
/// - the device has those pages, and no others of the chunk.
pub(super) struct Chunk {
    raw: NonNull<bindings::ib_umem_odp>,
}

// SAFETY: Any thread can use and release a umem.
unsafe impl Send for Chunk {}

impl Chunk {
    fn mutex(&self) -> *mut bindings::mutex {
        // SAFETY: By the type's invariant the umem is valid, so its field is in bounds.
        unsafe { &raw mut (*self.raw.as_ptr()).umem_mutex }
    }

    fn lock(&self) -> LockedChunk<'_> {
        // SAFETY: The core has initialized the mutex of the umem.
        unsafe { bindings::mutex_lock(self.mutex()) };
        // INVARIANT: The mutex has just been locked.
        LockedChunk(self)
    }

    /// Returns the process's address at which the chunk begins.
    fn start(&self) -> u64 {
        // SAFETY: By the type's invariant the umem is valid. Its address does not change.
        let address = unsafe { (*self.raw.as_ptr()).umem.address };
        address as u64
    }

    /// Returns the indices of this chunk's pages that `addresses` touches.
    fn pages_of(&self, addresses: Range<u64>) -> Range<usize> {
        let offset_of = |address: u64| address.saturating_sub(self.start()).min(SIZE);
        let first = offset_of(addresses.start) / PAGE_BYTES;
        let end = offset_of(addresses.end).div_ceil(PAGE_BYTES);
        first as usize..end as usize
    }

    /// Returns the process's addresses of the pages with these indices.
    fn addresses_of(&self, pages: &Range<usize>) -> Range<u64> {
        let start = self.start() + pages.start as u64 * PAGE_BYTES;
        start..start + pages.len() as u64 * PAGE_BYTES
    }

    /// Returns whether the device has none of the chunk's pages.
    pub(super) fn is_empty(&self) -> bool {
        self.lock().is_empty()
    }

    /// Gives the device the pages of `addresses` that it lacks, and returns how many pages it was
    /// given.
    ///
    /// The core fills in the umem's PFN list without holding the umem's mutex. That is safe only
    /// for pages that are not mapped, which the notifier leaves alone, and only for one caller at a
    /// time. So this method first evicts the whole range that it faults in, and the MR runs one job
    /// at a time.
    pub(super) fn fault_in(
        &self,
        mr: &OdpMr,
        addresses: Range<u64>,
        access: PageAccess,
    ) -> Result<u64> {
        let write_flag = match access {
            PageAccess::Write => PFN_WRITE,
            PageAccess::Read | PageAccess::NoFault => 0,
        };
        let locked = self.lock();
        let wanted_flags = PFN_DMA_MAPPED | write_flag;
        let Some(pages) = locked.span_lacking(self.pages_of(addresses), wanted_flags) else {
            return Ok(0);
        };
        locked.evict(mr, &pages);
        drop(locked);

        let addresses = self.addresses_of(&pages);
        let may_fault = access != PageAccess::NoFault;
        // SAFETY: By the type's invariant the umem is valid. The function checks the range.
        let result = to_result(unsafe {
            bindings::ib_umem_odp_map_dma_and_lock(
                self.raw.as_ptr(),
                addresses.start,
                addresses.end - addresses.start,
                write_flag as u64,
                may_fault,
            )
        });
        // The core gives up with `EBUSY` if the address space is locked or changing for a second.
        // The addresses may well be valid, so the access must not fail. The device gets no page,
        // and faults again.
        if result == Err(EBUSY) {
            return Ok(0);
        }
        result?;
        // INVARIANT: On success the function returns with the mutex held. No invalidation has run
        // since it read the process's page table.
        let locked = LockedChunk(self);

        let result = locked.give_to_device(mr, &pages);
        if result.is_err() {
            locked.evict(mr, &pages);
        }
        result
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant, `self` owns the umem. This waits for its notifier.
        unsafe { bindings::ib_umem_odp_release(self.raw.as_ptr()) };
    }
}

/// A chunk whose mutex is held. Reclaim takes that mutex, so nothing may allocate with `GFP_KERNEL`
/// while this value exists.
///
/// # Invariants
///
/// The current thread holds the mutex of the chunk's umem.
struct LockedChunk<'a>(&'a Chunk);

impl LockedChunk<'_> {
    fn as_raw(&self) -> *mut bindings::ib_umem_odp {
        self.0.raw.as_ptr()
    }

    fn is_empty(&self) -> bool {
        // SAFETY: The umem is valid, and its mutex is held.
        unsafe { (*self.as_raw()).npages == 0 }
    }

    /// Returns the entry of the umem's PFN list for the page at `index`, with its `HMM_PFN_` flags.
    fn pfn(&self, index: usize) -> c_ulong {
        // SAFETY: The umem is valid, and the address of its list does not change.
        let pfn_list = unsafe { (*self.as_raw()).map.pfn_list };
        // Every caller's index is in range. `% MAX_PAGES` keeps the read safe even if an index were
        // out of range.
        let entry = pfn_list.wrapping_add(index % MAX_PAGES);
        // SAFETY: By the invariant of `Chunk`, the list has `MAX_PAGES` entries. The core may be
        // writing the entries of pages that are not mapped, so the read is volatile.
        unsafe { entry.read_volatile() }
    }

    /// Returns the smallest range that holds every one of `pages` which lacks any of `flags`.
    fn span_lacking(&self, pages: Range<usize>, flags: c_ulong) -> Option<Range<usize>> {
        let mut lacking = pages.filter(|&index| self.pfn(index) & flags != flags);
        let first = lacking.next()?;
        let last = lacking.next_back().unwrap_or(first);
        Some(first..last + 1)
    }

    /// Maps the page at `index` for DMA, or returns `None` if the core has found no page there.
    fn dma_map(&self, index: usize) -> Result<Option<Page>> {
        let pfn = self.pfn(index);
        if pfn & PFN_VALID == 0 {
            return Ok(None);
        }
        let raw = self.as_raw();
        // SAFETY: The umem is valid, and its device does not change.
        let ib_device = unsafe { (*raw).umem.ibdev };
        // SAFETY: By the invariant of `Root`, the device outlives the umem.
        let dma_device = unsafe { (*ib_device).dma_device };
        // SAFETY: The umem is valid, so its field is in bounds.
        let map = unsafe { &raw mut (*raw).map };
        // SAFETY: The state holds an integer and a raw pointer, and must start as zeros.
        let mut p2pdma_state = unsafe { mem::zeroed() };

        // SAFETY: The index is in range. The entry is valid and the mutex is held, so the page is
        // still the process's.
        let address = unsafe {
            bindings::hmm_dma_map_pfn(dma_device, map, index % MAX_PAGES, &mut p2pdma_state)
        };
        if address == DMA_MAPPING_ERROR {
            return Err(EFAULT);
        }
        // SAFETY: The umem is valid, and its mutex is held.
        unsafe { (*raw).npages += 1 };
        Ok(Some(Page {
            address,
            writable: pfn & PFN_WRITE != 0,
        }))
    }

    /// Maps `pages` for DMA while the driver puts them into the device's page table.
    ///
    /// Returns how many pages the device was given. After an error, the caller must evict `pages`.
    fn give_to_device(&self, mr: &OdpMr, pages: &Range<usize>) -> Result<u64> {
        let mut mapper = DmaMapper {
            chunk: self,
            indices: pages.clone(),
            mapped_count: 0,
            error: None,
        };
        let start = self.0.addresses_of(pages).start;
        mr.map_pages(self.0, start, &mut mapper)?;
        match mapper.error {
            Some(error) => Err(error),
            None => Ok(mapper.mapped_count),
        }
    }

    /// Takes `pages` from the device, and unmaps them. Returns how many of them the device had.
    fn evict(&self, mr: &OdpMr, pages: &Range<usize>) -> u64 {
        let is_mapped = |&index: &usize| self.pfn(index) & PFN_DMA_MAPPED != 0;
        let mapped_count = pages.clone().filter(is_mapped).count();
        if mapped_count > 0 {
            let Range { start, end } = self.0.addresses_of(pages);
            mr.unmap_pages(self.0, start..end);
            // SAFETY: The mutex is held, and the device can no longer reach the pages.
            unsafe { bindings::ib_umem_odp_unmap_dma_pages(self.as_raw(), start, end) };
        }
        mapped_count as u64
    }
}

impl Drop for LockedChunk<'_> {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant, this thread holds the mutex.
        unsafe { bindings::mutex_unlock(self.0.mutex()) };
    }
}

/// Maps each page for DMA as the driver takes it, so that no list of pages has to be allocated.
struct DmaMapper<'a> {
    chunk: &'a LockedChunk<'a>,
    indices: Range<usize>,
    mapped_count: u64,
    /// Why a page could not be mapped. The driver sees such a page as absent.
    error: Option<Error>,
}

impl Iterator for DmaMapper<'_> {
    type Item = Option<Page>;

    fn next(&mut self) -> Option<Option<Page>> {
        let index = self.indices.next()?;
        let page = match self.chunk.dma_map(index) {
            Ok(page) => page,
            Err(error) => {
                self.error = Some(error);
                None
            }
        };
        if page.is_some() {
            self.mapped_count += 1;
        }
        Some(page)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.indices.size_hint()
    }
}

/// The MMU notifier of a chunk: takes the pages of `range` from the device. Returns `false` only if
/// it may not sleep, and so has done nothing.
///
/// It can run before `ib_umem_odp_alloc_child` has returned the chunk's umem.
///
/// # Safety
///
/// `notifier` is the field of a [`Chunk`]'s umem, and the kernel is calling it with a valid range.
unsafe extern "C" fn invalidate(
    notifier: *mut bindings::mmu_interval_notifier,
    range: *const bindings::mmu_notifier_range,
    cur_seq: c_ulong,
) -> bool {
    // SAFETY: The range is valid during the call.
    let may_sleep = unsafe { bindings::mmu_notifier_range_blockable(range) };
    if !may_sleep {
        return false;
    }
    // SAFETY: The range is valid, and does not change during the call.
    let range = unsafe { &*range };
    #[allow(
        clippy::multiple_unsafe_ops_per_block,
        reason = "they are inside the macro"
    )]
    // SAFETY: The notifier is that field of a umem, whose release waits for this function.
    let raw = unsafe { kernel::container_of!(notifier, bindings::ib_umem_odp, notifier) };
    // SAFETY: `raw` points to a umem.
    let raw = unsafe { NonNull::new_unchecked(raw) };
    // INVARIANT: The umem is a chunk's. This second owner is never dropped.
    let chunk = ManuallyDrop::new(Chunk { raw });

    let locked = chunk.lock();
    // SAFETY: This is the notifier's `invalidate`, and it holds the lock that faults retry under.
    unsafe { bindings::mmu_interval_set_seq(notifier, cur_seq) };
    // SAFETY: The umem is valid, and its mutex is held.
    let private = unsafe { (*locked.as_raw()).private };
    // SAFETY: By the invariant of `Chunk`, `private` is null or an `OdpMr` that outlives the chunk.
    let Some(mr) = (unsafe { private.cast::<OdpMr>().as_ref() }) else {
        return true;
    };

    let pages = chunk.pages_of(range.start as u64..range.end as u64);
    let evicted_count = locked.evict(mr, &pages);
    mr.invalidated_pages.add(evicted_count, Relaxed);
    if evicted_count > 0 && locked.is_empty() {
        mr.free_empty_chunks_later();
    }
    true
}

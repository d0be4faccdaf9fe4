// SPDX-License-Identifier: GPL-2.0

//! Iterates over a umem in blocks of one size, as `rdma_umem_for_each_dma_block` does.
//!
//! The RDMA core's iterator costs a call into C for each block, and the `kernel` crate's costs
//! three calls for each scatterlist entry. Either cost shows in the time that a large MR takes to
//! register. The iterator here reads the scatterlist in batches.
//!
//! C header: [`include/rdma/ib_umem.h`](srctree/include/rdma/ib_umem.h)

use super::Umem;
use crate::bindings;
use core::marker::PhantomData;
use kernel::{dma::DmaAddress, page::PAGE_SIZE, prelude::*};

/// The number of scatterlist entries that one call into C reads.
const BATCH_SIZE: usize = 16;

/// The DMA range of a scatterlist entry, in the layout that `rdma_sg_read` writes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct DmaRange {
    address: u64,
    length: u64,
}

/// Iterates over the DMA ranges of a scatterlist.
///
/// # Invariants
///
/// `first_unread` is the first of `unread_count` mapped entries, which do not change for `'a`.
struct DmaRanges<'a> {
    first_unread: *mut bindings::scatterlist,
    unread_count: usize,
    /// From `batch_index` to its end, the ranges that have been read but not yet returned.
    batch: [DmaRange; BATCH_SIZE],
    batch_index: usize,
    _umem: PhantomData<&'a Umem>,
}

impl Iterator for DmaRanges<'_> {
    type Item = DmaRange;

    #[inline(always)]
    fn next(&mut self) -> Option<DmaRange> {
        if self.batch_index == BATCH_SIZE {
            let count = self.unread_count.min(BATCH_SIZE);
            // A short batch goes at the end of the array, so every batch ends at `BATCH_SIZE`.
            self.batch_index -= count;
            let out = self.batch[self.batch_index..].as_mut_ptr();
            // SAFETY: By the type's invariant there are `count` entries. `out` has room for `count`
            // ranges, each of which has the layout of two `u64`s.
            let next = unsafe { bindings::rdma_sg_read(self.first_unread, count, out.cast()) };
            // INVARIANT: The function has returned the entry after those that it has read.
            self.first_unread = next;
            self.unread_count -= count;
        }
        let range = *self.batch.get(self.batch_index)?;
        self.batch_index += 1;
        Some(range)
    }
}

/// Iterates over the DMA addresses of a [`Umem`]'s blocks, in order.
pub struct DmaBlocks<'a> {
    ranges: DmaRanges<'a>,
    /// What is left of the current range, from the position of the iterator on.
    current: DmaRange,
    /// The number of bytes from the position of the iterator to the next block.
    bytes_to_next_block: u64,
    blocks_left: usize,
    page_shift: u32,
}

impl<'a> DmaBlocks<'a> {
    /// # Safety
    ///
    /// `page_size` is not 0, and is what `ib_umem_find_best_pgsz` has last returned for `umem`.
    pub(super) unsafe fn new(umem: &'a Umem, page_size: c_ulong) -> Self {
        let raw = umem.raw.as_ptr();
        // SAFETY: By the invariant of `Umem`, the umem is valid. Its table does not change.
        let table = unsafe { &(*raw).sgt_append.sgt };
        // SAFETY: By the invariant of `Umem`, the umem is valid. Its address does not change.
        let address = unsafe { (*raw).address };
        // SAFETY: The umem is valid, and `page_size` suits the `iova` that is stored in it.
        let blocks_left = unsafe { bindings::ib_umem_num_dma_blocks(raw, page_size) };

        // The scatterlist starts at a page of the CPU. If blocks are smaller than such a page, some
        // blocks can lie wholly before the memory's first byte.
        let page_shift = page_size.trailing_zeros();
        let offset_in_page = (address % PAGE_SIZE) as u64;
        Self {
            // INVARIANT: A umem's table is mapped, and does not change while the umem is borrowed.
            ranges: DmaRanges {
                first_unread: table.sgl,
                unread_count: table.nents as usize,
                batch: [DmaRange::default(); BATCH_SIZE],
                // The batch starts out empty.
                batch_index: BATCH_SIZE,
                _umem: PhantomData,
            },
            current: DmaRange::default(),
            bytes_to_next_block: round_down(offset_in_page, page_shift),
            blocks_left,
            page_shift,
        }
    }

    /// Returns the base-2 logarithm of the blocks' size.
    pub fn page_shift(&self) -> u32 {
        self.page_shift
    }
}

/// Rounds `value` down to a multiple of `1 << shift`.
#[inline(always)]
fn round_down(value: u64, shift: u32) -> u64 {
    (value >> shift) << shift
}

impl Iterator for DmaBlocks<'_> {
    type Item = DmaAddress;

    #[inline(always)]
    fn next(&mut self) -> Option<DmaAddress> {
        self.blocks_left = self.blocks_left.checked_sub(1)?;
        while self.bytes_to_next_block >= self.current.length {
            self.bytes_to_next_block -= self.current.length;
            self.current = self.ranges.next()?;
        }
        self.current.address += self.bytes_to_next_block;
        self.current.length -= self.bytes_to_next_block;

        let block = round_down(self.current.address, self.page_shift);
        let offset_in_block = self.current.address - block;
        self.bytes_to_next_block = (1 << self.page_shift) - offset_in_block;
        Some(block)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.blocks_left, Some(self.blocks_left))
    }
}

impl ExactSizeIterator for DmaBlocks<'_> {}

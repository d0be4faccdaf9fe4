// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The device's side of a send queue, a receive queue, an SRQ or a CQ in guest memory.
//!
//! A queue is a [`header`] followed by a ring. An entry's *count* is the number of entries that
//! were written to the ring before it. [`ferry_abi::roce::queue`] is software's side.
//!
//! The *checker* looks for a program's mistakes under `ferry run --check`.

use super::wr_error::WrError;
use crate::{
    error::{AdminError, check_value},
    memory::{DmaFault, GuestMemory},
    nic::{Nic, pages},
    table::SlotId,
};
use ferry_abi::{
    Field,
    admin::{AqEntry, CtrlBuffInfo},
    roce::queue::{PAGE_SIZE, RingLayout, header},
};
use std::sync::Arc;

/// The part of a QP's or an SRQ's number that is its index in its table.
pub(crate) const NUMBER_INDEX: Field = Field::new(15, 0);
/// The part of the number that tells a QP or an SRQ from earlier ones with the same index.
const NUMBER_GENERATION: Field = Field::new(23, 16);

/// Returns the number for the QP or the SRQ in `slot` of its table.
pub(crate) fn object_number(slot: SlotId) -> u32 {
    // From 1 to 254, so that the result is none of the special numbers 0, 1 and 0xffffff.
    let generation = slot.generation % 254 + 1;
    NUMBER_GENERATION.put(generation) | slot.index
}

/// A queue's memory, and the device's position in its ring.
pub(crate) struct Queue {
    /// The DMA addresses of the pages. A QP's send queue and receive queue share one list.
    pages: Arc<[u64]>,
    /// The offset in those pages of the queue's header.
    header_offset: usize,
    pub(crate) layout: RingLayout,
    /// The count of the next WQE to fetch, or of the next CQE to write.
    pub(crate) count: u32,
    /// The count of the next WQE to show to the checker.
    unchecked_count: u32,
}

impl Queue {
    /// Creates a queue in `pages`, which must hold all of `layout` from `header_offset` on.
    pub(crate) fn new(pages: Arc<[u64]>, header_offset: usize, layout: RingLayout) -> Self {
        Self {
            pages,
            header_offset,
            layout,
            count: 0,
            unchecked_count: 0,
        }
    }

    /// Returns the DMA address of the byte at `offset` in the queue.
    fn address(&self, offset: usize) -> u64 {
        let offset = self.header_offset + offset;
        self.pages[offset / PAGE_SIZE] + (offset % PAGE_SIZE) as u64
    }

    /// Returns the DMA address of the CQE with this `count`. No CQE crosses a page boundary.
    pub(crate) fn cqe_address(&self, count: u32) -> u64 {
        self.address(self.layout.offset(count))
    }

    /// Reads the word of the [`header`] with the index `word`. The words are 8 bytes apart, and
    /// their values have 32 bits.
    pub(crate) fn read_header(&self, memory: &GuestMemory, word: usize) -> Result<u32, DmaFault> {
        memory.load(self.address(word * size_of::<u64>()))
    }

    /// Writes the word of the [`header`] with the index `word`.
    pub(crate) fn write_header(&self, memory: &GuestMemory, word: usize, value: u32) {
        // The error is not needed here: `memory` counts the DMA fault, and a header that is
        // unmapped also fails its next read.
        let _ = memory.store(self.address(word * size_of::<u64>()), value);
    }

    /// Returns the number of WQEs that software has posted and the device has not fetched.
    pub(crate) fn posted_wqes(&self, memory: &GuestMemory) -> Result<u32, WrError> {
        let posted = self
            .read_header(memory, header::COUNT)?
            .wrapping_sub(self.count);
        if posted > self.layout.depth {
            return Err(WrError::Malformed("its queue's count overruns the ring"));
        }
        Ok(posted)
    }

    /// Moves the device's position to the entry with this `count`.
    pub(crate) fn restart_at(&mut self, count: u32) {
        self.count = count;
        self.unchecked_count = count;
    }

    /// Moves on to the next entry.
    pub(crate) fn advance(&mut self) {
        self.count = self.count.wrapping_add(1);
    }

    /// Returns the count of the oldest posted WQE that this function has not returned before. The
    /// checker uses this to see WQEs before the device fetches them.
    pub(crate) fn next_unchecked_wqe(&mut self, memory: &GuestMemory) -> Option<u32> {
        let posted = self.posted_wqes(memory).ok()?;
        let mut checked = self.unchecked_count.wrapping_sub(self.count);
        if checked > self.layout.depth {
            // The device has fetched WQEs that the checker has not seen.
            checked = 0;
        }
        if checked >= posted {
            return None;
        }
        let count = self.count.wrapping_add(checked);
        self.unchecked_count = count.wrapping_add(1);
        Some(count)
    }

    /// Fills `bytes` from `offset` in the WQE with this `count`. The range must lie within the WQE.
    pub(crate) fn read_wqe(
        &self,
        memory: &GuestMemory,
        count: u32,
        offset: usize,
        mut bytes: &mut [u8],
    ) -> Result<(), DmaFault> {
        let mut offset = self.layout.offset(count) + offset;
        while !bytes.is_empty() {
            let left_in_page = PAGE_SIZE - (self.header_offset + offset) % PAGE_SIZE;
            let (chunk, remaining) = bytes.split_at_mut(left_in_page.min(bytes.len()));
            memory.read(self.address(offset), chunk)?;
            offset += chunk.len();
            bytes = remaining;
        }
        Ok(())
    }
}

/// Checks the layout of a ring that may have up to `max_depth` entries, each starting with an `E`.
pub(crate) fn check_layout<E>(layout: RingLayout, max_depth: u32) -> Result<(), AdminError> {
    let is_valid_depth = layout.depth.is_power_of_two() && layout.depth <= max_depth;
    check_value("a ring's depth", layout.depth, is_valid_depth)?;
    let is_valid_stride = layout.is_valid() && layout.stride as usize >= size_of::<E>();
    check_value("a ring's stride", layout.stride, is_valid_stride)
}

/// The number of pages in all of a NIC's queues. `--set page-budget` limits this number. The pages
/// of MRs are counted separately, against the same limit.
#[derive(Default)]
pub(crate) struct QueuePages(usize);

impl QueuePages {
    /// Reads the addresses of the pages for `size` bytes of queues, if the budget has room for
    /// them. The caller [charges](Self::charge) for the pages once its command cannot fail.
    ///
    /// The `flags` of the admin command tell whether `memory` is the only page or a page list.
    pub(crate) fn read_page_list(
        &self,
        memory: CtrlBuffInfo,
        flags: u8,
        size: usize,
        nic: &Nic,
    ) -> Result<Arc<[u64]>, AdminError> {
        let page_count = size.div_ceil(PAGE_SIZE);
        if self.0 + page_count > nic.config.page_budget as usize {
            return Err(AdminError::Exhausted("room in the page budget of queues"));
        }
        let only_page = [memory.address.get()];
        let inline_pages = (flags & AqEntry::CTRL_DATA == 0).then_some(&only_page[..]);
        let page_shift = PAGE_SIZE.ilog2();
        let pages = pages::read(
            &nic.host.memory,
            inline_pages,
            memory,
            flags,
            page_count,
            page_shift,
        )?;
        Ok(pages.into())
    }

    /// Adds the pages of `queue` to the total if `change` is 1, and subtracts them if it is -1.
    pub(crate) fn charge(&mut self, queue: &Queue, change: i32) {
        let pages = queue.pages.len() as isize * change as isize;
        self.0 = self.0.wrapping_add_signed(pages);
    }

    /// Replaces `queue` with `new_queue`, and charges for the new pages instead of the old.
    pub(crate) fn replace(&mut self, queue: &mut Queue, new_queue: Queue) {
        self.charge(&new_queue, 1);
        self.charge(queue, -1);
        *queue = new_queue;
    }

    pub(crate) fn total(&self) -> usize {
        self.0
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The BAR that holds the send queues.
//!
//! A send queue of an EFA is not in the guest's RAM: a program writes its WQEs straight to the
//! device. The kernel's C driver `efa` calls such a queue a low-latency queue (LLQ), and this BAR
//! the memory BAR.
//!
//! A *UAR* (user access region) is one process's part of the doorbell BAR, and stands for that
//! process here.

use crate::{
    bar::Region,
    config::{Config, PAGE_SIZE},
    error::AdminError,
};
use ferry_abi::{admin::UarId, io::TxWqe128};
use std::{ops::Range, sync::Arc};
use vm_memory::{Bytes, MmapRegion, VolatileMemory};
use zerocopy::IntoBytes;

const PAGE_BYTES: usize = PAGE_SIZE as usize;

/// The state of one page of the BAR.
#[derive(Clone, Default)]
struct Page {
    /// A process can keep a page mapped after it has destroyed the QP that used the page. So until
    /// the process's UAR is deallocated, only QPs of that UAR get the page.
    owner: Option<UarId>,
    /// Whether a send queue is in the page.
    is_used: bool,
}

impl Page {
    fn is_available_to(&self, uar: UarId) -> bool {
        !self.is_used && self.owner.is_none_or(|owner| owner == uar)
    }
}

/// The BAR's memory, and the allocator of its pages.
pub(super) struct SendQueueBar {
    /// `None` if `mmap()` has failed. Only the pages that are touched take memory.
    memory: Option<Arc<MmapRegion>>,
    /// The pages up to the last that has ever been used. All later ones are free.
    pages: Vec<Page>,
    page_count: usize,
}

/// Returns the indices of the pages that `size` bytes at `offset` lie in.
fn pages_of(offset: u32, size: u32) -> Range<usize> {
    (offset / PAGE_SIZE) as usize..(offset + size).div_ceil(PAGE_SIZE) as usize
}

impl SendQueueBar {
    pub(super) fn new(config: &Config) -> Self {
        let size = Region::SendQueues.size(config) as usize;
        Self {
            memory: MmapRegion::new(size).ok().map(Arc::new),
            pages: Vec::new(),
            page_count: size / PAGE_BYTES,
        }
    }

    /// Replaces the BAR's memory with memory that the guest maps too.
    pub(super) fn share(&mut self, memory: Arc<MmapRegion>) {
        self.memory = Some(memory);
    }

    pub(super) fn reset(&mut self) {
        self.pages = Vec::new();
    }

    /// Allocates a ring of `size` bytes, which is a power of two, and returns its offset in the
    /// BAR.
    pub(super) fn allocate(&mut self, uar: UarId, size: u32) -> Result<u32, AdminError> {
        let count = pages_of(0, size).len();
        let has_room_at = |&first: &usize| {
            let mut pages = self.pages.iter().skip(first).take(count);
            pages.all(|page| page.is_available_to(uar))
        };
        // The step aligns each ring to its own size.
        let Some(first) = (0..self.page_count).step_by(count).find(has_room_at) else {
            return Err(AdminError::Exhausted("memory for send queues"));
        };
        let end = first + count;
        if self.pages.len() < end {
            self.pages.resize(end, Page::default());
        }
        for index in first..end {
            self.pages[index] = Page {
                owner: Some(uar),
                is_used: true,
            };
            // The new owner must not see the WQEs of an earlier one.
            self.write(index * PAGE_BYTES, &[0; PAGE_BYTES]);
        }
        Ok(first as u32 * PAGE_SIZE)
    }

    /// Frees a ring. Its pages stay reserved for the same UAR.
    pub(super) fn free(&mut self, offset: u32, size: u32) {
        for page in &mut self.pages[pages_of(offset, size)] {
            page.is_used = false;
        }
    }

    /// Makes the pages of a deallocated UAR available to all.
    pub(super) fn release_uar(&mut self, uar: UarId) {
        for page in &mut self.pages {
            if page.owner == Some(uar) {
                page.owner = None;
            }
        }
    }

    /// Stores a guest's write, if it is to a page in use. A PCI write cannot cross a 4 KiB
    /// boundary, so bytes beyond the page are dropped.
    pub(super) fn write(&self, offset: usize, data: &[u8]) {
        let page = self.pages.get(offset / PAGE_BYTES);
        if !page.is_some_and(|page| page.is_used) {
            return;
        }
        if let Some(memory) = &self.memory {
            let length = data.len().min(PAGE_BYTES - offset % PAGE_BYTES);
            let _ = memory.as_volatile_slice().write(&data[..length], offset);
        }
    }

    /// Returns a copy of the WQE of `size` bytes at `offset`, padded with zeros.
    pub(super) fn read_wqe(&self, offset: usize, size: usize) -> TxWqe128 {
        let mut wqe = TxWqe128::default();
        if let Some(memory) = &self.memory {
            let _ = memory
                .as_volatile_slice()
                .read(&mut wqe.as_mut_bytes()[..size], offset);
        }
        wqe
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The descriptor BAR, which holds the send rings.

use crate::{
    bar::Region,
    config::{Config, PAGE_SIZE},
    error::AdminError,
};
use ferry_abi::{admin::UarId, io::TxWqe128};
use std::{ops::Range, sync::Arc};
use vm_memory::{Bytes, MmapRegion, VolatileMemory};
use zerocopy::IntoBytes;

/// A process can keep a page mapped after destroying the QP that used it. So the page stays with
/// its UAR, for that UAR's later QPs, until the UAR goes.
#[derive(Clone, Default)]
struct Page {
    owner: Option<UarId>,
    /// A send queue uses the page.
    used: bool,
}

pub(super) struct DescriptorBar {
    /// Only the pages that are used take memory.
    memory: Option<Arc<MmapRegion>>,
    /// Grows as pages are first used, up to `limit`.
    pages: Vec<Page>,
    limit: usize,
}

fn pages_of(offset: u32, bytes: u32) -> Range<usize> {
    (offset / PAGE_SIZE) as usize..(offset + bytes).div_ceil(PAGE_SIZE) as usize
}

impl DescriptorBar {
    pub(super) fn new(config: &Config) -> Self {
        let size = Region::SendQueues.size(config) as usize;
        let memory = MmapRegion::new(size).ok().map(Arc::new);
        Self {
            memory,
            pages: Vec::new(),
            limit: size / PAGE_SIZE as usize,
        }
    }

    pub(super) fn share(&mut self, memory: Arc<MmapRegion>) {
        self.memory = Some(memory);
    }

    pub(super) fn reset(&mut self) {
        self.pages = Vec::new();
    }

    /// Finds room for a ring of a power-of-two number of bytes, and returns its offset.
    pub(super) fn claim(&mut self, uar: UarId, bytes: u32) -> Result<u32, AdminError> {
        let count = pages_of(0, bytes).len();
        let usable = |page: &Page| !page.used && page.owner.is_none_or(|owner| owner == uar);
        let first = (0..self.limit)
            .step_by(count)
            .find(|&first| self.pages.iter().skip(first).take(count).all(usable))
            .ok_or(AdminError::Exhausted("descriptor memory"))?;
        self.pages
            .resize(self.pages.len().max(first + count), Page::default());
        self.pages[first..first + count].fill(Page {
            owner: Some(uar),
            used: true,
        });
        // What the pages held for an earlier owner must not show.
        for page in first..first + count {
            self.write(page * PAGE_SIZE as usize, &[0; PAGE_SIZE as usize]);
        }
        Ok(first as u32 * PAGE_SIZE)
    }

    pub(super) fn release(&mut self, offset: u32, bytes: u32) {
        self.pages[pages_of(offset, bytes)]
            .iter_mut()
            .for_each(|page| page.used = false);
    }

    pub(super) fn release_uar(&mut self, uar: UarId) {
        for page in &mut self.pages {
            page.owner.take_if(|owner| *owner == uar);
        }
    }

    /// Stores what falls in a page that is in use. Like a PCI write, it does not cross pages.
    pub(super) fn write(&self, offset: usize, data: &[u8]) {
        let (page, within) = (offset / PAGE_SIZE as usize, offset % PAGE_SIZE as usize);
        let used = self.pages.get(page).is_some_and(|page| page.used);
        if let Some(bar) = self.memory.as_ref().filter(|_| used) {
            let data = &data[..data.len().min(PAGE_SIZE as usize - within)];
            let _ = bar.as_volatile_slice().write(data, offset);
        }
    }

    /// Reads a descriptor of `size` bytes.
    pub(super) fn read(&self, offset: usize, size: usize) -> TxWqe128 {
        let mut descriptor = TxWqe128::default();
        if let Some(bar) = &self.memory {
            let _ = bar
                .as_volatile_slice()
                .read(&mut descriptor.as_mut_bytes()[..size], offset);
        }
        descriptor
    }
}

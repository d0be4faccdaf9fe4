// SPDX-License-Identifier: GPL-2.0

//! User access regions, and the pages of the descriptor BAR that each owns.

use super::Nic;
use crate::{error::Refusal, pci::PAGE_SIZE};
use ferry_abi::{
    admin::{DeallocUar, UarId},
    io::SendDescriptor,
};
use std::ops::Range;
use vm_memory::{Bytes, VolatileMemory};
use zerocopy::IntoBytes;

#[derive(Default)]
pub(crate) struct Uar {
    /// The number of its CQs and QPs.
    pub(crate) users: u32,
}

/// A page of the descriptor BAR.
///
/// A process can keep a page mapped after destroying the QP that used it. So the page stays with
/// its UAR, for that UAR's later QPs, until the UAR goes.
#[derive(Clone, Default)]
struct Page {
    owner: Option<UarId>,
    /// A send queue uses the page.
    used: bool,
}

pub(crate) struct DescriptorBar {
    /// Grows as pages are first used, up to `limit`.
    pages: Vec<Page>,
    limit: usize,
}

fn pages_of(offset: u32, bytes: u32) -> Range<usize> {
    (offset / PAGE_SIZE) as usize..(offset + bytes).div_ceil(PAGE_SIZE) as usize
}

impl DescriptorBar {
    pub(crate) fn new(size: u32) -> Self {
        Self { pages: Vec::new(), limit: (size / PAGE_SIZE) as usize }
    }

    /// Finds room for a ring of a power-of-two number of bytes, and returns its offset.
    fn claim(&mut self, uar: UarId, bytes: u32) -> Result<u32, Refusal> {
        let count = pages_of(0, bytes).len();
        let usable = |page: &Page| !page.used && page.owner.is_none_or(|owner| owner == uar);
        let first = (0..self.limit)
            .step_by(count)
            .find(|&first| self.pages.iter().skip(first).take(count).all(usable))
            .ok_or(Refusal::Exhausted("descriptor memory"))?;
        self.pages.resize(self.pages.len().max(first + count), Page::default());
        self.pages[first..first + count].fill(Page { owner: Some(uar), used: true });
        Ok(first as u32 * PAGE_SIZE)
    }

    pub(crate) fn release(&mut self, offset: u32, bytes: u32) {
        self.pages[pages_of(offset, bytes)].iter_mut().for_each(|page| page.used = false);
    }
}

impl Nic {
    /// Stores what falls in a page that is in use. Like a PCI write, it does not cross pages.
    pub(crate) fn write_descriptors(&self, offset: usize, data: &[u8]) {
        let (page, within) = (offset / PAGE_SIZE as usize, offset % PAGE_SIZE as usize);
        let used = self.state.descriptors.pages.get(page).is_some_and(|page| page.used);
        if let Some(bar) = self.descriptor_bar.as_ref().filter(|_| used) {
            let _ = bar
                .as_volatile_slice()
                .write(&data[..data.len().min(PAGE_SIZE as usize - within)], offset);
        }
    }

    /// Makes room for a send ring. What its pages held for an earlier owner must not show.
    pub(crate) fn claim_descriptors(&mut self, uar: UarId, bytes: u32) -> Result<u32, Refusal> {
        let offset = self.state.descriptors.claim(uar, bytes)?;
        for page in pages_of(offset, bytes) {
            self.write_descriptors(page * PAGE_SIZE as usize, &[0; PAGE_SIZE as usize]);
        }
        Ok(offset)
    }

    pub(crate) fn descriptor(&self, offset: usize) -> SendDescriptor {
        let mut descriptor = SendDescriptor::default();
        if let Some(bar) = &self.descriptor_bar {
            let _ = bar.as_volatile_slice().read(descriptor.as_mut_bytes(), offset);
        }
        descriptor
    }

    pub(crate) fn alloc_uar(&mut self) -> Result<UarId, Refusal> {
        Ok(UarId(self.state.uars.insert(Uar::default())? as u16))
    }

    pub(crate) fn dealloc_uar(&mut self, &DeallocUar { uar }: &DeallocUar) -> Result<(), Refusal> {
        if self.state.uars.get(uar.0)?.users > 0 {
            return Err(Refusal::Busy("UAR"));
        }
        for page in &mut self.state.descriptors.pages {
            page.owner.take_if(|owner| *owner == uar);
        }
        self.state.uars.remove(uar.0).map(drop)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! User access regions, and the pages of the descriptor BAR that each owns.

use super::Nic;
use crate::{error::Refusal, pci::PAGE_SIZE};
use ferry_abi::{
    admin::{DeallocUar, UarId},
    io::SendDescriptor,
};
use std::ops::Range;
use zerocopy::FromBytes;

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
    /// Present while a send queue uses the page.
    bytes: Option<Box<[u8; PAGE_SIZE as usize]>>,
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
    pub(crate) fn claim(&mut self, uar: UarId, bytes: u32) -> Result<u32, Refusal> {
        let count = pages_of(0, bytes).len();
        let usable =
            |page: &Page| page.bytes.is_none() && page.owner.is_none_or(|owner| owner == uar);
        let first = (0..self.limit)
            .step_by(count)
            .find(|&first| self.pages.iter().skip(first).take(count).all(usable))
            .ok_or(Refusal::Exhausted("descriptor memory"))?;
        self.pages.resize(self.pages.len().max(first + count), Page::default());
        self.pages[first..first + count]
            .fill(Page { owner: Some(uar), bytes: Some(Box::new([0; PAGE_SIZE as usize])) });
        Ok(first as u32 * PAGE_SIZE)
    }

    pub(crate) fn release(&mut self, offset: u32, bytes: u32) {
        self.pages[pages_of(offset, bytes)].iter_mut().for_each(|page| page.bytes = None);
    }

    /// Stores what falls in a page that is in use. Like a PCI write, it does not cross pages.
    pub(crate) fn write(&mut self, offset: usize, data: &[u8]) {
        let (page, within) = (offset / PAGE_SIZE as usize, offset % PAGE_SIZE as usize);
        if let Some(bytes) = self.pages.get_mut(page).and_then(|page| page.bytes.as_mut()) {
            let length = data.len().min(bytes.len() - within);
            bytes[within..within + length].copy_from_slice(&data[..length]);
        }
    }

    pub(crate) fn descriptor(&self, offset: usize) -> SendDescriptor {
        let (page, within) = (offset / PAGE_SIZE as usize, offset % PAGE_SIZE as usize);
        let bytes = self.pages.get(page).and_then(|page| page.bytes.as_ref());
        let read = bytes.and_then(|bytes| SendDescriptor::read_from_prefix(&bytes[within..]).ok());
        read.map(|(descriptor, _)| descriptor).unwrap_or_default()
    }
}

impl Nic {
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

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! An MR's page table, and the translation of the MR's addresses to DMA addresses.

use crate::{
    error::KeyError,
    memory::{DmaDirection, DmaRange},
};
use ferry_abi::roce::admin::MapPages;
use std::collections::BTreeMap;

/// What a valid MR covers and allows, and where its pages are.
pub(super) struct Translation {
    pub(super) access: u8,
    /// The address of the MR's first byte, as WRs give it.
    pub(super) iova: u64,
    pub(super) length: u64,
    /// 0 for a DMA MR, whose addresses are DMA addresses and which has no pages.
    pub(super) page_shift: u32,
    pub(super) pages: PageTable,
}

/// The pages of an on-demand MR that are present. The map's key is an address in the MR, divided by
/// the page size. Its value is a DMA address with the flags of [`MapPages`].
pub(super) type OnDemandPages = BTreeMap<u64, u64>;

pub(super) enum PageTable {
    /// The DMA address of every page, in order.
    Pinned(Vec<u64>),
    OnDemand(OnDemandPages),
}

impl Translation {
    pub(super) fn check_range(&self, address: u64, length: u64) -> Result<(), KeyError> {
        KeyError::check_range(self.iova, self.length, address, length)?;
        Ok(())
    }

    /// Appends to `dma_ranges` the memory of the `length` bytes at `address`, which must lie in the
    /// MR. The error is the first address whose page is not present, or not writable for a write.
    pub(super) fn translate(
        &self,
        address: u64,
        length: usize,
        direction: DmaDirection,
        dma_ranges: &mut Vec<DmaRange>,
    ) -> Result<(), u64> {
        if self.page_shift == 0 {
            dma_ranges.push(DmaRange { address, length });
            return Ok(());
        }
        let page_size: u64 = 1 << self.page_shift;
        let first_page = address >> self.page_shift;
        let offset = (address % page_size) as usize;
        let missing = match &self.pages {
            PageTable::Pinned(pages) => {
                let skipped = (first_page - (self.iova >> self.page_shift)) as usize;
                let pages = pages.iter().skip(skipped).copied();
                append_pages(pages, page_size as usize, offset, length, dma_ranges)
            }
            PageTable::OnDemand(table) => {
                // Pairing each entry with the page number that should come next shows the first
                // gap.
                let entries = table.range(first_page..).zip(first_page..);
                let pages = entries.map_while(|((&page, &entry), wanted_page)| {
                    let is_allowed =
                        direction == DmaDirection::Read || entry & MapPages::WRITABLE != 0;
                    (page == wanted_page && is_allowed).then_some(entry & !(page_size - 1))
                });
                append_pages(pages, page_size as usize, offset, length, dma_ranges)
            }
        };
        if missing > 0 {
            return Err(address + (length - missing) as u64);
        }
        Ok(())
    }
}

/// Appends `length` bytes of `pages` to `dma_ranges`, from `offset` in the first page, and merges
/// adjacent ranges. Returns how many of the bytes are missing because the pages have run out.
fn append_pages(
    pages: impl Iterator<Item = u64>,
    page_size: usize,
    mut offset: usize,
    length: usize,
    dma_ranges: &mut Vec<DmaRange>,
) -> usize {
    let mut remaining = length;
    // This loop runs for each page that is copied, so the last range is kept in a local variable.
    let mut last = dma_ranges.pop().unwrap_or(DmaRange {
        address: 0,
        length: 0,
    });
    for page in pages {
        let range = DmaRange {
            address: page + offset as u64,
            length: remaining.min(page_size - offset),
        };
        if last.address.checked_add(last.length as u64) == Some(range.address) {
            last.length += range.length;
        } else {
            if last.length > 0 {
                dma_ranges.push(last);
            }
            last = range;
        }
        offset = 0;
        remaining -= range.length;
        if remaining == 0 {
            break;
        }
    }
    if last.length > 0 {
        dma_ranges.push(last);
    }
    remaining
}

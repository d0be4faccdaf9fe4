// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a region is made of, and the translation of its addresses.

use crate::{error::KeyError, memory::Span};
use ferry_abi::roce::admin::MapPages;
use std::collections::BTreeMap;

pub(super) struct Contents {
    pub(super) access: u8,
    pub(super) iova: u64,
    pub(super) length: u64,
    /// 0 if the region's addresses are DMA addresses.
    pub(super) page_shift: u32,
    pub(super) pages: Pages,
}

pub(super) enum Pages {
    Listed(Vec<u64>),
    /// Entries as [`MapPages`] gives them, by the page's number in the region's addresses.
    OnDemand(BTreeMap<u64, u64>),
}

impl Contents {
    pub(super) fn check_range(&self, address: u64, length: u64) -> Result<(), KeyError> {
        KeyError::check_range(self.iova, self.length, address, length).map(drop)
    }

    /// Appends the DMA ranges of a range that lies in the region, merging those that touch. The
    /// error is the address of the first page that is missing.
    pub(super) fn translate(
        &self,
        address: u64,
        length: usize,
        write: bool,
        spans: &mut Vec<Span>,
    ) -> Result<(), u64> {
        if self.page_shift == 0 {
            spans.push(Span { address, length });
            return Ok(());
        }
        let (size, first) = (1 << self.page_shift, address >> self.page_shift);
        let part = ((address % size) as usize, length);
        let left = match &self.pages {
            Pages::Listed(pages) => {
                let skipped = (first - (self.iova >> self.page_shift)) as usize;
                append(
                    pages.iter().skip(skipped).copied(),
                    size as usize,
                    part,
                    spans,
                )
            }
            Pages::OnDemand(table) => {
                let present =
                    (table.range(first..).zip(first..)).take_while(|((page, entry), wanted)| {
                        *page == wanted && (!write || *entry & MapPages::WRITABLE != 0)
                    });
                append(
                    present.map(|((_, entry), _)| entry & !(size - 1)),
                    size as usize,
                    part,
                    spans,
                )
            }
        };
        if left == 0 {
            Ok(())
        } else {
            Err(address + (length - left) as u64)
        }
    }
}

/// Appends `left` bytes from `within` the first of `pages`. Returns how many bytes they lack.
fn append(
    pages: impl Iterator<Item = u64>,
    size: usize,
    (mut within, mut left): (usize, usize),
    spans: &mut Vec<Span>,
) -> usize {
    // The last span stays in registers, since this runs for each page that is copied.
    let mut last = spans.pop().unwrap_or(Span {
        address: 0,
        length: 0,
    });
    for page in pages {
        let span = Span {
            address: page + within as u64,
            length: left.min(size - within),
        };
        if last.address.checked_add(last.length as u64) == Some(span.address) {
            last.length += span.length;
        } else {
            if last.length > 0 {
                spans.push(last);
            }
            last = span;
        }
        (within, left) = (0, left - span.length);
        if left == 0 {
            break;
        }
    }
    if last.length > 0 {
        spans.push(last);
    }
    left
}

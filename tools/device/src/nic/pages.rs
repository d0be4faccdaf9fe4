// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads the forms in which a guest lists a region's pages.

use crate::{
    config::Config,
    error::{Refusal, check},
    memory::GuestMemory,
};
use ferry_abi::{
    admin::{AqEntry, CtrlBuffInfo},
    page_list::{self, ADDRESS_SIZE, BLOCKS_PER_CHUNK, PAGES_PER_BLOCK},
};
use zerocopy::IntoBytes;

pub(crate) fn check_shift(config: &Config, shift: u32) -> Result<(), Refusal> {
    let allowed = config
        .page_sizes()
        .checked_shr(shift)
        .is_some_and(|bits| bits & 1 == 1);
    check("the page shift", shift, allowed)
}

/// The number of pages in a region, if it is a valid one of at most `limit`.
pub(crate) fn count(
    config: &Config,
    iova: u64,
    length: u64,
    shift: u32,
    limit: u32,
) -> Result<usize, Refusal> {
    check_shift(config, shift)?;
    let count = page_list::pages_spanned(iova, length, shift)
        .ok_or(Refusal::Illegal("the region is empty or wraps around"))?;
    check("the number of pages", count, count <= limit.into())?;
    Ok(count as usize)
}

pub(crate) fn check_aligned(pages: &[u64], shift: u32) -> Result<(), Refusal> {
    pages
        .iter()
        .try_for_each(|&page| check("a page's address", page, page.trailing_zeros() >= shift))
}

pub(crate) fn read_direct(
    memory: &GuestMemory,
    address: u64,
    count: usize,
) -> Result<Vec<u64>, Refusal> {
    let mut pages = vec![0; count];
    memory.read(address, pages.as_mut_bytes())?;
    Ok(pages)
}

fn read_indirect(
    memory: &GuestMemory,
    mut chunk: CtrlBuffInfo,
    count: usize,
) -> Result<Vec<u64>, Refusal> {
    let mut pages = vec![0u64; count];
    for group in pages.chunks_mut(BLOCKS_PER_CHUNK * PAGES_PER_BLOCK) {
        let blocks = group.len().div_ceil(PAGES_PER_BLOCK);
        let length = chunk.length as usize;
        check(
            "a chunk's length",
            chunk.length,
            length == page_list::chunk_length(blocks),
        )?;
        let start = chunk.address.get();
        for (address, block) in read_direct(memory, start, blocks)?
            .into_iter()
            .zip(group.chunks_mut(PAGES_PER_BLOCK))
        {
            memory.read(address, block.as_mut_bytes())?;
        }
        chunk = memory.read_value(start.wrapping_add((blocks * ADDRESS_SIZE) as u64))?;
    }
    Ok(pages)
}

/// Reads `count` pages of `1 << shift` bytes: from `inline`, or else from a list in the form that a
/// submission's `flags` name.
pub(crate) fn read(
    memory: &GuestMemory,
    inline: Option<&[u64]>,
    list: CtrlBuffInfo,
    flags: u8,
    count: usize,
    shift: u32,
) -> Result<Vec<u64>, Refusal> {
    let pages = if let Some(inline) = inline {
        inline
            .get(..count)
            .ok_or(Refusal::Value("an inline list's length", count as u64))?
            .into()
    } else if flags & AqEntry::CTRL_DATA_INDIRECT == 0 {
        check(
            "the list's length",
            list.length,
            list.length as usize == count * ADDRESS_SIZE,
        )?;
        read_direct(memory, list.address.get(), count)?
    } else {
        read_indirect(memory, list, count)?
    };
    check_aligned(&pages, shift).map(|()| pages)
}

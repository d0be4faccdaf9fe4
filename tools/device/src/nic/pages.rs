// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads and checks the page list of an MR or a queue, which is the DMA address of each page.
//!
//! A list comes in one of three forms: *inline* in the command, *direct* in one buffer, or
//! *indirect*, as a chain of chunks that each point to blocks of addresses. `ferry_abi::page_list`
//! has the layouts.

use crate::{
    config::Config,
    error::{AdminError, check_value},
    memory::GuestMemory,
};
use ferry_abi::{
    admin::{AqEntry, CtrlBuffInfo},
    page_list::{self, ADDRESS_SIZE, BLOCKS_PER_CHUNK, PAGES_PER_BLOCK},
};
use zerocopy::IntoBytes;

/// Checks that the device supports pages of `1 << page_shift` bytes.
pub(crate) fn check_shift(config: &Config, page_shift: u32) -> Result<(), AdminError> {
    let page_size = 1u64.checked_shl(page_shift).unwrap_or(0);
    check_value(
        "the page shift",
        page_shift,
        config.page_size_cap() & page_size != 0,
    )
}

/// Returns the number of pages that the `length` bytes at `iova` span. Fails if the range or the
/// page size is not valid, or if there are more than `max_pages`.
pub(crate) fn count(
    config: &Config,
    iova: u64,
    length: u64,
    page_shift: u32,
    max_pages: u32,
) -> Result<usize, AdminError> {
    check_shift(config, page_shift)?;
    let Some(count) = page_list::pages_spanned(iova, length, page_shift) else {
        return Err(AdminError::Illegal("the range is empty or wraps around"));
    };
    check_value("the number of pages", count, count <= max_pages.into())?;
    Ok(count as usize)
}

pub(crate) fn check_aligned(pages: &[u64], page_shift: u32) -> Result<(), AdminError> {
    for &page in pages {
        check_value(
            "a page's address",
            page,
            page.trailing_zeros() >= page_shift,
        )?;
    }
    Ok(())
}

/// Reads an array of `count` addresses.
pub(crate) fn read_direct(
    memory: &GuestMemory,
    address: u64,
    count: usize,
) -> Result<Vec<u64>, AdminError> {
    let mut pages = vec![0; count];
    memory.read(address, pages.as_mut_bytes())?;
    Ok(pages)
}

/// Reads `count` addresses from the chain of chunks that starts with `chunk`.
fn read_indirect(
    memory: &GuestMemory,
    mut chunk: CtrlBuffInfo,
    count: usize,
) -> Result<Vec<u64>, AdminError> {
    let mut pages = vec![0u64; count];
    for chunk_pages in pages.chunks_mut(BLOCKS_PER_CHUNK * PAGES_PER_BLOCK) {
        let block_count = chunk_pages.len().div_ceil(PAGES_PER_BLOCK);
        let expected_length = page_list::chunk_length(block_count);
        check_value(
            "a chunk's length",
            chunk.length,
            chunk.length as usize == expected_length,
        )?;
        let chunk_address = chunk.address.get();
        let block_addresses = read_direct(memory, chunk_address, block_count)?;
        let blocks = chunk_pages.chunks_mut(PAGES_PER_BLOCK);
        for (address, block) in block_addresses.into_iter().zip(blocks) {
            memory.read(address, block.as_mut_bytes())?;
        }
        // The address and length of the next chunk follows the blocks' addresses.
        let link_offset = (block_count * ADDRESS_SIZE) as u64;
        chunk = memory.read_value(chunk_address.wrapping_add(link_offset))?;
    }
    Ok(pages)
}

/// Returns the addresses of `count` pages of `1 << page_shift` bytes. They are in `inline` if that
/// is given. Otherwise they are in `list`, which is direct or indirect as the `flags` of the
/// command's header tell.
pub(crate) fn read(
    memory: &GuestMemory,
    inline: Option<&[u64]>,
    list: CtrlBuffInfo,
    flags: u8,
    count: usize,
    page_shift: u32,
) -> Result<Vec<u64>, AdminError> {
    let pages = if let Some(inline) = inline {
        check_value(
            "an inline list's length",
            count as u64,
            count <= inline.len(),
        )?;
        inline[..count].to_vec()
    } else if flags & AqEntry::CTRL_DATA_INDIRECT == 0 {
        check_value(
            "the list's length",
            list.length,
            list.length as usize == count * ADDRESS_SIZE,
        )?;
        read_direct(memory, list.address.get(), count)?
    } else {
        read_indirect(memory, list, count)?
    };
    check_aligned(&pages, page_shift)?;
    Ok(pages)
}

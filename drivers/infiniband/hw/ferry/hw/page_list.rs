// SPDX-License-Identifier: GPL-2.0

//! Writes the list of pages that an MR or a queue consists of, for the device to read.
//!
//! The list has one of three forms, according to the number of pages:
//!
//! - *Inline*: up to four addresses fit in the admin command itself. Only MRs have this form.
//! - *Direct*: the command points to one *block*, which holds up to [`PAGES_PER_BLOCK`] addresses.
//! - *Indirect*: the command points to a chain of *chunks*, each of which holds the addresses of up
//!   to [`BLOCKS_PER_CHUNK`] blocks. A chunk has the same size as a block.
//!
//! [`ferry_abi::page_list`] has the layouts.

use super::ring::Memory;
use ferry_abi::{
    admin::{AqEntry, CtrlBuffInfo, RegMr, INLINE_PBL_SIZE},
    page_list::{chunk_length, ADDRESS_SIZE, BLOCKS_PER_CHUNK, BLOCK_SIZE, PAGES_PER_BLOCK},
    Split64, //
};
use kernel::{page::PAGE_SIZE, prelude::*};

/// The blocks in one kernel page. There is more than 1 where the kernel's pages are larger than 4
/// KiB.
const BLOCKS_PER_PAGE: usize = PAGE_SIZE / BLOCK_SIZE;

/// One kernel page of a list's own memory.
struct ListPage<M> {
    memory: M,
    dma_address: u64,
}

/// The memory of a direct or an indirect list.
///
/// The memory consists of single pages, so that no length of list is hard to allocate. The blocks
/// come first, and the chunks are numbered as further blocks after them.
pub(crate) struct PageList<M>(KVVec<ListPage<M>>);

impl<M: Memory> PageList<M> {
    /// Puts the addresses of `pages` in `command`, or in a list to which `command` then points.
    ///
    /// Returns the list's memory, of which an inline list has none, and the flags that the admin
    /// command needs. `allocate` must return a zeroed page and its DMA address.
    pub(crate) fn write(
        command: &mut RegMr,
        pages: impl ExactSizeIterator<Item = u64>,
        allocate: impl FnMut() -> Result<(M, u64)>,
    ) -> Result<(Self, u8)> {
        if pages.len() <= INLINE_PBL_SIZE {
            for (entry, page) in command.pbl.iter_mut().zip(pages) {
                *entry = Split64::new(page);
            }
            // An inline list needs no memory of its own, and no flags.
            return Ok((Self(KVVec::new()), 0));
        }
        let (list, control_buffer, flags) = Self::new(pages, allocate)?;
        command.set_control_buffer(control_buffer);
        Ok((list, flags))
    }

    /// Writes a direct or an indirect list of `pages`. `allocate` is as for [`Self::write`].
    ///
    /// Returns the list, the control buffer by which an admin command points to it, and the flags
    /// that this command needs.
    pub(crate) fn new(
        pages: impl ExactSizeIterator<Item = u64>,
        mut allocate: impl FnMut() -> Result<(M, u64)>,
    ) -> Result<(Self, CtrlBuffInfo, u8)> {
        let page_count = pages.len();
        let block_count = page_count.div_ceil(PAGES_PER_BLOCK);
        let chunk_count = if block_count == 1 {
            0
        } else {
            block_count.div_ceil(BLOCKS_PER_CHUNK)
        };

        let mut list = Self(KVVec::new());
        for _ in 0..(block_count + chunk_count).div_ceil(BLOCKS_PER_PAGE) {
            let (memory, dma_address) = allocate()?;
            let page = ListPage {
                memory,
                dma_address,
            };
            list.0.push(page, GFP_KERNEL)?;
        }
        list.write_blocks(block_count, pages)?;

        if chunk_count == 0 {
            // A direct list is just block 0.
            let only_block = list.control_buffer(0, page_count * ADDRESS_SIZE)?;
            return Ok((list, only_block, AqEntry::CTRL_DATA));
        }
        let first_chunk = list.write_chunks(block_count, chunk_count)?;
        let flags = AqEntry::CTRL_DATA | AqEntry::CTRL_DATA_INDIRECT;
        Ok((list, first_chunk, flags))
    }

    /// Fills the blocks with the addresses of `pages`.
    fn write_blocks(&self, block_count: usize, mut pages: impl Iterator<Item = u64>) -> Result {
        for block in 0..block_count {
            let (memory, first_word) = self.locate(block)?;
            for word in first_word..first_word + PAGES_PER_BLOCK {
                let Some(page) = pages.next() else { break };
                memory.set_word(word, page)?;
            }
        }
        Ok(())
    }

    /// Fills the chunks with the addresses of the blocks, and returns the first chunk.
    fn write_chunks(&self, block_count: usize, chunk_count: usize) -> Result<CtrlBuffInfo> {
        // Each chunk ends with the address and the length of the next, so the chunks are written
        // from the last to the first.
        let mut next_chunk = CtrlBuffInfo::default();
        for chunk in (0..chunk_count).rev() {
            let first_block = chunk * BLOCKS_PER_CHUNK;
            let blocks_in_chunk = (block_count - first_block).min(BLOCKS_PER_CHUNK);
            let (memory, first_word) = self.locate(block_count + chunk)?;
            for index in 0..blocks_in_chunk {
                memory.set_word(first_word + index, self.dma_address(first_block + index)?)?;
            }
            memory.store(first_word + blocks_in_chunk, &next_chunk)?;
            next_chunk = self.control_buffer(block_count + chunk, chunk_length(blocks_in_chunk))?;
        }
        Ok(next_chunk)
    }

    /// Returns the page that holds `block`, and the block's offset there in bytes.
    fn page_of(&self, block: usize) -> Result<(&ListPage<M>, usize)> {
        let page = self.0.get(block / BLOCKS_PER_PAGE).ok_or(EINVAL)?;
        Ok((page, block * BLOCK_SIZE % PAGE_SIZE))
    }

    /// Returns the memory that holds `block`, and the index of the block's first 64-bit word there.
    fn locate(&self, block: usize) -> Result<(&M, usize)> {
        let (page, offset) = self.page_of(block)?;
        Ok((&page.memory, offset / ADDRESS_SIZE))
    }

    fn dma_address(&self, block: usize) -> Result<u64> {
        let (page, offset) = self.page_of(block)?;
        Ok(page.dma_address + offset as u64)
    }

    /// Describes the first `length` bytes of `block` in the form that the device expects.
    fn control_buffer(&self, block: usize, length: usize) -> Result<CtrlBuffInfo> {
        Ok(CtrlBuffInfo {
            length: length as u32,
            address: Split64::new(self.dma_address(block)?),
        })
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Writes the pages of a region or a queue in the form that suits their number.

use super::ring::Memory;
use ferry_abi::{
    admin::{AqEntry, CtrlBuffInfo, RegMr, INLINE_PBL_SIZE},
    page_list::{chunk_length, ADDRESS_SIZE, BLOCKS_PER_CHUNK, BLOCK_SIZE, PAGES_PER_BLOCK},
    Split64, //
};
use kernel::{page::PAGE_SIZE, prelude::*};

const BLOCKS_PER_PAGE: usize = PAGE_SIZE / BLOCK_SIZE;

/// The memory of a list, as blocks. It is made of single pages, so no length can make it hard to
/// allocate.
pub(crate) struct PageList<M>(KVVec<(M, u64)>);

impl<M: Memory> PageList<M> {
    /// Puts `pages` in `command` or in a list that it points to, and returns the command's flags.
    ///
    /// `allocate` gives a zeroed page and its DMA address.
    pub(crate) fn write(
        command: &mut RegMr,
        pages: impl ExactSizeIterator<Item = u64>,
        allocate: impl FnMut() -> Result<(M, u64)>,
    ) -> Result<(Self, u8)> {
        if pages.len() <= INLINE_PBL_SIZE {
            command
                .pbl
                .iter_mut()
                .zip(pages)
                .for_each(|(field, page)| *field = Split64::new(page));
            return Ok((Self(KVVec::new()), 0));
        }
        let (list, buffer, flags) = Self::new(pages, allocate)?;
        command.set_control_buffer(buffer);
        Ok((list, flags))
    }

    /// Lists `pages`, and returns what a command names the list by, and that command's flags.
    pub(crate) fn new(
        mut pages: impl ExactSizeIterator<Item = u64>,
        mut allocate: impl FnMut() -> Result<(M, u64)>,
    ) -> Result<(Self, CtrlBuffInfo, u8)> {
        let (count, mut list) = (pages.len(), Self(KVVec::new()));
        let blocks = count.div_ceil(PAGES_PER_BLOCK);
        let chunks = if blocks == 1 {
            0
        } else {
            blocks.div_ceil(BLOCKS_PER_CHUNK)
        };
        for _ in 0..(blocks + chunks).div_ceil(BLOCKS_PER_PAGE) {
            list.0.push(allocate()?, GFP_KERNEL)?;
        }
        for block in 0..blocks {
            let (memory, first) = list.block(block)?;
            for word in first..first + PAGES_PER_BLOCK {
                let Some(page) = pages.next() else { break };
                memory.set_word(word, page)?;
            }
        }
        if chunks == 0 {
            let buffer = list.buffer(0, count * ADDRESS_SIZE)?;
            return Ok((list, buffer, AqEntry::CTRL_DATA));
        }

        // Last chunk first, since each ends with the place and the length of the next.
        let mut next = CtrlBuffInfo::default();
        for chunk in (0..chunks).rev() {
            let (memory, first) = list.block(blocks + chunk)?;
            let listed = chunk * BLOCKS_PER_CHUNK..blocks.min((chunk + 1) * BLOCKS_PER_CHUNK);
            for (word, block) in (first..).zip(listed.clone()) {
                memory.set_word(word, list.buffer(block, BLOCK_SIZE)?.address.get())?;
            }
            memory.store(first + listed.len(), &next)?;
            next = list.buffer(blocks + chunk, chunk_length(listed.len()))?;
        }
        Ok((list, next, AqEntry::CTRL_DATA | AqEntry::CTRL_DATA_INDIRECT))
    }

    /// A block's page, and its first word there.
    fn block(&self, block: usize) -> Result<(&M, usize)> {
        let (memory, _) = self.0.get(block / BLOCKS_PER_PAGE).ok_or(EINVAL)?;
        Ok((memory, block * BLOCK_SIZE % PAGE_SIZE / ADDRESS_SIZE))
    }

    fn buffer(&self, block: usize, length: usize) -> Result<CtrlBuffInfo> {
        let (_, page) = self.0.get(block / BLOCKS_PER_PAGE).ok_or(EINVAL)?;
        let address = Split64::new(page + (block * BLOCK_SIZE % PAGE_SIZE) as u64);
        Ok(CtrlBuffInfo {
            length: length as u32,
            address,
        })
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Page lists, which tell the device the pages of an MR. The kernel's `efa` driver calls them
//! physical buffer lists (PBLs).
//!
//! A page list is an array of 64-bit DMA addresses, in one of three forms:
//!
//! - An *inline* list is in the command itself, and has at most
//!   [`INLINE_PBL_SIZE`](crate::admin::INLINE_PBL_SIZE) entries.
//! - A *direct* list is contiguous in DMA address space.
//! - An *indirect* list is cut into *blocks*. The addresses of the blocks are listed in *chunks*,
//!   and each chunk ends with a *link*: a [`CtrlBuffInfo`] that points to the next chunk, or is
//!   zero in the last.
//!
//! C source: [`efa_verbs.c`](srctree/drivers/infiniband/hw/efa/efa_verbs.c)

use crate::admin::CtrlBuffInfo;

/// The size of a block and of a chunk, whatever the kernel's page size is.
pub const BLOCK_SIZE: usize = 4096;
/// The size of one address in a block or a chunk.
pub const ADDRESS_SIZE: usize = core::mem::size_of::<u64>();
/// The number of page addresses in a full block.
pub const PAGES_PER_BLOCK: usize = BLOCK_SIZE / ADDRESS_SIZE;
/// The number of block addresses in a full chunk.
pub const BLOCKS_PER_CHUNK: usize = (BLOCK_SIZE - LINK_SIZE) / ADDRESS_SIZE;

const LINK_SIZE: usize = core::mem::size_of::<CtrlBuffInfo>();

/// Returns the length in bytes of a chunk that lists `blocks` blocks, including its link.
pub const fn chunk_length(blocks: usize) -> usize {
    blocks * ADDRESS_SIZE + LINK_SIZE
}

/// Returns the number of pages of `1 << page_shift` bytes that `length` bytes at `iova` touch, or
/// `None` if the range is empty or wraps around.
pub fn pages_spanned(iova: u64, length: u64, page_shift: u32) -> Option<u64> {
    let last_byte = iova.checked_add(length.checked_sub(1)?)?;
    let last_page = last_byte.checked_shr(page_shift)?;
    let first_page = iova >> page_shift;
    Some(last_page - first_page + 1)
}

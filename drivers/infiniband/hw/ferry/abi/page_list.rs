// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How the pages of a memory region are described to the device.
//!
//! A list is an array of 64-bit page addresses. A short one is *inline* in the command. A *direct*
//! one is contiguous in memory. An *indirect* one is cut into blocks, whose addresses are listed
//! in chunks; each chunk ends with a [`Buffer`] that points to the next.
//!
//! The layouts follow `drivers/infiniband/hw/efa/efa_admin_cmds_defs.h`, and for chunks
//! `efa_verbs.c` there.

use crate::admin::Buffer;

/// The longest inline list.
pub const INLINE_PAGES: usize = 4;
/// The size of a block and of a chunk, whatever the kernel's page size.
pub const BLOCK_SIZE: usize = 4096;
/// The size of an address.
pub const ADDRESS_SIZE: usize = core::mem::size_of::<u64>();
/// The page addresses in a full block.
pub const PAGES_PER_BLOCK: usize = BLOCK_SIZE / ADDRESS_SIZE;
/// The block addresses in a full chunk.
pub const BLOCKS_PER_CHUNK: usize = (BLOCK_SIZE - LINK_SIZE) / ADDRESS_SIZE;

const LINK_SIZE: usize = core::mem::size_of::<Buffer>();

/// The length of a chunk that lists `blocks` blocks, its link included.
pub const fn chunk_length(blocks: usize) -> usize {
    blocks * ADDRESS_SIZE + LINK_SIZE
}

/// The number of pages of `1 << shift` bytes that `length` bytes at `iova` touch.
///
/// `None` if the range is empty or wraps.
pub fn pages_spanned(iova: u64, length: u64, shift: u32) -> Option<u64> {
    let last = iova.checked_add(length.checked_sub(1)?)?;
    Some(last.checked_shr(shift)? - (iova >> shift) + 1)
}

// SPDX-License-Identifier: GPL-2.0

//! Tests page lists of every form, by reading them back as a device would.
//!
//! A page list gives the device the addresses of an MR's pages. An *inline* list is in the admin
//! command itself, and a *direct* list is one *block* of up to 512 addresses. An *indirect* list is
//! a chain of *chunks*, each with the addresses of up to 510 blocks.

use super::*;
use crate::hw::page_list::PageList;
use ferry_abi::admin::RegMr;
use kernel::page::PAGE_SIZE;

/// The arbitrary DMA address of the first page of a list's own memory.
const BASE: usize = 0x7_0000_0000;
/// The distance between the DMA addresses of a list's pages. The gaps make an overrun fail.
const PAGE_STRIDE: usize = 2 * PAGE_SIZE;

// The flags of an admin command for each form of list. 2 is `AqEntry::CTRL_DATA`, and 6 adds
// `AqEntry::CTRL_DATA_INDIRECT`.
const INLINE: u8 = 0;
const DIRECT: u8 = 2;
const INDIRECT: u8 = 6;

const INLINE_PAGES: usize = 4;
const PAGES_PER_BLOCK: usize = 512;
const PAGES_PER_CHUNK: usize = 510 * PAGES_PER_BLOCK;
const MAX_CHUNK_SIZE: usize = 4096;
/// A chunk ends with the 32-bit length and the 64-bit address of the next chunk.
const LINK_SIZE: usize = 12;

/// Returns the address of the page at `index` in every list here. The values are arbitrary.
fn page(index: usize) -> u64 {
    0x1234_0000_0000 + index as u64 * 0x3000
}

/// Reads a list as the device does, and counts the entries that are right.
struct Reader<'a> {
    memory: TestMemory<'a>,
    correct_pages: usize,
}

impl Reader<'_> {
    /// Reads the 64-bit word at the DMA address `address`.
    fn read(&self, address: usize) -> Result<usize> {
        let offset = address.checked_sub(BASE).ok_or(EFAULT)?;
        let offset_in_page = offset % PAGE_STRIDE;
        if offset_in_page >= PAGE_SIZE {
            return Err(EFAULT);
        }
        let byte = offset / PAGE_STRIDE * PAGE_SIZE + offset_in_page;
        Ok(self.memory.word(byte / WORD_SIZE)? as usize)
    }

    /// Counts `address` as correct if it is that of the next page that the list should have.
    fn check_page(&mut self, address: usize) {
        if address as u64 == page(self.correct_pages) {
            self.correct_pages += 1;
        }
    }

    /// Checks the `page_count` addresses in the block at the DMA address `address`.
    fn check_block(&mut self, address: usize, page_count: usize) -> Result {
        for index in 0..page_count {
            self.check_page(self.read(address + index * WORD_SIZE)?);
        }
        Ok(())
    }

    /// Follows the chain from the chunk of `length` bytes at `address`, and counts its chunks.
    fn check_chunks(
        &mut self,
        mut address: usize,
        mut length: usize,
        page_count: usize,
    ) -> Result<usize> {
        let mut pages_left = page_count;
        let mut chunks = 0;
        while length != 0 {
            let link = address + length - LINK_SIZE;
            for entry in (address..link).step_by(WORD_SIZE) {
                let block = self.read(entry)?;
                if pages_left == 0 || length > MAX_CHUNK_SIZE {
                    return Err(E2BIG);
                }
                self.check_block(block, pages_left.min(PAGES_PER_BLOCK))?;
                pages_left = pages_left.saturating_sub(PAGES_PER_BLOCK);
            }
            let low = self.read(link)?;
            let high = self.read(link + WORD_SIZE)?;
            length = low & 0xffff_ffff;
            address = (high << 32) | (low >> 32);
            chunks += 1;
        }
        Ok(chunks)
    }
}

/// Writes a list of `count` pages, and fails unless it reads back right.
///
/// Returns the list's form (`INLINE`, `DIRECT` or `INDIRECT`), and its number of chunks.
fn round_trip(count: usize) -> Result<(u8, usize)> {
    // The 8 spare pages are for the chunks, and for rounding up.
    let memory = zeroed(count * WORD_SIZE + 8 * PAGE_SIZE)?;
    let mut free_pages = memory.chunks_exact(PAGE_SIZE / WORD_SIZE).enumerate();
    let mut command = RegMr::default();
    let (_list, form) = PageList::write(&mut command, (0..count).map(page), || {
        let (index, words) = free_pages.next().ok_or(ENOMEM)?;
        Ok((words, (BASE + index * PAGE_STRIDE) as u64))
    })?;

    // The command is read as 32-bit words. From word 1 on, it has either the inline addresses, of
    // two words each, or the list's length and then its address.
    let fields: [u32; 15] = zerocopy::transmute!(command);
    let address_at = |index: usize| ((fields[index + 1] as usize) << 32) | fields[index] as usize;
    let length = fields[1] as usize;
    let address = address_at(2);

    let mut reader = Reader {
        memory: &memory,
        correct_pages: 0,
    };
    let mut chunks = 0;
    match form {
        INLINE => {
            for index in 0..INLINE_PAGES {
                reader.check_page(address_at(1 + 2 * index));
            }
        }
        DIRECT if length == count * WORD_SIZE => reader.check_block(address, count)?,
        INDIRECT => chunks = reader.check_chunks(address, length, count)?,
        _ => return Err(EINVAL),
    }
    if reader.correct_pages != count {
        return Err(EIO);
    }
    Ok((form, chunks))
}

#[kunit_tests(ferry_page_list)]
mod suite {
    use super::*;

    #[test]
    fn up_to_four_pages_are_inline() {
        for count in 1..=4 {
            assert_eq!(round_trip(count), Ok((INLINE, 0)));
        }
    }

    #[test]
    fn up_to_one_block_is_direct() {
        for count in [5, 511, 512] {
            assert_eq!(round_trip(count), Ok((DIRECT, 0)));
        }
    }

    #[test]
    fn up_to_510_blocks_take_one_chunk() {
        // The counts are at the edges: just over one block, two blocks, just over two, and a full
        // chunk.
        for count in [513, 1024, 1025, PAGES_PER_CHUNK - 1, PAGES_PER_CHUNK] {
            assert_eq!(round_trip(count), Ok((INDIRECT, 1)));
        }
    }

    #[test]
    fn longer_lists_chain_their_chunks() {
        for (count, chunks) in [
            (PAGES_PER_CHUNK + 1, 2),
            (2 * PAGES_PER_CHUNK, 2),
            (2 * PAGES_PER_CHUNK + 1, 3),
        ] {
            assert_eq!(round_trip(count), Ok((INDIRECT, chunks)));
        }
    }

    #[test]
    fn a_failed_allocation_is_passed_on() {
        let mut command = RegMr::default();
        // Five pages are the fewest that do not fit inline, and so need an allocation.
        let pages = (0..5).map(page);
        let list = PageList::<TestMemory<'_>>::write(&mut command, pages, || Err(ENOMEM));
        assert_eq!(list.err(), Some(ENOMEM));
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Page lists, read back as a device would read them.

use super::*;
use crate::hw::page_list::PageList;
use ferry_abi::admin::RegMr;
use kernel::page::PAGE_SIZE;

const BASE: usize = 0x7_0000_0000;
const INLINE: u8 = 0;
const DIRECT: u8 = 2;
const INDIRECT: u8 = 6;
/// The pages that one chunk reaches.
const CHUNK: usize = 510 * 512;

fn page(index: usize) -> u64 {
    0x1234_0000_0000 + index as u64 * 0x3000
}

/// Reads a word by DMA address. Pages have gaps between them, so an overrun fails.
fn read(memory: Plain<'_>, address: usize) -> Result<usize> {
    let offset = address.checked_sub(BASE).ok_or(EFAULT)?;
    let (page, within) = (offset / (2 * PAGE_SIZE), offset % (2 * PAGE_SIZE));
    if within >= PAGE_SIZE {
        return Err(EFAULT);
    }
    Ok(memory.word((page * PAGE_SIZE + within) / 8)? as usize)
}

/// Lists `count` pages. Returns the form and the number of chunks, if the list reads back right.
fn round_trip(count: usize) -> Result<(u8, usize)> {
    let memory = zeroed(count * 8 + 8 * PAGE_SIZE)?;
    let mut free = memory.chunks_exact(PAGE_SIZE / 8).enumerate();
    let mut command = RegMr::default();
    let (_list, form) = PageList::write(&mut command, (0..count).map(page), || {
        let (index, words) = free.next().ok_or(ENOMEM)?;
        Ok((words, (BASE + index * 2 * PAGE_SIZE) as u64))
    })?;

    let fields: [u32; 15] = zerocopy::transmute!(command);
    let pair = |at: usize| (fields[at + 1] as usize) << 32 | fields[at] as usize;
    let (mut length, mut address) = (fields[1] as usize, pair(2));
    let (mut right, mut chunks) = (0, 0);
    let mut check = |found: usize| right += usize::from(found as u64 == page(right));
    match form {
        INLINE => (0..4).for_each(|index| check(pair(1 + 2 * index))),
        DIRECT if length == count * 8 => {
            for index in 0..count {
                check(read(&memory, address + index * 8)?);
            }
        }
        INDIRECT => {
            let mut left = count;
            while length != 0 {
                let link = address + length - 12;
                for entry in 0..(length - 12) / 8 {
                    let block = read(&memory, address + entry * 8)?;
                    if left == 0 || length > 4096 {
                        return Err(E2BIG);
                    }
                    for index in 0..left.min(512) {
                        check(read(&memory, block + index * 8)?);
                    }
                    left = left.saturating_sub(512);
                }
                let (low, high) = (read(&memory, link)?, read(&memory, link + 8)?);
                (length, address) = (low & 0xffff_ffff, high << 32 | low >> 32);
                chunks += 1;
            }
        }
        _ => return Err(EINVAL),
    }
    (right == count).then_some((form, chunks)).ok_or(EIO)
}

#[kunit_tests(ferry_page_list)]
mod suite {
    use super::*;

    #[test]
    fn inline() {
        for count in 1..=4 {
            assert_eq!(round_trip(count), Ok((INLINE, 0)));
        }
    }

    #[test]
    fn direct() {
        for count in [5, 511, 512] {
            assert_eq!(round_trip(count), Ok((DIRECT, 0)));
        }
    }

    #[test]
    fn one_chunk() {
        for count in [513, 1024, 1025, CHUNK - 1, CHUNK] {
            assert_eq!(round_trip(count), Ok((INDIRECT, 1)));
        }
    }

    #[test]
    fn several_chunks() {
        for (count, chunks) in [(CHUNK + 1, 2), (2 * CHUNK, 2), (2 * CHUNK + 1, 3)] {
            assert_eq!(round_trip(count), Ok((INDIRECT, chunks)));
        }
    }

    #[test]
    fn a_failed_allocation_is_passed_on() {
        let (mut command, pages) = (RegMr::default(), (0..5).map(page));
        let list = PageList::<Plain<'_>>::write(&mut command, pages, || Err(ENOMEM));
        assert_eq!(list.err(), Some(ENOMEM));
    }
}

// SPDX-License-Identifier: GPL-2.0

//! KUnit suites, and what stands in for the device in them. They run when the module is loaded.
//!
//! Expected values are written as numbers where the interface fixes them, so that a wrong constant
//! in `ferry_abi` does not agree with itself.

mod admin;
mod page_list;
mod poll;
mod post;
mod ring;
mod roce;
mod verbs;

use crate::{
    efa::data::DescriptorRing,
    hw::ring::Memory,
    kverbs::work::Doorbell,
    verbs::mr::FastRegion, //
};
use core::cell::Cell;
use ferry_abi::{admin::Key, io::TxWqe, ring::Phased};
use kernel::prelude::*;

type Plain<'a> = &'a [Cell<u64>];

fn zeroed(bytes: usize) -> Result<KVVec<Cell<u64>>> {
    Ok(KVVec::from_elem(Cell::new(0), bytes / 8, GFP_KERNEL)?)
}

impl Memory for Plain<'_> {
    fn word(&self, index: usize) -> Result<u64> {
        self.get(index).map(Cell::get).ok_or(EINVAL)
    }

    fn set_word(&self, index: usize, value: u64) -> Result {
        self.get(index).map(|word| word.set(value)).ok_or(EINVAL)
    }
}

impl DescriptorRing for Plain<'_> {
    fn put(&self, index: usize, descriptor: &TxWqe) -> Result {
        self.store(index * 8, descriptor)
    }
}

/// Whether `memory` holds `words` from the word `first` on.
fn holds(memory: Plain<'_>, first: usize, words: &[u64]) -> bool {
    (first..)
        .zip(words)
        .all(|(index, &word)| memory.word(index) == Ok(word))
}

/// Writes the `count`th entry of a ring of `1 << order` entries, as a device does.
fn produce<T: Phased>(ring: Plain<'_>, order: u32, count: usize, mut entry: T) -> Result {
    let phase = &mut entry.as_mut_bytes()[T::PHASE_BYTE];
    *phase = *phase & !1 | u8::from((count >> order) & 1 == 0);
    ring.store((count & ((1 << order) - 1)) * size_of::<T>() / 8, &entry)
}

struct Region;

impl FastRegion for Region {
    fn key(&self) -> Key {
        Key(0x10_0042)
    }

    fn first_page(&self) -> Result<u64> {
        Ok(0xf000)
    }

    fn list_address(&self) -> Result<u64> {
        Ok(0xe000)
    }
}

#[derive(Default)]
struct Bell {
    rings: Cell<u32>,
    last: Cell<u32>,
}

impl Bell {
    /// How often it has rung, and with what value last.
    fn heard(&self) -> (u32, u32) {
        (self.rings.get(), self.last.get())
    }
}

impl Doorbell for &Bell {
    fn ring(&self, value: u32) {
        self.rings.set(self.rings.get() + 1);
        self.last.set(value);
    }
}

/// A linear congruential generator, so that a seed repeats a failure.
struct Random(u64);

impl Random {
    fn bits(&mut self, count: u32) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1);
        (self.0 >> (64 - count)) as usize
    }

    fn bytes<T: FromBytes + IntoBytes>(&mut self) -> T {
        let mut value = T::new_zeroed();
        value.as_mut_bytes().fill_with(|| self.bits(8) as u8);
        value
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The driver's KUnit suites, and the stand-ins for the device that they share.
//!
//! The suites need no device. They run when the module is loaded or, if the driver is built in,
//! when the kernel boots. Where the device's interface fixes a value, the tests expect it as a
//! number, so that they catch a wrong constant in `ferry_abi`.

mod admin;
mod page_list;
mod poll;
mod post;
mod ring;
mod roce;
mod verbs;

use crate::{
    efa::data::SendRing,
    hw::ring::Memory,
    kverbs::work::Doorbell,
    verbs::mr::FastRegMr, //
};
use core::cell::Cell;
use ferry_abi::{
    admin::Key,
    io::TxWqe,
    ring::Phased, //
};
use kernel::prelude::*;

const WORD_SIZE: usize = size_of::<u64>();

/// Ordinary memory that stands in for DMA memory, or for a BAR.
type TestMemory<'a> = &'a [Cell<u64>];

/// Allocates `size` bytes for a [`TestMemory`].
fn zeroed(size: usize) -> Result<KVVec<Cell<u64>>> {
    Ok(KVVec::from_elem(
        Cell::new(0),
        size / WORD_SIZE,
        GFP_KERNEL,
    )?)
}

impl Memory for TestMemory<'_> {
    fn word(&self, index: usize) -> Result<u64> {
        Ok(self.get(index).ok_or(EINVAL)?.get())
    }

    fn set_word(&self, index: usize, value: u64) -> Result {
        self.get(index).ok_or(EINVAL)?.set(value);
        Ok(())
    }
}

impl SendRing for TestMemory<'_> {
    fn write_wqe(&self, index: usize, wqe: &TxWqe) -> Result {
        self.store(index * size_of::<TxWqe>() / WORD_SIZE, wqe)
    }
}

/// Returns whether `memory` has the `expected` words, from the index `first_word` on.
fn has_words(memory: TestMemory<'_>, first_word: usize, expected: &[u64]) -> bool {
    let mut words = (first_word..).zip(expected);
    words.all(|(index, &word)| memory.word(index) == Ok(word))
}

/// Writes `entry` with its phase bit, as a device would after `count` earlier entries, to a `ring`
/// of `depth` entries.
fn produce<T: Phased>(ring: TestMemory<'_>, depth: usize, count: usize, mut entry: T) -> Result {
    // The phase is 1 in the first pass through the ring, and flips with each pass.
    let phase = (count / depth) % 2 == 0;
    let phase_byte = &mut entry.as_mut_bytes()[T::PHASE_BYTE];
    *phase_byte = (*phase_byte & !1) | u8::from(phase);
    ring.store(count % depth * size_of::<T>() / WORD_SIZE, &entry)
}

/// A fast-registration MR with a fixed lkey and fixed addresses, all of them arbitrary.
struct TestMr;

impl FastRegMr for TestMr {
    fn lkey(&self) -> Key {
        Key(0x10_0042)
    }

    fn first_page(&self) -> Result<u64> {
        Ok(0xf000)
    }

    fn page_list_address(&self) -> Result<u64> {
        Ok(0xe000)
    }
}

/// A doorbell that records how often it has been written, and the last value.
#[derive(Default)]
struct TestDoorbell {
    writes: Cell<u32>,
    value: Cell<u32>,
}

impl Doorbell for &TestDoorbell {
    fn ring(&self, value: u32) {
        self.writes.set(self.writes.get() + 1);
        self.value.set(value);
    }
}

/// A linear congruential generator. The field is its state, which starts as the seed. The tests'
/// fixed seeds make every failure repeatable.
struct Random(u64);

impl Random {
    /// The multiplier of Knuth's MMIX generator.
    const MULTIPLIER: u64 = 6364136223846793005;

    /// Returns a random number of `count` bits.
    fn bits(&mut self, count: u32) -> usize {
        self.0 = self.0.wrapping_mul(Self::MULTIPLIER).wrapping_add(1);
        (self.0 >> (u64::BITS - count)) as usize
    }

    /// Returns a `T` that consists of random bytes.
    fn value<T: FromBytes + IntoBytes>(&mut self) -> T {
        let mut value = T::new_zeroed();
        value.as_mut_bytes().fill_with(|| self.bits(8) as u8);
        value
    }

    fn fill(&mut self, memory: TestMemory<'_>) {
        for word in memory {
            word.set(self.value());
        }
    }
}

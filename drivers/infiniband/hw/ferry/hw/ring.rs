// SPDX-License-Identifier: GPL-2.0

//! Coherent DMA memory, and the rings that the driver and the device keep in it.
//!
//! The device can change this memory at any time, so it is never borrowed as a Rust value. It is
//! only copied in and out, one 64-bit word at a time.

use ferry_abi::ring::{Cursor, Phased};
use kernel::{
    device::{Bound, Device},
    dma::Coherent,
    io::{io_read, io_write},
    prelude::*,
    sync::barrier::{dma_mb, Read}, //
};
use zerocopy::Immutable;

const WORD_SIZE: usize = size_of::<u64>();

/// Coherent DMA memory.
pub(crate) type Dma = Coherent<[u64]>;

/// Allocates at least `bytes` bytes of zeroed DMA memory.
///
/// A failure logs no warning, because the size may have come from the device or from a process.
pub(crate) fn allocate(device: &Device<Bound>, bytes: usize) -> Result<Dma> {
    Coherent::zeroed_slice(device, bytes.div_ceil(WORD_SIZE), GFP_KERNEL | __GFP_NOWARN)
}

/// An array of 64-bit words that is shared with the device.
///
/// This is a trait so that KUnit tests can use ordinary memory in place of [`Dma`].
pub(crate) trait Memory {
    /// Reads the word at `index`. Beyond the end this fails with `EINVAL`.
    fn word(&self, index: usize) -> Result<u64>;

    /// Writes the word at `index`. Beyond the end this fails with `EINVAL`.
    fn set_word(&self, index: usize, value: u64) -> Result;

    /// Writes `value` to the words from `first_word` on. Its last word is padded with zeros.
    fn store(&self, first_word: usize, value: &(impl IntoBytes + Immutable + ?Sized)) -> Result {
        for (index, bytes) in value.as_bytes().chunks(WORD_SIZE).enumerate() {
            let mut word = 0u64;
            word.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
            self.set_word(first_word + index, word)?;
        }
        Ok(())
    }

    /// Writes `entry` at `cursor`, in a ring whose entries all have the size of `entry`.
    fn put(&self, cursor: Cursor, entry: &(impl IntoBytes + Immutable + ?Sized)) -> Result {
        let first_word = cursor.index() * size_of_val(entry) / WORD_SIZE;
        self.store(first_word, entry)
    }

    /// Returns a copy of the entry at `cursor`, if the device has written that entry. The entry's
    /// phase bit, which flips with each pass over the ring, shows whether the device has done so.
    ///
    /// The memory can hold several rings of the same depth, as an EFA CQ's does. `ring_index`
    /// selects one of them.
    fn peek<T: Phased>(&self, ring_index: usize, cursor: Cursor) -> Option<T> {
        const { assert!(T::PHASE_BYTE < WORD_SIZE && size_of::<T>() % WORD_SIZE == 0) };
        let entry_index = ring_index * cursor.depth() + cursor.index();
        let first_word = entry_index * size_of::<T>() / WORD_SIZE;
        let head = self.word(first_word).ok()?;
        let phase = head.as_bytes()[T::PHASE_BYTE] & 1 == 1;
        if phase != cursor.phase() {
            return None;
        }
        // The device writes the phase bit last, so the rest must not be read before that bit.
        dma_mb(Read);
        let mut entry = T::new_zeroed();
        for (index, bytes) in entry.as_mut_bytes().chunks_exact_mut(WORD_SIZE).enumerate() {
            let word = self.word(first_word + index).ok()?;
            bytes.copy_from_slice(word.as_bytes());
        }
        Some(entry)
    }

    /// Passes each new entry of a ring to `handle`, and moves `cursor` past it.
    ///
    /// This stops after one pass through the ring, so that a device cannot keep the loop going
    /// forever.
    fn drain<T: Phased>(&self, cursor: &mut Cursor, mut handle: impl FnMut(T)) {
        for _ in 0..cursor.depth() {
            // The memory holds only one ring, so its index is 0.
            let Some(entry) = self.peek(0, *cursor) else {
                return;
            };
            cursor.advance();
            handle(entry);
        }
    }
}

impl Memory for Dma {
    fn word(&self, index: usize) -> Result<u64> {
        Ok(io_read!(self, [try: index]))
    }

    #[inline]
    fn set_word(&self, index: usize, value: u64) -> Result {
        io_write!(self, [try: index], value);
        Ok(())
    }
}

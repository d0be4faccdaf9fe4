// SPDX-License-Identifier: GPL-2.0

//! Memory that is shared with the device.

use ferry_abi::ring::{Cursor, Phased};
use kernel::{
    device::{Bound, Device},
    dma::Coherent,
    io::{io_read, io_write},
    prelude::*,
    sync::barrier::{dma_mb, Read}, //
};
use zerocopy::Immutable;

const WORD: usize = size_of::<u64>();

/// Memory that the device reads or writes at any time.
pub(crate) type Dma = Coherent<[u64]>;

/// Allocates at least `bytes` zeroed bytes. The size may be the device's idea, so failure is quiet.
pub(crate) fn allocate(device: &Device<Bound>, bytes: usize) -> Result<Dma> {
    Coherent::zeroed_slice(device, bytes.div_ceil(WORD), GFP_KERNEL | __GFP_NOWARN)
}

/// Words that the other side can change at any time. Tests put plain memory behind this.
pub(crate) trait Memory {
    /// Reads a word; `EINVAL` beyond the end.
    fn word(&self, index: usize) -> Result<u64>;

    /// Writes a word; `EINVAL` beyond the end.
    fn set_word(&self, index: usize, value: u64) -> Result;

    /// Writes `value` from the word `first` on, and fills up its last word with zeros.
    fn store(&self, first: usize, value: &(impl IntoBytes + Immutable + ?Sized)) -> Result {
        value
            .as_bytes()
            .chunks(WORD)
            .enumerate()
            .try_for_each(|(index, bytes)| {
                let mut word = 0u64;
                word.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
                self.set_word(first + index, word)
            })
    }

    /// Writes the entry at `cursor` of a ring whose entries are the size of `entry`.
    fn put(&self, cursor: Cursor, entry: &(impl IntoBytes + Immutable + ?Sized)) -> Result {
        self.store(cursor.index() * size_of_val(entry) / WORD, entry)
    }

    /// Copies out the entry at `cursor` of the `ring`th ring, if the device has written it.
    fn peek<T: Phased>(&self, ring: usize, cursor: Cursor) -> Option<T> {
        const { assert!(T::PHASE_BYTE < WORD && size_of::<T>() % WORD == 0) };
        let first = (ring * cursor.depth() + cursor.index()) * size_of::<T>() / WORD;
        let head = self.word(first).ok()?;
        if (head.as_bytes()[T::PHASE_BYTE] & 1 == 1) != cursor.phase() {
            return None;
        }
        // The device writes the phase last, so the rest must not be read before it.
        dma_mb(Read);
        let mut entry = T::new_zeroed();
        for (index, bytes) in entry.as_mut_bytes().chunks_exact_mut(WORD).enumerate() {
            bytes.copy_from_slice(self.word(first + index).ok()?.as_bytes());
        }
        Some(entry)
    }

    /// Hands each new entry of a ring to `handle`. It stops after one lap, whatever the device
    /// does.
    fn drain<T: Phased>(&self, cursor: &mut Cursor, mut handle: impl FnMut(T)) {
        for _ in 0..cursor.depth() {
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

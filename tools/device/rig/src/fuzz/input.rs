// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads a fuzzer's input as a series of choices. Past its end, the input reads as zeros.

use crate::ram::{PAGE_SIZE, RAM_BASE};

/// The size of each guest's memory under the fuzzers.
pub(super) const RAM_SIZE: u64 = 4 << 20;

/// The bytes of the input that have not been read.
pub(super) struct Input<'a>(pub(super) &'a [u8]);

impl Input<'_> {
    pub(super) fn is_exhausted(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn byte(&mut self) -> u8 {
        let (&byte, remaining) = self.0.split_first().unwrap_or((&0, &[]));
        self.0 = remaining;
        byte
    }

    pub(super) fn bytes<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.byte())
    }

    /// Returns a number below `limit`, and below 256.
    pub(super) fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit
    }

    /// Returns `true` for one in `count` inputs, but not past the input's end.
    pub(super) fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Returns a number, most often an edge case: a small one, one near `u64::MAX` or near a power
    /// of two, or a mask of high bits.
    pub(super) fn number(&mut self) -> u64 {
        match self.below(5) {
            0 => self.byte().into(),
            1 => u64::MAX - u64::from(self.byte()),
            2 => {
                let power_of_two = 1 << self.below(64);
                power_of_two - 1 + self.below(3) as u64
            }
            3 => u64::MAX << self.below(64),
            _ => u64::from_le_bytes(self.bytes()),
        }
    }

    /// Returns the address of a page of guest memory, often one of the first 32, where the rings
    /// are.
    pub(super) fn page(&mut self) -> u64 {
        let page_count = self.pick(&[32, RAM_SIZE / PAGE_SIZE]);
        let index = u64::from(u16::from_le_bytes(self.bytes())) % page_count;
        RAM_BASE + index * PAGE_SIZE
    }

    /// Returns an address: a page, just below a page, just below the end of memory, or any number.
    pub(super) fn address(&mut self) -> u64 {
        match self.below(8) {
            0..=4 => self.page(),
            5 => self.page() - u64::from(self.byte()),
            6 => RAM_BASE + RAM_SIZE - u64::from(self.byte()),
            _ => self.number(),
        }
    }

    /// Now and then, overwrites aligned fields in `bytes`. The device's layouts align 64-bit fields
    /// to only 4 bytes.
    pub(super) fn mutate(&mut self, bytes: &mut [u8]) {
        while !bytes.is_empty() && self.one_in(4) {
            let width = self.pick(&[1, 2, 4, 8]);
            let alignment = width.min(4);
            let offset = self.below(bytes.len()) / alignment * alignment;
            let value = if width == 8 {
                self.address()
            } else {
                self.number()
            };
            overwrite(&mut bytes[offset..], &value.to_le_bytes()[..width]);
        }
    }
}

/// Copies as much of `source` as fits to the start of `target`.
pub(super) fn overwrite(target: &mut [u8], source: &[u8]) {
    let length = target.len().min(source.len());
    target[..length].copy_from_slice(&source[..length]);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads a fuzzer's input as choices. Past its end it reads as zeros.

use super::{PAGE, RAM_BASE, RAM_SIZE};

pub(super) struct Input<'a>(pub(super) &'a [u8]);

impl Input<'_> {
    pub(super) fn byte(&mut self) -> u8 {
        let (&byte, rest) = self.0.split_first().unwrap_or((&0, &[]));
        self.0 = rest;
        byte
    }

    pub(super) fn array<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.byte())
    }

    pub(super) fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Most often a number at which arithmetic goes wrong.
    pub(super) fn number(&mut self) -> u64 {
        match self.below(5) {
            0 => self.byte().into(),
            1 => !u64::from(self.byte()),
            2 => (1 << self.below(64)) + self.below(3) as u64 - 1,
            3 => u64::MAX << self.below(64),
            _ => u64::from_le_bytes(self.array()),
        }
    }

    /// A page of memory, most often one of the first, where the rings are.
    pub(super) fn page(&mut self) -> u64 {
        let pages = self.pick(&[32, RAM_SIZE / PAGE]);
        RAM_BASE + u64::from(u16::from_le_bytes(self.array())) % pages * PAGE
    }

    pub(super) fn address(&mut self) -> u64 {
        match self.below(8) {
            0..=4 => self.page(),
            5 => self.page() - u64::from(self.byte()),
            6 => RAM_BASE + RAM_SIZE - u64::from(self.byte()),
            _ => self.number(),
        }
    }

    /// Now and then, overwrites fields of something valid.
    pub(super) fn mutate(&mut self, bytes: &mut [u8]) {
        while !bytes.is_empty() && self.below(4) == 3 {
            let width = self.pick(&[1, 2, 4, 8]);
            let at = self.below(bytes.len()) & !(width.min(4) - 1);
            let value = if width == 8 {
                self.address()
            } else {
                self.number()
            };
            let field = bytes[at..].iter_mut().take(width);
            field
                .zip(value.to_le_bytes())
                .for_each(|(byte, value)| *byte = value);
        }
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Values that do not fill a word, or that span two.

use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

/// A range of bits in a word of at most 32.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    shift: u32,
    mask: u32,
}

impl Field {
    /// Bits `high` down to `low`, both included.
    pub const fn new(high: u32, low: u32) -> Self {
        Self {
            shift: low,
            mask: u32::MAX >> (31 - (high - low)),
        }
    }

    /// Extracts the field from `word`.
    pub fn get(self, word: impl Into<u32>) -> u32 {
        (word.into() >> self.shift) & self.mask
    }

    /// Returns a word that holds only the field. Bits of `value` that do not fit are dropped.
    pub fn put(self, value: impl Into<u32>) -> u32 {
        (value.into() & self.mask) << self.shift
    }

    /// The bits that the field takes up.
    pub const fn mask(self) -> u32 {
        self.mask << self.shift
    }
}

/// A 64-bit value with the alignment of a 32-bit one, low half first.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
pub struct Split64([u32; 2]);

impl Split64 {
    /// Splits `value`.
    pub const fn new(value: u64) -> Self {
        Self([value as u32, (value >> 32) as u32])
    }

    /// Joins two halves.
    pub const fn from_halves(low: u32, high: u32) -> Self {
        Self([low, high])
    }

    /// The low and the high half.
    pub const fn halves(self) -> [u32; 2] {
        self.0
    }

    /// The whole value.
    pub fn get(self) -> u64 {
        (u64::from(self.0[1]) << 32) | u64::from(self.0[0])
    }
}

impl core::fmt::Debug for Split64 {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "{:#x}", self.get())
    }
}

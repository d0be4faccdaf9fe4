// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Bit fields within a word, and 64-bit values that are stored as two 32-bit words.

use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

/// A range of bits in a word of at most 32 bits: the counterpart of C's `GENMASK()`.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    shift: u32,
    /// The field's bits before they are shifted into place.
    mask: u32,
}

impl Field {
    /// Creates the field of bits `high` down to `low`, both included.
    pub const fn new(high: u32, low: u32) -> Self {
        let width = high - low + 1;
        Self {
            shift: low,
            mask: u32::MAX >> (u32::BITS - width),
        }
    }

    /// Extracts the field from `word`, as `FIELD_GET()` does.
    pub fn get(self, word: impl Into<u32>) -> u32 {
        (word.into() >> self.shift) & self.mask
    }

    /// Returns a word in which only this field is set, as `FIELD_PREP()` does. Bits of `value` that
    /// do not fit are dropped.
    pub fn put(self, value: impl Into<u32>) -> u32 {
        (value.into() & self.mask) << self.shift
    }

    /// Returns the bits of a word that the field occupies.
    pub const fn mask(self) -> u32 {
        self.mask << self.shift
    }
}

/// A 64-bit value that needs only 32-bit alignment, with its low half first.
///
/// It stands for `struct efa_common_mem_addr`, for pairs of `_lo` and `_hi` fields, and for a `u64`
/// in a packed structure.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
pub struct Split64([u32; 2]);

impl Split64 {
    /// Splits `value` into its halves.
    pub const fn new(value: u64) -> Self {
        Self([value as u32, (value >> 32) as u32])
    }

    /// Creates the value from its halves.
    pub const fn from_halves(low: u32, high: u32) -> Self {
        Self([low, high])
    }

    /// Returns the low half and the high half, in that order.
    pub const fn halves(self) -> [u32; 2] {
        self.0
    }

    /// Returns the whole value.
    pub fn get(self) -> u64 {
        let [low, high] = self.0;
        (u64::from(high) << 32) | u64::from(low)
    }
}

impl core::fmt::Debug for Split64 {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "{:#x}", self.get())
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A ring of fixed-size entries in contiguous guest memory, and the device's position in it.
//!
//! In a ring that the device fills, each entry has a phase bit, which flips on each pass through
//! the ring. From that bit the guest can tell that an entry is new.

use crate::{
    error::{AdminError, check_value},
    memory::{DmaFault, GuestMemory},
};
use ferry_abi::ring::{Cursor, Phased};

const PHASE_BIT: u8 = 1;
/// The 32-bit word with an entry's phase bit is written atomically, and so has to be aligned.
const ALIGNMENT: u64 = 4;

pub(crate) struct Ring {
    base: u64,
    entry_size: usize,
    /// The entry that the device reads or writes next.
    pub(crate) cursor: Cursor,
}

impl Ring {
    pub(crate) fn new(base: u64, depth: u32, entry_size: usize) -> Result<Self, AdminError> {
        let cursor =
            Cursor::new(depth).ok_or(AdminError::BadValue("a ring's depth", depth.into()))?;
        let end = base.checked_add(u64::from(depth) * entry_size as u64);
        check_value(
            "a ring's address",
            base,
            end.is_some() && base % ALIGNMENT == 0,
        )?;
        Ok(Self {
            base,
            entry_size,
            cursor,
        })
    }

    /// Returns the address of the entry that is `ahead` entries after the cursor.
    pub(crate) fn address(&self, ahead: usize) -> u64 {
        let index = (self.cursor.index() + ahead) % self.cursor.depth();
        self.base + (index * self.entry_size) as u64
    }

    /// Returns `entry` with the phase bit that [`Self::push`] would give it.
    pub(crate) fn with_phase<T: Phased>(&self, mut entry: T) -> T {
        let byte = &mut entry.as_mut_bytes()[T::PHASE_BYTE];
        *byte = (*byte & !PHASE_BIT) | u8::from(self.cursor.phase());
        entry
    }

    /// Writes `entry` at the cursor. The cursor advances even if the write fails.
    pub(crate) fn push<T: Phased>(
        &mut self,
        memory: &GuestMemory,
        entry: T,
    ) -> Result<(), DmaFault> {
        let address = self.address(0);
        let entry = self.with_phase(entry);
        self.cursor.advance();
        memory.publish_entry(address, &entry, self.entry_size)
    }
}

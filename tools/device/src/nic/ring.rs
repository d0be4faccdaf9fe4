// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A ring in guest memory that the device fills.

use crate::{
    error::{Refusal, check},
    memory::{DmaFault, GuestMemory},
};
use ferry_abi::ring::{Cursor, Phased};

pub(crate) struct Ring {
    base: u64,
    entry_size: usize,
    pub(crate) cursor: Cursor,
}

impl Ring {
    pub(crate) fn new(base: u64, depth: u32, entry_size: usize) -> Result<Self, Refusal> {
        let cursor = Cursor::new(depth).ok_or(Refusal::Value("a ring's depth", depth.into()))?;
        let fits = base
            .checked_add(u64::from(depth) * entry_size as u64)
            .is_some();
        check("a ring's address", base, fits && base % 4 == 0)?;
        Ok(Self {
            base,
            entry_size,
            cursor,
        })
    }

    /// The address of the entry `ahead` places after the cursor.
    pub(crate) fn address(&self, ahead: usize) -> u64 {
        let index = (self.cursor.index() + ahead) % self.cursor.depth();
        self.base + (index * self.entry_size) as u64
    }

    /// Returns `entry` with the phase of the next position.
    pub(crate) fn stamp<T: Phased>(&self, mut entry: T) -> T {
        let byte = &mut entry.as_mut_bytes()[T::PHASE_BYTE];
        *byte = *byte & !1 | u8::from(self.cursor.phase());
        entry
    }

    pub(crate) fn push<T: Phased>(
        &mut self,
        memory: &GuestMemory,
        entry: T,
    ) -> Result<(), DmaFault> {
        let (address, entry) = (self.address(0), self.stamp(entry));
        self.cursor.advance();
        memory.publish_entry(address, &entry, self.entry_size)
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads a ring that a NIC fills, and whose entries have a phase bit.
//!
//! The NIC inverts the phase bit on each pass through the ring, so the bit tells a new entry from
//! an old one.

use crate::ram::Ram;
use ferry_abi::ring::{Cursor, Phased};

pub(crate) struct RingReader {
    address: u64,
    cursor: Cursor,
}

impl RingReader {
    pub(crate) fn new(address: u64, depth: u32) -> Self {
        Self {
            address,
            cursor: Cursor::new(depth).unwrap(),
        }
    }

    /// Returns the entries that the NIC has written since the last call.
    pub(crate) fn drain<T: Phased>(&mut self, ram: &Ram) -> Vec<T> {
        let mut entries = Vec::new();
        loop {
            let offset = self.cursor.index() * size_of::<T>();
            let entry: T = ram.read_value(self.address + offset as u64);
            let phase = entry.as_bytes()[T::PHASE_BYTE] & 1 == 1;
            if phase != self.cursor.phase() {
                return entries;
            }
            self.cursor.advance();
            entries.push(entry);
        }
    }

    /// Returns the number of entries that have been read in all.
    pub(crate) fn consumed(&self) -> u32 {
        self.cursor.count() as u32
    }
}

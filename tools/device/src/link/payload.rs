// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The data that goes from one NIC to another.
//!
//! A short payload goes *by value*: it is copied into a buffer, and from there to the receiver. A
//! long one goes *by reference*, and is copied once, from one guest's memory to the other's.

use crate::memory::{DmaDirection, DmaFault, DmaGrant, DmaRange, GuestMemory};
use std::ops::Range;

/// Up to this length, copying a payload twice costs less than making a [`DmaGrant`], which permits
/// a direct copy between guests.
const MAX_BYTES_BY_VALUE: usize = 2048;

/// Where the receiver finds the data of a message.
pub(crate) enum Payload {
    /// In this range of the sender's [`PayloadBuffer`], or of an Ethernet frame.
    Value(Range<usize>),
    /// In the sending guest's memory.
    Reference(DmaGrant),
}

impl Payload {
    pub(crate) const EMPTY: Self = Self::Value(0..0);
}

/// Holds the payloads that go by value during one turn of a send queue. A turn is the work that one
/// queue gets to do before the NIC serves the next.
#[derive(Default)]
pub(crate) struct PayloadBuffer {
    /// The vector never shrinks, so that its bytes need not be zeroed again.
    bytes: Vec<u8>,
    used: usize,
    /// Makes [`Self::gather`] take even long payloads by value, as Ethernet frames need.
    pub(crate) by_value: bool,
}

impl PayloadBuffer {
    pub(crate) fn clear(&mut self) {
        self.used = 0;
    }

    /// Returns the bytes that the ranges of [`Payload::Value`] refer to.
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn get(&self, range: &Range<usize>) -> &[u8] {
        &self.bytes[range.clone()]
    }

    /// Appends `length` bytes, for the caller to fill.
    fn extend(&mut self, length: usize) -> &mut [u8] {
        let start = self.used;
        self.used += length;
        if self.bytes.len() < self.used {
            self.bytes.resize(self.used, 0);
        }
        &mut self.bytes[start..self.used]
    }

    /// Makes a payload of a copy of `bytes`.
    pub(crate) fn push(&mut self, bytes: &[u8]) -> Payload {
        let start = self.used;
        self.extend(bytes.len()).copy_from_slice(bytes);
        Payload::Value(start..self.used)
    }

    /// Makes a payload of a copy of the guest memory in `ranges`, however long that is.
    pub(crate) fn read(
        &mut self,
        memory: &GuestMemory,
        ranges: &[DmaRange],
    ) -> Result<Payload, DmaFault> {
        let start = self.used;
        for range in ranges {
            memory.read(range.address, self.extend(range.length))?;
        }
        Ok(Payload::Value(start..self.used))
    }

    /// Makes a payload of the guest memory in `ranges`: by value if it is short, else by reference.
    pub(crate) fn gather(
        &mut self,
        memory: &GuestMemory,
        ranges: &[DmaRange],
    ) -> Result<Payload, DmaFault> {
        let length: usize = ranges.iter().map(|range| range.length).sum();
        if self.by_value || length <= MAX_BYTES_BY_VALUE {
            return self.read(memory, ranges);
        }
        let grant = memory.grant(ranges, DmaDirection::Read)?;
        Ok(Payload::Reference(grant))
    }
}

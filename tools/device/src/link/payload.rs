// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The bytes that go from one NIC to another: by value if they are few, and else by reference.

use crate::memory::{DmaFault, GuestMemory, Lease, Span};
use std::ops::Range;

/// Copying so many bytes twice costs less than a lease.
const LONGEST_BY_VALUE: usize = 2048;

pub(crate) enum Payload {
    /// A part of the turn's [`PayloadBuffer`], or of a frame.
    Value(Range<usize>),
    Reference(Lease),
}

impl Payload {
    pub(crate) const EMPTY: Self = Self::Value(0..0);
}

/// Holds a turn's payloads that go by value.
#[derive(Default)]
pub(crate) struct PayloadBuffer {
    /// It is never shortened, so that it need not be zeroed again.
    bytes: Vec<u8>,
    used: usize,
    /// Nothing goes by reference, as on the packet link.
    pub(crate) by_value: bool,
}

impl PayloadBuffer {
    pub(crate) fn clear(&mut self) {
        self.used = 0;
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn get(&self, range: &Range<usize>) -> &[u8] {
        &self.bytes[range.clone()]
    }

    fn extend(&mut self, length: usize) -> &mut [u8] {
        self.used += length;
        if self.bytes.len() < self.used {
            self.bytes.resize(self.used, 0);
        }
        &mut self.bytes[self.used - length..self.used]
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) -> Payload {
        self.extend(bytes.len()).copy_from_slice(bytes);
        Payload::Value(self.used - bytes.len()..self.used)
    }

    /// Takes `spans` by value, however long they are.
    pub(crate) fn read(
        &mut self,
        memory: &GuestMemory,
        spans: &[Span],
    ) -> Result<Payload, DmaFault> {
        let start = self.used;
        spans
            .iter()
            .try_for_each(|span| memory.read(span.address, self.extend(span.length)))?;
        Ok(Payload::Value(start..self.used))
    }

    pub(crate) fn gather(
        &mut self,
        memory: &GuestMemory,
        spans: &[Span],
    ) -> Result<Payload, DmaFault> {
        match self.by_value
            || spans.iter().map(|span| span.length).sum::<usize>() <= LONGEST_BY_VALUE
        {
            true => self.read(memory, spans),
            false => memory.lease(spans, false).map(Payload::Reference),
        }
    }
}

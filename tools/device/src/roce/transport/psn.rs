// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Packet sequence numbers (PSNs), and arithmetic on them.
//!
//! "IBA" is volume 1 of the InfiniBand Architecture Specification.

/// A packet sequence number. It has 24 bits, and wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Psn(u32);

/// How the PSN of a request compares with the PSN that the responder expects (IBA 9.7.4.1.2).
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PsnOrder {
    /// The responder has already executed the request.
    Duplicate,
    /// The request is the next in sequence.
    Expected,
    /// Packets before this one are missing.
    OutOfSequence,
}

impl Psn {
    /// The largest PSN.
    pub(crate) const MAX: u32 = (1 << 24) - 1;
    /// Half of all PSNs. A requester never has more packets outstanding (IBA C9-61).
    const HALF: u32 = 1 << 23;

    /// Returns the PSN that consists of the lowest 24 bits of `count`.
    pub(crate) fn new(count: u64) -> Self {
        Self(count as u32 & Self::MAX)
    }

    pub(crate) fn get(self) -> u32 {
        self.0
    }

    /// Returns the PSN that comes `packets` packets after this one.
    pub(crate) fn plus(self, packets: u32) -> Self {
        Self(self.0.wrapping_add(packets) & Self::MAX)
    }

    /// Returns the PSN before this one.
    pub(crate) fn previous(self) -> Self {
        Self(self.0.wrapping_sub(1) & Self::MAX)
    }

    /// Returns how many packets this PSN comes after `earlier`.
    pub(super) fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & Self::MAX
    }

    /// Compares this PSN with `expected`. The half of all PSNs that precede `expected` count as
    /// duplicates.
    pub(super) fn compare_with(self, expected: Self) -> PsnOrder {
        match self.since(expected) {
            0 => PsnOrder::Expected,
            Self::HALF.. => PsnOrder::Duplicate,
            _ => PsnOrder::OutOfSequence,
        }
    }
}

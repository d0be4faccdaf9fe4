// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Positions in rings whose entries carry a phase bit.

/// A position in a ring of a power-of-two number of entries.
///
/// The ring starts zeroed. Its producer marks the entries of the first lap with phase 1, those of
/// the second with 0, and so on; an entry whose phase matches the consumer's lap is new.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    count: u64,
    depth: u64,
}

impl Cursor {
    /// The start of a ring of `depth` entries, if that is a power of two.
    pub fn new(depth: u32) -> Option<Self> {
        depth.is_power_of_two().then_some(Self {
            count: 0,
            depth: depth.into(),
        })
    }

    /// The ring's number of entries.
    pub fn depth(self) -> usize {
        self.depth as usize
    }

    /// The entry at this position; always less than the depth.
    pub fn index(self) -> usize {
        (self.count & (self.depth - 1)) as usize
    }

    /// The phase of this lap.
    pub fn phase(self) -> bool {
        self.count & self.depth == 0
    }

    /// The number of entries passed.
    pub fn count(self) -> u64 {
        self.count
    }

    /// The number of entries passed, as doorbells carry it.
    pub fn doorbell(self) -> u16 {
        self.count as u16
    }

    /// How far a doorbell's count is ahead of this position.
    pub fn distance_to(self, doorbell: u16) -> usize {
        doorbell.wrapping_sub(self.doorbell()).into()
    }

    /// Moves to the next entry.
    pub fn advance(&mut self) {
        self.count = self.count.wrapping_add(1);
    }

    /// Moves back to the start.
    pub fn rewind(&mut self) {
        self.count = 0;
    }
}

/// An entry that the device publishes by writing its phase bit last.
pub trait Phased: zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable + Copy {
    /// The byte whose lowest bit is the phase.
    const PHASE_BYTE: usize;
}

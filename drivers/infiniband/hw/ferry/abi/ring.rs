// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Positions in rings whose entries carry a phase bit: the admin queues, the event queues and EFA's
//! CQs. EFA's work queues use these positions too, but not their phase: a send WQE's phase bit
//! starts at 0, and a receive descriptor has none.

/// A position in a ring whose number of entries is a power of two.
///
/// The ring starts out zeroed. The producer sets the *phase bit* of each entry to 1 in its first
/// pass over the ring, to 0 in the second, and so on. The consumer thus recognizes a new entry by
/// its phase bit being equal to [`Cursor::phase`], and needs no producer index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    /// The number of entries passed since the start. It does not wrap at the end of the ring.
    count: u64,
    depth: u64,
}

impl Cursor {
    /// Returns the start of a ring of `depth` entries, or `None` if that is not a power of two.
    pub fn new(depth: u32) -> Option<Self> {
        depth.is_power_of_two().then_some(Self {
            count: 0,
            depth: depth.into(),
        })
    }

    /// Returns the number of entries in the ring.
    pub fn depth(self) -> usize {
        self.depth as usize
    }

    /// Returns the index of the entry at this position, which is always less than the depth.
    pub fn index(self) -> usize {
        (self.count & (self.depth - 1)) as usize
    }

    /// Returns the phase bit of the present pass over the ring.
    pub fn phase(self) -> bool {
        self.count & self.depth == 0
    }

    /// Returns the number of entries passed since the start.
    pub fn count(self) -> u64 {
        self.count
    }

    /// Returns the low 16 bits of [`Self::count`], which is what the doorbell of the admin queue or
    /// of an EFA work queue carries.
    pub fn doorbell(self) -> u16 {
        self.count as u16
    }

    /// Returns the number of entries by which the value of a doorbell is ahead of this position.
    pub fn distance_to(self, doorbell: u16) -> usize {
        doorbell.wrapping_sub(self.doorbell()).into()
    }

    /// Moves to the next entry.
    pub fn advance(&mut self) {
        self.count = self.count.wrapping_add(1);
    }

    /// Moves back to the start of the first pass.
    pub fn rewind(&mut self) {
        self.count = 0;
    }
}

/// A ring entry that the device publishes by writing its phase bit last.
pub trait Phased: zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable + Copy {
    /// The offset of the byte whose lowest bit is the phase bit.
    const PHASE_BYTE: usize;
}

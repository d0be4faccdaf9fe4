// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The depth (number of entries) and the stride (entry size) of a RoCE queue's ring, and how they
//! follow from the sizes that a verb asks for.
//!
//! An entry's *count* is its sequence number: the number of entries that were written to the ring
//! before it, wrapping at 32 bits. Its *slot* is its index in the ring.

use super::header;
use crate::roce::io::{Cqe, RecvWqe, SendWqe, Sge, MAX_INLINE_DATA};
use core::mem::size_of;

/// The most entries that a ring can have.
pub const MAX_DEPTH: u32 = 1 << 22;

const CACHE_LINE: usize = 64;
/// Every stride is a multiple of this size.
const STRIDE_UNIT: u32 = 16;
/// [`RingLayout::for_recv_queue`] rounds the stride up to a multiple of this size.
const RECV_STRIDE_UNIT: usize = 32;
/// The stride of a send queue with the most inline data.
const MAX_STRIDE: u32 =
    (size_of::<SendWqe>() + MAX_INLINE_DATA).next_multiple_of(CACHE_LINE) as u32;

/// What each entry of a CQ holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CqeFormat {
    /// Only a [`Cqe`].
    Plain,
    /// A [`Cqe`], followed by the 64-bit value of the device's clock and padding.
    Timestamped,
}

impl CqeFormat {
    /// Returns the format of a CQ that has or does not have `timestamps`.
    pub fn new(timestamps: bool) -> Self {
        if timestamps {
            Self::Timestamped
        } else {
            Self::Plain
        }
    }

    /// Returns the size of an entry in bytes.
    pub fn stride(self) -> u32 {
        let cqe_size = size_of::<Cqe>() as u32;
        match self {
            Self::Plain => cqe_size,
            Self::Timestamped => 2 * cqe_size,
        }
    }
}

// The number in brackets is the structure's size in bytes.
layout! {
    /// The number and the size of a ring's entries. A depth of 0 means that there is no queue.
    RingLayout[8] {
        /// The number of entries, which is a power of two.
        depth: u32,
        /// The distance in bytes from one entry to the next, which is a multiple of 16.
        stride: u32,
    }
}

impl RingLayout {
    /// Returns the smallest layout with at least `entries` entries, if that is a valid one.
    fn with_capacity(entries: u32, stride: usize) -> Option<Self> {
        let layout = Self {
            depth: entries.max(1).checked_next_power_of_two()?,
            stride: stride.try_into().ok()?,
        };
        layout.is_valid().then_some(layout)
    }

    /// Returns the smallest send queue with these capacities, or `None` if they are too large.
    pub fn for_send_queue(max_wr: u32, max_sge: u32, max_inline_data: u32) -> Option<Self> {
        let sg_list_size = max_sge as usize * size_of::<Sge>();
        let wqe_size = size_of::<SendWqe>() + sg_list_size.max(max_inline_data as usize);
        Self::with_capacity(max_wr, wqe_size.next_multiple_of(CACHE_LINE))
    }

    /// Returns the smallest receive queue or SRQ with these capacities, or `None` if they are too
    /// large.
    pub fn for_recv_queue(max_wr: u32, max_sge: u32) -> Option<Self> {
        let wqe_size = size_of::<RecvWqe>() + max_sge as usize * size_of::<Sge>();
        Self::with_capacity(max_wr, wqe_size.next_multiple_of(RECV_STRIDE_UNIT))
    }

    /// Returns the smallest CQ with room for `cqe` entries, or `None` if that is too many.
    pub fn for_cq(cqe: u32, format: CqeFormat) -> Option<Self> {
        Self::with_capacity(cqe, format.stride() as usize)
    }

    /// Returns whether the device accepts a queue of this layout.
    pub fn is_valid(self) -> bool {
        self.depth.is_power_of_two()
            && self.depth <= MAX_DEPTH
            && (STRIDE_UNIT..=MAX_STRIDE).contains(&self.stride)
            && self.stride % STRIDE_UNIT == 0
    }

    /// Returns the bytes that are left for SGEs or inline data after the fixed part `W` of a WQE.
    #[inline]
    fn space_after<W>(self) -> usize {
        let space = (self.stride as usize).saturating_sub(size_of::<W>());
        space.min(MAX_INLINE_DATA)
    }

    /// Returns the most bytes of inline data that fit in a send WQE.
    #[inline]
    pub fn max_inline_data(self) -> u32 {
        self.space_after::<SendWqe>() as u32
    }

    /// Returns the most SGEs that fit in a send WQE.
    #[inline]
    pub fn max_send_sge(self) -> u32 {
        (self.space_after::<SendWqe>() / size_of::<Sge>()) as u32
    }

    /// Returns the most SGEs that fit in a receive WQE.
    #[inline]
    pub fn max_recv_sge(self) -> u32 {
        (self.space_after::<RecvWqe>() / size_of::<Sge>()) as u32
    }

    /// Returns the size in bytes of the queue with its header, rounded up so that another queue can
    /// follow it.
    pub fn queue_size(self) -> usize {
        if self.depth == 0 {
            return 0;
        }
        let ring_size = self.depth as usize * self.stride as usize;
        header::SIZE + ring_size.next_multiple_of(CACHE_LINE)
    }

    /// Returns the index in the ring of the entry with this `count`.
    #[inline]
    pub fn slot(self, count: u32) -> usize {
        (count & self.depth.wrapping_sub(1)) as usize
    }

    /// Returns the byte offset, from the start of the queue, of the entry with this `count`.
    #[inline]
    pub fn offset(self, count: u32) -> usize {
        header::SIZE + self.slot(count) * self.stride as usize
    }
}

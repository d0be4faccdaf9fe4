// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Polling and arming the ring of a CQ.
//!
//! A CQE's *count* is its sequence number: the number of CQEs that were written to the ring before
//! it, wrapping at 32 bits. Its *slot* is its index in the ring.

use super::{
    header,
    layout::{CqeFormat, RingLayout},
    write_words, Barrier, QueueMemory, WORD_SIZE,
};
use crate::roce::io::Cqe;
use core::mem::size_of;

const CQE_WORDS: usize = size_of::<Cqe>() / WORD_SIZE;
/// The [phase bit](crate::ring::Cursor) in the first 64-bit word of a CQE.
const PHASE: u64 = 1;

/// The consumer's position in a ring of CQEs.
#[derive(Clone, Copy, Debug)]
pub struct CompletionRing {
    layout: RingLayout,
    /// The count of the next CQE to read.
    count: u32,
    /// The value last written to [`header::ARM_NEXT_COMP`].
    arm_next_comp: u64,
    /// The value last written to [`header::ARM_SOLICITED`].
    arm_solicited: u64,
}

impl CompletionRing {
    /// Creates an empty CQ. `layout` must come from [`RingLayout::for_cq`].
    pub fn new(layout: RingLayout) -> Self {
        Self {
            layout,
            count: 0,
            arm_next_comp: 0,
            arm_solicited: 0,
        }
    }

    /// Returns the number of entries in the ring.
    #[inline]
    pub fn depth(&self) -> u32 {
        self.layout.depth
    }

    /// Returns whether each entry of the ring holds only a CQE, or a timestamp too.
    #[inline]
    pub fn format(&self) -> CqeFormat {
        CqeFormat::new(self.layout.stride as usize > size_of::<Cqe>())
    }

    /// Returns the phase bit that the device gives to the CQE with this `count`: 1 in the first
    /// pass over the ring, 0 in the second, and so on.
    #[inline]
    fn phase(&self, count: u32) -> u64 {
        (count & self.layout.depth == 0).into()
    }

    /// Returns the index of the first word of the CQE with this `count`.
    #[inline]
    fn word_index(&self, count: u32) -> usize {
        self.layout.offset(count) / WORD_SIZE
    }

    /// Reads the CQE with this `count`, if the device has written it.
    #[inline]
    fn read_cqe(&self, memory: &impl QueueMemory, count: u32) -> Option<Cqe> {
        let index = self.word_index(count);
        let first_word = memory.get(index);
        if first_word & PHASE != self.phase(count) {
            return None;
        }
        // The device writes the phase bit last, so the other words must be read after it.
        memory.barrier(Barrier::Read);
        let words: [u64; CQE_WORDS] = [
            first_word,
            memory.get(index + 1),
            memory.get(index + 2),
            memory.get(index + 3),
        ];
        Some(zerocopy::transmute!(words))
    }

    /// Returns whether there is a CQE to read.
    #[inline]
    pub fn has_cqe(&self, memory: &impl QueueMemory) -> bool {
        self.read_cqe(memory, self.count).is_some()
    }

    /// Reads the next CQE. The device does not reuse the CQE's slot until [`Self::release`].
    #[inline]
    pub fn next_cqe(&mut self, memory: &impl QueueMemory) -> Option<Cqe> {
        let cqe = self.read_cqe(memory, self.count)?;
        self.count = self.count.wrapping_add(1);
        Some(cqe)
    }

    /// Returns the timestamp of the CQE that has just been read, or 0 if the CQ has no timestamps.
    /// The CQE must not have been released.
    #[inline]
    pub fn timestamp(&self, memory: &impl QueueMemory) -> u64 {
        match self.format() {
            CqeFormat::Plain => 0,
            CqeFormat::Timestamped => {
                memory.get(self.word_index(self.count.wrapping_sub(1)) + CQE_WORDS)
            }
        }
    }

    /// Lets the device reuse the slots of the CQEs that have been read.
    #[inline]
    pub fn release(&self, memory: &impl QueueMemory) {
        memory.barrier(Barrier::Read);
        memory.set(header::COUNT, self.count.into());
    }

    /// Asks for an event at the next CQE or, with `solicited_only`, at the next solicited or failed
    /// one.
    #[inline]
    pub fn arm(&mut self, memory: &impl QueueMemory, solicited_only: bool) {
        if solicited_only {
            self.arm_solicited = self.arm_solicited.wrapping_add(1);
            memory.set(header::ARM_SOLICITED, self.arm_solicited);
        } else {
            self.arm_next_comp = self.arm_next_comp.wrapping_add(1);
            memory.set(header::ARM_NEXT_COMP, self.arm_next_comp);
        }
        // The device writes a CQE and then reads the arming words. With a full barrier on both
        // sides, either the device raises the event or the caller's next poll finds the CQE.
        memory.barrier(Barrier::Full);
    }

    /// Removes the unread CQEs for which `should_remove` returns `true`, and keeps the others in
    /// order. This removes the CQEs of a QP that is destroyed, or moved to the reset state.
    pub fn purge(
        &mut self,
        memory: &impl QueueMemory,
        mut should_remove: impl FnMut(&Cqe) -> bool,
    ) {
        let mut unread = 0;
        while unread < self.layout.depth {
            let count = self.count.wrapping_add(unread);
            if self.read_cqe(memory, count).is_none() {
                break;
            }
            unread += 1;
        }

        // The device may be appending CQEs, so the gaps are closed by moving the older CQEs toward
        // the newest, and the freed slots end up at the consumer's end.
        let mut removed = 0;
        for position in (0..unread).rev() {
            let count = self.count.wrapping_add(position);
            let cqe = self.read_cqe(memory, count).unwrap_or_default();
            if should_remove(&cqe) {
                removed += 1;
            } else if removed > 0 {
                self.move_cqe(memory, cqe, count, count.wrapping_add(removed));
            }
        }
        self.count = self.count.wrapping_add(removed);
        memory.barrier(Barrier::Write);
        self.release(memory);
    }

    /// Moves `cqe`, with its timestamp, from the count `from` to the count `to`.
    fn move_cqe(&self, memory: &impl QueueMemory, cqe: Cqe, from: u32, to: u32) {
        let mut words: [u64; CQE_WORDS] = zerocopy::transmute!(cqe);
        words[0] = (words[0] & !PHASE) | self.phase(to);
        write_words(memory, self.word_index(to), words);
        if self.format() == CqeFormat::Timestamped {
            let timestamp = memory.get(self.word_index(from) + CQE_WORDS);
            memory.set(self.word_index(to) + CQE_WORDS, timestamp);
        }
    }

    /// Prepares `new_memory` for a [`ResizeCq`](crate::roce::admin::ResizeCq), so that an armed CQ
    /// stays armed. Returns the ring to poll once that command has succeeded.
    pub fn prepare_resize(&self, new_memory: &impl QueueMemory, layout: RingLayout) -> Self {
        new_memory.set(header::ARM_NEXT_COMP, self.arm_next_comp);
        new_memory.set(header::ARM_SOLICITED, self.arm_solicited);
        Self {
            layout,
            count: 0,
            ..*self
        }
    }
}

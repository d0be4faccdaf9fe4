// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Posting to the ring of a send queue, a receive queue or an SRQ.
//!
//! A WQE's *count* is its sequence number: the number of WQEs that were written to the ring before
//! it, wrapping at 32 bits. Its *slot* is its index in the ring. To *retire* a WQE is to free its
//! slot, once its WR has completed. The *head* is where the next WQE is written.

use super::{header, layout::RingLayout, write_words, Barrier, QueueMemory, WORD_SIZE};
use crate::{
    admin::QpState,
    roce::io::{RecvWqe, SendWqe, Sge}, //
};
use core::mem::size_of;

const SGE_WORDS: usize = size_of::<Sge>() / WORD_SIZE;
const SEND_WQE_WORDS: usize = size_of::<SendWqe>() / WORD_SIZE;
const RECV_WQE_WORDS: usize = size_of::<RecvWqe>() / WORD_SIZE;

/// A WQE that [`WorkRing::retire_oldest`] has taken off the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetiredWqe {
    /// The index that the WQE had in the ring.
    pub slot: usize,
    /// The WQE is a send WQE that the device has carried out successfully.
    pub succeeded: bool,
}

/// The producer's position in a ring of WQEs.
///
/// Posting takes three steps: write a WQE at the [head](Self::head), [`advance`](Self::advance) the
/// head past it, and [`publish`](Self::publish) the new head to the device. One publication can
/// cover several WQEs.
#[derive(Clone, Copy, Debug)]
pub struct WorkRing {
    /// The index of the first 64-bit word of the queue's header.
    base: usize,
    layout: RingLayout,
    /// The count that the next WQE will have.
    head: u32,
    /// The count of the oldest WQE that has not been retired.
    tail: u32,
}

impl WorkRing {
    /// Creates an empty queue that starts `offset` bytes into its memory. `layout` must be valid.
    pub fn new(offset: usize, layout: RingLayout) -> Self {
        Self {
            base: offset / WORD_SIZE,
            layout,
            head: 0,
            tail: 0,
        }
    }

    /// Returns the depth and the stride (entry size) of the ring.
    #[inline]
    pub fn layout(&self) -> RingLayout {
        self.layout
    }

    /// Returns the count that the next WQE will have.
    #[inline]
    pub fn head(&self) -> u32 {
        self.head
    }

    /// Returns the number of WQEs that have not been retired.
    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    /// Returns whether a QP's queue has no room for another WQE.
    ///
    /// This does not apply to an SRQ, whose WQEs are never retired. An SRQ is full when its
    /// [`TagTable`](crate::tag_table::TagTable) is.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.outstanding() >= self.layout.depth
    }

    /// Returns the index of the word that is `offset` bytes into the WQE with this `count`.
    #[inline]
    fn word_index(&self, count: u32, offset: usize) -> usize {
        self.base + (self.layout.offset(count) + offset) / WORD_SIZE
    }

    /// Writes SGEs behind the fixed part `W` of the WQE at the head. Returns their number, or
    /// `None` if there are more than `max_sge`.
    #[inline]
    fn write_sges_after<W>(
        &self,
        memory: &impl QueueMemory,
        sg_list: impl ExactSizeIterator<Item = Sge>,
        max_sge: u32,
    ) -> Option<u16> {
        let num_sge = sg_list.len();
        if num_sge > max_sge as usize {
            return None;
        }
        let first_word = self.word_index(self.head, size_of::<W>());
        // `take` keeps the writes within the WQE even if the iterator has misreported its length.
        for (index, sge) in sg_list.enumerate().take(num_sge) {
            let words: [u64; SGE_WORDS] = zerocopy::transmute!(sge);
            write_words(memory, first_word + index * SGE_WORDS, words);
        }
        Some(num_sge as u16)
    }

    /// Writes the SGEs of the send WQE at the head. Returns their number, or `None` if they do not
    /// fit.
    #[inline]
    pub fn write_sg_list(
        &self,
        memory: &impl QueueMemory,
        sg_list: impl ExactSizeIterator<Item = Sge>,
    ) -> Option<u16> {
        self.write_sges_after::<SendWqe>(memory, sg_list, self.layout.max_send_sge())
    }

    /// Writes the concatenation of `buffers` as the inline data of the send WQE at the head.
    /// Returns the data's length, or `None` if the data does not fit.
    #[inline]
    pub fn write_inline_data<'a>(
        &self,
        memory: &impl QueueMemory,
        buffers: impl Iterator<Item = &'a [u8]>,
    ) -> Option<u16> {
        let max_inline_data = self.layout.max_inline_data() as usize;
        let first_word = self.word_index(self.head, size_of::<SendWqe>());
        let mut length = 0;
        // The queue is written in whole words, so this collects the bytes of an incomplete one.
        let mut partial_word = 0;
        for mut buffer in buffers {
            if buffer.len() > max_inline_data - length {
                return None;
            }
            while let Some((&byte, after_byte)) = buffer.split_first() {
                let word_index = first_word + length / WORD_SIZE;
                let byte_in_word = length % WORD_SIZE;
                if byte_in_word == 0 {
                    if let Some((word, after_word)) = buffer.split_first_chunk() {
                        memory.set(word_index, u64::from_le_bytes(*word));
                        length += WORD_SIZE;
                        buffer = after_word;
                        continue;
                    }
                    partial_word = 0;
                }
                partial_word |= u64::from(byte) << (8 * byte_in_word);
                memory.set(word_index, partial_word);
                length += 1;
                buffer = after_byte;
            }
        }
        Some(length as u16)
    }

    /// Writes the fixed part of the send WQE at the head.
    #[inline]
    pub fn write_send_wqe(&self, memory: &impl QueueMemory, wqe: SendWqe) {
        let words: [u64; SEND_WQE_WORDS] = zerocopy::transmute!(wqe);
        write_words(memory, self.word_index(self.head, 0), words);
    }

    /// Writes a whole receive WQE at the head, or returns `None` if its SGEs do not fit.
    ///
    /// The CQE repeats `tag`. On a QP's own receive queue, `tag` must be the WQE's count.
    #[inline]
    pub fn write_recv_wqe(
        &self,
        memory: &impl QueueMemory,
        tag: u32,
        sg_list: impl ExactSizeIterator<Item = Sge>,
    ) -> Option<()> {
        let max_sge = self.layout.max_recv_sge();
        let num_sge = self.write_sges_after::<RecvWqe>(memory, sg_list, max_sge)?;
        let wqe = RecvWqe {
            tag,
            num_sge: num_sge.into(),
            reserved: 0,
        };
        let words: [u64; RECV_WQE_WORDS] = zerocopy::transmute!(wqe);
        write_words(memory, self.word_index(self.head, 0), words);
        Some(())
    }

    /// Moves the head past the WQE that has been written.
    #[inline]
    pub fn advance(&mut self) {
        self.head = self.head.wrapping_add(1);
    }

    /// Moves the head back to the count `head`, which discards the WQEs from there on. Those WQEs
    /// must not have been published.
    pub fn rewind_to(&mut self, head: u32) {
        self.head = head;
    }

    /// Hands the WQEs before the head to the device. Returns whether the doorbell must be rung.
    #[inline]
    pub fn publish(&self, memory: &impl QueueMemory) -> bool {
        memory.barrier(Barrier::Write);
        memory.set(self.base + header::COUNT, self.head.into());
        // When the device stops polling, it clears `DEVICE_POLLING` and then reads `COUNT` once
        // more. With a full barrier on both sides, at least one side sees the other's store.
        memory.barrier(Barrier::Full);
        memory.get(self.base + header::DEVICE_POLLING) == 0
    }

    /// Frees the slots of the WQE with this `count` and of all before it, and returns that WQE's
    /// slot. Returns `None` if the WQE is not outstanding, as after a reset of the QP.
    #[inline]
    pub fn retire(&mut self, count: u32) -> Option<usize> {
        if count.wrapping_sub(self.tail) >= self.outstanding() {
            return None;
        }
        self.tail = count.wrapping_add(1);
        Some(self.layout.slot(count))
    }

    /// Retires the oldest outstanding WQE, although no CQE has named it. Software uses this to
    /// flush the queue's WRs itself.
    pub fn retire_oldest(&mut self, memory: &impl QueueMemory) -> Option<RetiredWqe> {
        let first_not_succeeded = memory.get(self.base + header::SUCCEEDED) as u32;
        // `successes` is the number of outstanding WQEs that have succeeded. If it exceeds the
        // number of outstanding WQEs, the header's word is stale or corrupt, and proves no success.
        let successes = first_not_succeeded.wrapping_sub(self.tail);
        let succeeded = (1..=self.outstanding()).contains(&successes);
        let slot = self.retire(self.tail)?;
        Some(RetiredWqe { slot, succeeded })
    }

    /// Discards all outstanding WQEs, after the QP has entered the reset state.
    pub fn reset(&mut self, memory: &impl QueueMemory) {
        self.tail = self.head;
        // When the QP leaves the reset state, the device starts at the published count. So
        // publishing the head makes the device skip the discarded WQEs too.
        self.publish(memory);
    }

    /// Returns the state of the QP, as the device last wrote it to the header.
    #[inline]
    pub fn qp_state(&self, memory: &impl QueueMemory) -> Option<QpState> {
        QpState::from_raw(memory.get(self.base + header::QP_STATE) as u32)
    }

    /// Copies an SRQ to a ring of `depth` entries at the start of `new_memory`, and returns that
    /// ring. Each WQE keeps its count.
    pub fn copy_to(
        &self,
        memory: &impl QueueMemory,
        new_memory: &impl QueueMemory,
        depth: u32,
    ) -> Self {
        let new_ring = Self {
            base: 0,
            layout: RingLayout {
                depth,
                stride: self.layout.stride,
            },
            ..*self
        };
        // Software does not know which WQEs the device has consumed, so it copies the whole ring.
        for age in 1..=self.layout.depth.min(depth) {
            let count = self.head.wrapping_sub(age);
            let source = self.word_index(count, 0);
            let destination = new_ring.word_index(count, 0);
            for word in 0..self.layout.stride as usize / WORD_SIZE {
                new_memory.set(destination + word, memory.get(source + word));
            }
        }
        new_ring.publish(new_memory);
        new_ring
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Software's side of the RoCE device's queues. The driver uses this module for kernel clients, and
//! the libibverbs provider `libferry` for processes.
//!
//! A queue lies in system RAM, and consists of a [`header`] followed by a ring of WQEs or CQEs. An
//! admin command refers to that memory by a [`CtrlBuffInfo`](crate::admin::CtrlBuffInfo), which is
//! either the queue's only page or a [page list](crate::page_list).
//!
//! An entry's *count* is its sequence number: the number of entries that were written to the ring
//! before it. Counts wrap at 32 bits, and continue across a reset of the QP. An entry's *slot* is
//! its index in the ring.

mod completion;
mod layout;
mod work;

pub use completion::CompletionRing;
pub use layout::{CqeFormat, RingLayout, MAX_DEPTH};
pub use work::{RetiredWqe, WorkRing};

/// The size of a queue's pages, whatever the kernel's page size is.
pub const PAGE_SIZE: usize = 4096;

/// The size of the words in which [`QueueMemory`] is accessed.
const WORD_SIZE: usize = core::mem::size_of::<u64>();

/// The header of a queue, as indices of 64-bit words. Software writes only to the first cache line
/// (words 0 to 7), and the device only to the second (words 8 to 15).
pub mod header {
    /// Written by software: the number of WQEs posted, or of CQEs polled.
    pub const COUNT: usize = 0;
    /// Software changes this word to ask for an event at the CQ's next CQE. The CQ is armed while
    /// the word differs from its value at the CQ's last event.
    pub const ARM_NEXT_COMP: usize = 1;
    /// Software changes this word to ask for an event at the CQ's next solicited or failed CQE.
    pub const ARM_SOLICITED: usize = 2;
    /// Written by the device: not 0 while it polls [`COUNT`], so that a post needs no doorbell.
    pub const DEVICE_POLLING: usize = 8;
    /// Written by the device: the [`QpState`](crate::admin::QpState) of the queue's QP.
    pub const QP_STATE: usize = 9;
    /// Written by the device: the count of the first send WQE that has not succeeded. When software
    /// flushes the queue itself, this tells it which unsignaled WRs need no completion.
    pub const SUCCEEDED: usize = 10;
    /// The size of the header in bytes.
    pub const SIZE: usize = 128;
}

/// A memory barrier between software's accesses to a queue, as the device observes them.
#[derive(Clone, Copy)]
pub enum Barrier {
    /// Orders earlier loads before later loads. `CompletionRing::release` also relies on it to
    /// order them before later stores, as an acquire fence does.
    Read,
    /// Orders earlier stores before later stores.
    Write,
    /// Orders all earlier accesses before all later ones.
    Full,
}

/// The memory of a queue, as 64-bit words that the device can change at any time.
///
/// [`WorkRing`] and [`CompletionRing`] access only the [`RingLayout::queue_size`] bytes of the
/// layout that they were created with, whatever the device writes.
pub trait QueueMemory {
    /// Reads the word with the index `word`.
    fn get(&self, word: usize) -> u64;
    /// Writes the word with the index `word`.
    fn set(&self, word: usize, value: u64);
    /// Issues a memory barrier.
    fn barrier(&self, barrier: Barrier);
}

/// Writes consecutive words, starting at the index `first`.
#[inline]
fn write_words<const N: usize>(memory: &impl QueueMemory, first: usize, words: [u64; N]) {
    for (index, word) in words.into_iter().enumerate() {
        memory.set(first + index, word);
    }
}

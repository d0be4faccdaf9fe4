// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The RoCE device's queues, as software works them. The kernel and `libferry` both use this.
//!
//! A queue is a header and then a ring, in pages of the host. Its counts run on for ever and wrap
//! at 32 bits, also through a reset of the QP.
//!
//! A command names those pages by a [`Buffer`](crate::admin::Buffer): the only page itself,
//! or a [list](crate::page_list) as the submission's flags say.
//!
//! The layouts follow `Documentation/reference/roce-device.rst`.

use super::io::{Cqe, RecvDescriptor, SendDescriptor, Sge, MAX_INLINE};
use crate::admin::QpState;
use core::mem::size_of;

/// The size of a queue's pages, whatever the kernel's.
pub const PAGE_SIZE: usize = 4096;
/// The deepest ring that a [`Shape`] can have.
pub const MAX_DEPTH: u32 = 1 << 22;
const WORD: usize = size_of::<u64>();
const MAX_STRIDE: u32 = (size_of::<SendDescriptor>() + MAX_INLINE).next_multiple_of(64) as u32;

/// A queue's header, as the numbers of its 64-bit words. Each side writes its own cache line.
pub mod header {
    /// By software: the descriptors posted, or the completions read.
    pub const COUNT: usize = 0;
    /// By software: it changes this to ask for an event at the next completion.
    pub const ARM_ANY: usize = 1;
    /// By software: likewise for the next solicited or failed one.
    pub const ARM_SOLICITED: usize = 2;
    /// By the device: not 0 while it needs no doorbell to notice a post.
    pub const WATCHED: usize = 8;
    /// By the device: the QP's state.
    pub const STATE: usize = 9;
    /// By the device: the count of send requests before the first that has not succeeded.
    pub const SUCCEEDED: usize = 10;
    /// The header's size in bytes.
    pub const SIZE: usize = 128;
}

/// An ordering of accesses that the device must see.
#[derive(Clone, Copy)]
pub enum Barrier {
    /// Earlier loads come before later ones.
    Read,
    /// Earlier stores come before later ones.
    Write,
    /// Earlier accesses come before later ones, stores before loads too.
    Full,
}

/// A queue's pages, as 64-bit words that the device can change at any time.
///
/// The types here stay within the [bytes](Shape::bytes) of the shape that they were made with.
pub trait Memory {
    /// Reads a word.
    fn get(&self, word: usize) -> u64;
    /// Writes a word.
    fn set(&self, word: usize, value: u64);
    /// Orders accesses.
    fn barrier(&self, barrier: Barrier);
}

#[inline]
fn store<const N: usize>(memory: &impl Memory, first: usize, words: [u64; N]) {
    for (index, word) in words.into_iter().enumerate() {
        memory.set(first + index, word);
    }
}

layout! {
    /// The size of a ring. A depth of 0 stands for no queue at all.
    Shape[8] {
        /// The number of entries: a power of two.
        depth: u32,
        /// The bytes from one entry to the next: a multiple of 16.
        stride: u32,
    }
}

impl Shape {
    fn fitting(entries: u32, stride: usize) -> Option<Self> {
        let shape = Self {
            depth: entries.max(1).checked_next_power_of_two()?,
            stride: stride.try_into().ok()?,
        };
        shape.is_valid().then_some(shape)
    }

    /// The smallest send queue for so many requests, each of so many buffers or inline bytes.
    pub fn for_sends(requests: u32, buffers: u32, inline: u32) -> Option<Self> {
        let body = (buffers as usize * size_of::<Sge>()).max(inline as usize);
        Self::fitting(
            requests,
            (size_of::<SendDescriptor>() + body).next_multiple_of(64),
        )
    }

    /// The smallest receive queue for so many receives, each of so many buffers.
    pub fn for_receives(requests: u32, buffers: u32) -> Option<Self> {
        let size = size_of::<RecvDescriptor>() + buffers as usize * size_of::<Sge>();
        Self::fitting(requests, size.next_multiple_of(32))
    }

    /// The stride of a completion queue.
    pub fn completion_stride(timestamps: bool) -> u32 {
        (size_of::<Cqe>() as u32) << u32::from(timestamps)
    }

    /// The smallest completion queue for so many entries.
    pub fn for_completions(entries: u32, timestamps: bool) -> Option<Self> {
        Self::fitting(entries, Self::completion_stride(timestamps) as usize)
    }

    /// Whether a queue can have this shape.
    pub fn is_valid(self) -> bool {
        self.depth.is_power_of_two()
            && self.depth <= MAX_DEPTH
            && (16..=MAX_STRIDE).contains(&self.stride)
            && self.stride % 16 == 0
    }

    #[inline]
    fn room_after<T>(self) -> usize {
        (self.stride as usize)
            .saturating_sub(size_of::<T>())
            .min(MAX_INLINE)
    }

    /// The inline bytes that a send request can have.
    #[inline]
    pub fn inline(self) -> u32 {
        self.room_after::<SendDescriptor>() as u32
    }

    /// The buffers that a send request can have.
    #[inline]
    pub fn send_buffers(self) -> u32 {
        self.inline() / size_of::<Sge>() as u32
    }

    /// The buffers that a receive can have.
    #[inline]
    pub fn recv_buffers(self) -> u32 {
        (self.room_after::<RecvDescriptor>() / size_of::<Sge>()) as u32
    }

    /// The queue's size with its header, up to where the next one can start.
    pub fn bytes(self) -> usize {
        match self.depth {
            0 => 0,
            depth => header::SIZE + (depth as usize * self.stride as usize).next_multiple_of(64),
        }
    }

    /// The place in the ring of the entry with this count.
    #[inline]
    pub fn slot(self, count: u32) -> usize {
        (count & self.depth.wrapping_sub(1)) as usize
    }

    /// Where in the queue that entry starts, in bytes.
    #[inline]
    pub fn offset(self, count: u32) -> usize {
        header::SIZE + self.slot(count) * self.stride as usize
    }
}

/// The poster's side of a send queue or a receive queue.
///
/// A request is written at [`Self::head`], taken by [`Self::advance`], and given to the device,
/// with all before it, by [`Self::publish`].
#[derive(Clone, Copy, Debug)]
pub struct WorkRing {
    /// The header's first word.
    base: usize,
    shape: Shape,
    head: u32,
    tail: u32,
}

impl WorkRing {
    /// An empty queue of a valid `shape`, `offset` bytes into its memory.
    pub fn new(offset: usize, shape: Shape) -> Self {
        Self {
            base: offset / WORD,
            shape,
            head: 0,
            tail: 0,
        }
    }

    /// The ring's size.
    #[inline]
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The count of the next request.
    #[inline]
    pub fn head(&self) -> u32 {
        self.head
    }

    /// The number of requests that have not been retired.
    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    /// Whether there is no room for a request. Not for a shared queue, whose tags decide that.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.outstanding() >= self.shape.depth
    }

    #[inline]
    fn word(&self, count: u32, offset: usize) -> usize {
        self.base + (self.shape.offset(count) + offset) / WORD
    }

    #[inline]
    fn put_list<T>(
        &self,
        memory: &impl Memory,
        buffers: impl ExactSizeIterator<Item = Sge>,
    ) -> Option<u16> {
        let count = buffers.len();
        if count > self.shape.room_after::<T>() / size_of::<Sge>() {
            return None;
        }
        let first = self.word(self.head, size_of::<T>());
        for (index, buffer) in buffers.enumerate().take(count) {
            store::<2>(memory, first + 2 * index, zerocopy::transmute!(buffer));
        }
        Some(count as u16)
    }

    /// Writes the next send request's buffers. Returns their number, if they fit.
    #[inline]
    pub fn put_buffers(
        &self,
        memory: &impl Memory,
        buffers: impl ExactSizeIterator<Item = Sge>,
    ) -> Option<u16> {
        self.put_list::<SendDescriptor>(memory, buffers)
    }

    /// Writes the next send request's inline bytes. Returns their number, if they fit.
    #[inline]
    pub fn put_inline<'a>(
        &self,
        memory: &impl Memory,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Option<u16> {
        let room = self.shape.inline() as usize;
        let first = self.word(self.head, size_of::<SendDescriptor>());
        let (mut length, mut partial) = (0, 0);
        for mut piece in pieces {
            if piece.len() > room - length {
                return None;
            }
            while let Some((&byte, rest)) = piece.split_first() {
                match piece.split_first_chunk().filter(|_| length % WORD == 0) {
                    Some((word, rest)) => {
                        memory.set(first + length / WORD, u64::from_le_bytes(*word));
                        (length, piece) = (length + WORD, rest);
                    }
                    None => {
                        let kept = if length % WORD == 0 { 0 } else { partial };
                        partial = kept | (u64::from(byte) << (8 * (length % WORD)));
                        memory.set(first + length / WORD, partial);
                        (length, piece) = (length + 1, rest);
                    }
                }
            }
        }
        Some(length as u16)
    }

    /// Writes the start of the next send request.
    #[inline]
    pub fn put_send(&self, memory: &impl Memory, descriptor: SendDescriptor) {
        store::<6>(
            memory,
            self.word(self.head, 0),
            zerocopy::transmute!(descriptor),
        );
    }

    /// Writes the next receive, if its buffers fit. On a QP's own queue `tag` is its count.
    #[inline]
    pub fn put_receive(
        &self,
        memory: &impl Memory,
        tag: u32,
        buffers: impl ExactSizeIterator<Item = Sge>,
    ) -> Option<()> {
        let count = self.put_list::<RecvDescriptor>(memory, buffers)?.into();
        let descriptor = RecvDescriptor {
            tag,
            count,
            reserved: 0,
        };
        store::<2>(
            memory,
            self.word(self.head, 0),
            zerocopy::transmute!(descriptor),
        );
        Some(())
    }

    /// Takes the request that has been written.
    #[inline]
    pub fn advance(&mut self) {
        self.head = self.head.wrapping_add(1);
    }

    /// Drops the requests from `head` on, which must not have been published.
    pub fn retract(&mut self, head: u32) {
        self.head = head;
    }

    /// Gives the requests to the device, and says whether it wants the doorbell rung.
    #[inline]
    pub fn publish(&self, memory: &impl Memory) -> bool {
        memory.barrier(Barrier::Write);
        memory.set(self.base + header::COUNT, self.head.into());
        // The device clears its word and then reads the count, so one of us sees the other's store.
        memory.barrier(Barrier::Full);
        memory.get(self.base + header::WATCHED) == 0
    }

    /// Ends the request with this count and all before it, and returns its slot. `None` if it is
    /// not outstanding, as after a reset.
    #[inline]
    pub fn retire(&mut self, count: u32) -> Option<usize> {
        (count.wrapping_sub(self.tail) < self.outstanding()).then(|| {
            self.tail = count.wrapping_add(1);
            self.shape.slot(count)
        })
    }

    /// Ends the oldest request. Returns its slot, and whether it is a send that has succeeded.
    pub fn retire_oldest(&mut self, memory: &impl Memory) -> Option<(usize, bool)> {
        let succeeded = memory.get(self.base + header::SUCCEEDED) as u32;
        let done = (1..=self.outstanding()).contains(&succeeded.wrapping_sub(self.tail));
        Some((self.retire(self.tail)?, done))
    }

    /// Forgets all requests, once the QP has been reset.
    pub fn forget(&mut self, memory: &impl Memory) {
        self.tail = self.head;
        self.publish(memory);
    }

    /// The QP's state, as the device last wrote it.
    #[inline]
    pub fn state(&self, memory: &impl Memory) -> Option<QpState> {
        QpState::from_raw(memory.get(self.base + header::STATE) as u32)
    }

    /// Copies a shared queue to a ring of `depth` entries in `new`, and returns that ring.
    pub fn copy_to(&self, memory: &impl Memory, new: &impl Memory, depth: u32) -> Self {
        let copy = Self {
            base: 0,
            shape: Shape {
                depth,
                ..self.shape
            },
            ..*self
        };
        for back in 1..=self.shape.depth.min(depth) {
            let count = self.head.wrapping_sub(back);
            let (from, to) = (self.word(count, 0), copy.word(count, 0));
            for word in 0..self.shape.stride as usize / WORD {
                new.set(to + word, memory.get(from + word));
            }
        }
        copy.publish(new);
        copy
    }
}

/// The reader's side of a completion queue.
#[derive(Clone, Copy, Debug)]
pub struct CompletionRing {
    shape: Shape,
    count: u32,
    arms: [u64; 2],
}

impl CompletionRing {
    const WORDS: usize = size_of::<Cqe>() / WORD;

    /// An empty queue of a shape from [`Shape::for_completions`].
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            count: 0,
            arms: [0; 2],
        }
    }

    /// The number of entries.
    #[inline]
    pub fn depth(&self) -> u32 {
        self.shape.depth
    }

    #[inline]
    fn phase(&self, count: u32) -> u64 {
        (count & self.shape.depth == 0).into()
    }

    #[inline]
    fn entry(&self, memory: &impl Memory, count: u32) -> Option<Cqe> {
        let first = self.shape.offset(count) / WORD;
        let head = memory.get(first);
        if head & 1 != self.phase(count) {
            return None;
        }
        // The device writes the phase last.
        memory.barrier(Barrier::Read);
        let words: [u64; Self::WORDS] = [
            head,
            memory.get(first + 1),
            memory.get(first + 2),
            memory.get(first + 3),
        ];
        Some(zerocopy::transmute!(words))
    }

    /// Whether there is an entry to read.
    #[inline]
    pub fn has_entry(&self, memory: &impl Memory) -> bool {
        self.entry(memory, self.count).is_some()
    }

    /// Reads the next entry. Its place stays taken until [`Self::release`].
    #[inline]
    pub fn take(&mut self, memory: &impl Memory) -> Option<Cqe> {
        let entry = self.entry(memory, self.count)?;
        self.count = self.count.wrapping_add(1);
        Some(entry)
    }

    /// Whether its entries have timestamps.
    #[inline]
    pub fn has_timestamps(&self) -> bool {
        self.shape.stride as usize > size_of::<Cqe>()
    }

    /// The word that holds an entry's timestamp, if there is one.
    #[inline]
    fn timestamp_word(&self, count: u32) -> Option<usize> {
        self.has_timestamps()
            .then(|| self.shape.offset(count) / WORD + Self::WORDS)
    }

    /// The timestamp of the entry that has just been read and is not released, or 0.
    #[inline]
    pub fn timestamp(&self, memory: &impl Memory) -> u64 {
        self.timestamp_word(self.count.wrapping_sub(1))
            .map_or(0, |word| memory.get(word))
    }

    /// Gives the device back the places of the entries that have been read.
    #[inline]
    pub fn release(&self, memory: &impl Memory) {
        memory.barrier(Barrier::Read);
        memory.set(header::COUNT, self.count.into());
    }

    /// Asks for an event at the next completion, or at the next solicited or failed one.
    #[inline]
    pub fn arm(&mut self, memory: &impl Memory, solicited_only: bool) {
        let arm = &mut self.arms[usize::from(solicited_only)];
        *arm = arm.wrapping_add(1);
        memory.set(header::ARM_ANY + usize::from(solicited_only), *arm);
        // The device writes an entry and then reads this, so an event comes or a poll finds it.
        memory.barrier(Barrier::Full);
    }

    /// Removes the unread entries that `discard` picks, and keeps the rest in order.
    pub fn purge(&mut self, memory: &impl Memory, mut discard: impl FnMut(&Cqe) -> bool) {
        let at = |ahead: u32| self.count.wrapping_add(ahead);
        let unread = (0..self.shape.depth)
            .take_while(|&ahead| self.entry(memory, at(ahead)).is_some())
            .count() as u32;
        let mut removed = 0;
        for ahead in (0..unread).rev() {
            let entry = self.entry(memory, at(ahead)).unwrap_or_default();
            if discard(&entry) {
                removed += 1;
            } else if removed > 0 {
                let place = at(ahead + removed);
                let mut words: [u64; Self::WORDS] = zerocopy::transmute!(entry);
                words[0] = (words[0] & !1) | self.phase(place);
                store(memory, self.shape.offset(place) / WORD, words);
                if let Some((from, to)) = self
                    .timestamp_word(at(ahead))
                    .zip(self.timestamp_word(place))
                {
                    memory.set(to, memory.get(from));
                }
            }
        }
        self.count = at(removed);
        memory.barrier(Barrier::Write);
        self.release(memory);
    }

    /// Prepares `new` for a resize, and returns the ring to read once the device has moved there.
    pub fn successor(&self, new: &impl Memory, shape: Shape) -> Self {
        store(new, header::ARM_ANY, self.arms);
        Self {
            shape,
            count: 0,
            ..*self
        }
    }
}

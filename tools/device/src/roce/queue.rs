// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A queue in guest memory, from the device's side.

use super::failure::Failure;
use crate::{
    error::{AdminError, check_value},
    memory::{DmaFault, GuestMemory},
    nic::{Nic, pages},
};
use ferry_abi::{
    Field,
    admin::{AqEntry, CtrlBuffInfo},
    roce::queue::{PAGE_SIZE, RingLayout, header},
};
use std::sync::Arc;

/// In the number of a QP or an SRQ: its place in its table.
pub(super) const INDEX: Field = Field::new(15, 0);

/// The number of a QP or an SRQ. Its top byte tells it from earlier ones in the same place, and is
/// neither 0 nor 0xff, so that it is none of the numbers that have a meaning.
pub(super) fn number_of(crate::table::SlotId { index, generation }: crate::table::SlotId) -> u32 {
    ((generation % 254 + 1) << 16) | index
}

pub(super) struct Queue {
    pages: Arc<[u64]>,
    /// Where in them the header is.
    base: usize,
    pub(super) shape: RingLayout,
    /// The descriptors that have been taken, or the completions that have been written.
    pub(super) count: u32,
    /// The descriptors that the checker has been shown.
    pub(super) seen: u32,
}

impl Queue {
    /// `pages` must hold all of `shape` from `base` on.
    pub(super) fn new(pages: Arc<[u64]>, base: usize, shape: RingLayout) -> Self {
        Self {
            pages,
            base,
            shape,
            count: 0,
            seen: 0,
        }
    }

    fn address(&self, offset: usize) -> u64 {
        let offset = self.base + offset;
        self.pages[offset / PAGE_SIZE] + (offset % PAGE_SIZE) as u64
    }

    /// Where the entry with this count starts. A completion lies in one page.
    pub(super) fn entry(&self, count: u32) -> u64 {
        self.address(self.shape.offset(count))
    }

    /// Reads a word of the [`header`].
    pub(super) fn get(&self, memory: &GuestMemory, word: usize) -> Result<u32, DmaFault> {
        memory.load(self.address(word * size_of::<u64>()))
    }

    /// Writes a word of the header. A failure is counted, and the next read reports it.
    pub(super) fn set(&self, memory: &GuestMemory, word: usize, value: u32) {
        let _ = memory.store(self.address(word * size_of::<u64>()), value);
    }

    /// The descriptors that are posted and have not been taken.
    pub(super) fn posted(&self, memory: &GuestMemory) -> Result<u32, Failure> {
        Some(self.get(memory, header::COUNT)?.wrapping_sub(self.count))
            .filter(|&posted| posted <= self.shape.depth)
            .ok_or(Failure::Malformed("its queue's count overruns the ring"))
    }

    /// Goes on from `count`, as a new queue would.
    pub(super) fn restart(&mut self, count: u32) {
        (self.count, self.seen) = (count, count);
    }

    /// The count of a posted descriptor that this has not given yet.
    pub(super) fn next_unseen(&mut self, memory: &GuestMemory) -> Option<u32> {
        let (posted, ahead) = (
            self.posted(memory).ok()?,
            self.seen.wrapping_sub(self.count),
        );
        let ahead =
            Some(if ahead <= self.shape.depth { ahead } else { 0 }).filter(|&it| it < posted)?;
        self.seen = self.count.wrapping_add(ahead + 1);
        Some(self.count.wrapping_add(ahead))
    }

    /// Reads from `skip` bytes into the descriptor with this count. The range must lie within the stride.
    pub(super) fn read(
        &self,
        memory: &GuestMemory,
        (count, skip): (u32, usize),
        mut bytes: &mut [u8],
    ) -> Result<(), DmaFault> {
        let mut offset = self.shape.offset(count) + skip;
        while !bytes.is_empty() {
            let room = PAGE_SIZE - (self.base + offset) % PAGE_SIZE;
            let (now, later) = bytes.split_at_mut(room.min(bytes.len()));
            memory.read(self.address(offset), now)?;
            (offset, bytes) = (offset + now.len(), later);
        }
        Ok(())
    }

    pub(super) fn advance(&mut self) {
        self.count = self.count.wrapping_add(1);
    }
}

/// Checks a shape whose entries start with a `T`, and of which there may be `most`.
pub(super) fn check_shape<T>(shape: RingLayout, most: u32) -> Result<(), AdminError> {
    check_value(
        "a ring's depth",
        shape.depth,
        shape.depth.is_power_of_two() && shape.depth <= most,
    )?;
    let valid = shape.is_valid() && shape.stride as usize >= size_of::<T>();
    check_value("a ring's stride", shape.stride, valid)
}

/// The pages of all queues, which have a budget of their own.
#[derive(Default)]
pub(super) struct QueuePages(usize);

impl QueuePages {
    /// Reads the pages that hold `bytes` of queues. The caller counts them once it keeps them.
    pub(super) fn read(
        &self,
        memory: CtrlBuffInfo,
        flags: u8,
        bytes: usize,
        nic: &Nic,
    ) -> Result<Arc<[u64]>, AdminError> {
        let count = bytes.div_ceil(PAGE_SIZE);
        if self.0 + count > nic.config.page_budget as usize {
            return Err(AdminError::Exhausted("room in the page budget of queues"));
        }
        let only = [memory.address.get()];
        let inline = (flags & AqEntry::CTRL_DATA == 0).then_some(&only[..]);
        Ok(pages::read(
            &nic.host.memory,
            inline,
            memory,
            flags,
            count,
            PAGE_SIZE.ilog2(),
        )?
        .into())
    }

    /// Adds a queue's pages, or takes them away.
    pub(super) fn count(&mut self, queue: &Queue, change: i32) {
        self.0 = self
            .0
            .wrapping_add_signed(queue.pages.len() as isize * change as isize);
    }

    pub(super) fn total(&self) -> usize {
        self.0
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The storage of a queue's outstanding work requests (WRs), and the format of their tokens.
//!
//! A *token* is the number that a driver gets in place of a kernel client's `wr_id`, and hands back
//! in the WR's completion. A token finds its entry in constant time. The entries are also linked in
//! the order of posting, because a completion can imply that earlier WRs have completed.
//!
//! | Bits of a token | Content |
//! |---|---|
//! | 0 to 23 | The index of the entry |
//! | 24 | Set for a receive |
//! | 25 to 62 | A serial number, which tells the successive users of an entry apart |
//! | 63 | Always set, so that no token is 0 |
//!
//! A *running post* is a call of a post verb that has not returned. The driver still borrows that
//! call's WRs, so they cannot complete yet, and nor can any later WR.

use super::{QueueKind, WrRecord};
use crate::objects::notifier::Notifier;
use kernel::{alloc::Flags, prelude::*, sync::Arc};

const TOKEN_INDEX_MASK: u64 = (1 << 24) - 1;
pub(super) const TOKEN_RECV: u64 = 1 << 24;
const TOKEN_SERIAL_STEP: u64 = 1 << 25;
const TOKEN_NONZERO: u64 = 1 << 63;

/// The number of entries in a chunk. A chunk has 4 KiB, which is small enough to allocate where
/// nothing may sleep.
const CHUNK_ENTRIES: usize = 128;

/// The index that ends a list of entries.
const END: u32 = u32::MAX;

/// The place of one outstanding WR.
#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    /// The WR's token, or 0 while the entry is free.
    token: u64,
    record: WrRecord,
    /// The index of the WR that was posted before. In a free entry, the index of the next free
    /// entry.
    older: u32,
    /// The index of the WR that was posted next.
    newer: u32,
}

/// Returns the number of chunks that a queue of `max_wr` WRs needs.
pub(super) fn chunks_for(max_wr: u32) -> usize {
    // Stay clear of the largest index that a token can hold. The margin of two chunks covers the
    // extra entry and the rounding up below.
    let limit = TOKEN_INDEX_MASK as usize - 2 * CHUNK_ENTRIES;
    // A WR that the driver refuses because the queue is full takes one more entry for a moment.
    let entries = (max_wr as usize).min(limit) + 1;
    entries.div_ceil(CHUNK_ENTRIES)
}

/// Allocates a chunk for [`Table::add_chunk`].
pub(super) fn new_chunk(flags: Flags) -> Result<KVec<Entry>> {
    Ok(KVec::from_elem(Entry::default(), CHUNK_ENTRIES, flags)?)
}

/// The outstanding WRs of one queue. It is used under a spinlock, so no method sleeps but `new`.
pub(super) struct Table {
    chunks: KVec<KVec<Entry>>,
    /// The index of the first free entry.
    first_free: u32,
    /// The index of the WR that was posted last.
    newest: u32,
    /// The number of unsignaled WRs.
    unsignaled: usize,
    /// The last token that was issued, without its index.
    last_token_base: u64,
    /// The number of WRs that have `starts_post`.
    running_posts: usize,
    /// The notifiers of the CQs that hold a completion back until a post returns.
    waiters: KVec<Arc<Notifier>>,
}

impl Table {
    pub(super) fn new(kind: QueueKind) -> Result<Self> {
        Ok(Self {
            chunks: KVec::new(),
            first_free: END,
            newest: END,
            unsignaled: 0,
            last_token_base: match kind {
                QueueKind::Send => 0,
                QueueKind::Recv => TOKEN_RECV,
            },
            running_posts: 0,
            // A QP's queue completes on one CQ. Only an SRQ can have more waiters.
            waiters: KVec::with_capacity(1, GFP_KERNEL)?,
        })
    }

    pub(super) fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    /// Returns the entry at `index`, or `None` for [`END`] and any other index that is too large.
    fn entry(&mut self, index: u32) -> Option<&mut Entry> {
        let index = index as usize;
        let chunk = self.chunks.get_mut(index / CHUNK_ENTRIES)?;
        chunk.get_mut(index % CHUNK_ENTRIES)
    }

    /// Allocates and adds a chunk without sleeping.
    fn grow(&mut self) -> Result {
        let new_len = (self.chunks.len() + 1) * CHUNK_ENTRIES;
        if new_len as u64 > TOKEN_INDEX_MASK {
            return Err(ENOMEM);
        }
        let flags = GFP_ATOMIC | __GFP_NOWARN;
        self.chunks.reserve(1, flags)?;
        self.add_chunk(new_chunk(flags)?)
    }

    /// Adds the entries of a new chunk to the free list.
    pub(super) fn add_chunk(&mut self, mut chunk: KVec<Entry>) -> Result {
        let first_index = self.chunks.len() * CHUNK_ENTRIES;
        let mut first_free = self.first_free;
        for (offset, entry) in chunk.iter_mut().enumerate().rev() {
            entry.older = first_free;
            first_free = (first_index + offset) as u32;
        }
        self.chunks.push(chunk, GFP_ATOMIC | __GFP_NOWARN)?;
        self.first_free = first_free;
        Ok(())
    }

    /// Returns the index of the outstanding WR that `token` stands for.
    pub(super) fn find(&mut self, token: u64) -> Option<u32> {
        if token == 0 {
            return None;
        }
        let index = (token & TOKEN_INDEX_MASK) as u32;
        (self.entry(index)?.token == token).then_some(index)
    }

    /// Adds a WR as the newest, and returns its token.
    pub(super) fn add(&mut self, record: WrRecord) -> Result<u64> {
        if self.first_free == END {
            self.grow()?;
        }
        self.last_token_base = self.last_token_base.wrapping_add(TOKEN_SERIAL_STEP) | TOKEN_NONZERO;
        let index = self.first_free;
        let token = self.last_token_base | u64::from(index);
        let older = self.newest;

        let entry = self.entry(index).ok_or(ENOMEM)?;
        let next_free = entry.older;
        *entry = Entry {
            token,
            record,
            older,
            newer: END,
        };
        self.first_free = next_free;

        if let Some(older) = self.entry(older) {
            older.newer = index;
        }
        self.newest = index;
        self.unsignaled += usize::from(!record.signaled);
        self.running_posts += usize::from(record.starts_post);
        Ok(token)
    }

    /// Frees the entry of an outstanding WR, and returns what it held.
    pub(super) fn remove(&mut self, index: u32) -> Option<Entry> {
        let next_free = self.first_free;
        let entry = self.entry(index)?;
        let removed = *entry;
        *entry = Entry {
            older: next_free,
            ..Default::default()
        };
        self.first_free = index;
        self.unsignaled -= usize::from(!removed.record.signaled);
        self.running_posts -= usize::from(removed.record.starts_post);

        if let Some(older) = self.entry(removed.older) {
            older.newer = removed.newer;
        }
        match self.entry(removed.newer) {
            Some(newer) => newer.older = removed.older,
            None => self.newest = removed.older,
        }
        Some(removed)
    }

    /// Removes the WR at `index`, and the earlier unsignaled WRs. If the WR was posted in the error
    /// state, to drain the queue, all earlier WRs are removed.
    pub(super) fn complete(&mut self, index: u32) -> Option<WrRecord> {
        let completed = self.remove(index)?;
        if completed.record.drains {
            self.remove_all_from(completed.older);
        } else {
            self.remove_unsignaled_from(completed.older);
        }
        Some(completed.record)
    }

    pub(super) fn clear(&mut self) {
        self.remove_all_from(self.newest);
    }

    /// Removes the WR at `index` and all earlier ones.
    fn remove_all_from(&mut self, mut index: u32) {
        while let Some(removed) = self.remove(index) {
            index = removed.older;
        }
    }

    /// Removes the unsignaled WRs among the one at `index` and all earlier ones.
    fn remove_unsignaled_from(&mut self, mut index: u32) {
        while self.unsignaled > 0 {
            let Some(&mut entry) = self.entry(index) else {
                return;
            };
            if !entry.record.signaled {
                self.remove(index);
            }
            index = entry.older;
        }
    }

    /// Returns whether a running post began with the WR at `index`, or with an earlier one.
    pub(super) fn is_borrowed(&mut self, mut index: u32) -> bool {
        if self.running_posts == 0 {
            return false;
        }
        while let Some(entry) = self.entry(index) {
            if entry.record.starts_post {
                return true;
            }
            index = entry.older;
        }
        false
    }

    /// Has `waiter`, the notifier of a CQ, raise a completion event when the next post ends.
    pub(super) fn add_waiter(&mut self, waiter: &Arc<Notifier>) {
        if self.waiters.iter().any(|other| Arc::ptr_eq(other, waiter)) {
            return;
        }
        let pushed = self.waiters.push(waiter.clone(), GFP_ATOMIC | __GFP_NOWARN);
        if pushed.is_err() {
            // The client then polls its CQ again and again, which is slow but loses nothing.
            waiter.notify_later();
        }
    }

    /// Ends the post whose first WR has `first_token`, and notifies the waiters.
    pub(super) fn end_post(&mut self, first_token: u64) {
        if let Some(first) = self.find(first_token).and_then(|index| self.entry(index)) {
            first.record.starts_post = false;
            self.running_posts -= 1;
        }
        while let Some(waiter) = self.waiters.pop() {
            waiter.notify_later();
        }
    }
}

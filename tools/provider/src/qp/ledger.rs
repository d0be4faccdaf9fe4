// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a work queue's poster and its poller share.

use crate::error::{ENOMEM, Result, ensure};
use ferry_abi::roce::queue::{RingLayout, WorkRing};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// The `wr_id`s of a queue's requests.
///
/// The poller holds its CQ's lock and never the queue's, so it does not wait for a poster, and a
/// program may post in the middle of a poll and poll in the middle of a batch.
pub(crate) struct Ledger {
    shape: RingLayout,
    ids: Vec<AtomicU64>,
    /// By the poster: the count after the last request that the device has been given.
    posted: AtomicU32,
    /// By the poller: the count after the last one that has completed.
    completed: AtomicU32,
}

impl Ledger {
    pub(super) fn new(shape: RingLayout) -> Result<Self> {
        let mut ids = Vec::new();
        ids.try_reserve_exact(shape.depth as usize)?;
        ids.resize_with(shape.depth as usize, AtomicU64::default);
        Ok(Self {
            shape,
            ids,
            posted: 0.into(),
            completed: 0.into(),
        })
    }

    /// Makes room for a request at the head of `ring`, and notes its `wr_id`.
    #[inline(always)]
    pub(super) fn enter(&self, ring: &mut WorkRing, id: u64) -> Result {
        // The ring hears of completions only when it has to.
        if ring.is_full() {
            let last = self.completed.load(Ordering::Acquire).wrapping_sub(1);
            ensure(ring.retire(last).is_some(), ENOMEM)?;
        }
        self.ids
            .get(ring.layout().slot(ring.head()))
            .ok_or(ENOMEM)?
            .store(id, Ordering::Relaxed);
        Ok(())
    }

    /// Lets the requests before `head` complete.
    #[inline]
    pub(super) fn publish(&self, head: u32) {
        self.posted.store(head, Ordering::Release);
    }

    /// Ends a request and all before it. Returns its `wr_id`, if it was outstanding.
    #[inline(always)]
    pub(crate) fn complete(&self, count: u32) -> Option<u64> {
        let oldest = self.completed.load(Ordering::Relaxed);
        if count.wrapping_sub(oldest) >= self.posted.load(Ordering::Acquire).wrapping_sub(oldest) {
            return None;
        }
        let id = self
            .ids
            .get(self.shape.slot(count))?
            .load(Ordering::Relaxed);
        self.completed
            .store(count.wrapping_add(1), Ordering::Release);
        Some(id)
    }

    /// Ends all requests. The CQ must have no completions left for them.
    pub(super) fn forget(&self) {
        self.completed
            .store(self.posted.load(Ordering::Relaxed), Ordering::Release);
    }
}

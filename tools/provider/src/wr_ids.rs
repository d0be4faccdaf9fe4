// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The `wr_id`s of the outstanding WRs of a QP's send queue or receive queue.
//!
//! A CQE does not carry the `wr_id`. The CQE names its WQE by *count*, a sequence number: the
//! number of WQEs that were posted to the queue before that one. The queue completes in order, so a
//! CQE also ends the unsignaled WRs before its own.

use crate::{
    error::{ENOMEM, Result},
    object::try_default_vec,
};
use ferry_abi::roce::queue::{RingLayout, WorkRing};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// The `wr_id` of each slot of a work queue, and the range of counts that are outstanding.
///
/// This table is all that the posting thread and the polling thread share, and it needs no lock. So
/// polling never waits for a post, and a program may post between `ibv_start_poll()` and
/// `ibv_end_poll()`, and poll between `ibv_wr_start()` and `ibv_wr_complete()`.
pub(crate) struct WrIds {
    layout: RingLayout,
    wr_ids: Vec<AtomicU64>,
    /// Written when posting: the count after the last WQE that the device has been given.
    posted: AtomicU32,
    /// Written when polling: the count after the last WQE that has completed.
    completed: AtomicU32,
}

impl WrIds {
    /// Creates the table for an empty queue of `layout`.
    pub(crate) fn new(layout: RingLayout) -> Result<Self> {
        Ok(Self {
            layout,
            wr_ids: try_default_vec(layout.depth as usize)?,
            posted: AtomicU32::new(0),
            completed: AtomicU32::new(0),
        })
    }

    /// Makes sure that the slot at the head of `ring` is free, and stores `wr_id` for it. Fails
    /// with `ENOMEM` if the queue is full.
    #[inline(always)]
    pub(crate) fn reserve(&self, ring: &mut WorkRing, wr_id: u64) -> Result {
        // The ring's tail catches up with the completions only when the ring looks full, so that
        // most posts do not read what the polling thread writes.
        if ring.is_full() {
            let last_completed = self.completed.load(Ordering::Acquire).wrapping_sub(1);
            ring.retire(last_completed).ok_or(ENOMEM)?;
        }
        let slot = ring.layout().slot(ring.head());
        let entry = self.wr_ids.get(slot).ok_or(ENOMEM)?;
        entry.store(wr_id, Ordering::Relaxed);
        Ok(())
    }

    /// Marks the WQEs before the count `head` as outstanding. Call this before the device is told
    /// of them.
    #[inline]
    pub(crate) fn publish(&self, head: u32) {
        self.posted.store(head, Ordering::Release);
    }

    /// Completes the WQE with this `count` and all before it. Returns its `wr_id`, or `None` if it
    /// is not outstanding.
    #[inline(always)]
    pub(crate) fn complete(&self, count: u32) -> Option<u64> {
        let oldest = self.completed.load(Ordering::Relaxed);
        let outstanding = self.posted.load(Ordering::Acquire).wrapping_sub(oldest);
        if count.wrapping_sub(oldest) >= outstanding {
            return None;
        }
        let entry = self.wr_ids.get(self.layout.slot(count))?;
        let wr_id = entry.load(Ordering::Relaxed);
        // From here on the slot may be reused.
        self.completed
            .store(count.wrapping_add(1), Ordering::Release);
        Some(wr_id)
    }

    /// Discards all outstanding WRs. Their CQEs must have been removed from the CQ.
    pub(crate) fn reset(&self) {
        let posted = self.posted.load(Ordering::Relaxed);
        self.completed.store(posted, Ordering::Release);
    }
}

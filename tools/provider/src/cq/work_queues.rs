// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A CQ's table of the work queues that complete on it. A CQE names its work queue by a *cookie*,
//! which is an index into this table, and its WR within that queue by a *tag*.

use crate::{
    error::{ENOMEM, Result},
    object::try_default_vec,
    srq_ring::SrqRing,
    wr_ids::WrIds,
};
use ferry_abi::tag_table::{Slot, TagTable};
use std::ptr::NonNull;

/// Points to where a work queue keeps the `wr_id`s of its outstanding WRs.
#[derive(Clone, Copy)]
pub(crate) enum WorkQueueRef {
    Send(NonNull<WrIds>),
    Recv(NonNull<WrIds>),
    Srq(NonNull<SrqRing>),
}

/// The WR that a CQE has completed.
pub(super) struct CompletedWr {
    pub(super) wr_id: u64,
    pub(super) is_recv: bool,
}

/// The work queues of a CQ, by their cookies. Every pointer in the table is valid.
pub(super) struct WorkQueues(TagTable<Vec<Slot<WorkQueueRef>>>);

impl WorkQueues {
    pub(super) fn new() -> Self {
        Self(TagTable::new(Vec::new()))
    }

    /// Adds a work queue, and returns its cookie.
    ///
    /// # Safety
    ///
    /// What `work_queue` points to must not be freed before the cookie has been removed.
    pub(super) unsafe fn insert(&mut self, work_queue: WorkQueueRef) -> Result<u32> {
        // A `TagTable` calls its indexes tags, so here they are cookies. A full table is doubled.
        if self.0.next_tag().is_none() {
            let capacity = (2 * self.0.capacity()).max(1);
            self.0.grow_into(try_default_vec(capacity)?);
        }
        self.0.insert(work_queue).ok_or(ENOMEM)
    }

    pub(super) fn remove(&mut self, cookie: u32) {
        self.0.remove(cookie);
    }

    /// Completes the WR that a CQE names by its `cookie` and its `tag`. Returns `None` if there is
    /// no such work queue, or no such outstanding WR.
    #[inline(always)]
    pub(super) fn complete(&self, cookie: u32, tag: u32) -> Option<CompletedWr> {
        let work_queue = self.0.get(cookie)?;
        let wr_id = match work_queue {
            WorkQueueRef::Send(wr_ids) | WorkQueueRef::Recv(wr_ids) => {
                // SAFETY: `insert` requires the `WrIds` to exist while its cookie is in the table.
                unsafe { wr_ids.as_ref() }.complete(tag)?
            }
            WorkQueueRef::Srq(ring) => {
                // SAFETY: `insert` requires the `SrqRing` to exist while its cookie is in the
                // table.
                unsafe { ring.as_ref() }.complete(tag)?
            }
        };
        let is_recv = !matches!(work_queue, WorkQueueRef::Send(_));
        Some(CompletedWr { wr_id, is_recv })
    }
}

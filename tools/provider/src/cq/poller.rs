// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Takes CQEs from a CQ's ring, and matches them with the WRs that they complete.
//!
//! A CQE has two numbers for that: the *cookie* names a work queue, and the *tag* names a WR in
//! that queue.

use super::{work_completion, work_queues::WorkQueues};
use crate::{
    bindings as c,
    queue_pages::{QueuePages, RingMemory},
};
use ferry_abi::roce::queue::CompletionRing;

/// A polled completion.
#[derive(Clone, Copy, Default)]
pub(super) struct Completion {
    pub(super) wc: c::ibv_wc,
    /// The device's clock at the completion, or 0 if it was skipped or the CQ has no timestamps.
    pub(super) timestamp: u64,
}

/// Whether a poll needs the CQE's timestamp, which only an extended poll, with `ibv_start_poll()`,
/// can return.
#[derive(Clone, Copy)]
pub(super) enum Timestamp {
    Read,
    Skip,
}

/// The state that polling a CQ needs, under one lock.
pub(super) struct Poller {
    ring: CompletionRing,
    memory: RingMemory,
    pub(super) work_queues: WorkQueues,
    /// The pages that `memory` points into.
    pages: QueuePages,
}

impl Poller {
    pub(super) fn new(ring: CompletionRing, memory: RingMemory, pages: QueuePages) -> Self {
        Self {
            ring,
            memory,
            work_queues: WorkQueues::new(),
            pages,
        }
    }

    /// Continues on the ring that the device has moved to in a resize, and frees the old ring.
    pub(super) fn replace_ring(
        &mut self,
        ring: CompletionRing,
        memory: RingMemory,
        pages: QueuePages,
    ) {
        self.ring = ring;
        self.memory = memory;
        self.pages = pages;
    }

    /// Returns the next completion, if there is one. A CQE that names no outstanding WR is skipped.
    #[inline(always)]
    pub(super) fn poll_one(&mut self, timestamp: Timestamp) -> Option<Completion> {
        let memory = self.memory;
        loop {
            let cqe = self.ring.next_cqe(&memory)?;
            let timestamp = match timestamp {
                Timestamp::Read => self.ring.timestamp(&memory),
                Timestamp::Skip => 0,
            };
            // The CQE's slot in the CQ must be freed before the WQE's slot in its work queue.
            // Otherwise another thread could post a WR whose CQE overruns a CQ that is just large
            // enough.
            self.ring.release(&memory);
            if let Some(wr) = self.work_queues.complete(cqe.cookie, cqe.tag) {
                let wc = work_completion::from_cqe(&cqe, wr);
                return Some(Completion { wc, timestamp });
            }
        }
    }

    /// Removes the unpolled CQEs of the work queue that has this `cookie`.
    pub(super) fn purge(&mut self, cookie: u32) {
        // The closure returns whether the CQE is to be removed.
        self.ring.purge(&self.memory, |cqe| {
            if cqe.cookie != cookie {
                return false;
            }
            // The WR may be an SRQ's. The SRQ outlives the QP, and can reuse the WR's tag and slot
            // only once the WR is completed.
            self.work_queues.complete(cookie, cqe.tag);
            true
        });
    }
}

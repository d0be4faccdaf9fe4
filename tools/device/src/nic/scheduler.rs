// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Decides which of a NIC's QPs gets the next turn to send. A *turn* is the bounded amount of work
//! that one QP, or on an EFA one of its WRs, gets to do at a time. QPs are served round robin, so
//! that a busy one cannot starve another.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Bound,
    time::Duration,
};

/// Each delayed work item adds this much to the least time between two retries of a WR.
const RETRY_DELAY_PER_ITEM: Duration = Duration::from_micros(10);

/// A QP's request for a turn. The work itself stays in the QP, and may be gone when the turn comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WorkItem {
    /// The QP's index in its device's table.
    pub(crate) qp_index: u32,
    /// Tells the work items of one QP apart. On an EFA it names a WR, and on the RoCE device either
    /// the send queue or the responder.
    pub(crate) serial: u64,
}

#[derive(Default)]
pub(crate) struct Scheduler {
    /// The items that are not due yet, each with the time at which it falls due.
    delayed: BTreeSet<(Duration, WorkItem)>,
    /// The serials of the items that are due, by QP index.
    ready: BTreeMap<u32, VecDeque<u64>>,
    /// The index of the QP that had the last turn.
    last_served: u32,
}

impl Scheduler {
    /// Adds a work item, which is due after `delay`.
    pub(crate) fn schedule(&mut self, item: WorkItem, now: Duration, delay: Duration) {
        if delay.is_zero() {
            self.make_ready(item);
        } else {
            self.delayed.insert((now + delay, item));
        }
    }

    fn make_ready(&mut self, item: WorkItem) {
        let queue = self.ready.entry(item.qp_index).or_default();
        queue.push_back(item.serial);
    }

    /// Removes a work item that has been delayed until `due`.
    pub(crate) fn unschedule(&mut self, item: WorkItem, due: Duration) {
        self.delayed.remove(&(due, item));
    }

    /// Removes all work items of a QP.
    pub(crate) fn cancel(&mut self, qp_index: u32) {
        self.delayed.retain(|(_, item)| item.qp_index != qp_index);
        self.ready.remove(&qp_index);
    }

    /// Returns the least delay before a retry. It grows with the number of delayed items, so that a
    /// storm of retries cannot take all of the NIC's time.
    pub(crate) fn min_retry_delay(&self) -> Duration {
        RETRY_DELAY_PER_ITEM * self.delayed.len() as u32
    }

    /// Removes and returns the work item whose turn it is.
    pub(crate) fn next(&mut self, now: Duration) -> Option<WorkItem> {
        while let Some(&(due, item)) = self.delayed.first() {
            if due > now {
                break;
            }
            self.delayed.pop_first();
            self.make_ready(item);
        }
        // After the QP with the highest index, the round starts again with the lowest.
        let later_qps = self
            .ready
            .range((Bound::Excluded(self.last_served), Bound::Unbounded));
        let (&qp_index, _) = later_qps.chain(&self.ready).next()?;
        let queue = self.ready.get_mut(&qp_index)?;
        let serial = queue.pop_front()?;
        if queue.is_empty() {
            self.ready.remove(&qp_index);
        }
        self.last_served = qp_index;
        Some(WorkItem { qp_index, serial })
    }

    /// Returns when the next work item is due.
    pub(super) fn deadline(&self, now: Duration) -> Option<Duration> {
        if self.ready.is_empty() {
            self.delayed.first().map(|&(due, _)| due)
        } else {
            Some(now)
        }
    }
}

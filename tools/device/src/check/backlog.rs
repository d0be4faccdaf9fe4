// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The findings that have been reported, and whose callers are still being looked up in the guests.

use super::finding::{Finding, Mistake};
use std::collections::{BTreeMap, VecDeque};

/// With more findings than this, the backlog is long.
const LONG: usize = 1024;
/// The backlog is also long once so many requests have been posted since its oldest finding. A
/// process keeps the records of four times as many.
const LONG_AGO: u64 = 4096;
/// A guest that answers no question cannot make the reporter keep more findings than this.
const CAPACITY: usize = 1 << 17;

#[derive(Default)]
pub(crate) struct Backlog {
    /// For each finding, oldest first: how many requests had been posted when it was reported.
    posted: VecDeque<u64>,
    /// The occurrences for which there was no room.
    overflow: BTreeMap<&'static Mistake, u64>,
}

impl Backlog {
    /// Says whether there is room for the finding. If not, it is counted, unless it is a suspicion.
    pub(super) fn add(&mut self, finding: &Finding, posted: u64) -> bool {
        let has_room = self.posted.len() < CAPACITY;
        if has_room {
            self.posted.push_back(posted);
        } else if finding.condition.is_none() {
            *self.overflow.entry(finding.mistake).or_default() += 1;
        }
        has_room
    }

    pub(super) fn is_long(&self, posted: u64) -> bool {
        self.posted.len() > LONG
            || self
                .posted
                .front()
                .is_some_and(|then| posted - then > LONG_AGO)
    }

    /// Removes the oldest `count` findings.
    pub(crate) fn acknowledge(&mut self, count: usize) {
        self.posted.drain(..count.min(self.posted.len()));
    }

    pub(crate) fn take_overflow(&mut self) -> BTreeMap<&'static Mistake, u64> {
        std::mem::take(&mut self.overflow)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::mistakes::NO_RECEIVE, *};

    fn finding() -> Finding {
        Finding {
            mistake: &NO_RECEIVE,
            parties: Vec::new(),
            detail: String::new(),
            condition: None,
        }
    }

    #[test]
    fn one_finding_makes_a_long_backlog_once_many_requests_have_followed_it() {
        let mut backlog = Backlog::default();
        backlog.add(&finding(), 7);
        assert!(!backlog.is_long(7 + LONG_AGO));
        assert!(backlog.is_long(8 + LONG_AGO));
        backlog.acknowledge(1);
        assert!(!backlog.is_long(8 + LONG_AGO));
    }

    #[test]
    fn what_finds_no_room_is_counted() {
        let mut backlog = Backlog::default();
        let taken = (0..CAPACITY + 5)
            .filter(|_| backlog.add(&finding(), 0))
            .count();
        assert_eq!(taken, CAPACITY);
        assert_eq!(backlog.take_overflow(), [(&NO_RECEIVE, 5)].into());
    }
}

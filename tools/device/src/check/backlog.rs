// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Counts the findings that have been reported, but not yet acknowledged. A *finding* is one
//! occurrence of a program's mistake that the checker (`ferry run --check`) has seen.
//!
//! The device server (`tools/server/src/check.rs`) asks the guests which calls have caused each
//! finding, and then *acknowledges* the finding. A guest's process remembers only its recent calls.
//! So the checker keeps new WRs from executing while this backlog is long.

use super::finding::{Finding, Mistake};
use std::collections::{BTreeMap, VecDeque};

/// The backlog is long if it has more findings than this.
const MAX_FINDINGS: usize = 1024;
/// The backlog is also long if more WRs than this have been posted since its oldest finding. A
/// guest's process remembers four times as many posts: `POST_RING_SIZE` in
/// `tools/guest/preload/preload.h`.
const MAX_AGE_IN_WRS: u64 = 4096;
/// Findings beyond this many are only counted. That bounds the memory that a guest can take up by
/// answering no questions.
const CAPACITY: usize = 1 << 17;

/// The findings that have not been acknowledged.
#[derive(Default)]
pub(crate) struct Backlog {
    /// For each finding, oldest first: how many WRs had been posted when it was reported.
    posted_wrs: VecDeque<u64>,
    /// How often each mistake has occurred while the backlog was full.
    overflow: BTreeMap<&'static Mistake, u64>,
}

impl Backlog {
    /// Adds a finding, and returns whether there was room. `posted_wrs` is the number of WRs so
    /// far. A finding for which there is no room is counted, unless it is only a suspicion, which a
    /// guest would have to confirm.
    pub(super) fn try_add(&mut self, finding: &Finding, posted_wrs: u64) -> bool {
        let has_room = self.posted_wrs.len() < CAPACITY;
        if has_room {
            self.posted_wrs.push_back(posted_wrs);
        } else if finding.condition.is_none() {
            *self.overflow.entry(finding.mistake).or_default() += 1;
        }
        has_room
    }

    /// Returns whether new WRs have to wait. `posted_wrs` is the number of WRs posted so far.
    pub(super) fn is_long(&self, posted_wrs: u64) -> bool {
        let Some(oldest) = self.posted_wrs.front() else {
            return false;
        };
        self.posted_wrs.len() > MAX_FINDINGS || posted_wrs - oldest > MAX_AGE_IN_WRS
    }

    /// Removes the oldest `count` findings.
    pub(crate) fn acknowledge(&mut self, count: usize) {
        self.posted_wrs.drain(..count.min(self.posted_wrs.len()));
    }

    /// Returns, and resets, the counts of the findings for which there was no room.
    pub(crate) fn take_overflow(&mut self) -> BTreeMap<&'static Mistake, u64> {
        std::mem::take(&mut self.overflow)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::mistakes::NO_RECEIVE;

    fn finding() -> Finding {
        Finding {
            mistake: &NO_RECEIVE,
            participants: Vec::new(),
            detail: String::new(),
            condition: None,
        }
    }

    #[test]
    fn one_finding_makes_a_long_backlog_once_many_wrs_have_followed_it() {
        let mut backlog = Backlog::default();
        // The number of WRs that were posted before the finding is arbitrary.
        let earlier_wrs: u64 = 7;
        backlog.try_add(&finding(), earlier_wrs);
        assert!(!backlog.is_long(earlier_wrs + MAX_AGE_IN_WRS));
        assert!(backlog.is_long(earlier_wrs + MAX_AGE_IN_WRS + 1));
        // Acknowledging the only finding empties the backlog.
        backlog.acknowledge(1);
        assert!(!backlog.is_long(earlier_wrs + MAX_AGE_IN_WRS + 1));
    }

    #[test]
    fn findings_beyond_the_capacity_are_only_counted() {
        let mut backlog = Backlog::default();
        // Five findings too many, all reported while no WR has been posted.
        for index in 0..CAPACITY + 5 {
            let was_added = backlog.try_add(&finding(), 0);
            assert_eq!(was_added, index < CAPACITY);
        }
        assert_eq!(backlog.take_overflow(), [(&NO_RECEIVE, 5)].into());
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A CQ's event moderation, as `ibv_modify_cq()` sets it.

use std::time::Duration;

/// Delays a completion event until there have been `cq_count` CQEs since the last event, but for
/// no longer than `cq_period`. By default both are 0, so that an event is due at once.
#[derive(Default)]
pub(super) struct Moderation {
    cq_count: u16,
    cq_period: Duration,
    cqes_since_event: u32,
    deadline: Option<Duration>,
}

impl Moderation {
    pub(super) fn configure(&mut self, cq_count: u16, cq_period: Duration) {
        self.cq_count = cq_count;
        self.cq_period = cq_period;
        self.cqes_since_event = 0;
    }

    pub(super) fn count_cqe(&mut self) {
        self.cqes_since_event = self.cqes_since_event.saturating_add(1);
    }

    /// Returns when the delayed event is due at the latest, or `None` if there is no such event.
    pub(super) fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    /// Starts the delay of an event.
    pub(super) fn delay_event(&mut self, now: Duration) {
        self.deadline = Some(now + self.cq_period);
    }

    pub(super) fn is_event_due(&self, now: Duration) -> bool {
        let has_enough_cqes = self.cqes_since_event >= self.cq_count.into();
        self.deadline
            .is_some_and(|deadline| has_enough_cqes || deadline <= now)
    }

    /// Records that the delayed event has been raised.
    pub(super) fn end_delay(&mut self) {
        self.deadline = None;
        self.cqes_since_event = 0;
    }
}

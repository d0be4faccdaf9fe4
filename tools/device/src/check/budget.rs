// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A token bucket of time, which limits how much the checker (`ferry run --check`) slows programs
//! down. The checker delays WRs, to give a faulty program the time to make its mistake.

use std::time::Duration;

/// The time for which the checker may still make WRs wait. This credit grows by a percentage of the
/// time that passes, up to a limit. All points in time are readings of the network's clock.
pub(super) struct TimeBudget {
    percent: u32,
    max_credit: Duration,
    credit: Duration,
    /// When `credit` was last brought up to date.
    updated: Duration,
    /// The end of the latest wait that has been paid for.
    paid_until: Duration,
}

impl TimeBudget {
    /// Makes a full budget, which earns `percent` of the time that passes, up to `max_credit`.
    pub(super) fn new(percent: u32, max_credit: Duration) -> Self {
        Self {
            percent,
            max_credit,
            credit: max_credit,
            updated: Duration::ZERO,
            paid_until: Duration::ZERO,
        }
    }

    pub(super) fn refill(&mut self) {
        self.credit = self.max_credit;
    }

    /// Returns the time that is available at `now`.
    pub(super) fn credit(&mut self, now: Duration) -> Duration {
        let earned = now.saturating_sub(self.updated) * self.percent / 100;
        self.credit = (self.credit + earned).min(self.max_credit);
        self.updated = self.updated.max(now);
        self.credit
    }

    /// Pays for a wait from `start` to `end`. Time in which several WRs wait is paid for only once.
    pub(super) fn pay(&mut self, start: Duration, end: Duration) {
        let unpaid = end.saturating_sub(self.paid_until.max(start));
        self.credit = self.credit.saturating_sub(unpaid);
        self.paid_until = self.paid_until.max(end);
    }
}

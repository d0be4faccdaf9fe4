// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Keeps the time that requests are made to wait to a share of all time.

use std::time::Duration;

pub(super) struct Budget {
    percent: u32,
    most: Duration,
    credit: Duration,
    updated: Duration,
    /// The end of the last wait that has been paid for. Waits that overlap cost only once.
    paid_until: Duration,
}

impl Budget {
    /// It earns `percent` of the time that passes, and saves up to `most`.
    pub(super) fn new(percent: u32, most: Duration) -> Self {
        Self {
            percent,
            most,
            credit: most,
            updated: Duration::ZERO,
            paid_until: Duration::ZERO,
        }
    }

    pub(super) fn credit(&mut self, now: Duration) -> Duration {
        let earned = now.saturating_sub(self.updated) * self.percent / 100;
        (self.credit, self.updated) =
            ((self.credit + earned).min(self.most), self.updated.max(now));
        self.credit
    }

    pub(super) fn pay(&mut self, from: Duration, until: Duration) {
        self.credit = self
            .credit
            .saturating_sub(until.saturating_sub(self.paid_until.max(from)));
        self.paid_until = self.paid_until.max(until);
    }
}

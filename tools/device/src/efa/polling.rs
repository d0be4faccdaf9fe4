// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! When to look at which of the doorbells that are shared memory.
//!
//! An EFA's driver cannot be asked to trap, so the looking never stops while there are QPs. It only
//! becomes rarer.

use crate::nic::NEXT_RUN;
use std::{ops::Range, time::Duration};

/// How long after its last doorbell a QP is looked at in every run.
const HOT_TIME: Duration = Duration::from_millis(10);
/// How many others are looked at in a run, while there is work.
const COLD_PER_RUN: u32 = 4;
/// Times the number of QPs, the least time between two looks at all of them. So those looks take a
/// small share of the time, however many QPs are idle.
const SWEEP_PAUSE: Duration = Duration::from_nanos(500);
/// The sleeps between looks, which are an eighth of the time since there was work. Shorter ones
/// would cost a guest on the same core more than they last.
const SHORTEST_SLEEP: Duration = Duration::from_micros(30);
const LONGEST_SLEEP: Duration = Duration::from_millis(4);
/// That is for so many NICs. More are looked at as much more rarely, so that they cost no more.
const NICS_PER_SLEEP: usize = 8;

#[derive(Default)]
pub(super) struct Poller {
    /// QPs, each with when it last rang.
    hot: Vec<(u32, Duration)>,
    next_cold: u32,
    /// When all were last looked at.
    swept: Duration,
    /// When a doorbell last changed, or a request last left or arrived.
    pub(super) last_work: Duration,
}

impl Poller {
    /// Has `take_up` look at ranges of the QPs below `span`. It acts on the first whose doorbells
    /// have changed, and names it.
    pub(super) fn poll(
        &mut self,
        all: bool,
        span: u32,
        (now, linger): (Duration, Duration),
        mut take_up: impl FnMut(Range<u32>) -> Option<u32>,
    ) {
        let due = now - self.last_work >= linger && now - self.swept >= SWEEP_PAUSE * span;
        let (first, count) = (
            self.next_cold,
            if all || due {
                span
            } else {
                COLD_PER_RUN.min(span)
            },
        );
        if count == span {
            self.swept = now;
        }
        self.next_cold = (first + count).checked_rem(span).unwrap_or(0);
        self.hot.retain_mut(|(index, rung)| {
            if take_up(*index..*index + 1).is_some() {
                (*rung, self.last_work) = (now, now);
            }
            now - *rung < HOT_TIME
        });
        for mut range in [
            first..span.min(first + count),
            0..(first + count).saturating_sub(span),
        ] {
            while let Some(index) = take_up(range.clone()) {
                range.start = index + 1;
                self.last_work = now;
                self.hot.retain(|&(other, _)| other != index);
                self.hot.push((index, now));
            }
        }
    }

    /// How long until the next look, in a network of so many `nics`.
    pub(super) fn wait(&self, now: Duration, linger: Duration, nics: usize) -> Duration {
        let longest = LONGEST_SLEEP * nics.div_ceil(NICS_PER_SLEEP) as u32;
        match now - self.last_work {
            idle if idle < linger => NEXT_RUN,
            idle => (idle / 8).clamp(SHORTEST_SLEEP, longest),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_idle_nics_are_looked_at_more_rarely() {
        let wait = |idle, nics| Poller::default().wait(idle, Duration::ZERO, nics);
        let long = [1, 8, 9, 20].map(|nics| wait(Duration::from_secs(1), nics).as_millis());
        assert_eq!(long, [4, 4, 8, 12]);
        assert_eq!(wait(Duration::from_millis(8), 20), Duration::from_millis(1));
    }
}

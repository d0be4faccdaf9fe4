// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Decides when to poll which QP's doorbells, if the doorbells are shared memory.
//!
//! Unlike the RoCE device, an EFA has no way to tell a program to switch to doorbells that trap. So
//! polling never stops while the NIC has QPs, and only slows down. A *run* is one call in which a
//! thread does some of the NIC's work. A *hot* QP has rung lately, and is polled in every run of
//! the NIC. The *cold* ones are polled a few at a time while the NIC is busy, and all at once, in a
//! *sweep*, while it is idle.

use crate::nic::{NEXT_RUN, PollScope};
use std::{ops::Range, time::Duration};

/// How long a QP stays hot after its last doorbell.
const HOT_TIME: Duration = Duration::from_millis(10);
/// How many cold QPs are polled in a run that is no sweep.
const COLD_QPS_PER_RUN: u32 = 4;
/// The least time between two sweeps, for each QP. This limit keeps the sweeps to a small fraction
/// of all time, however many QPs are idle.
const SWEEP_INTERVAL_PER_QP: Duration = Duration::from_nanos(500);
/// An idle NIC sleeps between polls for the time that it has been idle, divided by this.
const SLEEP_DIVISOR: u32 = 8;
/// A shorter sleep would cost a guest on the same core more time than the sleep lasts.
const MIN_SLEEP: Duration = Duration::from_micros(30);
/// The longest sleep in a network of up to [`NICS_PER_MAX_SLEEP`] NICs. The limit grows in step
/// with larger networks, so that their idle NICs cost no more in total.
const MAX_SLEEP: Duration = Duration::from_millis(4);
const NICS_PER_MAX_SLEEP: usize = 8;

struct HotQp {
    index: u32,
    last_doorbell: Duration,
}

/// The polling schedule of one NIC.
#[derive(Default)]
pub(super) struct Poller {
    hot_qps: Vec<HotQp>,
    /// The QP index at which the next run starts to poll.
    next_cold_index: u32,
    last_sweep: Duration,
    /// When a doorbell last changed, or a WR last left or arrived.
    pub(super) last_work: Duration,
}

impl Poller {
    /// Polls the QPs that are due, among those with an index below `qp_count`.
    ///
    /// `busy_poll_time` is how long after its last work the NIC still counts as busy. `serve_first`
    /// is given a range of QP indices. It serves the first QP in the range whose doorbells have
    /// changed, and returns that QP's index.
    pub(super) fn poll(
        &mut self,
        scope: PollScope,
        qp_count: u32,
        now: Duration,
        busy_poll_time: Duration,
        mut serve_first: impl FnMut(Range<u32>) -> Option<u32>,
    ) {
        let is_idle = now - self.last_work >= busy_poll_time;
        let is_sweep_due = is_idle && now - self.last_sweep >= SWEEP_INTERVAL_PER_QP * qp_count;
        let cold_count = if scope == PollScope::All || is_sweep_due {
            qp_count
        } else {
            COLD_QPS_PER_RUN.min(qp_count)
        };
        if cold_count == qp_count {
            self.last_sweep = now;
        }
        let start = self.next_cold_index;
        let end = start + cold_count;
        self.next_cold_index = end.checked_rem(qp_count).unwrap_or(0);

        for qp in &mut self.hot_qps {
            let served = serve_first(qp.index..qp.index + 1);
            if served.is_some() {
                qp.last_doorbell = now;
                self.last_work = now;
            }
        }
        self.hot_qps.retain(|qp| now - qp.last_doorbell < HOT_TIME);

        // The range from 0 is for the cold QPs whose indices wrap around past `qp_count`.
        for mut indices in [start..end.min(qp_count), 0..end.saturating_sub(qp_count)] {
            while let Some(index) = serve_first(indices.clone()) {
                indices.start = index + 1;
                self.last_work = now;
                self.hot_qps.retain(|qp| qp.index != index);
                self.hot_qps.push(HotQp {
                    index,
                    last_doorbell: now,
                });
            }
        }
    }

    /// Returns how long it is until the next poll, in a network of `nic_count` NICs.
    pub(super) fn time_to_next_poll(
        &self,
        now: Duration,
        busy_poll_time: Duration,
        nic_count: usize,
    ) -> Duration {
        let idle_time = now - self.last_work;
        if idle_time < busy_poll_time {
            return NEXT_RUN;
        }
        let max_sleep = MAX_SLEEP * nic_count.div_ceil(NICS_PER_MAX_SLEEP) as u32;
        (idle_time / SLEEP_DIVISOR).clamp(MIN_SLEEP, max_sleep)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the sleep of a NIC that has been idle for `idle_ms`, and does not busy-poll.
    fn sleep_after(idle_ms: u64, nic_count: usize) -> Duration {
        let now = Duration::from_millis(idle_ms);
        Poller::default().time_to_next_poll(now, Duration::ZERO, nic_count)
    }

    #[test]
    fn idle_nics_sleep_longer_in_a_larger_network() {
        // After 1000 ms of idleness the sleep is at its limit: `MAX_SLEEP` (4 ms) for each
        // `NICS_PER_MAX_SLEEP` (8) NICs, rounded up.
        let after_a_second =
            [1, 8, 9, 20].map(|nic_count| sleep_after(1000, nic_count).as_millis());
        assert_eq!(after_a_second, [4, 4, 8, 12]);
        // Below the limit, the sleep is an eighth of the idle time whatever the network's size:
        // here 8 ms of idleness, and 20 NICs.
        assert_eq!(sleep_after(8, 20), Duration::from_millis(1));
    }
}

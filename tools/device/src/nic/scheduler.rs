// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Which of a NIC's send queues has the next turn.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Bound,
    time::Duration,
};

/// Of the time between two retries of a request, each other one that waits takes so much.
const RETRY_SLOT: Duration = Duration::from_micros(10);

/// A claim to a turn. The work itself stays in its QP, and may be gone by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket {
    /// The QP's place in its table.
    pub(crate) qp: u32,
    /// Tells a QP's tickets apart.
    pub(crate) serial: u64,
}

#[derive(Default)]
pub(crate) struct Scheduler {
    waiting: BTreeSet<(Duration, Ticket)>,
    /// Queues take turns, so that a busy one cannot starve another.
    ready: BTreeMap<u32, VecDeque<u64>>,
    last: u32,
}

impl Scheduler {
    pub(crate) fn schedule(&mut self, ticket: Ticket, now: Duration, delay: Duration) {
        if delay.is_zero() {
            self.ready
                .entry(ticket.qp)
                .or_default()
                .push_back(ticket.serial);
        } else {
            self.waiting.insert((now + delay, ticket));
        }
    }

    /// Drops a ticket that waits until `due`.
    pub(crate) fn withdraw(&mut self, ticket: Ticket, due: Duration) {
        self.waiting.remove(&(due, ticket));
    }

    /// Drops all tickets of a QP.
    pub(crate) fn cancel(&mut self, qp: u32) {
        self.waiting.retain(|(_, ticket)| ticket.qp != qp);
        self.ready.remove(&qp);
    }

    /// The least wait before a retry, which keeps a storm of them from taking all of the time.
    pub(crate) fn retry_pace(&self) -> Duration {
        RETRY_SLOT * self.waiting.len() as u32
    }

    /// The ticket whose turn it is.
    pub(crate) fn next(&mut self, now: Duration) -> Option<Ticket> {
        while let Some(&(_, ticket)) = self.waiting.first().filter(|(due, _)| *due <= now) {
            self.waiting.pop_first();
            self.schedule(ticket, now, Duration::ZERO);
        }
        let after = self
            .ready
            .range((Bound::Excluded(self.last), Bound::Unbounded));
        let qp = *after.chain(&self.ready).next()?.0;
        let queue = self.ready.get_mut(&qp)?;
        let serial = queue.pop_front()?;
        if queue.is_empty() {
            self.ready.remove(&qp);
        }
        self.last = qp;
        Some(Ticket { qp, serial })
    }

    pub(super) fn deadline(&self, now: Duration) -> Option<Duration> {
        if self.ready.is_empty() {
            self.waiting.first().map(|&(due, _)| due)
        } else {
            Some(now)
        }
    }
}

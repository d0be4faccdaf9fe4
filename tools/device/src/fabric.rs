// SPDX-License-Identifier: GPL-2.0

//! The network between NICs: whose turn it is, and who can reach whom.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Bound,
    time::Duration,
};

/// The longest that a request is held so that others can overtake it.
const LONGEST_HOLD_MICROS: u64 = 200;

/// Of the time between two retries of a request, each other one that waits takes so much.
const RETRY_SLOT: Duration = Duration::from_micros(10);

/// A send queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Source {
    pub(crate) nic: usize,
    pub(crate) qp: u32,
}

/// A request's claim to a turn. The request itself stays in its QP, and may be gone by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket {
    pub(crate) source: Source,
    pub(crate) serial: u64,
}

pub(crate) struct Fabric {
    order: fastrand::Rng,
    /// Apart from `order`, so that turning repeats off leaves a seed's order as it is.
    repeats: fastrand::Rng,
    waiting: BTreeSet<(Duration, Ticket)>,
    /// Queues take turns, so that a busy one cannot starve another.
    ready: BTreeMap<Source, VecDeque<u64>>,
    last: Source,
    down: BTreeSet<usize>,
    cut: BTreeSet<(usize, usize)>,
}

impl Fabric {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            order: fastrand::Rng::with_seed(seed),
            repeats: fastrand::Rng::with_seed(seed.rotate_left(32) ^ 1),
            waiting: BTreeSet::new(),
            ready: BTreeMap::new(),
            last: Source::default(),
            down: BTreeSet::new(),
            cut: BTreeSet::new(),
        }
    }

    /// How long to hold a request that others might overtake: half of them go at once.
    pub(crate) fn hold(&mut self) -> Duration {
        let micros = if self.order.bool() { self.order.u64(1..=LONGEST_HOLD_MICROS) } else { 0 };
        Duration::from_micros(micros)
    }

    /// Draws whether a write is repeated, as one in `count` is. 0 is never.
    pub(crate) fn is_one_in(&mut self, count: u32) -> bool {
        count != 0 && self.repeats.u32(..count) == 0
    }

    pub(crate) fn schedule(&mut self, ticket: Ticket, now: Duration, delay: Duration) {
        if delay.is_zero() {
            self.ready.entry(ticket.source).or_default().push_back(ticket.serial);
        } else {
            self.waiting.insert((now + delay, ticket));
        }
    }

    /// The least wait before a retry, which keeps a storm of them from taking all of the time.
    pub(crate) fn retry_pace(&self) -> Duration {
        RETRY_SLOT * self.waiting.len() as u32
    }

    /// Drops the tickets of the queues that `gone` picks.
    pub(crate) fn cancel(&mut self, gone: impl Fn(Source) -> bool) {
        self.waiting.retain(|(_, ticket)| !gone(ticket.source));
        self.ready.retain(|&source, _| !gone(source));
    }

    /// The ticket whose turn it is.
    pub(crate) fn next(&mut self, now: Duration) -> Option<Ticket> {
        while let Some(&(_, ticket)) = self.waiting.first().filter(|(due, _)| *due <= now) {
            self.waiting.pop_first();
            self.schedule(ticket, now, Duration::ZERO);
        }
        let after = self.ready.range((Bound::Excluded(self.last), Bound::Unbounded));
        let source = *after.chain(&self.ready).next()?.0;
        let queue = self.ready.get_mut(&source)?;
        let serial = queue.pop_front()?;
        if queue.is_empty() {
            self.ready.remove(&source);
        }
        self.last = source;
        Some(Ticket { source, serial })
    }

    pub(crate) fn deadline(&self, now: Duration) -> Option<Duration> {
        if self.ready.is_empty() { self.waiting.first().map(|&(due, _)| due) } else { Some(now) }
    }

    pub(crate) fn take_down(&mut self, nic: usize) {
        self.down.insert(nic);
    }

    pub(crate) fn cut(&mut self, one: usize, other: usize) {
        self.cut.extend([(one, other), (other, one)]);
    }

    /// Brings a NIC's link up, and mends its paths to others.
    pub(crate) fn mend(&mut self, nic: usize) {
        self.down.remove(&nic);
        self.cut.retain(|&(one, other)| one != nic && other != nic);
    }

    pub(crate) fn connects(&self, from: usize, to: usize) -> bool {
        !self.down.contains(&from) && !self.down.contains(&to) && !self.cut.contains(&(from, to))
    }
}

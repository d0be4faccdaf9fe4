// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A QP's send queue, or its own receive queue.

use super::Ledger;
use crate::{
    context::Doorbell,
    cq::{Cq, Source, Subscription},
    error::Result,
    lock::Lock,
    memory::Words,
    object::Heap,
    pd::Pd,
};
use ferry_abi::{admin::QpState, roce::queue::WorkRing};
use std::ptr::NonNull;

/// `T` is whatever else posters keep under the lock.
pub(super) struct WorkQueue<T> {
    pub(super) poster: Lock<(WorkRing, T)>,
    pub(super) words: Words,
    /// The ring as it began, to find the header by without the lock.
    origin: WorkRing,
    doorbell: Doorbell,
    /// It is dropped before `ledger`.
    pub(super) subscription: Subscription,
    pub(super) ledger: Heap<Ledger>,
}

/// What a QP's queues have in common.
pub(super) struct Home<'a> {
    pub(super) words: Words,
    pub(super) doorbell: Doorbell,
    pub(super) pd: &'a Pd,
}

impl<T: Default> WorkQueue<T> {
    pub(super) fn new(
        home: &Home,
        ring: WorkRing,
        cq: &Cq,
        source: fn(NonNull<Ledger>) -> Source,
    ) -> Result<Self> {
        let mut poster = Lock::new((ring, T::default()));
        if home.pd.has_thread_domain() {
            // SAFETY: With a thread domain, the program promises to do the locking.
            unsafe { poster.elide() };
        }
        let ledger = Heap::new(Ledger::new(ring.layout())?)?;
        // SAFETY: `Self` drops the subscription before the ledger.
        let subscription = unsafe { Subscription::new(cq, source(ledger.as_ptr())) }?;
        let Home {
            words, doorbell, ..
        } = *home;
        Ok(Self {
            poster,
            words,
            origin: ring,
            doorbell,
            subscription,
            ledger,
        })
    }
}

impl<T> WorkQueue<T> {
    #[inline]
    pub(super) fn state(&self) -> Option<QpState> {
        self.origin.qp_state(&self.words)
    }

    /// Gives the device what has been written to the poster's `ring`.
    #[inline(always)]
    pub(super) fn publish(&self, ring: &WorkRing, qp: u32) {
        self.ledger.publish(ring.head());
        if ring.publish(&self.words) {
            self.doorbell.ring(qp);
        }
    }

    pub(super) fn reset(&self) {
        self.subscription.purge();
        let (ring, _) = &mut *self.poster.lock();
        ring.reset(&self.words);
        self.ledger.forget();
    }
}

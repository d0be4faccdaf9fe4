// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a QP's send queue and its receive queue have in common: a ring of WQEs under a lock, the
//! `wr_id`s of the outstanding WRs, a CQ and a doorbell.

use crate::{
    context::Doorbell,
    cq::{Cq, CqAttachment, WorkQueueRef},
    error::Result,
    lock::SpinLock,
    object::HeapBox,
    pd::Pd,
    queue_pages::RingMemory,
    wr_ids::WrIds,
};
use ferry_abi::{admin::QpState, roce::queue::WorkRing};
use std::ptr::NonNull;

/// The state of a work queue that only the posting thread may touch.
pub(super) struct Producer<B> {
    pub(super) ring: WorkRing,
    /// For a send queue, the state of `ibv_wr_*()`. For a receive queue, nothing.
    pub(super) batch: B,
}

/// A send queue or a receive queue. `B` is the type of [`Producer::batch`].
pub(super) struct WorkQueue<B> {
    pub(super) producer: SpinLock<Producer<B>>,
    pub(super) memory: RingMemory,
    /// A copy of the ring that never advances. The copy locates the queue's header without the lock
    /// of `producer`. The header is the words before the WQEs, in which the device reports the QP's
    /// state.
    initial_ring: WorkRing,
    doorbell: Doorbell,
    /// The attachment points to `wr_ids`, so it must be dropped before that field.
    pub(super) cq: CqAttachment,
    pub(super) wr_ids: HeapBox<WrIds>,
}

/// What the two work queues of a new QP share.
pub(super) struct QpResources<'a> {
    pub(super) memory: RingMemory,
    pub(super) doorbell: Doorbell,
    pub(super) pd: &'a Pd,
}

impl<B: Default> WorkQueue<B> {
    /// Creates a work queue that posts to `ring` and completes on `cq`. `direction` is
    /// [`WorkQueueRef::Send`] or [`WorkQueueRef::Recv`].
    pub(super) fn new(
        resources: &QpResources,
        ring: WorkRing,
        cq: &Cq,
        direction: fn(NonNull<WrIds>) -> WorkQueueRef,
    ) -> Result<Self> {
        let mut producer = SpinLock::new(Producer {
            ring,
            batch: B::default(),
        });
        if resources.pd.has_thread_domain() {
            // SAFETY: With a thread domain, the program uses the QP from one thread at a time.
            unsafe { producer.disable() };
        }
        let wr_ids = HeapBox::new(WrIds::new(ring.layout())?)?;
        // SAFETY: The field `cq` is declared, and so dropped, before the field `wr_ids`.
        let cq = unsafe { CqAttachment::new(cq, direction(wr_ids.as_non_null())) }?;
        Ok(Self {
            producer,
            memory: resources.memory,
            initial_ring: ring,
            doorbell: resources.doorbell,
            cq,
            wr_ids,
        })
    }
}

impl<B> WorkQueue<B> {
    /// Returns the QP's state, as the device last wrote it to the queue's header.
    #[inline]
    pub(super) fn qp_state(&self) -> Option<QpState> {
        self.initial_ring.qp_state(&self.memory)
    }

    /// Hands the WQEs before the head of the producer's `ring` to the device.
    #[inline(always)]
    pub(super) fn publish(&self, ring: &WorkRing, qp_num: u32) {
        self.wr_ids.publish(ring.head());
        // No doorbell is needed while the device is polling the queue.
        let needs_doorbell = ring.publish(&self.memory);
        if needs_doorbell {
            self.doorbell.ring(qp_num);
        }
    }

    /// Discards the queue's unpolled CQEs and outstanding WRs, after its QP has been reset.
    pub(super) fn reset(&self) {
        self.cq.purge();
        let mut producer = self.producer.lock();
        producer.ring.reset(&self.memory);
        self.wr_ids.reset();
    }
}

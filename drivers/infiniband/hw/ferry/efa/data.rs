// SPDX-License-Identifier: GPL-2.0

//! Posting and polling on an EFA, for kernel clients. Nothing on these paths allocates or sleeps.
//!
//! The submodules are generic over the memory and the doorbells, so that KUnit tests can run them
//! without a device. This file ties them to the real device.
//!
//! Locks nest in this order: event queue, notifier (which calls the client's completion handler),
//! CQ, send or receive queue.

mod encode;
pub(crate) mod poll;
mod recv;
mod send;
pub(crate) mod work;

pub(crate) use encode::SendConfig;
pub(crate) use recv::RecvQueue;
pub(crate) use send::SendQueue;

use super::ah::Ah;
use crate::{
    hw::ring::Dma,
    kverbs::{
        cq,
        work::QueueMode, //
    },
    verbs::mr::Mr, //
};
use ferry_abi::io::TxWqe;
use kernel::{
    prelude::*,
    sync::Arc, //
};
use poll::{
    AttachedQueue,
    Poller,
    QueueKey, //
};
use rdma::{
    qp::{
        self,
        State, //
    },
    support::IoMapping,
    wr, //
};
use work::{
    PostOutcome,
    SharedWorkQueue, //
};

/// A send queue's ring, which is in the device's own memory.
pub(crate) trait SendRing {
    /// Writes the WQE at `index`. The write may be held back until the next write barrier.
    fn write_wqe(&self, index: usize, wqe: &TxWqe) -> Result;
}

impl SendRing for IoMapping<'_> {
    fn write_wqe(&self, index: usize, wqe: &TxWqe) -> Result {
        let words: [u64; 8] = zerocopy::transmute!(*wqe);
        self.write_burst(index * size_of::<TxWqe>(), &words)
    }
}

/// The reader of a CQ's CQEs, with real DMA memory and a real doorbell.
type DevicePoller<'a> = Poller<Dma, IoMapping<'a>, qp::Ref>;
pub(crate) type KernelCq<'a> = cq::KernelCq<DevicePoller<'a>>;
/// Keeps a send or receive queue attached to the CQ on which its WRs complete, until dropped.
pub(super) type Attachment<'a> = cq::Attachment<DevicePoller<'a>>;

/// Attaches `queue`, which belongs to `qp` and completes on the ring (sub-CQ) with the index
/// `sub_cq`, to `cq`. Polling `cq` then yields the queue's completions.
///
/// This fails with `EEXIST` if the CQ already has a queue with that `key`, which is the QP's number
/// and the type of queue.
pub(super) fn attach<'a>(
    cq: &Arc<KernelCq<'a>>,
    key: QueueKey,
    sub_cq: usize,
    queue: SharedWorkQueue,
    qp: qp::Ref,
) -> Result<Attachment<'a>> {
    let node = AttachedQueue::new_node(key, sub_cq, queue, qp)?;
    Attachment::new(cq, |poller| poller.attach(key, node))
}

/// Tells the queue's CQ if a post has left WRs to flush, and returns the post's result.
fn finish_post(attachment: &Attachment<'_>, outcome: PostOutcome) -> Result {
    if outcome.needs_flush {
        attachment.request_flush();
    }
    outcome.result
}

/// The send queue and the receive queue of a kernel client's QP.
pub(crate) struct KernelQp<'a> {
    pub(super) sq: SendQueue<IoMapping<'a>, IoMapping<'a>>,
    pub(super) sq_attachment: Attachment<'a>,
    pub(super) rq: RecvQueue<Dma, IoMapping<'a>>,
    pub(super) rq_attachment: Attachment<'a>,
}

impl<'a> KernelQp<'a> {
    /// Adapts the queues to the QP's new `state`.
    ///
    /// The device must have confirmed that state, or have been reset.
    pub(crate) fn set_state(&self, state: State) {
        self.sq_attachment.set_mode(QueueMode::of_send_queue(state));
        self.rq_attachment.set_mode(QueueMode::of_recv_queue(state));
    }

    pub(crate) fn post_send<'r>(
        &self,
        wrs: impl Iterator<Item = wr::SendWr<'r, Ah<'a>, Mr<'a>>>,
    ) -> Result
    where
        'a: 'r,
    {
        let outcome = self.sq.post(wrs);
        finish_post(&self.sq_attachment, outcome)
    }

    pub(crate) fn post_recv<'r>(&self, wrs: impl Iterator<Item = wr::RecvWr<'r>>) -> Result {
        let outcome = self.rq.post(wrs);
        finish_post(&self.rq_attachment, outcome)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Posting and polling for kernel clients. Nothing on these paths allocates or sleeps.
//!
//! The modules below hold the logic, and work on any memory and doorbell so that tests can drive
//! them. This one ties them to the device and to the core.
//!
//! Locks nest in this order: event queue, notifier, completion queue, work queue.

pub(crate) mod encode;
pub(crate) mod poll;
mod recv;
mod send;
pub(crate) mod work;

pub(crate) use encode::SendRules;
pub(crate) use recv::RecvQueue;
pub(crate) use send::SendQueue;

use crate::{
    efa::ah::Ah,
    hw::ring::Dma,
    kverbs::{cq, work::Mode},
    verbs::mr::Mr, //
};
use ferry_abi::io::TxWqe;
use kernel::{prelude::*, sync::Arc};
use poll::{Member, MemberKey, Poller};
use rdma::{
    qp::{self, State},
    support::IoMapping,
    wr, //
};
use work::WorkQueue;

/// A send queue's ring in the device.
pub(crate) trait DescriptorRing {
    /// Writes a descriptor. Only a write barrier makes sure that it arrives.
    fn put(&self, index: usize, descriptor: &TxWqe) -> Result;
}

impl DescriptorRing for IoMapping<'_> {
    fn put(&self, index: usize, descriptor: &TxWqe) -> Result {
        let words: [u64; 8] = zerocopy::transmute!(*descriptor);
        self.write_burst(index * size_of::<TxWqe>(), &words)
    }
}

type DevicePoller<'a> = Poller<Dma, IoMapping<'a>, qp::Ref>;
pub(crate) type KernelCq<'a> = cq::KernelCq<DevicePoller<'a>>;
type Membership<'a> = cq::Membership<DevicePoller<'a>>;

/// `EEXIST` if the CQ already has a member with that key.
pub(crate) fn join<'a>(
    cq: &Arc<KernelCq<'a>>,
    key: MemberKey,
    ring: usize,
    work: Arc<WorkQueue>,
    qp: qp::Ref,
) -> Result<Membership<'a>> {
    let member = Member::new(key, ring, work, qp)?;
    Membership::new(cq, |poller| poller.add(key, member).map_or(Ok(key), Err))
}

/// Passes on the result of a post, which says whether it left requests to be flushed.
fn after_post(membership: &Membership<'_>, (result, to_flush): (Result, bool)) -> Result {
    if to_flush {
        membership.expect_flushes();
    }
    result
}

type Sender<'a> = (SendQueue<IoMapping<'a>, IoMapping<'a>>, Membership<'a>);
type Receiver<'a> = (RecvQueue<Dma, IoMapping<'a>>, Membership<'a>);

pub(crate) struct KernelQp<'a> {
    send: Sender<'a>,
    recv: Receiver<'a>,
}

impl<'a> KernelQp<'a> {
    pub(crate) fn new(send: Sender<'a>, recv: Receiver<'a>) -> Self {
        Self { send, recv }
    }

    /// The device has confirmed that the QP is in `state`, or has been stopped.
    pub(crate) fn enter(&self, state: State) {
        let (send, recv) = Mode::pair_for(state);
        self.send.1.set_mode(send);
        self.recv.1.set_mode(recv);
    }

    pub(crate) fn post_send<'r>(
        &self,
        requests: impl Iterator<Item = wr::SendWr<'r, Ah<'a>, Mr<'a>>>,
    ) -> Result
    where
        'a: 'r,
    {
        let (queue, membership) = &self.send;
        after_post(membership, queue.post(requests))
    }

    pub(crate) fn post_recv<'r>(&self, requests: impl Iterator<Item = wr::RecvWr<'r>>) -> Result {
        let (queue, membership) = &self.recv;
        after_post(membership, queue.post(requests))
    }
}

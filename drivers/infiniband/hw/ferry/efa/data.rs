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

use crate::{efa::ah::Ah, events::Listener, mr::Mr, ring::Dma, work::Mode};
use ferry_abi::io::SendDescriptor;
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};
use poll::{Member, MemberKey, Poller};
use rdma::{
    qp::{self, State},
    support::IoMapping,
    wc::Completions,
    wr,
    Notifier, //
};
use work::WorkQueue;

/// A send queue's ring in the device.
pub(crate) trait DescriptorRing {
    /// Writes a descriptor. Only a write barrier makes sure that it arrives.
    fn put(&self, index: usize, descriptor: &SendDescriptor) -> Result;
}

impl DescriptorRing for IoMapping<'_> {
    fn put(&self, index: usize, descriptor: &SendDescriptor) -> Result {
        let words: [u64; 8] = zerocopy::transmute!(*descriptor);
        self.write_burst(index * size_of::<SendDescriptor>(), &words)
    }
}

#[pin_data]
pub(crate) struct KernelCq<'a> {
    #[pin]
    poller: SpinLockIrq<Poller<Dma, IoMapping<'a>, qp::Ref>>,
    notifier: Arc<Notifier>,
}

/// A work queue's place in its CQ. Once this is dropped, none of its completions come out.
pub(crate) struct Membership<'a> {
    cq: Arc<KernelCq<'a>>,
    key: MemberKey,
}

impl<'a> KernelCq<'a> {
    pub(crate) fn new(
        memory: Arc<Dma>,
        depth: u32,
        rings: u16,
        doorbell: IoMapping<'a>,
        notifier: Arc<Notifier>,
    ) -> Result<Arc<Self>> {
        let poller = Poller::new(memory, depth, rings.into(), doorbell)?;
        Arc::pin_init(
            pin_init!(Self { poller <- new_spinlock_irq!(poller), notifier }),
            GFP_KERNEL,
        )
    }

    /// `EEXIST` if the CQ already has a member with that key.
    pub(crate) fn join(
        cq: &Arc<Self>,
        key: MemberKey,
        ring: usize,
        work: Arc<WorkQueue>,
        qp: qp::Ref,
    ) -> Result<Membership<'a>> {
        let member = Member::new(key, ring, work, qp)?;
        // A refused member is dropped after the lock is released.
        let refused = cq.poller.lock().add(key, member);
        refused.map_or(Ok(()), |_| Err(EEXIST))?;
        Ok(Membership {
            cq: cq.clone(),
            key,
        })
    }

    pub(crate) fn poll(&self, completions: &mut Completions<'_>) {
        self.poller.lock().poll(|qp, completion| {
            completions.push(qp, completion);
            !completions.is_full()
        });
    }

    /// Says whether there is something to poll already.
    pub(crate) fn arm(&self) -> bool {
        self.poller.lock().arm()
    }

    /// Makes a change, which says whether the client must be told of completions in software.
    fn change(&self, change: impl FnOnce(&mut Poller<Dma, IoMapping<'a>, qp::Ref>) -> bool) {
        if change(&mut self.poller.lock()) {
            self.notifier.notify_later();
        }
    }
}

impl Listener for KernelCq<'_> {
    fn handle_event(&self) {
        if self.poller.lock().take_event() {
            self.notifier.notify();
        }
    }

    fn orphan(&self) {
        self.change(Poller::orphan);
    }
}

impl Membership<'_> {
    fn set_mode(&self, mode: Mode) {
        self.cq.change(|poller| poller.set_mode(self.key, mode));
    }

    /// Passes on the result of a post, which says whether it left requests to be flushed.
    fn after_post(&self, (result, to_flush): (Result, bool)) -> Result {
        if to_flush {
            self.cq.change(Poller::expect_flushes);
        }
        result
    }
}

impl Drop for Membership<'_> {
    fn drop(&mut self) {
        // Freeing the member may sleep, so that happens after the lock is released.
        let member = self.cq.poller.lock().remove(self.key);
        drop(member);
    }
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
        requests: impl Iterator<Item = wr::Send<'r, Ah<'a>, Mr<'a>>>,
    ) -> Result
    where
        'a: 'r,
    {
        let (queue, membership) = &self.send;
        membership.after_post(queue.post(requests))
    }

    pub(crate) fn post_recv<'r>(&self, requests: impl Iterator<Item = wr::Recv<'r>>) -> Result {
        let (queue, membership) = &self.recv;
        membership.after_post(queue.post(requests))
    }
}

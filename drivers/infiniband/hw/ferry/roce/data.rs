// SPDX-License-Identifier: GPL-2.0

//! Posting and polling for kernel clients. Nothing on these paths allocates or sleeps.
//!
//! The modules below hold the logic, and work on any memory so that tests can drive them. This one
//! ties them to the device and to the core.
//!
//! Locks nest in this order: event queue, notifier, completion queue, work queue.

pub(crate) mod encode;
pub(crate) mod poll;
pub(crate) mod shared;
pub(crate) mod work;

use super::{queue::Pages, Roce};
use crate::{
    events::Listener,
    mr::Mr,
    work::{Doorbell, Mode}, //
};
use encode::SendRules;
use ferry_abi::roce::{
    admin::{CreateQp, Transport},
    io::Address,
    queue::Shape, //
};
use kernel::{
    prelude::*,
    rbtree::RBTreeNodeReservation,
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};
use poll::{Poller, Source};
use rdma::{
    qp::{self, Init, State},
    support::IoMapping,
    wc::Completions,
    wr,
    Notifier, //
};
use shared::SharedQueue;
use work::{Posted, Work, WorkQueue};

#[pin_data]
pub(crate) struct KernelCq {
    #[pin]
    poller: SpinLockIrq<Poller<Pages, qp::Ref>>,
    notifier: Arc<Notifier>,
}

impl KernelCq {
    pub(super) fn new(
        pages: Arc<Pages>,
        shape: Shape,
        notifier: Arc<Notifier>,
    ) -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self { poller <- new_spinlock_irq!(Poller::new(pages, shape)), notifier }),
            GFP_KERNEL,
        )
    }

    pub(super) fn poll(&self, completions: &mut Completions<'_>) {
        self.poller.lock().poll(|qp, completion| {
            completions.push(qp, completion);
            !completions.is_full()
        });
    }

    /// Says whether there is something to poll already.
    pub(super) fn arm(&self, solicited_only: bool) -> bool {
        self.poller.lock().arm(solicited_only)
    }

    /// Makes a change, which says whether the client must be told of completions in software.
    fn change(&self, change: impl FnOnce(&mut Poller<Pages, qp::Ref>) -> bool) {
        if change(&mut self.poller.lock()) {
            self.notifier.notify_later();
        }
    }
}

impl Listener for KernelCq {
    fn handle_event(&self) {
        if self.poller.lock().take_event() {
            self.notifier.notify();
        }
    }

    fn orphan(&self) {
        self.change(Poller::orphan);
    }
}

/// A queue's place in its CQ. Once this is dropped, none of its completions come out.
struct Membership {
    cq: Arc<KernelCq>,
    cookie: u32,
}

impl Membership {
    fn new(cq: &Arc<KernelCq>, source: Source<Pages>, qp: &qp::Ref) -> Result<Self> {
        let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
        Ok(Self {
            cookie: cq.poller.lock().add(node, source, qp.clone()),
            cq: cq.clone(),
        })
    }

    fn set_mode(&self, mode: Mode) {
        self.cq.change(|poller| poller.set_mode(self.cookie, mode));
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // Freeing the member may sleep, so that happens after the lock is released.
        let member = self.cq.poller.lock().remove(self.cookie);
        drop(member);
    }
}

pub(crate) struct KernelQp<'a> {
    rules: SendRules,
    send: (Arc<WorkQueue<Pages>>, Membership),
    /// No queue of its own if it has a shared one.
    recv: (Option<Arc<WorkQueue<Pages>>>, Membership),
    doorbell: IoMapping<'a>,
    number: u32,
    reference: qp::Ref,
}

impl<'a> KernelQp<'a> {
    /// The queues of the QP that `command` will make. This sets the command's cookies.
    pub(super) fn new(
        command: &mut CreateQp,
        pages: &Arc<Pages>,
        (send_cq, recv_cq): (&Arc<KernelCq>, &Arc<KernelCq>),
        shared: Option<&Arc<SharedQueue<Pages>>>,
        doorbell: IoMapping<'a>,
        init: &Init<'_, Roce<'a>>,
    ) -> Result<Self> {
        let send = Work::queue(pages.clone(), 0, command.send)?;
        let (recv, source) = match shared {
            Some(shared) => (None, Source::Shared(shared.clone())),
            None => {
                let recv = Work::queue(pages.clone(), command.send.bytes(), command.recv)?;
                (Some(recv.clone()), Source::Own(recv))
            }
        };
        let sender = Membership::new(send_cq, Source::Own(send.clone()), &init.reference)?;
        let receiver = Membership::new(recv_cq, source, &init.reference)?;
        (command.send_cookie, command.recv_cookie) = (sender.cookie, receiver.cookie);
        let transport = Transport::from_raw(command.transport).ok_or(EINVAL)?;
        Ok(Self {
            rules: SendRules {
                transport,
                signal_all: init.signal_all,
            },
            send: (send, sender),
            recv: (recv, receiver),
            doorbell,
            number: 0,
            reference: init.reference.clone(),
        })
    }

    pub(super) fn set_number(&mut self, number: u32) {
        self.number = number;
    }

    /// The device has confirmed that the QP is in `state`, or has been stopped.
    pub(super) fn enter(&self, state: State) {
        let (send, recv) = Mode::pair_for(state);
        self.send.1.set_mode(send);
        self.recv.1.set_mode(recv);
    }

    /// Stands in for a stopped device: a client that drains a shared queue waits for this event.
    pub(super) fn report_last_receive(&self) {
        if self.recv.0.is_none() {
            self.reference.report(qp::Event::LastReceive);
        }
    }

    fn after_post(&self, membership: &Membership, (result, posted): (Result, Posted)) -> Result {
        match posted {
            Posted::Seen => {}
            Posted::Unseen => self.doorbell.ring(self.number),
            Posted::ToFlush => membership.cq.change(Poller::expect_flushes),
        }
        result
    }

    pub(super) fn post_send<'r>(
        &self,
        requests: impl Iterator<Item = wr::Send<'r, Address, Mr<'a>>>,
    ) -> Result
    where
        'a: 'r,
    {
        let outcome = self.send.0.lock().post_sends(&self.rules, requests);
        self.after_post(&self.send.1, outcome)
    }

    pub(super) fn post_recv<'r>(&self, requests: impl Iterator<Item = wr::Recv<'r>>) -> Result {
        let outcome = self
            .recv
            .0
            .as_ref()
            .ok_or(EINVAL)?
            .lock()
            .post_receives(requests);
        self.after_post(&self.recv.1, outcome)
    }
}

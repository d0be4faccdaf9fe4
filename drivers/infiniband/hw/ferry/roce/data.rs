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
    kverbs::{
        cq,
        work::{Doorbell, Mode},
    },
    verbs::mr::Mr, //
};
use encode::SendRules;
use ferry_abi::roce::{
    admin::{CreateQp, QpType},
    io::AddressVector, //
};
use kernel::{
    prelude::*,
    rbtree::RBTreeNodeReservation,
    sync::Arc, //
};
use poll::{Poller, Source};
use rdma::{
    qp::{self, Init, State},
    support::IoMapping,
    wr, //
};
use shared::SharedQueue;
use work::{Posted, Work, WorkQueue};

pub(crate) type KernelCq = cq::KernelCq<Poller<Pages, qp::Ref>>;
type Membership = cq::Membership<Poller<Pages, qp::Ref>>;

fn join(cq: &Arc<KernelCq>, source: Source<Pages>, qp: &qp::Ref) -> Result<Membership> {
    let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
    Membership::new(cq, |poller| Ok(poller.add(node, source, qp.clone())))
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
        let send = Work::queue(pages.clone(), 0, command.sq)?;
        let (recv, source) = match shared {
            Some(shared) => (None, Source::Shared(shared.clone())),
            None => {
                let recv = Work::queue(pages.clone(), command.sq.queue_size(), command.rq)?;
                (Some(recv.clone()), Source::Own(recv))
            }
        };
        let sender = join(send_cq, Source::Own(send.clone()), &init.qp_ref)?;
        let receiver = join(recv_cq, source, &init.qp_ref)?;
        (command.send_cookie, command.recv_cookie) = (sender.key, receiver.key);
        let transport = QpType::from_raw(command.qp_type).ok_or(EINVAL)?;
        Ok(Self {
            rules: SendRules {
                transport,
                signal_all: init.sq_sig_type == rdma::qp::SigType::AllWr,
            },
            send: (send, sender),
            recv: (recv, receiver),
            doorbell,
            number: 0,
            reference: init.qp_ref.clone(),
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
            self.reference.report(qp::Event::LastWqeReached);
        }
    }

    fn after_post(&self, membership: &Membership, (result, posted): (Result, Posted)) -> Result {
        match posted {
            Posted::Seen => {}
            Posted::Unseen => self.doorbell.ring(self.number),
            Posted::ToFlush => membership.expect_flushes(),
        }
        result
    }

    pub(super) fn post_send<'r>(
        &self,
        requests: impl Iterator<Item = wr::SendWr<'r, AddressVector, Mr<'a>>>,
    ) -> Result
    where
        'a: 'r,
    {
        let outcome = self.send.0.lock().post_sends(&self.rules, requests);
        self.after_post(&self.send.1, outcome)
    }

    pub(super) fn post_recv<'r>(&self, requests: impl Iterator<Item = wr::RecvWr<'r>>) -> Result {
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

// SPDX-License-Identifier: GPL-2.0

//! Posting and polling on the RoCE device, for kernel clients. Nothing on these paths allocates or
//! sleeps.
//!
//! The submodules are generic over the memory, so that KUnit tests can run them without a device.
//! This file ties them to the real device. The rings themselves are in [`ferry_abi::roce::queue`],
//! which the libibverbs provider `libferry` also uses.
//!
//! Locks nest in this order: event queue, notifier (which calls the client's completion handler),
//! CQ, send or receive queue.
//!
//! A queue is *attached* to the CQ on which its WRs complete, and gets a *cookie* from that CQ: a
//! number that the device repeats in each of the queue's CQEs.

pub(crate) mod encode;
pub(crate) mod poll;
pub(crate) mod srq;
pub(crate) mod work;

use super::{
    queue::KernelPages,
    Roce, //
};
use crate::{
    kverbs::{
        cq,
        work::{
            Doorbell,
            QueueMode, //
        }, //
    },
    verbs::mr::Mr, //
};
use encode::SendConfig;
use ferry_abi::roce::{
    admin::{
        CreateQp,
        QpType, //
    },
    io::AddressVector, //
};
use kernel::{
    prelude::*,
    rbtree::RBTreeNodeReservation,
    sync::Arc, //
};
use poll::{
    Poller,
    Queue, //
};
use rdma::{
    qp::{
        self,
        Init,
        State, //
    },
    support::IoMapping,
    wr, //
};
use srq::SharedSrq;
use work::{
    AfterPost,
    SharedWorkQueue,
    WorkQueue, //
};

/// The reader of a CQ's CQEs, with real DMA memory.
type DevicePoller = Poller<KernelPages, qp::Ref>;
pub(crate) type KernelCq = cq::KernelCq<DevicePoller>;
/// Keeps a queue attached to its CQ, until dropped.
type Attachment = cq::Attachment<DevicePoller>;

/// Attaches `queue`, which `qp` uses, to `cq`. The attachment's `key` field is the queue's cookie.
fn attach(cq: &Arc<KernelCq>, queue: Queue<KernelPages>, qp: &qp::Ref) -> Result<Attachment> {
    let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
    Attachment::new(cq, |poller| Ok(poller.attach(node, queue, qp.clone())))
}

/// The send queue and the receive queue of a kernel client's QP.
pub(crate) struct KernelQp<'a> {
    config: SendConfig,
    sq: SharedWorkQueue<KernelPages>,
    sq_attachment: Attachment,
    /// This is `None` if the QP receives from an SRQ.
    rq: Option<SharedWorkQueue<KernelPages>>,
    /// Attaches the QP's receive queue or, in its place, the SRQ.
    rq_attachment: Attachment,
    /// All kernel clients' QPs share this doorbell, so the value that is written is the QP's
    /// number.
    doorbell: IoMapping<'a>,
    /// This is 0 until the device has created the QP.
    pub(super) qp_num: u32,
    qp_ref: qp::Ref,
}

impl<'a> KernelQp<'a> {
    /// Sets up the queues, in `pages`, of the QP that `command` is about to create.
    ///
    /// This attaches the queues to their CQs, and stores their cookies in `command`.
    pub(super) fn new(
        command: &mut CreateQp,
        pages: &Arc<KernelPages>,
        send_cq: &Arc<KernelCq>,
        recv_cq: &Arc<KernelCq>,
        srq: Option<&SharedSrq<KernelPages>>,
        doorbell: IoMapping<'a>,
        init: &Init<'_, Roce<'a>>,
    ) -> Result<Self> {
        // The send queue starts at offset 0.
        let sq = WorkQueue::new_shared(pages.clone(), 0, command.sq)?;
        let (rq, recv_queue) = match srq {
            Some(srq) => (None, Queue::Srq(srq.clone())),
            None => {
                // The receive queue follows the send queue in memory.
                let offset = command.sq.queue_size();
                let rq = WorkQueue::new_shared(pages.clone(), offset, command.rq)?;
                (Some(rq.clone()), Queue::Qp(rq))
            }
        };
        let sq_attachment = attach(send_cq, Queue::Qp(sq.clone()), &init.qp_ref)?;
        let rq_attachment = attach(recv_cq, recv_queue, &init.qp_ref)?;
        command.send_cookie = sq_attachment.key;
        command.recv_cookie = rq_attachment.key;
        let config = SendConfig {
            qp_type: QpType::from_raw(command.qp_type).ok_or(EINVAL)?,
            sq_sig_type: init.sq_sig_type,
        };
        Ok(Self {
            config,
            sq,
            sq_attachment,
            rq,
            rq_attachment,
            doorbell,
            qp_num: 0,
            qp_ref: init.qp_ref.clone(),
        })
    }

    /// Adapts the queues to the QP's new `state`.
    ///
    /// The device must have confirmed that state, or have been reset.
    pub(super) fn set_state(&self, state: State) {
        self.sq_attachment.set_mode(QueueMode::of_send_queue(state));
        self.rq_attachment.set_mode(QueueMode::of_recv_queue(state));
    }

    /// Raises `IB_EVENT_QP_LAST_WQE_REACHED` in place of a device that has been reset.
    ///
    /// A client that drains a QP with an SRQ waits for this event. Other QPs do not get it.
    pub(super) fn report_last_wqe_reached(&self) {
        if self.rq.is_none() {
            self.qp_ref.report(qp::Event::LastWqeReached);
        }
    }

    /// Does what remains to be done after a post, once the queue's lock has been released.
    fn finish_post(&self, attachment: &Attachment, after_post: AfterPost) {
        match after_post {
            AfterPost::Nothing => {}
            AfterPost::RingDoorbell => self.doorbell.ring(self.qp_num),
            AfterPost::RequestFlush => attachment.request_flush(),
        }
    }

    pub(super) fn post_send<'r>(
        &self,
        wrs: impl Iterator<Item = wr::SendWr<'r, AddressVector, Mr<'a>>>,
    ) -> Result
    where
        'a: 'r,
    {
        let (result, after_post) = self.sq.lock().post_send(&self.config, wrs);
        self.finish_post(&self.sq_attachment, after_post);
        result
    }

    pub(super) fn post_recv<'r>(&self, wrs: impl Iterator<Item = wr::RecvWr<'r>>) -> Result {
        let rq = self.rq.as_ref().ok_or(EINVAL)?;
        let (result, after_post) = rq.lock().post_recv(wrs);
        self.finish_post(&self.rq_attachment, after_post);
        result
    }
}

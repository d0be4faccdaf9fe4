// SPDX-License-Identifier: GPL-2.0

//! Polls a kernel client's CQ on an EFA, and flushes WRs in software.
//!
//! A CQE names its WR by the QP's number, the type of queue and a `req_id`, the 16-bit number that
//! the driver gave the WR. A CQE that names no outstanding WR is skipped: it is left over from an
//! earlier QP, or the device is faulty.
//!
//! A CQ consists of one or more rings, the *sub-CQs*. A send or receive queue is *attached* to the
//! CQ on which its WRs complete. A queue is *flushing* once `modify_qp` has moved its QP to the
//! error state, or the device has been reset, and the driver then completes its WRs with a flush
//! error.

use super::work::SharedWorkQueue;
use crate::{
    hw::ring::Memory,
    kverbs::{
        cq::{
            CqPoller,
            CqState, //
        },
        work::{
            Doorbell,
            QueueMode,
            WrRecord, //
        }, //
    }, //
};
use core::ops::ControlFlow;
use ferry_abi::{
    admin::Qpn,
    io::{
        self,
        CompStatus,
        Cqe,
        QueueType,
        SendOpType, //
    },
    ring::Cursor, //
};
use kernel::{
    prelude::*,
    rbtree::{
        RBTree,
        RBTreeNode, //
    },
    sync::Arc, //
};
use rdma::wc::{
    CqNotify,
    Opcode,
    Status,
    Wc, //
};

/// Identifies a send or receive queue, as its CQEs do.
pub(crate) type QueueKey = (Qpn, QueueType);

type QueueNode<Q> = RBTreeNode<QueueKey, AttachedQueue<Q>>;

/// A send or receive queue whose WRs complete on this CQ. `Q` identifies its QP to the client.
pub(crate) struct AttachedQueue<Q> {
    qp: Q,
    queue: SharedWorkQueue,
    /// The index of the sub-CQ to which the device writes the queue's CQEs.
    sub_cq: usize,
    /// CQEs before this position in the sub-CQ are stale. They were written for an earlier QP with
    /// the same number, or before this QP was last moved to the reset state.
    first_valid_position: u64,
}

impl<Q> AttachedQueue<Q> {
    /// Allocates the node that [`Poller::attach`], which runs under a spinlock, needs for a queue.
    pub(crate) fn new_node(
        key: QueueKey,
        sub_cq: usize,
        queue: SharedWorkQueue,
        qp: Q,
    ) -> Result<QueueNode<Q>> {
        let attached = Self {
            qp,
            queue,
            sub_cq,
            first_valid_position: 0,
        };
        RBTreeNode::new(key, attached, GFP_KERNEL)
    }
}

/// A CQE, with the place where it was found.
struct PolledCqe {
    cqe: Cqe,
    sub_cq: usize,
    /// The number of CQEs that the sub-CQ has had before this one.
    position: u64,
}

/// The consumer of a CQ in the memory `M`, with the doorbell `D`. `Q` identifies a QP.
pub(crate) struct Poller<M, D, Q> {
    memory: Arc<M>,
    doorbell: D,
    /// For each sub-CQ, the place of the next CQE to read.
    sub_cqs: KVec<Cursor>,
    /// The sub-CQ to look at first. The sub-CQs take turns, so that a busy one starves no other.
    next_sub_cq: usize,
    queues: RBTree<QueueKey, AttachedQueue<Q>>,
    /// The number of CQEs that have been read from all sub-CQs together.
    consumer_index: u16,
    /// The number of completion events so far, which the doorbell repeats as `cmd_sn`.
    event_count: u32,
    state: CqState,
}

/// Translates the status in a CQE into that of a work completion.
fn wc_status(cqe_status: u8) -> Status {
    use CompStatus::*;
    match CompStatus::from_raw(cqe_status) {
        Some(Ok) => Status::Success,
        Some(Flushed) => Status::WrFlushErr,
        Some(LocalErrorQpInternalError | LocalErrorUnsupportedOp | LocalErrorInvalidAh) => {
            Status::LocQpOpErr
        }
        Some(LocalErrorInvalidLkey) => Status::LocProtErr,
        Some(LocalErrorBadLength) => Status::LocLenErr,
        Some(RemoteErrorBadAddress) => Status::RemAccessErr,
        Some(RemoteErrorAbort) => Status::RemAbortErr,
        Some(RemoteErrorBadDestQpn) => Status::RemInvRdReqErr,
        Some(RemoteErrorRnr) => Status::RnrRetryExcErr,
        Some(RemoteErrorBadLength | RemoteErrorFeatureMismatch) => Status::RemInvReqErr,
        Some(RemoteErrorBadStatus) => Status::BadRespErr,
        Some(LocalErrorUnrespRemote | LocalErrorUnreachRemote) => Status::RespTimeoutErr,
        Some(RemoteErrorUnknownPeer) => Status::RemOpErr,
        None => Status::GeneralErr,
    }
}

/// Builds the work completion of `wr`.
///
/// Only the status, and what a receive has received, are taken from the device's `cqe`.
fn work_completion(wr: WrRecord, cqe: &Cqe) -> Wc {
    let mut wc = Wc::new(wr.token, wr.opcode, wc_status(cqe.status));
    wc.vendor_err = cqe.status.into();
    if wc.status != Status::Success {
        return wc;
    }
    if wr.opcode != Opcode::Recv {
        wc.byte_len = wr.length;
        return wc;
    }

    if cqe.op_type() == Some(SendOpType::RdmaWrite) {
        wc.opcode = Opcode::RecvRdmaWithImm;
    } else if cqe.byte_len() > wr.length {
        // A client that believed this length would read beyond its buffers.
        wc.status = Status::GeneralErr;
        return wc;
    }
    wc.byte_len = cqe.byte_len();
    if cqe.flags & Cqe::HAS_IMM != 0 {
        wc.imm_data = Some(cqe.imm);
    }
    wc.src_qp = cqe.src_qp_num.0.into();
    // EFA has no LIDs. As in `libefa`, the field holds the number of the AH for the sender.
    wc.slid = cqe.ah.0.into();
    wc
}

impl<M: Memory, D: Doorbell + Unpin, Q: Unpin> Poller<M, D, Q> {
    /// Creates the poller of a new CQ, whose `num_sub_cqs` sub-CQs each have `depth` entries.
    pub(crate) fn new(memory: Arc<M>, depth: u32, num_sub_cqs: usize, doorbell: D) -> Result<Self> {
        let start = Cursor::new(depth).ok_or(EINVAL)?;
        Ok(Self {
            memory,
            doorbell,
            sub_cqs: KVec::from_elem(start, num_sub_cqs, GFP_KERNEL | __GFP_NOWARN)?,
            next_sub_cq: 0,
            queues: RBTree::new(),
            consumer_index: 0,
            event_count: 0,
            state: CqState::default(),
        })
    }

    /// Attaches a new queue and returns its `key`. If another queue has that key, `node` is handed
    /// back.
    pub(crate) fn attach(
        &mut self,
        key: QueueKey,
        node: QueueNode<Q>,
    ) -> Result<QueueKey, QueueNode<Q>> {
        if self.queues.get(&key).is_some() {
            return Err(node);
        }
        self.queues.insert(node);
        self.state.has_had_queue = true;
        // Entering `QueueMode::Reset` marks the CQEs of an earlier QP with the same number as
        // stale.
        self.set_mode(key, QueueMode::Reset);
        Ok(key)
    }

    /// Returns the position after the last CQE that the device has written to `sub_cq`.
    fn producer_position(&self, sub_cq: usize) -> Option<u64> {
        let mut cursor = *self.sub_cqs.get(sub_cq)?;
        for _ in 0..cursor.depth() {
            if self.memory.peek::<Cqe>(sub_cq, cursor).is_none() {
                break;
            }
            cursor.advance();
        }
        Some(cursor.count())
    }

    /// Returns the value for the doorbell that tells the device how far the CQ has been read.
    fn doorbell_value(&self) -> u32 {
        io::CQ_DB_CONSUMER_INDEX.put(self.consumer_index) | io::CQ_DB_CMD_SN.put(self.event_count)
    }

    /// Returns whether any sub-CQ has a CQE to read.
    fn has_cqe(&self) -> bool {
        let mut sub_cqs = self.sub_cqs.iter().enumerate();
        sub_cqs.any(|(sub_cq, &cursor)| self.memory.peek::<Cqe>(sub_cq, cursor).is_some())
    }

    /// Consumes a CQE from the next sub-CQ that has one.
    fn next_cqe(&mut self) -> Option<PolledCqe> {
        let first = self.next_sub_cq;
        for sub_cq in Iterator::chain(first..self.sub_cqs.len(), 0..first) {
            let cursor = &mut self.sub_cqs[sub_cq];
            let Some(cqe) = self.memory.peek(sub_cq, *cursor) else {
                continue;
            };
            let position = cursor.count();
            cursor.advance();
            self.next_sub_cq = sub_cq + 1;
            self.consumer_index = self.consumer_index.wrapping_add(1);
            return Some(PolledCqe {
                cqe,
                sub_cq,
                position,
            });
        }
        None
    }

    /// Removes the WR that a CQE completes from its queue, and returns the WR with its QP. Returns
    /// `None` if the CQE is to be skipped.
    fn complete_wr(&self, polled: &PolledCqe) -> Option<(&Q, WrRecord)> {
        let cqe = &polled.cqe;
        let attached = self.queues.get(&(cqe.qp_num, cqe.queue_type()?))?;
        let is_stale = polled.position < attached.first_valid_position;
        let has_no_wr = cqe.flags & Cqe::UNSOLICITED != 0;
        if attached.sub_cq != polled.sub_cq || is_stale || has_no_wr {
            return None;
        }
        let wr = attached.queue.lock().complete(cqe.req_id)?;
        Some((&attached.qp, wr))
    }

    /// Completes the WRs of all flushing queues, oldest first, until `deliver` breaks off.
    fn flush(&self, deliver: &mut impl FnMut(&Q, &Wc) -> ControlFlow<()>) -> ControlFlow<()> {
        let flush_cqe = Cqe {
            status: CompStatus::Flushed as u8,
            ..Default::default()
        };
        for attached in self.queues.values() {
            let mut queue = attached.queue.lock();
            while let Some(wr) = queue.flush_oldest() {
                deliver(&attached.qp, &work_completion(wr, &flush_cqe))?;
            }
        }
        ControlFlow::Continue(())
    }
}

impl<M: Memory, D: Doorbell + Unpin, Q: Unpin> CqPoller for Poller<M, D, Q> {
    type Key = QueueKey;
    type Qp = Q;
    type Detached = QueueNode<Q>;

    fn state(&mut self) -> &mut CqState {
        &mut self.state
    }

    fn detach(&mut self, key: QueueKey) -> Option<Self::Detached> {
        self.queues.remove_node(&key)
    }

    fn apply_mode(&mut self, key: QueueKey, mode: QueueMode) {
        // `QueueMode::Reset` discards the queue's WRs, so its CQEs written so far become stale.
        let end_of_stale_cqes = match self.queues.get(&key) {
            Some(attached) if mode == QueueMode::Reset => self.producer_position(attached.sub_cq),
            _ => None,
        };
        let Some(attached) = self.queues.get_mut(&key) else {
            return;
        };
        attached.queue.lock().set_mode(mode);
        if let Some(position) = end_of_stale_cqes {
            attached.first_valid_position = position;
        }
    }

    fn start_flushing(&mut self) {
        for attached in self.queues.values() {
            let mut queue = attached.queue.lock();
            if queue.mode() != QueueMode::Reset {
                queue.set_mode(QueueMode::Flushing);
            }
        }
    }

    fn arm(&mut self, notify: CqNotify) -> Result<bool> {
        if notify == CqNotify::Solicited {
            return Err(EOPNOTSUPP);
        }
        self.state.is_armed = true;
        self.doorbell.ring(self.doorbell_value() | io::CQ_DB_ARM);
        Ok(self.state.needs_flush || self.has_cqe())
    }

    fn count_event(&mut self) {
        self.event_count = self.event_count.wrapping_add(1);
    }

    fn poll(&mut self, mut deliver: impl FnMut(&Q, &Wc) -> ControlFlow<()>) {
        let index_at_start = self.consumer_index;
        // The loop is bounded, because a faulty device could write useless CQEs forever.
        let total_depth: usize = self.sub_cqs.iter().map(|cursor| cursor.depth()).sum();
        for _ in 0..=total_depth {
            let Some(polled) = self.next_cqe() else {
                // Flushing comes last, so that a WR that has a CQE gets its real status.
                if self.state.needs_flush {
                    let flow = self.flush(&mut deliver);
                    // If `deliver` has broken off, WRs may be left for the next poll to flush.
                    self.state.needs_flush = flow.is_break();
                }
                break;
            };
            let Some((qp, wr)) = self.complete_wr(&polled) else {
                continue;
            };
            let flow = deliver(qp, &work_completion(wr, &polled.cqe));
            if flow.is_break() {
                break;
            }
        }
        if self.consumer_index != index_at_start {
            self.doorbell.ring(self.doorbell_value());
        }
    }
}

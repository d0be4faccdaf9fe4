// SPDX-License-Identifier: GPL-2.0

//! Polling a completion queue, and flushing in software.

use super::work::WorkQueue;
use crate::{
    hw::ring::Memory,
    kverbs::{
        cq::{Poll, Watch},
        work::{Doorbell, Mode, Request},
    }, //
};
use ferry_abi::{
    admin::Qpn,
    io::{self, CompStatus, Cqe, QueueType, SendOpType},
    ring::Cursor, //
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::Arc, //
};
use rdma::wc::{Opcode, Status, Wc};

pub(crate) type MemberKey = (Qpn, QueueType);
type Node<Q> = RBTreeNode<MemberKey, Member<Q>>;

/// A work queue that completes here. `Q` names its QP to the client.
pub(crate) struct Member<Q> {
    qp: Q,
    work: Arc<WorkQueue>,
    ring: usize,
    /// Entries before this position are from an earlier QP of this number, or from before a reset.
    fresh_from: u64,
}

impl<Q> Member<Q> {
    pub(crate) fn new(key: MemberKey, ring: usize, work: Arc<WorkQueue>, qp: Q) -> Result<Node<Q>> {
        RBTreeNode::new(
            key,
            Self {
                qp,
                work,
                ring,
                fresh_from: 0,
            },
            GFP_KERNEL,
        )
    }
}

pub(crate) struct Poller<M, D, Q> {
    memory: Arc<M>,
    doorbell: D,
    rings: KVec<Cursor>,
    /// Rings take turns, so that a busy one cannot hide another.
    next_ring: usize,
    members: RBTree<MemberKey, Member<Q>>,
    consumed: u16,
    events: u32,
    watch: Watch,
}

fn status_of(outcome: u8) -> Status {
    use CompStatus::*;
    match CompStatus::from_raw(outcome) {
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

/// What the client learns of `request`. Only the outcome and the sender are the device's word.
fn completion_of(request: Request, entry: &Cqe) -> Wc {
    let mut completion = Wc::new(request.id, request.opcode, status_of(entry.status));
    completion.vendor_err = entry.status.into();
    match request.opcode {
        _ if completion.status != Status::Success => {}
        Opcode::Recv
            if entry.op_type() != Some(SendOpType::RdmaWrite)
                && entry.byte_len() > request.length =>
        {
            // The client would read beyond its buffers.
            completion.status = Status::GeneralErr;
        }
        Opcode::Recv => {
            if entry.op_type() == Some(SendOpType::RdmaWrite) {
                completion.opcode = Opcode::RecvRdmaWithImm;
            }
            completion.byte_len = entry.byte_len();
            completion.imm_data = (entry.flags & Cqe::HAS_IMM != 0).then_some(entry.imm);
            completion.src_qp = entry.src_qp_num.0.into();
            completion.slid = entry.ah.0.into();
        }
        _ => completion.byte_len = request.length,
    }
    completion
}

impl<M: Memory, D: Doorbell + Unpin, Q: Unpin> Poller<M, D, Q> {
    pub(crate) fn new(memory: Arc<M>, depth: u32, rings: usize, doorbell: D) -> Result<Self> {
        Ok(Self {
            memory,
            doorbell,
            rings: KVec::from_elem(
                Cursor::new(depth).ok_or(EINVAL)?,
                rings,
                GFP_KERNEL | __GFP_NOWARN,
            )?,
            next_ring: 0,
            members: RBTree::new(),
            consumed: 0,
            events: 0,
            watch: Watch::default(),
        })
    }

    /// Adds a member, which must be new. If its key is taken, it is handed back.
    pub(crate) fn add(&mut self, key: MemberKey, member: Node<Q>) -> Option<Node<Q>> {
        if self.members.get(&key).is_some() {
            return Some(member);
        }
        self.members.insert(member);
        self.watch.used = true;
        self.set_mode(key, Mode::Reset);
        None
    }

    /// The position after the last entry that the device has written to a ring.
    fn end_of(&self, ring: usize) -> Option<u64> {
        let mut cursor = *self.rings.get(ring)?;
        for _ in 0..cursor.depth() {
            if self.memory.peek::<Cqe>(ring, cursor).is_none() {
                break;
            }
            cursor.advance();
        }
        Some(cursor.count())
    }

    fn ring_doorbell(&self, arm: u32) {
        self.doorbell.ring(
            io::CQ_DB_CONSUMER_INDEX.put(self.consumed) | io::CQ_DB_CMD_SN.put(self.events) | arm,
        );
    }

    /// The next entry, with its ring and its position there.
    fn next_entry(&mut self) -> Option<(Cqe, usize, u64)> {
        let count = self.rings.len();
        for ring in Iterator::chain(self.next_ring..count, 0..self.next_ring) {
            let cursor = &mut self.rings[ring];
            if let Some(entry) = self.memory.peek(ring, *cursor) {
                let position = cursor.count();
                cursor.advance();
                self.next_ring = ring + 1;
                self.consumed = self.consumed.wrapping_add(1);
                return Some((entry, ring, position));
            }
        }
        None
    }

    /// The request that an entry ends. An entry that ends none is stale, or made up.
    fn claim(&self, entry: &Cqe, ring: usize, position: u64) -> Option<(&Q, Request)> {
        let member = self.members.get(&(entry.qp_num, entry.queue_type()?))?;
        if member.ring != ring
            || position < member.fresh_from
            || entry.flags & Cqe::UNSOLICITED != 0
        {
            return None;
        }
        let request = member.work.lock().slots.complete(entry.req_id)?;
        Some((&member.qp, request))
    }

    /// Flushes in the order of posting, and says whether it got to the end.
    fn flush(&self, deliver: &mut impl FnMut(&Q, &Wc) -> bool) -> bool {
        let flushed = Cqe {
            status: CompStatus::Flushed as u8,
            ..Default::default()
        };
        self.members.values().all(|member| {
            let mut work = member.work.lock();
            let flushing = work.mode() == Mode::Flushing;
            let mut requests =
                core::iter::from_fn(|| flushing.then(|| work.slots.take_oldest())?);
            requests.all(|request| deliver(&member.qp, &completion_of(request, &flushed)))
        })
    }
}

impl<M: Memory, D: Doorbell + Unpin, Q: Unpin> Poll for Poller<M, D, Q> {
    type Key = MemberKey;
    type Qp = Q;
    type Removed = Node<Q>;

    fn watch(&mut self) -> &mut Watch {
        &mut self.watch
    }

    fn remove(&mut self, key: MemberKey) -> Option<Self::Removed> {
        self.members.remove_node(&key)
    }

    fn apply_mode(&mut self, key: MemberKey, mode: Mode) {
        let end = self
            .members
            .get(&key)
            .filter(|_| mode == Mode::Reset)
            .and_then(|member| self.end_of(member.ring));
        if let Some(member) = self.members.get_mut(&key) {
            member.work.lock().set_mode(mode);
            member.fresh_from = end.unwrap_or(member.fresh_from);
        }
    }

    fn start_flushing(&mut self) {
        for member in self.members.values() {
            let mut work = member.work.lock();
            if work.mode() != Mode::Reset {
                work.set_mode(Mode::Flushing);
            }
        }
    }

    fn arm(&mut self, solicited_only: bool) -> Result<bool> {
        if solicited_only {
            return Err(EOPNOTSUPP);
        }
        self.watch.armed = true;
        self.ring_doorbell(io::CQ_DB_ARM);
        let mut rings = self.rings.iter().enumerate();
        Ok(self.watch.to_flush
            || rings.any(|(ring, &cursor)| self.memory.peek::<Cqe>(ring, cursor).is_some()))
    }

    fn count_event(&mut self) {
        self.events = self.events.wrapping_add(1);
    }

    fn poll(&mut self, mut deliver: impl FnMut(&Q, &Wc) -> bool) {
        let before = self.consumed;
        // One lap at most: a device could write entries that end nothing for ever.
        for _ in 0..=self.rings.iter().map(|ring| ring.depth()).sum::<usize>() {
            let Some((entry, ring, position)) = self.next_entry() else {
                // Only now, so that what the device did complete comes out as it ended.
                self.watch.to_flush = self.watch.to_flush && !self.flush(&mut deliver);
                break;
            };
            if self
                .claim(&entry, ring, position)
                .is_some_and(|(qp, request)| !deliver(qp, &completion_of(request, &entry)))
            {
                break;
            }
        }
        if self.consumed != before {
            self.ring_doorbell(0);
        }
    }
}

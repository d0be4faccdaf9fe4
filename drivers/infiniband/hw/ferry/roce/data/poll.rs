// SPDX-License-Identifier: GPL-2.0

//! Polls a kernel client's CQ on the RoCE device, and flushes WRs in software.
//!
//! A CQE names its queue by a *cookie*, a number that the driver chooses when it creates the QP,
//! and its WR by a *tag*: the WQE's sequence number in a QP's queue, or the WR's index in an SRQ's
//! table. A CQE that names no outstanding WR is skipped.
//!
//! A queue is *flushing* once `modify_qp` has moved its QP to the error state, or the device has
//! been reset. The driver then completes its WRs with a flush error.

use super::{
    srq::SharedSrq,
    work::{
        Retired,
        SharedWorkQueue, //
    }, //
};
use crate::kverbs::{
    cq::{
        CqPoller,
        CqState, //
    },
    work::{
        QueueMode,
        WrRecord, //
    }, //
};
use core::ops::ControlFlow;
use ferry_abi::roce::{
    io::{
        self,
        Cqe,
        WqeOpcode, //
    },
    queue::{
        CompletionRing,
        QueueMemory,
        RingLayout, //
    }, //
};
use kernel::{
    prelude::*,
    rbtree::{
        RBTree,
        RBTreeNode,
        RBTreeNodeReservation, //
    },
    sync::Arc, //
};
use rdma::wc::{
    CqNotify,
    NetworkType,
    Opcode,
    Status,
    Wc, //
};

/// A service level has 4 bits.
const SL_MASK: u8 = 0xf;
/// A VLAN ID has 12 bits.
const VLAN_ID_MASK: u16 = 0xfff;

/// The queue that holds the WRs for a cookie.
pub(crate) enum Queue<M> {
    /// A QP's own send or receive queue.
    Qp(SharedWorkQueue<M>),
    /// The SRQ from which a QP receives.
    Srq(SharedSrq<M>),
}

/// A queue whose WRs complete on this CQ. `Q` identifies its QP to the client.
pub(crate) struct AttachedQueue<M, Q> {
    queue: Queue<M>,
    qp: Q,
}

/// The consumer of a CQ in the memory `M`. `Q` identifies a QP to the client.
pub(crate) struct Poller<M, Q> {
    ring: CompletionRing,
    memory: Arc<M>,
    /// The attached queues, by their cookies.
    queues: RBTree<u32, AttachedQueue<M, Q>>,
    /// The cookie that was given out last. The search for a free one starts after this value.
    last_cookie: u32,
    state: CqState,
}

/// Returns whether a client could trust the length in the `cqe` of the receive `wr`.
fn has_valid_length(wr: WrRecord, cqe: &Cqe) -> bool {
    let has_grh = cqe.has_flag(Cqe::GRH);
    if cqe.opcode == WqeOpcode::RdmaWrite as u8 {
        // An RDMA write with immediate data puts nothing in the WR's buffers, not even a GRH.
        return !has_grh;
    }
    let min_length = if has_grh { io::GRH_SIZE as u32 } else { 0 };
    (min_length..=wr.length).contains(&cqe.byte_len)
}

/// Builds the work completion of `wr`.
///
/// Only the status, and what a receive has received, are taken from the device's `cqe`.
fn work_completion(wr: WrRecord, cqe: &Cqe) -> Wc {
    // The device's statuses have the values of `enum ib_wc_status`.
    let status = Status::try_from(u32::from(cqe.status)).unwrap_or(Status::GeneralErr);
    let mut wc = Wc::new(wr.token, wr.opcode, status);
    if status != Status::Success {
        return wc;
    }
    if wr.opcode != Opcode::Recv {
        wc.byte_len = wr.length;
        return wc;
    }
    if !has_valid_length(wr, cqe) {
        // The client would read beyond its buffers, or read a GRH where there is none.
        wc.status = Status::GeneralErr;
        return wc;
    }

    if cqe.opcode == WqeOpcode::RdmaWrite as u8 {
        wc.opcode = Opcode::RecvRdmaWithImm;
    }
    wc.byte_len = cqe.byte_len;
    wc.src_qp = cqe.src_qp.0;
    wc.sl = cqe.sl & SL_MASK;
    if cqe.has_flag(Cqe::WITH_IMM) {
        wc.imm_data = Some(cqe.imm_data);
    }
    if cqe.has_flag(Cqe::WITH_INV) {
        wc.invalidate_rkey = Some(cqe.imm_data);
    }
    if cqe.has_flag(Cqe::GRH) {
        wc.network_hdr_type = if cqe.has_flag(Cqe::IPV4) {
            Some(NetworkType::Ipv4)
        } else {
            Some(NetworkType::Ipv6)
        };
    }
    let vlan_id = cqe.vlan_id & VLAN_ID_MASK;
    if vlan_id != 0 {
        wc.vlan_id = Some(vlan_id);
    }
    wc
}

/// What one reading of a CQE has yielded. A CQE that completes several WRs is read once for each
/// work completion.
struct CqeOutcome {
    wc: Option<Wc>,
    /// This is `false` if `wc` is for an earlier WR, so that the CQE has to be read again.
    is_consumed: bool,
}

impl CqeOutcome {
    /// The CQE yields no work completion.
    const SKIPPED: Self = Self {
        wc: None,
        is_consumed: true,
    };

    /// The CQE has completed `wr`.
    fn completed(wr: WrRecord, cqe: &Cqe) -> Self {
        Self {
            wc: Some(work_completion(wr, cqe)),
            is_consumed: true,
        }
    }
}

impl<M: QueueMemory> Queue<M> {
    /// Removes the WRs that `cqe` completes, up to the first that needs a work completion.
    fn handle_cqe(&self, cqe: &Cqe) -> CqeOutcome {
        let retired = match self {
            Self::Qp(queue) => queue.lock().retire_up_to(cqe.tag),
            Self::Srq(srq) => {
                let wr = srq.lock().complete(cqe.tag);
                wr.map(Retired::Signaled)
            }
        };
        let has_failed = cqe.status != Status::Success as u8;
        match retired {
            Some(Retired::Signaled(wr)) => CqeOutcome::completed(wr, cqe),
            Some(Retired::Unsignaled(wr)) if has_failed => CqeOutcome::completed(wr, cqe),
            Some(Retired::Unsignaled(_)) | None => CqeOutcome::SKIPPED,
            // The device has written no CQE for this earlier, signaled WR. That is a fault of the
            // device, but the client must not be left waiting, so the WR fails.
            Some(Retired::WithoutCqe(wr)) => CqeOutcome {
                wc: Some(Wc::new(wr.token, wr.opcode, Status::GeneralErr)),
                is_consumed: false,
            },
        }
    }
}

impl<M: QueueMemory, Q> Poller<M, Q> {
    pub(crate) fn new(memory: Arc<M>, layout: RingLayout) -> Self {
        Self {
            ring: CompletionRing::new(layout),
            memory,
            queues: RBTree::new(),
            last_cookie: 0,
            state: CqState::default(),
        }
    }

    /// Attaches `queue`, which `qp` uses, and returns a new cookie for it.
    ///
    /// The caller allocates `node`, because this runs under a spinlock.
    pub(crate) fn attach(
        &mut self,
        node: RBTreeNodeReservation<u32, AttachedQueue<M, Q>>,
        queue: Queue<M>,
        qp: Q,
    ) -> u32 {
        let mut cookie = self.last_cookie.wrapping_add(1);
        while self.queues.get(&cookie).is_some() {
            cookie = cookie.wrapping_add(1);
        }
        self.last_cookie = cookie;
        self.queues
            .insert(node.into_node(cookie, AttachedQueue { queue, qp }));
        self.state.has_had_queue = true;
        cookie
    }

    /// Removes the unread CQEs with `cookie`. If they are for an SRQ's WRs, those WRs are freed.
    fn purge(&mut self, cookie: u32) {
        let queue = self.queues.get(&cookie).map(|attached| &attached.queue);
        self.ring.purge(&*self.memory, |cqe| {
            if cqe.cookie != cookie {
                return false;
            }
            if let Some(Queue::Srq(srq)) = queue {
                srq.lock().complete(cqe.tag);
            }
            true
        });
    }

    /// Completes the WRs of all flushing queues, oldest first, until `deliver` breaks off.
    fn flush(&self, deliver: &mut impl FnMut(&Q, &Wc) -> ControlFlow<()>) -> ControlFlow<()> {
        for attached in self.queues.values() {
            // An SRQ's WRs stay posted, for its other QPs.
            let Queue::Qp(queue) = &attached.queue else {
                continue;
            };
            let mut queue = queue.lock();
            while let Some(wr) = queue.flush_oldest() {
                let wc = Wc::new(wr.token, wr.opcode, Status::WrFlushErr);
                deliver(&attached.qp, &wc)?;
            }
        }
        ControlFlow::Continue(())
    }
}

impl<M: QueueMemory, Q: Unpin> CqPoller for Poller<M, Q> {
    type Key = u32;
    type Qp = Q;
    type Detached = RBTreeNode<u32, AttachedQueue<M, Q>>;

    fn state(&mut self) -> &mut CqState {
        &mut self.state
    }

    fn detach(&mut self, cookie: u32) -> Option<Self::Detached> {
        self.purge(cookie);
        self.queues.remove_node(&cookie)
    }

    fn apply_mode(&mut self, cookie: u32, mode: QueueMode) {
        if mode == QueueMode::Reset {
            self.purge(cookie);
        }
        let Some(attached) = self.queues.get(&cookie) else {
            return;
        };
        if let Queue::Qp(queue) = &attached.queue {
            queue.lock().set_mode(mode);
        }
    }

    fn start_flushing(&mut self) {
        for attached in self.queues.values() {
            let Queue::Qp(queue) = &attached.queue else {
                continue;
            };
            let mut queue = queue.lock();
            if queue.mode() != QueueMode::Reset {
                queue.set_mode(QueueMode::Flushing);
            }
        }
    }

    fn arm(&mut self, notify: CqNotify) -> Result<bool> {
        self.state.is_armed = true;
        let solicited_only = notify == CqNotify::Solicited;
        self.ring.arm(&*self.memory, solicited_only);
        Ok(self.state.needs_flush || self.ring.has_cqe(&*self.memory))
    }

    fn poll(&mut self, mut deliver: impl FnMut(&Q, &Wc) -> ControlFlow<()>) {
        let mut consumed = 0;
        // The loop is bounded, because a faulty device could write useless CQEs forever.
        while consumed <= self.ring.depth() {
            // The CQE may have to be read again, so only a copy of the consumer's position moves
            // past it here.
            let mut ring_after_cqe = self.ring;
            let Some(cqe) = ring_after_cqe.next_cqe(&*self.memory) else {
                // Flushing comes last, so that a WR that has a CQE gets its real status.
                if self.state.needs_flush {
                    let flow = self.flush(&mut deliver);
                    // If `deliver` has broken off, WRs may be left for the next poll to flush.
                    self.state.needs_flush = flow.is_break();
                }
                break;
            };
            let attached = self.queues.get(&cqe.cookie);
            let outcome = match attached {
                Some(attached) => attached.queue.handle_cqe(&cqe),
                None => CqeOutcome::SKIPPED,
            };
            if outcome.is_consumed {
                self.ring = ring_after_cqe;
                consumed += 1;
            }
            let (Some(attached), Some(wc)) = (attached, outcome.wc) else {
                continue;
            };
            let flow = deliver(&attached.qp, &wc);
            if flow.is_break() {
                break;
            }
        }
        if consumed > 0 {
            self.ring.release(&*self.memory);
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Polling a completion queue, and flushing in software.

use super::{shared::SharedQueue, work::WorkQueue};
use crate::kverbs::{
    cq::{Poll, Watch},
    work::{Mode, Request},
};
use ferry_abi::roce::{
    io::{self, Cqe, WqeOpcode},
    queue::{CompletionRing, QueueMemory, RingLayout}, //
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode, RBTreeNodeReservation},
    sync::Arc, //
};
use rdma::wc::{NetworkType, Opcode, Status, Wc};

/// Where a member's requests are kept.
pub(crate) enum Source<M> {
    Own(Arc<WorkQueue<M>>),
    Shared(Arc<SharedQueue<M>>),
}

/// A queue that completes here. `Q` names its QP to the client.
pub(crate) struct Member<M, Q> {
    source: Source<M>,
    qp: Q,
}

pub(crate) struct Poller<M, Q> {
    ring: CompletionRing,
    memory: Arc<M>,
    /// By their cookies.
    members: RBTree<u32, Member<M, Q>>,
    last_cookie: u32,
    watch: Watch,
}

/// What the client learns of `request`. Only the outcome and the sender are the device's word.
fn completion_of(request: Request, entry: &Cqe) -> Wc {
    // The device numbers them as verbs do.
    let status = u32::from(entry.status)
        .try_into()
        .unwrap_or(Status::GeneralErr);
    let mut completion = Wc::new(request.id, request.opcode, status);
    let (has, written) = (
        |flag| entry.flags & flag != 0,
        entry.opcode == WqeOpcode::RdmaWrite as u8,
    );
    match request.opcode {
        _ if status != Status::Success => {}
        // The client would read beyond its buffers, or take a header from where there is none.
        Opcode::Recv
            if (!written && entry.byte_len > request.length)
                || (has(Cqe::GRH) && (written || entry.byte_len < io::GRH_SIZE as u32)) =>
        {
            completion.status = Status::GeneralErr;
        }
        Opcode::Recv => {
            completion.opcode = if written {
                Opcode::RecvRdmaWithImm
            } else {
                Opcode::Recv
            };
            (completion.byte_len, completion.src_qp) = (entry.byte_len, entry.src_qp.0);
            completion.imm_data = has(Cqe::WITH_IMM).then_some(entry.imm_data);
            completion.invalidate_rkey = has(Cqe::WITH_INV).then_some(entry.imm_data);
            completion.network_hdr_type = has(Cqe::GRH).then_some(if has(Cqe::IPV4) {
                NetworkType::Ipv4
            } else {
                NetworkType::Ipv6
            });
            completion.sl = entry.sl & 0xf;
            completion.vlan_id = Some(entry.vlan_id & 0xfff).filter(|&vlan| vlan != 0);
        }
        _ => completion.byte_len = request.length,
    }
    completion
}

impl<M: QueueMemory, Q> Member<M, Q> {
    /// The next completion that `entry` calls for, and whether the entry is used up by that.
    fn settle(&self, entry: &Cqe) -> (Option<Wc>, bool) {
        let ended = match &self.source {
            Source::Own(work) => work.lock().complete(entry.tag),
            Source::Shared(shared) => shared
                .lock()
                .complete(entry.tag)
                .map(|request| (request, true, true)),
        };
        match ended {
            // The device has skipped a completion that it owed.
            Some((request, _, false)) => (
                Some(Wc::new(request.id, request.opcode, Status::GeneralErr)),
                false,
            ),
            Some((request, signaled, true)) if signaled || entry.status != 0 => {
                (Some(completion_of(request, entry)), true)
            }
            _ => (None, true),
        }
    }
}

impl<M: QueueMemory, Q> Poller<M, Q> {
    pub(crate) fn new(memory: Arc<M>, shape: RingLayout) -> Self {
        Self {
            ring: CompletionRing::new(shape),
            memory,
            members: RBTree::new(),
            last_cookie: 0,
            watch: Watch::default(),
        }
    }

    /// Adds a member, and returns its cookie.
    pub(crate) fn add(
        &mut self,
        node: RBTreeNodeReservation<u32, Member<M, Q>>,
        source: Source<M>,
        qp: Q,
    ) -> u32 {
        self.last_cookie = self.last_cookie.wrapping_add(1);
        while self.members.get(&self.last_cookie).is_some() {
            self.last_cookie = self.last_cookie.wrapping_add(1);
        }
        self.members
            .insert(node.into_node(self.last_cookie, Member { source, qp }));
        self.watch.used = true;
        self.last_cookie
    }

    /// Takes a member's entries out of the ring. A shared queue gets its receives' places back.
    fn purge(&mut self, cookie: u32) {
        let source = self.members.get(&cookie).map(|member| &member.source);
        self.ring.purge(&*self.memory, |entry| {
            if let (true, Some(Source::Shared(shared))) = (entry.cookie == cookie, source) {
                shared.lock().complete(entry.tag);
            }
            entry.cookie == cookie
        });
    }

    /// Flushes in the order of posting, and says whether it got to the end.
    fn flush(&self, deliver: &mut impl FnMut(&Q, &Wc) -> bool) -> bool {
        self.members.values().all(|member| {
            let Source::Own(work) = &member.source else {
                return true;
            };
            let mut work = work.lock();
            core::iter::from_fn(|| work.flush()).all(|request| {
                deliver(
                    &member.qp,
                    &Wc::new(request.id, request.opcode, Status::WrFlushErr),
                )
            })
        })
    }
}

impl<M: QueueMemory, Q: Unpin> Poll for Poller<M, Q> {
    type Key = u32;
    type Qp = Q;
    type Removed = RBTreeNode<u32, Member<M, Q>>;

    fn watch(&mut self) -> &mut Watch {
        &mut self.watch
    }

    fn remove(&mut self, cookie: u32) -> Option<Self::Removed> {
        self.purge(cookie);
        self.members.remove_node(&cookie)
    }

    fn apply_mode(&mut self, cookie: u32, mode: Mode) {
        if mode == Mode::Reset {
            self.purge(cookie);
        }
        if let Some(Member {
            source: Source::Own(work),
            ..
        }) = self.members.get(&cookie)
        {
            work.lock().set_mode(mode);
        }
    }

    fn start_flushing(&mut self) {
        for member in self.members.values() {
            if let Source::Own(work) = &member.source {
                let mut work = work.lock();
                if work.mode() != Mode::Reset {
                    work.set_mode(Mode::Flushing);
                }
            }
        }
    }

    fn arm(&mut self, solicited_only: bool) -> Result<bool> {
        self.watch.armed = true;
        self.ring.arm(&*self.memory, solicited_only);
        Ok(self.watch.to_flush || self.ring.has_cqe(&*self.memory))
    }

    fn poll(&mut self, mut deliver: impl FnMut(&Q, &Wc) -> bool) {
        let mut entries = 0;
        // One lap at most: a device could write entries that end nothing for ever.
        while entries <= self.ring.depth() {
            let mut after = self.ring;
            let Some(entry) = after.next_cqe(&*self.memory) else {
                // Only now, so that what the device did complete comes out as it ended.
                self.watch.to_flush = self.watch.to_flush && !self.flush(&mut deliver);
                break;
            };
            let member = self.members.get(&entry.cookie);
            let (completion, used_up) = member.map_or((None, true), |member| member.settle(&entry));
            if used_up {
                (self.ring, entries) = (after, entries + 1);
            }
            if member
                .zip(completion)
                .is_some_and(|(member, completion)| !deliver(&member.qp, &completion))
            {
                break;
            }
        }
        if entries > 0 {
            self.ring.release(&*self.memory);
        }
    }
}

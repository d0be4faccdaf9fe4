// SPDX-License-Identifier: GPL-2.0

//! A QP's send queue or receive queue, and the requests that it has outstanding.

use super::encode::SendRules;
use crate::{
    kverbs::work::{sge, total_length, Mode, Request},
    verbs::mr::FastRegion, //
};
use ferry_abi::roce::{
    io::AddressVector,
    queue::{QueueMemory, RetiredWqe, RingLayout, WorkRing}, //
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};
use rdma::{wc::Opcode, wr};

/// What is left to do after a post.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Posted {
    /// Nothing: the device watches the queue.
    Seen,
    /// Ring the doorbell.
    Unseen,
    /// Have the CQ flush the requests.
    ToFlush,
}

pub(crate) struct Work<M> {
    ring: WorkRing,
    memory: Arc<M>,
    /// For each slot of the ring, with whether its client expects a completion on success.
    requests: KVVec<(Request, bool)>,
    mode: Mode,
}

/// Shared by the QP that posts and the CQ that completes.
pub(crate) type WorkQueue<M> = SpinLockIrq<Work<M>>;

pub(super) fn receive(request: &wr::RecvWr<'_>) -> Request {
    Request {
        id: request.token,
        opcode: Opcode::Recv,
        length: total_length(request.sg_list),
    }
}

impl<M: QueueMemory> Work<M> {
    /// A queue that starts `offset` bytes into `memory`.
    pub(crate) fn queue(
        memory: Arc<M>,
        offset: usize,
        shape: RingLayout,
    ) -> Result<Arc<WorkQueue<M>>> {
        let blank = (
            Request {
                id: 0,
                opcode: Opcode::Send,
                length: 0,
            },
            false,
        );
        let requests = KVVec::from_elem(blank, shape.depth as usize, GFP_KERNEL)?;
        let work = Self {
            ring: WorkRing::new(offset, shape),
            memory,
            requests,
            mode: Mode::Reset,
        };
        Arc::pin_init(new_spinlock_irq!(work), GFP_KERNEL)
    }

    pub(super) fn mode(&self) -> Mode {
        self.mode
    }

    pub(crate) fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
        if mode == Mode::Reset {
            self.ring.reset(&*self.memory);
        }
    }

    /// Takes a request, as the mode has it. If it is for the device, `write` describes it.
    fn take(
        &mut self,
        request: (Request, bool),
        write: impl FnOnce(&WorkRing, &M) -> Result,
    ) -> Result {
        match self.mode {
            Mode::Reset | Mode::Closed => return Err(EINVAL),
            _ if self.ring.is_full() => return Err(ENOMEM),
            Mode::Open => write(&self.ring, &self.memory)?,
            Mode::Flushing => {}
        }
        self.requests[self.ring.layout().slot(self.ring.head())] = request;
        self.ring.advance();
        Ok(())
    }

    fn conclude(&self, result: Result) -> (Result, Posted) {
        match self.mode {
            Mode::Flushing => (result, Posted::ToFlush),
            Mode::Open if self.ring.publish(&*self.memory) => (result, Posted::Unseen),
            _ => (result, Posted::Seen),
        }
    }

    /// Posts until a request is refused.
    pub(crate) fn post_sends<'r, R: FastRegion + 'r>(
        &mut self,
        rules: &SendRules,
        mut requests: impl Iterator<Item = wr::SendWr<'r, AddressVector, R>>,
    ) -> (Result, Posted) {
        let result = requests.try_for_each(|request| {
            self.take(
                (Request::of_send(&request), rules.is_signaled(&request)),
                |ring, memory| rules.write(ring, memory, &request),
            )
        });
        self.conclude(result)
    }

    /// Posts until a request is refused.
    pub(crate) fn post_receives<'r>(
        &mut self,
        mut requests: impl Iterator<Item = wr::RecvWr<'r>>,
    ) -> (Result, Posted) {
        let result = requests.try_for_each(|request| {
            self.take((receive(&request), true), |ring, memory| {
                ring.write_recv_wqe(memory, ring.head(), request.sg_list.iter().map(sge))
                    .ok_or(EINVAL)
            })
        });
        self.conclude(result)
    }

    /// Ends requests up to the one with this count, but stops at one that wants a completion.
    ///
    /// Returns the last that it ended, whether that wants a completion, and whether it is the one
    /// named. `None` if that is not outstanding.
    pub(super) fn complete(&mut self, count: u32) -> Option<(Request, bool, bool)> {
        loop {
            let oldest = self.ring.head().wrapping_sub(self.ring.outstanding());
            if count.wrapping_sub(oldest) >= self.ring.outstanding() {
                return None;
            }
            let (request, signaled) = self.requests[self.ring.retire(oldest)?];
            if signaled || oldest == count {
                return Some((request, signaled, oldest == count));
            }
        }
    }

    /// Ends the oldest request that is still owed a completion, if the queue is being flushed.
    pub(super) fn flush(&mut self) -> Option<Request> {
        while self.mode == Mode::Flushing {
            let RetiredWqe { slot, succeeded } = self.ring.retire_oldest(&*self.memory)?;
            let (request, signaled) = self.requests[slot];
            if signaled || !succeeded {
                return Some(request);
            }
        }
        None
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The send queue or the receive queue of a kernel client's QP on the RoCE device.
//!
//! Such a queue completes its WRs in order. A CQE names its WQE by the WQE's *count*, or sequence
//! number: the number of WQEs that were posted to the queue before it. A CQE also completes all
//! earlier WRs, which the device has carried out without a CQE because they were unsignaled.
//!
//! A queue is *flushing* once `modify_qp` has moved its QP to the error state, or the device has
//! been reset. New WRs are then only recorded here, and polling the CQ completes them with a flush
//! error.

use super::encode::SendConfig;
use crate::{
    kverbs::work::{
        encode_sge,
        QueueMode,
        WrRecord, //
    },
    verbs::mr::FastRegMr, //
};
use ferry_abi::roce::{
    io::AddressVector,
    queue::{
        QueueMemory,
        RetiredWqe,
        RingLayout,
        WorkRing, //
    }, //
};
use kernel::{
    prelude::*,
    sync::{
        new_spinlock_irq,
        Arc,
        SpinLockIrq, //
    }, //
};
use rdma::{
    wc::Opcode,
    wr, //
};

/// What the caller has to do after a post, once it has released the queue's lock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AfterPost {
    /// The device needs no doorbell, or the queue's mode has made it refuse the WRs.
    Nothing,
    RingDoorbell,
    /// The queue is flushing, so its CQ must be told of the new WRs.
    RequestFlush,
}

/// A WR that has been posted and has not completed.
#[derive(Clone, Copy)]
struct OutstandingWr {
    record: WrRecord,
    /// The client expects a work completion even if the WR succeeds.
    is_signaled: bool,
}

/// The last WR that a CQE has removed from its queue.
pub(super) enum Retired {
    /// The WR that the CQE names. It needs a work completion.
    Signaled(WrRecord),
    /// The WR that the CQE names. It needs a work completion only if it has failed.
    Unsignaled(WrRecord),
    /// An earlier WR that is signaled, but for which the device has written no CQE.
    WithoutCqe(WrRecord),
}

/// A send or receive queue in the memory `M`, with its outstanding WRs.
pub(crate) struct WorkQueue<M> {
    ring: WorkRing,
    memory: Arc<M>,
    /// For each entry of the ring, the WR whose WQE is there.
    wrs: KVVec<OutstandingWr>,
    mode: QueueMode,
}

/// A [`WorkQueue`] as it is shared by the QP that posts to it and the CQ that completes its WRs.
pub(crate) type SharedWorkQueue<M> = Arc<SpinLockIrq<WorkQueue<M>>>;

impl<M: QueueMemory> WorkQueue<M> {
    /// Creates a queue that starts `offset` bytes into `memory`.
    pub(crate) fn new_shared(
        memory: Arc<M>,
        offset: usize,
        layout: RingLayout,
    ) -> Result<SharedWorkQueue<M>> {
        // This placeholder only fills the table `wrs`. A post overwrites an entry before anything
        // reads it.
        let unused = OutstandingWr {
            record: WrRecord {
                token: 0,
                opcode: Opcode::Send,
                length: 0,
            },
            is_signaled: false,
        };
        let wrs = KVVec::from_elem(unused, layout.depth as usize, GFP_KERNEL)?;
        let queue = Self {
            ring: WorkRing::new(offset, layout),
            memory,
            wrs,
            mode: QueueMode::Reset,
        };
        Arc::pin_init(new_spinlock_irq!(queue), GFP_KERNEL)
    }

    pub(super) fn mode(&self) -> QueueMode {
        self.mode
    }

    pub(super) fn set_mode(&mut self, mode: QueueMode) {
        self.mode = mode;
        if mode == QueueMode::Reset {
            self.ring.reset(&*self.memory);
        }
    }

    /// Posts one WR, in the way that the queue's mode calls for. A full queue gives `ENOMEM`.
    ///
    /// If the WR is to go to the device, `write_wqe` is called to write it at the ring's head.
    fn post(
        &mut self,
        wr: OutstandingWr,
        write_wqe: impl FnOnce(&WorkRing, &M) -> Result,
    ) -> Result {
        if matches!(self.mode, QueueMode::Reset | QueueMode::NotReady) {
            return Err(EINVAL);
        }
        if self.ring.is_full() {
            return Err(ENOMEM);
        }
        if self.mode == QueueMode::Ready {
            write_wqe(&self.ring, &self.memory)?;
        }
        let slot = self.ring.layout().slot(self.ring.head());
        self.wrs[slot] = wr;
        self.ring.advance();
        Ok(())
    }

    /// Hands the WQEs that have been written to the device.
    fn publish(&self) -> AfterPost {
        match self.mode {
            QueueMode::Reset | QueueMode::NotReady => AfterPost::Nothing,
            QueueMode::Flushing => AfterPost::RequestFlush,
            QueueMode::Ready => {
                let needs_doorbell = self.ring.publish(&*self.memory);
                if needs_doorbell {
                    AfterPost::RingDoorbell
                } else {
                    AfterPost::Nothing
                }
            }
        }
    }

    /// Posts `wrs` to a send queue, up to the first that is refused.
    pub(crate) fn post_send<'r, R: FastRegMr + 'r>(
        &mut self,
        config: &SendConfig,
        wrs: impl Iterator<Item = wr::SendWr<'r, AddressVector, R>>,
    ) -> (Result, AfterPost) {
        let mut result = Ok(());
        for wr in wrs {
            let outstanding = OutstandingWr {
                record: WrRecord::of_send(&wr),
                is_signaled: config.is_signaled(&wr),
            };
            result = self.post(outstanding, |ring, memory| {
                config.write_wqe(ring, memory, &wr)
            });
            if result.is_err() {
                break;
            }
        }
        (result, self.publish())
    }

    /// Posts `wrs` to a receive queue, up to the first that is refused.
    pub(crate) fn post_recv<'r>(
        &mut self,
        wrs: impl Iterator<Item = wr::RecvWr<'r>>,
    ) -> (Result, AfterPost) {
        let mut result = Ok(());
        for wr in wrs {
            let outstanding = OutstandingWr {
                record: WrRecord::of_recv(&wr),
                is_signaled: true,
            };
            result = self.post(outstanding, |ring, memory| {
                let sg_list = wr.sg_list.iter().map(encode_sge);
                // The CQE repeats the tag, which on a QP's own queue is the WQE's count.
                let tag = ring.head();
                ring.write_recv_wqe(memory, tag, sg_list).ok_or(EINVAL)
            });
            if result.is_err() {
                break;
            }
        }
        (result, self.publish())
    }

    /// Removes the WRs up to the one with `count`, but stops early at one that is signaled.
    ///
    /// Returns `None`, and removes nothing, if no outstanding WR has that count.
    pub(super) fn retire_up_to(&mut self, count: u32) -> Option<Retired> {
        loop {
            let oldest = self.ring.head().wrapping_sub(self.ring.outstanding());
            if count.wrapping_sub(oldest) >= self.ring.outstanding() {
                return None;
            }
            let slot = self.ring.retire(oldest)?;
            let wr = self.wrs[slot];
            if oldest == count && wr.is_signaled {
                return Some(Retired::Signaled(wr.record));
            }
            if oldest == count {
                return Some(Retired::Unsignaled(wr.record));
            }
            if wr.is_signaled {
                return Some(Retired::WithoutCqe(wr.record));
            }
        }
    }

    /// Removes and returns the oldest WR that needs a work completion, if the queue is flushing.
    ///
    /// An unsignaled WR that the device has carried out needs none, and is only removed.
    pub(super) fn flush_oldest(&mut self) -> Option<WrRecord> {
        if self.mode != QueueMode::Flushing {
            return None;
        }
        loop {
            let RetiredWqe { slot, succeeded } = self.ring.retire_oldest(&*self.memory)?;
            let wr = self.wrs[slot];
            if wr.is_signaled || !succeeded {
                return Some(wr.record);
            }
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The state of a send or receive queue that posting and polling share: its outstanding WRs.
//!
//! An EFA completes WRs in any order. So each WR gets a 16-bit `req_id`, which its CQE repeats.
//!
//! A queue is *flushing* once `modify_qp` has moved its QP to the error state, or the device has
//! been reset. New WRs are then only recorded here, and polling the CQ completes them with a flush
//! error.

use crate::kverbs::work::{
    QueueMode,
    WrRecord, //
};
use ferry_abi::{
    ring::Cursor,
    tag_table::{
        OrderedSlot,
        OrderedTagTable, //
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

/// A WR that has been posted and has not completed.
#[derive(Clone, Copy)]
struct OutstandingWr {
    record: WrRecord,
    /// The WR was given to the device. A WR that was posted to a flushing queue was not, so no CQE
    /// may complete it.
    is_in_device: bool,
}

/// How the posting of a list of WRs has ended.
#[derive(Debug, PartialEq)]
pub(crate) struct PostOutcome {
    /// The error, if any, is that of the first WR that was refused.
    pub(crate) result: Result,
    /// The queue is flushing, so its CQ must be told of the new WRs.
    pub(crate) needs_flush: bool,
}

/// A send or receive queue's outstanding WRs, and the producer's place in its ring.
pub(crate) struct WorkQueue {
    /// A WR's index in this table, which the table calls its tag, is its `req_id`.
    outstanding: OrderedTagTable<KVVec<OrderedSlot<OutstandingWr>>>,
    /// The place of the next WQE in the ring.
    pub(super) cursor: Cursor,
    /// The phase bit of the next send WQE, which flips with each pass over the ring. Unlike the
    /// cursor's phase, this bit starts at 0, and is kept when the QP enters the reset state.
    pub(super) phase: bool,
    mode: QueueMode,
}

/// A [`WorkQueue`] as it is shared by the QP that posts to it and the CQ that completes its WRs.
pub(crate) type SharedWorkQueue = Arc<SpinLockIrq<WorkQueue>>;

impl WorkQueue {
    /// Creates a queue for `max_wr` outstanding WRs, whose ring has `depth` entries.
    pub(crate) fn new_shared(max_wr: u32, depth: u32) -> Result<SharedWorkQueue> {
        let cursor = Cursor::new(depth).ok_or(EINVAL)?;
        let max_wr = u16::try_from(max_wr)?;
        let slots = KVVec::from_elem(OrderedSlot::default(), max_wr.into(), GFP_KERNEL)?;
        let queue = Self {
            outstanding: OrderedTagTable::new(slots),
            cursor,
            phase: false,
            mode: QueueMode::Reset,
        };
        Arc::pin_init(new_spinlock_irq!(queue), GFP_KERNEL)
    }

    pub(crate) fn mode(&self) -> QueueMode {
        self.mode
    }

    pub(crate) fn set_mode(&mut self, mode: QueueMode) {
        self.mode = mode;
        if mode == QueueMode::Reset {
            self.outstanding.clear();
            self.cursor.rewind();
        }
    }

    /// Posts one WR, in the way that the queue's mode calls for. A full queue gives `ENOMEM`.
    ///
    /// If the WR is to go to the device, `write_wqe` is called with the WR's `req_id`.
    pub(crate) fn post(
        &mut self,
        record: WrRecord,
        write_wqe: impl FnOnce(&mut Self, u16) -> Result,
    ) -> Result {
        let is_in_device = match self.mode {
            QueueMode::Reset | QueueMode::NotReady => return Err(EINVAL),
            QueueMode::Ready => true,
            QueueMode::Flushing => false,
        };
        if is_in_device {
            let tag = self.outstanding.next_tag().ok_or(ENOMEM)?;
            // `new_shared` has checked that every tag fits in 16 bits.
            write_wqe(self, tag as u16)?;
        }
        let wr = OutstandingWr {
            record,
            is_in_device,
        };
        self.outstanding.insert(wr).ok_or(ENOMEM)?;
        Ok(())
    }

    /// Returns the outcome of a post to this queue that has ended with `result`.
    pub(super) fn post_outcome(&self, result: Result) -> PostOutcome {
        PostOutcome {
            result,
            needs_flush: self.mode == QueueMode::Flushing,
        }
    }

    /// Removes the WR that a CQE names, if the device has a WR with that `req_id`.
    pub(crate) fn complete(&mut self, req_id: u16) -> Option<WrRecord> {
        let tag = u32::from(req_id);
        if !self.outstanding.get(tag)?.is_in_device {
            return None;
        }
        Some(self.outstanding.remove(tag)?.record)
    }

    /// Removes the oldest WR, if the queue is flushing.
    pub(super) fn flush_oldest(&mut self) -> Option<WrRecord> {
        if self.mode != QueueMode::Flushing {
            return None;
        }
        Some(self.outstanding.remove_oldest()?.record)
    }
}

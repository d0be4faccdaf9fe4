// SPDX-License-Identifier: GPL-2.0

//! The requests that a send or receive queue has outstanding.

use crate::kverbs::work::{Mode, Request};
use ferry_abi::{
    ring::Cursor,
    tag_table::{OrderedSlot, OrderedTagTable}, //
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};

#[derive(Clone, Copy)]
struct OutstandingWr {
    request: Request,
    /// The WR was given to the device, and was not posted only to be flushed.
    in_device: bool,
}

/// A queue's outstanding WRs by their 16-bit `req_id`s, which the device returns in any order.
pub(crate) struct Slots(OrderedTagTable<KVVec<OrderedSlot<OutstandingWr>>>);

impl Slots {
    pub(crate) fn new(max_wr: u32) -> Result<Self> {
        let max_wr = u16::try_from(max_wr)?;
        let slots = KVVec::from_elem(OrderedSlot::default(), max_wr.into(), GFP_KERNEL)?;
        Ok(Self(OrderedTagTable::new(slots)))
    }

    fn clear(&mut self) {
        self.0.clear();
    }

    /// Returns the `req_id` that the next WR will get, or `ENOMEM` if the queue is full.
    pub(crate) fn vacancy(&self) -> Result<u16> {
        let tag = self.0.next_tag().ok_or(ENOMEM)?;
        // `new` has checked that every tag fits.
        Ok(tag as u16)
    }

    pub(crate) fn add(&mut self, request: Request, in_device: bool) -> Result {
        let wr = OutstandingWr { request, in_device };
        self.0.insert(wr).ok_or(ENOMEM)?;
        Ok(())
    }

    /// Removes the WR that a CQE names, if the device has a WR with that `req_id`.
    pub(crate) fn complete(&mut self, req_id: u16) -> Option<Request> {
        let tag = u32::from(req_id);
        if !self.0.get(tag)?.in_device {
            return None;
        }
        Some(self.0.remove(tag)?.request)
    }

    pub(crate) fn take_oldest(&mut self) -> Option<Request> {
        Some(self.0.remove_oldest()?.request)
    }
}

pub(crate) struct Work {
    pub(crate) slots: Slots,
    /// The next descriptor.
    pub(crate) cursor: Cursor,
    /// Of send descriptors. Unlike the cursor's, it starts at 0 and is not reset.
    pub(crate) phase: bool,
    mode: Mode,
}

/// Shared by the QP that posts and the CQ that completes.
pub(crate) type WorkQueue = SpinLockIrq<Work>;

impl Work {
    /// A queue for `requests` requests, with a ring of `depth` descriptors.
    pub(crate) fn queue(requests: u32, depth: u32) -> Result<Arc<WorkQueue>> {
        let cursor = Cursor::new(depth).ok_or(EINVAL)?;
        let work = Self {
            slots: Slots::new(requests)?,
            cursor,
            phase: false,
            mode: Mode::Reset,
        };
        Arc::pin_init(new_spinlock_irq!(work), GFP_KERNEL)
    }

    pub(crate) fn mode(&self) -> Mode {
        self.mode
    }

    pub(crate) fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
        if mode == Mode::Reset {
            self.slots.clear();
            self.cursor.rewind();
        }
    }

    /// Takes a request, as the mode has it. If it is for the device, `write` gets its number.
    pub(crate) fn take(
        &mut self,
        request: Request,
        write: impl FnOnce(&mut Self, u16) -> Result,
    ) -> Result {
        match self.mode {
            Mode::Reset | Mode::Closed => Err(EINVAL),
            Mode::Flushing => self.slots.add(request, false),
            Mode::Open => {
                write(self, self.slots.vacancy()?)?;
                self.slots.add(request, true)
            }
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The requests that a send or receive queue has outstanding.

use crate::kverbs::work::{Mode, Request};
use ferry_abi::ring::Cursor;
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};

#[derive(Clone, Copy)]
struct Slot {
    /// With whether the device has it.
    request: Option<(Request, bool)>,
    older: u16,
    newer: u16,
}

/// Requests by the number that the device knows them by, which it returns in any order.
///
/// Those in use form a ring in the order of posting, through a last slot that holds none. Free
/// ones are a stack, linked through `newer`, whose end is that same slot.
pub(crate) struct Slots {
    slots: KVVec<Slot>,
    free: u16,
}

impl Slots {
    pub(crate) fn new(count: u32) -> Result<Self> {
        let empty = Slot {
            request: None,
            older: 0,
            newer: 0,
        };
        let mut slots = Self {
            slots: KVVec::from_elem(empty, usize::from(u16::try_from(count)?) + 1, GFP_KERNEL)?,
            free: 0,
        };
        slots.clear();
        Ok(slots)
    }

    fn anchor(&self) -> u16 {
        (self.slots.len() - 1) as u16
    }

    fn at(&mut self, number: u16) -> &mut Slot {
        &mut self.slots[usize::from(number)]
    }

    fn clear(&mut self) {
        let anchor = self.anchor();
        for number in 0..=anchor {
            *self.at(number) = Slot {
                request: None,
                older: anchor,
                newer: anchor.min(number.saturating_add(1)),
            };
        }
        self.free = 0;
    }

    /// The number that the next request will get; `ENOMEM` if the queue is full.
    pub(crate) fn vacancy(&self) -> Result<u16> {
        Some(self.free)
            .filter(|&free| free != self.anchor())
            .ok_or(ENOMEM)
    }

    pub(crate) fn add(&mut self, request: Request, in_device: bool) -> Result {
        let (number, anchor) = (self.vacancy()?, self.anchor());
        let older = core::mem::replace(&mut self.at(anchor).older, number);
        self.at(older).newer = number;
        let slot = Slot {
            request: Some((request, in_device)),
            older,
            newer: anchor,
        };
        self.free = core::mem::replace(self.at(number), slot).newer;
        Ok(())
    }

    fn remove(&mut self, number: u16) -> Option<Request> {
        let Slot {
            request,
            older,
            newer,
        } = *self.at(number);
        let (request, _) = request?;
        self.at(older).newer = newer;
        self.at(newer).older = older;
        *self.at(number) = Slot {
            request: None,
            older,
            newer: self.free,
        };
        self.free = number;
        Some(request)
    }

    /// Ends the request that the device names, if the device has one of that number.
    pub(crate) fn complete(&mut self, number: u16) -> Option<Request> {
        let (_, in_device) = self.slots.get(usize::from(number))?.request?;
        in_device.then(|| self.remove(number))?
    }

    pub(crate) fn take_oldest(&mut self) -> Option<Request> {
        let oldest = self.at(self.anchor()).newer;
        self.remove(oldest)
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

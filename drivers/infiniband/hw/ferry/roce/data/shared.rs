// SPDX-License-Identifier: GPL-2.0

//! A shared receive queue, whose receives end in any order.

use super::work::receive;
use crate::kverbs::work::{sge, Request};
use ferry_abi::roce::queue::{Memory, Shape, WorkRing};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};
use rdma::wr;

#[derive(Clone, Copy)]
enum Slot {
    /// With the next free tag.
    Free(Option<u32>),
    Posted(Request),
}

/// The receives, by their tags.
pub(crate) struct Slots(KVVec<Slot>);

impl Slots {
    pub(crate) fn new(depth: u32) -> Result<Self> {
        Ok(Self(KVVec::from_elem(
            Slot::Free(None),
            depth as usize,
            GFP_KERNEL,
        )?))
    }
}

type Ring<M> = (WorkRing, Arc<M>);

pub(crate) struct Shared<M> {
    ring: Ring<M>,
    /// While the device is moving to a larger ring, receives are written to both.
    next_ring: Option<Ring<M>>,
    slots: Slots,
    free: Option<u32>,
}

/// Shared by the SRQ that posts and the CQs that complete.
pub(crate) type SharedQueue<M> = SpinLockIrq<Shared<M>>;

impl<M: Memory> Shared<M> {
    pub(crate) fn queue(memory: Arc<M>, shape: Shape) -> Result<Arc<SharedQueue<M>>> {
        let mut shared = Self {
            ring: (WorkRing::new(0, shape), memory),
            next_ring: None,
            slots: Slots::new(shape.depth)?,
            free: None,
        };
        shared.free_from(0);
        Arc::pin_init(new_spinlock_irq!(shared), GFP_KERNEL)
    }

    fn free_from(&mut self, first: usize) {
        for (tag, slot) in self.slots.0.iter_mut().enumerate().skip(first).rev() {
            *slot = Slot::Free(self.free.replace(tag as u32));
        }
    }

    fn rings(&mut self) -> impl Iterator<Item = &mut Ring<M>> {
        Iterator::chain(core::iter::once(&mut self.ring), &mut self.next_ring)
    }

    /// Posts until a request is refused. The device needs no doorbell.
    pub(crate) fn post<'r>(&mut self, mut requests: impl Iterator<Item = wr::Recv<'r>>) -> Result {
        let result = requests.try_for_each(|request| {
            let tag = self.free.ok_or(ENOMEM)?;
            for (ring, memory) in self.rings() {
                ring.put_receive(&**memory, tag, request.buffers.iter().map(sge))
                    .ok_or(EINVAL)?;
                ring.advance();
            }
            let slot = core::mem::replace(
                &mut self.slots.0[tag as usize],
                Slot::Posted(receive(&request)),
            );
            self.free = match slot {
                Slot::Free(next) => next,
                Slot::Posted(_) => None,
            };
            Ok(())
        });
        for (ring, memory) in self.rings() {
            ring.publish(&**memory);
        }
        result
    }

    /// Ends the receive with this tag, if there is one.
    pub(super) fn complete(&mut self, tag: u32) -> Option<Request> {
        let slot = self.slots.0.get_mut(tag as usize)?;
        let Slot::Posted(request) = *slot else {
            return None;
        };
        *slot = Slot::Free(self.free.replace(tag));
        Some(request)
    }

    /// Copies the queue to a larger ring, for the device to move to.
    pub(crate) fn begin_move(&mut self, memory: Arc<M>, depth: u32) {
        self.next_ring = Some((self.ring.0.copy_to(&*self.ring.1, &*memory, depth), memory));
    }

    /// Goes on with the new ring and its `slots` if the device has `moved`. Returns what is left
    /// over.
    pub(crate) fn end_move(&mut self, moved: bool, mut slots: Slots) -> (Option<Ring<M>>, Slots) {
        let mut ring = self.next_ring.take();
        let kept = self.slots.0.len();
        if let (true, Some(ring), Some(room)) = (moved, &mut ring, slots.0.get_mut(..kept)) {
            room.copy_from_slice(&self.slots.0);
            core::mem::swap(&mut self.ring, ring);
            core::mem::swap(&mut self.slots, &mut slots);
            self.free_from(kept);
        }
        (ring, slots)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A shared receive queue, whose receives end in any order.

use super::work::receive;
use crate::kverbs::work::{sge, Request};
use ferry_abi::{
    roce::queue::{QueueMemory, RingLayout, WorkRing},
    tag_table::{Slot, TagTable}, //
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};
use rdma::wr;

/// The storage for an SRQ's table of outstanding WRs. It is allocated apart from the table, because
/// the table grows under a spinlock.
pub(crate) struct Slots(KVVec<Slot<Request>>);

impl Slots {
    pub(crate) fn new(depth: u32) -> Result<Self> {
        let slots = KVVec::from_elem(Slot::default(), depth as usize, GFP_KERNEL)?;
        Ok(Self(slots))
    }
}

type Ring<M> = (WorkRing, Arc<M>);

pub(crate) struct Shared<M> {
    ring: Ring<M>,
    /// While the device is moving to a larger ring, receives are written to both.
    next_ring: Option<Ring<M>>,
    outstanding: TagTable<KVVec<Slot<Request>>>,
}

/// Shared by the SRQ that posts and the CQs that complete.
pub(crate) type SharedQueue<M> = SpinLockIrq<Shared<M>>;

impl<M: QueueMemory> Shared<M> {
    pub(crate) fn queue(memory: Arc<M>, shape: RingLayout) -> Result<Arc<SharedQueue<M>>> {
        let shared = Self {
            ring: (WorkRing::new(0, shape), memory),
            next_ring: None,
            outstanding: TagTable::new(Slots::new(shape.depth)?.0),
        };
        Arc::pin_init(new_spinlock_irq!(shared), GFP_KERNEL)
    }

    fn rings(&mut self) -> impl Iterator<Item = &mut Ring<M>> {
        Iterator::chain(core::iter::once(&mut self.ring), &mut self.next_ring)
    }

    /// Posts until a request is refused. The device needs no doorbell.
    pub(crate) fn post<'r>(
        &mut self,
        mut requests: impl Iterator<Item = wr::RecvWr<'r>>,
    ) -> Result {
        let result = requests.try_for_each(|request| {
            let tag = self.outstanding.next_tag().ok_or(ENOMEM)?;
            for (ring, memory) in self.rings() {
                ring.write_recv_wqe(&**memory, tag, request.sg_list.iter().map(sge))
                    .ok_or(EINVAL)?;
                ring.advance();
            }
            self.outstanding.insert(receive(&request)).ok_or(ENOMEM)?;
            Ok(())
        });
        for (ring, memory) in self.rings() {
            ring.publish(&**memory);
        }
        result
    }

    /// Ends the receive with this tag, if there is one.
    pub(super) fn complete(&mut self, tag: u32) -> Option<Request> {
        self.outstanding.remove(tag)
    }

    /// Copies the queue to a larger ring, for the device to move to.
    pub(crate) fn begin_move(&mut self, memory: Arc<M>, depth: u32) {
        self.next_ring = Some((self.ring.0.copy_to(&*self.ring.1, &*memory, depth), memory));
    }

    /// Goes on with the new ring and its `slots` if the device has `moved`. Returns what is left
    /// over.
    pub(crate) fn end_move(&mut self, moved: bool, slots: Slots) -> (Option<Ring<M>>, Slots) {
        match self.next_ring.take() {
            Some(new_ring) if moved => {
                let old_ring = core::mem::replace(&mut self.ring, new_ring);
                let old_slots = self.outstanding.grow_into(slots.0);
                (Some(old_ring), Slots(old_slots))
            }
            unused_ring => (unused_ring, slots),
        }
    }
}

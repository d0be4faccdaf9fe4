// SPDX-License-Identifier: GPL-2.0

//! A kernel client's SRQ on the RoCE device.
//!
//! An SRQ's WRs complete in any order, because they go to different QPs. So each WQE carries a
//! *tag*, which its CQE repeats, and which indexes the table of outstanding WRs.

use crate::{
    kverbs::work::{
        encode_sge,
        WrRecord, //
    },
    roce::queue::RingInUse, //
};
use ferry_abi::{
    roce::queue::{
        QueueMemory,
        RingLayout,
        WorkRing, //
    },
    tag_table::{
        Slot,
        TagTable, //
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
use rdma::wr;

/// The storage for an SRQ's table of outstanding WRs.
pub(crate) type TagSlots = KVVec<Slot<WrRecord>>;

/// Allocates the storage for `depth` WRs. A resize allocates before it takes the SRQ's spinlock.
pub(crate) fn new_tag_slots(depth: u32) -> Result<TagSlots> {
    Ok(KVVec::from_elem(
        Slot::default(),
        depth as usize,
        GFP_KERNEL,
    )?)
}

/// A ring, with the memory that holds it.
struct Ring<M> {
    ring: WorkRing,
    memory: Arc<M>,
}

/// What an SRQ does not need after a resize. Freeing this memory may sleep, so the caller drops
/// this value after releasing the SRQ's spinlock.
pub(crate) struct Unused<M> {
    _ring: Option<Ring<M>>,
    _tag_slots: TagSlots,
}

/// An SRQ in the memory `M`, with its outstanding WRs.
pub(crate) struct KernelSrq<M> {
    ring: Ring<M>,
    /// The larger ring, during a resize. The device may use either `ring` or this one, so WQEs are
    /// written to both.
    next_ring: Option<Ring<M>>,
    outstanding: TagTable<TagSlots>,
}

/// A [`KernelSrq`] as it is shared by the client that posts and the CQs that complete its WRs.
pub(crate) type SharedSrq<M> = Arc<SpinLockIrq<KernelSrq<M>>>;

impl<M: QueueMemory> KernelSrq<M> {
    pub(crate) fn new_shared(memory: Arc<M>, layout: RingLayout) -> Result<SharedSrq<M>> {
        let srq = Self {
            ring: Ring {
                ring: WorkRing::new(0, layout),
                memory,
            },
            next_ring: None,
            outstanding: TagTable::new(new_tag_slots(layout.depth)?),
        };
        Arc::pin_init(new_spinlock_irq!(srq), GFP_KERNEL)
    }

    /// Returns the ring and, during a resize, the next ring.
    fn rings(&mut self) -> impl Iterator<Item = &mut Ring<M>> {
        Iterator::chain(core::iter::once(&mut self.ring), &mut self.next_ring)
    }

    fn post_one(&mut self, wr: &wr::RecvWr<'_>) -> Result {
        let tag = self.outstanding.next_tag().ok_or(ENOMEM)?;
        for Ring { ring, memory } in self.rings() {
            let sg_list = wr.sg_list.iter().map(encode_sge);
            ring.write_recv_wqe(&**memory, tag, sg_list).ok_or(EINVAL)?;
            ring.advance();
        }
        let record = WrRecord::of_recv(wr);
        self.outstanding.insert(record).ok_or(ENOMEM)?;
        Ok(())
    }

    /// Posts `wrs` up to the first that is refused. An SRQ has no doorbell.
    pub(crate) fn post<'r>(&mut self, wrs: impl Iterator<Item = wr::RecvWr<'r>>) -> Result {
        let mut result = Ok(());
        for wr in wrs {
            result = self.post_one(&wr);
            if result.is_err() {
                break;
            }
        }
        for Ring { ring, memory } in self.rings() {
            // The result, whether to ring a doorbell, does not apply to an SRQ.
            ring.publish(&**memory);
        }
        result
    }

    /// Removes the outstanding WR that has `tag`, if there is one.
    pub(super) fn complete(&mut self, tag: u32) -> Option<WrRecord> {
        self.outstanding.remove(tag)
    }

    /// Copies the WQEs to a ring of `depth` entries in `memory`, for the device to move to.
    pub(crate) fn begin_resize(&mut self, memory: Arc<M>, depth: u32) {
        let current = &self.ring;
        let ring = current.ring.copy_to(&*current.memory, &*memory, depth);
        self.next_ring = Some(Ring { ring, memory });
    }

    /// Goes on with only the ring that is `in_use`. `tag_slots` is the storage for the new ring's
    /// table of outstanding WRs.
    pub(crate) fn end_resize(&mut self, in_use: RingInUse, tag_slots: TagSlots) -> Unused<M> {
        match self.next_ring.take() {
            Some(new_ring) if in_use == RingInUse::New => {
                let old_ring = core::mem::replace(&mut self.ring, new_ring);
                let old_tag_slots = self.outstanding.grow_into(tag_slots);
                Unused {
                    _ring: Some(old_ring),
                    _tag_slots: old_tag_slots,
                }
            }
            new_ring => Unused {
                _ring: new_ring,
                _tag_slots: tag_slots,
            },
        }
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The ring of a shared receive queue (SRQ), and the `wr_id`s of its outstanding WRs.
//!
//! This is the part of an SRQ that CQs also use. An SRQ's WRs complete in any order, so each WQE
//! carries a *tag*, which the CQE repeats. The tag is the index of the WR's `wr_id` in a
//! [`TagTable`].

use crate::{
    bindings as c,
    error::{EINVAL, ENOMEM, Result, ensure},
    lock::SpinLock,
    object::try_default_vec,
    pd::{Pd, ResourceType},
    queue_pages::{QueuePages, RingMemory},
    wr_list::{WrList, sges},
};
use ferry_abi::{
    roce::queue::{RingLayout, WorkRing},
    tag_table::{Slot, TagTable},
};
use std::ffi::c_int;

/// An SRQ's ring. Its lock is taken after a CQ's, because a poll frees the SRQ's tags while it
/// holds the CQ's lock.
pub(crate) struct SrqRing(SpinLock<State>);

struct State {
    ring: WorkRing,
    memory: RingMemory,
    /// There are as many tags as the ring has slots, and the device consumes WQEs in order. So if a
    /// tag is free, the slot at the ring's head is free too.
    wr_ids: TagTable<Vec<Slot<u64>>>,
    pages: QueuePages,
}

impl SrqRing {
    /// Allocates an empty ring of `layout` for an SRQ in `pd`.
    pub(crate) fn new(layout: RingLayout, pd: &Pd) -> Result<Self> {
        let pages = QueuePages::new(layout.queue_size(), Some(pd), ResourceType::Srq)?;
        // SAFETY: The pages have the ring's size, and `State` keeps them as long as the ring.
        let memory = unsafe { pages.ring_memory() };
        let wr_ids = TagTable::new(try_default_vec(layout.depth as usize)?);
        // The ring is at offset 0 of its pages.
        Ok(Self(SpinLock::new(State {
            ring: WorkRing::new(0, layout),
            memory,
            wr_ids,
            pages,
        })))
    }

    /// Returns the virtual address of the ring's pages, for a command to the kernel.
    pub(crate) fn address(&self) -> u64 {
        self.0.lock().pages.address()
    }

    /// Posts `wrs`, and returns the status of `ibv_post_srq_recv()`.
    ///
    /// # Safety
    ///
    /// Each WR's `sg_list` must have `num_sge` readable elements.
    #[inline(always)]
    pub(crate) unsafe fn post(&self, wrs: WrList<c::ibv_recv_wr>) -> c_int {
        let state = &mut *self.0.lock();
        // The compiler can keep these copies in registers while the queue is written to.
        let mut ring = state.ring;
        let memory = state.memory;
        let status = wrs.post_each(|wr| {
            let tag = state.wr_ids.insert(wr.wr_id).ok_or(ENOMEM)?;
            // SAFETY: The WR's `sg_list` has `num_sge` readable elements.
            let sg_list = unsafe { sges(wr.sg_list, wr.num_sge as usize) };
            let written = ring.write_recv_wqe(&memory, tag, sg_list);
            if written.is_none() {
                state.wr_ids.remove(tag);
                return Err(EINVAL);
            }
            ring.advance();
            Ok(())
        });
        state.ring = ring;
        // An SRQ has no doorbell: the device reads the ring when a message arrives.
        ring.publish(&memory);
        status
    }

    /// Completes the WR with this `tag`. Returns its `wr_id`, or `None` if it is not outstanding.
    #[inline]
    pub(crate) fn complete(&self, tag: u32) -> Option<u64> {
        self.0.lock().wr_ids.remove(tag)
    }

    /// Makes room for `max_wr` WRs, and returns the resulting depth. The ring never shrinks.
    ///
    /// `modify_srq` sends the command to the kernel, given the address of the ring to use from then
    /// on. If the command fails, the SRQ is unchanged.
    pub(crate) fn resize(
        &self,
        max_wr: u32,
        pd: &Pd,
        modify_srq: impl FnOnce(u64) -> Result,
    ) -> Result<u32> {
        let state = &mut *self.0.lock();
        let old_layout = state.ring.layout();
        if max_wr <= old_layout.depth {
            ensure(max_wr as usize >= state.wr_ids.outstanding(), EINVAL)?;
            modify_srq(state.pages.address())?;
            return Ok(old_layout.depth);
        }

        // Only the rounded depth is wanted, so `max_sge` is given as 0. The WQEs keep their size.
        let depth = RingLayout::for_recv_queue(max_wr, 0).ok_or(EINVAL)?.depth;
        let layout = RingLayout {
            depth,
            stride: old_layout.stride,
        };
        let pages = QueuePages::new(layout.queue_size(), Some(pd), ResourceType::Srq)?;
        // SAFETY: The pages have the new ring's size, and either both go into `State` below or both
        // are dropped here.
        let memory = unsafe { pages.ring_memory() };
        let slots = try_default_vec(depth as usize)?;
        let ring = state.ring.copy_to(&state.memory, &memory, depth);
        modify_srq(pages.address())?;

        state.wr_ids.grow_into(slots);
        state.ring = ring;
        state.memory = memory;
        state.pages = pages;
        Ok(depth)
    }
}

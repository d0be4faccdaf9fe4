// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The ring of a shared receive queue.

use super::tags::Tags;
use crate::{
    bindings as c,
    error::{EINVAL, ENOMEM, Result, ensure},
    lock::Lock,
    memory::{Pages, Purpose, Words},
    pd::Pd,
    request::{buffers, post_each},
};
use ferry_abi::roce::queue::{RingLayout, WorkRing};
use std::ffi::c_int;

/// Its lock comes after those of the CQs, which give tags back.
pub(crate) struct SharedQueue(Lock<State>);

/// There are as many tags as places, and the device takes receives in order, so whoever gets a tag
/// finds the next place free.
struct State {
    ring: WorkRing,
    words: Words,
    tags: Tags,
    pages: Pages,
}

impl SharedQueue {
    pub(super) fn new(shape: RingLayout, pd: &Pd) -> Result<Self> {
        let pages = Pages::new(shape.queue_size(), Some(pd), Purpose::Srq)?;
        // SAFETY: The pages are of the ring's size, and are kept for as long as the ring.
        let words = unsafe { pages.words() };
        let mut tags = Tags::default();
        tags.reserve(shape.depth)?;
        tags.grow(shape.depth);
        Ok(Self(Lock::new(State {
            ring: WorkRing::new(0, shape),
            words,
            tags,
            pages,
        })))
    }

    pub(super) fn address(&self) -> u64 {
        self.0.lock().pages.address()
    }

    /// # Safety
    ///
    /// `list` is null or starts a list of requests whose buffer arrays are valid, and `bad` is
    /// valid for writes.
    #[inline(always)]
    pub(super) unsafe fn post(
        &self,
        list: *mut c::ibv_recv_wr,
        bad: *mut *mut c::ibv_recv_wr,
    ) -> c_int {
        let state = &mut *self.0.lock();
        let (mut ring, words) = (state.ring, state.words);
        let post = |request: &c::ibv_recv_wr| {
            let tag = state.tags.take(request.wr_id).ok_or(ENOMEM)?;
            // SAFETY: By the caller's promise.
            let buffers = unsafe { buffers(request.sg_list, request.num_sge as usize) };
            if ring.write_recv_wqe(&words, tag, buffers).is_none() {
                state.tags.give_back(tag);
                return Err(EINVAL);
            }
            ring.advance();
            Ok(())
        };
        // SAFETY: By the caller's promise.
        let status = unsafe { post_each(list, bad, post) };
        state.ring = ring;
        ring.publish(&words);
        status
    }

    /// Ends a receive and returns its `wr_id`, if it is outstanding.
    #[inline]
    pub(crate) fn complete(&self, tag: u32) -> Option<u64> {
        self.0.lock().tags.give_back(tag)
    }

    /// Makes room for `receives`, and returns the depth. `command` tells the kernel, given the
    /// address of the ring to use from then on. A queue never shrinks.
    pub(super) fn resize(
        &self,
        receives: u32,
        pd: &Pd,
        command: impl FnOnce(u64) -> Result,
    ) -> Result<u32> {
        let state = &mut *self.0.lock();
        let old = state.ring.layout();
        if receives <= old.depth {
            ensure(receives as usize >= state.tags.outstanding(), EINVAL)?;
            return command(state.pages.address()).map(|()| old.depth);
        }
        let depth = RingLayout::for_recv_queue(receives, 0).ok_or(EINVAL)?.depth;
        let pages = Pages::new(
            RingLayout { depth, ..old }.queue_size(),
            Some(pd),
            Purpose::Srq,
        )?;
        // SAFETY: As in `new`.
        let words = unsafe { pages.words() };
        state.tags.reserve(depth)?;
        let ring = state.ring.copy_to(&state.words, &words, depth);
        command(pages.address())?;
        state.tags.grow(depth);
        (state.ring, state.words, state.pages) = (ring, words, pages);
        Ok(depth)
    }
}

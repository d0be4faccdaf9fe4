// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Tables of the outstanding WRs of queues that complete in any order: the RoCE device's SRQs, and
//! EFA's send and receive queues.
//!
//! In place of the 64-bit `wr_id`, a WQE carries a small number, the *tag*, which the device
//! repeats in the CQE. The tag is the index of the slot in which the table keeps what the
//! completion needs to know about the WR. Tags from the device are not trusted: one that names no
//! outstanding WR yields `None`.
//!
//! The tables do not allocate. Their owner provides the slots, in a `KVVec` or a `Vec`.

use core::ops::DerefMut;

/// The storage for one WR of a [`TagTable`]. Fill a new table's storage with the default value.
#[derive(Clone, Copy, Debug)]
pub struct Slot<T>(SlotState<T>);

#[derive(Clone, Copy, Debug)]
enum SlotState<T> {
    Free { next_free: u32 },
    Used(T),
}

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self(SlotState::Free { next_free: 0 })
    }
}

/// Outstanding WRs by their tags. `S` owns the slots, of which there must be fewer than 2^32.
#[derive(Debug)]
pub struct TagTable<S> {
    slots: S,
    /// The head of the list of free slots. The last free slot points to the tag that equals the
    /// number of slots. So the slots that [`TagTable::grow_into`] adds continue the list.
    first_free: u32,
}

impl<T: Copy, S: DerefMut<Target = [Slot<T>]>> TagTable<S> {
    /// Creates an empty table with room for as many WRs as there are `slots`.
    pub fn new(slots: S) -> Self {
        let mut table = Self {
            slots,
            first_free: 0,
        };
        table.clear();
        table
    }

    /// Discards all WRs.
    pub fn clear(&mut self) {
        self.first_free = 0;
        self.link_free_slots_from(0);
    }

    /// Marks the slots from `first` on as free, each followed by the next in the free list.
    fn link_free_slots_from(&mut self, first: usize) {
        for (tag, slot) in self.slots.iter_mut().enumerate().skip(first) {
            let next_free = tag as u32 + 1;
            slot.0 = SlotState::Free { next_free };
        }
    }

    /// Returns the number of WRs that the table has room for.
    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// Counts the outstanding WRs, by looking at every slot.
    pub fn outstanding(&self) -> usize {
        let is_used = |slot: &&Slot<T>| matches!(slot.0, SlotState::Used(_));
        self.slots.iter().filter(is_used).count()
    }

    /// Returns the tag that [`Self::insert`] will give to the next WR, or `None` if the table is
    /// full.
    #[inline]
    pub fn next_tag(&self) -> Option<u32> {
        let is_slot = (self.first_free as usize) < self.slots.len();
        is_slot.then_some(self.first_free)
    }

    /// Adds a WR and returns its tag, or `None` if the table is full.
    #[inline]
    pub fn insert(&mut self, wr: T) -> Option<u32> {
        let tag = self.first_free;
        let slot = self.slots.get_mut(tag as usize)?;
        let SlotState::Free { next_free } = slot.0 else {
            return None;
        };
        slot.0 = SlotState::Used(wr);
        self.first_free = next_free;
        Some(tag)
    }

    /// Returns a copy of the outstanding WR that has this `tag`.
    #[inline]
    pub fn get(&self, tag: u32) -> Option<T> {
        match self.slots.get(tag as usize)?.0 {
            SlotState::Used(wr) => Some(wr),
            SlotState::Free { .. } => None,
        }
    }

    #[inline]
    fn get_mut(&mut self, tag: u32) -> Option<&mut T> {
        match &mut self.slots.get_mut(tag as usize)?.0 {
            SlotState::Used(wr) => Some(wr),
            SlotState::Free { .. } => None,
        }
    }

    /// Removes and returns the outstanding WR that has this `tag`.
    #[inline]
    pub fn remove(&mut self, tag: u32) -> Option<T> {
        let slot = self.slots.get_mut(tag as usize)?;
        let SlotState::Used(wr) = slot.0 else {
            return None;
        };
        slot.0 = SlotState::Free {
            next_free: self.first_free,
        };
        self.first_free = tag;
        Some(wr)
    }

    /// Moves the table to `new_slots`. Every WR keeps its tag.
    ///
    /// Returns the storage that is left over, so that the caller can free it outside its lock. The
    /// storage left over is the old storage or, if `new_slots` is too small to replace it,
    /// `new_slots` itself.
    pub fn grow_into(&mut self, mut new_slots: S) -> S {
        let old_len = self.slots.len();
        let Some(start) = new_slots.get_mut(..old_len) else {
            return new_slots;
        };
        start.copy_from_slice(&self.slots);
        let old_slots = core::mem::replace(&mut self.slots, new_slots);
        self.link_free_slots_from(old_len);
        old_slots
    }
}

/// A WR of an [`OrderedTagTable`], with the tags of the WRs that were posted before and after it.
#[derive(Clone, Copy, Debug)]
pub struct Linked<T> {
    wr: T,
    older: Option<u32>,
    newer: Option<u32>,
}

/// The storage for one WR of an [`OrderedTagTable`].
pub type OrderedSlot<T> = Slot<Linked<T>>;

/// A [`TagTable`] that also knows the order in which its WRs were posted, so that a queue can be
/// flushed in that order.
#[derive(Debug)]
pub struct OrderedTagTable<S> {
    table: TagTable<S>,
    oldest: Option<u32>,
    newest: Option<u32>,
}

impl<T: Copy, S: DerefMut<Target = [OrderedSlot<T>]>> OrderedTagTable<S> {
    /// Creates an empty table with room for as many WRs as there are `slots`.
    pub fn new(slots: S) -> Self {
        Self {
            table: TagTable::new(slots),
            oldest: None,
            newest: None,
        }
    }

    /// Discards all WRs.
    pub fn clear(&mut self) {
        self.table.clear();
        self.oldest = None;
        self.newest = None;
    }

    /// Returns the tag that [`Self::insert`] will give to the next WR, or `None` if the table is
    /// full.
    #[inline]
    pub fn next_tag(&self) -> Option<u32> {
        self.table.next_tag()
    }

    /// Returns the WR that an `older` or `newer` tag names, or `None` at either end of the list.
    #[inline]
    fn follow(&mut self, link: Option<u32>) -> Option<&mut Linked<T>> {
        self.table.get_mut(link?)
    }

    /// Adds a WR as the newest and returns its tag, or `None` if the table is full.
    #[inline]
    pub fn insert(&mut self, wr: T) -> Option<u32> {
        let tag = self.table.insert(Linked {
            wr,
            older: self.newest,
            newer: None,
        })?;
        match self.follow(self.newest) {
            Some(previous) => previous.newer = Some(tag),
            None => self.oldest = Some(tag),
        }
        self.newest = Some(tag);
        Some(tag)
    }

    /// Returns a copy of the outstanding WR that has this `tag`.
    #[inline]
    pub fn get(&self, tag: u32) -> Option<T> {
        Some(self.table.get(tag)?.wr)
    }

    /// Removes and returns the outstanding WR that has this `tag`.
    #[inline]
    pub fn remove(&mut self, tag: u32) -> Option<T> {
        let Linked { wr, older, newer } = self.table.remove(tag)?;
        match self.follow(older) {
            Some(previous) => previous.newer = newer,
            None => self.oldest = newer,
        }
        match self.follow(newer) {
            Some(next) => next.older = older,
            None => self.newest = older,
        }
        Some(wr)
    }

    /// Removes and returns the WR that has been outstanding the longest.
    pub fn remove_oldest(&mut self) -> Option<T> {
        self.remove(self.oldest?)
    }
}

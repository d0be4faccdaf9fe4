// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Names for a shared queue's receives, which complete in any order.

use crate::error::Result;

#[derive(Clone, Copy)]
enum Slot {
    /// With its `wr_id`.
    Posted(u64),
    /// With the next free tag.
    Free(u32),
}

/// The list of free tags ends with the number of slots, so new slots join it at its end.
#[derive(Default)]
pub(super) struct Tags {
    slots: Vec<Slot>,
    free: u32,
}

impl Tags {
    /// Makes sure that [`Self::grow`] will find the memory.
    pub(super) fn reserve(&mut self, total: u32) -> Result {
        Ok(self
            .slots
            .try_reserve_exact((total as usize).saturating_sub(self.slots.len()))?)
    }

    pub(super) fn grow(&mut self, total: u32) {
        self.slots
            .extend((self.slots.len() as u32..total).map(|tag| Slot::Free(tag + 1)));
    }

    pub(super) fn outstanding(&self) -> usize {
        self.slots
            .iter()
            .filter(|slot| matches!(slot, Slot::Posted(_)))
            .count()
    }

    #[inline]
    pub(super) fn take(&mut self, id: u64) -> Option<u32> {
        let tag = self.free;
        let slot = self.slots.get_mut(tag as usize)?;
        let Slot::Free(next) = *slot else { return None };
        (*slot, self.free) = (Slot::Posted(id), next);
        Some(tag)
    }

    /// Frees a tag and returns its `wr_id`, if it was taken.
    #[inline]
    pub(super) fn give_back(&mut self, tag: u32) -> Option<u64> {
        let slot = self.slots.get_mut(tag as usize)?;
        let Slot::Posted(id) = *slot else { return None };
        (*slot, self.free) = (Slot::Free(self.free), tag);
        Some(id)
    }
}

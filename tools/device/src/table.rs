// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The table in which a NIC keeps its objects of one kind, such as its QPs, by number.

use crate::error::AdminError;
use std::{cmp::Reverse, collections::BinaryHeap};

/// Identifies one object among all that a [`Table`] has ever held. An index alone does not, since
/// indices are reused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct SlotId {
    pub(crate) index: u32,
    /// How many objects have had this index before.
    pub(crate) generation: u32,
}

struct Slot<T> {
    /// `None` while the index is free.
    object: Option<T>,
    generation: u32,
}

/// Objects by index. A new object gets the lowest free index.
pub(crate) struct Table<T> {
    /// What error messages call the objects, such as "QP".
    kind: &'static str,
    capacity: u32,
    slots: Vec<Slot<T>>,
    /// The indices of the empty slots, lowest first.
    free: BinaryHeap<Reverse<u32>>,
}

impl<T> Table<T> {
    /// Makes a table for at most `capacity` objects, which error messages call `kind`.
    pub(crate) fn new(kind: &'static str, capacity: u32) -> Self {
        Self {
            kind,
            capacity,
            slots: Vec::new(),
            free: BinaryHeap::new(),
        }
    }

    pub(crate) fn kind(&self) -> &'static str {
        self.kind
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.kind, self.capacity);
    }

    /// Returns the slot that the next [`Self::insert`] will fill, or fails if the table is full.
    pub(crate) fn next_slot(&self) -> Result<SlotId, AdminError> {
        if let Some(&Reverse(index)) = self.free.peek() {
            let generation = self.slots[index as usize].generation;
            return Ok(SlotId { index, generation });
        }
        if self.slot_count() == self.capacity {
            return Err(AdminError::Exhausted(self.kind));
        }
        Ok(SlotId {
            index: self.slot_count(),
            generation: 0,
        })
    }

    /// Adds an object, and returns its index.
    pub(crate) fn insert(&mut self, object: T) -> Result<u32, AdminError> {
        let index = self.next_slot()?.index;
        match self.free.pop() {
            Some(_) => self.slots[index as usize].object = Some(object),
            None => self.slots.push(Slot {
                object: Some(object),
                generation: 0,
            }),
        }
        Ok(index)
    }

    pub(crate) fn get(&self, index: impl Into<u32>) -> Result<&T, AdminError> {
        let index = index.into();
        let slot = self.slots.get(index as usize);
        let object = slot.and_then(|slot| slot.object.as_ref());
        object.ok_or(AdminError::NotFound(self.kind, index))
    }

    pub(crate) fn get_mut(&mut self, index: impl Into<u32>) -> Result<&mut T, AdminError> {
        let index = index.into();
        let slot = self.slots.get_mut(index as usize);
        let object = slot.and_then(|slot| slot.object.as_mut());
        object.ok_or(AdminError::NotFound(self.kind, index))
    }

    pub(crate) fn remove(&mut self, index: impl Into<u32>) -> Result<T, AdminError> {
        let index = index.into();
        let not_found = AdminError::NotFound(self.kind, index);
        let slot = self.slots.get_mut(index as usize).ok_or(not_found)?;
        let object = slot.object.take().ok_or(not_found)?;
        slot.generation = slot.generation.wrapping_add(1);
        self.free.push(Reverse(index));
        Ok(object)
    }

    /// Returns one more than the highest index that has ever been used.
    pub(crate) fn slot_count(&self) -> u32 {
        self.slots.len() as u32
    }

    /// Returns the number of objects.
    pub(crate) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots
            .iter_mut()
            .filter_map(|slot| slot.object.as_mut())
    }

    /// Returns each object with its index, lowest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..)
            .zip(&self.slots)
            .filter_map(|(index, slot)| Some((index, slot.object.as_ref()?)))
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Objects by number.

use crate::error::Refusal;
use std::{cmp::Reverse, collections::BinaryHeap};

struct Slot<T> {
    object: Option<T>,
    /// How many objects the slot has held before this one.
    generation: u32,
}

/// Hands out the lowest free number, up to a limit.
pub(crate) struct Table<T> {
    kind: &'static str,
    limit: u32,
    slots: Vec<Slot<T>>,
    free: BinaryHeap<Reverse<u32>>,
}

impl<T> Table<T> {
    pub(crate) fn new(kind: &'static str, limit: u32) -> Self {
        Self {
            kind,
            limit,
            slots: Vec::new(),
            free: BinaryHeap::new(),
        }
    }

    pub(crate) fn kind(&self) -> &'static str {
        self.kind
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.kind, self.limit);
    }

    /// The number and the generation that the next object will get.
    pub(crate) fn vacancy(&self) -> Result<(u32, u32), Refusal> {
        match self.free.peek() {
            Some(&Reverse(id)) => Ok((id, self.slots[id as usize].generation)),
            None if self.slots.len() < self.limit as usize => Ok((self.slots.len() as u32, 0)),
            None => Err(Refusal::Exhausted(self.kind)),
        }
    }

    pub(crate) fn insert(&mut self, object: T) -> Result<u32, Refusal> {
        let (id, _) = self.vacancy()?;
        match self.free.pop() {
            Some(_) => self.slots[id as usize].object = Some(object),
            None => self.slots.push(Slot {
                object: Some(object),
                generation: 0,
            }),
        }
        Ok(id)
    }

    pub(crate) fn get(&self, id: impl Into<u32>) -> Result<&T, Refusal> {
        let id = id.into();
        (self
            .slots
            .get(id as usize)
            .and_then(|slot| slot.object.as_ref()))
        .ok_or(Refusal::Missing(self.kind, id))
    }

    pub(crate) fn get_mut(&mut self, id: impl Into<u32>) -> Result<&mut T, Refusal> {
        let id = id.into();
        (self
            .slots
            .get_mut(id as usize)
            .and_then(|slot| slot.object.as_mut()))
        .ok_or(Refusal::Missing(self.kind, id))
    }

    pub(crate) fn remove(&mut self, id: impl Into<u32>) -> Result<T, Refusal> {
        let id = id.into();
        let missing = Refusal::Missing(self.kind, id);
        let slot = self.slots.get_mut(id as usize).ok_or(missing)?;
        let object = slot.object.take().ok_or(missing)?;
        slot.generation = slot.generation.wrapping_add(1);
        self.free.push(Reverse(id));
        Ok(object)
    }

    /// One more than the highest number that has been used.
    pub(crate) fn span(&self) -> u32 {
        self.slots.len() as u32
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots
            .iter_mut()
            .filter_map(|slot| slot.object.as_mut())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..)
            .zip(&self.slots)
            .filter_map(|(id, slot)| Some((id, slot.object.as_ref()?)))
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Objects that are only a number, and cannot be destroyed while others use them.

use crate::{error::Refusal, table::Table};

pub(crate) struct UseCounts(Table<u32>);

impl UseCounts {
    pub(crate) fn new(kind: &'static str, limit: u32) -> Self {
        Self(Table::new(kind, limit))
    }

    pub(crate) fn alloc(&mut self) -> Result<u16, Refusal> {
        self.0.insert(0).map(|id| id as u16)
    }

    pub(crate) fn dealloc(&mut self, id: u16) -> Result<(), Refusal> {
        match self.0.get(id)? {
            0 => self.0.remove(id).map(drop),
            _ => Err(Refusal::Busy(self.0.kind())),
        }
    }

    pub(crate) fn check(&self, id: u16) -> Result<(), Refusal> {
        self.0.get(id).map(drop)
    }

    /// Adds a user, or takes one away.
    pub(crate) fn count(&mut self, id: u16, change: i32) -> Result<(), Refusal> {
        self.0
            .get_mut(id)
            .map(|users| *users = users.wrapping_add_signed(change))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        self.0
            .iter()
            .map(|(id, _)| format!("{} {id:#x}", self.0.kind().to_lowercase()))
    }
}

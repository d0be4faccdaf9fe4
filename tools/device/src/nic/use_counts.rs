// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The table for objects that are only a number with a count of users: PDs, XRC domains and UARs. A
//! UAR (user access region) is one process's part of the doorbell BAR.

use crate::{error::AdminError, table::Table};

/// Objects that cannot be deallocated while other objects use them.
pub(crate) struct UseCounts(Table<u32>);

impl UseCounts {
    /// Makes a table for at most `capacity` objects, which error messages call `kind`.
    pub(crate) fn new(kind: &'static str, capacity: u32) -> Self {
        Self(Table::new(kind, capacity))
    }

    pub(crate) fn alloc(&mut self) -> Result<u16, AdminError> {
        // A new object has no users.
        let id = self.0.insert(0)?;
        Ok(id as u16)
    }

    pub(crate) fn dealloc(&mut self, id: u16) -> Result<(), AdminError> {
        let users = *self.0.get(id)?;
        if users > 0 {
            return Err(AdminError::Busy(self.0.kind()));
        }
        self.0.remove(id)?;
        Ok(())
    }

    pub(crate) fn check_exists(&self, id: u16) -> Result<(), AdminError> {
        self.0.get(id)?;
        Ok(())
    }

    /// Adds `change`, which is 1 or -1, to an object's number of users.
    pub(crate) fn add_users(&mut self, id: u16, change: i32) -> Result<(), AdminError> {
        let users = self.0.get_mut(id)?;
        *users = users.wrapping_add_signed(change);
        Ok(())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    pub(crate) fn describe(&self) -> impl Iterator<Item = String> {
        let kind = self.0.kind().to_lowercase();
        self.0.iter().map(move |(id, _)| format!("{kind} {id:#x}"))
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Values that the test rig shares with the device model's callbacks, such as the simulated clock
//! and the model's log.

use std::{
    io::{self, Write},
    sync::{Arc, Mutex, MutexGuard},
};

/// A value behind a lock. A clone refers to the same value.
#[derive(Clone, Default)]
pub(crate) struct Shared<T>(Arc<Mutex<T>>);

impl<T: Default> Shared<T> {
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }

    /// Returns the value, and leaves the default in its place.
    pub(crate) fn take(&self) -> T {
        std::mem::take(&mut self.lock())
    }
}

impl Write for Shared<Vec<u8>> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

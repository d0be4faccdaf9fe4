// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A NIC's MSI-X vectors. QEMU gives the server an eventfd for each, and injects the interrupt into
//! the guest when the server writes to the eventfd.

use ferry_device::Config;
use parking_lot::Mutex;
use std::{fs::File, io::Write, sync::Arc};

#[derive(Default)]
struct Vector {
    eventfd: Option<File>,
    /// Whether the vector has been raised while it had no eventfd. QEMU takes all eventfds away for
    /// a moment when the guest enables a further vector, so the interrupt is kept until
    /// `set_eventfds`.
    is_pending: bool,
}

impl Vector {
    fn raise(&mut self) {
        let Some(eventfd) = &mut self.eventfd else {
            self.is_pending = true;
            return;
        };
        // Adding 1 to the eventfd's counter signals QEMU.
        let written = eventfd.write(&1u64.to_ne_bytes());
        self.is_pending = written.is_err();
    }
}

/// A shared handle to the vectors of one NIC.
#[derive(Clone)]
pub(crate) struct Vectors(Arc<Mutex<Vec<Vector>>>);

impl Vectors {
    pub(crate) fn new(config: &Config) -> Self {
        let vectors = (0..config.vectors()).map(|_| Vector::default()).collect();
        Self(Arc::new(Mutex::new(vectors)))
    }

    pub(crate) fn raise(&self, index: u32) {
        if let Some(vector) = self.0.lock().get_mut(index as usize) {
            vector.raise();
        }
    }

    /// Gives `eventfds` to the `count` vectors from `start`, and raises those that are pending. If
    /// `eventfds` has fewer than `count` entries, the remaining vectors are turned off.
    pub(super) fn set_eventfds(&self, start: usize, count: usize, eventfds: Vec<File>) {
        let mut eventfds = eventfds.into_iter();
        let mut vectors = self.0.lock();
        for vector in vectors.iter_mut().skip(start).take(count) {
            vector.eventfd = eventfds.next();
            if vector.is_pending {
                vector.raise();
            }
        }
    }

    /// Turns all vectors off, and forgets the pending interrupts.
    pub(super) fn reset(&self) {
        self.0.lock().fill_with(Vector::default);
    }
}

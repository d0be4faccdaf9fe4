// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Credit-based flow control for a command's input and output.
//!
//! The commands of a guest share one channel to the host. Credits keep a stream that nobody reads
//! from filling that channel, so the stream blocks only its own writer.

use parking_lot::{Condvar, Mutex};

/// The number of messages that a sender may still send before the receiver acknowledges some.
pub struct Credits {
    /// Negative if the sender has called [`consume`](Self::consume) without waiting.
    available: Mutex<isize>,
    granted: Condvar,
}

impl Credits {
    pub fn new(initial: usize) -> Self {
        Self {
            available: Mutex::new(initial as isize),
            granted: Condvar::new(),
        }
    }

    /// Blocks until at least one credit is available, and consumes none.
    pub fn wait(&self) {
        let mut available = self.available.lock();
        while *available <= 0 {
            self.granted.wait(&mut available);
        }
    }

    /// Accounts for one message sent. This call never blocks.
    pub fn consume(&self) {
        *self.available.lock() -= 1;
    }

    /// Accounts for `count` messages that the receiver has acknowledged.
    pub fn grant(&self, count: usize) {
        let mut available = self.available.lock();
        *available = available.saturating_add_unsigned(count);
        self.granted.notify_all();
    }

    /// Turns flow control off, so that the sender does not wait for a receiver that has gone.
    pub fn grant_unlimited(&self) {
        self.grant(usize::MAX);
    }
}

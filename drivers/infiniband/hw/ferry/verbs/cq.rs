// SPDX-License-Identifier: GPL-2.0

//! A process's completion queue, as its event queue sees it.

use crate::hw::eq::CqListener;
use rdma::Notifier;

/// A process polls for itself, and learns of a dead device from the core.
impl CqListener for Notifier {
    fn handle_event(&self) {
        self.notify();
    }
}

// SPDX-License-Identifier: GPL-2.0

//! What an RDMA driver needs from the rest of the kernel.

mod bar_window;
mod bus_master;
mod leakable;
mod msix;
mod periodic;
mod raw;
mod shared_pages;
mod shutdown;
mod signal;
mod system;

pub use bar_window::{BarPages, BarWindow, Caching, IoMapping};
pub use bus_master::BusMaster;
pub use leakable::Leakable;
pub use msix::MsixVectors;
pub use periodic::{Job, Periodic};
pub(crate) use raw::AsRaw;
pub use shared_pages::SharedPages;
pub use shutdown::{PciAdapter, Shutdown};
pub use signal::Signal;
pub use system::{online_cpus, KernelName};

use crate::bindings;

/// Whether a message that a device or a process can provoke at will may be printed now.
///
/// All such messages share one allowance.
pub fn may_log() -> bool {
    // SAFETY: It can be called in any context.
    unsafe { bindings::rdma_ratelimit() != 0 }
}

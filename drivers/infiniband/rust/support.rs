// SPDX-License-Identifier: GPL-2.0

//! What an RDMA driver needs from the rest of the kernel, and the `kernel` crate does not have yet.
//!
//! Nothing here is specific to RDMA, and nothing here uses the rest of this crate but the crate's C
//! bindings.

mod bar_window;
mod bus_master;
mod completion;
mod leakable;
mod msix;
mod periodic;
mod raw;
mod shared_pages;
mod shutdown;
mod system;

pub use bar_window::{BarPages, BarWindow, Caching, IoMapping};
pub use bus_master::BusMaster;
pub use completion::TimedCompletion;
pub use leakable::Leakable;
pub use msix::MsixVectors;
pub use periodic::{Job, Periodic};
pub(crate) use raw::AsRaw;
pub use shared_pages::SharedPages;
pub use shutdown::{PciAdapter, Shutdown};
pub use system::{may_log, num_online_cpus, Utsname};

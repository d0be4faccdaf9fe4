// SPDX-License-Identifier: GPL-2.0

//! What an RDMA driver needs from the rest of the kernel, and the `kernel` crate does not have.

mod bar;
mod irq;
mod memory;
mod pci;
mod periodic;
mod signal;

pub use bar::{BarPages, BarWindow, Caching, IoMapping};
pub use irq::MsixVectors;
pub use memory::{Leakable, SharedPages};
pub use pci::{BusMaster, PciAdapter, Shutdown};
pub use periodic::{Job, Periodic};
pub use signal::Signal;

use crate::bindings;
use kernel::{device, prelude::*};

pub(crate) fn raw_device<C: device::DeviceContext>(
    device: &device::Device<C>,
) -> *mut bindings::device {
    // A `Device` is transparent, and the C structure in it is `Opaque`.
    core::ptr::from_ref(device).cast_mut().cast()
}

/// Whether a message that a device or a process can provoke at will may be printed now.
///
/// All of a module's messages share one allowance.
pub fn may_log() -> bool {
    // SAFETY: It can be called in any context.
    unsafe { bindings::rdma_rs_ratelimit() != 0 }
}

/// The number of CPUs that are online.
pub fn online_cpus() -> u32 {
    // SAFETY: It only reads a counter.
    unsafe { bindings::rdma_rs_num_online_cpus() }
}

/// Which kernel is running, for devices that want to know.
pub struct KernelName {
    /// As `uname -r` has it.
    pub release: &'static CStr,
    /// As `uname -v` has it.
    pub version: &'static CStr,
    /// `LINUX_VERSION_CODE`.
    pub code: u32,
}

impl KernelName {
    /// The running kernel's.
    pub fn get() -> Self {
        // SAFETY: The first namespace lasts for ever, and these two strings in it never change.
        unsafe {
            let names = bindings::rdma_rs_init_utsname();
            Self {
                release: CStr::from_char_ptr((&raw const (*names).release).cast()),
                version: CStr::from_char_ptr((&raw const (*names).version).cast()),
                code: bindings::rdma_rs_linux_version_code(),
            }
        }
    }
}

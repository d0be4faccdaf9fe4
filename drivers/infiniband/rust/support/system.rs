// SPDX-License-Identifier: GPL-2.0

//! Facts about the running kernel, for devices that want to know.

use crate::bindings;
use kernel::prelude::*;

/// The number of CPUs that are online.
pub fn online_cpus() -> u32 {
    // SAFETY: It only reads a counter.
    unsafe { bindings::num_online_cpus() }
}

/// Which kernel is running.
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
            let names = bindings::init_utsname();
            Self {
                release: CStr::from_char_ptr((&raw const (*names).release).cast()),
                version: CStr::from_char_ptr((&raw const (*names).version).cast()),
                code: bindings::linux_version_code(),
            }
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Facts about the running kernel that a device may ask for, and a rate limit for log messages.
//!
//! C headers:
//! - [`include/linux/cpumask.h`](srctree/include/linux/cpumask.h)
//! - [`include/linux/ratelimit.h`](srctree/include/linux/ratelimit.h)
//! - [`include/linux/utsname.h`](srctree/include/linux/utsname.h)

use crate::bindings;
use kernel::prelude::*;

/// Returns the number of CPUs that are online.
pub fn num_online_cpus() -> u32 {
    // SAFETY: The function only reads a counter.
    unsafe { bindings::num_online_cpus() }
}

/// Returns whether to print a message that a device or a process can provoke at will.
///
/// All such messages share one rate limit. This works in any context.
pub fn may_log() -> bool {
    // SAFETY: The function does its own locking, and does not sleep.
    unsafe { bindings::rdma_ratelimit() != 0 }
}

/// The version of the running kernel, from `struct new_utsname`.
pub struct Utsname {
    /// What `uname -r` prints.
    pub release: &'static CStr,
    /// What `uname -v` prints.
    pub version: &'static CStr,
    /// `LINUX_VERSION_CODE`.
    pub version_code: u32,
}

impl Utsname {
    /// Returns the kernel's version, as the initial UTS namespace has it.
    pub fn get() -> Self {
        // SAFETY: The function only returns the address of a static.
        let names = unsafe { bindings::init_utsname() };
        // SAFETY: `names` points to a static, so its field is in bounds.
        let release = unsafe { &raw const (*names).release };
        // SAFETY: `names` points to a static, so its field is in bounds.
        let version = unsafe { &raw const (*names).version };
        Self {
            // SAFETY: `release` is a static string with a NUL, and never changes.
            release: unsafe { CStr::from_char_ptr(release.cast()) },
            // SAFETY: `version` is a static string with a NUL, and never changes after boot.
            version: unsafe { CStr::from_char_ptr(version.cast()) },
            // SAFETY: The function only returns a constant.
            version_code: unsafe { bindings::linux_version_code() },
        }
    }
}

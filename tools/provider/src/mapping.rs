// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Owned `mmap()` mappings, of anonymous memory for queues and of the device's doorbell page.

use crate::error::{Errno, Result};
use ferry_abi::roce::queue;
use std::{
    ffi::{c_int, c_void},
    ptr,
};

/// Returns the system's page size, but no less than the 4 KiB pages in which the device addresses a
/// queue.
pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    let size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    usize::try_from(size).unwrap_or(0).max(queue::PAGE_SIZE)
}

/// A readable and writable mapping, which is unmapped when dropped.
pub(crate) struct Mapping {
    start: *mut c_void,
    size: usize,
}

impl Mapping {
    fn new(size: usize, flags: c_int, fd: c_int, offset: i64) -> Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: Without `MAP_FIXED` the kernel chooses the address, so no mapping is replaced.
        let start = unsafe { libc::mmap(ptr::null_mut(), size, protection, flags, fd, offset) };
        if start == libc::MAP_FAILED {
            return Err(Errno::last());
        }
        Ok(Self { start, size })
    }

    /// Maps `size` bytes of zeroed private memory.
    pub(crate) fn anonymous(size: usize) -> Result<Self> {
        // An anonymous mapping has no file, so its descriptor is -1 and its offset 0.
        Self::new(size, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
    }

    /// Maps a page of the device. `mmap_key` is the offset in the uverbs file `cmd_fd` at which the
    /// driver offers the page.
    pub(crate) fn device_page(cmd_fd: c_int, mmap_key: u64) -> Result<Self> {
        Self::new(page_size(), libc::MAP_SHARED, cmd_fd, mmap_key as i64)
    }

    pub(crate) fn start(&self) -> *mut c_void {
        self.start
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `new` mapped exactly this range, and `self` is its only owner.
        unsafe { libc::munmap(self.start, self.size) };
    }
}

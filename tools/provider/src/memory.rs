// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The memory of queues, which the kernel pins and the device works on.

use crate::{
    bindings as c,
    error::{EINVAL, Errno, Result, ensure},
    object::Held,
    pd::Pd,
};
use ferry_abi::roce::queue::{self, Barrier, QueueMemory};
use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::atomic::{Ordering, fence},
};

pub(crate) fn page_size() -> usize {
    // SAFETY: It only reads a constant.
    let size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    usize::try_from(size).unwrap_or(0).max(queue::PAGE_SIZE)
}

/// Unmapped on drop.
pub(crate) struct Mapping {
    start: *mut c_void,
    size: usize,
}

impl Mapping {
    fn new(size: usize, access: c_int, flags: c_int, fd: c_int, offset: i64) -> Result<Self> {
        // SAFETY: The kernel chooses the address, so nothing is replaced.
        match unsafe { libc::mmap(ptr::null_mut(), size, access, flags, fd, offset) } {
            libc::MAP_FAILED => Err(Errno::last()),
            start => Ok(Self { start, size }),
        }
    }

    fn anonymous(size: usize) -> Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        Self::new(size, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
    }

    /// A page of the device.
    pub(crate) fn registers(fd: c_int, key: u64) -> Result<Self> {
        Self::new(
            page_size(),
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED,
            fd,
            key as i64,
        )
    }

    pub(crate) fn start(&self) -> *mut c_void {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: The range is this mapping's own.
        unsafe { libc::munmap(self.start, self.size) };
    }
}

/// What a parent domain's allocator is told that the memory is for.
#[derive(Clone, Copy)]
#[repr(u64)]
pub(crate) enum Purpose {
    Cq = c::FERRYDV_RES_TYPE_CQ,
    Qp = c::FERRYDV_RES_TYPE_QP,
    Srq = c::FERRYDV_RES_TYPE_SRQ,
}

enum Origin {
    Mapped(Mapping),
    Program(Held<Pd>, Purpose),
}

/// Whole pages that start out zeroed.
pub(crate) struct Pages {
    start: *mut c_void,
    origin: Origin,
}

impl Pages {
    /// Takes them from `pd`'s allocator, if it has one and that does not decline.
    pub(crate) fn new(bytes: usize, pd: Option<&Pd>, purpose: Purpose) -> Result<Self> {
        let page = page_size();
        let size = bytes.next_multiple_of(page);
        if let Some(pd) = pd {
            if let Some(start) = pd.allocate(size, page, purpose)? {
                let pages = Self {
                    start,
                    origin: Origin::Program(Held::new(pd), purpose),
                };
                ensure(start.addr() % page == 0, EINVAL)?;
                // SAFETY: The allocator has given us so many bytes.
                unsafe { start.cast::<u8>().write_bytes(0, size) };
                return Ok(pages);
            }
        }
        let mapping = Mapping::anonymous(size)?;
        // SAFETY: The range is the mapping's.
        if unsafe { c::ibv_dontfork_range(mapping.start, size) } != 0 {
            return Err(Errno::last());
        }
        Ok(Self {
            start: mapping.start,
            origin: Origin::Mapped(mapping),
        })
    }

    /// Their name to the kernel.
    pub(crate) fn address(&self) -> u64 {
        self.start.expose_provenance() as u64
    }

    /// # Safety
    ///
    /// The result is used only while `self` lives, and only by rings that lie within it.
    pub(crate) unsafe fn words(&self) -> Words {
        Words(self.start.cast())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        match &self.origin {
            Origin::Mapped(mapping) => {
                // SAFETY: The range is the one that `new` marked.
                unsafe { c::ibv_dofork_range(mapping.start, mapping.size) };
            }
            // SAFETY: The memory came from this domain, for this purpose.
            Origin::Program(pd, purpose) => unsafe { pd.release(self.start, *purpose) },
        }
    }
}

/// A ring's view of its [`Pages`]. It checks no bounds, because a ring keeps within its shape.
#[derive(Clone, Copy)]
pub(crate) struct Words(*mut u64);

impl QueueMemory for Words {
    #[inline]
    fn get(&self, word: usize) -> u64 {
        // SAFETY: The word is within live pages, by the promise made to `Pages::words`.
        unsafe { self.0.add(word).read_volatile() }
    }

    #[inline]
    fn set(&self, word: usize, value: u64) {
        // SAFETY: As in `get`.
        unsafe { self.0.add(word).write_volatile(value) }
    }

    #[inline]
    fn barrier(&self, barrier: Barrier) {
        // The device is emulated, so it sees memory as another CPU does.
        match barrier {
            Barrier::Read => fence(Ordering::Acquire),
            Barrier::Write => fence(Ordering::Release),
            Barrier::Full => fence(Ordering::SeqCst),
        }
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The memory of work queues and CQs. The provider allocates it, the kernel pins it, and the device
//! accesses it by DMA.

use crate::{
    bindings as c,
    error::{EINVAL, Errno, Result, ensure},
    mapping::{Mapping, page_size},
    object::UseRef,
    pd::{Pd, ResourceType},
};
use ferry_abi::roce::queue::{Barrier, QueueMemory};
use std::{
    ffi::c_void,
    sync::atomic::{Ordering, fence},
};

/// Where the pages of a queue have come from, and so how they are freed.
enum Backing {
    Anonymous(Mapping),
    /// The allocator that the program has given to a parent domain.
    ParentDomain {
        pd: UseRef<Pd>,
        resource_type: ResourceType,
    },
}

/// Whole pages for a CQ, for an SRQ, or for both work queues of a QP. They start out zeroed, and
/// are freed when this is dropped.
pub(crate) struct QueuePages {
    start: *mut c_void,
    backing: Backing,
}

impl QueuePages {
    /// Allocates at least `size` bytes. They come from the allocator of `pd`, if that is a parent
    /// domain with an allocator that does not decline.
    pub(crate) fn new(size: usize, pd: Option<&Pd>, resource_type: ResourceType) -> Result<Self> {
        let size = size.next_multiple_of(page_size());
        if let Some(pd) = pd {
            if let Some(pages) = Self::from_parent_domain(size, pd, resource_type)? {
                return Ok(pages);
            }
        }
        Self::anonymous(size)
    }

    fn from_parent_domain(
        size: usize,
        pd: &Pd,
        resource_type: ResourceType,
    ) -> Result<Option<Self>> {
        let Some(start) = pd.allocate(size, page_size(), resource_type)? else {
            return Ok(None);
        };
        // `pages` is built before the alignment is checked, so that dropping it gives misaligned
        // memory back to the allocator.
        let pages = Self {
            start,
            backing: Backing::ParentDomain {
                pd: UseRef::new(pd),
                resource_type,
            },
        };
        ensure(start.addr() % page_size() == 0, EINVAL)?;
        // SAFETY: The allocator has just returned `start` for a request of `size` bytes.
        unsafe { start.cast::<u8>().write_bytes(0, size) };
        Ok(Some(pages))
    }

    /// Maps the pages, and keeps `fork()` from making them copy-on-write while the kernel pins
    /// them.
    fn anonymous(size: usize) -> Result<Self> {
        let mapping = Mapping::anonymous(size)?;
        // SAFETY: The range is that of a mapping which nothing else uses.
        let status = unsafe { c::ibv_dontfork_range(mapping.start(), mapping.size()) };
        if status != 0 {
            return Err(Errno::last());
        }
        Ok(Self {
            start: mapping.start(),
            backing: Backing::Anonymous(mapping),
        })
    }

    /// Returns the virtual address of the pages, for a command to the kernel.
    pub(crate) fn address(&self) -> u64 {
        self.start.expose_provenance() as u64
    }

    /// Returns the view through which a ring accesses the pages.
    ///
    /// # Safety
    ///
    /// The result must be used only while `self` exists, and only by rings that fit in the pages.
    pub(crate) unsafe fn ring_memory(&self) -> RingMemory {
        RingMemory(self.start.cast())
    }
}

impl Drop for QueuePages {
    fn drop(&mut self) {
        match &self.backing {
            Backing::Anonymous(mapping) => {
                // SAFETY: `anonymous` passed this range to `ibv_dontfork_range`, and it is mapped.
                unsafe { c::ibv_dofork_range(mapping.start(), mapping.size()) };
            }
            Backing::ParentDomain { pd, resource_type } => {
                // SAFETY: `from_parent_domain` got `start` from this PD for this resource type, and
                // `self` is its only owner.
                unsafe { pd.release(self.start, *resource_type) };
            }
        }
    }
}

/// A ring's view of its [`QueuePages`].
///
/// The view checks no bounds. The caller of [`QueuePages::ring_memory`] guarantees that the pages
/// exist and hold the whole ring, and a ring accesses no word outside its layout. A word has 64
/// bits.
#[derive(Clone, Copy)]
pub(crate) struct RingMemory(*mut u64);

impl QueueMemory for RingMemory {
    #[inline]
    fn get(&self, word: usize) -> u64 {
        // SAFETY: A ring asks only for words of its layout, which lies within the pages.
        let pointer = unsafe { self.0.add(word) };
        // SAFETY: The pages are allocated while a ring uses them, and the word is aligned.
        unsafe { pointer.read_volatile() }
    }

    #[inline]
    fn set(&self, word: usize, value: u64) {
        // SAFETY: A ring asks only for words of its layout, which lies within the pages.
        let pointer = unsafe { self.0.add(word) };
        // SAFETY: The pages are allocated while a ring uses them, and the word is aligned.
        unsafe { pointer.write_volatile(value) }
    }

    #[inline]
    fn barrier(&self, barrier: Barrier) {
        // The device is emulated, so it sees memory as another CPU does, and the barriers between
        // CPUs are enough.
        match barrier {
            Barrier::Read => fence(Ordering::Acquire),
            Barrier::Write => fence(Ordering::Release),
            Barrier::Full => fence(Ordering::SeqCst),
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The names of a driver's `hw_counters`, in the form that the RDMA core reads.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::bindings;
use core::ptr;
use kernel::prelude::*;

/// An array of `struct rdma_stat_desc`, for a device's counters or for those of its ports.
#[derive(Default)]
pub(super) struct StatDescs(KVec<bindings::rdma_stat_desc>);

// SAFETY: The only pointers in the array that are not null point to static strings.
unsafe impl Send for StatDescs {}
// SAFETY: Neither the array nor the static strings that it points to are ever changed.
unsafe impl Sync for StatDescs {}

impl StatDescs {
    pub(super) fn new(names: impl Iterator<Item = &'static CStr>) -> Result<Self> {
        let mut descs = KVec::new();
        for name in names {
            let desc = bindings::rdma_stat_desc {
                name: name.as_char_ptr(),
                flags: 0,
                priv_: ptr::null(),
            };
            descs.push(desc, GFP_KERNEL)?;
        }
        Ok(Self(descs))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Allocates zeroed counters with the names in `self`, or returns null if there is no memory.
    ///
    /// # Safety
    ///
    /// `self` outlives every use of the result, which points to the array.
    pub(super) unsafe fn alloc_hw_stats(&self) -> *mut bindings::rdma_hw_stats {
        let num_counters = self.0.len() as c_int;
        let lifespan = bindings::RDMA_HW_STATS_DEFAULT_LIFESPAN as c_ulong;
        // SAFETY: The array has `num_counters` elements, and outlives every use of the result.
        unsafe { bindings::rdma_alloc_hw_stats_struct(self.0.as_ptr(), num_counters, lifespan) }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! What this crate keeps for a user context, which stands for one open uverbs file.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::object::impl_core_object;
use kernel::sync::atomic::{Atomic, Relaxed};

impl_core_object!(ib_ucontext, Extra = Extra);

/// What this crate keeps for a user context, beside the driver's own data. Once the context is
/// closing, the driver can no longer refuse to destroy its objects.
pub(crate) struct Extra {
    /// The RDMA core's `hw_destroy_rwsem` orders the accesses to this flag.
    is_closing: Atomic<bool>,
}

impl Extra {
    pub(crate) fn new() -> Self {
        Self {
            is_closing: Atomic::new(false),
        }
    }

    /// Records that the core is about to destroy the objects that the process has left behind.
    pub(crate) fn set_closing(&self) {
        self.is_closing.store(true, Relaxed);
    }

    /// Returns whether the core, and not the process, is destroying the context's objects.
    pub(crate) fn is_closing(&self) -> bool {
        self.is_closing.load(Relaxed)
    }
}

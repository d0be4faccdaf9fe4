// SPDX-License-Identifier: GPL-2.0

//! The verbs of memory windows (MWs).
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::Operations;
use crate::values::mr::MwType;
use kernel::prelude::*;

/// The verbs of a device that has MWs. [`Builder::mw`](crate::Builder::mw) enables them.
///
/// Only processes have MWs, and they bind them without the kernel.
pub trait MwOperations: Operations {
    /// The driver's part of an MW.
    type Mw: Send + Sync;

    /// Creates an MW that is not bound to any MR, and sets its `rkey`.
    fn alloc_mw(
        &self,
        pd: &Self::Pd,
        mw_type: MwType,
        rkey: &mut u32,
    ) -> impl PinInit<Self::Mw, Error>;

    /// [May refuse](crate#destroying-objects) a process's call to destroy an MW.
    fn try_dealloc_mw(&self, _mw: &Self::Mw) -> Result {
        Ok(())
    }
}

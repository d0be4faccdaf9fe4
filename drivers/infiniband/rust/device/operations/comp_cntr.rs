// SPDX-License-Identifier: GPL-2.0

//! The verbs of completion counters.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{user::User, Operations};
use crate::{
    objects::umem::UserBuffer,
    values::comp_cntr::{AttachOps, Entry, ModifyOp, PerEntry}, //
};
use kernel::prelude::*;

/// The verbs of a device that has completion counters.
///
/// With a counter, a process counts a QP's completions instead of polling for each one. A counter
/// has two values, the numbers of operations that have succeeded and failed (see [`Entry`]), which
/// the device keeps in the process's memory.
///
/// [`Builder::comp_cntr`](crate::Builder::comp_cntr) enables these verbs. The driver also
/// implements [`Operations::query_comp_cntr_caps`].
pub trait CompCntrOperations: Operations {
    /// The IDs of the ioctl attributes that describe the memory of each value. They must lie in the
    /// drivers' namespace, which starts at `1 << UVERBS_ID_NS_SHIFT`.
    const BUFFER_ATTR_IDS: PerEntry<u16>;

    /// The driver's part of a counter. The RDMA core drops it after the QPs that it is attached to.
    type CompCntr: Send + Sync;

    /// Creates a counter whose values are in `buffers`.
    fn create_comp_cntr(
        &self,
        buffers: PerEntry<UserBuffer<'_>>,
        user: &mut User<'_, Self>,
    ) -> impl PinInit<Self::CompCntr, Error>;

    /// Makes `counter` count the operations in `op_mask`, for the rest of the QP's life.
    ///
    /// The core has checked that the mask is not empty, and that no other counter of the QP counts
    /// any of its operations.
    fn qp_attach_comp_cntr(
        &self,
        qp: &Self::Qp,
        counter: &Self::CompCntr,
        op_mask: AttachOps,
    ) -> Result;

    /// Changes one of a counter's values.
    fn modify_comp_cntr(
        &self,
        counter: &Self::CompCntr,
        entry: Entry,
        op: ModifyOp,
        value: u64,
    ) -> Result;

    /// [May refuse](crate#destroying-objects) a process's call to destroy a counter.
    fn try_destroy_comp_cntr(&self, _counter: &Self::CompCntr) -> Result {
        Ok(())
    }
}

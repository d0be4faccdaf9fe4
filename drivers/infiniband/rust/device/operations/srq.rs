// SPDX-License-Identifier: GPL-2.0

//! The verbs of shared receive queues (SRQs).
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{qp_init, user::User, Operations};
use crate::{
    objects::{driver_attrs::DriverAttrs, srq::Ref, udata::Udata},
    values::{srq::Attr, wr::RecvWr}, //
};
use kernel::prelude::*;

/// The verbs of a device that has SRQs. [`Builder::srq`](crate::Builder::srq) enables them.
#[vtable]
pub trait SrqOperations: Operations {
    /// The driver's part of an SRQ.
    type Srq: Send + Sync;

    /// Creates an SRQ of `IB_SRQT_BASIC`.
    fn create_srq(
        &self,
        init: &mut Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Srq, Error>;

    /// Creates a QP that takes its receive WRs from `srq`.
    fn create_qp_with_srq(
        &self,
        srq: &Self::Srq,
        init: &mut qp_init::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Qp, Error>;

    /// Gives an SRQ room for at least `max_wr` WRs, and sets its limit. An argument that is `None`
    /// leaves its attribute as it is.
    fn modify_srq(
        &self,
        srq: &Self::Srq,
        max_wr: Option<u32>,
        srq_limit: Option<u32>,
        udata: Option<&Udata>,
    ) -> Result;

    /// Returns an SRQ's attributes.
    fn query_srq(&self, srq: &Self::Srq) -> Result<Attr>;

    /// Posts a kernel client's receive WRs, under the [same rules](Operations#kernel-clients) as
    /// [`Operations::post_recv`].
    fn post_srq_recv<'a>(srq: &Self::Srq, wrs: impl Iterator<Item = RecvWr<'a>>) -> Result;

    /// Adds the driver's own attributes to an SRQ's line in `rdma -dd resource show`.
    fn fill_res_srq_entry(&self, _srq: &Self::Srq, _attrs: &mut DriverAttrs) -> Result {
        Ok(())
    }

    /// [May refuse](crate#destroying-objects) a process's call to destroy an SRQ.
    fn try_destroy_srq(&self, _srq: &Self::Srq) -> Result {
        Ok(())
    }
}

/// The attributes of a new SRQ: `struct ib_srq_init_attr`.
#[doc(alias = "ib_srq_init_attr")]
pub struct Init<'a, T: Operations> {
    /// The SRQ's PD.
    pub pd: &'a T::Pd,
    /// The minimum sizes that the caller asks for. The driver sets them to the sizes that the SRQ
    /// has, and ignores `srq_limit`.
    pub attr: Attr,
    /// The number by which XRC initiators name the SRQ, for the driver to set.
    pub srq_num: u32,
    /// Names the SRQ in events. The driver keeps a clone.
    pub srq_ref: Ref,
}

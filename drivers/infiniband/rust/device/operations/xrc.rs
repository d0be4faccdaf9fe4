// SPDX-License-Identifier: GPL-2.0

//! The verbs of the extended reliable connection (XRC) transport.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{
    srq::{Init, SrqOperations},
    user::User, //
};
use crate::objects::qp_ref::Ref;
use kernel::prelude::*;

/// The verbs of a device that has XRC. [`Builder::xrc`](crate::Builder::xrc) enables them.
///
/// An XRC domain and its target QPs can outlive the process that has created them, so their verbs
/// are not shown the calling process (a [`User`]). An initiator is an ordinary QP of
/// [`Type::XrcIni`](crate::qp::Type::XrcIni).
pub trait XrcOperations: SrqOperations {
    /// The driver's part of an XRC domain (XRCD).
    ///
    /// The driver cannot refuse to destroy an XRCD, since the RDMA core would count it as in use
    /// forever. Nor is it asked before a target QP is dropped.
    type Xrcd: Send + Sync;

    /// Creates an XRCD.
    fn alloc_xrcd(&self) -> impl PinInit<Self::Xrcd, Error>;

    /// Creates an SRQ that the target QPs of `xrcd` take WRs from, and that completes on `cq`.
    fn create_xrc_srq(
        &self,
        xrcd: &Self::Xrcd,
        cq: &Self::Cq,
        init: &mut Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Srq, Error>;

    /// Creates a target QP in `xrcd`, and sets `qp_num`. `qp_ref` names the QP in events.
    fn create_xrc_tgt_qp(
        &self,
        xrcd: &Self::Xrcd,
        qp_ref: Ref,
        qp_num: &mut u32,
    ) -> impl PinInit<Self::Qp, Error>;
}

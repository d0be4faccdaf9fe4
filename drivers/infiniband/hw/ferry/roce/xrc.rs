// SPDX-License-Identifier: GPL-2.0

//! The verbs for XRC.
//!
//! An XRC domain (XRCD) groups SRQs with the target QPs that may deliver messages to them. The
//! initiator QPs that send those messages are created like any other QP.
//!
//! A `Handle<D, M>` owns an object in the device, the admin command `D` that destroys the object,
//! and the memory `M` that the object uses. `Handle::live` returns that command, which holds the
//! object's number, unless the object may have been destroyed.

use super::{
    cq::Cq,
    qp::{
        self,
        Qp, //
    },
    srq::{
        Srq,
        XrcParams, //
    },
    Roce, //
};
use crate::hw::handle::{
    Create,
    Handle, //
};
use ferry_abi::roce::admin::{
    AllocXrcd,
    DeallocXrcd,
    XrcdId, //
};
use kernel::prelude::*;
use rdma::User;

impl Create for AllocXrcd {
    type Destroy = DeallocXrcd;

    fn destroy_command(&self, &xrcd: &XrcdId) -> DeallocXrcd {
        DeallocXrcd { xrcd }
    }
}

impl<'a> rdma::XrcOperations for Roce<'a> {
    type Xrcd = Handle<'a, DeallocXrcd>;

    fn alloc_xrcd(&self) -> impl PinInit<Self::Xrcd, Error> {
        let (handle, _) = Handle::create(&self.hardware, &AllocXrcd {}, ())?;
        Ok(handle)
    }

    fn create_xrc_srq(
        &self,
        xrcd: &Self::Xrcd,
        cq: &Cq<'a>,
        init: &mut rdma::srq::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Srq<'a>, Error> {
        let xrc = XrcParams {
            xrcd: xrcd.live()?.xrcd,
            cqn: cq.id()?,
        };
        let udata = user.map(|user| user.udata());
        Srq::new(self, Some(xrc), init, udata)
    }

    fn create_xrc_tgt_qp(
        &self,
        xrcd: &Self::Xrcd,
        qp_ref: rdma::qp::Ref,
        qp_num: &mut u32,
    ) -> impl PinInit<Qp<'a>, Error> {
        Qp::new(self, qp::create_xrc_target(self, xrcd, qp_ref, qp_num))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The verbs for SRQs, which join an [`Srq`] to the RDMA core and to QPs.

use super::{
    qp::{
        self,
        Qp, //
    },
    restrack,
    srq::Srq,
    Roce, //
};
use kernel::prelude::*;
use rdma::{
    srq::{
        Attr,
        Init, //
    },
    wr,
    DriverAttrs,
    Udata,
    User, //
};

#[vtable]
impl<'a> rdma::SrqOperations for Roce<'a> {
    type Srq = Srq<'a>;

    fn create_srq(
        &self,
        init: &mut Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Srq<'a>, Error> {
        let udata = user.map(|user| user.udata());
        // `None` makes this a basic SRQ, and not one for XRC.
        Srq::new(self, None, init, udata)
    }

    fn modify_srq(
        &self,
        srq: &Srq<'a>,
        max_wr: Option<u32>,
        srq_limit: Option<u32>,
        udata: Option<&Udata>,
    ) -> Result {
        srq.modify(self, max_wr, srq_limit, udata)
    }

    fn query_srq(&self, srq: &Srq<'a>) -> Result<Attr> {
        srq.query()
    }

    fn try_destroy_srq(&self, srq: &Srq<'a>) -> Result {
        srq.try_destroy()
    }

    fn post_srq_recv<'r>(srq: &Srq<'a>, wrs: impl Iterator<Item = wr::RecvWr<'r>>) -> Result {
        // `kernel()` is `None` for a process's SRQ, to which only the provider posts.
        srq.kernel().ok_or(EINVAL)?.lock().post(wrs)
    }

    fn fill_res_srq_entry(&self, srq: &Srq<'a>, attrs: &mut DriverAttrs) -> Result {
        restrack::fill_srq_entry(srq, attrs)
    }

    fn create_qp_with_srq(
        &self,
        srq: &Srq<'a>,
        init: &mut rdma::qp::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Qp<'a>, Error> {
        Qp::new(self, qp::create(self, Some(srq), init, user))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! What tools are told beyond the verbs' own attributes.
//!
//! The numbers are those that the emulator's trace and its list of objects have.

use super::{cq::Cq, qp::Qp, srq::Srq};
use crate::verbs::mr::Mr;
use kernel::prelude::*;
use rdma::DriverAttrs;

/// An object whose destruction the device has refused may have no number any more.
fn number(attrs: &mut DriverAttrs, name: &CStr, number: Result<u32>) -> Result {
    number.map_or(Ok(()), |number| attrs.put_u64(name, number.into()))
}

pub(super) fn describe_cq(cq: &Cq<'_>, attrs: &mut DriverAttrs) -> Result {
    number(attrs, c"cqn", cq.id().map(|id| id.0.into()))
}

pub(super) fn describe_qp(qp: &Qp<'_>, attrs: &mut DriverAttrs) -> Result {
    let capacity = qp.capacity();
    attrs.put_u64(c"sq_depth", capacity.max_send_wr.into())?;
    attrs.put_u64(c"rq_depth", capacity.max_recv_wr.into())
}

pub(super) fn describe_mr(mr: &Mr<'_>, attrs: &mut DriverAttrs) -> Result {
    mr.kind()
        .map_or(Ok(()), |kind| attrs.put_string(c"memory", kind))
}

pub(super) fn describe_srq(srq: &Srq<'_>, attrs: &mut DriverAttrs) -> Result {
    number(attrs, c"srqn", srq.number().map(|number| number.0))
}

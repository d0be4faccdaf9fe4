// SPDX-License-Identifier: GPL-2.0

//! The driver's own attributes of objects, which `rdma -dd resource show` prints.
//!
//! The objects' numbers are the device's, which the host also shows with `ferry run --trace` and
//! `ferry ctl objects`. An object whose destroy has timed out may have lost its number to another
//! object, so the number is then left out.

use super::{
    cq::Cq,
    qp::Qp,
    srq::Srq, //
};
use crate::verbs::mr::Mr;
use kernel::prelude::*;
use rdma::DriverAttrs;

pub(super) fn fill_cq_entry(cq: &Cq<'_>, attrs: &mut DriverAttrs) -> Result {
    if let Ok(cqn) = cq.id() {
        attrs.put_u64(c"cqn", cqn.0.into())?;
    }
    Ok(())
}

pub(super) fn fill_qp_entry(qp: &Qp<'_>, attrs: &mut DriverAttrs) -> Result {
    let cap = qp.cap();
    attrs.put_u64(c"sq_depth", cap.max_send_wr.into())?;
    attrs.put_u64(c"rq_depth", cap.max_recv_wr.into())
}

pub(super) fn fill_mr_entry(mr: &Mr<'_>, attrs: &mut DriverAttrs) -> Result {
    if let Ok(kind) = mr.kind_name() {
        attrs.put_string(c"memory", kind)?;
    }
    Ok(())
}

pub(super) fn fill_srq_entry(srq: &Srq<'_>, attrs: &mut DriverAttrs) -> Result {
    if let Ok(srqn) = srq.srqn() {
        attrs.put_u64(c"srqn", srqn.0.into())?;
    }
    Ok(())
}

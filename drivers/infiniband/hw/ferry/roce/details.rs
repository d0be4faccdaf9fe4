// SPDX-License-Identifier: GPL-2.0

//! What tools are told beyond the verbs' own attributes.
//!
//! The numbers are those that the emulator's trace and its list of objects have.

use super::{address, cq::Cq, qp::Qp, srq::Srq, Roce};
use crate::verbs::mr::Mr;
use core::fmt;
use ferry_abi::roce::io::AddressVector;
use kernel::prelude::*;
use rdma::{AhAttr, Details};

impl rdma::Firmware for Roce<'_> {
    fn firmware_version(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        write!(out, "{}.0.0", self.specific.feature.version)
    }
}

impl rdma::AhQuery for Roce<'_> {
    fn query_ah(&self, ah: &AddressVector) -> AhAttr {
        address::decode(ah)
    }
}

/// An object whose destruction the device has refused may have no number any more.
fn number(details: &mut Details, name: &CStr, number: Result<u32>) -> Result {
    number.map_or(Ok(()), |number| details.number(name, number.into()))
}

impl<'a> rdma::Resources for Roce<'a> {
    fn describe_cq(&self, cq: &Cq<'a>, details: &mut Details) -> Result {
        number(details, c"cqn", cq.id().map(|id| id.0.into()))
    }

    fn describe_qp(&self, qp: &Qp<'a>, details: &mut Details) -> Result {
        let capacity = qp.capacity();
        details.number(c"sq_depth", capacity.send_wr.into())?;
        details.number(c"rq_depth", capacity.recv_wr.into())
    }

    fn describe_mr(&self, mr: &Mr<'a>, details: &mut Details) -> Result {
        mr.kind()
            .map_or(Ok(()), |kind| details.text(c"memory", kind))
    }
}

impl<'a> rdma::SrqResources for Roce<'a> {
    fn describe_srq(&self, srq: &Srq<'a>, details: &mut Details) -> Result {
        number(details, c"srqn", srq.number().map(|number| number.0))
    }
}

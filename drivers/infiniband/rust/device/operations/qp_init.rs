// SPDX-License-Identifier: GPL-2.0

//! The attributes of a new queue pair (QP), which refer to the driver's parts of other objects: the
//! data that the driver `T` keeps for a PD or a CQ.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::Operations;
use crate::{
    objects::qp_ref::Ref,
    values::qp::{Cap, SigType, Type}, //
};

/// The attributes of a new QP: `struct ib_qp_init_attr`.
#[doc(alias = "ib_qp_init_attr")]
pub struct Init<'a, T: Operations> {
    /// The QP's transport.
    pub qp_type: Type,
    /// The QP's PD.
    pub pd: &'a T::Pd,
    /// The CQ that send WRs complete on.
    pub send_cq: &'a T::Cq,
    /// The CQ that receive WRs complete on.
    pub recv_cq: &'a T::Cq,
    /// Which send WRs get a completion when they succeed.
    pub sq_sig_type: SigType,
    /// The minimum sizes that the caller asks for. The driver sets them to the sizes that the QP
    /// has.
    pub cap: Cap,
    /// The QP's number, of 24 bits, for the driver to set.
    pub qp_num: u32,
    /// Names the QP in completions and events. The driver keeps a clone.
    pub qp_ref: Ref,
}

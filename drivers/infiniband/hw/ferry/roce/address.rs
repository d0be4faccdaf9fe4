// SPDX-License-Identifier: GPL-2.0

//! Converts a peer's address between verbs' [`AhAttr`] and the device's [`AddressVector`].
//!
//! An address vector is part of a connected QP's attributes, and of each UD WQE.

use crate::verbs::PORT_NUM;
use ferry_abi::roce::{
    io::AddressVector,
    user::CreateAhResp, //
};
use kernel::prelude::*;
use rdma::{
    AhAttr,
    Gid,
    Udata, //
};

/// Converts `attr` for the device. This fails with `EINVAL` if a value does not fit in its field.
pub(crate) fn encode(attr: &AhAttr) -> Result<AddressVector> {
    // The UCX library sets bits above the flow label's 20 bits, and other drivers ignore those
    // bits. So they are cleared here, and not refused.
    let mut attr = *attr;
    attr.flow_label &= AddressVector::FLOW_LABEL.mask();

    let sl_tclass_flowlabel = AddressVector::FLOW_LABEL.put(attr.flow_label)
        | AddressVector::TRAFFIC_CLASS.put(attr.traffic_class)
        | AddressVector::SL.put(attr.sl);
    let av = AddressVector {
        dgid: attr.dgid.0,
        sl_tclass_flowlabel,
        dmac: attr.dmac,
        sgid_index: attr.sgid_index,
        hop_limit: attr.hop_limit,
    };
    // Converting back shows whether anything was cut off, and whether the port is the right one.
    if decode(&av) != attr {
        return Err(EINVAL);
    }
    Ok(av)
}

/// Converts `av` back, for `query_ah` and `query_qp`.
pub(crate) fn decode(av: &AddressVector) -> AhAttr {
    AhAttr {
        dgid: Gid(av.dgid),
        port_num: PORT_NUM,
        sgid_index: av.sgid_index,
        dmac: av.dmac,
        hop_limit: av.hop_limit,
        traffic_class: AddressVector::TRAFFIC_CLASS.get(av.sl_tclass_flowlabel) as u8,
        flow_label: AddressVector::FLOW_LABEL.get(av.sl_tclass_flowlabel),
        sl: AddressVector::SL.get(av.sl_tclass_flowlabel) as u8,
    }
}

/// Creates an AH, which is only an address vector. A process gets a copy to put in its WQEs.
///
/// Without `udata`, this does not sleep, since the RDMA core creates some AHs in atomic context.
pub(super) fn create_ah(attr: &AhAttr, udata: Option<&Udata>) -> Result<AddressVector> {
    let av = encode(attr)?;
    if let Some(udata) = udata {
        udata.no_request()?;
        udata.respond(&CreateAhResp { av, reserved: 0 })?;
    }
    Ok(av)
}

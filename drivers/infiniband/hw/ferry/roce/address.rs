// SPDX-License-Identifier: GPL-2.0

//! The way to a peer, between the core's form and the device's.

use ferry_abi::roce::{io::AddressVector, user::CreateAhResp};
use kernel::prelude::*;
use rdma::{AhAttr, Gid, Udata};

/// `EINVAL` if a field other than the flow label is too wide.
pub(crate) fn encode(attr: &AhAttr) -> Result<AddressVector> {
    // UCX sets the label's unused bits, and other drivers ignore them.
    let mut attr = *attr;
    attr.flow_label &= AddressVector::FLOW_LABEL.mask();
    let flow = AddressVector::FLOW_LABEL.put(attr.flow_label)
        | AddressVector::TRAFFIC_CLASS.put(attr.traffic_class)
        | AddressVector::SL.put(attr.sl);
    let address = AddressVector {
        dgid: attr.dgid.0,
        sl_tclass_flowlabel: flow,
        dmac: attr.dmac,
        sgid_index: attr.sgid_index,
        hop_limit: attr.hop_limit,
    };
    (decode(&address) == attr).then_some(address).ok_or(EINVAL)
}

pub(crate) fn decode(address: &AddressVector) -> AhAttr {
    AhAttr {
        dgid: Gid(address.dgid),
        port_num: 1,
        sgid_index: address.sgid_index,
        dmac: address.dmac,
        hop_limit: address.hop_limit,
        traffic_class: AddressVector::TRAFFIC_CLASS.get(address.sl_tclass_flowlabel) as u8,
        flow_label: AddressVector::FLOW_LABEL.get(address.sl_tclass_flowlabel),
        sl: AddressVector::SL.get(address.sl_tclass_flowlabel) as u8,
    }
}

/// An address handle. Without `udata` this does not sleep.
pub(super) fn handle(attr: &AhAttr, udata: Option<&Udata>) -> Result<AddressVector> {
    let address = encode(attr)?;
    if let Some(udata) = udata {
        udata.no_request()?;
        udata.respond(&CreateAhResp {
            av: address,
            reserved: 0,
        })?;
    }
    Ok(address)
}

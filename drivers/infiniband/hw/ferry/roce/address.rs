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
        | AddressVector::SL.put(attr.service_level);
    let address = AddressVector {
        dgid: attr.gid.0,
        sl_tclass_flowlabel: flow,
        dmac: attr.mac,
        sgid_index: attr.source_index,
        hop_limit: attr.hop_limit,
    };
    (decode(&address) == attr).then_some(address).ok_or(EINVAL)
}

pub(crate) fn decode(address: &AddressVector) -> AhAttr {
    let mut attr = AhAttr::default();
    (attr.gid, attr.mac, attr.port) = (Gid(address.dgid), address.dmac, 1);
    (attr.source_index, attr.hop_limit) = (address.sgid_index, address.hop_limit);
    attr.flow_label = AddressVector::FLOW_LABEL.get(address.sl_tclass_flowlabel);
    attr.traffic_class = AddressVector::TRAFFIC_CLASS.get(address.sl_tclass_flowlabel) as u8;
    attr.service_level = AddressVector::SL.get(address.sl_tclass_flowlabel) as u8;
    attr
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

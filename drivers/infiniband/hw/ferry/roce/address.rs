// SPDX-License-Identifier: GPL-2.0

//! The way to a peer, between the core's form and the device's.

use ferry_abi::roce::{io::Address, user::AhResponse};
use kernel::prelude::*;
use rdma::{AhAttr, Gid, Udata};

/// `EINVAL` if a field other than the flow label is too wide.
pub(crate) fn encode(attr: &AhAttr) -> Result<Address> {
    // UCX sets the label's unused bits, and other drivers ignore them.
    let mut attr = *attr;
    attr.flow_label &= Address::FLOW_LABEL.mask();
    let flow = Address::FLOW_LABEL.put(attr.flow_label)
        | Address::TRAFFIC_CLASS.put(attr.traffic_class)
        | Address::SERVICE_LEVEL.put(attr.service_level);
    let address = Address {
        gid: attr.gid.0,
        flow,
        mac: attr.mac,
        source_index: attr.source_index,
        hop_limit: attr.hop_limit,
    };
    (decode(&address) == attr).then_some(address).ok_or(EINVAL)
}

pub(crate) fn decode(address: &Address) -> AhAttr {
    let mut attr = AhAttr::default();
    (attr.gid, attr.mac, attr.port) = (Gid(address.gid), address.mac, 1);
    (attr.source_index, attr.hop_limit) = (address.source_index, address.hop_limit);
    attr.flow_label = Address::FLOW_LABEL.get(address.flow);
    attr.traffic_class = Address::TRAFFIC_CLASS.get(address.flow) as u8;
    attr.service_level = Address::SERVICE_LEVEL.get(address.flow) as u8;
    attr
}

/// An address handle. Without `udata` this does not sleep.
pub(super) fn handle(attr: &AhAttr, udata: Option<&Udata>) -> Result<Address> {
    let address = encode(attr)?;
    if let Some(udata) = udata {
        udata.no_request()?;
        udata.respond(&AhResponse {
            address,
            reserved: 0,
        })?;
    }
    Ok(address)
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The addresses of a packet.

use ferry_abi::roce::{
    admin::{QpNumber, QpType},
    io::AddressVector,
};
use std::{
    net::{IpAddr, Ipv6Addr},
    num::NonZeroU16,
};

/// The address of a port. In RoCE v2 it is an IPv6 address, or an IPv4 address mapped to one.
pub(crate) type Gid = [u8; 16];
pub(crate) type MacAddress = [u8; 6];
/// A VLAN ID, or `None` for untagged frames.
pub(crate) type Vlan = Option<NonZeroU16>;

/// The GID of an empty entry in a GID table.
pub(crate) const NULL_GID: Gid = [0; 16];

/// The bits of the service level that fit in the priority field of a VLAN tag.
const PRIORITY_MASK: u8 = 0b111;

pub(crate) fn gid_to_ip(gid: Gid) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

/// An entry of a port's GID table, and so the source address of a packet.
#[derive(Clone, Copy, Default)]
pub(crate) struct GidEntry {
    pub(crate) gid: Gid,
    pub(crate) mac: MacAddress,
    pub(crate) vlan: Vlan,
}

/// Where a run of packets comes from and where it goes: the header fields that the transport's
/// requester and responder leave to the QP.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    /// The type of the sending QP.
    pub(crate) qp_type: QpType,
    /// The sender's entry of its GID table, which may have been emptied.
    pub(crate) source: GidEntry,
    pub(crate) av: AddressVector,
    pub(crate) dest_qp_num: QpNumber,
    /// The sending QP. Only a datagram carries it to the receiver.
    pub(crate) src_qp_num: QpNumber,
    /// The Q_Key of a datagram.
    pub(crate) qkey: u32,
    /// The message sequence number of a response.
    pub(crate) msn: u32,
}

impl Route {
    pub(crate) fn is_ipv4(&self) -> bool {
        gid_to_ip(self.source.gid).is_ipv4() && gid_to_ip(self.av.dgid).is_ipv4()
    }

    pub(crate) fn is_multicast(&self) -> bool {
        gid_to_ip(self.av.dgid).is_multicast()
    }

    /// Returns as much of the service level as a frame carries: three bits in a VLAN tag, or none.
    pub(crate) fn vlan_priority(&self) -> u8 {
        if self.source.vlan.is_none() {
            return 0;
        }
        AddressVector::SL.get(self.av.sl_tclass_flowlabel) as u8 & PRIORITY_MASK
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The port: its addresses, its link and its multicast groups.

use super::envelope::Route;
use crate::{
    config::Config,
    error::{AdminError, check_value},
    trace::NicName,
};
use ferry_abi::roce::{
    VERSION,
    admin::{QpNumber, RoceAttrDesc, SetGid, SetMtu},
    io::AddressVector,
};
use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv6Addr},
    num::NonZeroU16,
};

pub(super) const GIDS: u16 = 64;
pub(super) const MAX_RD_ATOMIC: u8 = 128;
const MAX_GROUPS: u32 = 1024;
const MAX_GROUP_QPS: u32 = 64;
const MAX_VLAN: u16 = 4094;

/// `None` is untagged.
pub(super) type Vlan = Option<NonZeroU16>;

/// An entry of the GID table. An empty one is all zeros.
#[derive(Clone, Copy, Default)]
pub(super) struct Source {
    pub(super) gid: [u8; 16],
    pub(super) mac: [u8; 6],
    pub(super) vlan: Vlan,
}

/// The Ethernet address of the network interface that a guest's first RoCE NIC is paired with.
pub fn mac_address(guest: usize) -> [u8; 6] {
    mac_address_of(NicName { guest, unit: None })
}

/// The same for any NIC.
pub fn mac_address_of(NicName { guest, unit }: NicName) -> [u8; 6] {
    let [high, low] = (guest as u16 + 1).to_be_bytes();
    [0x02, 0xfe, 0x44, unit.unwrap_or(0) as u8, high, low]
}

pub(super) fn ip(gid: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

pub(super) fn feature(config: &Config, name: NicName) -> RoceAttrDesc {
    RoceAttrDesc {
        version: VERSION,
        reserved: 0,
        mac: mac_address_of(name),
        max_srq: config.max_srq,
        max_xrcd: config.max_xrcd,
        max_mw: config.max_mw,
        max_mcast_grp: MAX_GROUPS,
        max_mcast_qp_attach: MAX_GROUP_QPS,
        gid_tbl_len: GIDS,
        max_qp_rd_atom: MAX_RD_ATOMIC,
        reserved2: [0; 9],
    }
}

pub(super) struct Port {
    pub(super) is_up: bool,
    /// The most bytes of payload in a packet that the link carries.
    pub(super) mtu: u32,
    /// The link is a packet link.
    pub(super) has_wire: bool,
    gids: Vec<Source>,
    groups: BTreeMap<[u8; 16], Vec<QpNumber>>,
}

impl Port {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            is_up: true,
            mtu: config.mtu,
            has_wire: false,
            gids: Vec::new(),
            groups: BTreeMap::new(),
        }
    }

    pub(super) fn reset(&mut self, config: &Config) {
        *self = Self {
            is_up: self.is_up,
            has_wire: self.has_wire,
            ..Self::new(config)
        };
    }

    pub(super) fn set_mtu(
        &mut self,
        &SetMtu { mtu }: &SetMtu,
        config: &Config,
    ) -> Result<(), AdminError> {
        check_value("the MTU", mtu, mtu <= config.mtu).map(|()| self.mtu = mtu)
    }

    pub(super) fn set_gid(
        &mut self,
        &SetGid {
            gid,
            index,
            mac,
            vlan_id: vlan,
        }: &SetGid,
    ) -> Result<(), AdminError> {
        check_value("the VLAN", vlan, vlan <= MAX_VLAN)?;
        check_value("the GID's index", index, index < GIDS.into())?;
        self.gids
            .resize(self.gids.len().max(index as usize + 1), Source::default());
        self.gids[index as usize] = Source {
            gid,
            mac,
            vlan: NonZeroU16::new(vlan),
        };
        Ok(())
    }

    pub(super) fn source(&self, index: u8) -> Source {
        self.gids
            .get(usize::from(index))
            .copied()
            .unwrap_or_default()
    }

    pub(super) fn has_gid(&self, gid: [u8; 16], vlan: Vlan) -> bool {
        gid != [0; 16]
            && self
                .gids
                .iter()
                .any(|own| (own.gid, own.vlan) == (gid, vlan))
    }

    pub(super) fn has_gid_on_any_vlan(&self, gid: [u8; 16]) -> bool {
        gid != [0; 16] && self.gids.iter().any(|own| own.gid == gid)
    }

    /// Whether a frame to `destination` is for the NIC, and not for the interface that shares its
    /// port. Both links decide by this.
    pub(super) fn takes(&self, destination: &AddressVector, vlan: Vlan) -> bool {
        let AddressVector {
            dgid: gid,
            dmac: mac,
            ..
        } = *destination;
        match ip(gid).is_multicast() {
            true => self.groups.contains_key(&gid),
            // A guest may answer ARP for one interface's address with another's Ethernet address.
            false => self.has_gid(gid, vlan) && self.gids.iter().any(|own| own.mac == mac),
        }
    }

    pub(super) fn join(&mut self, gid: [u8; 16], qp: QpNumber) -> Result<(), AdminError> {
        if self.groups.len() == MAX_GROUPS as usize && !self.groups.contains_key(&gid) {
            return Err(AdminError::Exhausted("multicast group"));
        }
        match self.groups.entry(gid).or_default() {
            members if members.contains(&qp) => {}
            members if members.len() < MAX_GROUP_QPS as usize => members.push(qp),
            _ => return Err(AdminError::Exhausted("place in the group")),
        }
        Ok(())
    }

    /// Takes a QP out of one group, or out of all.
    pub(super) fn leave(&mut self, only: Option<[u8; 16]>, qp: QpNumber) {
        self.groups.retain(|&gid, members| {
            members.retain(|&member| member != qp || only.is_some_and(|only| only != gid));
            !members.is_empty()
        });
    }

    /// The QPs that get a multicast. A VLAN on which the port has no address is not heard.
    pub(super) fn members(&self, route: &Route) -> Vec<QpNumber> {
        let is_heard = self
            .gids
            .iter()
            .any(|own| own.gid != [0; 16] && own.vlan == route.origin.vlan);
        self.groups
            .get(&route.address.dgid)
            .filter(|_| is_heard)
            .cloned()
            .unwrap_or_default()
    }

    pub(super) fn group_count(&self) -> usize {
        self.groups.len()
    }

    pub(super) fn describe_gids(&self) -> impl Iterator<Item = String> {
        let gids = self
            .gids
            .iter()
            .enumerate()
            .filter(|(_, own)| own.gid != [0; 16]);
        gids.map(|(index, own)| {
            let vlan = own
                .vlan
                .map_or(String::new(), |vlan| format!(" vlan={vlan}"));
            format!("gid {index:#x} address={}{vlan}", ip(own.gid))
        })
    }

    pub(super) fn describe_groups(&self) -> impl Iterator<Item = String> {
        self.groups
            .iter()
            .map(|(&gid, members)| format!("group {} qps={}", ip(gid), members.len()))
    }
}

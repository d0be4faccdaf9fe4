// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A NIC's only RDMA port: whether it is up, its GID table and its multicast groups.
//!
//! Traffic between NICs takes one of two *links*. The *packet link* sends real RoCE v2 frames
//! through an emulated switch. The *direct link* hands data straight from one NIC to another.

use super::packet::{Gid, GidEntry, MacAddress, NULL_GID, Route, Vlan, gid_to_ip};
use crate::{
    config::Config,
    error::{AdminError, check_value},
    trace::NicName,
};
use ferry_abi::roce::{
    admin::{QpNumber, SetGid, SetMtu},
    io::AddressVector,
};
use std::{collections::BTreeMap, num::NonZeroU16};

pub(crate) const GID_TABLE_LEN: u16 = 64;
pub(crate) const MAX_MCAST_GROUPS: u32 = 1024;
/// The most QPs that can be attached to one multicast group.
pub(crate) const MAX_MCAST_QP_ATTACH: u32 = 64;
const MAX_VLAN_ID: u16 = 4094;

/// Returns the MAC address of the network interface that a guest's first RoCE NIC is paired with.
/// `guest` is the guest's number, as in `guest1`.
pub fn mac_address(guest: usize) -> [u8; 6] {
    mac_address_of(NicName { guest, unit: None })
}

/// Returns the MAC address of the network interface that a RoCE NIC is paired with.
pub fn mac_address_of(name: NicName) -> [u8; 6] {
    let [guest_high, guest_low] = (name.guest as u16 + 1).to_be_bytes();
    let unit = name.unit.unwrap_or(0) as u8;
    // A locally administered prefix, the NIC's number in its guest, and the guest's number plus 1.
    [0x02, 0xfe, 0x44, unit, guest_high, guest_low]
}

pub(crate) struct Port {
    pub(crate) is_up: bool,
    /// The active MTU: the most bytes of payload in a packet.
    pub(crate) mtu: u32,
    /// The network has the packet link, and not the direct link.
    pub(crate) is_on_packet_link: bool,
    /// The GID table, up to the highest entry that has been set.
    gids: Vec<GidEntry>,
    /// The QPs that are attached to each multicast group.
    mcast_groups: BTreeMap<Gid, Vec<QpNumber>>,
}

impl Port {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            is_up: true,
            mtu: config.mtu,
            is_on_packet_link: false,
            gids: Vec::new(),
            mcast_groups: BTreeMap::new(),
        }
    }

    /// Forgets all that the driver has set. Whether the port is up, and which link it is on, stay
    /// as they are.
    pub(crate) fn reset(&mut self, config: &Config) {
        *self = Self {
            is_up: self.is_up,
            is_on_packet_link: self.is_on_packet_link,
            ..Self::new(config)
        };
    }

    pub(crate) fn set_mtu(&mut self, command: &SetMtu, config: &Config) -> Result<(), AdminError> {
        check_value("the MTU", command.mtu, command.mtu <= config.mtu)?;
        self.mtu = command.mtu;
        Ok(())
    }

    pub(crate) fn set_gid(&mut self, command: &SetGid) -> Result<(), AdminError> {
        check_value("the VLAN", command.vlan_id, command.vlan_id <= MAX_VLAN_ID)?;
        check_value(
            "the GID's index",
            command.index,
            command.index < GID_TABLE_LEN.into(),
        )?;
        let index = command.index as usize;
        if index >= self.gids.len() {
            self.gids.resize(index + 1, GidEntry::default());
        }
        self.gids[index] = GidEntry {
            gid: command.gid,
            mac: command.mac,
            vlan: NonZeroU16::new(command.vlan_id),
        };
        Ok(())
    }

    /// Returns an entry of the GID table, which may be empty.
    pub(crate) fn gid_entry(&self, sgid_index: u8) -> GidEntry {
        self.gids
            .get(usize::from(sgid_index))
            .copied()
            .unwrap_or_default()
    }

    pub(crate) fn has_gid(&self, gid: Gid, vlan: Vlan) -> bool {
        gid != NULL_GID
            && self
                .gids
                .iter()
                .any(|entry| entry.gid == gid && entry.vlan == vlan)
    }

    pub(crate) fn has_gid_on_any_vlan(&self, gid: Gid) -> bool {
        gid != NULL_GID && self.gids.iter().any(|entry| entry.gid == gid)
    }

    fn has_mac(&self, mac: MacAddress) -> bool {
        self.gids.iter().any(|entry| entry.mac == mac)
    }

    /// Returns whether a RoCE frame to `destination` is for the NIC, and not for the network
    /// interface that shares its port of the switch. Both links use this function, so that they
    /// agree.
    pub(crate) fn accepts(&self, destination: &AddressVector, vlan: Vlan) -> bool {
        if gid_to_ip(destination.dgid).is_multicast() {
            return self.mcast_groups.contains_key(&destination.dgid);
        }
        // The MAC address may be that of another entry than the GID's, because Linux answers ARP
        // for any of its addresses on any of its interfaces.
        self.has_gid(destination.dgid, vlan) && self.has_mac(destination.dmac)
    }

    pub(crate) fn attach_mcast(&mut self, gid: Gid, qp_num: QpNumber) -> Result<(), AdminError> {
        let is_new_group = !self.mcast_groups.contains_key(&gid);
        if is_new_group && self.mcast_groups.len() == MAX_MCAST_GROUPS as usize {
            return Err(AdminError::Exhausted("multicast group"));
        }
        let members = self.mcast_groups.entry(gid).or_default();
        if members.contains(&qp_num) {
            return Ok(());
        }
        if members.len() >= MAX_MCAST_QP_ATTACH as usize {
            return Err(AdminError::Exhausted("place in the group"));
        }
        members.push(qp_num);
        Ok(())
    }

    pub(crate) fn detach_mcast(&mut self, gid: Gid, qp_num: QpNumber) {
        let Some(members) = self.mcast_groups.get_mut(&gid) else {
            return;
        };
        members.retain(|&member| member != qp_num);
        if members.is_empty() {
            self.mcast_groups.remove(&gid);
        }
    }

    pub(crate) fn detach_from_all_groups(&mut self, qp_num: QpNumber) {
        for members in self.mcast_groups.values_mut() {
            members.retain(|&member| member != qp_num);
        }
        self.mcast_groups.retain(|_, members| !members.is_empty());
    }

    /// Returns the QPs that receive a multicast on `route`. The port receives none from a VLAN on
    /// which it has no GID.
    pub(crate) fn mcast_members(&self, route: &Route) -> Vec<QpNumber> {
        let is_on_vlan = self
            .gids
            .iter()
            .any(|entry| entry.gid != NULL_GID && entry.vlan == route.source.vlan);
        match self.mcast_groups.get(&route.av.dgid) {
            Some(members) if is_on_vlan => members.clone(),
            _ => Vec::new(),
        }
    }

    pub(crate) fn mcast_group_count(&self) -> usize {
        self.mcast_groups.len()
    }

    /// Returns a line about each GID, for `ferry ctl objects`.
    pub(crate) fn describe_gids(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (index, entry) in self.gids.iter().enumerate() {
            if entry.gid == NULL_GID {
                continue;
            }
            let mut line = format!("gid {index:#x} address={}", gid_to_ip(entry.gid));
            if let Some(vlan) = entry.vlan {
                line += &format!(" vlan={vlan}");
            }
            lines.push(line);
        }
        lines
    }

    /// Returns a line about each multicast group, for `ferry ctl objects`.
    pub(crate) fn describe_mcast_groups(&self) -> impl Iterator<Item = String> {
        self.mcast_groups
            .iter()
            .map(|(&gid, members)| format!("group {} qps={}", gid_to_ip(gid), members.len()))
    }
}

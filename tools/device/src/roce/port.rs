// SPDX-License-Identifier: GPL-2.0

//! The port: its addresses, its link and its multicast groups.

use crate::{
    config::Config,
    error::{Refusal, check},
};
use ferry_abi::roce::{
    MAJOR_VERSION, MINOR_VERSION,
    admin::{QpNumber, RoceFeature, SetGid, SetMtu},
};
use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv6Addr},
};

pub(super) const GIDS: u16 = 64;
pub(super) const MAX_RD_ATOMIC: u8 = 128;
const MAX_GROUPS: u32 = 1024;
const MAX_GROUP_QPS: u32 = 64;

/// The Ethernet address of the network interface that RoCE NIC number `nic` is paired with.
pub fn mac_address(nic: usize) -> [u8; 6] {
    let [high, low] = (nic as u16 + 1).to_be_bytes();
    [0x02, 0xfe, 0x44, 0, high, low]
}

pub(super) fn ip(gid: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

pub(super) fn feature(config: &Config, nic: usize) -> RoceFeature {
    RoceFeature {
        major_version: MAJOR_VERSION,
        minor_version: MINOR_VERSION,
        mac: mac_address(nic),
        max_srq: config.max_srq,
        max_xrcd: config.max_xrcd,
        max_mw: config.max_mw,
        max_groups: MAX_GROUPS,
        max_group_qps: MAX_GROUP_QPS,
        gids: GIDS,
        max_rd_atomic: MAX_RD_ATOMIC,
        reserved: [0; 9],
    }
}

pub(super) struct Port {
    pub(super) is_up: bool,
    /// The most bytes of payload in a packet that the link carries.
    pub(super) mtu: u32,
    gids: Vec<[u8; 16]>,
    groups: BTreeMap<[u8; 16], Vec<QpNumber>>,
}

impl Port {
    pub(super) fn new(config: &Config) -> Self {
        Self { is_up: true, mtu: config.mtu, gids: Vec::new(), groups: BTreeMap::new() }
    }

    pub(super) fn reset(&mut self, config: &Config) {
        *self = Self { is_up: self.is_up, ..Self::new(config) };
    }

    pub(super) fn set_mtu(
        &mut self,
        &SetMtu { mtu }: &SetMtu,
        config: &Config,
    ) -> Result<(), Refusal> {
        check("the MTU", mtu, mtu <= config.mtu).map(|()| self.mtu = mtu)
    }

    pub(super) fn set_gid(&mut self, &SetGid { gid, index }: &SetGid) -> Result<(), Refusal> {
        check("the GID's index", index, index < GIDS.into())?;
        self.gids.resize(self.gids.len().max(index as usize + 1), [0; 16]);
        self.gids[index as usize] = gid;
        Ok(())
    }

    /// Zeros if the entry is empty.
    pub(super) fn gid(&self, index: u8) -> [u8; 16] {
        self.gids.get(usize::from(index)).copied().unwrap_or_default()
    }

    pub(super) fn has_gid(&self, gid: [u8; 16]) -> bool {
        gid != [0; 16] && self.gids.contains(&gid)
    }

    pub(super) fn join(&mut self, gid: [u8; 16], qp: QpNumber) -> Result<(), Refusal> {
        if self.groups.len() == MAX_GROUPS as usize && !self.groups.contains_key(&gid) {
            return Err(Refusal::Exhausted("multicast group"));
        }
        match self.groups.entry(gid).or_default() {
            members if members.contains(&qp) => {}
            members if members.len() < MAX_GROUP_QPS as usize => members.push(qp),
            _ => return Err(Refusal::Exhausted("place in the group")),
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

    pub(super) fn members(&self, gid: [u8; 16]) -> Vec<QpNumber> {
        self.groups.get(&gid).cloned().unwrap_or_default()
    }

    pub(super) fn group_count(&self) -> usize {
        self.groups.len()
    }

    pub(super) fn describe_gids(&self) -> impl Iterator<Item = String> {
        let gids = self.gids.iter().enumerate().filter(|(_, gid)| **gid != [0; 16]);
        gids.map(|(index, &gid)| format!("gid {index:#x} address={}", ip(gid)))
    }

    pub(super) fn describe_groups(&self) -> impl Iterator<Item = String> {
        self.groups.iter().map(|(&gid, members)| format!("group {} qps={}", ip(gid), members.len()))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The port: its addresses, its link and its multicast groups.

use super::{Nic, notices::Notice};
use crate::error::{Refusal, check};
use ferry_abi::roce::{
    MAJOR_VERSION,
    admin::{AttachGroup, DetachGroup, QpNumber, RoceFeature, SetGid, Transport},
};
use std::net::Ipv6Addr;

pub(super) const GIDS: u16 = 64;
pub(super) const MAX_RD_ATOMIC: u8 = 128;
const MAX_GROUPS: u32 = 1024;
const MAX_GROUP_QPS: u32 = 64;

pub(crate) fn is_multicast(gid: [u8; 16]) -> bool {
    Ipv6Addr::from(gid).to_canonical().is_multicast()
}

impl Nic {
    pub(crate) fn roce_feature(&self) -> RoceFeature {
        RoceFeature {
            major_version: MAJOR_VERSION,
            minor_version: 0,
            mac: crate::mac_address(self.index),
            max_srq: self.config.max_srq,
            max_xrcd: self.config.max_xrcd,
            max_mw: self.config.max_mw,
            max_groups: MAX_GROUPS,
            max_group_qps: MAX_GROUP_QPS,
            gids: GIDS,
            max_rd_atomic: MAX_RD_ATOMIC,
            reserved: [0; 9],
        }
    }

    pub(crate) fn set_link(&mut self, up: bool) {
        if std::mem::replace(&mut self.link_up, up) != up {
            self.report_link();
        }
    }

    pub(crate) fn report_link(&mut self) {
        self.state.roce.notices.insert(Notice::Port);
    }

    pub(super) fn set_gid(&mut self, &SetGid { gid, index }: &SetGid) -> Result<(), Refusal> {
        check("the GID's index", index, index < GIDS.into())?;
        let gids = &mut self.state.roce.gids;
        gids.resize(gids.len().max(index as usize + 1), [0; 16]);
        gids[index as usize] = gid;
        Ok(())
    }

    pub(crate) fn has_gid(&self, gid: [u8; 16]) -> bool {
        gid != [0; 16] && self.state.roce.gids.contains(&gid)
    }

    pub(super) fn attach_group(
        &mut self,
        &AttachGroup { gid, qp }: &AttachGroup,
    ) -> Result<(), Refusal> {
        let roce = &mut self.state.roce;
        if roce.qps.get(roce.find_qp(qp)?)?.transport != Transport::Ud || !is_multicast(gid) {
            return Err(Refusal::Illegal("only a UD QP can join, and only a multicast address"));
        }
        if roce.groups.len() == MAX_GROUPS as usize && !roce.groups.contains_key(&gid) {
            return Err(Refusal::Exhausted("multicast group"));
        }
        match roce.groups.entry(gid).or_default() {
            members if members.contains(&qp) => {}
            members if members.len() < MAX_GROUP_QPS as usize => members.push(qp),
            _ => return Err(Refusal::Exhausted("place in the group")),
        }
        Ok(())
    }

    pub(super) fn detach_group(
        &mut self,
        &DetachGroup { gid, qp }: &DetachGroup,
    ) -> Result<(), Refusal> {
        self.state.roce.find_qp(qp)?;
        self.leave_groups(qp, Some(gid));
        Ok(())
    }

    /// Takes a QP out of one group, or out of all.
    pub(super) fn leave_groups(&mut self, qp: QpNumber, only: Option<[u8; 16]>) {
        self.state.roce.groups.retain(|&gid, members| {
            members.retain(|&member| member != qp || only.is_some_and(|only| only != gid));
            !members.is_empty()
        });
    }

    pub(crate) fn group_member(&self, gid: [u8; 16], place: usize) -> Option<QpNumber> {
        self.state.roce.groups.get(&gid)?.get(place).copied()
    }
}

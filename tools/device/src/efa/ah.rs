// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! AHs. On an EFA an AH is an object of the device, and a PD has at most one for each GID. A
//! receiver's CQE names the sender by the receiver's own AH for the sender's GID.

use crate::{
    config::Config,
    error::AdminError,
    nic::{Nic, nic_index_of_gid},
    table::Table,
};
use ferry_abi::admin::{AhId, CreateAh, DestroyAh, PdId};
use std::{collections::BTreeMap, net::Ipv6Addr};

struct Ah {
    pd: PdId,
    gid: [u8; 16],
    /// Whether the peer has ever answered a WR that used this AH. The flag decides the status of a
    /// WR that times out: the peer is either unresponsive or unreachable.
    has_answered: bool,
}

/// An EFA's AHs.
pub(super) struct AhTable {
    table: Table<Ah>,
    by_pd_and_gid: BTreeMap<(u16, [u8; 16]), AhId>,
}

impl AhTable {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            table: Table::new("AH", config.max_ah),
            by_pd_and_gid: BTreeMap::new(),
        }
    }

    /// Executes `CreateAh`, in a network of `nic_count` NICs.
    pub(super) fn create(
        &mut self,
        command: &CreateAh,
        nic: &mut Nic,
        nic_count: usize,
    ) -> Result<AhId, AdminError> {
        let CreateAh { dest_addr: gid, pd } = *command;
        nic.pds.check_exists(pd.0)?;
        let peer_exists = nic_index_of_gid(gid).is_some_and(|index| index < nic_count);
        if nic.config.check_ah_gid && !peer_exists {
            return Err(AdminError::Illegal("no device has that address"));
        }
        if self.find(pd, gid).is_some() {
            return Err(AdminError::Illegal(
                "the PD already has an AH for that address",
            ));
        }
        let index = self.table.insert(Ah {
            pd,
            gid,
            has_answered: false,
        })?;
        let id = AhId(index as u16);
        self.by_pd_and_gid.insert((pd.0, gid), id);
        nic.pds.add_users(pd.0, 1)?;
        Ok(id)
    }

    pub(super) fn destroy(&mut self, command: &DestroyAh, nic: &mut Nic) -> Result<(), AdminError> {
        if self.table.get(command.ah.0)?.pd != command.pd {
            return Err(AdminError::Illegal("the AH belongs to another PD"));
        }
        let ah = self.table.remove(command.ah.0)?;
        self.by_pd_and_gid.remove(&(ah.pd.0, ah.gid));
        nic.pds.add_users(ah.pd.0, -1)
    }

    pub(super) fn find(&self, pd: PdId, gid: [u8; 16]) -> Option<AhId> {
        self.by_pd_and_gid.get(&(pd.0, gid)).copied()
    }

    /// Returns the GID of the AH `id`, if the AH exists in `pd`.
    pub(super) fn gid(&self, pd: PdId, id: AhId) -> Option<[u8; 16]> {
        let ah = self.table.get(id.0).ok()?;
        (ah.pd == pd).then_some(ah.gid)
    }

    pub(super) fn record_answer(&mut self, id: AhId) {
        if let Ok(ah) = self.table.get_mut(id.0) {
            ah.has_answered = true;
        }
    }

    pub(super) fn has_answered(&self, id: AhId) -> bool {
        self.table.get(id.0).is_ok_and(|ah| ah.has_answered)
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn describe(&self) -> impl Iterator<Item = String> {
        self.table
            .iter()
            .map(|(id, ah)| format!("ah {id:#x} pd={:?} gid={}", ah.pd, Ipv6Addr::from(ah.gid)))
    }
}

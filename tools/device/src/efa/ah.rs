// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Address handles.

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
    /// The peer has answered a request that used this handle.
    answered: bool,
}

pub(super) struct Ahs {
    table: Table<Ah>,
    by_address: BTreeMap<(u16, [u8; 16]), AhId>,
}

impl Ahs {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            table: Table::new("AH", config.max_ah),
            by_address: BTreeMap::new(),
        }
    }

    /// The network has so many `nics`.
    pub(super) fn create(
        &mut self,
        &CreateAh { dest_addr: gid, pd }: &CreateAh,
        nic: &mut Nic,
        nics: usize,
    ) -> Result<AhId, AdminError> {
        nic.pds.check_exists(pd.0)?;
        if nic.config.check_ah_gid && nic_index_of_gid(gid).is_none_or(|owner| owner >= nics) {
            return Err(AdminError::Illegal("no device has that address"));
        }
        if self.find(pd, gid).is_some() {
            return Err(AdminError::Illegal(
                "the PD already has an AH for that address",
            ));
        }
        let ah = AhId(self.table.insert(Ah {
            pd,
            gid,
            answered: false,
        })? as u16);
        self.by_address.insert((pd.0, gid), ah);
        nic.pds.add_users(pd.0, 1).map(|()| ah)
    }

    pub(super) fn destroy(
        &mut self,
        &DestroyAh { ah, pd }: &DestroyAh,
        nic: &mut Nic,
    ) -> Result<(), AdminError> {
        if self.table.get(ah.0)?.pd != pd {
            return Err(AdminError::Illegal("the AH belongs to another PD"));
        }
        self.by_address
            .remove(&(pd.0, self.table.remove(ah.0)?.gid));
        nic.pds.add_users(pd.0, -1)
    }

    pub(super) fn find(&self, pd: PdId, gid: [u8; 16]) -> Option<AhId> {
        self.by_address.get(&(pd.0, gid)).copied()
    }

    pub(super) fn address(&self, pd: PdId, ah: AhId) -> Option<[u8; 16]> {
        self.table
            .get(ah.0)
            .ok()
            .filter(|ah| ah.pd == pd)
            .map(|ah| ah.gid)
    }

    pub(super) fn note_answer(&mut self, ah: AhId) {
        if let Ok(ah) = self.table.get_mut(ah.0) {
            ah.answered = true;
        }
    }

    pub(super) fn has_answered(&self, ah: AhId) -> bool {
        self.table.get(ah.0).is_ok_and(|ah| ah.answered)
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn describe(&self) -> impl Iterator<Item = String> {
        let ahs = self.table.iter();
        ahs.map(|(id, ah)| format!("ah {id:#x} pd={:?} gid={}", ah.pd, Ipv6Addr::from(ah.gid)))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use super::Nic;
use crate::error::Refusal;
use ferry_abi::admin::{AhId, DeallocPd, PdId};
use std::collections::BTreeMap;

#[derive(Default)]
pub(crate) struct Pd {
    /// The number of its MRs and QPs.
    pub(crate) users: u32,
    pub(crate) ahs: BTreeMap<[u8; 16], AhId>,
}

impl Nic {
    pub(crate) fn alloc_pd(&mut self) -> Result<PdId, Refusal> {
        Ok(PdId(self.state.pds.insert(Pd::default())? as u16))
    }

    pub(crate) fn dealloc_pd(&mut self, command: &DeallocPd) -> Result<(), Refusal> {
        let pd = self.state.pds.get(command.pd.0)?;
        if pd.users > 0 || !pd.ahs.is_empty() {
            return Err(Refusal::Busy("PD"));
        }
        self.state.pds.remove(command.pd.0).map(drop)
    }
}

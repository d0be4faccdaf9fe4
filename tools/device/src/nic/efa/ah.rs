// SPDX-License-Identifier: GPL-2.0

//! Address handles.

use super::Nic;
use crate::{
    error::{Failure, Refusal},
    fabric::Fabric,
    world::World,
};
use ferry_abi::admin::{AhId, CreateAh, DestroyAh, PdId};

pub(crate) struct Ah {
    pub(crate) pd: PdId,
    pub(crate) gid: [u8; 16],
    /// The peer has answered a request that used this handle.
    answered: bool,
}

impl Nic {
    pub(crate) fn create_ah(
        &mut self,
        &CreateAh { gid, pd }: &CreateAh,
        world: &World,
    ) -> Result<AhId, Refusal> {
        let domain = self.state.pds.get_mut(pd.0)?;
        if self.config.check_ah_gid != 0 && Self::owner_of(gid).is_none_or(|nic| nic >= world.nics)
        {
            return Err(Refusal::Illegal("no device has that address"));
        }
        if domain.ahs.contains_key(&gid) {
            return Err(Refusal::Illegal("the PD already has an AH for that address"));
        }
        let ah = AhId(self.state.ahs.insert(Ah { pd, gid, answered: false })? as u16);
        domain.ahs.insert(gid, ah);
        Ok(ah)
    }

    pub(crate) fn destroy_ah(
        &mut self,
        &DestroyAh { ah, pd }: &DestroyAh,
        world: &mut World,
        fabric: &mut Fabric,
    ) -> Result<(), Refusal> {
        if self.state.ahs.get(ah.0)?.pd != pd {
            return Err(Refusal::Illegal("the AH belongs to another PD"));
        }
        let gid = self.state.ahs.remove(ah.0)?.gid;
        self.state.pds.get_mut(pd.0)?.ahs.remove(&gid);
        for ticket in self.tickets(|_, request| request.ah == ah) {
            self.retire(ticket, Err(Failure::AhDestroyed), world, fabric);
        }
        Ok(())
    }

    pub(crate) fn note_answer(&mut self, ah: AhId) {
        if let Ok(ah) = self.state.ahs.get_mut(ah.0) {
            ah.answered = true;
        }
    }

    pub(crate) fn has_answered(&self, ah: AhId) -> bool {
        self.state.ahs.get(ah.0).is_ok_and(|ah| ah.answered)
    }
}

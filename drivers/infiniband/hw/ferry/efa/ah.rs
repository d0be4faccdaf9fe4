// SPDX-License-Identifier: GPL-2.0

//! Address handles.

use crate::{
    efa::{Efa, Pd},
    hw::{
        handle::{Create, Handle},
        hardware::{ObjectId, ParentIds},
    },
    verbs::shared::{Lease, Shared}, //
};
use ferry_abi::{
    admin::{AhId, CreateAh, DeallocPd, DestroyAh},
    user::CreateAhResp, //
};
use kernel::prelude::*;
use rdma::{Gid, Udata};

/// The device allows a domain one handle for each address, and verbs allow any number.
pub(crate) type AhCache<'a> = Shared<Gid, Handle<'a, DestroyAh>>;

pub(crate) struct Ah<'a> {
    id: AhId,
    lease: Lease<Gid, Handle<'a, DestroyAh>>,
}

impl Create for CreateAh {
    type Destroy = DestroyAh;

    fn destroy_command(&self, &ah: &AhId) -> DestroyAh {
        DestroyAh { ah, pd: self.pd }
    }

    fn parents(&self) -> ParentIds {
        ObjectId::list([ObjectId::of(&DeallocPd { pd: self.pd })])
    }
}

impl<'a> Ah<'a> {
    pub(crate) fn try_destroy(&self) -> Result {
        self.lease.try_release(Handle::try_destroy)
    }

    pub(crate) fn new(efa: &Efa<'a>, pd: &Pd<'a>, gid: Gid, udata: Option<&Udata>) -> Result<Self> {
        udata.map_or(Ok(()), Udata::no_request)?;
        let command = CreateAh {
            dest_addr: gid.0,
            pd: pd.id()?,
        };
        let create = || {
            // One that is parked for this address would be in the way.
            efa.hardware.retry_deferred();
            Ok(Handle::create(&efa.hardware, &command, ())?.0)
        };
        let (lease, ah) = pd
            .specific
            .lease(gid, create, |handle| Ok(handle.live()?.ah))?;
        udata.map_or(Ok(()), |udata| {
            udata.respond(&CreateAhResp {
                efa_address_handle: ah,
                ..Default::default()
            })
        })?;
        Ok(Self { id: ah, lease })
    }
}

impl AsRef<AhId> for Ah<'_> {
    fn as_ref(&self) -> &AhId {
        &self.id
    }
}

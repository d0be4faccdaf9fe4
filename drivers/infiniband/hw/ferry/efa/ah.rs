// SPDX-License-Identifier: GPL-2.0

//! Address handles.

use crate::{
    efa::{Efa, Pd},
    handle::Handle,
    shared::{Lease, Shared}, //
};
use ferry_abi::{
    admin::{AhId, CreateAh, DestroyAh},
    user::AhResponse, //
};
use kernel::prelude::*;
use rdma::{Gid, Udata};

/// The device allows a domain one handle for each address, and verbs allow any number.
pub(crate) type AhCache<'a> = Shared<Gid, Handle<'a, DestroyAh>>;

pub(crate) struct Ah<'a> {
    id: AhId,
    _lease: Lease<Gid, Handle<'a, DestroyAh>>,
}

impl<'a> Ah<'a> {
    pub(crate) fn new(efa: &Efa<'a>, pd: &Pd<'a>, gid: Gid, udata: Option<&Udata>) -> Result<Self> {
        udata.map_or(Ok(()), Udata::no_request)?;
        let command = CreateAh {
            gid: gid.0,
            pd: pd.id(),
        };
        let create = || {
            Ok(
                Handle::create(&efa.hardware, &command, 0, (), |&ah| DestroyAh {
                    ah,
                    pd: pd.id(),
                })?
                .0,
            )
        };
        let (lease, ah) = pd.own.lease(gid, create, |handle| handle.destroy.ah)?;
        udata.map_or(Ok(()), |udata| {
            udata.respond(&AhResponse {
                ah,
                ..Default::default()
            })
        })?;
        Ok(Self {
            id: ah,
            _lease: lease,
        })
    }
}

impl AsRef<AhId> for Ah<'_> {
    fn as_ref(&self) -> &AhId {
        &self.id
    }
}

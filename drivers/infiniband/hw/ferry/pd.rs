// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use crate::{ah::AhCache, device::Ferry, handle::Handle};
use ferry_abi::{
    admin::{AllocPd, DeallocPd, PdId},
    user::PdResponse, //
};
use kernel::prelude::*;
use rdma::Udata;

pub(crate) struct Pd<'a> {
    handle: Handle<'a, DeallocPd>,
    pub(crate) ahs: AhCache<'a>,
    for_user: bool,
}

impl<'a> Pd<'a> {
    pub(crate) fn new(ferry: &Ferry<'a>, udata: Option<&Udata>) -> Result<Self> {
        udata.map_or(Ok(()), Udata::no_request)?;
        let ahs = AhCache::new()?;
        let (handle, pd) =
            Handle::create(&ferry.hardware, &AllocPd {}, 0, (), |&pd| DeallocPd { pd })?;
        udata.map_or(Ok(()), |udata| {
            udata.respond(&PdResponse {
                pd,
                ..Default::default()
            })
        })?;
        Ok(Self {
            handle,
            ahs,
            for_user: udata.is_some(),
        })
    }

    pub(crate) fn id(&self) -> PdId {
        self.handle.destroy.pd
    }

    /// The domain's number, for a key that can reach any memory.
    ///
    /// The device cannot tell a process's QP from the kernel's, so a process's domain must never
    /// hold such a key.
    pub(crate) fn kernel_id(&self) -> Result<PdId> {
        if self.for_user {
            Err(EPERM)
        } else {
            Ok(self.id())
        }
    }
}

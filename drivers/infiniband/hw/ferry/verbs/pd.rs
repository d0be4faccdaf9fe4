// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use super::device::Ferry;
use crate::hw::handle::{Create, Handle};
use ferry_abi::admin::{AllocPd, DeallocPd, PdId};
use kernel::prelude::*;
use rdma::Udata;

/// A domain, of which `O` is the part that only one kind of device has.
pub(crate) struct Pd<'a, O = ()> {
    handle: Handle<'a, DeallocPd>,
    pub(crate) specific: O,
    for_user: bool,
}

impl Create for AllocPd {
    type Destroy = DeallocPd;

    fn destroy_command(&self, &pd: &PdId) -> DeallocPd {
        DeallocPd { pd }
    }
}

impl<'a, O> Pd<'a, O> {
    pub(crate) fn new<D>(ferry: &Ferry<'a, D>, udata: Option<&Udata>, specific: O) -> Result<Self> {
        udata.map_or(Ok(()), Udata::no_request)?;
        let (handle, _) = Handle::create(&ferry.hardware, &AllocPd {}, ())?;
        Ok(Self {
            handle,
            specific,
            for_user: udata.is_some(),
        })
    }

    pub(crate) fn id(&self) -> Result<PdId> {
        Ok(self.handle.live()?.pd)
    }

    /// An empty domain gives access to no memory. So one that the device cannot be asked about is
    /// left to the drop, which parks it.
    pub(crate) fn try_destroy(&self) -> Result {
        match self.handle.try_destroy() {
            Err(EBUSY | ENODEV) => Ok(()),
            result => result,
        }
    }

    /// The domain's number, for a key that can reach any memory.
    ///
    /// The device cannot tell a process's QP from the kernel's, so a process's domain must never
    /// hold such a key.
    pub(crate) fn kernel_id(&self) -> Result<PdId> {
        if self.for_user {
            Err(EPERM)
        } else {
            self.id()
        }
    }
}

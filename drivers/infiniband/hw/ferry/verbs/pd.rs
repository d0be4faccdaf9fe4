// SPDX-License-Identifier: GPL-2.0

//! PDs, which EFA and the RoCE device allocate with the same admin command.
//!
//! A `Handle<D, M>` owns an object in the device, the admin command `D` that destroys the object,
//! and the memory `M` that the object uses. `Handle::live` returns that command, which holds the
//! object's number, unless the object may have been destroyed.

use super::{
    check_no_request,
    device::Ferry, //
};
use crate::hw::handle::{
    Create,
    Handle, //
};
use ferry_abi::admin::{
    AllocPd,
    DeallocPd,
    PdId, //
};
use kernel::prelude::*;
use rdma::Udata;

/// A PD. `P` is what only one kind of device keeps for each PD, such as EFA's table of AHs.
pub(crate) struct Pd<'a, P = ()> {
    handle: Handle<'a, DeallocPd>,
    pub(crate) specific: P,
    /// The PD belongs to a process, and not to a kernel client.
    is_user: bool,
}

impl Create for AllocPd {
    type Destroy = DeallocPd;

    fn destroy_command(&self, &pd: &PdId) -> DeallocPd {
        DeallocPd { pd }
    }
}

impl<'a, P> Pd<'a, P> {
    /// Allocates a PD for a process or, without `udata`, for a kernel client.
    pub(crate) fn new<S>(ferry: &Ferry<'a, S>, udata: Option<&Udata>, specific: P) -> Result<Self> {
        check_no_request(udata)?;
        let (handle, _) = Handle::create(&ferry.hardware, &AllocPd {}, ())?;
        Ok(Self {
            handle,
            specific,
            is_user: udata.is_some(),
        })
    }

    /// Returns the PD's number in the device. This fails if the PD may have been deallocated, as
    /// after a deallocation that has timed out.
    pub(crate) fn id(&self) -> Result<PdId> {
        Ok(self.handle.live()?.pd)
    }

    /// Returns the PD's number, for an MR that is given DMA addresses and so can reach any memory.
    ///
    /// This fails for a process's PD. The device cannot tell a process's QP from the kernel's, so
    /// the process could use the `lkey` of such an MR.
    pub(crate) fn kernel_id(&self) -> Result<PdId> {
        if self.is_user {
            return Err(EPERM);
        }
        self.id()
    }

    /// Deallocates the PD for a process.
    ///
    /// An empty PD gives access to no memory. So this also succeeds if the command cannot be sent,
    /// either because an object whose destroy was deferred still uses the PD, or because the admin
    /// queue is closed. Dropping the PD then leaves the command to a later retry, or to the
    /// device's reset.
    pub(crate) fn try_destroy(&self) -> Result {
        match self.handle.try_destroy() {
            Err(EBUSY | ENODEV) => Ok(()),
            result => result,
        }
    }
}

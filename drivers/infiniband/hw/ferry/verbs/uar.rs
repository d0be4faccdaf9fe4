// SPDX-License-Identifier: GPL-2.0

//! User access regions: each process's own pages of the BARs, and the kernel's.

use super::shared::{Lease, Shared};
use crate::hw::{
    handle::{Create, Handle},
    hardware::Hardware,
};
use ferry_abi::admin::{AllocUar, DeallocUar, UarId};
use kernel::{prelude::*, sync::Arc};

pub(crate) struct Uar<'a>(Handle<'a, DeallocUar>);

/// The one region of all kernel clients. It exists only while they have queues.
pub(crate) type KernelUar<'a> = Shared<(), Uar<'a>>;
pub(crate) type KernelUarLease<'a> = Lease<(), Uar<'a>>;

impl Create for AllocUar {
    type Destroy = DeallocUar;

    fn destroy_command(&self, &uar: &UarId) -> DeallocUar {
        DeallocUar { uar }
    }
}

impl<'a> Uar<'a> {
    pub(crate) fn new(hardware: &Arc<Hardware<'a>>) -> Result<Self> {
        Ok(Self(Handle::create(hardware, &AllocUar {}, ())?.0))
    }

    pub(crate) fn id(&self) -> UarId {
        self.0.destroy.uar
    }
}

/// The region is the last object of a process to go. Whatever the process has left parked is tried
/// again, so that it has given back all that it had by the time that it has ended.
impl Drop for Uar<'_> {
    fn drop(&mut self) {
        self.0.hardware.retry_deferred();
    }
}

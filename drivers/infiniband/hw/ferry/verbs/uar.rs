// SPDX-License-Identifier: GPL-2.0

//! User access regions (UARs).
//!
//! A UAR is a set of pages in the device's BARs, with the doorbells of one owner's queues. Each
//! user context has its own UAR, so that no process can ring another's doorbells.
//!
//! A `Handle<D>` owns an object in the device, and the admin command `D` that destroys the object.

use super::shared::{
    SharedObjects,
    SharedRef, //
};
use crate::hw::{
    handle::{
        Create,
        Handle, //
    },
    hardware::Hardware, //
};
use ferry_abi::admin::{
    AllocUar,
    DeallocUar,
    UarId, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};

/// A UAR in the device.
pub(crate) struct Uar<'a> {
    handle: Handle<'a, DeallocUar>,
}

/// The one UAR that all kernel clients share. It is allocated only while they have queues.
pub(crate) type KernelUar<'a> = SharedObjects<(), Uar<'a>>;

/// Keeps the [`KernelUar`] allocated. Each kernel queue that has a doorbell holds one.
pub(crate) type KernelUarRef<'a> = SharedRef<(), Uar<'a>>;

impl Create for AllocUar {
    type Destroy = DeallocUar;

    fn destroy_command(&self, &uar: &UarId) -> DeallocUar {
        DeallocUar { uar }
    }
}

impl<'a> Uar<'a> {
    pub(crate) fn new(hardware: &Arc<Hardware<'a>>) -> Result<Self> {
        let (handle, _) = Handle::create(hardware, &AllocUar {}, ())?;
        Ok(Self { handle })
    }

    /// Returns the UAR's number in the device.
    pub(crate) fn id(&self) -> UarId {
        // The handle keeps the number inside the command that will deallocate the UAR.
        self.handle.destroy.uar
    }
}

impl Drop for Uar<'_> {
    fn drop(&mut self) {
        // The UAR is the last of a process's objects to be destroyed. Retrying the destroys that
        // have failed earlier releases the process's pinned memory by the time that the process has
        // exited.
        self.handle.hardware.retry_deferred();
    }
}

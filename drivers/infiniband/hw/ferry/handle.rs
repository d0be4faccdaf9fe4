// SPDX-License-Identifier: GPL-2.0

//! An object in the device, and the memory that the device reaches through it.

use crate::hardware::Hardware;
use ferry_abi::admin::Command;
use kernel::{prelude::*, sync::Arc};
use rdma::support::Leakable;

/// Dropping this destroys the object with the command `D`, and only then releases `M`.
///
/// That cannot fail. A device that does not confirm the command is stopped, and if it cannot be
/// stopped the memory is leaked.
pub(crate) struct Handle<'a, D: Command, M = ()> {
    pub(crate) hardware: Arc<Hardware<'a>>,
    /// It also serves as the object's name.
    pub(crate) destroy: D,
    /// `None` only during the drop. This often takes no more room than an `M`.
    memory: Option<M>,
}

impl<'a, D: Command, M> Handle<'a, D, M> {
    /// Runs `command`, which lends `memory` to the device. `undo` makes the opposite command.
    pub(crate) fn create<C: Command>(
        hardware: &Arc<Hardware<'a>>,
        command: &C,
        flags: u8,
        memory: M,
        undo: impl FnOnce(&C::Reply) -> D,
    ) -> Result<(Self, C::Reply)> {
        let mut memory = Leakable::new(Some(memory));
        let reply = hardware.take_back(&mut memory, hardware.run_with(command, flags))?;
        let handle = Self {
            hardware: hardware.clone(),
            destroy: undo(&reply),
            memory: memory.take(),
        };
        Ok((handle, reply))
    }

    pub(crate) fn memory(&self) -> Result<&M> {
        self.memory.as_ref().ok_or(ENODEV)
    }

    pub(crate) fn memory_mut(&mut self) -> Result<&mut M> {
        self.memory.as_mut().ok_or(ENODEV)
    }
}

impl<D: Command, M> Drop for Handle<'_, D, M> {
    fn drop(&mut self) {
        let result = self.hardware.insist(&self.destroy);
        let _ = self
            .hardware
            .take_back(&mut Leakable::new(self.memory.take()), result);
    }
}

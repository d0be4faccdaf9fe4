// SPDX-License-Identifier: GPL-2.0

//! Turning a PCI device's DMA on and off.

use super::AsRaw;
use crate::bindings;
use kernel::{
    device::{Bound, Core},
    error::to_result,
    pci,
    prelude::*, //
};

/// A device that is enabled and may do DMA. Dropping this disables it.
pub struct BusMaster<'a>(&'a pci::Device<Bound>);

impl<'a> BusMaster<'a> {
    /// Enables the device's memory BARs and its DMA.
    pub fn enable(device: &'a pci::Device<Core<'_>>) -> Result<Self> {
        device.enable_device_mem()?;
        device.set_master();
        Ok(Self(device))
    }

    /// Allows DMA again. The device must have been reset since it was stopped.
    pub fn start(&self) {
        // SAFETY: The device is valid and enabled.
        unsafe { bindings::pci_set_master(self.0.as_raw()) };
    }

    /// Resets the function by PCI's means, which need no help from it.
    ///
    /// It fails if there are none, and while the PCI core is calling the driver.
    pub fn reset_function(&self) -> Result {
        // SAFETY: The device is valid.
        to_result(unsafe { bindings::pci_try_reset_if_present(self.0.as_raw()) })
    }

    /// Forbids DMA, and says whether the device has obeyed or is gone.
    pub fn stop(&self) -> bool {
        let mut command = u16::MAX;
        // SAFETY: The device is valid. The read also pushes out the device's earlier writes.
        unsafe {
            bindings::pci_clear_master(self.0.as_raw());
            bindings::pci_read_config_word(
                self.0.as_raw(),
                bindings::PCI_COMMAND as c_int,
                &mut command,
            );
        }
        command == u16::MAX || u32::from(command) & bindings::PCI_COMMAND_MASTER == 0
    }
}

impl Drop for BusMaster<'_> {
    fn drop(&mut self) {
        // SAFETY: The device is valid, and `enable` has enabled it once.
        unsafe { bindings::pci_disable_device(self.0.as_raw()) };
    }
}

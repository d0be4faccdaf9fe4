// SPDX-License-Identifier: GPL-2.0

//! Turns a PCI device's DMA on and off.
//!
//! C header: [`include/linux/pci.h`](srctree/include/linux/pci.h)

use super::raw::AsRaw;
use crate::bindings;
use kernel::{
    device::{Bound, Core},
    error::to_result,
    pci,
    prelude::*, //
};

/// What a read of configuration space gives if the device is gone.
const NO_RESPONSE: u16 = 0xffff;

/// A PCI device that has been enabled, and made a bus master. Dropping this disables the device.
pub struct BusMaster<'a>(&'a pci::Device<Bound>);

impl<'a> BusMaster<'a> {
    /// Enables the device's memory BARs and its DMA.
    pub fn enable(device: &'a pci::Device<Core<'_>>) -> Result<Self> {
        device.enable_device_mem()?;
        device.set_master();
        Ok(Self(device))
    }

    /// Allows DMA again after [`Self::stop`]. The device must have been reset in between.
    pub fn start(&self) {
        // SAFETY: The device is valid, and `enable` has enabled it.
        unsafe { bindings::pci_set_master(self.0.as_raw()) };
    }

    /// Resets the PCI function by a means of the PCI core, such as a function-level reset, and not
    /// through the device's own registers.
    ///
    /// Fails if the function has no such means or is gone. It also fails while the PCI core is
    /// calling the driver, as in `probe`, because the device's lock is then held.
    pub fn reset_function(&self) -> Result {
        // SAFETY: The device is valid.
        to_result(unsafe { bindings::pci_try_reset_if_present(self.0.as_raw()) })
    }

    /// Forbids DMA. Returns whether the device has stopped being a bus master, or is gone.
    pub fn stop(&self) -> bool {
        let device = self.0.as_raw();
        // SAFETY: The device is valid.
        unsafe { bindings::pci_clear_master(device) };

        // Read `PCI_COMMAND` back. PCIe does not let the response overtake the device's earlier DMA
        // writes, so those have arrived too when the read returns.
        let mut command = NO_RESPONSE;
        let offset = bindings::PCI_COMMAND as c_int;
        // SAFETY: The device is valid, and `command` is valid for writes.
        unsafe { bindings::pci_read_config_word(device, offset, &mut command) };
        command == NO_RESPONSE || u32::from(command) & bindings::PCI_COMMAND_MASTER == 0
    }
}

impl Drop for BusMaster<'_> {
    fn drop(&mut self) {
        // SAFETY: The device is valid, and `enable` has enabled it once.
        unsafe { bindings::pci_disable_device(self.0.as_raw()) };
    }
}

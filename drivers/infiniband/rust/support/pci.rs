// SPDX-License-Identifier: GPL-2.0

//! Turning a PCI device's DMA on and off, and hearing of a shutdown.

use crate::bindings;
use core::marker::PhantomData;
use kernel::{
    device::{Bound, Core, CoreInternal, DeviceContext},
    driver,
    error::to_result,
    pci,
    prelude::*,
    types::Opaque, //
};

pub(super) fn raw_pci<C: DeviceContext>(device: &pci::Device<C>) -> *mut bindings::pci_dev {
    // A `Device` is transparent, and the C structure in it is `Opaque`.
    core::ptr::from_ref(device).cast_mut().cast()
}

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
        unsafe { bindings::pci_set_master(raw_pci(self.0)) };
    }

    /// Resets the function by PCI's means, which need no help from it.
    ///
    /// It fails if there are none, and while the PCI core is calling the driver.
    pub fn reset_function(&self) -> Result {
        // SAFETY: The device is valid.
        to_result(unsafe { bindings::rdma_rs_pci_reset_function(raw_pci(self.0)) })
    }

    /// Forbids DMA, and says whether the device has obeyed or is gone.
    pub fn stop(&self) -> bool {
        let mut command = u16::MAX;
        // SAFETY: The device is valid. The read also pushes out the device's earlier writes.
        unsafe {
            bindings::pci_clear_master(raw_pci(self.0));
            bindings::pci_read_config_word(
                raw_pci(self.0),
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
        unsafe { bindings::pci_disable_device(raw_pci(self.0)) };
    }
}

/// A PCI driver that stops its devices before a reboot, a power-off or a kexec.
pub trait Shutdown: pci::Driver {
    /// Stops the device's DMA. The driver stays bound.
    fn shutdown(data: Pin<&Self::Data<'_>>);
}

/// Takes the place of [`pci::Adapter`] in `module_driver!`, for a driver with [`Shutdown`].
pub struct PciAdapter<T>(PhantomData<T>);

// SAFETY: The layout is that of `pci::Adapter`, which does the registering.
unsafe impl<T: Shutdown> driver::DriverLayout for PciAdapter<T> {
    type DriverType = bindings::pci_driver;
    type DriverData<'bound> = T::Data<'bound>;
    const DEVICE_DRIVER_OFFSET: usize =
        <pci::Adapter<T> as driver::DriverLayout>::DEVICE_DRIVER_OFFSET;
}

// SAFETY: Both functions pass straight on to `pci::Adapter`, which keeps the trait's promises.
unsafe impl<T: Shutdown> driver::RegistrationOps for PciAdapter<T> {
    unsafe fn register(
        driver: &Opaque<bindings::pci_driver>,
        name: &'static CStr,
        module: &'static ThisModule,
    ) -> Result {
        // SAFETY: The driver is not registered yet, so its fields are ours to set. The caller
        // meets the same requirements.
        unsafe {
            (*driver.get()).shutdown = Some(shutdown::<T>);
            pci::Adapter::<T>::register(driver, name, module)
        }
    }

    unsafe fn unregister(driver: &Opaque<bindings::pci_driver>) {
        // SAFETY: The caller meets the same requirements.
        unsafe { pci::Adapter::<T>::unregister(driver) }
    }
}

/// # Safety
///
/// Only for the PCI core to call, on a device that is bound to `T`.
unsafe extern "C" fn shutdown<T: Shutdown>(device: *mut bindings::pci_dev) {
    // SAFETY: The core holds the device's lock, as in its other callbacks, and the probe has left
    // a `T::Data`.
    T::shutdown(unsafe {
        (*device.cast::<pci::Device<CoreInternal<'_>>>())
            .as_ref()
            .drvdata_borrow()
    });
}

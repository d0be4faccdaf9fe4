// SPDX-License-Identifier: GPL-2.0

//! Hearing of a shutdown.

use crate::bindings;
use core::marker::PhantomData;
use kernel::{
    device::CoreInternal,
    driver,
    pci,
    prelude::*,
    types::Opaque, //
};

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

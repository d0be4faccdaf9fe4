// SPDX-License-Identifier: GPL-2.0

//! The `shutdown` callback of `struct pci_driver`, which `kernel::pci::Driver` does not have.
//!
//! C header: [`include/linux/pci.h`](srctree/include/linux/pci.h)

use crate::bindings;
use core::marker::PhantomData;
use kernel::{
    device::{self, CoreInternal},
    driver,
    pci,
    prelude::*,
    types::Opaque, //
};

/// A PCI driver that stops its devices before a reboot, a power-off or a kexec.
pub trait Shutdown: pci::Driver {
    /// Stops a device's DMA. The driver stays bound to the device.
    fn shutdown(data: Pin<&Self::Data<'_>>);
}

/// Takes the place of [`pci::Adapter`] in `module_driver!`, for a driver that has [`Shutdown`].
pub struct PciAdapter<T>(PhantomData<T>);

// SAFETY: The types and the offset are those of `pci::Adapter`, which does the registering.
unsafe impl<T: Shutdown> driver::DriverLayout for PciAdapter<T> {
    type DriverType = bindings::pci_driver;
    type DriverData<'bound> = T::Data<'bound>;
    const DEVICE_DRIVER_OFFSET: usize =
        <pci::Adapter<T> as driver::DriverLayout>::DEVICE_DRIVER_OFFSET;
}

// SAFETY: `register` and `unregister` call those of `pci::Adapter`, which meets the trait's
// requirements.
unsafe impl<T: Shutdown> driver::RegistrationOps for PciAdapter<T> {
    unsafe fn register(
        driver: &Opaque<bindings::pci_driver>,
        name: &'static CStr,
        module: &'static ThisModule,
    ) -> Result {
        // SAFETY: The driver is not registered yet, so nothing else uses its fields.
        unsafe { (*driver.get()).shutdown = Some(shutdown::<T>) };
        // SAFETY: `driver` stays pinned and valid until `unregister`, as this trait requires of our
        // caller too.
        unsafe { pci::Adapter::<T>::register(driver, name, module) }
    }

    unsafe fn unregister(driver: &Opaque<bindings::pci_driver>) {
        // SAFETY: Our `register` has succeeded for `driver`, and so has the `register` of
        // `pci::Adapter`.
        unsafe { pci::Adapter::<T>::unregister(driver) }
    }
}

/// The `shutdown` callback.
///
/// # Safety
///
/// `device` is bound to `T`, and the PCI core is calling this with the device's lock held.
unsafe extern "C" fn shutdown<T: Shutdown>(device: *mut bindings::pci_dev) {
    // SAFETY: `pci::Device` is a transparent wrapper. This is a bus callback under the device's
    // lock, which is what `CoreInternal` stands for.
    let device = unsafe { &*device.cast::<pci::Device<CoreInternal<'_>>>() };
    let device: &device::Device<CoreInternal<'_>> = device.as_ref();
    // SAFETY: The device is bound to `T`, whose probe has stored a `T::Data`.
    let data = unsafe { device.drvdata_borrow() };
    T::shutdown(data);
}

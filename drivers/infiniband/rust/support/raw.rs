// SPDX-License-Identifier: GPL-2.0

//! Reaches the C structure of a device, since the `kernel` crate keeps its own `as_raw` private.

use crate::bindings;
use kernel::{
    device::{self, DeviceContext},
    pci, //
};

/// A type that is a `#[repr(transparent)]` wrapper of an `Opaque` C structure.
pub(crate) trait AsRaw: Sized {
    /// The C structure.
    type Raw;

    /// Returns the address of the C structure.
    fn as_raw(&self) -> *mut Self::Raw {
        core::ptr::from_ref(self).cast_mut().cast()
    }
}

impl<C: DeviceContext> AsRaw for device::Device<C> {
    type Raw = bindings::device;
}

impl<C: DeviceContext> AsRaw for pci::Device<C> {
    type Raw = bindings::pci_dev;
}

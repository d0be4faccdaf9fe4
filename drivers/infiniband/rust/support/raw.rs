// SPDX-License-Identifier: GPL-2.0

//! Outside the tree, this takes the place of methods that the `kernel` crate keeps to itself.

use crate::bindings;
use kernel::{
    device::{self, DeviceContext},
    pci, //
};

/// A transparent wrapper of a C structure that is `Opaque` in it.
pub(crate) trait AsRaw: Sized {
    type Raw;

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

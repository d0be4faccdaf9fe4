// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The buffers of commands to the kernel.

/// A command or a response: ib_core's part, and right behind it the driver's.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Message<Core, Driver = ()> {
    core: Core,
    pub(crate) driver: Driver,
}

impl<Core: Default, Driver> Message<Core, Driver> {
    pub(crate) fn new(driver: Driver) -> Self {
        Self {
            core: Core::default(),
            driver,
        }
    }

    /// ib_core's part, as a pointer through which the whole can be reached.
    pub(crate) fn as_ptr(&mut self) -> *mut Core {
        (&raw mut *self).cast()
    }

    pub(crate) fn size(&self) -> usize {
        const { assert!(size_of::<Self>() == size_of::<Core>() + size_of::<Driver>()) };
        size_of::<Self>()
    }
}

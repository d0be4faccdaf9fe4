// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The buffers that libibverbs' `ibv_cmd_*()` functions take for a uverbs command and its response.

/// A uverbs command or response: ib_core's structure, directly followed by the driver's.
///
/// libibverbs fills in `Core`, whose type is inferred from the function that the buffer is passed
/// to. This is what `DECLARE_DRV_CMD()` declares in a C provider.
#[repr(C)]
pub(crate) struct UverbsBuffer<Core, Driver = ()> {
    core: Core,
    pub(crate) driver: Driver,
}

impl<Core: Default> UverbsBuffer<Core> {
    /// Creates a buffer that has no driver-specific part.
    pub(crate) fn core_only() -> Self {
        Self::new(())
    }
}

impl<Core: Default, Driver> UverbsBuffer<Core, Driver> {
    /// Creates a buffer whose driver-specific part is `driver`.
    pub(crate) fn new(driver: Driver) -> Self {
        Self {
            core: Core::default(),
            driver,
        }
    }

    /// Returns a pointer to ib_core's structure that is valid for [`Self::size`] bytes.
    pub(crate) fn as_mut_ptr(&mut self) -> *mut Core {
        (&raw mut *self).cast()
    }

    /// Returns the size of both parts together.
    pub(crate) fn size(&self) -> usize {
        // The kernel expects no padding between the parts or after them.
        const { assert!(size_of::<Self>() == size_of::<Core>() + size_of::<Driver>()) };
        size_of::<Self>()
    }
}

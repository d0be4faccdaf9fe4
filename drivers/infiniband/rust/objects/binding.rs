// SPDX-License-Identifier: GPL-2.0

//! Tracks whether an RDMA device's parent, such as a PCI function, is still bound to its driver.
//!
//! A safe driver can keep a [`Umem`](crate::Umem), a process's pinned and DMA-mapped memory, for as
//! long as it likes, but unmapping that memory is sound only while the parent is bound. Unmapping
//! can sleep, so the guard of a `Devres`, which is an RCU read lock, cannot protect the unmapping.
//! A [`Binding`] gives a guard under which one may sleep.

use crate::bindings;
use kernel::{
    device::{Bound, Device},
    devres::Devres,
    prelude::*,
    sync::{Arc, Completion},
    types::Opaque, //
};

/// Keeps the parent from finishing its unbind while there is a reference to this guard.
pub(crate) struct BoundGuard {
    /// Completed when the last reference to the guard is dropped.
    released: Arc<Completion>,
}

impl Drop for BoundGuard {
    fn drop(&mut self) {
        self.released.complete_all();
    }
}

/// Holds the first reference to a [`BoundGuard`]. Devres drops the waiter at unbind, and the drop
/// waits until all other references to the guard are gone.
struct UnbindWaiter {
    /// `None` only during the drop, which gives up this reference before it waits.
    guard: Option<Arc<BoundGuard>>,
    released: Arc<Completion>,
}

impl Drop for UnbindWaiter {
    fn drop(&mut self) {
        // Give up the first reference, or the wait would never end.
        self.guard = None;
        self.released.wait_for_completion();
    }
}

/// One binding of a parent device to its driver, from probe to unbind.
pub(crate) struct Binding(Devres<UnbindWaiter>);

impl Binding {
    pub(crate) fn new(parent: &Device<Bound>) -> Result<Arc<Self>> {
        let released = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
        let guard = BoundGuard {
            released: released.clone(),
        };
        let waiter = UnbindWaiter {
            guard: Some(Arc::new(guard, GFP_KERNEL)?),
            released,
        };
        let binding = Self(Devres::new(parent, waiter)?);
        Ok(Arc::new(binding, GFP_KERNEL)?)
    }

    /// Returns a guard that keeps the parent bound, or `None` if it has been unbound.
    ///
    /// The guard must be dropped before `self`, whose drop would otherwise wait for it forever.
    pub(crate) fn try_keep_bound(&self) -> Option<Arc<BoundGuard>> {
        self.0.try_access()?.guard.clone()
    }
}

/// The start of the allocation of every `ib_device` of this crate, whatever its driver is.
#[repr(C)]
pub(crate) struct DeviceHeader {
    core: Opaque<bindings::ib_device>,
    /// The binding of the device's parent, as [`Arc::as_ptr`] gives it. It is set before the device
    /// is registered. The pointer owns no reference. `State::binding`, in `device/state.rs`, holds
    /// a reference for as long as the device is registered.
    pub(crate) binding: *const Binding,
}

impl DeviceHeader {
    /// Returns the address of the binding of a device's parent.
    ///
    /// # Safety
    ///
    /// `device` is a device of this crate that is still allocated, and is or has been registered.
    pub(crate) unsafe fn binding(device: *mut bindings::ib_device) -> *const Binding {
        // SAFETY: The allocation starts with a header, whose field is constant after registration.
        unsafe { (*device.cast::<Self>()).binding }
    }
}

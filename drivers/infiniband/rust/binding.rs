// SPDX-License-Identifier: GPL-2.0

//! Whether a device's parent is still bound, for what a driver can keep beyond that.

use kernel::{
    device::{Bound, Device},
    devres::Devres,
    prelude::*,
    sync::{Arc, Completion}, //
};

/// While there is a reference to this, the parent does not finish unbinding.
pub(crate) struct Hold {
    released: Arc<Completion>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.released.complete_all();
    }
}

/// The driver core drops this at unbind, and that waits for the other references to the hold.
struct Unbind {
    hold: Option<Arc<Hold>>,
    released: Arc<Completion>,
}

impl Drop for Unbind {
    fn drop(&mut self) {
        self.hold = None;
        self.released.wait_for_completion();
    }
}

/// One binding of a device to its driver.
///
/// A `Devres` by itself can be held only by code that does not sleep.
pub(crate) struct Binding(Devres<Unbind>);

impl Binding {
    pub(crate) fn new(device: &Device<Bound>) -> Result<Arc<Self>> {
        let released = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
        let hold = Hold {
            released: released.clone(),
        };
        let unbind = Unbind {
            hold: Some(Arc::new(hold, GFP_KERNEL)?),
            released,
        };
        Ok(Arc::new(Self(Devres::new(device, unbind)?), GFP_KERNEL)?)
    }

    /// `None` once the device has been unbound. The result must not outlive `self`.
    pub(crate) fn hold(&self) -> Option<Arc<Hold>> {
        self.0.try_access()?.hold.clone()
    }
}

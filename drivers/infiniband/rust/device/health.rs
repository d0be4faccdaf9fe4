// SPDX-License-Identifier: GPL-2.0

//! Notices that a device has died, and tells its kernel clients and processes.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::{bindings, objects::event, support::Job};
use core::ptr;
use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex}, //
};

/// The port number of an event that concerns the whole device.
const NO_PORT: u32 = 0;

/// A function that calls [`is_alive`](crate::Operations::is_alive) of a device's driver, so that
/// the monitor need not know the driver's type.
pub(super) type IsAlive = unsafe fn(*mut bindings::ib_device) -> bool;

/// The state of a [`Monitor`].
///
/// # Invariants
///
/// While the monitor runs, its `is_alive` may be called with `device`. While `is_registered` is
/// set, `device` is registered.
struct MonitorInner {
    device: *mut bindings::ib_device,
    is_registered: bool,
    is_dead: bool,
}

// SAFETY: Any thread can use an `ib_device`, and a driver is `Sync`.
unsafe impl Send for MonitorInner {}

/// The periodic job that asks a driver whether its device is alive.
#[pin_data]
pub(super) struct Monitor {
    /// `None` if the driver does not implement `Operations::is_alive`.
    is_alive: Option<IsAlive>,
    #[pin]
    inner: Mutex<MonitorInner>,
}

impl Monitor {
    /// Makes a monitor that must not run before [`Self::set_device`] has been called.
    pub(super) fn new(is_alive: Option<IsAlive>) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            is_alive,
            inner <- new_mutex!(MonitorInner {
                device: ptr::null_mut(),
                is_registered: false,
                is_dead: false,
            }),
        })
    }

    /// Sets the device to ask about.
    ///
    /// # Safety
    ///
    /// The monitor's `is_alive` may be called with `device` for as long as the monitor runs.
    pub(super) unsafe fn set_device(&self, device: *mut bindings::ib_device) {
        // INVARIANT: The safety requirement is the invariant.
        self.inner.lock().device = device;
    }

    /// Lets the monitor report the device's death, even if it has noticed the death earlier.
    ///
    /// # Safety
    ///
    /// The device stays registered until [`Self::stop_events`] is called.
    pub(super) unsafe fn start_events(&self) {
        // INVARIANT: The device is registered until `stop_events` clears the flag.
        self.inner.lock().is_registered = true;
    }

    pub(super) fn stop_events(&self) {
        self.inner.lock().is_registered = false;
    }
}

impl Job for Monitor {
    const PERIOD_MS: u32 = 500;

    fn run(&self) -> bool {
        let Some(is_alive) = self.is_alive else {
            return false;
        };
        let mut inner = self.inner.lock();
        if !inner.is_dead {
            // SAFETY: By the invariant of `MonitorInner`, `is_alive` may be called, since the
            // monitor runs.
            inner.is_dead = !unsafe { is_alive(inner.device) };
        }
        if !inner.is_dead || !inner.is_registered {
            // Run again: the device is alive, or its death cannot be reported yet.
            return true;
        }
        let event_type = bindings::ib_event_type_IB_EVENT_DEVICE_FATAL;
        // SAFETY: By the invariant of `MonitorInner`, the device is registered while the lock is
        // held.
        unsafe { event::dispatch(inner.device, NO_PORT, event_type) };
        // A death is reported only once, so the job need not run again.
        false
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Noticing that a device has died, and telling its users.

use crate::{
    bindings,
    device::Device,
    link,
    support::Job,
    Builder,
    Operations, //
};
use core::ptr;
use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex}, //
};

/// A driver that can tell when its device has died.
pub trait Health: Operations {
    /// Says whether the device still works. It is called twice a second, and may sleep.
    ///
    /// After the first `false` it is not called again, and every client and process gets
    /// `IB_EVENT_DEVICE_FATAL`. The driver should flush its kernel clients' requests by the time
    /// that it stops the device.
    fn is_alive(&self) -> bool;
}

/// # Invariants
///
/// While the monitor runs, `device` is valid and `check` may be called with it.
struct Subject {
    device: *mut bindings::ib_device,
    check: Option<unsafe fn(*mut bindings::ib_device) -> bool>,
    registered: bool,
    dead: bool,
}

// SAFETY: The core's devices can be used from any thread, and a driver's state is `Sync`.
unsafe impl Send for Subject {}

/// The periodic job that asks [`Health::is_alive`].
#[pin_data]
pub(crate) struct Monitor {
    #[pin]
    subject: Mutex<Subject>,
}

impl Monitor {
    pub(crate) fn new() -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            subject <- new_mutex!(Subject {
                device: ptr::null_mut(),
                check: None,
                registered: false,
                dead: false,
            }),
        })
    }

    /// # Safety
    ///
    /// `device` points to the state that holds this monitor, and both last while it runs.
    pub(crate) unsafe fn set_device(&self, device: *mut bindings::ib_device) {
        // INVARIANT: The caller vouches for `device`, and `check` was made for its driver.
        self.subject.lock().device = device;
    }

    pub(crate) fn set_registered(&self, registered: bool) {
        self.subject.lock().registered = registered;
    }
}

impl Job for Monitor {
    const PERIOD_MS: u32 = 500;

    fn run(&self) -> bool {
        let mut subject = self.subject.lock();
        let Some(check) = subject.check else {
            return false;
        };
        // SAFETY: The monitor is running, so `device` is valid and `check` is for its driver.
        subject.dead = subject.dead || !unsafe { check(subject.device) };
        if !(subject.dead && subject.registered) {
            return true;
        }
        let event = link::event(
            subject.device,
            0,
            bindings::ib_event_type_IB_EVENT_DEVICE_FATAL,
        );
        // SAFETY: The device is registered until the lock is released, and the event is copied.
        unsafe { bindings::ib_dispatch_event(&event) };
        false
    }
}

/// # Safety
///
/// `device` is a [`Device<T>`] whose state is valid.
unsafe fn check<T: Health>(device: *mut bindings::ib_device) -> bool {
    // SAFETY: The caller vouches for the state.
    unsafe { Device::<T>::driver(device) }.is_alive()
}

impl<T: Health> Builder<'_, T> {
    /// Has the device's health checked for as long as it is registered.
    pub fn health(self) -> Self {
        self.state.monitor.job().subject.lock().check = Some(check::<T>);
        self
    }
}

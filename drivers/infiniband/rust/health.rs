// SPDX-License-Identifier: GPL-2.0

//! Noticing that a device has died, and telling its users.

use crate::{
    bindings,
    device::Device,
    link,
    Builder,
    Operations, //
};
use core::ptr;
use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex},
    time::msecs_to_jiffies,
    types::Opaque, //
};

const PERIOD_MS: u32 = 500;

/// A driver that can tell when its device has died.
pub trait Health: Operations {
    /// Says whether the device still works. It is called twice a second, and may sleep.
    ///
    /// After the first `false` it is not called again, and every client and process gets
    /// `IB_EVENT_DEVICE_FATAL`. By then the driver should have flushed its kernel clients' requests.
    fn is_alive(&self) -> bool;
}

/// # Invariants
///
/// While the work is queued or running, `device` is valid and `check` may be called with it.
struct Patient {
    device: *mut bindings::ib_device,
    check: Option<unsafe fn(*mut bindings::ib_device) -> bool>,
    registered: bool,
    dead: bool,
}

// SAFETY: The core's devices can be used from any thread, and a driver's state is `Sync`.
unsafe impl Send for Patient {}

/// The periodic work that asks [`Health::is_alive`].
#[pin_data]
#[repr(C)]
pub(crate) struct Watch {
    /// First, so that the work's address is the watch's.
    #[pin]
    work: Opaque<bindings::delayed_work>,
    #[pin]
    patient: Mutex<Patient>,
}

// SAFETY: The workqueue's functions can be called from any thread.
unsafe impl Send for Watch {}
// SAFETY: The workqueue's functions do their own locking.
unsafe impl Sync for Watch {}

impl Watch {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: The slot is valid for writes and pinned.
            work <- Opaque::ffi_init(|work| unsafe { bindings::rdma_rs_init_delayed_work(work, Some(Self::run)) }),
            patient <- new_mutex!(Patient { device: ptr::null_mut(), check: None, registered: false, dead: false }),
        })
    }

    /// # Safety
    ///
    /// `device` points to the state that holds this watch, and both last until [`Self::stop`].
    pub(crate) unsafe fn start(&self, device: *mut bindings::ib_device) {
        // INVARIANT: The caller vouches for `device`, and `check` was made for its driver.
        self.patient.lock().device = device;
        self.rearm();
    }

    fn rearm(&self) {
        // SAFETY: The work is initialised, and `stop` cancels it before it is freed.
        unsafe {
            bindings::rdma_rs_queue_delayed_work(self.work.get(), msecs_to_jiffies(PERIOD_MS))
        };
    }

    pub(crate) fn set_registered(&self, registered: bool) {
        self.patient.lock().registered = registered;
    }

    pub(crate) fn stop(&self) {
        // SAFETY: The work is initialised. This also copes with work that queues itself.
        unsafe { bindings::cancel_delayed_work_sync(self.work.get()) };
    }

    /// # Safety
    ///
    /// Only for the workqueue to call, with the work of a [`Watch`].
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        // SAFETY: A `delayed_work` starts with its `work_struct`, and a watch with its
        // `delayed_work`. `stop` waits for this function before the watch is freed.
        let this = unsafe { &*work.cast::<Self>() };
        let mut patient = this.patient.lock();
        let Some(check) = patient.check else { return };
        // SAFETY: By the invariant of `Patient`.
        patient.dead = patient.dead || !unsafe { check(patient.device) };
        if !(patient.dead && patient.registered) {
            return this.rearm();
        }
        let event = link::event(patient.device, 0, bindings::IB_EVENT_DEVICE_FATAL);
        // SAFETY: The device is registered until the lock is released, and the event is copied.
        unsafe { bindings::ib_dispatch_event(&event) };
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
        self.state.watch.patient.lock().check = Some(check::<T>);
        self
    }
}

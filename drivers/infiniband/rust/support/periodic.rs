// SPDX-License-Identifier: GPL-2.0

//! Work that repeats, and that may borrow from a bound device.

use crate::bindings;
use kernel::{
    prelude::*,
    sync::LockClassKey,
    time::msecs_to_jiffies,
    types::Opaque, //
};

/// What a [`Periodic`] does.
pub trait Job: Sync {
    /// The time from the end of one run to the start of the next.
    const PERIOD_MS: u32;

    /// Says whether to run again. It may sleep, and never runs twice at once.
    fn run(&self) -> bool;
}

/// Runs a [`Job`] on a workqueue, from [`Self::start`] until it is stopped or dropped.
#[pin_data(PinnedDrop)]
#[repr(C)]
pub struct Periodic<J: Job> {
    /// First, so that the work's address is that of the whole.
    #[pin]
    work: Opaque<bindings::delayed_work>,
    #[pin]
    job: J,
}

// SAFETY: The workqueue's functions can be called from any thread.
unsafe impl<J: Job + Send> Send for Periodic<J> {}
// SAFETY: The workqueue's functions do their own locking, and a job is `Sync`.
unsafe impl<J: Job> Sync for Periodic<J> {}

impl<J: Job> Periodic<J> {
    /// Wraps `job`. Lockdep knows the work by `class`, which is from `static_lock_class!`.
    pub fn new(
        job: impl PinInit<J, Error>,
        class: Pin<&'static LockClassKey>,
    ) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            job <- job,
            work <- Opaque::ffi_init(|work| {
                // SAFETY: The slot is valid for writes and pinned, and the class is static.
                unsafe {
                    bindings::init_periodic_work(work, Some(Self::run), class.as_ptr())
                }
            }),
        })
    }

    /// The job.
    pub fn job(&self) -> &J {
        &self.job
    }

    /// Has the job run after one period.
    ///
    /// # Safety
    ///
    /// This must be stopped or dropped, not forgotten, before the lifetimes in `J` end.
    pub unsafe fn start(&self) {
        let delay = msecs_to_jiffies(J::PERIOD_MS);
        // SAFETY: The work is initialised and pinned, and `stop` cancels it before it is freed.
        unsafe { bindings::queue_periodic_work(self.work.get(), delay) };
    }

    /// Waits for a run that is under way, and allows no further one.
    pub fn stop(&self) {
        // SAFETY: The work is initialised. This also copes with work that queues itself.
        unsafe { bindings::cancel_delayed_work_sync(self.work.get()) };
    }

    /// # Safety
    ///
    /// Only for the workqueue to call, with the work of a `Self`.
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        // SAFETY: A `delayed_work` starts with its `work_struct`, and `Self` with its
        // `delayed_work`. `stop` waits for this function before that is freed.
        let this = unsafe { &*work.cast::<Self>() };
        if this.job.run() {
            // SAFETY: Whoever started it has promised to stop it.
            unsafe { this.start() };
        }
    }
}

#[pinned_drop]
impl<J: Job> PinnedDrop for Periodic<J> {
    fn drop(self: Pin<&mut Self>) {
        self.stop();
    }
}

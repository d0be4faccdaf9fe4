// SPDX-License-Identifier: GPL-2.0

//! Work that repeats, and that may borrow from a bound device.
//!
//! The `kernel` crate's work items must be `'static`, which a driver's data is not.
//!
//! C header: [`include/linux/workqueue.h`](srctree/include/linux/workqueue.h)

use crate::bindings;
use kernel::{
    prelude::*,
    sync::LockClassKey,
    time::msecs_to_jiffies,
    types::Opaque, //
};

/// What a [`Periodic`] runs.
pub trait Job: Sync {
    /// The time from the end of one run to the start of the next, in milliseconds.
    const PERIOD_MS: u32;

    /// Runs the job, and returns whether to run it again. It may sleep, and never runs twice at
    /// once.
    fn run(&self) -> bool;
}

/// Runs a [`Job`] on a workqueue, from [`Self::start`] until it is stopped or dropped.
#[pin_data(PinnedDrop)]
#[repr(C)]
pub struct Periodic<J: Job> {
    /// This is the first field, so that `run` can cast its address to that of the `Periodic`.
    #[pin]
    work: Opaque<bindings::delayed_work>,
    #[pin]
    job: J,
}

// SAFETY: Any thread can queue and cancel `work`, and the job is `Send`.
unsafe impl<J: Job + Send> Send for Periodic<J> {}
// SAFETY: The workqueue's functions do their own locking, and a job is `Sync`.
unsafe impl<J: Job> Sync for Periodic<J> {}

impl<J: Job> Periodic<J> {
    /// Wraps `job`. `class` is the work's lockdep class, from `static_lock_class!`.
    pub fn new(
        job: impl PinInit<J, Error>,
        class: Pin<&'static LockClassKey>,
    ) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            job <- job,
            work <- Opaque::ffi_init(|work| {
                // SAFETY: The slot is valid for writes and pinned, and the class is static.
                unsafe { bindings::init_periodic_work(work, Some(Self::run), class.as_ptr()) }
            }),
        })
    }

    /// Returns the job.
    pub fn job(&self) -> &J {
        &self.job
    }

    /// Has the job run after one period.
    ///
    /// # Safety
    ///
    /// `self` must be stopped or dropped, not forgotten, before the lifetimes in `J` end.
    pub unsafe fn start(&self) {
        let delay = msecs_to_jiffies(J::PERIOD_MS);
        // SAFETY: The work is initialized and pinned, and `stop` cancels it before it is freed.
        unsafe { bindings::queue_periodic_work(self.work.get(), delay) };
    }

    /// Waits for a run that is under way, and cancels the next one.
    pub fn stop(&self) {
        // SAFETY: `new` has initialized the work. The function copes with work that queues itself.
        unsafe { bindings::cancel_delayed_work_sync(self.work.get()) };
    }

    /// The function of `work`.
    ///
    /// # Safety
    ///
    /// `work` is the `work_struct` in the field `work` of a `Self`, and a workqueue is running it.
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        // SAFETY: A `delayed_work` starts with its `work_struct`, and a `Self` with its
        // `delayed_work`. `stop` waits for this function before the `Self` is freed.
        let this = unsafe { &*work.cast::<Self>() };
        let run_again = this.job.run();
        if run_again {
            // SAFETY: The work runs only after a call of `start`, whose caller must stop the work.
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

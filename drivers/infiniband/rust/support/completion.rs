// SPDX-License-Identifier: GPL-2.0

//! A `struct completion` (not a work completion) whose wait ends by a timeout, but not by a signal.
//!
//! C header: [`include/linux/completion.h`](srctree/include/linux/completion.h)

use crate::bindings;
use kernel::{prelude::*, time::msecs_to_jiffies, types::Opaque};

/// A `struct completion` that can be waited for with a timeout, and can be used again and again.
///
/// A process that has been killed must still wait for its device's answer. `CondVar`'s timed wait
/// would end early, and `kernel::sync::Completion` has no timeout.
///
/// # Examples
///
/// ```
/// let answered = KBox::pin_init(rdma::support::TimedCompletion::new(), GFP_KERNEL)?;
/// // The timeout, 1 ms, is arbitrary. Nothing has completed yet, so this wait times out.
/// assert!(!answered.wait_timeout(1));
/// answered.complete();
/// assert!(answered.wait_timeout(1));
/// # Ok::<(), Error>(())
/// ```
#[pin_data]
pub struct TimedCompletion {
    #[pin]
    inner: Opaque<bindings::completion>,
}

// SAFETY: Any thread can use a completion.
unsafe impl Send for TimedCompletion {}
// SAFETY: A completion does its own locking.
unsafe impl Sync for TimedCompletion {}

impl TimedCompletion {
    /// Makes a completion that has not been completed.
    pub fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            inner <- Opaque::ffi_init(|slot| {
                // SAFETY: The slot is valid for writes, and pinned.
                unsafe { bindings::init_completion(slot) }
            }),
        })
    }

    /// Ends one wait, whether that is under way or comes later. This works in any context.
    pub fn complete(&self) {
        // SAFETY: `new` has initialized the completion.
        unsafe { bindings::complete(self.inner.get()) };
    }

    /// Forgets the calls of [`Self::complete`] that no wait has consumed.
    ///
    /// Unlike `reinit_completion`, this may run at the same time as [`Self::complete`].
    pub fn reinit(&self) {
        loop {
            // SAFETY: `new` has initialized the completion.
            let was_completed = unsafe { bindings::try_wait_for_completion(self.inner.get()) };
            if !was_completed {
                break;
            }
        }
    }

    /// Waits for [`Self::complete`], and returns whether `complete` was called within `timeout_ms`.
    pub fn wait_timeout(&self, timeout_ms: u32) -> bool {
        let timeout = msecs_to_jiffies(timeout_ms);
        // SAFETY: `new` has initialized the completion.
        let time_left = unsafe { bindings::wait_for_completion_timeout(self.inner.get(), timeout) };
        time_left != 0
    }
}

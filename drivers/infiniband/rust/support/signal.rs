// SPDX-License-Identifier: GPL-2.0

//! A wait that ends by a timeout but not by a signal.

use crate::bindings;
use kernel::{prelude::*, time::msecs_to_jiffies, types::Opaque};

/// A `struct completion` that can be used again and again.
///
/// A process that has been killed still has to wait for its device, which `CondVar`'s timed wait
/// would not do.
///
/// # Examples
///
/// ```
/// let answered = KBox::pin_init(rdma::support::Signal::new(), GFP_KERNEL)?;
/// assert!(!answered.wait(1));
/// answered.raise();
/// assert!(answered.wait(1));
/// # Ok::<(), Error>(())
/// ```
#[pin_data]
pub struct Signal {
    #[pin]
    inner: Opaque<bindings::completion>,
}

// SAFETY: A completion can be used from any thread.
unsafe impl Send for Signal {}
// SAFETY: A completion does its own locking.
unsafe impl Sync for Signal {}

impl Signal {
    /// A signal that has not been raised.
    pub fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: The slot is valid for writes and pinned.
            inner <- Opaque::ffi_init(|slot| unsafe { bindings::init_completion(slot) }),
        })
    }

    /// Ends one wait, now or later. It can be called in any context.
    pub fn raise(&self) {
        // SAFETY: The completion is initialised.
        unsafe { bindings::complete(self.inner.get()) };
    }

    /// Forgets earlier calls of [`Self::raise`].
    pub fn clear(&self) {
        // SAFETY: The completion is initialised.
        while unsafe { bindings::try_wait_for_completion(self.inner.get()) } {}
    }

    /// Waits to be raised, and says whether that happened within `milliseconds`.
    pub fn wait(&self, milliseconds: u32) -> bool {
        // SAFETY: The completion is initialised.
        unsafe {
            bindings::wait_for_completion_timeout(self.inner.get(), msecs_to_jiffies(milliseconds))
                != 0
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A weak reference from a driver to one of the RDMA core's QPs or SRQs.
//!
//! A driver reports events from its interrupt handler, which can run before an object has been set
//! up and after it has been destroyed. A [`Link`] makes that safe: it holds early events back, and
//! drops late ones. The object keeps the [`LinkOwner`], and the driver keeps the link.

use super::event::EventSource;
use crate::bindings;
use core::ptr;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_spinlock_irq,
        Arc,
        SpinLockIrq, //
    },
};

/// A weak reference to the core's structure `C`, together with a payload `P` that lasts for as long
/// as the reference does.
///
/// # Invariants
///
/// `object` is null or valid, and changes only under the lock of `held_events`.
#[pin_data]
pub(crate) struct Link<C, P> {
    object: Atomic<*mut C>,
    /// What this crate needs whenever the driver names the object, even a destroyed one: the
    /// outstanding WRs of a kernel client's QP or SRQ.
    pub(crate) payload: P,
    /// A bit, `1 << event_type`, for each type of event that waits for
    /// [`LinkOwner::release_events`], or `None` once `release_events` has been called.
    #[pin]
    held_events: SpinLockIrq<Option<u32>>,
}

impl<C, P> Link<C, P> {
    /// Returns the object's address, or null if it is not created yet or has been destroyed.
    ///
    /// The object can be destroyed at any time afterwards.
    pub(crate) fn as_raw(&self) -> *mut C {
        self.object.load(Relaxed)
    }
}

impl<C: EventSource, P> Link<C, P> {
    /// Delivers an event to the object's handler, at once or when the object's events are released.
    pub(crate) fn report(&self, event_type: bindings::ib_event_type) {
        let mut held_events = self.held_events.lock();
        if let Some(held) = &mut *held_events {
            // This relies on every value of `enum ib_event_type` being less than 32.
            *held |= 1 << event_type;
            return;
        }
        let object = self.as_raw();
        if !object.is_null() {
            // SAFETY: By the type's invariant, the object is valid while the lock is held. Its
            // events have been released, so its creator has finished setting it up.
            unsafe { C::deliver(object, event_type) };
        }
    }
}

/// The object's end of a [`Link`]. Dropping it detaches the link from the object.
pub(crate) struct LinkOwner<C, P>(Arc<Link<C, P>>);

impl<C, P> LinkOwner<C, P> {
    /// Makes a link that is attached to nothing, and that holds events back.
    pub(crate) fn new(payload: P) -> Result<Self> {
        let link = pin_init!(Link {
            object: Atomic::new(ptr::null_mut()),
            payload,
            held_events <- new_spinlock_irq!(Some(0)),
        });
        Ok(Self(Arc::pin_init(link, GFP_KERNEL)?))
    }

    /// Returns a new reference to the link.
    pub(crate) fn link(&self) -> Arc<Link<C, P>> {
        self.0.clone()
    }

    pub(crate) fn payload(&self) -> &P {
        &self.0.payload
    }

    /// Points the link at its object.
    ///
    /// # Safety
    ///
    /// `object` is valid, and outlives `self`.
    pub(crate) unsafe fn attach(&self, object: *mut C) {
        let _guard = self.0.held_events.lock();
        // INVARIANT: The lock is held, and `object` is valid until `drop` clears the pointer.
        self.0.object.store(object, Relaxed);
    }
}

impl<C: EventSource, P> LinkOwner<C, P> {
    /// Delivers the events that have been held back, and lets later ones through.
    ///
    /// Returns whether this was the first call of `release_events` on the link.
    ///
    /// # Safety
    ///
    /// The link has been attached, and the object's creator has finished setting the object up.
    pub(crate) unsafe fn release_events(&self) -> bool {
        let mut held_events = self.0.held_events.lock();
        let Some(held) = held_events.take() else {
            return false;
        };
        for event_type in 0..u32::BITS {
            if held & (1 << event_type) != 0 {
                // SAFETY: An attached object outlives `self`, and its creator has set it up.
                unsafe { C::deliver(self.0.as_raw(), event_type) };
            }
        }
        true
    }
}

impl<C, P> Drop for LinkOwner<C, P> {
    fn drop(&mut self) {
        let _guard = self.0.held_events.lock();
        self.0.object.store(ptr::null_mut(), Relaxed);
    }
}

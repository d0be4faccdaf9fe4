// SPDX-License-Identifier: GPL-2.0

//! A way back from a driver to one of the core's objects, which may be gone.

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

/// One of the core's objects that has an event handler.
pub(crate) trait EventSource {
    /// Calls the object's handler, if it has one.
    ///
    /// # Safety
    ///
    /// `object` is valid, and its creator has finished making it.
    unsafe fn deliver(object: *mut Self, kind: u32);
}

/// # Invariants
///
/// `object` is null or valid, and changes only under the lock of `held_events`.
#[pin_data]
pub(crate) struct Link<C, X> {
    object: Atomic<*mut C>,
    /// What the crate keeps for as long as the driver can name the object.
    pub(crate) extra: X,
    /// A bit for each kind of event that waits for [`Anchor::release_events`], and `None` after
    /// that.
    #[pin]
    held_events: SpinLockIrq<Option<u32>>,
}

impl<C, X> Link<C, X> {
    /// Null until the object is made, and once it is destroyed. It may be destroyed at any time
    /// after.
    pub(crate) fn raw(&self) -> *mut C {
        self.object.load(Relaxed)
    }
}

impl<C: EventSource, X> Link<C, X> {
    /// Tells the object's owner of an event, now or once the owner is ready for it.
    pub(crate) fn report(&self, kind: u32) {
        let mut held_events = self.held_events.lock();
        let object = self.raw();
        match &mut *held_events {
            Some(held) => *held |= 1 << kind,
            None if object.is_null() => {}
            // SAFETY: By the type's invariant the object is valid while the lock is held. Its
            // events have been released, so its creator has finished.
            None => unsafe { C::deliver(object, kind) },
        }
    }
}

/// Cuts a [`Link`] when it is dropped.
pub(crate) struct Anchor<C, X>(Arc<Link<C, X>>);

impl<C, X> Anchor<C, X> {
    /// A link that leads nowhere yet: an owner's handler must not get an object that is half made.
    pub(crate) fn new(extra: X) -> Result<Self> {
        let link = pin_init!(Link {
            object: Atomic::new(ptr::null_mut()),
            extra,
            held_events <- new_spinlock_irq!(Some(0)),
        });
        Ok(Self(Arc::pin_init(link, GFP_KERNEL)?))
    }

    pub(crate) fn link(&self) -> Arc<Link<C, X>> {
        self.0.clone()
    }

    pub(crate) fn extra(&self) -> &X {
        &self.0.extra
    }

    /// # Safety
    ///
    /// `object` is live, and outlives the anchor.
    pub(crate) unsafe fn attach(&self, object: *mut C) {
        let _locked = self.0.held_events.lock();
        // INVARIANT: The caller vouches for the object until `drop` clears the pointer.
        self.0.object.store(object, Relaxed);
    }
}

impl<C: EventSource, X> Anchor<C, X> {
    /// Delivers the events that have been held, and lets later ones through. Returns whether this
    /// was the first call.
    ///
    /// # Safety
    ///
    /// The object has been attached, and its creator has finished making it.
    pub(crate) unsafe fn release_events(&self) -> bool {
        let mut held_events = self.0.held_events.lock();
        let Some(held) = held_events.take() else {
            return false;
        };
        for kind in 0..u32::BITS {
            if held & (1 << kind) != 0 {
                // SAFETY: An attached object outlives its anchor, and its creator has finished.
                unsafe { C::deliver(self.0.raw(), kind) };
            }
        }
        true
    }
}

impl<C, X> Drop for Anchor<C, X> {
    fn drop(&mut self) {
        let _locked = self.0.held_events.lock();
        self.0.object.store(ptr::null_mut(), Relaxed);
    }
}

type Handler = Option<unsafe extern "C" fn(*mut bindings::ib_event, *mut c_void)>;

/// An event of `kind`. `element` is an object's address or a port's number.
pub(crate) fn event(
    device: *mut bindings::ib_device,
    element: usize,
    kind: u32,
) -> bindings::ib_event {
    // SAFETY: An event holds integers and raw pointers.
    let mut event: bindings::ib_event = unsafe { core::mem::zeroed() };
    (event.device, event.event) = (device, kind);
    // The pointer covers the whole union, and a port's number is its low half.
    event.element.qp = element as *mut _;
    event
}

/// Tells an object's owner of an event, if it has a handler.
///
/// # Safety
///
/// `object` is valid, and the other arguments are its own fields.
pub(crate) unsafe fn deliver<C>(
    object: *mut C,
    (device, handler, context): (*mut bindings::ib_device, Handler, *mut c_void),
    kind: u32,
) {
    if let Some(handler) = handler {
        // SAFETY: The handler expects an event of its own object, and its own context.
        unsafe {
            handler(
                &mut event(device, object.expose_provenance(), kind),
                context,
            )
        };
    }
}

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

/// # Invariants
///
/// `object` is null or valid, and changes only under `lock`.
#[pin_data]
pub(crate) struct Link<C, X> {
    object: Atomic<*mut C>,
    /// What the crate keeps for as long as the driver can name the object.
    pub(crate) extra: X,
    #[pin]
    lock: SpinLockIrq<()>,
}

impl<C, X> Link<C, X> {
    /// Null until the object is made, and once it is destroyed. It may be destroyed at any time
    /// after.
    pub(crate) fn raw(&self) -> *mut C {
        self.object.load(Relaxed)
    }

    /// Calls `act` with the object, which stays valid meanwhile, unless it is destroyed.
    pub(crate) fn with(&self, act: impl FnOnce(*mut C)) {
        let _held = self.lock.lock();
        if !self.raw().is_null() {
            act(self.raw());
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
            lock <- new_spinlock_irq!(()),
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
        let _held = self.0.lock.lock();
        // INVARIANT: The caller vouches for the object until `drop` clears the pointer.
        self.0.object.store(object, Relaxed);
    }
}

impl<C, X> Drop for Anchor<C, X> {
    fn drop(&mut self) {
        let _held = self.0.lock.lock();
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

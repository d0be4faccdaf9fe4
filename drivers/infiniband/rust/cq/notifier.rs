// SPDX-License-Identifier: GPL-2.0

//! The calls to the handlers of a completion queue's owner.

use crate::{bindings, link};
use core::ptr::{self, NonNull};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        new_spinlock_irq,
        Arc,
        SpinLockIrq, //
    },
    types::Opaque,
};

/// A device's workqueue for [`Notifier::notify_later`].
///
/// # Invariants
///
/// The pointer is a workqueue of our own.
pub(crate) struct NotifyQueue(NonNull<bindings::workqueue_struct>);

// SAFETY: A workqueue can be destroyed by any thread.
unsafe impl Send for NotifyQueue {}
// SAFETY: A workqueue does its own locking.
unsafe impl Sync for NotifyQueue {}

impl NotifyQueue {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: It has no requirements.
        // INVARIANT: It has just been made.
        let queue = NonNull::new(unsafe { bindings::rdma_alloc_notify_queue() });
        queue.map(Self).ok_or(ENOMEM)
    }
}

impl Drop for NotifyQueue {
    fn drop(&mut self) {
        // SAFETY: The workqueue is ours, and the device's queues, which used it, are gone.
        unsafe { bindings::destroy_workqueue(self.0.as_ptr()) };
    }
}

/// # Invariants
///
/// The pointer is null or valid.
struct Target<T>(*mut T);

// SAFETY: A completion handler can be called, and work queued, from any thread.
unsafe impl<T> Send for Target<T> {}

/// A completion queue, and what its owner is not ready to be told yet.
struct Owner {
    cq: Target<bindings::ib_cq>,
    /// `None` once the owner is ready.
    held: Option<HeldEvents>,
}

#[derive(Default)]
struct HeldEvents {
    completion: bool,
    overrun: bool,
}

/// Calls a completion queue's handler: never twice at once, and never once the queue is going.
///
/// Nor does it call too soon. What comes while the queue is being made, or before a kernel client
/// has first armed it, is dropped. Later events of a kernel client's queue are held until a QP on it
/// has been modified. Before that, the core and the client may not have set up what a handler uses.
///
/// # Examples
///
/// ```
/// use kernel::sync::Arc;
///
/// struct Cq(Arc<rdma::Notifier>);
///
/// impl Cq {
///     fn new(init: &mut rdma::CqInit) -> Result<Self> {
///         init.entries = init.entries.checked_next_power_of_two().ok_or(EINVAL)?;
///         Ok(Self(init.notifier.clone()))
///     }
///
///     /// An interrupt may still call this after the queue has been destroyed.
///     fn on_event(&self) {
///         self.0.notify();
///     }
/// }
/// ```
#[pin_data]
#[repr(C)]
pub struct Notifier {
    /// First, so that the work's address is the notifier's.
    #[pin]
    work: Opaque<bindings::work_struct>,
    /// Held while the handler runs.
    #[pin]
    owner: SpinLockIrq<Owner>,
    /// Where the work may be queued. It has its own lock because handlers run verbs.
    #[pin]
    queue: SpinLockIrq<Target<bindings::workqueue_struct>>,
    armed: Atomic<bool>,
}

// SAFETY: The workqueue's functions can be called from any thread.
unsafe impl Send for Notifier {}
// SAFETY: The workqueue's functions do their own locking.
unsafe impl Sync for Notifier {}

impl Notifier {
    /// Calls the handler now. This is for interrupt handlers; in a verb it could deadlock.
    pub fn notify(&self) {
        let mut owner = self.owner.lock();
        let cq = owner.cq.0;
        if cq.is_null() || !self.armed.load(Acquire) {
            return;
        }
        if let Some(held) = &mut owner.held {
            held.completion = true;
            return;
        }
        // SAFETY: By the invariant of `Target` the CQ is valid while the lock is held.
        let (handler, context) = unsafe { ((*cq).comp_handler, (*cq).cq_context) };
        if let Some(handler) = handler {
            // SAFETY: The handler expects its own CQ and its own context.
            unsafe { handler(cq, context) };
        }
    }

    /// Tells the queue's owner that it has overrun. This is for interrupt handlers too.
    pub fn report_overrun(&self) {
        let mut owner = self.owner.lock();
        let cq = owner.cq.0;
        if cq.is_null() {
            return;
        }
        if let Some(held) = &mut owner.held {
            held.overrun = true;
            return;
        }
        // SAFETY: By the invariant of `Target` the CQ is valid while the lock is held.
        let fields = unsafe { ((*cq).device, (*cq).event_handler, (*cq).cq_context) };
        // SAFETY: The CQ is valid, and the fields are its own.
        unsafe { link::deliver(cq, fields, bindings::ib_event_type_IB_EVENT_CQ_ERR) };
    }

    /// Has the handler called soon. This works in any context, verbs included.
    pub fn notify_later(&self) {
        let queue = self.queue.lock();
        if !queue.0.is_null() {
            // SAFETY: The work is initialised. `Subscription::close` cancels it, after which it is
            // not queued again, and holds a reference to `self` until then.
            unsafe { bindings::queue_work(queue.0, self.work.get()) };
        }
    }

    /// # Safety
    ///
    /// Only for the workqueue to call, with the work of a [`Notifier`].
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        // SAFETY: A notifier starts with its work, and lives until the work has been cancelled.
        unsafe { &*work.cast::<Self>() }.notify();
    }
}

/// Ties a [`Notifier`] to its queue, until it is closed or dropped.
pub(crate) struct Subscription(Arc<Notifier>);

impl Subscription {
    pub(crate) fn new(for_user: bool) -> Result<Self> {
        let notifier = pin_init!(Notifier {
            // SAFETY: The slot is valid for writes and pinned.
            work <- Opaque::ffi_init(|work| unsafe {
                bindings::rdma_init_notify_work(work, Some(Notifier::run))
            }),
            owner <- new_spinlock_irq!(Owner {
                cq: Target(ptr::null_mut()),
                held: Some(HeldEvents::default()),
            }),
            queue <- new_spinlock_irq!(Target(ptr::null_mut())),
            // A process arms its queue without the kernel.
            armed: Atomic::new(for_user),
        });
        Ok(Self(Arc::pin_init(notifier, GFP_KERNEL)?))
    }

    pub(crate) fn notifier(&self) -> &Arc<Notifier> {
        &self.0
    }

    /// # Safety
    ///
    /// `cq` is live. Both it and `queue` outlive the subscription.
    pub(super) unsafe fn open(&self, cq: *mut bindings::ib_cq, queue: &NotifyQueue) {
        // INVARIANT: `close` clears both pointers before what they lead to goes.
        self.0.owner.lock().cq.0 = cq;
        self.0.queue.lock().0 = queue.0.as_ptr();
    }

    pub(crate) fn note_arming(&self) {
        self.0.armed.store(true, Release);
    }

    /// The queue's owner is ready: delivers the events that have been held, and lets later ones
    /// through.
    pub(crate) fn release_events(&self) {
        let Some(held) = self.0.owner.lock().held.take() else {
            return;
        };
        if held.completion {
            self.0.notify_later();
        }
        if held.overrun {
            self.0.report_overrun();
        }
    }

    pub(super) fn close(&self) {
        self.0.queue.lock().0 = ptr::null_mut();
        self.0.owner.lock().cq.0 = ptr::null_mut();
        // SAFETY: The work is initialised.
        unsafe { bindings::cancel_work_sync(self.0.work.get()) };
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.close();
    }
}

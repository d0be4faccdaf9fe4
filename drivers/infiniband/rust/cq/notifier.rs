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

/// Calls a completion queue's handler: never twice at once, and never once the queue is going.
///
/// Nor does it call too soon: while the queue is being made, or before a kernel client has armed
/// it and made a QP on it. Until then the core may not have set up what the handler uses.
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
    target: SpinLockIrq<Target<bindings::ib_cq>>,
    /// Where the work may be queued. It has its own lock because handlers run verbs.
    #[pin]
    queue: SpinLockIrq<Target<bindings::workqueue_struct>>,
    armed: Atomic<bool>,
    used: Atomic<bool>,
}

// SAFETY: The workqueue's functions can be called from any thread.
unsafe impl Send for Notifier {}
// SAFETY: The workqueue's functions do their own locking.
unsafe impl Sync for Notifier {}

impl Notifier {
    /// Calls the handler now. This is for interrupt handlers; in a verb it could deadlock.
    pub fn notify(&self) {
        let target = self.target.lock();
        let cq = target.0;
        if !cq.is_null() && self.armed.load(Acquire) && self.used.load(Acquire) {
            // SAFETY: By the invariant of `Target` the CQ is valid while the lock is held. Its
            // handler expects its own context.
            unsafe {
                (*cq)
                    .comp_handler
                    .map(|handler| handler(cq, (*cq).cq_context))
            };
        }
    }

    /// Tells the queue's owner that it has overrun. This is for interrupt handlers too.
    pub fn report_overrun(&self) {
        let target = self.target.lock();
        let cq = target.0;
        if !cq.is_null() {
            // SAFETY: By the invariant of `Target` the CQ is valid while the lock is held.
            unsafe {
                link::deliver(
                    cq,
                    ((*cq).device, (*cq).event_handler, (*cq).cq_context),
                    bindings::ib_event_type_IB_EVENT_CQ_ERR,
                )
            };
        }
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
    pub(super) fn new(for_user: bool) -> Result<Self> {
        let notifier = pin_init!(Notifier {
            // SAFETY: The slot is valid for writes and pinned.
            work <- Opaque::ffi_init(|work| unsafe {
                bindings::rdma_init_notify_work(work, Some(Notifier::run))
            }),
            target <- new_spinlock_irq!(Target(ptr::null_mut())),
            queue <- new_spinlock_irq!(Target(ptr::null_mut())),
            // A process arms its queue without the kernel, and its handler is ready from the start.
            armed: Atomic::new(for_user),
            used: Atomic::new(for_user),
        });
        Ok(Self(Arc::pin_init(notifier, GFP_KERNEL)?))
    }

    pub(super) fn notifier(&self) -> Arc<Notifier> {
        self.0.clone()
    }

    /// # Safety
    ///
    /// `cq` is live. Both it and `queue` outlive the subscription.
    pub(super) unsafe fn open(&self, cq: *mut bindings::ib_cq, queue: &NotifyQueue) {
        // INVARIANT: `close` clears both pointers before what they lead to goes.
        self.0.target.lock().0 = cq;
        self.0.queue.lock().0 = queue.0.as_ptr();
    }

    pub(crate) fn note_arming(&self) {
        self.0.armed.store(true, Release);
    }

    pub(crate) fn note_use(&self) {
        self.0.used.store(true, Release);
    }

    pub(super) fn close(&self) {
        self.0.queue.lock().0 = ptr::null_mut();
        self.0.target.lock().0 = ptr::null_mut();
        // SAFETY: The work is initialised.
        unsafe { bindings::cancel_work_sync(self.0.work.get()) };
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.close();
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Calls the completion handler and the event handler of a completion queue (CQ).
//!
//! The driver keeps a [`Notifier`], by which it reports events. The CQ keeps the [`Subscription`],
//! which is *open* from the end of the CQ's creation until its destruction. The notifier reaches
//! the CQ only while the subscription is open.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::event::EventSource;
use crate::bindings;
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
/// The pointer is a workqueue that this value owns.
pub(crate) struct NotifyQueue(NonNull<bindings::workqueue_struct>);

// SAFETY: Any thread can destroy a workqueue.
unsafe impl Send for NotifyQueue {}
// SAFETY: A workqueue does its own locking.
unsafe impl Sync for NotifyQueue {}

impl NotifyQueue {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: The function has no requirements.
        let workqueue = unsafe { bindings::rdma_alloc_notify_queue() };
        // INVARIANT: The workqueue has just been allocated.
        Ok(Self(NonNull::new(workqueue).ok_or(ENOMEM)?))
    }
}

impl Drop for NotifyQueue {
    fn drop(&mut self) {
        // SAFETY: `self` owns the workqueue. The device's CQs, which alone queue work on it, have
        // been destroyed.
        unsafe { bindings::destroy_workqueue(self.0.as_ptr()) };
    }
}

/// A pointer that a [`Subscription`] sets when it is opened, and clears when it is closed.
///
/// # Invariants
///
/// The pointer is null or valid.
struct OpenPtr<T>(*mut T);

// SAFETY: The pointer is to a CQ or a workqueue. Any thread can call a CQ's handlers, and queue
// work.
unsafe impl<T> Send for OpenPtr<T> {}

/// A CQ, and the events that its consumer (the kernel client or the uverbs layer) is not ready for.
struct Consumer {
    cq: OpenPtr<bindings::ib_cq>,
    /// `None` once the consumer is ready for events.
    held_events: Option<HeldEvents>,
}

/// The events that have been reported before [`Subscription::release_events`].
#[derive(Default)]
struct HeldEvents {
    completion: bool,
    overrun: bool,
}

/// Calls a CQ's handlers for a driver, and only when that is safe.
///
/// The completion handler never runs twice at once, and no handler runs once the CQ is being
/// destroyed. Nor does a handler run too early. An event is dropped while the CQ is being created,
/// and so is a completion event before a kernel client has first armed the CQ. Later events of a
/// kernel client's CQ are held back until a QP that uses the CQ has been modified, because until
/// then the RDMA core and the client may not have set up what their handlers use.
///
/// # Examples
///
/// ```
/// use kernel::sync::Arc;
///
/// struct Cq {
///     notifier: Arc<rdma::Notifier>,
/// }
///
/// impl Cq {
///     fn new(init: &mut rdma::CqInit) -> Result<Self> {
///         init.cqe = init.cqe.checked_next_power_of_two().ok_or(EINVAL)?;
///         Ok(Self { notifier: init.notifier.clone() })
///     }
///
///     /// An interrupt handler may call this even after the CQ has been destroyed.
///     fn on_completion_event(&self) {
///         self.notifier.notify();
///     }
/// }
/// ```
#[pin_data]
#[repr(C)]
pub struct Notifier {
    /// The work of [`Self::notify_later`]. It is the first field, so that `run` can cast its
    /// address to the notifier's.
    #[pin]
    work: Opaque<bindings::work_struct>,
    /// The lock is held while a handler runs.
    #[pin]
    consumer: SpinLockIrq<Consumer>,
    /// Where `work` is queued. It has a lock of its own, because a handler calls verbs, and those
    /// may call [`Self::notify_later`].
    #[pin]
    workqueue: SpinLockIrq<OpenPtr<bindings::workqueue_struct>>,
    /// Whether the CQ has ever been armed.
    has_been_armed: Atomic<bool>,
}

// SAFETY: Any thread can queue and cancel `work`, and the other fields are `Send`.
unsafe impl Send for Notifier {}
// SAFETY: The workqueue's functions do their own locking, and the other fields are `Sync`.
unsafe impl Sync for Notifier {}

impl Notifier {
    /// Calls the CQ's completion handler at once.
    ///
    /// This is for interrupt handlers. Inside a verb it can deadlock; use [`Self::notify_later`].
    pub fn notify(&self) {
        let mut consumer = self.consumer.lock();
        let cq = consumer.cq.0;
        if cq.is_null() || !self.has_been_armed.load(Acquire) {
            return;
        }
        if let Some(held) = &mut consumer.held_events {
            held.completion = true;
            return;
        }
        // SAFETY: By the invariant of `OpenPtr`, the CQ is valid while the lock is held.
        let Some(handler) = (unsafe { (*cq).comp_handler }) else {
            return;
        };
        // SAFETY: By the invariant of `OpenPtr`, the CQ is valid while the lock is held.
        let context = unsafe { (*cq).cq_context };
        // SAFETY: The handler gets its own CQ and its own context, and the lock serializes it.
        unsafe { handler(cq, context) };
    }

    /// Reports `IB_EVENT_CQ_ERR`: the CQ has overrun. Like [`Self::notify`], this is for interrupt
    /// handlers.
    pub fn report_overrun(&self) {
        let mut consumer = self.consumer.lock();
        let cq = consumer.cq.0;
        if cq.is_null() {
            return;
        }
        if let Some(held) = &mut consumer.held_events {
            held.overrun = true;
            return;
        }
        // SAFETY: By the invariant of `OpenPtr`, the CQ is valid while the lock is held. Its events
        // have been released, so its creator has finished setting it up.
        unsafe { EventSource::deliver(cq, bindings::ib_event_type_IB_EVENT_CQ_ERR) };
    }

    /// Has a workqueue call the CQ's completion handler. This works in any context, verbs included.
    pub fn notify_later(&self) {
        let workqueue = self.workqueue.lock();
        if !workqueue.0.is_null() {
            // SAFETY: The workqueue is valid while the lock is held, and the work is initialized.
            // The subscription keeps `self` alive until it has canceled the work for good.
            unsafe { bindings::queue_work(workqueue.0, self.work.get()) };
        }
    }

    /// The function of `work`.
    ///
    /// # Safety
    ///
    /// `work` is the field of a [`Notifier`], and a workqueue is running it.
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        // SAFETY: A notifier starts with its work, and lives until the work has been canceled.
        let this = unsafe { &*work.cast::<Self>() };
        this.notify();
    }
}

/// The CQ's end of a [`Notifier`]. Once it is closed or dropped, the notifier does nothing.
pub(crate) struct Subscription(Arc<Notifier>);

impl Subscription {
    /// Makes a notifier that belongs to no CQ yet.
    pub(crate) fn new() -> Result<Self> {
        let notifier = pin_init!(Notifier {
            work <- Opaque::ffi_init(|work| {
                // SAFETY: The slot is valid for writes, and pinned.
                unsafe { bindings::rdma_init_notify_work(work, Some(Notifier::run)) }
            }),
            consumer <- new_spinlock_irq!(Consumer {
                cq: OpenPtr(ptr::null_mut()),
                held_events: Some(HeldEvents::default()),
            }),
            workqueue <- new_spinlock_irq!(OpenPtr(ptr::null_mut())),
            has_been_armed: Atomic::new(false),
        });
        Ok(Self(Arc::pin_init(notifier, GFP_KERNEL)?))
    }

    pub(crate) fn notifier(&self) -> &Arc<Notifier> {
        &self.0
    }

    /// Ties the notifier to its CQ.
    ///
    /// # Safety
    ///
    /// `cq` is valid. Both `cq` and `workqueue` outlive `self`.
    pub(crate) unsafe fn open(&self, cq: *mut bindings::ib_cq, workqueue: &NotifyQueue) {
        // INVARIANT: `cq` and `workqueue` outlive `self`, and `close` clears the pointers when
        // `self` is dropped.
        self.0.consumer.lock().cq.0 = cq;
        self.0.workqueue.lock().0 = workqueue.0.as_ptr();
    }

    /// Records that the CQ has been armed, so that completion events are no longer dropped.
    pub(crate) fn set_armed(&self) {
        self.0.has_been_armed.store(true, Release);
    }

    /// Delivers the events that have been held back, and lets later ones through.
    pub(crate) fn release_events(&self) {
        let Some(held) = self.0.consumer.lock().held_events.take() else {
            return;
        };
        if held.completion {
            self.0.notify_later();
        }
        if held.overrun {
            self.0.report_overrun();
        }
    }

    /// Waits for a running handler, and makes sure that none is called again.
    pub(crate) fn close(&self) {
        self.0.workqueue.lock().0 = ptr::null_mut();
        self.0.consumer.lock().cq.0 = ptr::null_mut();
        // SAFETY: `new` has initialized the work.
        unsafe { bindings::cancel_work_sync(self.0.work.get()) };
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.close();
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A kernel client's CQ: its lock, the queues that are attached to it, and its notifications.
//!
//! A send or receive queue is *attached* to the CQ on which its WRs complete. EFA and the RoCE
//! device each have their own [`CqPoller`], which reads that device's CQEs and matches them to the
//! attached queues' WRs.
//!
//! A queue's *mode* follows from its QP's state, and decides whether a posted WR is refused, given
//! to the device, or flushed in software.

use super::work::QueueMode;
use crate::hw::eq::CqListener;
use core::ops::ControlFlow;
use kernel::{
    prelude::*,
    sync::{
        new_spinlock_irq,
        Arc,
        SpinLockIrq, //
    }, //
};
use rdma::{
    qp,
    wc::{
        Completions,
        CqNotify,
        Wc, //
    },
    Notifier, //
};

/// The state of a CQ that does not depend on the kind of device.
#[derive(Default)]
pub(crate) struct CqState {
    /// The client has asked for a notification, and has not had it yet.
    pub(crate) is_armed: bool,
    /// A queue has been attached at some time. Until then the client is not notified, because any
    /// event is spurious, and the client may not be ready to handle one.
    pub(crate) has_had_queue: bool,
    /// An attached queue may have WRs to flush in software.
    pub(crate) needs_flush: bool,
    /// The device has been reset, and will write no more CQEs.
    device_was_reset: bool,
}

impl CqState {
    /// Disarms the CQ, and returns whether it was armed. If the CQ was armed, the client must be
    /// notified.
    fn disarm(&mut self) -> bool {
        core::mem::take(&mut self.is_armed)
    }
}

/// Turns one kind of device's CQEs into work completions.
pub(crate) trait CqPoller: Unpin {
    /// Identifies an attached queue: by its QP's number and its type on EFA, and by its cookie on
    /// the RoCE device.
    type Key: Copy;
    /// Identifies a QP to the client. This is [`qp::Ref`], except in KUnit tests.
    type Qp;
    /// The poller's data for a queue that is not attached. Dropping this data may sleep.
    type Detached;

    /// Returns the part of the poller's state that both kinds of device have.
    fn state(&mut self) -> &mut CqState;

    /// Detaches a queue. CQEs that the device has written for that queue yield no completions.
    fn detach(&mut self, key: Self::Key) -> Option<Self::Detached>;

    /// Stores the mode of a queue. Only [`Self::set_mode`] calls this, and adds what both devices
    /// share.
    fn apply_mode(&mut self, key: Self::Key, mode: QueueMode);

    /// Puts every attached queue in [`QueueMode::Flushing`], unless its QP is in the reset state.
    fn start_flushing(&mut self);

    /// Asks the device for a completion event, and returns whether there may already be completions
    /// to poll.
    fn arm(&mut self, notify: CqNotify) -> Result<bool>;

    /// Counts a completion event that the device has raised. Only EFA needs the count, for its
    /// doorbell.
    fn count_event(&mut self) {}

    /// Passes completions to `deliver`, until there are no more or `deliver` breaks off.
    fn poll(&mut self, deliver: impl FnMut(&Self::Qp, &Wc) -> ControlFlow<()>);

    /// Sets the mode of a queue, and returns whether the client must be notified.
    fn set_mode(&mut self, key: Self::Key, mut mode: QueueMode) -> bool {
        if self.state().device_was_reset && mode != QueueMode::Reset {
            mode = QueueMode::Flushing;
        }
        self.apply_mode(key, mode);
        if mode != QueueMode::Flushing {
            return false;
        }
        self.request_flush()
    }

    /// Starts to flush all WRs after a device reset. Returns whether the client must be notified.
    fn handle_reset(&mut self) -> bool {
        self.state().device_was_reset = true;
        self.start_flushing();
        if !self.state().has_had_queue {
            return false;
        }
        self.request_flush()
    }

    /// Has the next poll look for WRs to flush. Returns whether the client must be notified.
    fn request_flush(&mut self) -> bool {
        self.state().needs_flush = true;
        self.state().disarm()
    }

    /// Handles a completion event, and returns whether the client must be notified.
    fn handle_event(&mut self) -> bool {
        self.count_event();
        if !self.state().has_had_queue {
            return false;
        }
        self.state().disarm()
    }
}

/// A kernel client's CQ, whose CQEs are read by the poller `P`.
#[pin_data]
pub(crate) struct KernelCq<P> {
    #[pin]
    poller: SpinLockIrq<P>,
    /// Calls the client's completion handler.
    notifier: Arc<Notifier>,
}

impl<P: CqPoller<Qp = qp::Ref>> KernelCq<P> {
    pub(crate) fn new(poller: P, notifier: Arc<Notifier>) -> Result<Arc<Self>> {
        let cq = pin_init!(Self {
            poller <- new_spinlock_irq!(poller),
            notifier,
        });
        Arc::pin_init(cq, GFP_KERNEL)
    }

    /// Fills `completions` as far as possible, for `ib_poll_cq`.
    pub(crate) fn poll(&self, completions: &mut Completions<'_>) {
        self.poller.lock().poll(|qp, wc| {
            completions.push(qp, wc);
            if completions.is_full() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
    }

    /// Arms the CQ, for `ib_req_notify_cq`. Returns whether there may already be completions.
    pub(crate) fn arm(&self, notify: CqNotify) -> Result<bool> {
        self.poller.lock().arm(notify)
    }

    /// Calls `update` under the CQ's lock, and notifies the client if `update` returns `true`.
    ///
    /// The client's handler is called later and not here, because the caller may be the client,
    /// holding its own locks.
    fn update_and_notify(&self, update: impl FnOnce(&mut P) -> bool) {
        let must_notify = update(&mut self.poller.lock());
        if must_notify {
            self.notifier.notify_later();
        }
    }
}

impl<P: CqPoller<Qp = qp::Ref> + Send> CqListener for KernelCq<P> {
    fn handle_event(&self) {
        let must_notify = self.poller.lock().handle_event();
        if must_notify {
            self.notifier.notify();
        }
    }

    fn handle_reset(&self) {
        self.update_and_notify(P::handle_reset);
    }
}

/// Keeps a queue attached to its CQ. After the drop, the CQ yields no completion for that queue.
pub(crate) struct Attachment<P: CqPoller> {
    cq: Arc<KernelCq<P>>,
    pub(crate) key: P::Key,
}

impl<P: CqPoller<Qp = qp::Ref>> Attachment<P> {
    /// Calls `attach` under the CQ's lock, to add a queue to the poller and return the queue's key.
    ///
    /// If another queue has that key, `attach` hands the queue back, and this fails with `EEXIST`.
    pub(crate) fn new(
        cq: &Arc<KernelCq<P>>,
        attach: impl FnOnce(&mut P) -> Result<P::Key, P::Detached>,
    ) -> Result<Self> {
        // Dropping a refused queue may sleep, so the lock is released first.
        let result = attach(&mut cq.poller.lock());
        let key = result.map_err(|_| EEXIST)?;
        Ok(Self {
            cq: cq.clone(),
            key,
        })
    }

    /// Sets the queue's mode. If that starts a flush, an armed CQ notifies its client.
    pub(crate) fn set_mode(&self, mode: QueueMode) {
        self.cq
            .update_and_notify(|poller| poller.set_mode(self.key, mode));
    }

    /// Tells the CQ that WRs have been posted to the queue in [`QueueMode::Flushing`].
    pub(crate) fn request_flush(&self) {
        self.cq.update_and_notify(P::request_flush);
    }
}

impl<P: CqPoller> Drop for Attachment<P> {
    fn drop(&mut self) {
        // Dropping the queue may sleep, so the lock is released first.
        let queue = self.cq.poller.lock().detach(self.key);
        drop(queue);
    }
}

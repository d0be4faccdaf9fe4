// SPDX-License-Identifier: GPL-2.0

//! A kernel client's completion queue: its lock, its members, and when the client is notified.

use super::work::Mode;
use crate::hw::eq::CqListener;
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};
use rdma::{
    qp,
    wc::{Completions, Wc},
    Notifier, //
};

/// What a poller knows of its client and of the device's fate.
#[derive(Default)]
pub(crate) struct Watch {
    pub(crate) armed: bool,
    /// Until a queue has joined, an event must be false, and the client may not be ready for one.
    pub(crate) used: bool,
    /// A member may have requests to flush.
    pub(crate) to_flush: bool,
    orphaned: bool,
}

/// Reads one device's form of completions. Its members are the work queues that complete there.
pub(crate) trait Poll: Unpin {
    /// Names a member.
    type Key: Copy;
    /// Names a member's QP to the client.
    type Qp;
    /// A member that has been taken out.
    type Removed;

    fn watch(&mut self) -> &mut Watch;

    /// Removes a member that the device is done with.
    fn remove(&mut self, key: Self::Key) -> Option<Self::Removed>;

    /// Only for [`Self::set_mode`] to call.
    fn apply_mode(&mut self, key: Self::Key, mode: Mode);

    /// Has every member flush, unless it is in reset.
    fn start_flushing(&mut self);

    /// Asks for an event, and says whether there may be something to poll already.
    fn arm(&mut self, solicited_only: bool) -> Result<bool>;

    /// The device has raised an event.
    fn count_event(&mut self) {}

    /// Gives completions to `deliver` until there are none, or it says that it has no more room.
    fn poll(&mut self, deliver: impl FnMut(&Self::Qp, &Wc) -> bool);

    /// Sets a member's mode, and says whether the client must be notified.
    fn set_mode(&mut self, key: Self::Key, mode: Mode) -> bool {
        let mode = if self.watch().orphaned && mode != Mode::Reset {
            Mode::Flushing
        } else {
            mode
        };
        self.apply_mode(key, mode);
        mode == Mode::Flushing && self.expect_flushes()
    }

    /// The device will complete nothing more. Says whether the client must be notified.
    fn handle_reset(&mut self) -> bool {
        self.watch().orphaned = true;
        self.start_flushing();
        self.watch().used && self.expect_flushes()
    }

    /// Notes that there may be requests to flush, and says whether the client must be notified.
    fn expect_flushes(&mut self) -> bool {
        self.watch().to_flush = true;
        core::mem::take(&mut self.watch().armed)
    }

    /// Says whether the client has asked for the event that the device has raised.
    fn take_event(&mut self) -> bool {
        self.count_event();
        self.watch().used && core::mem::take(&mut self.watch().armed)
    }
}

#[pin_data]
pub(crate) struct KernelCq<P> {
    #[pin]
    poller: SpinLockIrq<P>,
    notifier: Arc<Notifier>,
}

impl<P: Poll<Qp = qp::Ref>> KernelCq<P> {
    pub(crate) fn new(poller: P, notifier: Arc<Notifier>) -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self { poller <- new_spinlock_irq!(poller), notifier }),
            GFP_KERNEL,
        )
    }

    pub(crate) fn poll(&self, completions: &mut Completions<'_>) {
        self.poller.lock().poll(|qp, completion| {
            completions.push(qp, completion);
            !completions.is_full()
        });
    }

    /// Says whether there is something to poll already.
    pub(crate) fn arm(&self, solicited_only: bool) -> Result<bool> {
        self.poller.lock().arm(solicited_only)
    }

    /// Makes a change, which says whether the client must be told of completions in software.
    fn change(&self, change: impl FnOnce(&mut P) -> bool) {
        if change(&mut self.poller.lock()) {
            self.notifier.notify_later();
        }
    }
}

impl<P: Poll<Qp = qp::Ref> + Send> CqListener for KernelCq<P> {
    fn handle_event(&self) {
        if self.poller.lock().take_event() {
            self.notifier.notify();
        }
    }

    fn handle_reset(&self) {
        self.change(P::handle_reset);
    }
}

/// A work queue's place in its CQ. Once this is dropped, none of its completions come out.
pub(crate) struct Membership<P: Poll> {
    cq: Arc<KernelCq<P>>,
    pub(crate) key: P::Key,
}

impl<P: Poll<Qp = qp::Ref>> Membership<P> {
    /// `add` gives the new member's key, or hands the member back if it has no place: `EEXIST`.
    pub(crate) fn new(
        cq: &Arc<KernelCq<P>>,
        add: impl FnOnce(&mut P) -> Result<P::Key, P::Removed>,
    ) -> Result<Self> {
        // A refused member is dropped after the lock is released.
        let added = add(&mut cq.poller.lock());
        Ok(Self {
            key: added.map_err(|_| EEXIST)?,
            cq: cq.clone(),
        })
    }

    pub(crate) fn set_mode(&self, mode: Mode) {
        self.cq.change(|poller| poller.set_mode(self.key, mode));
    }

    /// A post has left requests to be flushed.
    pub(crate) fn expect_flushes(&self) {
        self.cq.change(P::expect_flushes);
    }
}

impl<P: Poll> Drop for Membership<P> {
    fn drop(&mut self) {
        // Freeing the member may sleep, so that happens after the lock is released.
        let member = self.cq.poller.lock().remove(self.key);
        drop(member);
    }
}

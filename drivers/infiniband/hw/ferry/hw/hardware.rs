// SPDX-License-Identifier: GPL-2.0

//! The device as a whole: its rings, how far it can be relied on, and how it is fenced.
//!
//! A fence ends every program on the machine, so it is the last resort. A refusal or a late answer
//! fails one verb ([`command`]), and what the device may still reach is kept ([`parked`]). A device
//! that cannot be commanded any more loses its admin queue, and its queues run on.

mod command;
mod health;
mod parked;

pub(crate) use command::{succeeded, Failure};
pub(crate) use parked::{Name, Names, Step};

use super::{
    admin::{self, AdminQueue},
    counters::{Counter, Counters},
    registers::{Basics, Registers},
    ring::{self, Dma}, //
};
use ferry_abi::{
    admin::{AcqEntry, AdminApiVersion, HwHints},
    event::AenqEntry,
    regs::{self, ResetReason}, //
};
use health::AsyncEvents;
use kernel::{
    device::Bound,
    fmt::Arguments,
    pci,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex,
        new_spinlock,
        Arc,
        Mutex,
        SpinLock, //
    },
    time::{Delta, Instant},
};
use rdma::support::Leakable;

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Running,
    /// The same, but the driver is leaving. Its clients must not wait for a device that has died.
    Leaving,
    /// It takes no commands, and its queues may still work.
    AdminLost(ResetReason),
    /// It has been reset or taken off the bus, and reaches no memory any more.
    Fenced,
    /// Neither worked. Whatever memory it was given has to be leaked.
    Unfenceable,
}

/// Stands in for the device once that has been fenced.
pub(crate) trait FenceListener: Send + Sync {
    /// It must not sleep.
    fn fenced(&self);
}

type FenceListeners<'a> = KVec<Arc<dyn FenceListener + 'a>>;

struct Rings {
    submissions: Dma,
    completions: Dma,
    events: Dma,
}

pub(crate) struct Hardware<'a> {
    pub(crate) pci: &'a pci::Device<Bound>,
    pub(crate) registers: Registers<'a>,
    pub(crate) counters: Counters,
    pub(crate) admin: Arc<AdminQueue>,
    format: AdminApiVersion,
    rings: Leakable<Rings>,
    timeouts: command::Timeouts,
    events: Pin<KBox<AsyncEvents>>,
    /// Held while the device is being fenced, so whoever asks waits for the outcome.
    condition: Pin<KBox<Mutex<Condition>>>,
    listeners: Pin<KBox<SpinLock<FenceListeners<'a>>>>,
    parked: parked::Parked,
    /// The QPs whose traffic a fence would end.
    active_qps: Atomic<isize>,
}

impl<'a> Hardware<'a> {
    pub(crate) fn new(
        pci: &'a pci::Device<Bound>,
        registers: Registers<'a>,
        basics: &Basics,
    ) -> Result<Arc<Self>> {
        let rings = Rings {
            submissions: ring::allocate(
                pci.as_ref(),
                admin::DEPTH * basics.format.aq_entry_size(),
            )?,
            completions: ring::allocate(pci.as_ref(), admin::DEPTH * size_of::<AcqEntry>())?,
            events: ring::allocate(pci.as_ref(), AsyncEvents::DEPTH * size_of::<AenqEntry>())?,
        };
        let hardware = Self {
            pci,
            registers,
            counters: Counters::new(),
            admin: AdminQueue::new(basics.format)?,
            format: basics.format,
            rings: Leakable::new(rings),
            timeouts: command::Timeouts::new(basics.admin_timeout_ms),
            events: KBox::pin_init(AsyncEvents::new(), GFP_KERNEL)?,
            condition: KBox::pin_init(new_mutex!(Condition::Running), GFP_KERNEL)?,
            listeners: KBox::pin_init(new_spinlock!(KVec::new()), GFP_KERNEL)?,
            parked: parked::Parked::new()?,
            active_qps: Atomic::new(0),
        };
        Ok(Arc::new(hardware, GFP_KERNEL)?)
    }

    /// Gives the device its admin rings. They report on vector 0, which must have its handler.
    pub(crate) fn start(&self) {
        let (registers, rings) = (&self.registers, &self.rings);
        let shape = |depth: usize, size: usize| {
            regs::QUEUE_DEPTH.put(depth as u32) | regs::QUEUE_ENTRY_SIZE.put(size as u32)
        };
        registers.write_address(regs::AQ_BASE, rings.submissions.dma_address());
        registers.write(
            regs::AQ_CAPS,
            shape(admin::DEPTH, self.format.aq_entry_size()),
        );
        registers.write_address(regs::ACQ_BASE, rings.completions.dma_address());
        registers.write(regs::ACQ_CAPS, shape(admin::DEPTH, size_of::<AcqEntry>()));
        registers.write_address(regs::AENQ_BASE, rings.events.dma_address());
        registers.write(
            regs::AENQ_CAPS,
            shape(AsyncEvents::DEPTH, size_of::<AenqEntry>()),
        );
        registers.write(regs::AENQ_CONS_DB, 0);
        registers.write(regs::INTR_MASK, 0);
    }

    pub(crate) fn take_hints(&self, hints: &HwHints) {
        self.registers
            .set_read_timeout(hints.mmio_read_timeout.into());
        self.events
            .set_watchdog(hints.driver_watchdog_timeout.into());
        self.timeouts.extend(hints.admin_completion_timeout.into());
    }

    pub(crate) fn set_fence_listeners(&self, mut listeners: FenceListeners<'a>) {
        core::mem::swap(&mut *self.listeners.lock(), &mut listeners);
    }

    /// `own` gets the events that only one kind of device has, and says whether it knows them.
    pub(crate) fn handle_interrupt(&self, own: impl Fn(&AenqEntry) -> bool) {
        self.reap();
        self.events.handle(self, &self.rings.events, own);
    }

    /// A zeroed page for the device to read, and its address.
    pub(crate) fn allocate_page(&self) -> Result<(Dma, u64)> {
        let page = ring::allocate(self.pci.as_ref(), kernel::page::PAGE_SIZE)?;
        let address = page.dma_address();
        Ok((page, address))
    }

    fn reap(&self) {
        let (completed, stray) = self.admin.reap(&self.rings.completions);
        self.counters.add(Counter::Completed, completed);
        self.timeouts.note(completed > 0, stray.is_some());
        if let Some(why) = stray {
            complain!(self, "ignored an admin completion: {:?}\n", why);
        }
    }

    /// Sends no more commands, because of what the device `did`.
    fn lose_admin_queue(&self, reason: ResetReason, did: Arguments<'_>) {
        let mut condition = self.condition.lock();
        match *condition {
            Condition::Running => {
                dev_err!(self.pci, "closing the admin queue: the device {}\n", did);
                self.admin.close();
                *condition = Condition::AdminLost(reason);
            }
            Condition::Leaving => self.fence_locked(&mut condition, reason, Some(did)),
            _ => {}
        }
    }

    fn fence_locked(
        &self,
        condition: &mut Condition,
        reason: ResetReason,
        did: Option<Arguments<'_>>,
    ) {
        if matches!(condition, Condition::Fenced | Condition::Unfenceable) {
            return;
        }
        if let Some(did) = did {
            dev_err!(self.pci, "stopping the device: it {}\n", did);
        }
        self.admin.close();
        let (reset, off_the_bus) = (
            self.registers.reset(reason).is_ok(),
            self.registers.stop_dma(),
        );
        *condition = if reset || off_the_bus {
            Condition::Fenced
        } else {
            dev_crit!(
                self.pci,
                "the device cannot be stopped; its memory will be leaked\n"
            );
            Condition::Unfenceable
        };
        for listener in self.listeners.lock().iter() {
            listener.fenced();
        }
    }

    /// Takes all memory from the device, because of what it `did`. This allocates nothing.
    pub(crate) fn fence(&self, did: Arguments<'_>) {
        self.fence_locked(
            &mut self.condition.lock(),
            ResetReason::DriverInvalidState,
            Some(did),
        );
    }

    /// The same for a device that has done nothing wrong.
    pub(crate) fn stop(&self, reason: ResetReason) {
        self.fence_locked(&mut self.condition.lock(), reason, None);
    }

    /// The driver is about to unregister the device.
    pub(crate) fn prepare_to_leave(&self) {
        let condition = &mut *self.condition.lock();
        match *condition {
            Condition::Running => *condition = Condition::Leaving,
            Condition::AdminLost(reason) => self.fence_locked(condition, reason, None),
            _ => {}
        }
    }

    /// Counts a QP that has become `active`, or has ceased to be.
    pub(crate) fn count_active_qp(&self, active: bool) {
        self.active_qps.add(if active { 1 } else { -1 }, Relaxed);
    }

    /// Fences a device that has lost its admin queue, once that ends no QP's traffic.
    pub(crate) fn fence_if_idle(&self) {
        let condition = &mut *self.condition.lock();
        let Condition::AdminLost(reason) = *condition else {
            return;
        };
        if self.active_qps.load(Relaxed) == 0 {
            let did = fmt!("has lost its admin queue, and has no active QP left");
            self.fence_locked(condition, reason, Some(did));
        }
    }

    /// Whether the device is known to reach no memory any more.
    pub(crate) fn is_fenced(&self) -> bool {
        *self.condition.lock() == Condition::Fenced
    }

    /// Whether it has been fenced, or that has been tried.
    pub(crate) fn is_stopped(&self) -> bool {
        matches!(
            *self.condition.lock(),
            Condition::Fenced | Condition::Unfenceable
        )
    }

    pub(crate) fn is_unfenceable(&self) -> bool {
        *self.condition.lock() == Condition::Unfenceable
    }

    /// Logs a reply that cannot be true, and returns the error for its verb.
    pub(crate) fn reject_reply(&self, what: &str) -> Error {
        complain!(self, "the device gave an impossible {}\n", what);
        EIO
    }

    /// Closes the admin queue if the device has failed, or has gone quiet and does not answer.
    pub(crate) fn check_health(&self) {
        let mut failed = self.events.has_reported_failure();
        if !failed && self.events.is_overdue() && !self.admin.is_closed() {
            // Missing keep-alives alone may only mean that this machine was paused.
            let asked = Instant::now();
            let status = self.registers.read(regs::DEV_STS);
            failed = status.is_ok_and(|status| status & regs::DEV_STS_FATAL_ERROR != 0);
            let silence = self.events.note_probe(asked, status.is_ok());
            if silence >= Delta::from_millis(self.timeouts.milliseconds().into()) {
                self.lose_admin_queue(ResetReason::KeepAliveTimeout, fmt!("shows no sign of life"));
            }
        }
        if failed {
            self.lose_admin_queue(ResetReason::Generic, fmt!("reported a fatal error"));
        }
    }
}

impl Drop for Hardware<'_> {
    fn drop(&mut self) {
        self.stop(ResetReason::Normal);
        if self.is_unfenceable() {
            self.rings.leak();
            self.parked.leak();
        }
    }
}

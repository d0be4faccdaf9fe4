// SPDX-License-Identifier: GPL-2.0

//! [`Hardware`], the device as a whole: its admin queue, its state, and its reset.
//!
//! A reset breaks every program that uses the device, so it is the last resort. The driver reacts
//! to trouble in three steps:
//!
//! 1. A command that is refused or times out fails only its own verb ([`command`]). Memory that the
//!    device may still reach is kept ([`deferred`]).
//! 2. If the device reports a fatal error or stops responding ([`health`]), or commands keep timing
//!    out, the admin queue is *closed*: the driver sends no more commands. The QPs keep running.
//! 3. The device is reset once no QP is active, or at once if it could otherwise reach memory that
//!    the driver cannot keep, such as a kernel client's buffers. An *active* QP is one whose
//!    traffic a reset would interrupt.
//!
//! A reset here is always followed by turning off bus mastering. Either the reset or the loss of
//! bus mastering is enough to stop the device's DMA.

mod command;
mod deferred;
mod health;

pub(crate) use command::{succeeded, CommandError};
pub(crate) use deferred::{Awaiting, ObjectId, ParentIds};

use super::{
    admin::{self, AdminQueue},
    counters::{Counter, Counters},
    registers::{RegisterCaps, Registers},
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
};
use rdma::support::Leakable;

/// How far the device is on its way from working to having been reset.
#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    /// The device works, and is being unregistered. If it fails now, it is reset at once. The RDMA
    /// core is waiting for kernel clients to let go, and those may be waiting for WRs that only the
    /// reset will flush.
    Unregistering,
    /// The device is sent no more commands, but its QPs may still be running. The device is told
    /// the reason at the reset that will follow.
    AdminQueueClosed(ResetReason),
    /// The device has been reset or has lost bus mastering, so it can reach no memory any more.
    Reset,
    /// Neither the reset nor turning off bus mastering has worked. All memory that the device was
    /// given has to be leaked.
    ResetFailed,
}

/// A listener that is told when the device has been reset, in order to flush WRs and take the port
/// down.
pub(crate) trait ResetListener: Send + Sync {
    /// This is also called if the reset has failed. It must not sleep.
    fn handle_reset(&self);
}

pub(crate) type ResetListeners<'a> = KVec<Arc<dyn ResetListener + 'a>>;

/// The memory of the three rings that the device learns of through its registers.
struct Rings {
    /// The admin queue's commands.
    aq: Dma,
    /// The admin queue's completions.
    acq: Dma,
    /// The asynchronous events.
    aenq: Dma,
}

/// A device from one reset to the next. Dropping it resets the device.
pub(crate) struct Hardware<'a> {
    pub(crate) pci: &'a pci::Device<Bound>,
    pub(crate) registers: Registers<'a>,
    pub(crate) counters: Counters,
    pub(crate) admin: Arc<AdminQueue>,
    admin_api_version: AdminApiVersion,
    /// The rings are leaked, and not freed, if the device cannot be stopped.
    rings: Leakable<Rings>,
    timeouts: command::Timeouts,
    async_events: Pin<KBox<AsyncEvents>>,
    /// The lock is held during a reset, so that whoever asks for the state waits for the outcome.
    state: Pin<KBox<Mutex<State>>>,
    reset_listeners: Pin<KBox<SpinLock<ResetListeners<'a>>>>,
    /// Memory that its owners have given up, but that the device may still reach.
    deferred: deferred::DeferredReleases,
    /// The number of QPs whose traffic a reset would interrupt.
    active_qps: Atomic<isize>,
}

/// Returns the value of the register that gives the device a ring's depth and entry size.
fn queue_caps(depth: usize, entry_size: usize) -> u32 {
    regs::QUEUE_DEPTH.put(depth as u32) | regs::QUEUE_ENTRY_SIZE.put(entry_size as u32)
}

impl<'a> Hardware<'a> {
    pub(crate) fn new(
        pci: &'a pci::Device<Bound>,
        registers: Registers<'a>,
        caps: &RegisterCaps,
    ) -> Result<Arc<Self>> {
        let version = caps.admin_api_version;
        let rings = Rings {
            aq: ring::allocate(pci.as_ref(), admin::DEPTH * version.aq_entry_size())?,
            acq: ring::allocate(pci.as_ref(), admin::DEPTH * size_of::<AcqEntry>())?,
            aenq: ring::allocate(pci.as_ref(), AsyncEvents::DEPTH * size_of::<AenqEntry>())?,
        };
        let hardware = Self {
            pci,
            registers,
            counters: Counters::new(),
            admin: AdminQueue::new(version)?,
            admin_api_version: version,
            rings: Leakable::new(rings),
            timeouts: command::Timeouts::new(caps.admin_timeout_ms),
            async_events: KBox::pin_init(AsyncEvents::new(), GFP_KERNEL)?,
            state: KBox::pin_init(new_mutex!(State::Running), GFP_KERNEL)?,
            reset_listeners: KBox::pin_init(new_spinlock!(KVec::new()), GFP_KERNEL)?,
            deferred: deferred::DeferredReleases::new()?,
            active_qps: Atomic::new(0),
        };
        Ok(Arc::new(hardware, GFP_KERNEL)?)
    }

    /// Gives the device the rings of the admin queue and of its asynchronous events.
    ///
    /// Both interrupt on MSI-X vector 0, which must already have its handler.
    pub(crate) fn start_admin_queue(&self) {
        let registers = &self.registers;

        let aq_caps = queue_caps(admin::DEPTH, self.admin_api_version.aq_entry_size());
        registers.write_address(regs::AQ_BASE, self.rings.aq.dma_address());
        registers.write(regs::AQ_CAPS, aq_caps);

        let acq_caps = queue_caps(admin::DEPTH, size_of::<AcqEntry>());
        registers.write_address(regs::ACQ_BASE, self.rings.acq.dma_address());
        registers.write(regs::ACQ_CAPS, acq_caps);

        let aenq_caps = queue_caps(AsyncEvents::DEPTH, size_of::<AenqEntry>());
        registers.write_address(regs::AENQ_BASE, self.rings.aenq.dma_address());
        registers.write(regs::AENQ_CAPS, aenq_caps);
        // No event has been consumed yet.
        registers.write(regs::AENQ_CONS_DB, 0);

        // Clearing the interrupt mask enables MSI-X vector 0.
        registers.write(regs::INTR_MASK, 0);
    }

    /// Adopts the timeouts that the device suggests.
    pub(crate) fn apply_hints(&self, hints: &HwHints) {
        self.registers
            .set_read_timeout(hints.mmio_read_timeout.into());
        self.async_events
            .set_keep_alive_timeout(hints.driver_watchdog_timeout.into());
        self.timeouts
            .raise_to(hints.admin_completion_timeout.into());
    }

    pub(crate) fn set_reset_listeners(&self, mut listeners: ResetListeners<'a>) {
        // Swapping lets the previous list be freed outside the spinlock.
        core::mem::swap(&mut *self.reset_listeners.lock(), &mut listeners);
    }

    /// Handles MSI-X vector 0: admin completions and asynchronous events.
    ///
    /// `handle_device_event` gets the events that only one kind of device has, and returns whether
    /// it has recognized the event.
    pub(crate) fn handle_interrupt(&self, handle_device_event: impl Fn(&AenqEntry) -> bool) {
        self.process_admin_completions();
        self.process_async_events(handle_device_event);
    }

    /// Allocates a zeroed page for the device to read, and returns it with its DMA address.
    pub(crate) fn allocate_page(&self) -> Result<(Dma, u64)> {
        let page = ring::allocate(self.pci.as_ref(), kernel::page::PAGE_SIZE)?;
        let address = page.dma_address();
        Ok((page, address))
    }

    fn process_admin_completions(&self) {
        let processed = self.admin.process_completions(&self.rings.acq);
        self.counters
            .add(Counter::CompletedCmds, processed.completed);
        self.timeouts.record(&processed);
        if let Some(reason) = processed.bad {
            warn_ratelimited!(self, "ignored an admin completion: {:?}\n", reason);
        }
    }

    /// Sends the device no more commands. `cause` completes the logged sentence "the device ...".
    fn close_admin_queue(&self, reason: ResetReason, cause: Arguments<'_>) {
        let mut state = self.state.lock();
        match *state {
            State::Running => {
                dev_err!(self.pci, "closing the admin queue: the device {}\n", cause);
                self.admin.close();
                *state = State::AdminQueueClosed(reason);
            }
            State::Unregistering => self.reset_locked(&mut state, reason, Some(cause)),
            State::AdminQueueClosed(_) | State::Reset | State::ResetFailed => {}
        }
    }

    /// Resets the device and turns off its bus mastering, unless a reset has already been tried.
    /// `state` is the content of the locked `self.state`.
    ///
    /// If there is a `cause`, it completes the logged sentence "stopping the device: it ...".
    fn reset_locked(&self, state: &mut State, reason: ResetReason, cause: Option<Arguments<'_>>) {
        if matches!(state, State::Reset | State::ResetFailed) {
            return;
        }
        if let Some(cause) = cause {
            dev_err!(self.pci, "stopping the device: it {}\n", cause);
        }
        self.admin.close();
        let reset_confirmed = self.registers.reset(reason).is_ok();
        let dma_stopped = self.registers.stop_dma();
        if reset_confirmed || dma_stopped {
            *state = State::Reset;
        } else {
            dev_crit!(
                self.pci,
                "the device cannot be stopped; its memory will be leaked\n"
            );
            *state = State::ResetFailed;
        }
        for listener in self.reset_listeners.lock().iter() {
            listener.handle_reset();
        }
    }

    /// Resets a device that could otherwise reach memory which is about to be freed.
    ///
    /// `cause` completes the logged sentence "stopping the device: it ...". This allocates nothing,
    /// so it can be used during memory reclaim.
    pub(crate) fn reset_after_error(&self, cause: Arguments<'_>) {
        let mut state = self.state.lock();
        self.reset_locked(&mut state, ResetReason::DriverInvalidState, Some(cause));
    }

    /// Resets a device that has done nothing wrong, and logs nothing.
    pub(crate) fn reset(&self, reason: ResetReason) {
        let mut state = self.state.lock();
        self.reset_locked(&mut state, reason, None);
    }

    /// Makes sure that unregistering will not wait for a device that has failed. Such a device is
    /// reset now or, if it fails later, at that moment, even if it has active QPs.
    pub(crate) fn prepare_to_unregister(&self) {
        let mut state = self.state.lock();
        match *state {
            State::Running => *state = State::Unregistering,
            State::AdminQueueClosed(reason) => self.reset_locked(&mut state, reason, None),
            State::Unregistering | State::Reset | State::ResetFailed => {}
        }
    }

    /// Adds one to the number of active QPs if `is_active`, and otherwise subtracts one. An active
    /// QP is one whose traffic a reset would interrupt.
    pub(crate) fn count_active_qp(&self, is_active: bool) {
        let change = if is_active { 1 } else { -1 };
        self.active_qps.add(change, Relaxed);
    }

    /// Resets the device if its admin queue is closed and none of its QPs is active.
    pub(crate) fn reset_if_idle(&self) {
        let mut state = self.state.lock();
        let State::AdminQueueClosed(reason) = *state else {
            return;
        };
        if self.active_qps.load(Relaxed) == 0 {
            let cause = fmt!("has lost its admin queue, and has no active QP left");
            self.reset_locked(&mut state, reason, Some(cause));
        }
    }

    /// Returns whether the device has been reset, and so is known to reach no memory any more.
    pub(crate) fn is_reset(&self) -> bool {
        *self.state.lock() == State::Reset
    }

    /// Returns whether a reset has failed, so that the device may still reach memory.
    pub(crate) fn reset_has_failed(&self) -> bool {
        *self.state.lock() == State::ResetFailed
    }

    /// Returns whether a reset has been tried, with either outcome.
    pub(crate) fn reset_was_tried(&self) -> bool {
        matches!(*self.state.lock(), State::Reset | State::ResetFailed)
    }

    /// Logs that `field` has an impossible value in a reply, and returns the error for the verb.
    pub(crate) fn reject_reply(&self, field: &str) -> Error {
        warn_ratelimited!(self, "the device gave an impossible {}\n", field);
        EIO
    }
}

impl Drop for Hardware<'_> {
    fn drop(&mut self) {
        self.reset(ResetReason::Normal);
        if self.reset_has_failed() {
            self.rings.leak();
            self.deferred.leak();
        }
    }
}

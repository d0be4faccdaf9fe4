// SPDX-License-Identifier: GPL-2.0

//! The device as a whole: running its commands, watching it, and stopping it.

use crate::{
    admin::{self, AdminQueue, Seat},
    counters::{Counter, Counters},
    events::AsyncEvents,
    registers::{Basics, Registers},
    ring::{self, Dma}, //
};
use ferry_abi::{
    admin::{Command, Completion, Format, HintsFeature, Status, Submission},
    event::AsyncEvent,
    regs::{self, ResetReason}, //
};
use kernel::{
    device::Bound,
    pci,
    prelude::*,
    processor::cpu_relax,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex,
        Arc,
        Mutex, //
    },
    time::{Delta, Instant, Monotonic},
};
use rdma::support::Leakable;

/// How long a thread watches for its answer before it sleeps.
const LOOK_OUT: Delta = Delta::from_micros(100);

/// How far the device can be relied on.
#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Running,
    /// It has been reset or taken off the bus, and reaches no memory any more.
    Fenced,
    /// Neither worked. Whatever memory it was given has to be leaked.
    Loose,
}

struct Rings {
    submissions: Dma,
    completions: Dma,
    events: Dma,
}

pub(crate) struct Hardware<'a> {
    pub(crate) pci: &'a pci::Device<Bound>,
    pub(crate) registers: Registers<'a>,
    pub(crate) counters: Counters,
    format: Format,
    rings: Leakable<Rings>,
    admin_timeout_ms: Atomic<u32>,
    admin: Pin<KBox<AdminQueue>>,
    events: Pin<KBox<AsyncEvents>>,
    /// Held while the device is being stopped, so whoever asks waits for the outcome.
    condition: Pin<KBox<Mutex<Condition>>>,
}

impl<'a> Hardware<'a> {
    pub(crate) fn new(
        pci: &'a pci::Device<Bound>,
        registers: Registers<'a>,
        basics: &Basics,
    ) -> Result<Arc<Self>> {
        let rings = Rings {
            submissions: ring::allocate(pci.as_ref(), admin::DEPTH * basics.format.entry_size())?,
            completions: ring::allocate(pci.as_ref(), admin::DEPTH * size_of::<Completion>())?,
            events: ring::allocate(pci.as_ref(), AsyncEvents::DEPTH * size_of::<AsyncEvent>())?,
        };
        let hardware = Self {
            pci,
            registers,
            counters: Counters::new(),
            format: basics.format,
            rings: Leakable::new(rings),
            admin_timeout_ms: Atomic::new(basics.admin_timeout_ms),
            admin: KBox::pin_init(AdminQueue::new(basics.format), GFP_KERNEL)?,
            events: KBox::pin_init(AsyncEvents::new(), GFP_KERNEL)?,
            condition: KBox::pin_init(new_mutex!(Condition::Running), GFP_KERNEL)?,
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
        registers.write(regs::AQ_CAPS, shape(admin::DEPTH, self.format.entry_size()));
        registers.write_address(regs::ACQ_BASE, rings.completions.dma_address());
        registers.write(regs::ACQ_CAPS, shape(admin::DEPTH, size_of::<Completion>()));
        registers.write_address(regs::AENQ_BASE, rings.events.dma_address());
        registers.write(
            regs::AENQ_CAPS,
            shape(AsyncEvents::DEPTH, size_of::<AsyncEvent>()),
        );
        registers.write(regs::AENQ_DOORBELL, 0);
        registers.write(regs::INTERRUPT_MASK, 0);
    }

    pub(crate) fn take_hints(&self, hints: &HintsFeature) {
        self.registers.set_read_timeout(hints.register_read.into());
        self.events.set_patience(hints.watchdog.into());
        // A short hint is not worth a reset.
        self.admin_timeout_ms.store(
            self.admin_timeout_ms.load(Relaxed).max(hints.admin.into()),
            Relaxed,
        );
    }

    /// `own` gets the events that only one kind of device has, and says whether it knows them.
    pub(crate) fn handle_interrupt(&self, own: impl Fn(&AsyncEvent) -> bool) {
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
        if let Some(why) = stray {
            complain!(self, "ignored an admin completion: {:?}\n", why);
        }
    }

    /// Runs a command. If the device does not answer, it has been stopped when this returns.
    pub(crate) fn run<C: Command>(&self, command: &C) -> Result<C::Reply> {
        self.run_with(command, 0)
    }

    /// Runs a command that takes something from the device. If that fails, the device is stopped.
    pub(crate) fn insist<C: Command>(&self, command: &C) -> Result<C::Reply> {
        self.run(command).inspect_err(|_| {
            self.give_up(ResetReason::InvalidState, fmt!("refused {:?}", C::OPCODE))
        })
    }

    /// Runs a command with flags of [`Submission`].
    pub(crate) fn run_with<C: Command>(&self, command: &C, flags: u8) -> Result<C::Reply> {
        let completion = self.exchange(Submission::new(command, flags));
        completion
            .inspect_err(|_| self.counters.add(Counter::Failed, 1))
            .map(|completion| completion.reply::<C>())
    }

    /// Watches the ring for a moment. A quick answer comes sooner than a sleeper could be woken.
    fn look_out(&self, seat: &Seat<'_>) {
        let start = Instant::<Monotonic>::now();
        while seat.is_alone_and_waiting() && start.elapsed() < LOOK_OUT {
            self.reap();
            cpu_relax();
        }
    }

    fn exchange(&self, submission: Submission) -> Result<Completion> {
        let seat = self.admin.seat();
        seat.submit(&self.rings.submissions, submission, |count| {
            self.registers.write(regs::AQ_DOORBELL, count.into());
        })?;
        self.counters.add(Counter::Submitted, 1);
        self.look_out(&seat);
        let in_time = seat.wait(self.admin_timeout_ms.load(Relaxed));
        if !in_time {
            // Only the interrupt may be late.
            self.reap();
        }
        let Some(completion) = seat.collect() else {
            if in_time {
                return Err(ENODEV);
            }
            self.counters.add(Counter::Unanswered, 1);
            self.give_up(
                ResetReason::AdminTimeout,
                fmt!("did not answer admin opcode {}", submission.opcode),
            );
            return Err(ETIME);
        };
        let why = match Status::from_raw(completion.status) {
            Some(Status::Success) => return Ok(completion),
            Some(Status::NoResources) => ENOMEM,
            Some(Status::Unsupported) => EOPNOTSUPP,
            _ => EINVAL,
        };
        dev_dbg!(
            self.pci,
            "admin opcode {} ended with status {}\n",
            submission.opcode,
            completion.status
        );
        Err(why)
    }

    /// Stops the device for good, unless that has been done. Only a new probe starts it again.
    pub(crate) fn stop(&self, reason: ResetReason) {
        let mut condition = self.condition.lock();
        if *condition == Condition::Running {
            self.admin.close();
            let (reset, off_the_bus) = (
                self.registers.reset(reason).is_ok(),
                self.registers.stop_dma(),
            );
            *condition = if reset || off_the_bus {
                Condition::Fenced
            } else {
                Condition::Loose
            };
            if *condition == Condition::Loose {
                dev_crit!(
                    self.pci,
                    "the device cannot be stopped; its memory will be leaked\n"
                );
            }
        }
    }

    /// Stops the device because of what it `did`.
    pub(crate) fn give_up(&self, reason: ResetReason, did: kernel::fmt::Arguments<'_>) {
        if self.is_running() {
            dev_err!(self.pci, "stopping the device: it {}\n", did);
        }
        self.stop(reason);
    }

    /// Stops a device whose reply cannot be true, and returns the error for the verb.
    pub(crate) fn disbelieve(&self, what: &str) -> Error {
        self.give_up(
            ResetReason::InvalidState,
            fmt!("gave an impossible {}", what),
        );
        EIO
    }

    pub(crate) fn is_running(&self) -> bool {
        *self.condition.lock() == Condition::Running
    }

    /// Passes on the `result` of a command that named `memory`. After a failure the memory is
    /// leaked if the device is loose; if it is being stopped, that is waited for.
    pub(crate) fn take_back<M, T>(&self, memory: &mut Leakable<M>, result: Result<T>) -> Result<T> {
        if result.is_err() && *self.condition.lock() == Condition::Loose {
            memory.leak();
        }
        result
    }

    /// Stops the device if it has failed, or has gone quiet and does not answer.
    pub(crate) fn check_health(&self) {
        if self.events.has_reported_failure() {
            self.give_up(ResetReason::Generic, fmt!("reported a fatal error"));
        } else if self.events.is_overdue() && self.is_running() {
            // Missing keep-alives alone may only mean that this machine was paused.
            if !self
                .registers
                .read(regs::STATUS)
                .is_ok_and(|status| status & regs::STATUS_FATAL == 0)
            {
                self.give_up(ResetReason::KeepAliveTimeout, fmt!("shows no sign of life"));
            }
        }
    }
}

impl Drop for Hardware<'_> {
    fn drop(&mut self) {
        self.stop(ResetReason::Normal);
        if *self.condition.lock() == Condition::Loose {
            self.rings.leak();
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Interrupts, and the events behind them.

use crate::{
    counters::Counter,

    features::Features,
    handle::{Create, Handle},
    hardware::{FenceListener, Hardware},
    ring::{self, Dma, Memory},
    roce,
    routes::{Route, Routes}, //
};
use ferry_abi::{
    admin::{CqId, CreateEq, DestroyCq, DestroyEq, EqId},
    event::{AsyncEvent, Event, Group},
    regs,
    ring::Cursor,
    Split64, //
};
use kernel::{
    irq::{Handler, IrqReturn},
    prelude::*,

    sync::{new_spinlock_irq, Arc, SpinLockIrq},
    time::{Delta, Instant, Monotonic}, //
};
use rdma::Notifier;

const DEFAULT_WATCHDOG_MS: u32 = 6000;

/// What a vector is for.
pub(crate) enum Interrupt<'a> {
    Admin(Arc<Hardware<'a>>, Option<Arc<roce::Events>>),
    Completion(Arc<EventQueue<'a>>),
}

impl Handler for Interrupt<'_> {
    fn handle(&self) -> IrqReturn {
        match self {
            Self::Admin(hardware, own) => {
                hardware.handle_interrupt(|event| own.as_ref().is_some_and(|own| own.handle(event)))
            }
            Self::Completion(eq) => eq.handle_interrupt(),
        }
        IrqReturn::Handled
    }
}

struct Liveness {
    cursor: Cursor,
    failed: bool,
    last_sign: Instant<Monotonic>,
    /// The start of the first of the register reads that have gone unanswered since.
    silent_since: Option<Instant<Monotonic>>,
    watchdog: Delta,
}

/// What the device reports about itself.
#[pin_data]
pub(crate) struct AsyncEvents {
    #[pin]
    state: SpinLockIrq<Liveness>,
}

impl AsyncEvents {
    pub(crate) const DEPTH: usize = 16;

    pub(crate) fn new() -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            state <- new_spinlock_irq!(Liveness {
                cursor: Cursor::new(Self::DEPTH as u32).ok_or(EINVAL)?,
                failed: false,
                last_sign: Instant::now(),
                silent_since: None,
                watchdog: Delta::from_millis(DEFAULT_WATCHDOG_MS.into()),
            }),
        })
    }

    /// Sets how long keep-alives may be missing, unless `milliseconds` is 0.
    pub(crate) fn set_watchdog(&self, milliseconds: u32) {
        if milliseconds != 0 {
            self.state.lock().watchdog = Delta::from_millis(milliseconds.into());
        }
    }

    pub(crate) fn handle(
        &self,
        hardware: &Hardware<'_>,
        ring: &Dma,
        own: impl Fn(&AsyncEvent) -> bool,
    ) {
        let mut state = self.state.lock();
        let Liveness {
            cursor,
            failed,
            last_sign,
            silent_since,
            ..
        } = &mut *state;
        let before = *cursor;
        ring.drain(cursor, |event: AsyncEvent| {
            match Group::from_raw(event.group) {
                Some(Group::KeepAlive) => {
                    (*last_sign, *silent_since) = (Instant::now(), None);
                    hardware.counters.add(Counter::KeepAlives, 1);
                }
                Some(Group::Fatal) => *failed = true,
                _ if own(&event) => {}
                Some(group) => complain!(
                    hardware,
                    "the device reports: {:?} {}\n",
                    group,
                    event.syndrome
                ),
                None => complain!(hardware, "ignored an event of group {}\n", event.group),
            }
        });
        if *cursor != before {
            hardware
                .registers
                .write(regs::AENQ_DOORBELL, cursor.doorbell().into());
        }
    }

    pub(crate) fn has_reported_failure(&self) -> bool {
        self.state.lock().failed
    }

    /// Whether keep-alives have been missing for too long.
    pub(crate) fn is_overdue(&self) -> bool {
        let state = self.state.lock();
        state.last_sign.elapsed() > state.watchdog
    }

    /// Notes how a register read that began at `asked` has ended. Returns for how long such reads
    /// have gone unanswered.
    pub(crate) fn note_probe(&self, asked: Instant<Monotonic>, answered: bool) -> Delta {
        let mut state = self.state.lock();
        if answered {
            (state.last_sign, state.silent_since) = (Instant::now(), None);
            return Delta::ZERO;
        }
        state.silent_since.get_or_insert(asked).elapsed()
    }
}

/// Who hears of a completion queue's events.
pub(crate) trait Listener: Send + Sync {
    /// The queue was armed, and has a new entry.
    fn handle_event(&self);

    /// The device has been stopped.
    fn orphan(&self) {}
}

/// A process polls for itself, and learns of a dead device from the core.
impl Listener for Notifier {
    fn handle_event(&self) {
        self.notify();
    }
}

/// Who hears of the events of each CQ of an event queue.
type Listeners<'a> = Routes<CqId, Arc<dyn Listener + 'a>>;
/// A listener's place with an event queue.
pub(crate) type Subscription<'a> = Route<CqId, Arc<dyn Listener + 'a>>;

/// Flushes all kernel clients' requests, which a stopped device will never complete.
impl FenceListener for Listeners<'_> {
    fn fenced(&self) {
        self.for_each(|listener| listener.orphan());
    }
}

/// The completion events of one vector.
#[pin_data]
pub(crate) struct EventQueue<'a> {
    handle: Handle<'a, DestroyEq, Dma>,
    #[pin]
    cursor: SpinLockIrq<Cursor>,
    pub(crate) listeners: Arc<Listeners<'a>>,
}

impl Create for CreateEq {
    type Destroy = DestroyEq;

    fn undo(&self, &eq: &EqId) -> DestroyEq {
        DestroyEq { eq }
    }
}

impl<'a> EventQueue<'a> {
    pub(crate) fn new(
        hardware: &Arc<Hardware<'a>>,
        features: &Features,
        vector: usize,
    ) -> Result<Arc<Self>> {
        let cursor = Cursor::new(features.eq_depth.into()).ok_or(EINVAL)?;
        let ring = ring::allocate(hardware.pci.as_ref(), cursor.depth() * size_of::<Event>())?;
        let command = CreateEq {
            depth: features.eq_depth,
            vector: vector.try_into()?,
            entry_words: (size_of::<Event>() / size_of::<u32>()) as u8,
            base: Split64::new(ring.dma_address()),
            events: CreateEq::COMPLETION_EVENTS,
        };
        let listeners = Routes::new(kernel::static_lock_class!())?;
        let (handle, _) = Handle::create(hardware, &command, ring)?;
        let queue = pin_init!(Self { handle, cursor <- new_spinlock_irq!(cursor), listeners });
        Arc::pin_init(queue, GFP_KERNEL)
    }

    pub(crate) fn id(&self) -> EqId {
        self.handle.destroy.eq
    }

    pub(crate) fn arm(&self) {
        let doorbell = regs::EQ_DOORBELL_NUMBER.put(self.id().0) | regs::EQ_DOORBELL_ARM;
        self.handle
            .hardware
            .registers
            .write(regs::EQ_DOORBELL, doorbell);
    }

    fn handle_interrupt(&self) {
        let Ok(ring) = self.handle.memory() else {
            return;
        };
        ring.drain(&mut self.cursor.lock(), |event: Event| {
            match Event::KIND.get(event.control) {
                Event::COMPLETION => self.listeners.with(event.cq, |it| it.handle_event()),
                kind => complain!(self.handle.hardware, "ignored an event of kind {}\n", kind),
            }
        });
        self.arm();
    }

    /// Has the events of the CQ of `handle` go to `listener`.
    pub(crate) fn subscribe<M: Send>(
        &self,
        handle: &Handle<'a, DestroyCq, M>,
        listener: Arc<dyn Listener + 'a>,
    ) -> Result<Subscription<'a>> {
        Routes::add(&self.listeners, handle.destroy.cq, listener, || {
            handle.abandon("CQ number")
        })
    }
}

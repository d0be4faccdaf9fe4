// SPDX-License-Identifier: GPL-2.0

//! Interrupts, and the events behind them.

use crate::{
    counters::Counter,

    features::Features,
    handle::Handle,
    hardware::Hardware,
    ring::{self, Dma, Memory},
    roce, //
};
use ferry_abi::{
    admin::{CqId, CreateEq, DestroyEq, EqId},
    event::{AsyncEvent, Event, Group},
    regs,
    ring::Cursor,
    Split64, //
};
use kernel::{
    irq::{Handler, IrqReturn},
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
    time::{Delta, Instant, Monotonic}, //
};
use rdma::Notifier;

const DEFAULT_PATIENCE_MS: u32 = 6000;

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

struct Pulse {
    cursor: Cursor,
    failed: bool,
    last_sign: Instant<Monotonic>,
    patience: Delta,
}

/// What the device reports about itself.
#[pin_data]
pub(crate) struct AsyncEvents {
    #[pin]
    pulse: SpinLockIrq<Pulse>,
}

impl AsyncEvents {
    pub(crate) const DEPTH: usize = 16;

    pub(crate) fn new() -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            pulse <- new_spinlock_irq!(Pulse {
                cursor: Cursor::new(Self::DEPTH as u32).ok_or(EINVAL)?,
                failed: false,
                last_sign: Instant::now(),
                patience: Delta::from_millis(DEFAULT_PATIENCE_MS.into()),
            }),
        })
    }

    /// Sets how long keep-alives may be missing, unless `milliseconds` is 0.
    pub(crate) fn set_patience(&self, milliseconds: u32) {
        if milliseconds != 0 {
            self.pulse.lock().patience = Delta::from_millis(milliseconds.into());
        }
    }

    pub(crate) fn handle(
        &self,
        hardware: &Hardware<'_>,
        ring: &Dma,
        own: impl Fn(&AsyncEvent) -> bool,
    ) {
        let mut pulse = self.pulse.lock();
        let Pulse {
            cursor,
            failed,
            last_sign,
            ..
        } = &mut *pulse;
        let before = *cursor;
        ring.drain(cursor, |event: AsyncEvent| {
            match Group::from_raw(event.group) {
                Some(Group::KeepAlive) => {
                    *last_sign = Instant::now();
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
        self.pulse.lock().failed
    }

    /// Whether keep-alives have been missing for too long. If so, the wait starts again.
    pub(crate) fn is_overdue(&self) -> bool {
        let mut pulse = self.pulse.lock();
        let overdue = pulse.last_sign.elapsed() > pulse.patience;
        if overdue {
            pulse.last_sign = Instant::now();
        }
        overdue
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

struct Audience<'a> {
    cursor: Cursor,
    listeners: RBTree<CqId, Arc<dyn Listener + 'a>>,
}

/// The completion events of one vector.
#[pin_data]
pub(crate) struct EventQueue<'a> {
    handle: Handle<'a, DestroyEq, Dma>,
    /// Held while listeners are called, so none is called once it has been removed.
    #[pin]
    audience: SpinLockIrq<Audience<'a>>,
}

/// A listener's place with an event queue.
pub(crate) struct Subscription<'a> {
    eq: Arc<EventQueue<'a>>,
    cq: CqId,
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
        let (handle, _) = Handle::create(hardware, &command, 0, ring, |&eq| DestroyEq { eq })?;
        let audience = new_spinlock_irq!(Audience {
            cursor,
            listeners: RBTree::new()
        });
        Arc::pin_init(pin_init!(Self { handle, audience <- audience }), GFP_KERNEL)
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
        let mut audience = self.audience.lock();
        let Audience { cursor, listeners } = &mut *audience;
        let Ok(ring) = self.handle.memory() else {
            return;
        };
        ring.drain(cursor, |event: Event| match listeners.get(&event.cq) {
            _ if Event::KIND.get(event.control) != Event::COMPLETION => {
                complain!(
                    self.handle.hardware,
                    "ignored an event of kind {}\n",
                    Event::KIND.get(event.control)
                );
            }
            Some(listener) => listener.handle_event(),
            // An event can cross its queue's destruction.
            None => {}
        });
        self.arm();
    }

    pub(crate) fn subscribe(
        eq: &Arc<Self>,
        cq: CqId,
        listener: Arc<dyn Listener + 'a>,
    ) -> Result<Subscription<'a>> {
        let node = RBTreeNode::new(cq, listener, GFP_KERNEL)?;
        let mut audience = eq.audience.lock();
        if audience.listeners.get(&cq).is_some() {
            drop(audience);
            return Err(eq.handle.hardware.disbelieve("CQ number"));
        }
        audience.listeners.insert(node);
        Ok(Subscription { eq: eq.clone(), cq })
    }

    /// Flushes all kernel clients' requests, which a stopped device will never complete.
    pub(crate) fn flush_kernel_clients(&self) {
        for listener in self.audience.lock().listeners.values() {
            listener.orphan();
        }
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        // Dropping a listener may sleep, so that happens after the lock is released.
        let node = self.eq.audience.lock().listeners.remove_node(&self.cq);
        drop(node);
    }
}

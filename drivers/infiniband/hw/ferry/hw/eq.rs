// SPDX-License-Identifier: GPL-2.0

//! Event queues, which say which CQs have news.

use super::{
    features::Features,
    handle::{Create, Handle},
    hardware::{FenceListener, Hardware},
    ring::{self, Dma, Memory},
    routes::{Route, Routes}, //
};
use ferry_abi::{
    admin::{CqId, CreateEq, DestroyCq, DestroyEq, EqId},
    event::Event,
    regs,
    ring::Cursor,
    Split64, //
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};

/// Who hears of a completion queue's events.
pub(crate) trait Listener: Send + Sync {
    /// The queue was armed, and has a new entry.
    fn handle_event(&self);

    /// The device has been stopped.
    fn orphan(&self) {}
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

    pub(super) fn handle_interrupt(&self) {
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

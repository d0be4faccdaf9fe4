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
    event::Eqe,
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
        DestroyEq { eqn: eq }
    }
}

impl<'a> EventQueue<'a> {
    pub(crate) fn new(
        hardware: &Arc<Hardware<'a>>,
        features: &Features,
        vector: usize,
    ) -> Result<Arc<Self>> {
        let cursor = Cursor::new(features.eq_depth.into()).ok_or(EINVAL)?;
        let ring = ring::allocate(hardware.pci.as_ref(), cursor.depth() * size_of::<Eqe>())?;
        let command = CreateEq {
            depth: features.eq_depth,
            msix_vec: vector.try_into()?,
            entry_size_words: (size_of::<Eqe>() / size_of::<u32>()) as u8,
            base_addr: Split64::new(ring.dma_address()),
            event_bitmask: CreateEq::COMPLETION_EVENTS,
        };
        let listeners = Routes::new(kernel::static_lock_class!())?;
        let (handle, _) = Handle::create(hardware, &command, ring)?;
        let queue = pin_init!(Self { handle, cursor <- new_spinlock_irq!(cursor), listeners });
        Arc::pin_init(queue, GFP_KERNEL)
    }

    pub(crate) fn id(&self) -> EqId {
        self.handle.destroy.eqn
    }

    pub(crate) fn arm(&self) {
        let doorbell = regs::EQ_DB_EQN.put(self.id().0) | regs::EQ_DB_ARM;
        self.handle.hardware.registers.write(regs::EQ_DB, doorbell);
    }

    pub(super) fn handle_interrupt(&self) {
        let Ok(ring) = self.handle.memory() else {
            return;
        };
        ring.drain(
            &mut self.cursor.lock(),
            |event: Eqe| match Eqe::EVENT_TYPE.get(event.common) {
                Eqe::EVENT_TYPE_COMPLETION => {
                    self.listeners.with(event.cqn, |it| it.handle_event())
                }
                kind => complain!(self.handle.hardware, "ignored an event of kind {}\n", kind),
            },
        );
        self.arm();
    }

    /// Has the events of the CQ of `handle` go to `listener`.
    pub(crate) fn subscribe<M: Send>(
        &self,
        handle: &Handle<'a, DestroyCq, M>,
        listener: Arc<dyn Listener + 'a>,
    ) -> Result<Subscription<'a>> {
        Routes::add(&self.listeners, handle.destroy.cq_idx, listener, || {
            handle.abandon("CQ number")
        })
    }
}

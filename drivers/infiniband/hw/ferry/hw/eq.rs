// SPDX-License-Identifier: GPL-2.0

//! Event queues (EQs), through which the device tells the driver which armed CQs have new CQEs.
//!
//! Each completion vector has one EQ and one MSI-X interrupt.
//!
//! A `Handle<D, M>` owns an object in the device, the admin command `D` that destroys the object,
//! and the memory `M` that the object uses.

use super::{
    features::Features,
    handle::{Create, Handle},
    hardware::{Hardware, ResetListener},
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

/// Receives the events of one CQ. Neither method may sleep.
pub(crate) trait CqListener: Send + Sync {
    /// The CQ was armed, and has a new CQE.
    fn handle_event(&self);

    /// The device has been reset, and so will never complete the CQ's outstanding WRs.
    fn handle_reset(&self) {}
}

/// The listeners of an EQ's CQs, by CQ number.
type Listeners<'a> = Routes<CqId, Arc<dyn CqListener + 'a>>;
/// Keeps a CQ's listener in its EQ's table, until the subscription is dropped.
pub(crate) type Subscription<'a> = Route<CqId, Arc<dyn CqListener + 'a>>;

impl ResetListener for Listeners<'_> {
    fn handle_reset(&self) {
        self.with_each(|listener| listener.handle_reset());
    }
}

/// The EQ of one completion vector.
#[pin_data]
pub(crate) struct EventQueue<'a> {
    /// The EQ in the device, and its ring.
    handle: Handle<'a, DestroyEq, Dma>,
    #[pin]
    cursor: SpinLockIrq<Cursor>,
    pub(crate) listeners: Arc<Listeners<'a>>,
}

impl Create for CreateEq {
    type Destroy = DestroyEq;

    fn destroy_command(&self, &eqn: &EqId) -> DestroyEq {
        DestroyEq { eqn }
    }
}

impl<'a> EventQueue<'a> {
    /// Creates an EQ that interrupts on the MSI-X `vector`, once it has been armed.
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
        let (handle, _eqn) = Handle::create(hardware, &command, ring)?;
        let queue = pin_init!(Self {
            handle,
            cursor <- new_spinlock_irq!(cursor),
            listeners,
        });
        Arc::pin_init(queue, GFP_KERNEL)
    }

    /// Returns the EQ's number in the device.
    pub(crate) fn id(&self) -> EqId {
        // The handle keeps the number inside the command that will destroy the EQ.
        self.handle.destroy.eqn
    }

    /// Asks for an interrupt at the next event.
    pub(crate) fn arm(&self) {
        let doorbell = regs::EQ_DB_EQN.put(self.id().0) | regs::EQ_DB_ARM;
        self.handle.hardware.registers.write(regs::EQ_DB, doorbell);
    }

    /// Passes each new event to the listener of its CQ, and arms the EQ again.
    pub(super) fn handle_interrupt(&self) {
        let Ok(ring) = self.handle.memory() else {
            return;
        };
        ring.drain(&mut self.cursor.lock(), |eqe: Eqe| self.dispatch(&eqe));
        self.arm();
    }

    /// Passes one entry of the EQ to the listener of the CQ that the entry names.
    fn dispatch(&self, eqe: &Eqe) {
        let event_type = Eqe::EVENT_TYPE.get(eqe.common);
        if event_type == Eqe::EVENT_TYPE_COMPLETION {
            self.listeners
                .with(eqe.cqn, |listener| listener.handle_event());
        } else {
            let hardware = &self.handle.hardware;
            warn_ratelimited!(hardware, "ignored an event of kind {}\n", event_type);
        }
    }

    /// Sends the events of `cq` to `listener`, until the returned subscription is dropped.
    ///
    /// This fails if the device has given `cq` the number of another CQ that still exists.
    pub(crate) fn subscribe<M: Send>(
        &self,
        cq: &Handle<'a, DestroyCq, M>,
        listener: Arc<dyn CqListener + 'a>,
    ) -> Result<Subscription<'a>> {
        Routes::add(&self.listeners, cq.destroy.cq_idx, listener, || {
            cq.reject_number("CQ number")
        })
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Completion counters, which let a process count its completions without polling a CQ
//! (`ibv_create_comp_cntr()`).
//!
//! A completion counter has two entries, one for successes and one for errors. Each entry is one of
//! the device's *event counters*, whose value the device writes to the process's memory.
//!
//! A `Handle<D, M>` owns an object in the device, the admin command `D` that destroys the object,
//! and the memory `M` that the object uses. `Handle::live` returns that command, which holds the
//! object's number, unless the object may have been destroyed.

use super::{
    qp::Qp,
    Efa, //
};
use crate::hw::{
    handle::{
        Create,
        Handle, //
    },
    hardware::{
        ObjectId,
        ParentIds, //
    }, //
};
use ferry_abi::{
    admin::{
        AttachEventCounter,
        CounterAttachment,
        CounterEvent,
        CounterId,
        CounterModifyOp,
        CreateEventCounter,
        DeallocUar,
        DestroyEventCounter,
        DetachEventCounter,
        ModifyEventCounter,
        UarId, //
    },
    user,
    Split64, //
};
use kernel::prelude::*;
use rdma::{
    comp_cntr::{
        AttachOp,
        AttachOps,
        Caps,
        Entry,
        ModifyOp,
        PerEntry, //
    },
    Umem,
    User,
    UserBuffer, //
};

/// The size and the alignment of an event counter's value in memory.
const VALUE_SIZE: usize = size_of::<u64>();
const EVENT_COUNTERS_PER_COMP_CNTR: u32 = 2;

/// Each operation that can be counted, with the device's events for its successes and its errors.
///
/// The device has no events for the errors of a peer's operations.
const EVENTS: [(AttachOp, CounterEvent, Option<CounterEvent>); 6] = {
    use CounterEvent::*;
    [
        (AttachOp::Send, SendComp, Some(SendCompErr)),
        (AttachOp::Recv, RecvComp, Some(RecvCompErr)),
        (AttachOp::RdmaRead, ReadComp, Some(ReadCompErr)),
        (AttachOp::RdmaWrite, WriteComp, Some(WriteCompErr)),
        (AttachOp::RemoteRdmaRead, RemoteReadComp, None),
        (AttachOp::RemoteRdmaWrite, RemoteWriteComp, None),
    ]
};

/// Returns the set of the device's events that `entry` has to count for `ops`.
fn event_mask(ops: AttachOps, entry: Entry) -> u32 {
    let mut mask = 0;
    for (op, success_event, error_event) in EVENTS {
        if !ops.contains(op) {
            continue;
        }
        mask |= match entry {
            Entry::Comp => success_event.bit(),
            Entry::Err => error_event.map_or(0, CounterEvent::bit),
        };
    }
    mask
}

/// An event counter, with the pinned memory that holds its value.
type EventCounter<'a> = Handle<'a, DestroyEventCounter, Umem>;

/// A completion counter.
pub(crate) struct CompCntr<'a> {
    comp: EventCounter<'a>,
    err: EventCounter<'a>,
}

impl Create for CreateEventCounter {
    type Destroy = DestroyEventCounter;

    fn destroy_command(&self, &cntr_handle: &CounterId) -> DestroyEventCounter {
        DestroyEventCounter { cntr_handle }
    }

    /// Lists the objects that must outlive this one, each named by the command that destroys it.
    fn parents(&self) -> ParentIds {
        ObjectId::list([ObjectId::of(&DeallocUar { uar: self.uar })])
    }
}

/// Creates an event counter whose value is kept in `buffer`, for the process that has the user
/// access region `uar`.
fn create_event_counter<'a>(
    efa: &Efa<'a>,
    buffer: UserBuffer<'_>,
    uar: UarId,
) -> Result<EventCounter<'a>> {
    let umem = buffer.pin(VALUE_SIZE)?;
    let address = umem.start_dma_addr();
    // An aligned value lies within one page, so one DMA address is enough.
    if address % VALUE_SIZE as u64 != 0 {
        return Err(EINVAL);
    }
    let command = CreateEventCounter {
        uar,
        reserved: 0,
        paddr: Split64::new(address),
    };
    let (handle, _) = Handle::create(&efa.hardware, &command, umem)?;
    Ok(handle)
}

impl<'a> CompCntr<'a> {
    fn new(efa: &Efa<'a>, buffers: PerEntry<UserBuffer<'_>>, uar: UarId) -> Result<Self> {
        Ok(Self {
            comp: create_event_counter(efa, buffers.comp, uar)?,
            err: create_event_counter(efa, buffers.err, uar)?,
        })
    }

    /// Returns the number of the event counter for `entry`.
    fn id(&self, entry: Entry) -> Result<CounterId> {
        let event_counter = match entry {
            Entry::Comp => &self.comp,
            Entry::Err => &self.err,
        };
        Ok(event_counter.live()?.cntr_handle)
    }

    /// Returns the arguments of the commands that attach `entry` to `qp` and detach it.
    fn attachment(&self, entry: Entry, qp: &Qp<'a>, ops: AttachOps) -> Result<CounterAttachment> {
        Ok(CounterAttachment {
            cntr_handle: self.id(entry)?,
            qp_handle: qp.id()?,
            events: event_mask(ops, entry),
            ..Default::default()
        })
    }
}

/// Returns the limits of the device's completion counters.
pub(super) fn caps(efa: &Efa<'_>) -> Caps {
    let limits = &efa.features.more_queues;
    let mut caps = Caps {
        max_counters: limits.max_event_counters / EVENT_COUNTERS_PER_COMP_CNTR,
        max_value: limits.event_counter_max_val,
        ..Default::default()
    };
    for (op, ..) in EVENTS {
        let needed_events = event_mask(op.into(), Entry::Comp) | event_mask(op.into(), Entry::Err);
        if needed_events & !limits.supported_event_counter_qp_events == 0 {
            caps.supported_qp_attach_ops |= op;
        }
    }
    caps
}

impl<'a> rdma::CompCntrOperations for Efa<'a> {
    const BUFFER_ATTR_IDS: PerEntry<u16> = PerEntry {
        comp: user::COMP_CNTR_BUFFER_ATTRS[0],
        err: user::COMP_CNTR_BUFFER_ATTRS[1],
    };

    type CompCntr = CompCntr<'a>;

    fn create_comp_cntr(
        &self,
        buffers: PerEntry<UserBuffer<'_>>,
        user: &mut User<'_, Self>,
    ) -> impl PinInit<CompCntr<'a>, Error> {
        CompCntr::new(self, buffers, user.context().uar())
    }

    fn qp_attach_comp_cntr(&self, qp: &Qp<'a>, counter: &CompCntr<'a>, ops: AttachOps) -> Result {
        let comp = counter.attachment(Entry::Comp, qp, ops)?;
        let err = counter.attachment(Entry::Err, qp, ops)?;
        self.hardware
            .run(&AttachEventCounter { attachment: comp })?;
        let result = self.hardware.run(&AttachEventCounter { attachment: err });
        if result.is_err() {
            // Undo the first attach. If the detach fails too, the event counter of successes stays
            // attached, and the device refuses to destroy it. The driver then keeps its memory
            // pinned until a later destroy succeeds, or the device is reset.
            let _ = self.hardware.run(&DetachEventCounter { attachment: comp });
        }
        result
    }

    fn modify_comp_cntr(
        &self,
        counter: &CompCntr<'a>,
        entry: Entry,
        op: ModifyOp,
        value: u64,
    ) -> Result {
        let operation = match op {
            ModifyOp::Set => CounterModifyOp::Set,
            ModifyOp::Inc => CounterModifyOp::Add,
        };
        self.hardware.run(&ModifyEventCounter {
            cntr_handle: counter.id(entry)?,
            operation: operation as u8,
            reserved: [0; 7],
            value: Split64::new(value),
        })
    }

    fn try_destroy_comp_cntr(&self, counter: &CompCntr<'a>) -> Result {
        // Both event counters write to the process's memory, so both must be gone for a success. If
        // only the destroy of `err` fails, the completion counter is unusable, but the process can
        // repeat the destroy.
        counter.comp.try_destroy()?;
        counter.err.try_destroy()
    }
}

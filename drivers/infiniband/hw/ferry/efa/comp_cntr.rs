// SPDX-License-Identifier: GPL-2.0

//! Completion counters. Each is two of the device's event counters.

use super::{qp::Qp, Efa};
use crate::hw::{
    handle::{Create, Handle},
    hardware::{ObjectId, ParentIds}, //
};
use ferry_abi::{admin::*, user, Split64};
use kernel::prelude::*;
use rdma::{
    comp_cntr::{AttachOp, AttachOps, Caps, Entry, ModifyOp, PerEntry},
    Umem,
    User,
    UserBuffer, //
};

/// For each operation, the events of each [`Entry`]. A peer's failures are not counted.
const EVENTS: [(AttachOp, [u32; 2]); 6] = {
    use CounterEvent::*;
    [
        (AttachOp::Send, [SendComp.bit(), SendCompErr.bit()]),
        (AttachOp::Recv, [RecvComp.bit(), RecvCompErr.bit()]),
        (AttachOp::RdmaRead, [ReadComp.bit(), ReadCompErr.bit()]),
        (AttachOp::RdmaWrite, [WriteComp.bit(), WriteCompErr.bit()]),
        (AttachOp::RemoteRdmaRead, [RemoteReadComp.bit(), 0]),
        (AttachOp::RemoteRdmaWrite, [RemoteWriteComp.bit(), 0]),
    ]
};

type EventCounter<'a> = Handle<'a, DestroyEventCounter, Umem>;

/// An event counter for each [`Entry`].
pub(crate) struct CompletionCounter<'a>([EventCounter<'a>; 2]);

impl Create for CreateEventCounter {
    type Destroy = DestroyEventCounter;

    fn destroy_command(&self, &counter: &CounterId) -> DestroyEventCounter {
        DestroyEventCounter {
            cntr_handle: counter,
        }
    }

    fn parents(&self) -> ParentIds {
        ObjectId::list([ObjectId::of(&DeallocUar { uar: self.uar })])
    }
}

impl<'a> CompletionCounter<'a> {
    fn new(efa: &Efa<'a>, buffers: PerEntry<UserBuffer<'_>>, uar: UarId) -> Result<Self> {
        let create = |buffer: UserBuffer<'_>| {
            let memory = buffer.pin(size_of::<u64>())?;
            // An aligned word lies within one page.
            if memory.start_dma_addr() % size_of::<u64>() as u64 != 0 {
                return Err(EINVAL);
            }
            let command = CreateEventCounter {
                uar,
                reserved: 0,
                paddr: Split64::new(memory.start_dma_addr()),
            };
            Ok(Handle::create(&efa.hardware, &command, memory)?.0)
        };
        Ok(Self([create(buffers.comp)?, create(buffers.err)?]))
    }

    fn id(&self, entry: Entry) -> Result<CounterId> {
        Ok(self.0[entry as usize].live()?.cntr_handle)
    }
}

/// Returns the limits of the device's completion counters.
pub(super) fn caps(efa: &Efa<'_>) -> Caps {
    let device = &efa.features.more_queues;
    let mut limits = Caps {
        max_counters: device.max_event_counters / 2,
        max_value: device.event_counter_max_val,
        ..Default::default()
    };
    for (operation, [done, failed]) in EVENTS {
        if (done | failed) & !device.supported_event_counter_qp_events == 0 {
            limits.supported_qp_attach_ops |= operation;
        }
    }
    limits
}

impl<'a> rdma::CompCntrOperations for Efa<'a> {
    const BUFFER_ATTR_IDS: PerEntry<u16> = PerEntry {
        comp: user::COMP_CNTR_BUFFER_ATTRS[0],
        err: user::COMP_CNTR_BUFFER_ATTRS[1],
    };
    type CompCntr = CompletionCounter<'a>;

    fn create_comp_cntr(
        &self,
        buffers: PerEntry<UserBuffer<'_>>,
        user: &mut User<'_, Self>,
    ) -> impl PinInit<CompletionCounter<'a>, Error> {
        CompletionCounter::new(self, buffers, user.context().uar())
    }

    fn qp_attach_comp_cntr(
        &self,
        qp: &Qp<'a>,
        counter: &CompletionCounter<'a>,
        operations: AttachOps,
    ) -> Result {
        let of = |entry| {
            let wanted = EVENTS.iter().filter(|row| operations.contains(row.0));
            Ok::<_, Error>(CounterAttachment {
                cntr_handle: counter.id(entry)?,
                qp_handle: qp.id()?,
                events: wanted.map(|row| row.1[entry as usize]).sum(),
                ..Default::default()
            })
        };
        let (attachment, errors) = (of(Entry::Comp)?, of(Entry::Err)?);
        self.hardware.run(&AttachEventCounter { attachment })?;
        let second = self
            .hardware
            .run(&AttachEventCounter { attachment: errors });
        // If this fails too, the device keeps the counter in use, and so it is parked at its end.
        second.inspect_err(|_| _ = self.hardware.run(&DetachEventCounter { attachment }))
    }

    fn modify_comp_cntr(
        &self,
        counter: &CompletionCounter<'a>,
        entry: Entry,
        change: ModifyOp,
        value: u64,
    ) -> Result {
        self.hardware.run(&ModifyEventCounter {
            cntr_handle: counter.id(entry)?,
            operation: match change {
                ModifyOp::Set => CounterModifyOp::Set,
                ModifyOp::Inc => CounterModifyOp::Add,
            } as u8,
            reserved: [0; 7],
            value: Split64::new(value),
        })
    }

    /// Each half has a word of the process's memory, so both must be gone before this succeeds. If
    /// only the second is refused, the counter is of no more use, but can be destroyed again.
    fn try_destroy_comp_cntr(&self, counter: &CompletionCounter<'a>) -> Result {
        counter.0.iter().try_for_each(Handle::try_destroy)
    }
}

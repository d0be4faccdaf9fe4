// SPDX-License-Identifier: GPL-2.0

//! Completion counters. Each is two of the device's event counters.

use super::{qp::Qp, Efa};
use crate::hw::{
    handle::{Create, Handle},
    hardware::{Name, Names}, //
};
use ferry_abi::{admin::*, user, Split64};
use kernel::prelude::*;
use rdma::{
    comp_cntr::{Change, CompletionCounters, Entry, Limits, Operation, OperationSet},
    Umem,
    User,
    UserBuffer, //
};

/// For each operation, the events of each [`Entry`]. A peer's failures are not counted.
const EVENTS: [(Operation, [u32; 2]); 6] = {
    use CounterEvent::*;
    [
        (Operation::Send, [SendComp.bit(), SendCompErr.bit()]),
        (Operation::Recv, [RecvComp.bit(), RecvCompErr.bit()]),
        (Operation::Read, [ReadComp.bit(), ReadCompErr.bit()]),
        (Operation::Write, [WriteComp.bit(), WriteCompErr.bit()]),
        (Operation::RemoteRead, [RemoteReadComp.bit(), 0]),
        (Operation::RemoteWrite, [RemoteWriteComp.bit(), 0]),
    ]
};

type EventCounter<'a> = Handle<'a, DestroyEventCounter, Umem>;

/// An event counter for each [`Entry`].
pub(crate) struct CompletionCounter<'a>([EventCounter<'a>; 2]);

impl Create for CreateEventCounter {
    type Destroy = DestroyEventCounter;

    fn undo(&self, &counter: &CounterId) -> DestroyEventCounter {
        DestroyEventCounter {
            cntr_handle: counter,
        }
    }

    fn parents(&self) -> Names {
        Name::list([Name::of(&DeallocUar { uar: self.uar })])
    }
}

impl<'a> CompletionCounter<'a> {
    fn new(efa: &Efa<'a>, buffers: [UserBuffer<'_>; 2], uar: UarId) -> Result<Self> {
        let create = |buffer: UserBuffer<'_>| {
            let memory = buffer.pin(size_of::<u64>())?;
            // An aligned word lies within one page.
            if memory.start() % size_of::<u64>() as u64 != 0 {
                return Err(EINVAL);
            }
            let command = CreateEventCounter {
                uar,
                reserved: 0,
                paddr: Split64::new(memory.start()),
            };
            Ok(Handle::create(&efa.hardware, &command, memory)?.0)
        };
        let [completions, errors] = buffers;
        Ok(Self([create(completions)?, create(errors)?]))
    }

    fn id(&self, entry: Entry) -> Result<CounterId> {
        Ok(self.0[entry as usize].live()?.cntr_handle)
    }
}

impl<'a> CompletionCounters for Efa<'a> {
    const BUFFERS: [u16; 2] = user::COMP_CNTR_BUFFER_ATTRS;
    type Counter = CompletionCounter<'a>;

    fn counter_limits(&self) -> Limits {
        let device = &self.features.more_queues;
        let mut limits = Limits::default();
        limits.max_counters = device.max_event_counters / 2;
        limits.max_value = device.event_counter_max_val;
        for (operation, [done, failed]) in EVENTS {
            if (done | failed) & !device.supported_event_counter_qp_events == 0 {
                limits.operations |= operation;
            }
        }
        limits
    }

    fn create_counter(
        &self,
        buffers: [UserBuffer<'_>; 2],
        user: &mut User<'_, Self>,
    ) -> impl PinInit<CompletionCounter<'a>, Error> {
        CompletionCounter::new(self, buffers, user.context().uar())
    }

    fn attach_counter(
        &self,
        counter: &CompletionCounter<'a>,
        qp: &Qp<'a>,
        operations: OperationSet,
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
        let (attachment, errors) = (of(Entry::Completions)?, of(Entry::Errors)?);
        self.hardware.run(&AttachEventCounter { attachment })?;
        let second = self
            .hardware
            .run(&AttachEventCounter { attachment: errors });
        // If this fails too, the device keeps the counter in use, and so it is parked at its end.
        second.inspect_err(|_| _ = self.hardware.run(&DetachEventCounter { attachment }))
    }

    fn modify_counter(
        &self,
        counter: &CompletionCounter<'a>,
        entry: Entry,
        change: Change,
        value: u64,
    ) -> Result {
        self.hardware.run(&ModifyEventCounter {
            cntr_handle: counter.id(entry)?,
            operation: match change {
                Change::Set => CounterModifyOp::Set,
                Change::Add => CounterModifyOp::Add,
            } as u8,
            reserved: [0; 7],
            value: Split64::new(value),
        })
    }

    /// Each half has a word of the process's memory, so both must be gone before this succeeds. If
    /// only the second is refused, the counter is of no more use, but can be destroyed again.
    fn try_destroy_counter(&self, counter: &CompletionCounter<'a>) -> Result {
        counter.0.iter().try_for_each(Handle::try_destroy)
    }
}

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
        (Operation::Send, [Sent.bit(), SendFailed.bit()]),
        (Operation::Recv, [Received.bit(), ReceiveFailed.bit()]),
        (Operation::Read, [Read.bit(), ReadFailed.bit()]),
        (Operation::Write, [Written.bit(), WriteFailed.bit()]),
        (Operation::RemoteRead, [ReadServed.bit(), 0]),
        (Operation::RemoteWrite, [WriteServed.bit(), 0]),
    ]
};

type EventCounter<'a> = Handle<'a, DestroyCounter, Umem>;

/// An event counter for each [`Entry`].
pub(crate) struct CompletionCounter<'a>([EventCounter<'a>; 2]);

impl Create for CreateCounter {
    type Destroy = DestroyCounter;

    fn undo(&self, &counter: &CounterId) -> DestroyCounter {
        DestroyCounter { counter }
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
            let command = CreateCounter {
                uar,
                reserved: 0,
                address: Split64::new(memory.start()),
            };
            Ok(Handle::create(&efa.hardware, &command, memory)?.0)
        };
        let [completions, errors] = buffers;
        Ok(Self([create(completions)?, create(errors)?]))
    }

    fn id(&self, entry: Entry) -> Result<CounterId> {
        Ok(self.0[entry as usize].live()?.counter)
    }
}

impl<'a> CompletionCounters for Efa<'a> {
    const BUFFERS: [u16; 2] = user::COUNTER_BUFFERS;
    type Counter = CompletionCounter<'a>;

    fn counter_limits(&self) -> Limits {
        let device = &self.features.more_queues;
        let mut limits = Limits::default();
        limits.max_counters = device.max_counters / 2;
        limits.max_value = device.max_count;
        for (operation, [done, failed]) in EVENTS {
            if (done | failed) & !device.counter_events == 0 {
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
            Ok::<_, Error>(Attachment {
                counter: counter.id(entry)?,
                qp: qp.id()?,
                events: wanted.map(|row| row.1[entry as usize]).sum(),
                ..Default::default()
            })
        };
        let (attachment, errors) = (of(Entry::Completions)?, of(Entry::Errors)?);
        self.hardware.run(&AttachCounter { attachment })?;
        let second = self.hardware.run(&AttachCounter { attachment: errors });
        // If this fails too, the device keeps the counter in use, and so it is parked at its end.
        second.inspect_err(|_| _ = self.hardware.run(&DetachCounter { attachment }))
    }

    fn modify_counter(
        &self,
        counter: &CompletionCounter<'a>,
        entry: Entry,
        change: Change,
        value: u64,
    ) -> Result {
        self.hardware.run(&ModifyCounter {
            counter: counter.id(entry)?,
            change: match change {
                Change::Set => CounterChange::Set,
                Change::Add => CounterChange::Add,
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

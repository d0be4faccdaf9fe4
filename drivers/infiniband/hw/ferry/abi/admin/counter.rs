// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! EFA's admin commands for event counters, which verbs call completion counters.
//!
//! An event counter is a 64-bit word in system RAM, in which the device counts chosen events of
//! the QPs that the counter is attached to.
//!
//! `commands!` pairs each command with the type of its reply. In `Name[8]`, the number is the
//! structure's size in bytes.
//!
//! C header: [`efa_admin_cmds_defs.h`](srctree/drivers/infiniband/hw/efa/efa_admin_cmds_defs.h)

use super::{Command, CounterId, Opcode, QpHandle, UarId};
use crate::Split64;

commands! {
    CreateEventCounter -> CounterId,
    DestroyEventCounter -> (),
    AttachEventCounter -> (),
    DetachEventCounter -> (),
    ModifyEventCounter -> (),
}

codes! {
    /// An event that can be counted: the successful or failed completion of an operation. The value
    /// is the number of its bit in [`CounterAttachment::events`].
    CounterEvent(u8) {
        SendComp = 0,
        SendCompErr = 1,
        RecvComp = 2,
        RecvCompErr = 3,
        ReadComp = 4,
        ReadCompErr = 5,
        WriteComp = 6,
        WriteCompErr = 7,
        /// A peer's RDMA read has completed.
        RemoteReadComp = 8,
        /// A peer's RDMA write has completed.
        RemoteWriteComp = 9,
    }

    /// What [`ModifyEventCounter`] does with its value: `enum efa_admin_event_counter_modify_ops`.
    CounterModifyOp(u8) {
        Set = 0,
        Add = 1,
    }
}

impl CounterEvent {
    /// The set of all events.
    pub const ALL_BITS: u32 = (1 << Self::ALL.len()) - 1;

    /// Returns the event's bit in a set of events.
    pub const fn bit(self) -> u32 {
        1 << self as u8
    }
}

layout! {
    /// Creates an event counter.
    CreateEventCounter[12] {
        /// The user access region (UAR) of the process that owns the counter.
        uar: UarId,
        reserved: u16,
        /// The DMA address of the aligned 64-bit word to which the device writes the count.
        paddr: Split64,
    }

    /// Destroys an event counter.
    DestroyEventCounter[4] {
        cntr_handle: CounterId,
    }

    /// A counter, a QP and the events of that QP to count:
    /// `struct efa_admin_attach_detach_event_counter_cmd`.
    CounterAttachment[16] {
        cntr_handle: CounterId,
        /// 0, for a QP's events, is the only type.
        attach_type: u8,
        reserved: [u8; 3],
        qp_handle: QpHandle,
        /// A set of [`CounterEvent`]s.
        events: u32,
    }

    /// Starts counting a QP's events, until the counter is detached or the QP is destroyed.
    AttachEventCounter[16] {
        attachment: CounterAttachment,
    }

    /// Stops counting a QP's events.
    DetachEventCounter[16] {
        attachment: CounterAttachment,
    }

    /// Sets a counter's value, or adds to it.
    ModifyEventCounter[20] {
        cntr_handle: CounterId,
        /// A [`CounterModifyOp`].
        operation: u8,
        reserved: [u8; 7],
        value: Split64,
    }
}

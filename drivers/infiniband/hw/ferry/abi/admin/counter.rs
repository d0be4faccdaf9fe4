// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Event counters: words in memory that the device counts a queue pair's events in.
//!
//! The layouts follow `drivers/infiniband/hw/efa/efa_admin_cmds_defs.h`.

use super::{Command, CounterId, Opcode, QpHandle, UarId};
use crate::Split64;

commands! {
    CreateCounter -> CounterId,
    DestroyCounter -> (),
    AttachCounter -> (),
    DetachCounter -> (),
    ModifyCounter -> (),
}

codes! {
    /// What can be counted.
    CounterEvent(u8) {
        Sent = 0,
        SendFailed = 1,
        Received = 2,
        ReceiveFailed = 3,
        Read = 4,
        ReadFailed = 5,
        Written = 6,
        WriteFailed = 7,
        /// A peer's read has ended.
        ReadServed = 8,
        /// A peer's write has ended.
        WriteServed = 9,
    }

    /// What [`ModifyCounter`] does with its value.
    CounterChange(u8) {
        Set = 0,
        Add = 1,
    }
}

impl CounterEvent {
    /// The bits of all events.
    pub const ALL_BITS: u32 = (1 << Self::ALL.len()) - 1;

    /// The event's bit in a set.
    pub const fn bit(self) -> u32 {
        1 << self as u8
    }
}

layout! {
    /// Makes a counter, whose value the device writes to an aligned 64-bit word.
    CreateCounter[12] {
        uar: UarId,
        reserved: u16,
        address: Split64,
    }

    /// Destroys a counter.
    DestroyCounter[4] {
        counter: CounterId,
    }

    /// Ties some events of a queue pair to a counter.
    Attachment[16] {
        counter: CounterId,
        /// 0, for a queue pair's events.
        kind: u8,
        reserved: [u8; 3],
        qp: QpHandle,
        /// Bits of [`CounterEvent`].
        events: u32,
    }

    /// Starts counting. That ends with the queue pair, at the latest.
    AttachCounter[16] {
        attachment: Attachment,
    }

    /// Undoes an [`AttachCounter`].
    DetachCounter[16] {
        attachment: Attachment,
    }

    /// Changes a counter's value.
    ModifyCounter[20] {
        counter: CounterId,
        /// A [`CounterChange`].
        change: u8,
        reserved: [u8; 7],
        value: Split64,
    }
}

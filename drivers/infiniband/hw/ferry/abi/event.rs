// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What the device reports on its own: asynchronous events and completion events.
//!
//! The layouts follow `efa_admin_defs.h` and `efa_admin_cmds_defs.h` in
//! `drivers/infiniband/hw/efa`.

use crate::{admin::CqId, ring::Phased, Field};

codes! {
    /// The kind of an [`AsyncEvent`].
    Group(u16) {
        Fatal = 1,
        Warning = 2,
        Notification = 3,
        KeepAlive = 4,
        /// This and the rest are the [RoCE device's](crate::roce::event).
        Object = 5,
        PageFault = 6,
        /// The syndrome is 1 if the link is up. Enabling the group raises one.
        Port = 7,
    }
}

impl Group {
    /// The bits of all of EFA's groups.
    pub const ALL_BITS: u32 = 0x1e;

    /// The group's bit in a set of groups.
    pub const fn bit(self) -> u32 {
        1 << self as u16
    }
}

layout! {
    /// An entry of the asynchronous event queue.
    AsyncEvent[64] {
        group: u16,
        syndrome: u16,
        phase: u8,
        reserved: [u8; 3],
        timestamp: u64,
        data: [u32; 12],
    }

    /// An entry of an event queue.
    Event[16] {
        /// The phase and [`Event::KIND`].
        control: u32,
        reserved: u32,
        cq: CqId,
        reserved2: [u16; 3],
    }
}

impl Event {
    /// What happened.
    pub const KIND: Field = Field::new(8, 1);
    /// The only kind: an armed completion queue has a new entry.
    pub const COMPLETION: u32 = 0;
}

impl Phased for AsyncEvent {
    const PHASE_BYTE: usize = 4;
}

impl Phased for Event {
    const PHASE_BYTE: usize = 0;
}

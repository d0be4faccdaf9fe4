// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What the device reports without being asked: asynchronous events, on the asynchronous event
//! notification queue (AENQ), and completion events, on event queues (EQs).
//!
//! In `Name[8]`, the number is the structure's size in bytes.
//!
//! C headers: [`efa_admin_defs.h`](srctree/drivers/infiniband/hw/efa/efa_admin_defs.h) and
//! [`efa_admin_cmds_defs.h`](srctree/drivers/infiniband/hw/efa/efa_admin_cmds_defs.h)

use crate::{admin::CqId, ring::Phased, Field};
use core::mem::offset_of;

codes! {
    /// The kind of an asynchronous event: `enum efa_admin_aenq_group`, and from 5 on the groups of
    /// the [RoCE device](crate::roce::event).
    AenqGroup(u16) {
        FatalError = 1,
        Warning = 2,
        Notification = 3,
        KeepAlive = 4,
        /// An event of a CQ, a QP or an SRQ.
        Object = 5,
        /// A WR or a peer's request needs a page of an on-demand paging MR.
        PageFault = 6,
        /// The port's link has changed. [`AenqEntry::syndrome`] is 1 if the link is up, and 0 if it
        /// is down. Enabling this group raises an event with the present state.
        Port = 7,
    }
}

impl AenqGroup {
    /// The set of all the groups that EFA has.
    pub const EFA_GROUPS: u32 = Self::FatalError.bit()
        | Self::Warning.bit()
        | Self::Notification.bit()
        | Self::KeepAlive.bit();

    /// Returns the group's bit in a set of groups.
    pub const fn bit(self) -> u32 {
        1 << self as u16
    }
}

layout! {
    /// An asynchronous event: `struct efa_admin_aenq_entry`.
    AenqEntry[64] {
        /// An [`AenqGroup`].
        group: u16,
        /// Which event of the group this is.
        syndrome: u16,
        /// Bit 0 is the [phase bit](crate::ring::Cursor).
        phase: u8,
        reserved: [u8; 3],
        timestamp: u64,
        /// Details whose layout depends on the group, such as the number of a QP.
        data: [u32; 12],
    }

    /// An entry of an EQ: `struct efa_admin_eqe`.
    Eqe[16] {
        /// The [phase bit](crate::ring::Cursor) in bit 0, and [`Eqe::EVENT_TYPE`].
        common: u32,
        reserved: u32,
        cqn: CqId,
        reserved2: [u16; 3],
    }
}

impl Eqe {
    /// The type of the event.
    pub const EVENT_TYPE: Field = Field::new(8, 1);
    /// The only type of event: an armed CQ has a new CQE.
    pub const EVENT_TYPE_COMPLETION: u32 = 0;
}

impl Phased for AenqEntry {
    const PHASE_BYTE: usize = offset_of!(Self, phase);
}

impl Phased for Eqe {
    const PHASE_BYTE: usize = offset_of!(Self, common);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The admin queue, through which the driver creates, modifies and destroys the device's objects.
//!
//! The driver writes an [`AqEntry`] that holds a [`Command`] to the admin queue (AQ), and the
//! device answers with an [`AcqEntry`] on the admin completion queue (ACQ).
//!
//! C headers: [`efa_admin_defs.h`](srctree/drivers/infiniband/hw/efa/efa_admin_defs.h) and
//! [`efa_admin_cmds_defs.h`](srctree/drivers/infiniband/hw/efa/efa_admin_cmds_defs.h)

mod command;
mod counter;
mod entry;
mod feature;
mod stats;

pub use command::*;
pub use counter::*;
pub use entry::*;
pub use feature::*;
pub use stats::*;

use crate::{Field, Split64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The payload of an admin command. The payload's Rust type determines the opcode and the type of
/// the reply.
pub trait Command: FromBytes + IntoBytes + Immutable + core::fmt::Debug {
    /// The opcode that is sent with this payload.
    const OPCODE: Opcode;
    /// The payload of a successful completion.
    type Reply: FromBytes + IntoBytes + Immutable + core::fmt::Debug;
}

codes! {
    /// The opcode of an admin command: `enum efa_admin_aq_opcode`, and from 128 on the opcodes of
    /// the [RoCE device](crate::roce::admin).
    Opcode(u8) {
        CreateQp = 1,
        ModifyQp = 2,
        QueryQp = 3,
        DestroyQp = 4,
        CreateAh = 5,
        DestroyAh = 6,
        RegMr = 7,
        DeregMr = 8,
        CreateCq = 9,
        DestroyCq = 10,
        GetFeature = 11,
        SetFeature = 12,
        GetStats = 13,
        AllocPd = 14,
        DeallocPd = 15,
        AllocUar = 16,
        DeallocUar = 17,
        CreateEq = 18,
        DestroyEq = 19,
        AllocMr = 20,
        CreateEventCounter = 25,
        DestroyEventCounter = 26,
        AttachEventCounter = 27,
        ModifyEventCounter = 28,
        DetachEventCounter = 29,
        SetGid = 128,
        ResizeCq = 129,
        CreateSrq = 130,
        ModifySrq = 131,
        QuerySrq = 132,
        DestroySrq = 133,
        AllocXrcd = 134,
        DeallocXrcd = 135,
        AllocMw = 136,
        DeallocMw = 137,
        AttachMcast = 138,
        DetachMcast = 139,
        MapPages = 140,
        UnmapPages = 141,
        ResolveFault = 142,
        ModifyMr = 143,
        SetMtu = 145,
        GetPortStats = 147,
        ModerateCq = 148,
    }

    /// The result of an admin command: `enum efa_admin_aq_completion_status`.
    Status(u8) {
        Success = 0,
        ResourceAllocationFailure = 1,
        BadOpcode = 2,
        UnsupportedOpcode = 3,
        MalformedRequest = 4,
        IllegalParameter = 5,
        UnknownError = 6,
        ResourceBusy = 7,
    }
}

ids! {
    /// The number of a protection domain (PD).
    PdId(u16);
    /// The number of a user access region (UAR): the pages of the device's BARs that one process
    /// may map.
    UarId(u16);
    /// The number of an address handle (AH).
    AhId(u16);
    /// The number of a completion queue (CQ).
    CqId(u16);
    /// The number of an event queue (EQ), on which armed CQs report new completions.
    EqId(u16);
    /// The handle by which admin commands refer to a QP. On the RoCE device it is the QP's number.
    QpHandle(u32);
    /// The number by which peers and CQEs refer to an EFA QP.
    Qpn(u16);
    /// The handle of an event counter, in which the device counts completions of QPs.
    CounterId(u32);
    /// An lkey or an rkey.
    Key(u32);
}

impl AhId {
    /// In a receive CQE, this means that the receiver has no AH for the sender.
    pub const UNKNOWN: Self = Self(0xffff);
}

impl Key {
    /// The bits of an EFA key that identify the MR.
    pub const INDEX: Field = Field::new(19, 0);
    /// The bits of an EFA key that differ between successive registrations of the MR.
    pub const GENERATION: Field = Field::new(23, 20);
}

// The number in brackets is the structure's size in bytes.
layout! {
    /// A control buffer, which is system RAM that a command refers to:
    /// `struct efa_admin_ctrl_buff_info`.
    CtrlBuffInfo[12] {
        length: u32,
        /// A DMA address.
        address: Split64,
    }
}

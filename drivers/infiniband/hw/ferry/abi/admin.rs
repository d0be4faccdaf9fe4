// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The admin queue: commands, their replies, and the three formats that frame them.
//!
//! The layouts follow `efa_admin_defs.h` and `efa_admin_cmds_defs.h` in
//! `drivers/infiniband/hw/efa`.

mod command;
mod counter;
mod feature;
mod frame;
mod stats;

pub use command::*;
pub use counter::*;
pub use feature::*;
pub use frame::*;
pub use stats::*;

use crate::Split64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A command's payload. Its type fixes the opcode and the reply.
pub trait Command: FromBytes + IntoBytes + Immutable + core::fmt::Debug {
    /// The opcode.
    const OPCODE: Opcode;
    /// What a successful completion carries.
    type Reply: FromBytes + IntoBytes + Immutable + core::fmt::Debug;
}

codes! {
    /// What a command does.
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
        CreateCounter = 25,
        DestroyCounter = 26,
        AttachCounter = 27,
        ModifyCounter = 28,
        DetachCounter = 29,
        /// This and the rest are the RoCE device's.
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
        AttachGroup = 138,
        DetachGroup = 139,
        MapPages = 140,
        UnmapPages = 141,
        ResolveFault = 142,
        ModifyMr = 143,
        SetOptions = 144,
        SetMtu = 145,
        SetSource = 146,
        GetPortStats = 147,
        ModerateCq = 148,
    }

    /// How a command ended.
    Status(u8) {
        Success = 0,
        NoResources = 1,
        BadOpcode = 2,
        Unsupported = 3,
        Malformed = 4,
        IllegalParameter = 5,
        Unknown = 6,
        Busy = 7,
    }
}

ids! {
    /// A protection domain.
    PdId(u16);
    /// A user access region: the doorbell and descriptor pages of one process.
    UarId(u16);
    /// An address handle.
    AhId(u16);
    /// A completion queue.
    CqId(u16);
    /// An event queue.
    EqId(u16);
    /// A queue pair, as admin commands name it.
    QpHandle(u32);
    /// A queue pair, as the network and completions name it.
    Qpn(u16);
    /// An event counter.
    CounterId(u32);
    /// A memory region's key.
    Key(u32);
}

impl AhId {
    /// In a completion: the receiver has no address handle for the sender.
    pub const UNKNOWN: Self = Self(0xffff);
}

impl Key {
    /// Names the region.
    pub const INDEX: crate::Field = crate::Field::new(19, 0);
    /// Tells a region's registrations apart.
    pub const GENERATION: crate::Field = crate::Field::new(23, 20);
}

layout! {
    /// Memory that a command refers to.
    Buffer[12] {
        length: u32,
        address: Split64,
    }
}

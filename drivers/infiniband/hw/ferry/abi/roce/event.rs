// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The RoCE device's own asynchronous events.
//!
//! The layouts follow `Documentation/reference/roce-device.rst`.

use crate::{admin::Key, event::Group, Split64};

/// The bits of all the device's [groups](Group).
pub const GROUPS: u32 =
    Group::ALL_BITS | Group::Object.bit() | Group::PageFault.bit() | Group::Port.bit();

codes! {
    /// The syndrome in [`Group::Object`]. The first word of data is the object's number.
    ObjectEvent(u16) {
        /// A completion did not fit. The CQ takes no more.
        CqOverrun = 0,
        /// A QP has entered the error state with no completion that says why.
        QpFatal = 1,
        /// The same, because a peer's request was invalid.
        QpInvalidRequest = 2,
        /// The same, because a peer's request had no access.
        QpAccess = 3,
        /// A connected QP that is ready to receive has had its first request.
        QpEstablished = 4,
        QpDrained = 5,
        /// A QP in the error state takes no more receives from its shared queue.
        QpLastReceive = 6,
        SrqLimit = 7,
        /// The queue's ring makes no sense, and nothing more is taken from it.
        SrqFatal = 8,
    }
}

layout! {
    /// The data in [`Group::PageFault`]. A request waits until the driver answers.
    PageFault[48] {
        /// For the answer.
        token: u32,
        /// The region.
        key: Key,
        /// The first byte that is missing.
        address: Split64,
        /// How much the request needs from there on.
        length: u32,
        /// 1 if the device wants to write.
        write: u32,
        reserved: [u32; 6],
    }
}

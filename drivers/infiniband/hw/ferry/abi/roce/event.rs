// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The asynchronous events that only the RoCE device has. They arrive on the same queue as
//! [EFA's](crate::event).

use crate::{admin::Key, event::AenqGroup, Split64};

/// The set of all the groups of events that the RoCE device has.
pub const GROUPS: u32 = AenqGroup::EFA_GROUPS
    | AenqGroup::Object.bit()
    | AenqGroup::PageFault.bit()
    | AenqGroup::Port.bit();

codes! {
    /// The syndrome (the code within its group) of an event in [`AenqGroup::Object`], named as in
    /// `enum ib_event_type`. The first 32-bit word of the event's data is the number of the CQ, the
    /// QP or the SRQ.
    ObjectEvent(u16) {
        /// The CQ has overrun, and takes no more CQEs.
        CqErr = 0,
        /// The QP has entered the error state, and no CQE gives the reason.
        QpFatal = 1,
        /// The QP has entered the error state because a peer's request was invalid.
        QpReqErr = 2,
        /// The QP has entered the error state because a peer's request violated access rights.
        QpAccessErr = 3,
        /// Communication is established: a connected QP in RTR has received its first request.
        CommEst = 4,
        SqDrained = 5,
        /// The QP is in the error state, and takes no more WQEs from its SRQ.
        QpLastWqeReached = 6,
        SrqLimitReached = 7,
        /// The SRQ's ring is corrupt, and the device takes no more WQEs from it.
        SrqErr = 8,
    }
}

// The number in brackets is the structure's size in bytes.
layout! {
    /// The data of an event in [`AenqGroup::PageFault`]. The request that needs the page waits
    /// until the driver sends [`ResolveFault`](super::admin::ResolveFault).
    PageFault[48] {
        /// The device's number for the fault, which the driver's answer repeats.
        token: u32,
        /// The lkey of the on-demand paging MR.
        lkey: Key,
        /// The first byte that the device cannot access.
        iova: Split64,
        /// The number of bytes that the request needs from `iova` on.
        length: u32,
        /// 1 for a write access; see [`PageFault::is_write`].
        write: u32,
        reserved: [u32; 6],
    }
}

impl PageFault {
    /// Returns whether the device needs the pages to be writable.
    pub fn is_write(&self) -> bool {
        self.write != 0
    }
}

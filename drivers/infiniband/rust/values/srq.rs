// SPDX-License-Identifier: GPL-2.0

//! The attributes and events of shared receive queues (SRQs).
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

/// An SRQ's attributes: `struct ib_srq_attr`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attr {
    /// The largest number of outstanding WRs.
    pub max_wr: u32,
    /// The largest number of SGEs in a WR.
    pub max_sge: u32,
    /// The SRQ raises [`Event::LimitReached`] when it has fewer WRs than this. 0 turns that off.
    pub srq_limit: u32,
}

c_enum! {
    /// The events of `enum ib_event_type` that concern an SRQ.
    Event {
        /// The SRQ has fewer WRs than its `srq_limit`, which has been set to 0.
        LimitReached = ib_event_type_IB_EVENT_SRQ_LIMIT_REACHED,
        /// The SRQ has failed, and can no longer be used.
        Err = ib_event_type_IB_EVENT_SRQ_ERR,
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Every mistake that the checker (`ferry run --check`) finds in programs, with the text of its
//! report.

use super::finding::{Check, Mistake};

pub(super) static BUFFER_CHANGED: Mistake = Mistake {
    check: Check::BufferChanged,
    summary: "a buffer was written after it was posted, and before its completion",
    fix: "wait for the completion before writing to the buffer, or post it inline",
};

pub(super) static MR_IN_USE: Mistake = Mistake {
    check: Check::RegionInUse,
    summary: "an MR was deregistered while a send WR that uses it was outstanding",
    fix: "wait for the WR's completion first, or destroy its QP",
};

pub(super) static MR_IN_USE_BY_RECEIVE: Mistake = Mistake {
    check: Check::RegionInUse,
    summary: "an MR was deregistered while a receive WR that uses it was posted",
    fix: "destroy the QP first, or flush it and poll the receive's completion",
};

pub(super) static AH_IN_USE: Mistake = Mistake {
    check: Check::RegionInUse,
    summary: "an AH was destroyed while a WR that uses it was outstanding",
    fix: "wait for the WR's completion first, or destroy its QP",
};

/// A WR uses an MR whose pages the process no longer has. The guests find this mistake by
/// themselves too, so this item is public: the device server (`ferry device`) reports the guests'
/// cases with the same text.
pub static STALE_MR: Mistake = Mistake {
    check: Check::StaleRegion,
    summary: "a WR uses an MR whose memory has been unmapped or replaced",
    fix: "deregister an MR before its memory is freed, and register the new memory",
};

pub(super) static CQ_OVERRUN: Mistake = Mistake {
    check: Check::CqOverrun,
    summary: "a CQ got more completions than it holds",
    fix: "make the CQ as deep as all of its work queues together, or poll it sooner",
};

pub(super) static MISSING_FENCE: Mistake = Mistake {
    check: Check::MissingFence,
    summary: "a WR sends data that an earlier read or atomic of its QP has yet to deliver",
    fix: "post the WR with IBV_SEND_FENCE, or wait for the earlier WR's completion",
};

pub(super) static NO_FENCE_ON_SRD: Mistake = Mistake {
    check: Check::MissingFence,
    summary: "a WR sends data that an earlier read of its QP has yet to deliver",
    fix: "SRD has no fence, so wait for the read's completion",
};

pub(super) static WRITE_PASSES_READ: Mistake = Mistake {
    check: Check::DataRace,
    summary: "a write changes data that an earlier read of its QP has yet to read",
    fix: "post the write with IBV_SEND_FENCE, or wait for the read's completion",
};

pub(super) static WRITES_DIFFER: Mistake = Mistake {
    check: Check::DataRace,
    summary: "two unordered WRs write different data to the same bytes",
    fix: "wait for the completion of one WR before the other is posted",
};

pub(super) static WRITE_AND_READ: Mistake = Mistake {
    check: Check::DataRace,
    summary: "a WR writes bytes that another reads, and the two are unordered",
    fix: "wait for the completion of one WR before the other is posted",
};

pub(super) static MTU_MISMATCH: Mistake = Mistake {
    check: Check::PathMismatch,
    summary: "the ends of a connection have different MTUs",
    fix: "give both the same path_mtu, at most the smaller of the ports' active_mtu",
};

pub(super) static PSN_MISMATCH: Mistake = Mistake {
    check: Check::PathMismatch,
    summary: "the ends of a connection disagree on the first PSN",
    fix: "make each end's rq_psn the other's sq_psn",
};

pub(super) static PEER_MISMATCH: Mistake = Mistake {
    check: Check::PathMismatch,
    summary: "the ends of a connection are not connected to each other",
    fix: "give each end the other's QP number and GID, in dest_qp_num and dgid",
};

pub(super) static TOO_MANY_READS: Mistake = Mistake {
    check: Check::PathMismatch,
    summary: "a QP may have more reads and atomics in flight than its peer accepts",
    fix: "keep max_rd_atomic at or below the peer's max_dest_rd_atomic",
};

pub(crate) static WRONG_QKEY: Mistake = Mistake {
    check: Check::LostMessage,
    summary: "a datagram was dropped because its qkey is wrong",
    fix: "send with the qkey that the receiving QP was given",
};

pub(crate) static NO_RECEIVE: Mistake = Mistake {
    check: Check::LostMessage,
    summary: "a message was dropped because no receive was posted",
    fix: "post receives before the peer may send, and let it send no more than are posted",
};

pub(crate) static SHORT_RECEIVE: Mistake = Mistake {
    check: Check::LostMessage,
    summary: "a message was dropped because the receive is too short",
    fix: "post room for the longest message, and on UD 40 bytes more for the GRH",
};

pub(super) static QUEUE_STUCK: Mistake = Mistake {
    check: Check::QueueStuck,
    summary: "a send queue is full of unsignalled WRs, so nothing more can be posted",
    fix: "signal at least one in every max_send_wr WRs, and poll its completion",
};

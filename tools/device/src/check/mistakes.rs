// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The words for each mistake.

use super::finding::{Check, Mistake};

macro_rules! mistakes {
    ($($name:ident $check:ident $summary:literal $cure:literal;)*) => {$(
        #[doc = $summary]
        #[allow(unreachable_pub, reason = "only one is needed outside")]
        pub static $name: Mistake =
            Mistake { check: Check::$check, summary: $summary, cure: $cure };
    )*};
}

mistakes! {
    BUFFER_CHANGED BufferChanged
        "a buffer was written after it was posted, and before its completion"
        "wait for the completion before writing to the buffer, or post it inline";
    REGION_IN_USE RegionInUse
        "a region was deregistered while a request that names it was outstanding"
        "wait for the request's completion first, or destroy its QP";
    RECEIVE_IN_USE RegionInUse
        "a region was deregistered while a receive that names it was posted"
        "destroy the QP first, or flush it and poll the receive's completion";
    AH_IN_USE RegionInUse
        "an AH was destroyed while a request that names it was outstanding"
        "wait for the request's completion first, or destroy its QP";
    STALE_REGION StaleRegion
        "a request uses a region whose memory has been unmapped or replaced"
        "deregister a region before its memory is freed, and register the new memory";
    CQ_OVERRUN CqOverrun
        "a CQ got more completions than it holds"
        "make the CQ as deep as all queues that complete in it, or poll it sooner";
    MISSING_FENCE MissingFence
        "a request reads what an earlier read or atomic of its QP has yet to deliver"
        "post it with IBV_SEND_FENCE, or wait for the earlier request's completion";
    NO_FENCE_ON_SRD MissingFence
        "a request reads what an earlier read of its QP has yet to deliver"
        "SRD has no fence, so wait for the read's completion";
    WRITE_PASSES_READ DataRace
        "a request writes what an earlier read of its QP has yet to read"
        "post it with IBV_SEND_FENCE, or wait for the read's completion";
    WRITES_DIFFER DataRace
        "two requests with no order write different data to the same bytes"
        "wait for one's completion before the other is posted";
    WRITE_AND_READ DataRace
        "a request writes what another reads, and they have no order"
        "wait for one's completion before the other is posted";
    OTHER_MTU PathMismatch
        "the ends of a connection have different MTUs"
        "give both the same path_mtu, at most the smaller of the ports' active_mtu";
    OTHER_PSN PathMismatch
        "the ends of a connection disagree on the first PSN"
        "make each end's rq_psn the other's sq_psn";
    OTHER_PEER PathMismatch
        "the ends of a connection do not name each other"
        "give each end the other's QP number and GID";
    TOO_MANY_READS PathMismatch
        "a QP may have more reads and atomics in flight than its peer takes"
        "keep max_rd_atomic at or below the peer's max_dest_rd_atomic";
    WRONG_QKEY LostMessage
        "a datagram was dropped for its qkey"
        "send with the qkey that the receiving QP was given";
    NO_RECEIVE LostMessage
        "a message was dropped because no receive was posted"
        "post receives before the peer may send, and let it send no more than there are";
    SHORT_RECEIVE LostMessage
        "a message was dropped because the receive is too short"
        "post room for the longest message, and on UD for 40 bytes more";
    QUEUE_STUCK QueueStuck
        "a send queue is full of unsignalled requests, so nothing can be posted any more"
        "signal at least one in every max_send_wr requests, and poll its completion";
}

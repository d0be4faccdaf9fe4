// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What the driver exchanges with `libefa`, as `include/uapi/rdma/efa-abi.h` lays it out.
//!
//! A `key` is an offset to give to `mmap`, and an `offset` beside it is within that mapping.

use crate::admin::{AhId, CqId, PdId};

/// The version of these structures.
pub const VERSION: u32 = 1;
/// `RDMA_DRIVER_EFA`.
pub const DRIVER_ID: u32 = 17;

/// The bits of [`DeviceResponse::caps`].
pub mod caps {
    /// RDMA read.
    pub const RDMA_READ: u32 = 1 << 0;
    /// The RNR retry count can be set.
    pub const RNR_RETRY: u32 = 1 << 1;
    /// Completion events.
    pub const CQ_NOTIFICATIONS: u32 = 1 << 2;
    /// Completions can carry an unknown sender's address.
    pub const CQ_SOURCE_GID: u32 = 1 << 3;
    /// Aligned blocks of 128 bytes are written in order.
    pub const DATA_POLLING_128: u32 = 1 << 4;
    /// RDMA write.
    pub const RDMA_WRITE: u32 = 1 << 5;
    /// Writes with immediate data that consume no receive.
    pub const UNSOLICITED_WRITES: u32 = 1 << 6;
    /// A completion queue can be in the process's memory.
    pub const CQ_BUFFER: u32 = 1 << 7;
    /// Completion counters.
    pub const COUNTERS: u32 = 1 << 8;
    /// Send requests can have ids of 64 bits.
    pub const WIDE_IDS: u32 = 1 << 9;
}

/// The attributes that name a new completion counter's memory: for successes, and for errors.
pub const COUNTER_BUFFERS: [u16; 2] = [0x1000, 0x1001];

/// The numbers of the ioctl behind `efadv_query_mr`.
pub mod query_mr {
    /// The method.
    pub const METHOD: u16 = 0x1000;
    /// The region.
    pub const HANDLE: u16 = 0x1000;
    /// A bit for each valid one of the three attributes that follow.
    pub const VALIDITY: u16 = 0x1001;
    /// The interconnects for receives, for reads and for incoming writes.
    pub const INTERCONNECTS: [u16; 3] = [0x1002, 0x1003, 0x1004];
}

layout! {
    /// Opens a context.
    ContextRequest[8] {
        /// The limits that the provider obeys: [`ContextRequest::TX_BATCH`] and the next.
        understands: u32,
        reserved: u32,
    }

    /// The response to a [`ContextRequest`].
    ContextResponse[24] {
        comp_mask: u32,
        /// [`ContextResponse::ALL_RESPONSES`].
        responses: u32,
        sub_cqs: u16,
        max_inline: u16,
        max_sq_bytes: u32,
        max_tx_batch: u16,
        min_sq_depth: u16,
        /// With wide descriptors.
        max_inline_wide: u16,
        reserved: u16,
    }

    /// The driver's part of a device query.
    DeviceResponse[24] {
        comp_mask: u32,
        max_sq_depth: u32,
        max_rq_depth: u32,
        max_send_sge: u16,
        max_recv_sge: u16,
        max_rdma_size: u32,
        /// Bits of [`caps`].
        caps: u32,
    }

    /// A new protection domain.
    PdResponse[8] {
        comp_mask: u32,
        pd: PdId,
        reserved: u16,
    }

    /// A new address handle.
    AhResponse[8] {
        comp_mask: u32,
        ah: AhId,
        reserved: u16,
    }

    /// Makes a completion queue.
    CqRequest[16] {
        comp_mask: u32,
        entry_size: u32,
        sub_cqs: u16,
        /// [`CqRequest::CHANNEL`] and the flags after it.
        flags: u8,
        reserved: [u8; 5],
    }

    /// The response to a [`CqRequest`].
    CqResponse[40] {
        /// [`CqResponse::HAS_DOORBELL`].
        comp_mask: u32,
        reserved: u32,
        ring_key: u64,
        ring_size: u64,
        cq: CqId,
        reserved2: u16,
        doorbell_offset: u32,
        doorbell_key: u64,
    }

    /// Makes a queue pair.
    QpRequest[24] {
        comp_mask: u32,
        rq_bytes: u32,
        sq_bytes: u32,
        /// [`QpRequest::SRD`], for a QP of the driver's own type.
        transport: u32,
        /// [`QpRequest::UNSOLICITED_WRITES`] and [`QpRequest::WIDE_IDS`].
        flags: u16,
        service_level: u8,
        reserved: [u8; 5],
    }

    /// The response to a [`QpRequest`].
    QpResponse[64] {
        comp_mask: u32,
        rq_doorbell_offset: u32,
        sq_doorbell_offset: u32,
        sq_offset: u32,
        rq_key: u64,
        rq_size: u64,
        rq_doorbell_key: u64,
        sq_doorbell_key: u64,
        sq_key: u64,
        send_sub_cq: u16,
        recv_sub_cq: u16,
        reserved: u32,
    }
}

impl ContextRequest {
    /// It rings the doorbell after every `max_tx_batch` descriptors.
    pub const TX_BATCH: u32 = 1 << 0;
    /// It makes no send queue smaller than `min_sq_depth`.
    pub const MIN_SQ_DEPTH: u32 = 1 << 1;
}

impl ContextResponse {
    /// Both [`DeviceResponse`] and [`AhResponse`] are given.
    pub const ALL_RESPONSES: u32 = 0b11;
}

impl CqRequest {
    /// The size of the oldest provider's request.
    pub const MINIMUM: usize = core::mem::offset_of!(Self, flags);
    /// The queue has a completion channel.
    pub const CHANNEL: u8 = 1 << 0;
    /// Completions carry an unknown sender's address.
    pub const SOURCE_GID: u8 = 1 << 1;
    /// Send completions carry 64-bit ids.
    pub const WIDE_IDS: u8 = 1 << 2;
}

impl CqResponse {
    /// The doorbell's fields are valid.
    pub const HAS_DOORBELL: u32 = 1 << 0;
}

impl QpRequest {
    /// The size of the oldest provider's request.
    pub const MINIMUM: usize = core::mem::offset_of!(Self, flags);
    /// The only transport of the driver's own.
    pub const SRD: u32 = 0;
    /// Incoming writes with immediate data consume no receive.
    pub const UNSOLICITED_WRITES: u16 = 1 << 0;
    /// Send requests have ids of 64 bits.
    pub const WIDE_IDS: u16 = 1 << 1;
}

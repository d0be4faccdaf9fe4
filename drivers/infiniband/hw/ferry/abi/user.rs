// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The driver-specific data of uverbs commands on EFA: what the driver exchanges with `libefa`,
//! rdma-core's provider for EFA. A command here comes from a process, and is not an admin command.
//!
//! `CreateQpCmd` stands for `struct efa_ibv_create_qp`, `CreateQpResp` for
//! `struct efa_ibv_create_qp_resp`, and so on. An `mmap_key` is the offset to pass to `mmap()`, and
//! the matching `_off` or `_offset` field is relative to that mapping.
//!
//! In `Name[8]`, the number is the structure's size in bytes.
//!
//! C header: [`include/uapi/rdma/efa-abi.h`](srctree/include/uapi/rdma/efa-abi.h)

use crate::admin::{AhId, CqId, PdId};

/// `EFA_UVERBS_ABI_VERSION`.
pub const UVERBS_ABI_VERSION: u32 = 1;
/// `RDMA_DRIVER_EFA`.
pub const DRIVER_ID: u32 = 17;

/// The bits of [`QueryDeviceResp::device_caps`]: `EFA_QUERY_DEVICE_CAPS_*`.
pub mod caps {
    /// The device supports RDMA read.
    pub const RDMA_READ: u32 = 1 << 0;
    /// A QP's `rnr_retry` can be set.
    pub const RNR_RETRY: u32 = 1 << 1;
    /// A CQ can have a completion channel.
    pub const CQ_NOTIFICATIONS: u32 = 1 << 2;
    /// A CQE can carry the GID of a sender that the receiver has no AH for.
    pub const CQ_WITH_SGID: u32 = 1 << 3;
    /// Each aligned block of 128 bytes is written in order, so a program may poll its last byte.
    pub const DATA_POLLING_128: u32 = 1 << 4;
    /// The device supports RDMA write.
    pub const RDMA_WRITE: u32 = 1 << 5;
    /// A QP can take RDMA writes with immediate data without consuming receive WQEs.
    pub const UNSOLICITED_WRITE_RECV: u32 = 1 << 6;
    /// A CQ can be in memory that the process provides.
    pub const CQ_WITH_EXT_MEM: u32 = 1 << 7;
    /// The device has completion counters.
    pub const COMP_CNTR: u32 = 1 << 8;
    /// Send WQEs can have 64-bit request ids. A request id is software's number for a WR.
    pub const SQ_64_BIT_REQ_ID: u32 = 1 << 9;
}

/// The ioctl attributes that give a new completion counter its memory:
/// `EFA_IB_ATTR_CREATE_COMP_CNTR_COMP_BUFFER` for successes, and `_ERR_BUFFER` for errors. Uverbs
/// leave the IDs from 0x1000 on to drivers.
pub const COMP_CNTR_BUFFER_ATTRS: [u16; 2] = [0x1000, 0x1001];

/// The ids of the ioctl method behind `efadv_query_mr()`, and of its attributes.
pub mod query_mr {
    /// `EFA_IB_METHOD_MR_QUERY`.
    pub const METHOD: u16 = 0x1000;
    /// The MR to query.
    pub const HANDLE: u16 = 0x1000;
    /// Bit `n` of this attribute is set if the attribute `IC_IDS[n]` is valid.
    pub const IC_ID_VALIDITY: u16 = 0x1001;
    /// The interconnects by which the device reaches the MR: `RECV_IC_ID`, `RDMA_READ_IC_ID` and
    /// `RDMA_RECV_IC_ID`.
    pub const IC_IDS: [u16; 3] = [0x1002, 0x1003, 0x1004];
}

layout! {
    /// Opens a user context.
    AllocUcontextCmd[8] {
        /// The limits that the provider obeys: [`AllocUcontextCmd::TX_BATCH`] and
        /// [`AllocUcontextCmd::MIN_SQ_WR`].
        supported_caps: u32,
        reserved: u32,
    }

    /// The response to [`AllocUcontextCmd`].
    AllocUcontextResp[24] {
        comp_mask: u32,
        /// [`AllocUcontextResp::SUPP_UDATA_ALL`].
        cmds_supp_udata_mask: u32,
        /// The number of rings (sub-CQs) that each CQ consists of.
        sub_cqs_per_cq: u16,
        /// The most bytes of inline data in a WQE of 64 bytes.
        inline_buf_size: u16,
        /// The most bytes of device memory that one send queue can have.
        max_llq_size: u32,
        /// The most WQEs that may be written between two doorbells, or 0 for no limit.
        max_tx_batch: u16,
        min_sq_wr: u16,
        /// The most bytes of inline data in a WQE of 128 bytes.
        inline_buf_size_ex: u16,
        reserved: u16,
    }

    /// The driver's part of the response to `ibv_query_device_ex()`.
    QueryDeviceResp[24] {
        comp_mask: u32,
        max_sq_wr: u32,
        max_rq_wr: u32,
        max_sq_sge: u16,
        max_rq_sge: u16,
        max_rdma_size: u32,
        /// Bits of [`caps`].
        device_caps: u32,
    }

    /// The driver's part of the response to `ibv_alloc_pd()`.
    AllocPdResp[8] {
        comp_mask: u32,
        pdn: PdId,
        reserved: u16,
    }

    /// The driver's part of the response to `ibv_create_ah()`.
    CreateAhResp[8] {
        comp_mask: u32,
        efa_address_handle: AhId,
        reserved: u16,
    }

    /// Creates a CQ.
    CreateCqCmd[16] {
        comp_mask: u32,
        cq_entry_size: u32,
        num_sub_cqs: u16,
        /// [`CreateCqCmd::WITH_COMPLETION_CHANNEL`] and the other `WITH_` constants.
        flags: u8,
        reserved: [u8; 5],
    }

    /// The response to [`CreateCqCmd`].
    CreateCqResp[40] {
        /// [`CreateCqResp::DB_OFF`], or 0.
        comp_mask: u32,
        reserved: u32,
        q_mmap_key: u64,
        q_mmap_size: u64,
        cq_idx: CqId,
        reserved2: u16,
        db_off: u32,
        db_mmap_key: u64,
    }

    /// Creates a QP.
    CreateQpCmd[24] {
        comp_mask: u32,
        /// In bytes.
        rq_ring_size: u32,
        /// In bytes.
        sq_ring_size: u32,
        /// For a QP of type `IB_QPT_DRIVER`: [`CreateQpCmd::DRIVER_TYPE_SRD`].
        driver_qp_type: u32,
        /// [`CreateQpCmd::WITH_UNSOLICITED_WRITE_RECV`] and [`CreateQpCmd::WITH_SQ_64_BIT_REQ_ID`].
        flags: u16,
        /// The service level.
        sl: u8,
        reserved: [u8; 5],
    }

    /// The response to [`CreateQpCmd`]. The low-latency queue (LLQ) is the send queue, which is in
    /// device memory.
    CreateQpResp[64] {
        comp_mask: u32,
        rq_db_offset: u32,
        sq_db_offset: u32,
        llq_desc_offset: u32,
        rq_mmap_key: u64,
        rq_mmap_size: u64,
        rq_db_mmap_key: u64,
        sq_db_mmap_key: u64,
        llq_desc_mmap_key: u64,
        send_sub_cq_idx: u16,
        recv_sub_cq_idx: u16,
        reserved: u32,
    }
}

impl AllocUcontextCmd {
    /// The provider rings the doorbell after every `max_tx_batch` WQEs.
    pub const TX_BATCH: u32 = 1 << 0;
    /// The provider creates no send queue of fewer than `min_sq_wr` WQEs.
    pub const MIN_SQ_WR: u32 = 1 << 1;
}

impl AllocUcontextResp {
    /// The driver gives both a [`QueryDeviceResp`] and a [`CreateAhResp`]:
    /// `EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE` and `_CREATE_AH`.
    pub const SUPP_UDATA_ALL: u32 = 0b11;
}

impl CreateCqCmd {
    /// The size of the command in the oldest `libefa`, which has no `flags`.
    pub const MIN_SIZE: usize = core::mem::offset_of!(Self, flags);
    /// The CQ has a completion channel.
    pub const WITH_COMPLETION_CHANNEL: u8 = 1 << 0;
    /// A CQE carries the sender's GID if the receiver has no AH for that GID.
    pub const WITH_SGID: u8 = 1 << 1;
    /// Send CQEs carry 64-bit request ids.
    pub const WITH_SQ_COMP_64_BIT_REQ_ID: u8 = 1 << 2;
}

impl CreateCqResp {
    /// `db_off` and `db_mmap_key` are valid.
    pub const DB_OFF: u32 = 1 << 0;
}

impl CreateQpCmd {
    /// The size of the command in the oldest `libefa`, which has no `flags`.
    pub const MIN_SIZE: usize = core::mem::offset_of!(Self, flags);
    /// Scalable reliable datagram, the only driver-specific QP type.
    pub const DRIVER_TYPE_SRD: u32 = 0;
    /// An incoming RDMA write with immediate data consumes no receive WQE.
    pub const WITH_UNSOLICITED_WRITE_RECV: u16 = 1 << 0;
    /// Send WQEs have 64-bit request ids.
    pub const WITH_SQ_64_BIT_REQ_ID: u16 = 1 << 1;
}

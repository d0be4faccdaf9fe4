// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! EFA's data path: send WQEs, receive descriptors, CQEs and the CQ doorbell.
//!
//! In `Name[8]`, the number is the structure's size in bytes.
//!
//! C header: [`efa_io_defs.h`](srctree/drivers/infiniband/hw/efa/efa_io_defs.h)

use crate::{
    admin::{AhId, Key, Qpn},
    ring::Phased,
    Field,
    Split64, //
};

/// The most SGEs in a send WQE.
pub const TX_DESC_NUM_BUFS: usize = 2;
/// The most bytes of inline data in a [`TxWqe`].
pub const TX_DESC_INLINE_MAX_SIZE: usize = 32;
/// The most bytes of inline data in a [`TxWqe128`].
pub const TX_DESC_INLINE_MAX_SIZE_128: usize = 80;
/// The bytes at the start of a UD receive buffer that are set aside for a global route header
/// (GRH). EFA does not write to them.
pub const GRH_SIZE: u32 = 40;
/// The bits of an lkey that a WQE carries.
pub const LKEY: Field = Field::new(23, 0);

/// In a CQ's doorbell: the number of CQEs consumed, summed over the CQ's rings (sub-CQs).
pub const CQ_DB_CONSUMER_INDEX: Field = Field::new(15, 0);
/// In a CQ's doorbell: the number of completion events seen, modulo 4.
pub const CQ_DB_CMD_SN: Field = Field::new(30, 29);
/// In a CQ's doorbell: asks for a completion event.
pub const CQ_DB_ARM: u32 = 1 << 31;

codes! {
    /// The operation of a send WQE: `enum efa_io_send_op_type`.
    SendOpType(u8) {
        Send = 0,
        RdmaRead = 1,
        RdmaWrite = 2,
        FastReg = 3,
        FastInv = 4,
    }

    /// One of the two work queues of a QP: `enum efa_io_queue_type`.
    QueueType(u8) {
        Send = 1,
        Recv = 2,
    }

    /// The status in a CQE: `enum efa_io_comp_status`. Verbs report it as `vendor_err`.
    CompStatus(u8) {
        Ok = 0,
        Flushed = 1,
        LocalErrorQpInternalError = 2,
        LocalErrorUnsupportedOp = 3,
        LocalErrorInvalidAh = 4,
        LocalErrorInvalidLkey = 5,
        LocalErrorBadLength = 6,
        /// The rkey or the remote address is wrong.
        RemoteErrorBadAddress = 7,
        /// The peer has reset the connection.
        RemoteErrorAbort = 8,
        RemoteErrorBadDestQpn = 9,
        /// The receiver was not ready: it had no receive posted.
        RemoteErrorRnr = 10,
        /// The receive buffer was too short.
        RemoteErrorBadLength = 11,
        RemoteErrorBadStatus = 12,
        /// A peer that has answered before does not answer.
        LocalErrorUnrespRemote = 13,
        /// The peer has no AH for the sender.
        RemoteErrorUnknownPeer = 14,
        /// The peer has never answered.
        LocalErrorUnreachRemote = 15,
        RemoteErrorFeatureMismatch = 18,
    }
}

layout! {
    /// A send WQE: `struct efa_io_tx_wqe`, with the fields of its `struct efa_io_tx_meta_desc`.
    TxWqe[64] {
        /// The *request id*: software's number for the WR, which the CQE repeats.
        req_id: u16,
        /// C's `ctrl1` in the low byte and `ctrl2` in the high byte: [`TxWqe::OP_TYPE`] and the
        /// flags from [`TxWqe::HAS_IMM`] to [`TxWqe::REQUIRED`].
        ctrl: u16,
        dest_qp_num: Qpn,
        /// The number of inline bytes with [`TxWqe::INLINE_MSG`], and otherwise of SGEs.
        length: u16,
        immediate_data: u32,
        ah: AhId,
        /// Processing hints, which do not change the result.
        ctrl3: u8,
        reserved: u8,
        qkey: u32,
        reserved2: [u16; 3],
        /// The upper 48 bits of a 64-bit request id, lowest 16 bits first.
        req_id_ex: [u16; 3],
        /// For a send, the inline data or up to two [`Sge`]s. For an RDMA read or write, the remote
        /// [`Sge`] and then the local one. Otherwise a [`FastMrRegReq`], or the lkey to invalidate.
        data: [u8; 32],
    }

    /// A send WQE of 128 bytes, whose inline data continues past `head.data`. An RDMA write can be
    /// inline too, with its data after the remote [`Sge`].
    TxWqe128[128] {
        head: TxWqe,
        tail: [u32; 16],
    }

    /// A scatter/gather element (SGE): a range of registered memory. This is the layout of both
    /// `struct efa_io_tx_buf_desc` and `struct efa_io_remote_mem_addr`.
    Sge[16] {
        length: u32,
        /// The lkey of local memory, or the rkey of remote memory.
        key: Key,
        addr: Split64,
    }

    /// The part of a WQE that describes a fast registration: `struct efa_io_fast_mr_reg_req`.
    FastMrRegReq[32] {
        /// The key that the MR has after the registration.
        lkey: Key,
        /// Bits of [`access`](crate::admin::access).
        permissions: u8,
        /// [`FastMrRegReq::PHYS_PAGE_SIZE_SHIFT`] and [`FastMrRegReq::DIRECT_PBL`].
        flags: u8,
        reserved: u16,
        iova: Split64,
        mr_length: Split64,
        /// The DMA address of the MR's only page, or of a direct [page list](crate::page_list).
        pbl: Split64,
    }

    /// One SGE of a receive WR: `struct efa_io_rx_desc`. A WR takes one descriptor for each SGE.
    RxDesc[16] {
        buf_addr: Split64,
        /// In a WR's first descriptor: software's id for the WR, which the CQE repeats.
        req_id: u16,
        length: u16,
        /// [`LKEY`], [`RxDesc::FIRST`] and [`RxDesc::LAST`].
        lkey_ctrl: u32,
    }

    /// A CQE: `struct efa_io_rx_cdesc_ex`, whose start is also a `struct efa_io_tx_cdesc`. A CQ of
    /// 16-byte entries leaves out `extension`.
    Cqe[32] {
        req_id: u16,
        /// A [`CompStatus`].
        status: u8,
        /// The [phase bit](crate::ring::Cursor) in bit 0, [`Cqe::Q_TYPE`], [`Cqe::HAS_IMM`],
        /// [`Cqe::OP_TYPE`] and [`Cqe::UNSOLICITED`].
        flags: u8,
        qp_num: Qpn,
        /// The low 16 bits of the number of bytes received.
        length: u16,
        /// The receiver's AH for the sender.
        ah: AhId,
        src_qp_num: Qpn,
        imm: u32,
        /// For an RDMA write, `length_hi`: the high 16 bits of the length. For a send from a peer
        /// that the receiver has no AH for, `src_addr`: that peer's GID.
        extension: [u8; 16],
    }
}

impl TxWqe {
    /// A [`SendOpType`].
    pub const OP_TYPE: Field = Field::new(3, 0);
    /// `immediate_data` is sent with the message.
    pub const HAS_IMM: u16 = 1 << 4;
    /// `data` holds the message itself.
    pub const INLINE_MSG: u16 = 1 << 5;
    /// The phase bit, which flips with each pass over the ring. Unlike a CQE's, it starts at 0.
    pub const PHASE: u16 = 1 << 8;
    /// Asks for a CQE even if the WR succeeds.
    pub const COMP_REQ: u16 = 1 << 12;
    /// The bits that every WQE must set: C's `META_DESC`, `FIRST` and `LAST`.
    pub const REQUIRED: u16 = (1 << 7) | (1 << 10) | (1 << 11);
    /// The bits that every WQE must leave clear.
    pub const RESERVED: u16 = (1 << 6) | (1 << 9) | (0b111 << 13);

    /// Creates a signaled WQE for `op_type`.
    pub fn new(op_type: SendOpType) -> Self {
        Self {
            ctrl: Self::REQUIRED | Self::COMP_REQ | op_type as u16,
            ..Self::default()
        }
    }

    /// Returns the 64-bit request id that `req_id` and `req_id_ex` make up.
    pub fn req_id_64(&self) -> u64 {
        let [second, third, fourth] = self.req_id_ex.map(u64::from);
        u64::from(self.req_id) | (second << 16) | (third << 32) | (fourth << 48)
    }
}

impl FastMrRegReq {
    /// The base-2 logarithm of the page size.
    pub const PHYS_PAGE_SIZE_SHIFT: Field = Field::new(4, 0);
    /// `pbl` points to a page list, and not to the only page.
    pub const DIRECT_PBL: u8 = 1 << 5;
}

impl RxDesc {
    /// This is the first descriptor of its WR.
    pub const FIRST: u32 = 1 << 30;
    /// This is the last descriptor of its WR.
    pub const LAST: u32 = 1 << 31;
}

impl Cqe {
    /// The size of a CQE without `extension`.
    pub const BASE_SIZE: usize = core::mem::offset_of!(Self, extension);
    /// A [`QueueType`].
    pub const Q_TYPE: Field = Field::new(2, 1);
    /// `imm` is valid.
    pub const HAS_IMM: u8 = 1 << 3;
    /// A [`SendOpType`].
    pub const OP_TYPE: Field = Field::new(6, 4);
    /// No receive WQE was consumed, so `req_id` has no meaning.
    pub const UNSOLICITED: u8 = 1 << 7;

    /// Creates the CQE for the WR `req_id`. `op_type` is a plain integer, because the CQE of a
    /// malformed WQE repeats whatever that WQE held.
    pub fn new(
        qp_num: Qpn,
        queue_type: QueueType,
        req_id: u16,
        op_type: u8,
        status: CompStatus,
    ) -> Self {
        Self {
            req_id,
            status: status as u8,
            flags: (Self::Q_TYPE.put(queue_type as u8) | Self::OP_TYPE.put(op_type)) as u8,
            qp_num,
            ..Self::default()
        }
    }

    /// Adds the upper 48 bits of a 64-bit request id to a send CQE. They overlay `length`, `ah` and
    /// `src_qp_num`, which only a receive CQE uses.
    pub fn with_req_id_ex(self, req_id_ex: [u16; 3]) -> Self {
        Self {
            length: req_id_ex[0],
            ah: AhId(req_id_ex[1]),
            src_qp_num: Qpn(req_id_ex[2]),
            ..self
        }
    }

    /// Returns the queue that the WR was posted to.
    pub fn queue_type(&self) -> Option<QueueType> {
        QueueType::from_raw(Self::Q_TYPE.get(self.flags) as u8)
    }

    /// Returns the WR's operation or, for a receive, the operation of the peer's WR.
    pub fn op_type(&self) -> Option<SendOpType> {
        SendOpType::from_raw(Self::OP_TYPE.get(self.flags) as u8)
    }

    /// Returns the number of bytes received.
    pub fn byte_len(&self) -> u32 {
        let [low, high, ..] = self.extension;
        let length_hi = match self.op_type() {
            Some(SendOpType::RdmaWrite) => u16::from_le_bytes([low, high]),
            _ => 0,
        };
        (u32::from(length_hi) << 16) | u32::from(self.length)
    }
}

impl Phased for Cqe {
    const PHASE_BYTE: usize = core::mem::offset_of!(Self, flags);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! EFA's admin commands for PDs, UARs, AHs, MRs, EQs, CQs and QPs.
//!
//! `CreateQp` stands for `struct efa_admin_create_qp_cmd`, `CreateQpResp` for
//! `struct efa_admin_create_qp_resp`, and so on. A reply that holds only the new object's number
//! has no structure here.
//!
//! A user access region (UAR) is the pages of the device's BARs that one process may map. An event
//! queue (EQ) is the ring on which armed CQs report new completions. In `Name[24]`, the number is
//! the structure's size in bytes.
//!
//! C header: [`efa_admin_cmds_defs.h`](srctree/drivers/infiniband/hw/efa/efa_admin_cmds_defs.h)

use super::{AhId, Command, CqId, CtrlBuffInfo, EqId, Key, Opcode, PdId, QpHandle, Qpn, UarId};
use crate::{Field, Split64};

// Each line pairs a command with the type of its reply.
commands! {
    AllocPd -> PdId,
    DeallocPd -> (),
    AllocUar -> UarId,
    DeallocUar -> (),
    CreateAh -> AhId,
    DestroyAh -> (),
    RegMr -> RegMrResp,
    AllocMr -> RegMrResp,
    DeregMr -> (),
    CreateEq -> EqId,
    DestroyEq -> (),
    CreateCq -> CreateCqResp,
    DestroyCq -> (),
    CreateQp -> CreateQpResp,
    ModifyQp -> (),
    QueryQp -> QueryQpResp,
    DestroyQp -> (),
}

/// The number of page addresses that fit in a [`RegMr`] command itself.
pub const INLINE_PBL_SIZE: usize = 4;

/// The bits of an MR's permissions.
pub mod access {
    /// The device may write to the MR, for a receive or for the response to an RDMA read.
    pub const LOCAL_WRITE: u8 = 1 << 0;
    /// The MR may be the target of RDMA writes.
    pub const REMOTE_WRITE: u8 = 1 << 1;
    /// The MR may be the target of RDMA reads.
    pub const REMOTE_READ: u8 = 1 << 2;
    /// All the permissions that EFA defines.
    pub const ALL: u8 = LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ;
}

codes! {
    /// The type of an EFA QP: `enum efa_admin_qp_type`.
    QpType(u8) {
        /// Unreliable datagram.
        Ud = 1,
        /// Scalable reliable datagram: reliable, but not ordered.
        Srd = 2,
    }

    /// The state of a QP: `enum efa_admin_qp_state`, which is numbered as `enum ib_qp_state` is.
    QpState(u32) {
        Reset = 0,
        Init = 1,
        Rtr = 2,
        Rts = 3,
        Sqd = 4,
        Sqe = 5,
        Error = 6,
    }
}

layout! {
    /// Allocates a PD.
    AllocPd[0] {}

    /// Deallocates a PD.
    DeallocPd[2] {
        pd: PdId,
    }

    /// Allocates a UAR.
    AllocUar[0] {}

    /// Deallocates a UAR.
    DeallocUar[2] {
        uar: UarId,
    }

    /// Creates an AH. A PD may have only one AH for each destination.
    CreateAh[18] {
        /// The destination's GID.
        dest_addr: [u8; 16],
        pd: PdId,
    }

    /// Destroys an AH.
    DestroyAh[4] {
        ah: AhId,
        pd: PdId,
    }

    /// Registers an MR.
    RegMr[60] {
        pd: PdId,
        reserved: u16,
        /// The physical buffer list, in one of the forms that [`page_list`](crate::page_list)
        /// describes. The list is inline unless the admin queue entry has the flag
        /// [`AqEntry::CTRL_DATA`](super::AqEntry::CTRL_DATA); see [`RegMr::control_buffer`].
        pbl: [Split64; INLINE_PBL_SIZE],
        mr_length: Split64,
        /// The base-2 logarithm of the page size. 0 registers a DMA MR, which has no pages and is
        /// accessed by DMA address.
        phys_page_size_shift: u8,
        /// Bits of [`access`].
        permissions: u8,
        reserved2: u16,
        /// The number of pages. This may be 0, because the device can work the number out from
        /// `iova`, `mr_length` and the page size.
        page_num: u32,
        iova: Split64,
    }

    /// Allocates an empty MR for fast registration.
    AllocMr[8] {
        pd: PdId,
        reserved: u16,
        max_pages: u32,
    }

    /// The reply to [`RegMr`] and to [`AllocMr`].
    RegMrResp[12] {
        lkey: Key,
        rkey: Key,
        /// Bit `n` is set if `ic_ids[n]` is valid.
        validity: u8,
        /// The interconnects by which the device reaches the MR: C's `recv_ic_id`,
        /// `rdma_read_ic_id` and `rdma_recv_ic_id`.
        ic_ids: [u8; 3],
    }

    /// Deregisters an MR.
    DeregMr[4] {
        lkey: Key,
    }

    /// Creates an EQ.
    CreateEq[16] {
        depth: u16,
        msix_vec: u8,
        /// The size of an entry, in 32-bit words.
        entry_size_words: u8,
        /// The DMA address of the ring: C's `ba`.
        base_addr: Split64,
        /// Must be [`CreateEq::COMPLETION_EVENTS`].
        event_bitmask: u32,
    }

    /// Destroys an EQ.
    DestroyEq[2] {
        eqn: EqId,
    }

    /// Creates a CQ, which consists of `num_sub_cqs` rings (*sub-CQs*) that follow each other in
    /// memory.
    CreateCq[24] {
        /// [`CreateCq::INTERRUPT_MODE_ENABLED`], or 0.
        cq_caps_1: u8,
        /// [`CreateCq::CQ_ENTRY_SIZE_WORDS`], [`CreateCq::SET_SRC_ADDR`] and
        /// [`CreateCq::SQ_COMP_64_BIT_REQ_ID`].
        cq_caps_2: u8,
        sub_cq_depth: u16,
        eqn: EqId,
        reserved: u16,
        /// The DMA address of the first ring: C's `cq_ba`.
        base_addr: Split64,
        /// Only used for rings that are given by virtual address, which Ferry does not support.
        lkey: Key,
        num_sub_cqs: u16,
        uar: UarId,
    }

    /// The reply to [`CreateCq`].
    CreateCqResp[12] {
        cq_idx: CqId,
        sub_cq_actual_depth: u16,
        /// The offset of the CQ's doorbell in the doorbell BAR.
        db_offset: u32,
        /// [`CreateCqResp::DB_VALID`], or 0.
        flags: u32,
    }

    /// Destroys a CQ.
    DestroyCq[2] {
        cq_idx: CqId,
    }

    /// Creates a QP.
    CreateQp[56] {
        pd: PdId,
        /// A [`QpType`].
        qp_type: u8,
        /// [`CreateQp::UNSOLICITED_WRITE_RECV`] and [`CreateQp::SQ_64_BIT_REQ_ID`].
        flags: u8,
        /// Unused, because the send queue is a low-latency queue (LLQ): it is in device memory.
        sq_base_addr: Split64,
        rq_base_addr: Split64,
        send_cq_idx: u32,
        recv_cq_idx: u32,
        /// C's `sq_l_key` and `rq_l_key`, only used for rings that are given by virtual address.
        ring_lkeys: [Key; 2],
        /// In bytes. If this size is 128 times `send_queue_depth`, the WQEs are
        /// [`TxWqe128`](crate::io::TxWqe128).
        send_queue_ring_size: u32,
        send_queue_depth: u32,
        /// In bytes.
        recv_queue_ring_size: u32,
        recv_queue_depth: u32,
        uar: UarId,
        /// The service level.
        sl: u8,
        reserved: u8,
    }

    /// The reply to [`CreateQp`].
    CreateQpResp[24] {
        qp_handle: QpHandle,
        qp_num: Qpn,
        reserved: u16,
        /// The index of the send CQ's ring on which this QP's sends complete.
        send_sub_cq_idx: u16,
        /// The index of the receive CQ's ring on which this QP's receives complete.
        recv_sub_cq_idx: u16,
        /// The offset of the send queue's doorbell in the doorbell BAR.
        sq_db_offset: u32,
        /// The offset of the receive queue's doorbell in the doorbell BAR.
        rq_db_offset: u32,
        /// The offset of the send queue in [`MEM_BAR`](crate::regs::MEM_BAR).
        llq_descriptors_offset: u32,
    }

    /// Changes those attributes of a QP that `modify_mask` selects.
    ModifyQp[28] {
        /// [`ModifyQp::QP_STATE`] and the other bits of [`ModifyQp::ALL`], each of which selects a
        /// field.
        modify_mask: u32,
        qp_handle: QpHandle,
        /// A [`QpState`].
        qp_state: u32,
        /// A [`QpState`].
        cur_qp_state: u32,
        qkey: u32,
        sq_psn: u32,
        /// 1 asks for an event when the send queue has drained.
        sq_drained_async_notify: u8,
        rnr_retry: u8,
        reserved: u16,
    }

    /// Reads the attributes of a QP.
    QueryQp[4] {
        qp_handle: QpHandle,
    }

    /// The reply to [`QueryQp`].
    QueryQpResp[16] {
        /// A [`QpState`].
        qp_state: u32,
        qkey: u32,
        sq_psn: u32,
        /// 1 while the send queue is draining.
        sq_draining: u8,
        rnr_retry: u8,
        reserved: u16,
    }

    /// Destroys a QP.
    DestroyQp[4] {
        qp_handle: QpHandle,
    }
}

// In C, `pbl` is a union of the inline list and a control buffer. The buffer's three 32-bit words
// overlay the first one and a half entries of the list.
impl RegMr {
    /// Makes `pbl` refer to a page list in `buffer`, instead of holding the list itself.
    pub fn set_control_buffer(&mut self, buffer: CtrlBuffInfo) {
        let [address_low, address_high] = buffer.address.halves();
        self.pbl[0] = Split64::from_halves(buffer.length, address_low);
        self.pbl[1] = Split64::from_halves(address_high, 0);
    }

    /// Reads `pbl` as a reference to a page list in system RAM.
    pub fn control_buffer(&self) -> CtrlBuffInfo {
        let [length, address_low] = self.pbl[0].halves();
        let [address_high, _] = self.pbl[1].halves();
        CtrlBuffInfo {
            length,
            address: Split64::from_halves(address_low, address_high),
        }
    }
}

impl CreateEq {
    /// The EQ receives completion events.
    pub const COMPLETION_EVENTS: u32 = 1 << 0;
}

impl CreateCq {
    /// The CQ can be armed, and reports its completion events to `eqn`.
    pub const INTERRUPT_MODE_ENABLED: u8 = 1 << 5;
    /// The size of a CQE in 32-bit words: 4 or 8.
    pub const CQ_ENTRY_SIZE_WORDS: Field = Field::new(4, 0);
    /// A CQE carries the sender's GID if the receiver has no AH for that GID. This needs CQEs of 8
    /// words.
    pub const SET_SRC_ADDR: u8 = 1 << 5;
    /// Send CQEs carry 64-bit request ids. A request id is software's number for a WR.
    pub const SQ_COMP_64_BIT_REQ_ID: u8 = 1 << 6;
}

impl CreateCqResp {
    /// `db_offset` is valid.
    pub const DB_VALID: u32 = 1 << 0;
}

impl CreateQp {
    /// An incoming RDMA write with immediate data consumes no receive WQE.
    pub const UNSOLICITED_WRITE_RECV: u8 = 1 << 2;
    /// Send WQEs have 64-bit request ids. The send CQ needs [`CreateCq::SQ_COMP_64_BIT_REQ_ID`].
    pub const SQ_64_BIT_REQ_ID: u8 = 1 << 3;
}

impl ModifyQp {
    /// Selects `qp_state`.
    pub const QP_STATE: u32 = 1 << 0;
    /// Selects `cur_qp_state`, the state from which the transition starts.
    pub const CUR_QP_STATE: u32 = 1 << 1;
    /// Selects `qkey`.
    pub const QKEY: u32 = 1 << 2;
    /// Selects `sq_psn`.
    pub const SQ_PSN: u32 = 1 << 3;
    /// Selects `sq_drained_async_notify`.
    pub const SQ_DRAINED_ASYNC_NOTIFY: u32 = 1 << 4;
    /// Selects `rnr_retry`.
    pub const RNR_RETRY: u32 = 1 << 5;
    /// All the bits that `modify_mask` may have.
    pub const ALL: u32 = (1 << 6) - 1;
    /// The value of `rnr_retry` that means retrying without limit.
    pub const RNR_RETRY_INFINITE: u8 = 7;
}

// SPDX-License-Identifier: GPL-2.0

//! The work completions that a driver gives to kernel clients, and which of them an armed CQ raises
//! an event for.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::bindings;
use kernel::prelude::*;

c_enum! {
    /// How a WR has ended: `enum ib_wc_status`.
    Status {
        /// The WR has succeeded.
        Success = ib_wc_status_IB_WC_SUCCESS,
        /// The message was too long for the port or for the receive's buffers.
        LocLenErr = ib_wc_status_IB_WC_LOC_LEN_ERR,
        /// The WR is not valid on its QP.
        LocQpOpErr = ib_wc_status_IB_WC_LOC_QP_OP_ERR,
        /// An lkey of the WR did not grant the access.
        LocProtErr = ib_wc_status_IB_WC_LOC_PROT_ERR,
        /// The QP entered the error state before the WR was executed.
        WrFlushErr = ib_wc_status_IB_WC_WR_FLUSH_ERR,
        /// An MW could not be bound, or an MR could not be registered or invalidated.
        MwBindErr = ib_wc_status_IB_WC_MW_BIND_ERR,
        /// The peer's response did not match the request.
        BadRespErr = ib_wc_status_IB_WC_BAD_RESP_ERR,
        /// The rkey of a peer's RDMA write with immediate data did not grant the access.
        LocAccessErr = ib_wc_status_IB_WC_LOC_ACCESS_ERR,
        /// The peer found the request invalid.
        RemInvReqErr = ib_wc_status_IB_WC_REM_INV_REQ_ERR,
        /// The rkey of the WR did not grant the access.
        RemAccessErr = ib_wc_status_IB_WC_REM_ACCESS_ERR,
        /// The peer could not execute the request.
        RemOpErr = ib_wc_status_IB_WC_REM_OP_ERR,
        /// The peer acknowledged neither the request nor any retransmission.
        RetryExcErr = ib_wc_status_IB_WC_RETRY_EXC_ERR,
        /// The peer had no receive posted for the request or for any retransmission.
        RnrRetryExcErr = ib_wc_status_IB_WC_RNR_RETRY_EXC_ERR,
        /// The peer refused a reliable datagram.
        RemInvRdReqErr = ib_wc_status_IB_WC_REM_INV_RD_REQ_ERR,
        /// The peer aborted the operation.
        RemAbortErr = ib_wc_status_IB_WC_REM_ABORT_ERR,
        /// The peer did not respond in time.
        RespTimeoutErr = ib_wc_status_IB_WC_RESP_TIMEOUT_ERR,
        /// The WR has failed in a way that no other status describes.
        GeneralErr = ib_wc_status_IB_WC_GENERAL_ERR,
    }
}

c_enum! {
    /// The operation of a completed WR: `enum ib_wc_opcode`.
    Opcode {
        /// A send.
        Send = ib_wc_opcode_IB_WC_SEND,
        /// An RDMA write.
        RdmaWrite = ib_wc_opcode_IB_WC_RDMA_WRITE,
        /// An RDMA read.
        RdmaRead = ib_wc_opcode_IB_WC_RDMA_READ,
        /// A compare-and-swap.
        CompSwap = ib_wc_opcode_IB_WC_COMP_SWAP,
        /// A fetch-and-add.
        FetchAdd = ib_wc_opcode_IB_WC_FETCH_ADD,
        /// A masked compare-and-swap.
        MaskedCompSwap = ib_wc_opcode_IB_WC_MASKED_COMP_SWAP,
        /// A masked fetch-and-add.
        MaskedFetchAdd = ib_wc_opcode_IB_WC_MASKED_FETCH_ADD,
        /// A fast registration.
        RegMr = ib_wc_opcode_IB_WC_REG_MR,
        /// A local invalidation.
        LocalInv = ib_wc_opcode_IB_WC_LOCAL_INV,
        /// A receive that a peer's send has consumed.
        Recv = ib_wc_opcode_IB_WC_RECV,
        /// A receive that a peer's RDMA write with immediate data has consumed.
        RecvRdmaWithImm = ib_wc_opcode_IB_WC_RECV_RDMA_WITH_IMM,
    }
}

c_enum! {
    /// The kind of IP header that a received datagram has: `enum rdma_network_type`. The header is
    /// in the first 40 bytes of the receive buffer, which are reserved for a GRH.
    NetworkType {
        /// An IPv4 header, in the last 20 of the 40 bytes.
        Ipv4 = rdma_network_type_RDMA_NETWORK_IPV4,
        /// An IPv6 header.
        Ipv6 = rdma_network_type_RDMA_NETWORK_IPV6,
    }
}

/// The completions that an armed CQ raises an event for, from `enum ib_cq_notify_flags`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CqNotify {
    /// Only a solicited receive or a failed WR raises the event.
    Solicited,
    /// Any completion raises the event.
    NextComp,
}

/// A work completion: `struct ib_wc`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wc {
    /// The [token](crate::wr::SendWr::token) of the WR that has completed, which the driver got in
    /// place of the client's `wr_id`.
    pub token: u64,
    /// The operation of the WR.
    pub opcode: Opcode,
    /// How the WR has ended.
    pub status: Status,
    /// The device's own code for the status.
    pub vendor_err: u32,
    /// The number of bytes that have arrived.
    pub byte_len: u32,
    /// The sender's immediate data, in the CPU's byte order.
    pub imm_data: Option<u32>,
    /// The rkey that the sender has invalidated. It is ignored if there is immediate data.
    pub invalidate_rkey: Option<u32>,
    /// The number of the sender's QP.
    pub src_qp: u32,
    /// The sender's LID, or whatever the device identifies a sender by.
    pub slid: u32,
    /// The kind of network header that a received datagram starts with, if it has one.
    pub network_hdr_type: Option<NetworkType>,
    /// The service level of a received datagram. It is reported only with a network header.
    pub sl: u8,
    /// The VLAN that a received datagram was tagged with.
    pub vlan_id: Option<u16>,
}

impl Wc {
    /// Makes a completion whose other fields are 0 or `None`.
    pub fn new(token: u64, opcode: Opcode, status: Status) -> Self {
        Self {
            token,
            opcode,
            status,
            vendor_err: 0,
            byte_len: 0,
            imm_data: None,
            invalidate_rkey: None,
            src_qp: 0,
            slid: 0,
            network_hdr_type: None,
            sl: 0,
            vlan_id: None,
        }
    }

    /// Fills in a zeroed `out`, except for its `wr_id` and its `qp`.
    #[inline]
    pub(crate) fn store(&self, out: &mut bindings::ib_wc) {
        out.opcode = self.opcode as u32;
        out.status = self.status as u32;
        out.vendor_err = self.vendor_err;
        out.byte_len = self.byte_len;
        out.src_qp = self.src_qp;
        out.slid = self.slid;

        let mut wc_flags = 0;
        if let Some(imm_data) = self.imm_data {
            out.ex.imm_data = imm_data.to_be();
            wc_flags |= bindings::ib_wc_flags_IB_WC_WITH_IMM;
        } else if let Some(invalidate_rkey) = self.invalidate_rkey {
            out.ex.invalidate_rkey = invalidate_rkey;
            wc_flags |= bindings::ib_wc_flags_IB_WC_WITH_INVALIDATE;
        }
        if let Some(network_hdr_type) = self.network_hdr_type {
            out.network_hdr_type = network_hdr_type as u8;
            out.sl = self.sl;
            // Only RoCE has these headers, and a RoCE device of this crate has one port.
            out.port_num = 1;
            wc_flags |= bindings::ib_wc_flags_IB_WC_GRH;
            wc_flags |= bindings::ib_wc_flags_IB_WC_WITH_NETWORK_HDR_TYPE;
        }
        if let Some(vlan_id) = self.vlan_id {
            out.vlan_id = vlan_id;
            wc_flags |= bindings::ib_wc_flags_IB_WC_WITH_VLAN;
        }
        out.wc_flags = wc_flags as c_int;
    }
}

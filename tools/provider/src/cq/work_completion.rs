// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Translates the device's CQE into a work completion, `struct ibv_wc`.

use super::work_queues::CompletedWr;
use crate::bindings as c;
use ferry_abi::roce::io::{Cqe, WcStatus, WqeOpcode};

/// The `sl` of a datagram that arrived over IPv6.
const SL_IPV6: u8 = 1;
/// The `sl` of a datagram that arrived over IPv4.
const SL_IPV4: u8 = 2;

#[inline(always)]
fn send_opcode(cqe: &Cqe) -> c::ibv_wc_opcode {
    match WqeOpcode::from_raw(cqe.opcode) {
        Some(WqeOpcode::RdmaWrite) => c::IBV_WC_RDMA_WRITE,
        Some(WqeOpcode::RdmaRead) => c::IBV_WC_RDMA_READ,
        Some(WqeOpcode::CompareSwap | WqeOpcode::MaskedCompareSwap) => c::IBV_WC_COMP_SWAP,
        Some(WqeOpcode::FetchAdd | WqeOpcode::MaskedFetchAdd) => c::IBV_WC_FETCH_ADD,
        Some(WqeOpcode::AtomicWrite) => c::IBV_WC_ATOMIC_WRITE,
        Some(WqeOpcode::Flush) => c::IBV_WC_FLUSH,
        Some(WqeOpcode::LocalInv) => c::IBV_WC_LOCAL_INV,
        Some(WqeOpcode::BindMw) => c::IBV_WC_BIND_MW,
        Some(WqeOpcode::Send | WqeOpcode::RegMr) | None => c::IBV_WC_SEND,
    }
}

#[inline(always)]
fn recv_opcode(cqe: &Cqe) -> c::ibv_wc_opcode {
    if cqe.opcode == WqeOpcode::RdmaWrite as u8 {
        c::IBV_WC_RECV_RDMA_WITH_IMM
    } else {
        c::IBV_WC_RECV
    }
}

/// Returns the work completion's `sl`.
///
/// For a datagram, `sl` is not the service level but the type of the network header, as mlx5 and
/// hns report it on RoCE. UCX needs that type to find the destination address in the GRH, and drops
/// the message without it.
#[inline(always)]
fn sl(cqe: &Cqe) -> u8 {
    if !cqe.has_flag(Cqe::GRH) {
        cqe.sl
    } else if cqe.has_flag(Cqe::IPV4) {
        SL_IPV4
    } else {
        SL_IPV6
    }
}

#[inline(always)]
fn wc_flags(cqe: &Cqe) -> u32 {
    let mut wc_flags = 0;
    if cqe.has_flag(Cqe::GRH) {
        wc_flags |= c::IBV_WC_GRH;
    }
    if cqe.has_flag(Cqe::WITH_IMM) {
        wc_flags |= c::IBV_WC_WITH_IMM;
    }
    if cqe.has_flag(Cqe::WITH_INV) {
        wc_flags |= c::IBV_WC_WITH_INV;
    }
    wc_flags
}

/// Returns the work completion for `cqe`, which has completed `wr`.
#[inline(always)]
pub(super) fn from_cqe(cqe: &Cqe, wr: CompletedWr) -> c::ibv_wc {
    let status = match WcStatus::from_raw(cqe.status) {
        // The device numbers the statuses as verbs do.
        Some(status) => status as c::ibv_wc_status,
        None => c::IBV_WC_GENERAL_ERR,
    };
    let opcode = if wr.is_recv {
        recv_opcode(cqe)
    } else {
        send_opcode(cqe)
    };
    // `imm_data` is in network order, and shares a union with `invalidated_rkey`, which is not.
    let imm_data = if cqe.has_flag(Cqe::WITH_IMM) {
        cqe.imm_data.to_be()
    } else {
        cqe.imm_data
    };
    c::ibv_wc {
        wr_id: wr.wr_id,
        status,
        opcode,
        vendor_err: 0,
        byte_len: cqe.byte_len,
        __bindgen_anon_1: c::ibv_wc__bindgen_ty_1 { imm_data },
        qp_num: cqe.qp_num.0,
        src_qp: cqe.src_qp.0,
        wc_flags: wc_flags(cqe),
        pkey_index: 0,
        slid: 0,
        sl: sl(cqe),
        dlid_path_bits: 0,
    }
}

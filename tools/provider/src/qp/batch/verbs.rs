// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The functions of `struct ibv_qp_ex` that a program calls between `ibv_wr_start()` and
//! `ibv_wr_complete()`, while it is *in a batch*. Each function either begins a WR, or sets the
//! destination or the data of the WR that was begun last.

use super::{Batch, wr_abort, wr_complete, wr_start};
use crate::{
    bindings as c,
    error::{EINVAL, EOPNOTSUPP, ensure},
    qp::send_wqe::{self, inline_buffer},
    wr_list::{elements, sge, sges},
};
use ferry_abi::roce::{
    io::{QpType, WqeOpcode},
    wqe::{RemoteMemory, SendWqeBuilder},
};
use std::{ffi::c_void, iter};

/// Returns the `send_ops_flags` that a QP of `qp_type` can be created with.
pub(in crate::qp) fn supported_send_ops(qp_type: QpType) -> u64 {
    const SEND_OPS: [(u32, WqeOpcode); 12] = [
        (c::IBV_QP_EX_WITH_SEND, WqeOpcode::Send),
        (c::IBV_QP_EX_WITH_SEND_WITH_IMM, WqeOpcode::Send),
        (c::IBV_QP_EX_WITH_SEND_WITH_INV, WqeOpcode::Send),
        (c::IBV_QP_EX_WITH_RDMA_WRITE, WqeOpcode::RdmaWrite),
        (c::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, WqeOpcode::RdmaWrite),
        (c::IBV_QP_EX_WITH_RDMA_READ, WqeOpcode::RdmaRead),
        (c::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, WqeOpcode::CompareSwap),
        (c::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, WqeOpcode::FetchAdd),
        (c::IBV_QP_EX_WITH_ATOMIC_WRITE, WqeOpcode::AtomicWrite),
        (c::IBV_QP_EX_WITH_FLUSH, WqeOpcode::Flush),
        (c::IBV_QP_EX_WITH_LOCAL_INV, WqeOpcode::LocalInv),
        (c::IBV_QP_EX_WITH_BIND_MW, WqeOpcode::BindMw),
    ];

    let mut send_ops_flags = 0;
    for (flag, opcode) in SEND_OPS {
        if opcode.is_supported_on(qp_type) {
            send_ops_flags |= flag;
        }
    }
    // A send with invalidate has the opcode of a plain send, so the loop has allowed it on UD too.
    if qp_type.is_datagram() {
        send_ops_flags &= !c::IBV_QP_EX_WITH_SEND_WITH_INV;
    }
    send_ops_flags.into()
}

/// Gives a new QP the `ibv_wr_*()` functions.
///
/// # Safety
///
/// `verbs_qp` must be the start of a [`Qp`](crate::qp::Qp) that has a send queue.
pub(in crate::qp) unsafe fn set_ops(verbs_qp: &mut c::verbs_qp) {
    verbs_qp.comp_mask |= c::VERBS_QP_EX;
    // SAFETY: `qp_ex` starts with the union's other member, and the rest of it is still zeroed,
    // which is valid for all its fields.
    let qp_ex = unsafe { &mut verbs_qp.__bindgen_anon_1.qp_ex };
    qp_ex.wr_start = Some(wr_start);
    qp_ex.wr_complete = Some(wr_complete);
    qp_ex.wr_abort = Some(wr_abort);
    qp_ex.wr_send = Some(wr_send);
    qp_ex.wr_send_imm = Some(wr_send_imm);
    qp_ex.wr_send_inv = Some(wr_send_inv);
    qp_ex.wr_send_tso = Some(wr_send_tso);
    qp_ex.wr_rdma_write = Some(wr_rdma_write);
    qp_ex.wr_rdma_write_imm = Some(wr_rdma_write_imm);
    qp_ex.wr_rdma_read = Some(wr_rdma_read);
    qp_ex.wr_atomic_cmp_swp = Some(wr_atomic_cmp_swp);
    qp_ex.wr_atomic_fetch_add = Some(wr_atomic_fetch_add);
    qp_ex.wr_atomic_write = Some(wr_atomic_write);
    qp_ex.wr_flush = Some(wr_flush);
    qp_ex.wr_bind_mw = Some(wr_bind_mw);
    qp_ex.wr_local_inv = Some(wr_local_inv);
    qp_ex.wr_set_ud_addr = Some(wr_set_ud_addr);
    qp_ex.wr_set_xrc_srqn = Some(wr_set_xrc_srqn);
    qp_ex.wr_set_sge = Some(wr_set_sge);
    qp_ex.wr_set_sge_list = Some(wr_set_sge_list);
    qp_ex.wr_set_inline_data = Some(wr_set_inline_data);
    qp_ex.wr_set_inline_data_list = Some(wr_set_inline_data_list);
}

/// Implements `ibv_wr_send()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_send(qp_ex: *mut c::ibv_qp_ex) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    batch.begin_wr(SendWqeBuilder::send());
}

/// Implements `ibv_wr_send_imm()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_send_imm(qp_ex: *mut c::ibv_qp_ex, imm_data: c::__be32) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    batch.begin_wr(SendWqeBuilder::send().with_imm(u32::from_be(imm_data)));
}

/// Implements `ibv_wr_send_inv()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_send_inv(qp_ex: *mut c::ibv_qp_ex, invalidate_rkey: u32) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    batch.begin_wr(SendWqeBuilder::send_with_inv(invalidate_rkey));
}

/// Implements `ibv_wr_send_tso()`, by failing the batch: the device has no segmentation offload.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_send_tso(
    qp_ex: *mut c::ibv_qp_ex,
    _hdr: *mut c_void,
    _hdr_sz: u16,
    _mss: u16,
) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    batch.try_begin_wr(Err(EOPNOTSUPP));
}

/// Implements `ibv_wr_rdma_write()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_rdma_write(qp_ex: *mut c::ibv_qp_ex, rkey: u32, remote_addr: u64) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    let remote = RemoteMemory { remote_addr, rkey };
    batch.begin_wr(SendWqeBuilder::rdma_write(remote));
}

/// Implements `ibv_wr_rdma_write_imm()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_rdma_write_imm(
    qp_ex: *mut c::ibv_qp_ex,
    rkey: u32,
    remote_addr: u64,
    imm_data: c::__be32,
) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    let remote = RemoteMemory { remote_addr, rkey };
    batch.begin_wr(SendWqeBuilder::rdma_write(remote).with_imm(u32::from_be(imm_data)));
}

/// Implements `ibv_wr_rdma_read()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_rdma_read(qp_ex: *mut c::ibv_qp_ex, rkey: u32, remote_addr: u64) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    let remote = RemoteMemory { remote_addr, rkey };
    batch.begin_wr(SendWqeBuilder::rdma_read(remote));
}

/// Implements `ibv_wr_atomic_cmp_swp()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_atomic_cmp_swp(
    qp_ex: *mut c::ibv_qp_ex,
    rkey: u32,
    remote_addr: u64,
    compare: u64,
    swap: u64,
) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    let remote = RemoteMemory { remote_addr, rkey };
    batch.begin_wr(SendWqeBuilder::compare_swap(remote, compare, swap));
}

/// Implements `ibv_wr_atomic_fetch_add()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_atomic_fetch_add(
    qp_ex: *mut c::ibv_qp_ex,
    rkey: u32,
    remote_addr: u64,
    add: u64,
) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    let remote = RemoteMemory { remote_addr, rkey };
    batch.begin_wr(SendWqeBuilder::fetch_add(remote, add));
}

/// Implements `ibv_wr_atomic_write()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`. `atomic_wr` must point to 8 readable bytes.
unsafe extern "C" fn wr_atomic_write(
    qp_ex: *mut c::ibv_qp_ex,
    rkey: u32,
    remote_addr: u64,
    atomic_wr: *const c_void,
) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    // SAFETY: `atomic_wr` points to 8 readable bytes.
    let value = unsafe { atomic_wr.cast::<u64>().read_unaligned() };
    let remote = RemoteMemory { remote_addr, rkey };
    batch.begin_wr(SendWqeBuilder::atomic_write(remote, value));
}

/// Implements `ibv_wr_flush()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_flush(
    qp_ex: *mut c::ibv_qp_ex,
    rkey: u32,
    remote_addr: u64,
    length: usize,
    placement_type: u8,
    level: u8,
) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    let remote = RemoteMemory { remote_addr, rkey };
    let wqe = send_wqe::flush(remote, length as u64, placement_type.into(), level.into());
    batch.try_begin_wr(wqe);
}

/// Implements `ibv_wr_bind_mw()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`. `bind_info` must be readable, and `mw` and the MR in
/// `bind_info` must each be null or live.
unsafe extern "C" fn wr_bind_mw(
    qp_ex: *mut c::ibv_qp_ex,
    mw: *mut c::ibv_mw,
    rkey: u32,
    bind_info: *const c::ibv_mw_bind_info,
) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    // SAFETY: `bind_info` is readable.
    let bind_info = unsafe { &*bind_info };
    // SAFETY: `mw` and the MR in `bind_info` are null or live.
    let wqe = unsafe { send_wqe::bind_mw(mw, rkey, bind_info) };
    batch.try_begin_wr(wqe);
}

/// Implements `ibv_wr_local_inv()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_local_inv(qp_ex: *mut c::ibv_qp_ex, invalidate_rkey: u32) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    batch.begin_wr(SendWqeBuilder::local_inv(invalidate_rkey));
}

/// Implements `ibv_wr_set_ud_addr()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`. `ah` must be null or a live AH of this provider.
unsafe extern "C" fn wr_set_ud_addr(
    qp_ex: *mut c::ibv_qp_ex,
    ah: *mut c::ibv_ah,
    remote_qpn: u32,
    remote_qkey: u32,
) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    batch.step(|sq, producer| {
        ensure(sq.rules.qp_type.is_datagram(), EINVAL)?;
        producer.batch.needs_ud_addr = false;
        let wqe = producer.batch.wqe.as_mut().ok_or(EINVAL)?;
        // SAFETY: `ah` is null or a live AH of this provider.
        unsafe { send_wqe::set_ud_addr(wqe, ah, remote_qpn, remote_qkey) }
    });
}

/// Implements `ibv_wr_set_xrc_srqn()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_set_xrc_srqn(qp_ex: *mut c::ibv_qp_ex, remote_srqn: u32) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    batch.step(|sq, producer| {
        ensure(sq.rules.qp_type == QpType::XrcInitiator, EINVAL)?;
        let wqe = producer.batch.wqe.as_mut().ok_or(EINVAL)?;
        wqe.set_remote_srqn(remote_srqn);
        Ok(())
    });
}

/// Implements `ibv_wr_set_sge()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_set_sge(qp_ex: *mut c::ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    let sg_list = iter::once(sge(lkey, addr, length));
    batch.set_data(|wqe, ring, memory| wqe.set_sg_list(ring, memory, sg_list));
}

/// Implements `ibv_wr_set_sge_list()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`. `sg_list` must have `num_sge` readable elements.
unsafe extern "C" fn wr_set_sge_list(
    qp_ex: *mut c::ibv_qp_ex,
    num_sge: usize,
    sg_list: *const c::ibv_sge,
) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    // SAFETY: `sg_list` has `num_sge` readable elements.
    let sg_list = unsafe { sges(sg_list, num_sge) };
    batch.set_data(|wqe, ring, memory| wqe.set_sg_list(ring, memory, sg_list));
}

/// Implements `ibv_wr_set_inline_data()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`. `addr` must point to `length` readable bytes.
unsafe extern "C" fn wr_set_inline_data(
    qp_ex: *mut c::ibv_qp_ex,
    addr: *mut c_void,
    length: usize,
) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    batch.set_data(|wqe, ring, memory| {
        // SAFETY: `addr` points to `length` readable bytes.
        let buffer = unsafe { inline_buffer(addr.cast(), length) };
        wqe.set_inline_data(ring, memory, iter::once(buffer))
    });
}

/// Implements `ibv_wr_set_inline_data_list()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`. `buf_list` must have `num_buf` readable elements,
/// each of which describes readable memory.
unsafe extern "C" fn wr_set_inline_data_list(
    qp_ex: *mut c::ibv_qp_ex,
    num_buf: usize,
    buf_list: *const c::ibv_data_buf,
) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    // SAFETY: `buf_list` has `num_buf` readable elements.
    let buf_list = unsafe { elements(buf_list, num_buf) };
    // SAFETY: Each element describes readable memory.
    let buffers = buf_list.map(|buf| unsafe { inline_buffer(buf.addr.cast(), buf.length) });
    batch.set_data(|wqe, ring, memory| wqe.set_inline_data(ring, memory, buffers));
}

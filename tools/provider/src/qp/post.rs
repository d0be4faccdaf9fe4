// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ibv_post_send()` and `ibv_post_recv()`, which write a list of WRs to a QP's work queue.
//!
//! A send WR is *valid* if the union members that its opcode and the QP's type select are
//! initialised, the objects in them are null or live, and it has `num_sge` readable SGEs. With
//! `IBV_SEND_INLINE`, the memory that those SGEs describe must be readable too.

use super::{
    Qp,
    send_wqe::{self, SendRules, accepts_sends, inline_buffer},
    work_queue::WorkQueue,
};
use crate::{
    bindings as c,
    error::{EINVAL, Result},
    object::VerbsObject,
    queue_pages::RingMemory,
    wr_list::{LinkedWr, WrList, elements, sges},
};
use ferry_abi::{
    admin::QpState,
    roce::{
        io::QpType,
        queue::WorkRing,
        wqe::{RemoteMemory, SendWqeBuilder},
    },
};
use std::{ffi::c_int, ptr};

/// Fails the first WR of `wrs` with `EINVAL`. An empty list succeeds.
#[cold]
fn refuse<W: LinkedWr>(wrs: WrList<W>) -> c_int {
    wrs.post_each(|_| Err(EINVAL))
}

/// Posts `wrs` to `queue`, a work queue of `qp`, and returns the verb's status.
///
/// `accepts_wrs` tells whether the QP's state allows posting. `write_wqe` writes one WR at the head
/// of the ring, and advances the head.
#[inline(always)]
fn post_list<W: LinkedWr, B>(
    qp: &Qp,
    queue: &WorkQueue<B>,
    wrs: WrList<W>,
    accepts_wrs: impl FnOnce(Option<QpState>) -> bool,
    mut write_wqe: impl FnMut(&mut WorkRing, &W) -> Result,
) -> c_int {
    let mut producer = queue.producer.lock();
    // The state is read under the lock, so that a reset discards every WR that has passed the
    // check.
    if !accepts_wrs(queue.qp_state()) {
        return refuse(wrs);
    }
    // The compiler can keep this copy of the ring's state in registers. It would reload
    // `producer.ring` after each store to a WQE, since it cannot tell that the WQE does not overlap
    // that field.
    let mut ring = producer.ring;
    let status = wrs.post_each(|wr| write_wqe(&mut ring, wr));
    let has_posted = ring.head() != producer.ring.head();
    producer.ring = ring;
    if has_posted {
        queue.publish(&ring, qp.qp_num());
    }
    status
}

/// Returns the immediate data of `wr` in the CPU's byte order.
///
/// # Safety
///
/// `wr` must be valid, and have an opcode with immediate data.
#[inline(always)]
unsafe fn imm_data(wr: &c::ibv_send_wr) -> u32 {
    // SAFETY: The opcode selects `imm_data`.
    u32::from_be(unsafe { wr.__bindgen_anon_1.imm_data })
}

/// Returns the target of an RDMA read or write.
///
/// # Safety
///
/// `wr` must be valid, and be an RDMA read or write.
#[inline(always)]
unsafe fn rdma_target(wr: &c::ibv_send_wr) -> RemoteMemory {
    // SAFETY: The opcode selects `wr.rdma`.
    let rdma = unsafe { &wr.wr.rdma };
    RemoteMemory {
        remote_addr: rdma.remote_addr,
        rkey: rdma.rkey,
    }
}

/// Starts the WQE for the operation of `wr`.
///
/// # Safety
///
/// `wr` must be valid.
#[inline(always)]
unsafe fn start_wqe(wr: &c::ibv_send_wr) -> Result<SendWqeBuilder> {
    match wr.opcode {
        c::IBV_WR_SEND => Ok(SendWqeBuilder::send()),
        c::IBV_WR_SEND_WITH_IMM => {
            // SAFETY: This opcode has immediate data.
            let imm_data = unsafe { imm_data(wr) };
            Ok(SendWqeBuilder::send().with_imm(imm_data))
        }
        c::IBV_WR_SEND_WITH_INV => {
            // SAFETY: This opcode selects `invalidate_rkey`.
            let invalidate_rkey = unsafe { wr.__bindgen_anon_1.invalidate_rkey };
            Ok(SendWqeBuilder::send_with_inv(invalidate_rkey))
        }
        c::IBV_WR_RDMA_WRITE => {
            // SAFETY: `wr` is an RDMA write.
            let remote = unsafe { rdma_target(wr) };
            Ok(SendWqeBuilder::rdma_write(remote))
        }
        c::IBV_WR_RDMA_WRITE_WITH_IMM => {
            // SAFETY: `wr` is an RDMA write.
            let remote = unsafe { rdma_target(wr) };
            // SAFETY: This opcode has immediate data.
            let imm_data = unsafe { imm_data(wr) };
            Ok(SendWqeBuilder::rdma_write(remote).with_imm(imm_data))
        }
        c::IBV_WR_RDMA_READ => {
            // SAFETY: `wr` is an RDMA read.
            let remote = unsafe { rdma_target(wr) };
            Ok(SendWqeBuilder::rdma_read(remote))
        }
        c::IBV_WR_ATOMIC_CMP_AND_SWP | c::IBV_WR_ATOMIC_FETCH_AND_ADD => {
            // SAFETY: These opcodes select `wr.atomic`.
            let atomic = unsafe { &wr.wr.atomic };
            let remote = RemoteMemory {
                remote_addr: atomic.remote_addr,
                rkey: atomic.rkey,
            };
            if wr.opcode == c::IBV_WR_ATOMIC_CMP_AND_SWP {
                let compare = atomic.compare_add;
                Ok(SendWqeBuilder::compare_swap(remote, compare, atomic.swap))
            } else {
                Ok(SendWqeBuilder::fetch_add(remote, atomic.compare_add))
            }
        }
        c::IBV_WR_LOCAL_INV => {
            // SAFETY: This opcode selects `invalidate_rkey`.
            let invalidate_rkey = unsafe { wr.__bindgen_anon_1.invalidate_rkey };
            Ok(SendWqeBuilder::local_inv(invalidate_rkey))
        }
        c::IBV_WR_BIND_MW => {
            // SAFETY: This opcode selects `bind_mw`.
            let bind = unsafe { &wr.__bindgen_anon_2.bind_mw };
            // SAFETY: The MW and the MR of a valid WR are null or live.
            unsafe { send_wqe::bind_mw(bind.mw, bind.rkey, &bind.bind_info) }
        }
        _ => Err(EINVAL),
    }
}

/// Writes the SGEs of `wr`, or its inline data, to the slot at the head of `ring`.
///
/// # Safety
///
/// `wr` must be valid.
#[inline(always)]
unsafe fn write_data(
    wqe: &mut SendWqeBuilder,
    ring: &WorkRing,
    memory: RingMemory,
    wr: &c::ibv_send_wr,
) -> Result {
    let num_sge = usize::try_from(wr.num_sge).map_err(|_| EINVAL)?;
    if wr.send_flags & c::IBV_SEND_INLINE == 0 {
        // SAFETY: A valid WR has `num_sge` readable SGEs.
        let sg_list = unsafe { sges(wr.sg_list, num_sge) };
        wqe.set_sg_list(ring, &memory, sg_list)?;
    } else {
        // SAFETY: A valid WR has `num_sge` readable SGEs.
        let sg_list = unsafe { elements(wr.sg_list, num_sge) };
        let buffers = sg_list.map(|sge| {
            let addr = ptr::with_exposed_provenance(sge.addr as usize);
            // SAFETY: The SGEs of a valid inline WR describe readable memory.
            unsafe { inline_buffer(addr, sge.length as usize) }
        });
        wqe.set_inline_data(ring, &memory, buffers)?;
    }
    Ok(())
}

/// Writes the WQE for `wr` at the head of `ring`, and advances the head.
///
/// # Safety
///
/// `wr` must be valid for the QP that `rules` belong to.
#[inline(always)]
unsafe fn write_send_wqe(
    rules: &SendRules,
    ring: &mut WorkRing,
    memory: RingMemory,
    wr: &c::ibv_send_wr,
) -> Result {
    // SAFETY: `wr` is valid.
    let mut wqe = unsafe { start_wqe(wr) }?;
    rules.apply(&mut wqe, wr.send_flags)?;
    match rules.qp_type {
        QpType::Ud => {
            // SAFETY: A UD QP selects `wr.ud`.
            let ud = unsafe { &wr.wr.ud };
            // SAFETY: The AH of a valid WR is null or live.
            unsafe { send_wqe::set_ud_addr(&mut wqe, ud.ah, ud.remote_qpn, ud.remote_qkey) }?;
        }
        QpType::XrcInitiator => {
            // SAFETY: An XRC QP selects `qp_type.xrc`.
            let remote_srqn = unsafe { wr.qp_type.xrc.remote_srqn };
            wqe.set_remote_srqn(remote_srqn);
        }
        _ => {}
    }
    if wqe.has_data() {
        // SAFETY: `wr` is valid.
        unsafe { write_data(&mut wqe, ring, memory, wr) }?;
    }
    wqe.finish(ring, &memory);
    ring.advance();
    Ok(())
}

/// Implements `ibv_post_send()`.
///
/// # Safety
///
/// `qp` must be a live QP of this provider. `wr` must be null or start a list of valid WRs, and
/// `bad_wr` must be valid for writing.
// SAFETY: No other library defines symbols with the prefix `ferrydv_`.
#[unsafe(export_name = "ferrydv_post_send")]
pub(crate) unsafe extern "C" fn post_send(
    qp: *mut c::ibv_qp,
    wr: *mut c::ibv_send_wr,
    bad_wr: *mut *mut c::ibv_send_wr,
) -> c_int {
    // SAFETY: `qp` is a live QP of this provider.
    let qp = unsafe { Qp::from_verbs(qp) };
    // SAFETY: The list is readable, and `bad_wr` is writable, until this verb returns.
    let wrs = unsafe { WrList::new(wr, bad_wr) };
    let Some(sq) = &qp.sq else {
        return refuse(wrs);
    };
    post_list(qp, &sq.queue, wrs, accepts_sends, |ring, wr| {
        sq.queue.wr_ids.reserve(ring, wr.wr_id)?;
        // SAFETY: Each WR of the list is valid for this QP.
        unsafe { write_send_wqe(&sq.rules, ring, sq.queue.memory, wr) }
    })
}

/// Implements `ibv_post_recv()`.
///
/// # Safety
///
/// `qp` must be a live QP of this provider. `wr` must be null or start a list of readable WRs, each
/// with `num_sge` readable SGEs, and `bad_wr` must be valid for writing.
// SAFETY: No other library defines symbols with the prefix `ferrydv_`.
#[unsafe(export_name = "ferrydv_post_recv")]
pub(crate) unsafe extern "C" fn post_recv(
    qp: *mut c::ibv_qp,
    wr: *mut c::ibv_recv_wr,
    bad_wr: *mut *mut c::ibv_recv_wr,
) -> c_int {
    // SAFETY: `qp` is a live QP of this provider.
    let qp = unsafe { Qp::from_verbs(qp) };
    // SAFETY: The list is readable, and `bad_wr` is writable, until this verb returns.
    let wrs = unsafe { WrList::new(wr, bad_wr) };
    let Some(rq) = &qp.rq else {
        return refuse(wrs);
    };
    let accepts_receives = |qp_state| qp_state != Some(QpState::Reset);
    post_list(qp, rq, wrs, accepts_receives, |ring, wr| {
        rq.wr_ids.reserve(ring, wr.wr_id)?;
        let memory = rq.memory;
        // SAFETY: Each WR of the list has `num_sge` readable SGEs.
        let sg_list = unsafe { sges(wr.sg_list, wr.num_sge as usize) };
        // The device copies a receive WQE's tag to its CQE. `wr_ids` finds a WR by its sequence
        // number in the ring, so that number is the tag.
        let tag = ring.head();
        ring.write_recv_wqe(&memory, tag, sg_list).ok_or(EINVAL)?;
        ring.advance();
        Ok(())
    })
}

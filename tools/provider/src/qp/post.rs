// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ibv_post_send` and `ibv_post_recv`.

use super::{
    Qp,
    descriptor::{Request, Rules, takes_sends},
    queue::WorkQueue,
};
use crate::{
    bindings as c,
    error::{EINVAL, Result},
    memory::Words,
    object::Object,
    request::{Linked, buffers, post_each},
};
use ferry_abi::{
    admin::QpState,
    roce::{admin::QpType, io::WqeOpcode, queue::WorkRing},
};
use std::ffi::c_int;

/// # Safety
///
/// `list` is null or starts a valid list of requests, and `bad` is valid for writes.
#[cold]
unsafe fn refuse<T: Linked>(list: *mut T, bad: *mut *mut T) -> c_int {
    // SAFETY: By the caller's promise.
    unsafe { post_each(list, bad, |_| Err(EINVAL)) }
}

/// Posts a list to a queue whose state `accepts` it. `put` writes one request.
///
/// # Safety
///
/// `list` is null or starts a valid list of requests, and `bad` is valid for writes.
#[inline(always)]
unsafe fn post<T: Linked, U>(
    (qp, queue): (&Qp, &WorkQueue<U>),
    (list, bad): (*mut T, *mut *mut T),
    accepts: impl FnOnce(Option<QpState>) -> bool,
    mut put: impl FnMut(&mut WorkRing, &T) -> Result,
) -> c_int {
    let (ring, _) = &mut *queue.poster.lock();
    // Under the lock, so that a reset forgets whatever got in before it.
    if !accepts(queue.state()) {
        // SAFETY: By the caller's promise.
        return unsafe { refuse(list, bad) };
    }
    // The compiler cannot tell that writing to the queue leaves `ring` alone.
    let mut copy = *ring;
    // SAFETY: By the caller's promise.
    let status = unsafe { post_each(list, bad, |request| put(&mut copy, request)) };
    let any = copy.head() != ring.head();
    *ring = copy;
    if any {
        queue.publish(&copy, qp.number());
    }
    status
}

/// # Safety
///
/// `wr` is valid for its opcode.
#[inline(always)]
unsafe fn operation(wr: &c::ibv_send_wr) -> Result<Request> {
    // SAFETY: The opcode says which members of the unions hold something.
    unsafe {
        let rdma = |operation| Request::rdma(operation, wr.wr.rdma.rkey, wr.wr.rdma.remote_addr);
        let (word, atomic) = (&wr.__bindgen_anon_1, &wr.wr.atomic);
        Ok(match wr.opcode {
            c::IBV_WR_SEND => Request::new(WqeOpcode::Send),
            c::IBV_WR_SEND_WITH_IMM => Request::new(WqeOpcode::Send).with_immediate(word.imm_data),
            c::IBV_WR_SEND_WITH_INV => Request::send_and_invalidate(word.invalidate_rkey),
            c::IBV_WR_RDMA_WRITE => rdma(WqeOpcode::RdmaWrite),
            c::IBV_WR_RDMA_WRITE_WITH_IMM => {
                rdma(WqeOpcode::RdmaWrite).with_immediate(word.imm_data)
            }
            c::IBV_WR_RDMA_READ => rdma(WqeOpcode::RdmaRead),
            c::IBV_WR_ATOMIC_CMP_AND_SWP => Request::compare_swap(
                atomic.rkey,
                atomic.remote_addr,
                atomic.compare_add,
                atomic.swap,
            ),
            c::IBV_WR_ATOMIC_FETCH_AND_ADD => Request::atomic(
                WqeOpcode::FetchAdd,
                atomic.rkey,
                atomic.remote_addr,
                atomic.compare_add,
            ),
            c::IBV_WR_LOCAL_INV => Request::invalidate(word.invalidate_rkey),
            c::IBV_WR_BIND_MW => {
                let bind = &wr.__bindgen_anon_2.bind_mw;
                Request::bind(bind.mw, bind.rkey, &bind.bind_info)?
            }
            _ => return Err(EINVAL),
        })
    }
}

/// # Safety
///
/// `wr` is valid for its opcode and for the QP's transport.
#[inline(always)]
unsafe fn put_send(
    rules: &Rules,
    ring: &mut WorkRing,
    words: Words,
    wr: &c::ibv_send_wr,
) -> Result {
    // SAFETY: By the caller's promise.
    unsafe {
        let mut request = operation(wr)?;
        rules.admit(&mut request, wr.send_flags)?;
        match rules.transport {
            QpType::Ud => {
                request.set_destination(wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey)?
            }
            QpType::XrcInitiator => request.set_srq(wr.qp_type.xrc.remote_srqn),
            _ => {}
        }
        if request.has_data() {
            let count = usize::try_from(wr.num_sge).map_err(|_| EINVAL)?;
            if wr.send_flags & c::IBV_SEND_INLINE == 0 {
                request.put_buffers(ring, words, buffers(wr.sg_list, count))?;
            } else {
                let pieces = buffers(wr.sg_list, count)
                    .map(|piece| (piece.addr.get() as usize, piece.length as usize));
                request.put_inline(ring, words, pieces)?;
            }
        }
        request.put(ring, words);
    }
    Ok(())
}

// SAFETY: The name is in this library's own prefix.
#[unsafe(export_name = "ferrydv_post_send")]
pub(crate) unsafe extern "C" fn post_send(
    qp: *mut c::ibv_qp,
    list: *mut c::ibv_send_wr,
    bad: *mut *mut c::ibv_send_wr,
) -> c_int {
    // SAFETY: The verbs' contract.
    unsafe {
        let qp = Qp::from_verbs(qp);
        let Some(sender) = &qp.send else {
            return refuse(list, bad);
        };
        let queue = &sender.queue;
        post((qp, queue), (list, bad), takes_sends, |ring, wr| {
            queue.ledger.enter(ring, wr.wr_id)?;
            put_send(&sender.rules, ring, queue.words, wr)
        })
    }
}

// SAFETY: The name is in this library's own prefix.
#[unsafe(export_name = "ferrydv_post_recv")]
pub(crate) unsafe extern "C" fn post_recv(
    qp: *mut c::ibv_qp,
    list: *mut c::ibv_recv_wr,
    bad: *mut *mut c::ibv_recv_wr,
) -> c_int {
    let takes_receives = |state| state != Some(QpState::Reset);
    // SAFETY: The verbs' contract.
    unsafe {
        let qp = Qp::from_verbs(qp);
        let Some(queue) = &qp.recv else {
            return refuse(list, bad);
        };
        post((qp, queue), (list, bad), takes_receives, |ring, wr| {
            queue.ledger.enter(ring, wr.wr_id)?;
            let (words, buffers) = (queue.words, buffers(wr.sg_list, wr.num_sge as usize));
            ring.write_recv_wqe(&words, ring.head(), buffers)
                .ok_or(EINVAL)?;
            ring.advance();
            Ok(())
        })
    }
}

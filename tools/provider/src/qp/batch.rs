// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ibv_wr_start` and its kin. The send queue stays locked until the batch is completed or aborted.
//!
//! A request is finished when the next one begins, since only then are its setters over.

use super::{
    Qp, Sender,
    descriptor::{Request, takes_sends},
};
use crate::{
    bindings as c,
    error::{EINVAL, EOPNOTSUPP, Errno, Result, ensure},
    lock::Guard,
    object::Object,
    request::{buffer, buffers},
};
use ferry_abi::roce::{admin::QpType, io::WqeOpcode, queue::WorkRing};
use std::{
    ffi::{c_int, c_void},
    iter,
};

type Verbs = *mut c::ibv_qp_ex;

#[derive(Default)]
pub(super) struct Batch {
    /// The count of its first request.
    first: u32,
    /// The request at the ring's head, which has room.
    open: Option<Request>,
    /// That request is a datagram with no destination yet.
    unaddressed: bool,
    /// The first mistake, which fails the whole batch.
    error: Option<Errno>,
}

impl Batch {
    #[inline(always)]
    fn finish_request(&mut self, sender: &Sender, ring: &mut WorkRing) -> Result {
        if let Some(request) = self.open.take() {
            ensure(!self.unaddressed, EINVAL)?;
            request.put(ring, sender.queue.words);
        }
        Ok(())
    }
}

/// The `send_ops_flags` that a QP of `transport` can have.
pub(super) fn operations(transport: QpType) -> u64 {
    let with_invalidate = if transport.is_datagram() {
        0
    } else {
        c::IBV_QP_EX_WITH_SEND_WITH_INV
    };
    [
        (
            WqeOpcode::Send,
            c::IBV_QP_EX_WITH_SEND | c::IBV_QP_EX_WITH_SEND_WITH_IMM | with_invalidate,
        ),
        (
            WqeOpcode::RdmaWrite,
            c::IBV_QP_EX_WITH_RDMA_WRITE | c::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
        ),
        (WqeOpcode::RdmaRead, c::IBV_QP_EX_WITH_RDMA_READ),
        (WqeOpcode::CompareSwap, c::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP),
        (WqeOpcode::FetchAdd, c::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD),
        (WqeOpcode::AtomicWrite, c::IBV_QP_EX_WITH_ATOMIC_WRITE),
        (WqeOpcode::Flush, c::IBV_QP_EX_WITH_FLUSH),
        (WqeOpcode::LocalInv, c::IBV_QP_EX_WITH_LOCAL_INV),
        (WqeOpcode::BindMw, c::IBV_QP_EX_WITH_BIND_MW),
    ]
    .into_iter()
    .filter(|(operation, _)| operation.is_supported_on(transport))
    .fold(0, |all, (_, flags)| all | u64::from(flags))
}

/// # Safety
///
/// `qp` lives for `'a`, and has been given these verbs by [`install`].
#[inline(always)]
unsafe fn sender<'a>(qp: Verbs) -> &'a Sender {
    // SAFETY: Only a QP that can send is given them.
    unsafe { Qp::from_verbs(qp.cast()).send.as_ref().unwrap_unchecked() }
}

/// # Safety
///
/// `qp` was given these verbs by [`install`], and this thread is between its `wr_start` and its
/// `wr_complete` or `wr_abort`. It lives for `'a`.
#[inline(always)]
unsafe fn resume<'a>(qp: Verbs) -> (&'a Sender, Guard<'a, (WorkRing, Batch)>) {
    // SAFETY: Each verb of a batch but the last keeps the lock.
    unsafe { (sender(qp), sender(qp).queue.poster.resume()) }
}

/// Takes a step in a batch, unless that has failed.
///
/// # Safety
///
/// `qp` was given these verbs by [`install`], and this thread is between its `wr_start` and its
/// `wr_complete` or `wr_abort`.
#[inline(always)]
unsafe fn step(qp: Verbs, step: impl FnOnce(&Sender, &mut WorkRing, &mut Batch) -> Result) {
    // SAFETY: By the caller's promise.
    let (sender, mut guard) = unsafe { resume(qp) };
    let (ring, batch) = &mut *guard;
    if batch.error.is_none() {
        if let Err(error) = step(sender, ring, batch) {
            batch.error = Some(error);
        }
    }
    guard.keep();
}

/// Begins a request.
///
/// # Safety
///
/// `qp` was given these verbs by [`install`], and this thread is between its `wr_start` and its
/// `wr_complete` or `wr_abort`.
#[inline(always)]
unsafe fn begin(qp: Verbs, request: Result<Request>) {
    // SAFETY: By the caller's promise. The two fields are for whoever is in a batch.
    unsafe {
        step(qp, |sender, ring, batch| {
            batch.finish_request(sender, ring)?;
            let mut request = request?;
            sender.rules.admit(&mut request, (*qp).wr_flags)?;
            sender.queue.ledger.enter(ring, (*qp).wr_id)?;
            batch.open = Some(request);
            batch.unaddressed = sender.rules.transport.is_datagram();
            Ok(())
        })
    }
}

/// Gives the open request its data, if it has a use for any.
///
/// # Safety
///
/// `qp` was given these verbs by [`install`], and this thread is between its `wr_start` and its
/// `wr_complete` or `wr_abort`.
#[inline(always)]
unsafe fn set_data(qp: Verbs, put: impl FnOnce(&mut Request, &WorkRing, &Sender) -> Result) {
    // SAFETY: By the caller's promise.
    unsafe {
        step(qp, |sender, ring, batch| {
            let request = batch.open.as_mut().ok_or(EINVAL)?;
            if request.has_data() {
                put(request, ring, sender)
            } else {
                Ok(())
            }
        })
    }
}

unsafe extern "C" fn start(qp: Verbs) {
    // SAFETY: The verbs' contract.
    let queue = &unsafe { sender(qp) }.queue;
    let mut guard = queue.poster.lock();
    let (ring, batch) = &mut *guard;
    batch.first = ring.head();
    batch.open = None;
    batch.error = ensure(takes_sends(queue.state()), EINVAL).err();
    guard.keep();
}

unsafe extern "C" fn complete(qp: Verbs) -> c_int {
    // SAFETY: The verbs' contract.
    let ((sender, mut guard), qp) = unsafe { (resume(qp), Qp::from_verbs(qp.cast())) };
    let (ring, batch) = &mut *guard;
    if let Some(error) = batch
        .error
        .or_else(|| batch.finish_request(sender, ring).err())
    {
        ring.rewind_to(batch.first);
        return error.0;
    }
    if ring.head() != batch.first {
        sender.queue.publish(ring, qp.number());
    }
    0
}

unsafe extern "C" fn abort(qp: Verbs) {
    // SAFETY: The verbs' contract.
    let (_, mut guard) = unsafe { resume(qp) };
    let (ring, batch) = &mut *guard;
    ring.rewind_to(batch.first);
}

/// Defines verbs that are steps in a batch, and `install_steps`, which gives them to a QP.
macro_rules! steps {
    ($($name:ident($($argument:ident: $type:ty),*) => $body:expr;)*) => {
        fn install_steps(verbs: &mut c::ibv_qp_ex) {$(
            unsafe extern "C" fn $name($($argument: $type),*) {
                // SAFETY: The verbs' contract, by which a batch has been started.
                unsafe { $body }
            }
            verbs.$name = Some($name);
        )*}
    };
}

steps! {
    wr_send(qp: Verbs) => begin(qp, Ok(Request::new(WqeOpcode::Send)));
    wr_send_imm(qp: Verbs, data: u32) =>
        begin(qp, Ok(Request::new(WqeOpcode::Send).with_immediate(data)));
    wr_send_inv(qp: Verbs, key: u32) => begin(qp, Ok(Request::send_and_invalidate(key)));
    wr_send_tso(qp: Verbs, _header: *mut c_void, _size: u16, _segment: u16) =>
        begin(qp, Err(EOPNOTSUPP));
    wr_rdma_write(qp: Verbs, key: u32, address: u64) =>
        begin(qp, Ok(Request::rdma(WqeOpcode::RdmaWrite, key, address)));
    wr_rdma_write_imm(qp: Verbs, key: u32, address: u64, data: u32) =>
        begin(qp, Ok(Request::rdma(WqeOpcode::RdmaWrite, key, address).with_immediate(data)));
    wr_rdma_read(qp: Verbs, key: u32, address: u64) =>
        begin(qp, Ok(Request::rdma(WqeOpcode::RdmaRead, key, address)));
    wr_atomic_cmp_swp(qp: Verbs, key: u32, address: u64, compare: u64, swap: u64) =>
        begin(qp, Ok(Request::compare_swap(key, address, compare, swap)));
    wr_atomic_fetch_add(qp: Verbs, key: u32, address: u64, addend: u64) =>
        begin(qp, Ok(Request::atomic(WqeOpcode::FetchAdd, key, address, addend)));
    wr_atomic_write(qp: Verbs, key: u32, address: u64, value: *const c_void) => {
        let value = value.cast::<u64>().read_unaligned();
        begin(qp, Ok(Request::atomic(WqeOpcode::AtomicWrite, key, address, value)))
    };
    wr_flush(qp: Verbs, key: u32, address: u64, length: usize, kinds: u8, level: u8) =>
        begin(qp, Request::flush(key, address, length as u64, kinds.into(), level.into()));
    wr_bind_mw(qp: Verbs, mw: *mut c::ibv_mw, key: u32, info: *const c::ibv_mw_bind_info) =>
        begin(qp, Request::bind(mw, key, &*info));
    wr_local_inv(qp: Verbs, key: u32) => begin(qp, Ok(Request::invalidate(key)));

    wr_set_ud_addr(qp: Verbs, ah: *mut c::ibv_ah, peer: u32, qkey: u32) =>
        step(qp, |sender, _, batch| {
            ensure(sender.rules.transport.is_datagram(), EINVAL)?;
            batch.unaddressed = false;
            batch.open.as_mut().ok_or(EINVAL)?.set_destination(ah, peer, qkey)
        });
    wr_set_xrc_srqn(qp: Verbs, srq: u32) =>
        step(qp, |sender, _, batch| {
            ensure(sender.rules.transport == QpType::XrcInitiator, EINVAL)?;
            batch.open.as_mut().ok_or(EINVAL).map(|request| request.set_srq(srq))
        });
    wr_set_sge(qp: Verbs, key: u32, address: u64, length: u32) =>
        set_data(qp, |request, ring, sender| {
            request.put_buffers(ring, sender.queue.words, iter::once(buffer(key, address, length)))
        });
    wr_set_sge_list(qp: Verbs, count: usize, list: *const c::ibv_sge) =>
        set_data(qp, |request, ring, sender| {
            request.put_buffers(ring, sender.queue.words, buffers(list, count))
        });
    wr_set_inline_data(qp: Verbs, start: *mut c_void, length: usize) =>
        set_data(qp, |request, ring, sender| {
            let piece = (start.expose_provenance(), length);
            request.put_inline(ring, sender.queue.words, iter::once(piece))
        });
    wr_set_inline_data_list(qp: Verbs, count: usize, list: *const c::ibv_data_buf) =>
        set_data(qp, |request, ring, sender| {
            let pieces = (0..count).map(|index| &*list.add(index));
            let pieces = pieces.map(|piece| (piece.addr.expose_provenance(), piece.length));
            request.put_inline(ring, sender.queue.words, pieces)
        });
}

/// # Safety
///
/// `qp` is the start of a [`Qp`] that has a send queue.
pub(super) unsafe fn install(qp: &mut c::verbs_qp) {
    qp.comp_mask |= c::VERBS_QP_EX;
    // SAFETY: The union's members start alike, and the rest of this one is zeros, which are valid.
    let verbs = unsafe { &mut qp.__bindgen_anon_1.qp_ex };
    verbs.wr_start = Some(start);
    verbs.wr_complete = Some(complete);
    verbs.wr_abort = Some(abort);
    install_steps(verbs);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The extended way to poll a CQ: `ibv_start_poll()`, `ibv_next_poll()`, `ibv_end_poll()` and the
//! `ibv_wc_read_*()` functions.
//!
//! A thread is *polling* a CQ from an `ibv_start_poll()` that succeeds until its `ibv_end_poll()`.
//! For all that time it holds the lock of the CQ's current completion.

use super::{
    Cq,
    poller::{Completion, Timestamp},
};
use crate::{
    bindings as c,
    error::{EINVAL, ENOENT},
    lock::Guard,
    object::VerbsObject,
};
use std::{ffi::c_int, mem::ManuallyDrop};

/// The fields of a completion that `ibv_create_cq_ex()` can ask for.
pub(super) const SUPPORTED_WC_FLAGS: u64 = (c::IBV_WC_EX_WITH_BYTE_LEN
    | c::IBV_WC_EX_WITH_IMM
    | c::IBV_WC_EX_WITH_QP_NUM
    | c::IBV_WC_EX_WITH_SRC_QP
    | c::IBV_WC_EX_WITH_SLID
    | c::IBV_WC_EX_WITH_SL
    | c::IBV_WC_EX_WITH_DLID_PATH_BITS
    | c::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP) as u64;

/// Returns the current completion of a CQ that this thread is polling.
///
/// # Safety
///
/// `cq_ex` must be a CQ of this provider that is live for `'a`, and this thread must be polling it.
#[inline]
unsafe fn current_completion<'a>(cq_ex: *mut c::ibv_cq_ex) -> ManuallyDrop<Guard<'a, Completion>> {
    // SAFETY: `cq_ex` is a live CQ of this provider, and an `ibv_cq_ex` overlays its `ibv_cq`.
    let cq = unsafe { Cq::from_verbs(cq_ex.cast()) };
    // SAFETY: `start_poll` has left the lock held by this thread, and no guard outlives its verb.
    unsafe { cq.current.resume() }
}

/// Polls the next completion into `current`. Returns 0, or `ENOENT` if there is none.
///
/// # Safety
///
/// `cq_ex` must be a live CQ of this provider, and `current` must be its locked current completion.
#[inline(always)]
unsafe fn advance(cq_ex: *mut c::ibv_cq_ex, current: &mut Completion) -> c_int {
    // SAFETY: `cq_ex` is a live CQ of this provider, and an `ibv_cq_ex` overlays its `ibv_cq`.
    let cq = unsafe { Cq::from_verbs(cq_ex.cast()) };
    let polled = cq.poller.lock().poll_one(Timestamp::Read);
    let Some(completion) = polled else {
        return ENOENT.0;
    };
    *current = completion;
    // SAFETY: Only the thread that holds the lock of `current` accesses `wr_id`.
    unsafe { (*cq_ex).wr_id = completion.wc.wr_id };
    // SAFETY: Only the thread that holds the lock of `current` accesses `status`.
    unsafe { (*cq_ex).status = completion.wc.status };
    0
}

/// Implements `ibv_start_poll()`.
///
/// # Safety
///
/// `cq_ex` must be a live CQ of this provider, and `attr` must be null or readable.
unsafe extern "C" fn start_poll(cq_ex: *mut c::ibv_cq_ex, attr: *mut c::ibv_poll_cq_attr) -> c_int {
    // SAFETY: `attr` is null or readable.
    let attr = unsafe { attr.as_ref() };
    if attr.is_some_and(|attr| attr.comp_mask != 0) {
        return EINVAL.0;
    }
    // SAFETY: `cq_ex` is a live CQ of this provider, and an `ibv_cq_ex` overlays its `ibv_cq`.
    let cq = unsafe { Cq::from_verbs(cq_ex.cast()) };
    let mut current = cq.current.lock();
    // SAFETY: `cq_ex` is live, and `current` has just been locked.
    let status = unsafe { advance(cq_ex, &mut current) };
    // After a failure the program does not call `ibv_end_poll()`.
    if status == 0 {
        current.keep_locked();
    }
    status
}

/// Implements `ibv_next_poll()`.
///
/// # Safety
///
/// This thread must be polling `cq_ex`.
unsafe extern "C" fn next_poll(cq_ex: *mut c::ibv_cq_ex) -> c_int {
    // SAFETY: This thread is polling `cq_ex`.
    let mut current = unsafe { current_completion(cq_ex) };
    // SAFETY: A CQ that is being polled is live, and `current` is its locked completion.
    unsafe { advance(cq_ex, &mut current) }
}

/// Implements `ibv_end_poll()`.
///
/// # Safety
///
/// This thread must be polling `cq_ex`.
unsafe extern "C" fn end_poll(cq_ex: *mut c::ibv_cq_ex) {
    // SAFETY: This thread is polling `cq_ex`.
    let current = unsafe { current_completion(cq_ex) };
    drop(ManuallyDrop::into_inner(current));
}

/// Defines the functions behind `ibv_wc_read_*()`, each of which returns a field of the current
/// completion.
macro_rules! read_functions {
    ($($name:ident -> $type:ty = |$completion:ident| $value:expr;)*) => {$(
        /// # Safety
        ///
        /// This thread must be polling `cq_ex`.
        unsafe extern "C" fn $name(cq_ex: *mut c::ibv_cq_ex) -> $type {
            // SAFETY: This thread is polling `cq_ex`.
            let $completion = unsafe { current_completion(cq_ex) };
            $value
        }
    )*};
}

read_functions! {
    read_opcode -> c::ibv_wc_opcode = |current| current.wc.opcode;
    read_vendor_err -> u32 = |current| current.wc.vendor_err;
    read_byte_len -> u32 = |current| current.wc.byte_len;
    read_imm_data -> u32 = |current| imm_data(&current.wc);
    read_qp_num -> u32 = |current| current.wc.qp_num;
    read_src_qp -> u32 = |current| current.wc.src_qp;
    read_wc_flags -> u32 = |current| current.wc.wc_flags;
    read_slid -> u32 = |current| current.wc.slid.into();
    read_sl -> u8 = |current| current.wc.sl;
    read_dlid_path_bits -> u8 = |current| current.wc.dlid_path_bits;
    read_completion_ts -> u64 = |current| current.timestamp;
}

/// Returns the immediate data of `wc`, or the rkey that was invalidated.
#[inline]
fn imm_data(wc: &c::ibv_wc) -> u32 {
    // SAFETY: Both members of the union are 32-bit integers.
    unsafe { wc.__bindgen_anon_1.imm_data }
}

/// Gives a new CQ the functions of this module.
pub(super) fn set_ops(cq_ex: &mut c::ibv_cq_ex) {
    cq_ex.start_poll = Some(start_poll);
    cq_ex.next_poll = Some(next_poll);
    cq_ex.end_poll = Some(end_poll);
    cq_ex.read_opcode = Some(read_opcode);
    cq_ex.read_vendor_err = Some(read_vendor_err);
    cq_ex.read_byte_len = Some(read_byte_len);
    cq_ex.read_imm_data = Some(read_imm_data);
    cq_ex.read_qp_num = Some(read_qp_num);
    cq_ex.read_src_qp = Some(read_src_qp);
    cq_ex.read_wc_flags = Some(read_wc_flags);
    cq_ex.read_slid = Some(read_slid);
    cq_ex.read_sl = Some(read_sl);
    cq_ex.read_dlid_path_bits = Some(read_dlid_path_bits);
    cq_ex.read_completion_ts = Some(read_completion_ts);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ibv_start_poll` and its kin. The current completion stays locked from a start that succeeds to the end.

use super::Cq;
use crate::{
    bindings as c,
    error::{EINVAL, ENOENT},
    lock::Guard,
    object::Object,
};
use std::ffi::c_int;

/// The fields that can be asked for.
pub(super) const FIELDS: u64 = (c::IBV_WC_EX_WITH_BYTE_LEN
    | c::IBV_WC_EX_WITH_IMM
    | c::IBV_WC_EX_WITH_QP_NUM
    | c::IBV_WC_EX_WITH_SRC_QP
    | c::IBV_WC_EX_WITH_SLID
    | c::IBV_WC_EX_WITH_SL
    | c::IBV_WC_EX_WITH_DLID_PATH_BITS
    | c::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP) as u64;

#[derive(Default)]
pub(super) struct Current {
    wc: c::ibv_wc,
    timestamp: u64,
}

/// # Safety
///
/// `cq` is this provider's, and the caller is in the middle of polling it.
#[inline]
unsafe fn resume<'a>(cq: *mut c::ibv_cq_ex) -> Guard<'a, Current> {
    // SAFETY: Each verb of a poll but the last keeps the lock.
    unsafe { Cq::from_verbs(cq.cast()).current.resume() }
}

/// # Safety
///
/// `cq` is this provider's, and `current` is its locked completion.
#[inline(always)]
unsafe fn advance(cq: *mut c::ibv_cq_ex, current: &mut Current) -> c_int {
    // SAFETY: By the caller's promise.
    let next = unsafe { Cq::from_verbs(cq.cast()) }
        .reader
        .lock()
        .next(true);
    let Some((wc, timestamp)) = next else {
        return ENOENT.0;
    };
    *current = Current { wc, timestamp };
    // SAFETY: These fields are the poller's, who has the lock of `current`.
    unsafe { ((*cq).wr_id, (*cq).status) = (wc.wr_id, wc.status) };
    0
}

unsafe extern "C" fn start(cq: *mut c::ibv_cq_ex, options: *mut c::ibv_poll_cq_attr) -> c_int {
    // SAFETY: The verbs' contract.
    unsafe {
        if options
            .as_ref()
            .is_some_and(|options| options.comp_mask != 0)
        {
            return EINVAL.0;
        }
        let mut current = Cq::from_verbs(cq.cast()).current.lock();
        let status = advance(cq, &mut current);
        if status == 0 {
            current.keep();
        }
        status
    }
}

unsafe extern "C" fn next(cq: *mut c::ibv_cq_ex) -> c_int {
    // SAFETY: The verbs' contract.
    unsafe {
        let mut current = resume(cq);
        let status = advance(cq, &mut current);
        current.keep();
        status
    }
}

unsafe extern "C" fn end(cq: *mut c::ibv_cq_ex) {
    // SAFETY: The verbs' contract.
    drop(unsafe { resume(cq) });
}

/// Makes a verb that reads a field of the current completion.
macro_rules! reader {
    ($type:ty, $($field:ident).+) => {{
        unsafe extern "C" fn read(cq: *mut c::ibv_cq_ex) -> $type {
            // SAFETY: The verbs' contract. A union's members here are all plain numbers.
            unsafe {
                let current = resume(cq);
                let value = current.$($field).+;
                current.keep();
                value.into()
            }
        }
        Some(read)
    }};
}

pub(super) fn install(cq: &mut c::ibv_cq_ex) {
    cq.start_poll = Some(start);
    cq.next_poll = Some(next);
    cq.end_poll = Some(end);
    cq.read_opcode = reader!(c::ibv_wc_opcode, wc.opcode);
    cq.read_vendor_err = reader!(u32, wc.vendor_err);
    cq.read_byte_len = reader!(u32, wc.byte_len);
    cq.read_imm_data = reader!(u32, wc.__bindgen_anon_1.imm_data);
    cq.read_qp_num = reader!(u32, wc.qp_num);
    cq.read_src_qp = reader!(u32, wc.src_qp);
    cq.read_wc_flags = reader!(u32, wc.wc_flags);
    cq.read_slid = reader!(u32, wc.slid);
    cq.read_sl = reader!(u8, wc.sl);
    cq.read_dlid_path_bits = reader!(u8, wc.dlid_path_bits);
    cq.read_completion_ts = reader!(u64, timestamp);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Translates the flags and the objects in a send WR for [`SendWqeBuilder`], which encodes the WQE.
//! `ibv_post_send()` and `ibv_wr_*()` both use this module.

use crate::{
    ah::Ah,
    bindings as c,
    error::{EINVAL, Result, ensure},
    object::VerbsObject,
};
use ferry_abi::{
    Split64,
    admin::{Key, QpState},
    roce::{
        access,
        io::{BindMwSegment, MAX_INLINE_DATA, QpType, SendWqe, WqeOpcode},
        key,
        wqe::{FlushSelectivity, RemoteMemory, SendWqeBuilder},
    },
};
use std::slice;

/// Pairs of a flag of verbs and the device's flag that has the same meaning.
type FlagTable = [(u32, u8)];

const MW_ACCESS_FLAGS: &FlagTable = &[
    (c::IBV_ACCESS_REMOTE_READ, access::REMOTE_READ),
    (c::IBV_ACCESS_REMOTE_WRITE, access::REMOTE_WRITE),
    (c::IBV_ACCESS_REMOTE_ATOMIC, access::REMOTE_ATOMIC),
    (c::IBV_ACCESS_FLUSH_GLOBAL, access::FLUSH_GLOBAL),
    (c::IBV_ACCESS_FLUSH_PERSISTENT, access::FLUSH_PERSISTENT),
];
const PLACEMENT_TYPES: &FlagTable = &[
    (c::IBV_FLUSH_GLOBAL, access::FLUSH_GLOBAL),
    (c::IBV_FLUSH_PERSISTENT, access::FLUSH_PERSISTENT),
];
const SEND_FLAGS: &FlagTable = &[
    (c::IBV_SEND_FENCE, SendWqe::FENCE),
    (c::IBV_SEND_SIGNALED, SendWqe::SIGNALED),
    (c::IBV_SEND_SOLICITED, SendWqe::SOLICITED),
];
/// The bits of `send_flags` that [`SEND_FLAGS`] translates. They are the lowest three, so their
/// value can index a table of eight entries.
const SEND_FLAGS_MASK: u32 = c::IBV_SEND_FENCE | c::IBV_SEND_SIGNALED | c::IBV_SEND_SOLICITED;

/// Returns the device's flags for `verbs_flags`. Flags that are not in `table` are dropped.
fn translate_flags(verbs_flags: u32, table: &FlagTable) -> u8 {
    let mut device_flags = 0;
    for &(verbs_flag, device_flag) in table {
        if verbs_flags & verbs_flag != 0 {
            device_flags |= device_flag;
        }
    }
    device_flags
}

/// Returns whether send WRs can be posted in `qp_state`. In the send queue error state (SQE) and in
/// the error state, the device flushes them.
#[inline]
pub(super) fn accepts_sends(qp_state: Option<QpState>) -> bool {
    matches!(
        qp_state,
        Some(QpState::Rts | QpState::Sqd | QpState::Sqe | QpState::Error)
    )
}

/// The operations that a QP supports and the flags that its WQEs get. They are worked out when the
/// QP is created, so that a post only has to look them up.
pub(super) struct SendRules {
    pub(super) qp_type: QpType,
    /// Bit `n` is set if the QP supports the [`WqeOpcode`] with the value `n`.
    supported_opcodes: u32,
    /// The WQE's flags for each value of `send_flags & SEND_FLAGS_MASK`.
    wqe_flags: [u8; SEND_FLAGS_MASK as usize + 1],
}

impl SendRules {
    pub(super) fn new(qp_type: QpType, sq_sig_all: bool) -> Self {
        let mut supported_opcodes = 0;
        for &opcode in WqeOpcode::ALL {
            if opcode.is_supported_on(qp_type) {
                supported_opcodes |= 1 << opcode as u32;
            }
        }
        let implied_flags = if sq_sig_all { SendWqe::SIGNALED } else { 0 };
        let wqe_flags = std::array::from_fn(|send_flags| {
            implied_flags | translate_flags(send_flags as u32, SEND_FLAGS)
        });
        Self {
            qp_type,
            supported_opcodes,
            wqe_flags,
        }
    }

    /// Checks that the QP supports the operation of `wqe`, and gives `wqe` the flags that follow
    /// from the WR's `send_flags`.
    #[inline(always)]
    pub(super) fn apply(&self, wqe: &mut SendWqeBuilder, send_flags: u32) -> Result {
        let opcode_bit = 1 << wqe.opcode() as u32;
        ensure(self.supported_opcodes & opcode_bit != 0, EINVAL)?;
        let index = (send_flags & SEND_FLAGS_MASK) as usize;
        wqe.add_flags(*self.wqe_flags.get(index).ok_or(EINVAL)?);
        Ok(())
    }
}

/// Starts the WQE of a flush. `placement_type` is a set of `enum ibv_placement_type`, and `level`
/// an `enum ibv_selectivity_level`.
pub(super) fn flush(
    remote: RemoteMemory,
    length: u64,
    placement_type: u32,
    level: u32,
) -> Result<SendWqeBuilder> {
    let known_types = c::IBV_FLUSH_GLOBAL | c::IBV_FLUSH_PERSISTENT;
    ensure(placement_type != 0, EINVAL)?;
    ensure(placement_type & !known_types == 0, EINVAL)?;
    let selectivity = match level {
        c::IBV_FLUSH_RANGE => FlushSelectivity::Range,
        c::IBV_FLUSH_MR => FlushSelectivity::Mr,
        _ => return Err(EINVAL),
    };
    let placement_type = translate_flags(placement_type, PLACEMENT_TYPES);
    Ok(SendWqeBuilder::flush(
        remote,
        length,
        placement_type,
        selectivity,
    ))
}

/// Starts the WQE that binds `mw`. Only the lowest byte of the MW's new rkey is taken from `rkey`.
///
/// # Safety
///
/// `mw` and `bind_info.mr` must each be null or live.
#[inline(always)]
pub(super) unsafe fn bind_mw(
    mw: *mut c::ibv_mw,
    rkey: u32,
    bind_info: &c::ibv_mw_bind_info,
) -> Result<SendWqeBuilder> {
    // SAFETY: `mw` is null or live.
    let mw = unsafe { mw.as_ref() }.ok_or(EINVAL)?;
    // SAFETY: `bind_info.mr` is null or live.
    let mr = unsafe { bind_info.mr.as_ref() };
    // A bind of length 0 unbinds the MW, and needs no MR.
    ensure(mr.is_some() || bind_info.length == 0, EINVAL)?;
    let is_zero_based = bind_info.mw_access_flags & c::IBV_ACCESS_ZERO_BASED != 0;
    Ok(SendWqeBuilder::bind_mw(&BindMwSegment {
        mw_rkey: Key(key::with_variant(mw.rkey, rkey)),
        mr_lkey: Key(mr.map_or(0, |mr| mr.lkey)),
        addr: Split64::new(bind_info.addr),
        length: Split64::new(bind_info.length),
        access: translate_flags(bind_info.mw_access_flags, MW_ACCESS_FLAGS),
        mw_type: mw.type_ as u8,
        zero_based: is_zero_based.into(),
        reserved: Default::default(),
    }))
}

/// Sets the destination of a datagram's WQE.
///
/// # Safety
///
/// `ah` must be null or a live AH of this provider.
#[inline(always)]
pub(super) unsafe fn set_ud_addr(
    wqe: &mut SendWqeBuilder,
    ah: *mut c::ibv_ah,
    remote_qpn: u32,
    remote_qkey: u32,
) -> Result {
    ensure(!ah.is_null(), EINVAL)?;
    // SAFETY: `ah` is not null, so it is a live AH of this provider.
    let ah = unsafe { Ah::from_verbs(ah) };
    wqe.set_ud_addr(ah.av(), remote_qpn, remote_qkey)?;
    Ok(())
}

/// Returns a buffer of inline data as a slice.
///
/// An excessive `length` is cut to one byte more than any WQE takes.
/// `SendWqeBuilder::set_inline_data` then refuses the slice without reading it.
///
/// # Safety
///
/// Unless `length` is 0, `addr` must be valid for reading that many bytes, for `'a`.
#[inline(always)]
pub(super) unsafe fn inline_buffer<'a>(addr: *const u8, length: usize) -> &'a [u8] {
    if length == 0 {
        return &[];
    }
    // SAFETY: `addr` is valid for reading `length` bytes, and the slice is no longer than that.
    unsafe { slice::from_raw_parts(addr, length.min(MAX_INLINE_DATA + 1)) }
}

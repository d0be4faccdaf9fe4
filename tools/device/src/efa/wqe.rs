// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Checks a send WQE of an EFA, and finds its SGEs and its inline data.
//!
//! The WQE's field `length` is the number of local SGEs, or of inline bytes. Its field `data` has
//! room for two SGEs. A send may use both SGEs for local buffers. An RDMA read or write has the
//! remote buffer in SGE 0, and its local buffer in SGE 1. Inline data takes the place of the local
//! SGEs, and goes on into the second half of a wide WQE, which has 128 bytes and not 64.

use super::failure::Failure;
use crate::config::Config;
use ferry_abi::{
    admin::{QpType, caps},
    io::{self, SendOpType, Sge, TxWqe, TxWqe128},
};
use std::mem::offset_of;
use zerocopy::IntoBytes;

/// The bits of `ctrl3` that are processing hints, which the device ignores. The others are
/// reserved.
const CTRL3_HINTS: u8 = 0b11;

/// The layout of one QP's send WQEs.
#[derive(Clone, Copy)]
pub(super) struct WqeFormat {
    /// Whether a WQE has 128 bytes, and not 64.
    pub(super) is_wide: bool,
    pub(super) has_64_bit_req_ids: bool,
}

impl WqeFormat {
    pub(super) fn wqe_size(self) -> usize {
        if self.is_wide {
            size_of::<TxWqe128>()
        } else {
            size_of::<TxWqe>()
        }
    }
}

fn sges(wqe: &TxWqe) -> [Sge; io::TX_DESC_NUM_BUFS] {
    zerocopy::transmute!(wqe.data)
}

fn is_inline(wqe: &TxWqe) -> bool {
    wqe.ctrl & TxWqe::INLINE_MSG != 0
}

/// Returns the remote address, the rkey and the length of an RDMA read or write.
pub(super) fn remote_sge(wqe: &TxWqe) -> Sge {
    sges(wqe)[0]
}

/// Returns the local SGEs of a WQE that has passed [`message_length`].
pub(super) fn local_sges(wqe: &TxWqe, op_type: SendOpType) -> impl Iterator<Item = Sge> + use<> {
    // In an RDMA read or write, SGE 0 is the remote buffer.
    let first = if op_type == SendOpType::Send { 0 } else { 1 };
    let count = if is_inline(wqe) { 0 } else { wqe.length.into() };
    sges(wqe).into_iter().skip(first).take(count)
}

/// Returns the inline data of a WQE that has passed [`message_length`], if it has any.
pub(super) fn inline_data(wqe: &TxWqe128, op_type: SendOpType) -> Option<&[u8]> {
    if !is_inline(&wqe.head) {
        return None;
    }
    let mut start = offset_of!(TxWqe, data);
    if op_type == SendOpType::RdmaWrite {
        start += size_of::<Sge>();
    }
    Some(&wqe.as_bytes()[start..start + usize::from(wqe.head.length)])
}

/// Checks the flags and the reserved fields that every WQE has, and returns its operation.
pub(super) fn check_control(wqe: &TxWqe, format: WqeFormat) -> Result<SendOpType, Failure> {
    if wqe.ctrl & TxWqe::REQUIRED != TxWqe::REQUIRED {
        return Err(Failure::Malformed("a required flag is clear"));
    }
    let has_reserved_bit = wqe.ctrl & TxWqe::RESERVED != 0
        || wqe.ctrl3 & !CTRL3_HINTS != 0
        || wqe.reserved != 0
        || wqe.reserved2 != [0; 3]
        || (!format.has_64_bit_req_ids && wqe.req_id_ex != [0; 3]);
    if has_reserved_bit {
        return Err(Failure::Malformed("a reserved bit is set"));
    }
    let Some(op_type) = SendOpType::from_raw(TxWqe::OP_TYPE.get(wqe.ctrl) as u8) else {
        return Err(Failure::Unsupported("that operation"));
    };
    let may_be_inline =
        op_type == SendOpType::Send || (op_type == SendOpType::RdmaWrite && format.is_wide);
    if is_inline(wqe) && !may_be_inline {
        return Err(Failure::Malformed(
            "only a send, or a write in a WQE of 128 bytes, can be inline",
        ));
    }
    let may_have_imm = matches!(op_type, SendOpType::Send | SendOpType::RdmaWrite);
    if wqe.ctrl & TxWqe::HAS_IMM != 0 && !may_have_imm {
        return Err(Failure::Malformed(
            "only a send or a write can have immediate data",
        ));
    }
    Ok(op_type)
}

/// Checks the buffers of a send, an RDMA read or an RDMA write, and returns the message's length.
pub(super) fn message_length(
    wqe: &TxWqe,
    op_type: SendOpType,
    format: WqeFormat,
    qp_type: QpType,
    config: &Config,
) -> Result<u32, Failure> {
    let is_send = op_type == SendOpType::Send;
    let length = if is_send {
        send_length(wqe, config)?
    } else {
        check_rdma_support(op_type, qp_type, config)?;
        rdma_length(wqe)?.into()
    };
    let limit = if is_inline(wqe) && format.is_wide {
        io::TX_DESC_INLINE_MAX_SIZE_128 as u32
    } else if is_inline(wqe) {
        config.max_inline
    } else if is_send {
        config.mtu
    } else {
        config.max_rdma_size
    };
    if length > limit.into() {
        return Err(Failure::TooLong { length, limit });
    }
    Ok(length as u32)
}

fn send_length(wqe: &TxWqe, config: &Config) -> Result<u64, Failure> {
    if is_inline(wqe) {
        return Ok(wqe.length.into());
    }
    if u32::from(wqe.length) > config.max_send_sge {
        return Err(Failure::Malformed("it has too many SGEs"));
    }
    let sges = local_sges(wqe, SendOpType::Send);
    Ok(sges.map(|sge| u64::from(sge.length)).sum())
}

fn check_rdma_support(
    op_type: SendOpType,
    qp_type: QpType,
    config: &Config,
) -> Result<(), Failure> {
    if qp_type != QpType::Srd {
        return Err(Failure::Unsupported("RDMA over UD"));
    }
    if op_type == SendOpType::RdmaRead && !config.has_cap(caps::RDMA_READ) {
        return Err(Failure::Unsupported("RDMA read"));
    }
    if op_type == SendOpType::RdmaWrite && !config.has_cap(caps::RDMA_WRITE) {
        return Err(Failure::Unsupported("RDMA write"));
    }
    Ok(())
}

/// Returns the length of an RDMA read or write, whose local and remote lengths have to agree.
fn rdma_length(wqe: &TxWqe) -> Result<u32, Failure> {
    let [remote, local] = sges(wqe);
    // Unless the data is inline, `length` counts the local SGEs, of which one at most is allowed.
    let local_length = match wqe.length {
        inline_length if is_inline(wqe) => Some(inline_length.into()),
        0 => Some(0),
        1 => Some(local.length),
        _ => None,
    };
    if local_length != Some(remote.length) {
        return Err(Failure::Malformed(
            "its local and remote buffers differ in length",
        ));
    }
    Ok(remote.length)
}

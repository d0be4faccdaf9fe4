// SPDX-License-Identifier: GPL-2.0

//! Which changes a queue pair allows, and the command for each.

use ferry_abi::admin::{ModifyQp, QpType};
use kernel::prelude::*;
use rdma::qp::{self, Attr, Field, Mask, State};

/// Checks a change to a QP in state `current`. Returns the command, without its handle, and the
/// state after it.
pub(crate) fn plan(
    transport: QpType,
    current: State,
    attr: &Attr,
    mask: Mask,
) -> Result<(ModifyQp, State)> {
    let settable = Field::State
        | Field::CurState
        | Field::EnSqdAsyncNotify
        | Field::PkeyIndex
        | Field::Port
        | Field::Qkey
        | Field::SqPsn
        | Field::RnrRetry;
    if !mask.is_within(settable) {
        return Err(EOPNOTSUPP);
    }
    let (from, to) = attr.transition(current, mask);

    // SRD has the states of UD, and a retry count that can be set as it becomes ready to send.
    let takes_retry = transport == QpType::Srd && (from, to) == (State::Rtr, State::Rts);
    let as_for_ud = if takes_retry {
        mask & !Field::RnrRetry
    } else {
        mask
    };
    if !qp::modify_qp_is_ok(from, to, qp::Type::Ud, as_for_ud) {
        return Err(EINVAL);
    }
    if (mask.contains(Field::Port) && attr.port_num != 1)
        || (mask.contains(Field::PkeyIndex) && attr.pkey_index != 0)
    {
        return Err(EOPNOTSUPP);
    }

    let mut command = ModifyQp::default();
    let mut sets = |field, bits| {
        command.modify_mask |= if mask.contains(field) { bits } else { 0 };
        mask.contains(field)
    };
    if sets(Field::State, ModifyQp::QP_STATE | ModifyQp::CUR_QP_STATE) {
        (command.cur_qp_state, command.qp_state) = (from as u32, to as u32);
    }
    if sets(Field::Qkey, ModifyQp::QKEY) {
        command.qkey = attr.qkey;
    }
    if sets(Field::SqPsn, ModifyQp::SQ_PSN) {
        command.sq_psn = attr.sq_psn;
    }
    if sets(Field::EnSqdAsyncNotify, ModifyQp::SQ_DRAINED_ASYNC_NOTIFY) {
        command.sq_drained_async_notify = attr.en_sqd_async_notify.into();
    }
    if sets(Field::RnrRetry, ModifyQp::RNR_RETRY) {
        command.rnr_retry = attr.rnr_retry;
    }
    Ok((command, to))
}

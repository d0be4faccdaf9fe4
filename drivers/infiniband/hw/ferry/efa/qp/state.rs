// SPDX-License-Identifier: GPL-2.0

//! Checks the arguments of `modify_qp` for an EFA, and turns them into an admin command.

use crate::verbs::PORT_NUM;
use ferry_abi::admin::{
    ModifyQp,
    QpType, //
};
use kernel::prelude::*;
use rdma::qp::{
    self,
    Attr,
    Field,
    Mask,
    State, //
};

/// Checks a change to a QP that is in `state`.
///
/// Returns the command, in which `qp_handle` is still to be set, and the state after the change.
pub(crate) fn modify_command(
    qp_type: QpType,
    state: State,
    attr: &Attr,
    mask: Mask,
) -> Result<(ModifyQp, State)> {
    let supported = Field::State
        | Field::CurState
        | Field::EnSqdAsyncNotify
        | Field::PkeyIndex
        | Field::Port
        | Field::Qkey
        | Field::SqPsn
        | Field::RnrRetry;
    if !mask.is_within(supported) {
        return Err(EOPNOTSUPP);
    }
    let (cur_state, next_state) = attr.transition(state, mask);

    // SRD has the state machine of UD, except that the step from RTR to RTS may set `rnr_retry`. So
    // that attribute is hidden from the RDMA core's check.
    let mut ud_mask = mask;
    if qp_type == QpType::Srd && cur_state == State::Rtr && next_state == State::Rts {
        ud_mask = mask & !Field::RnrRetry;
    }
    if !qp::modify_qp_is_ok(cur_state, next_state, qp::Type::Ud, ud_mask) {
        return Err(EINVAL);
    }
    if mask.contains(Field::Port) && attr.port_num != PORT_NUM {
        return Err(EOPNOTSUPP);
    }
    // The P_Key table has only one entry.
    if mask.contains(Field::PkeyIndex) && attr.pkey_index != 0 {
        return Err(EOPNOTSUPP);
    }

    let mut command = ModifyQp::default();
    if mask.contains(Field::State) {
        command.modify_mask |= ModifyQp::QP_STATE | ModifyQp::CUR_QP_STATE;
        command.cur_qp_state = cur_state as u32;
        command.qp_state = next_state as u32;
    }
    if mask.contains(Field::Qkey) {
        command.modify_mask |= ModifyQp::QKEY;
        command.qkey = attr.qkey;
    }
    if mask.contains(Field::SqPsn) {
        command.modify_mask |= ModifyQp::SQ_PSN;
        command.sq_psn = attr.sq_psn;
    }
    if mask.contains(Field::EnSqdAsyncNotify) {
        command.modify_mask |= ModifyQp::SQ_DRAINED_ASYNC_NOTIFY;
        command.sq_drained_async_notify = attr.en_sqd_async_notify.into();
    }
    if mask.contains(Field::RnrRetry) {
        command.modify_mask |= ModifyQp::RNR_RETRY;
        command.rnr_retry = attr.rnr_retry;
    }
    Ok((command, next_state))
}

// SPDX-License-Identifier: GPL-2.0

//! A queue pair's attributes, between the core's form and the device's.

use crate::{
    roce::address,
    verbs::mr::known_access, //
};
use ferry_abi::roce::{
    access,
    admin::{QpAttr, QpNumber}, //
};
use kernel::prelude::*;
use rdma::qp::{self, Attr, Field, Mask, State, Type};

/// Checks a change to a QP in state `current`, and returns it for the device to check further.
pub(crate) fn plan(kind: Type, current: State, attr: &Attr, mask: Mask) -> Result<QpAttr> {
    let fields = [
        (Field::State, QpAttr::STATE),
        (Field::Av, QpAttr::AV),
        (Field::Qkey, QpAttr::QKEY),
        (Field::DestQpn, QpAttr::DEST_QPN),
        (Field::SqPsn, QpAttr::SQ_PSN),
        (Field::RqPsn, QpAttr::RQ_PSN),
        (Field::AccessFlags, QpAttr::ACCESS_FLAGS),
        (Field::PathMtu, QpAttr::PATH_MTU),
        (Field::Timeout, QpAttr::TIMEOUT),
        (Field::RetryCnt, QpAttr::RETRY_CNT),
        (Field::RnrRetry, QpAttr::RNR_RETRY),
        (Field::MinRnrTimer, QpAttr::MIN_RNR_TIMER),
        (Field::MaxQpRdAtomic, QpAttr::MAX_RD_ATOMIC),
        (Field::MaxDestRdAtomic, QpAttr::MAX_DEST_RD_ATOMIC),
        (Field::EnSqdAsyncNotify, QpAttr::EN_SQD_ASYNC_NOTIFY),
    ];
    let (from, to) = attr.transition(current, mask);
    if !qp::modify_qp_is_ok(from, to, kind, mask)
        || (mask.contains(Field::Port) && attr.port_num != 1)
        || (mask.contains(Field::PkeyIndex) && attr.pkey_index != 0)
    {
        return Err(EINVAL);
    }
    let known = Field::CurState | Field::Port | Field::PkeyIndex;
    if !mask.is_within(
        fields
            .iter()
            .fold(known, |known, &(field, _)| known | field),
    ) {
        return Err(EOPNOTSUPP);
    }
    // The fields that the mask does not name are 0.
    Ok(QpAttr {
        attr_mask: fields
            .iter()
            .filter(|(field, _)| mask.contains(*field))
            .map(|(_, bit)| bit)
            .sum(),
        av: if mask.contains(Field::Av) {
            address::encode(&attr.ah_attr)?
        } else {
            Default::default()
        },
        qkey: attr.qkey,
        dest_qp_num: QpNumber(attr.dest_qp_num),
        sq_psn: attr.sq_psn,
        rq_psn: attr.rq_psn,
        qp_state: attr.qp_state as u8,
        qp_access_flags: known_access(attr.qp_access_flags).1 & access::REMOTE,
        path_mtu: attr.path_mtu.map_or(0, |mtu| mtu as u8),
        timeout: attr.timeout,
        retry_cnt: attr.retry_cnt,
        rnr_retry: attr.rnr_retry,
        min_rnr_timer: attr.min_rnr_timer,
        max_rd_atomic: attr.max_rd_atomic,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        sq_draining: attr.en_sqd_async_notify.into(),
    })
}

/// What the device knows of a QP; `EINVAL` if its state is none.
pub(crate) fn describe(reply: &QpAttr) -> Result<Attr> {
    let qp_state = u32::from(reply.qp_state).try_into()?;
    let mut attr = Attr {
        qp_state,
        cur_qp_state: qp_state,
        port_num: 1,
        qkey: reply.qkey,
        dest_qp_num: reply.dest_qp_num.0,
        sq_psn: reply.sq_psn,
        rq_psn: reply.rq_psn,
        // The device reports 0 until an MTU has been set.
        path_mtu: u32::from(reply.path_mtu).try_into().ok(),
        timeout: reply.timeout,
        retry_cnt: reply.retry_cnt,
        rnr_retry: reply.rnr_retry,
        min_rnr_timer: reply.min_rnr_timer,
        max_rd_atomic: reply.max_rd_atomic,
        max_dest_rd_atomic: reply.max_dest_rd_atomic,
        sq_draining: reply.sq_draining != 0,
        ..Default::default()
    };
    if reply.av != Default::default() {
        attr.ah_attr = address::decode(&reply.av);
    }
    Ok(attr)
}

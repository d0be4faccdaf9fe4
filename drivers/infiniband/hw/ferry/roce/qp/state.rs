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
        (Field::Path, QpAttr::AV),
        (Field::Qkey, QpAttr::QKEY),
        (Field::Peer, QpAttr::DEST_QPN),
        (Field::SqPsn, QpAttr::SQ_PSN),
        (Field::RqPsn, QpAttr::RQ_PSN),
        (Field::Access, QpAttr::ACCESS_FLAGS),
        (Field::PathMtu, QpAttr::PATH_MTU),
        (Field::Timeout, QpAttr::TIMEOUT),
        (Field::Retry, QpAttr::RETRY_CNT),
        (Field::RnrRetry, QpAttr::RNR_RETRY),
        (Field::RnrTimer, QpAttr::MIN_RNR_TIMER),
        (Field::MaxRdAtomic, QpAttr::MAX_RD_ATOMIC),
        (Field::MaxDestRdAtomic, QpAttr::MAX_DEST_RD_ATOMIC),
        (Field::NotifyDrained, QpAttr::EN_SQD_ASYNC_NOTIFY),
    ];
    let (from, to) = attr.transition(current, mask);
    if !qp::is_valid_transition(kind, from, to, mask)
        || (mask.contains(Field::Port) && attr.port != 1)
        || (mask.contains(Field::PkeyIndex) && attr.pkey_index != 0)
    {
        return Err(EINVAL);
    }
    let known = Field::CurrentState | Field::Port | Field::PkeyIndex;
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
        av: if mask.contains(Field::Path) {
            address::encode(&attr.path)?
        } else {
            Default::default()
        },
        qkey: attr.qkey,
        dest_qp_num: QpNumber(attr.peer),
        sq_psn: attr.sq_psn,
        rq_psn: attr.rq_psn,
        qp_state: attr.state as u8,
        qp_access_flags: known_access(attr.access).1 & access::REMOTE,
        path_mtu: attr.path_mtu.try_into()?,
        timeout: attr.timeout,
        retry_cnt: attr.retry,
        rnr_retry: attr.rnr_retry,
        min_rnr_timer: attr.rnr_timer,
        max_rd_atomic: attr.max_rd_atomic,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        sq_draining: attr.notify_drained.into(),
    })
}

/// What the device knows of a QP; `EINVAL` if its state is none.
pub(crate) fn describe(reply: &QpAttr) -> Result<Attr> {
    let mut attr = Attr::default();
    attr.state = u32::from(reply.qp_state).try_into()?;
    (attr.current_state, attr.port) = (attr.state, 1);
    if reply.av != Default::default() {
        attr.path = address::decode(&reply.av);
    }
    (attr.qkey, attr.peer) = (reply.qkey, reply.dest_qp_num.0);
    (attr.sq_psn, attr.rq_psn) = (reply.sq_psn, reply.rq_psn);
    (attr.path_mtu, attr.timeout, attr.retry) =
        (reply.path_mtu.into(), reply.timeout, reply.retry_cnt);
    (attr.rnr_retry, attr.rnr_timer) = (reply.rnr_retry, reply.min_rnr_timer);
    (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (reply.max_rd_atomic, reply.max_dest_rd_atomic);
    attr.draining = reply.sq_draining != 0;
    Ok(attr)
}

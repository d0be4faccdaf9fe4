// SPDX-License-Identifier: GPL-2.0

//! A queue pair's attributes, between the core's form and the device's.

use crate::{
    roce::address,
    verbs::mr::known_access, //
};
use ferry_abi::roce::{
    access,
    admin::{QpAttributes, QpNumber}, //
};
use kernel::prelude::*;
use rdma::qp::{self, Attr, Field, Mask, State, Type};

/// Checks a change to a QP in state `current`, and returns it for the device to check further.
pub(crate) fn plan(kind: Type, current: State, attr: &Attr, mask: Mask) -> Result<QpAttributes> {
    let fields = [
        (Field::State, QpAttributes::STATE),
        (Field::Path, QpAttributes::PATH),
        (Field::Qkey, QpAttributes::QKEY),
        (Field::Peer, QpAttributes::PEER),
        (Field::SqPsn, QpAttributes::SQ_PSN),
        (Field::RqPsn, QpAttributes::RQ_PSN),
        (Field::Access, QpAttributes::ACCESS),
        (Field::PathMtu, QpAttributes::MTU),
        (Field::Timeout, QpAttributes::TIMEOUT),
        (Field::Retry, QpAttributes::RETRY),
        (Field::RnrRetry, QpAttributes::RNR_RETRY),
        (Field::RnrTimer, QpAttributes::RNR_TIMER),
        (Field::MaxRdAtomic, QpAttributes::MAX_RD_ATOMIC),
        (Field::MaxDestRdAtomic, QpAttributes::MAX_DEST_RD_ATOMIC),
        (Field::NotifyDrained, QpAttributes::DRAINING),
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
    Ok(QpAttributes {
        mask: fields
            .iter()
            .filter(|(field, _)| mask.contains(*field))
            .map(|(_, bit)| bit)
            .sum(),
        path: if mask.contains(Field::Path) {
            address::encode(&attr.path)?
        } else {
            Default::default()
        },
        qkey: attr.qkey,
        peer: QpNumber(attr.peer),
        sq_psn: attr.sq_psn,
        rq_psn: attr.rq_psn,
        state: attr.state as u8,
        access: known_access(attr.access).1 & access::REMOTE,
        mtu: attr.path_mtu.try_into()?,
        timeout: attr.timeout,
        retry: attr.retry,
        rnr_retry: attr.rnr_retry,
        rnr_timer: attr.rnr_timer,
        max_rd_atomic: attr.max_rd_atomic,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        draining: attr.notify_drained.into(),
    })
}

/// What the device knows of a QP; `EINVAL` if its state is none.
pub(crate) fn describe(reply: &QpAttributes) -> Result<Attr> {
    let mut attr = Attr::default();
    attr.state = u32::from(reply.state).try_into()?;
    (attr.current_state, attr.port) = (attr.state, 1);
    if reply.path != Default::default() {
        attr.path = address::decode(&reply.path);
    }
    (attr.qkey, attr.peer) = (reply.qkey, reply.peer.0);
    (attr.sq_psn, attr.rq_psn) = (reply.sq_psn, reply.rq_psn);
    (attr.path_mtu, attr.timeout, attr.retry) = (reply.mtu.into(), reply.timeout, reply.retry);
    (attr.rnr_retry, attr.rnr_timer) = (reply.rnr_retry, reply.rnr_timer);
    (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (reply.max_rd_atomic, reply.max_dest_rd_atomic);
    attr.draining = reply.draining != 0;
    Ok(attr)
}

// SPDX-License-Identifier: GPL-2.0

//! Converts a QP's attributes between verbs' [`Attr`] and the RoCE device's [`QpAttr`].

use crate::{
    roce::address,
    verbs::{
        access::known_access_bits,
        PORT_NUM, //
    }, //
};
use ferry_abi::roce::{
    access,
    admin::{
        QpAttr,
        QpNumber, //
    },
    io::AddressVector, //
};
use kernel::prelude::*;
use rdma::qp::{
    self,
    Attr,
    Field,
    Mask,
    State,
    Type, //
};

/// Each attribute that the device keeps, with its bit in [`QpAttr::attr_mask`].
const DEVICE_FIELDS: [(Field, u16); 15] = [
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

/// Converts `mask` for the device. This fails with `EOPNOTSUPP` for an attribute that the device
/// lacks.
fn encode_mask(mask: Mask) -> Result<u16> {
    // The current state, the port and the P_Key index are allowed, but have no bit for the device.
    // `encode_attr` checks them.
    let mut supported = Field::CurState | Field::Port | Field::PkeyIndex;
    let mut attr_mask = 0;
    for (field, bit) in DEVICE_FIELDS {
        supported |= field;
        if mask.contains(field) {
            attr_mask |= bit;
        }
    }
    if !mask.is_within(supported) {
        return Err(EOPNOTSUPP);
    }
    Ok(attr_mask)
}

/// Checks a change to a QP that is in `state`, and converts it for the device.
///
/// This checks which attributes the change has. The device checks most of their values.
pub(crate) fn encode_attr(qp_type: Type, state: State, attr: &Attr, mask: Mask) -> Result<QpAttr> {
    let (cur_state, next_state) = attr.transition(state, mask);
    if !qp::modify_qp_is_ok(cur_state, next_state, qp_type, mask) {
        return Err(EINVAL);
    }
    if mask.contains(Field::Port) && attr.port_num != PORT_NUM {
        return Err(EINVAL);
    }
    // The P_Key table has only one entry.
    if mask.contains(Field::PkeyIndex) && attr.pkey_index != 0 {
        return Err(EINVAL);
    }
    let attr_mask = encode_mask(mask)?;
    if mask.contains(Field::PathMtu) && attr.path_mtu.is_none() {
        return Err(EINVAL);
    }
    let av = if mask.contains(Field::Av) {
        address::encode(&attr.ah_attr)?
    } else {
        AddressVector::default()
    };
    // The other attributes can be copied regardless, since those outside the mask are 0 in `attr`.
    Ok(QpAttr {
        attr_mask,
        av,
        qkey: attr.qkey,
        dest_qp_num: QpNumber(attr.dest_qp_num),
        sq_psn: attr.sq_psn,
        rq_psn: attr.rq_psn,
        qp_state: attr.qp_state as u8,
        qp_access_flags: known_access_bits(attr.qp_access_flags) & access::REMOTE,
        path_mtu: attr.path_mtu.map_or(0, |mtu| mtu as u8),
        timeout: attr.timeout,
        retry_cnt: attr.retry_cnt,
        rnr_retry: attr.rnr_retry,
        min_rnr_timer: attr.min_rnr_timer,
        max_rd_atomic: attr.max_rd_atomic,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        // In a `ModifyQp`, this field asks for the event when the send queue has drained.
        sq_draining: attr.en_sqd_async_notify.into(),
    })
}

/// Converts the reply to a `QueryQp`. This fails with `EINVAL` if the state in it is not valid.
pub(crate) fn decode_attr(reply: &QpAttr) -> Result<Attr> {
    let qp_state = u32::from(reply.qp_state).try_into()?;
    let mut attr = Attr {
        qp_state,
        cur_qp_state: qp_state,
        port_num: PORT_NUM,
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
    // `address::decode` always sets the port's number. So it is skipped for a QP that has no
    // address yet, whose `ah_attr` must stay zero.
    if reply.av != AddressVector::default() {
        attr.ah_attr = address::decode(&reply.av);
    }
    Ok(attr)
}

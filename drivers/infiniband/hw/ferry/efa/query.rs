// SPDX-License-Identifier: GPL-2.0

//! What an EFA and its port look like to verbs.

use super::Efa;
use crate::hw::features::Features;
use ferry_abi::{admin::caps, user};
use kernel::prelude::*;
use rdma::{DeviceAttr, PortAttr, Udata};

/// The device's capabilities that the driver knows, and their bits for `libefa`. Others are hidden.
const CAPS: [(u32, u32); 7] = [
    (caps::RDMA_READ, user::caps::RDMA_READ),
    (caps::RDMA_WRITE, user::caps::RDMA_WRITE),
    (caps::RNR_RETRY, user::caps::RNR_RETRY),
    (caps::DATA_POLLING_128, user::caps::DATA_POLLING_128),
    (
        caps::UNSOLICITED_WRITE_RECV,
        user::caps::UNSOLICITED_WRITE_RECV,
    ),
    (caps::EVENT_COUNTERS, user::caps::COMP_CNTR),
    (caps::SQ_64_BIT_REQ_ID, user::caps::SQ_64_BIT_REQ_ID),
];

/// The capabilities to show to a process, of a device that has `device_caps`.
pub(crate) fn user_caps(device_caps: u32, has_events: bool) -> u32 {
    let known = CAPS.iter().filter(|(device, _)| device_caps & device != 0);
    let always = user::caps::CQ_WITH_SGID
        | user::caps::CQ_WITH_EXT_MEM
        | if has_events {
            user::caps::CQ_NOTIFICATIONS
        } else {
            0
        };
    known.fold(always, |all, (_, bit)| all | bit)
}

pub(super) fn device(efa: &Efa<'_>, udata: Option<&Udata>) -> Result<DeviceAttr> {
    let Features { device, queues, .. } = &efa.features;
    if let Some(udata) = udata {
        udata.no_request()?;
        udata.respond(&user::QueryDeviceResp {
            comp_mask: 0,
            max_sq_wr: queues.max_sq_depth,
            max_rq_wr: queues.max_rq_depth,
            max_sq_sge: queues.max_wr_send_sges,
            max_rq_sge: queues.max_wr_recv_sges,
            max_rdma_size: device.max_rdma_size,
            device_caps: user_caps(device.device_caps, !efa.eqs.is_empty()),
        })?;
    }

    Ok(crate::verbs::query::device(efa))
}

pub(super) fn port(efa: &Efa<'_>) -> PortAttr {
    let mut attr = crate::verbs::query::port(&efa.features);
    // There are no LIDs, but this is what programs have always seen.
    attr.lmc = 1;
    attr
}

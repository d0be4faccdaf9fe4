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
    (caps::UNSOLICITED_WRITES, user::caps::UNSOLICITED_WRITES),
    (caps::COUNTERS, user::caps::COUNTERS),
    (caps::WIDE_IDS, user::caps::WIDE_IDS),
];

/// The capabilities to show to a process, of a device that has `device_caps`.
pub(crate) fn user_caps(device_caps: u32, has_events: bool) -> u32 {
    let known = CAPS.iter().filter(|(device, _)| device_caps & device != 0);
    let always = user::caps::CQ_SOURCE_GID
        | user::caps::CQ_BUFFER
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
        udata.respond(&user::DeviceResponse {
            comp_mask: 0,
            max_sq_depth: queues.max_sq_depth,
            max_rq_depth: queues.max_rq_depth,
            max_send_sge: queues.max_send_sge,
            max_recv_sge: queues.max_recv_sge,
            max_rdma_size: device.max_rdma_size,
            caps: user_caps(device.caps, !efa.eqs.is_empty()),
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

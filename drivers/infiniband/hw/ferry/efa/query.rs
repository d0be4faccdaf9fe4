// SPDX-License-Identifier: GPL-2.0

//! `query_device` and `query_port` for an EFA, with the extra data that `efadv_query_device` shows.

use super::Efa;
use crate::{
    hw::features::Features,
    verbs, //
};
use ferry_abi::{
    admin::caps,
    user, //
};
use kernel::prelude::*;
use rdma::{
    DeviceAttr,
    PortAttr,
    Udata, //
};

/// Each capability that the driver knows, as the device's bit and as the bit for `libefa`,
/// rdma-core's provider.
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

/// Returns the capabilities for `libefa` of a device with `device_caps` and `num_eqs` event queues.
///
/// A capability that the driver does not know is hidden, since it may need the driver's support.
pub(crate) fn user_caps(device_caps: u32, num_eqs: usize) -> u32 {
    let mut user_caps = user::caps::CQ_WITH_SGID | user::caps::CQ_WITH_EXT_MEM;
    if num_eqs > 0 {
        user_caps |= user::caps::CQ_NOTIFICATIONS;
    }
    for (device_bit, user_bit) in CAPS {
        if device_caps & device_bit != 0 {
            user_caps |= user_bit;
        }
    }
    user_caps
}

pub(super) fn device_attr(efa: &Efa<'_>, udata: Option<&Udata>) -> Result<DeviceAttr> {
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
            device_caps: user_caps(device.device_caps, efa.eqs.len()),
        })?;
    }
    Ok(verbs::query::device_attr(efa))
}

pub(super) fn port_attr(efa: &Efa<'_>) -> PortAttr {
    let mut attr = verbs::query::port_attr(&efa.features);
    // An EFA has no LIDs, but the kernel's `efa` driver reports an LMC of 1, so this one does too.
    attr.lmc = 1;
    attr
}

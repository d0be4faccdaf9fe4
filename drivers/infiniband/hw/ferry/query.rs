// SPDX-License-Identifier: GPL-2.0

//! What the device and its port look like to verbs.

use crate::{device::Ferry, features::Features, mr::MAX_FAST_PAGES};
use ferry_abi::{admin::caps, user};
use kernel::{page::PAGE_SIZE, prelude::*};
use rdma::{DeviceAttr, PortAttr, PortSpeed, PortWidth, Udata};

/// For devices that do not say.
const DEFAULT_GBPS: u16 = 100;

/// The device's capabilities that the driver knows, and their bits for `libefa`. Others are hidden.
const CAPS: [(u32, u32); 5] = [
    (caps::RDMA_READ, user::caps::RDMA_READ),
    (caps::RDMA_WRITE, user::caps::RDMA_WRITE),
    (caps::RNR_RETRY, user::caps::RNR_RETRY),
    (caps::DATA_POLLING_128, user::caps::DATA_POLLING_128),
    (caps::UNSOLICITED_WRITES, user::caps::UNSOLICITED_WRITES),
];

/// From each speed in Gb/s upwards, the InfiniBand link that the C driver reports.
const LINKS: [(u16, PortWidth, PortSpeed); 10] = [
    (1600, PortWidth::X8, PortSpeed::Xdr),
    (800, PortWidth::X8, PortSpeed::Ndr),
    (400, PortWidth::X8, PortSpeed::Hdr),
    (200, PortWidth::X4, PortSpeed::Hdr),
    (120, PortWidth::X12, PortSpeed::Fdr10),
    (100, PortWidth::X4, PortSpeed::Edr),
    (60, PortWidth::X12, PortSpeed::Ddr),
    (50, PortWidth::X1, PortSpeed::Hdr),
    (40, PortWidth::X4, PortSpeed::Fdr10),
    (30, PortWidth::X12, PortSpeed::Sdr),
];

/// The capabilities to show to a process, of a device that has `device_caps`.
pub(crate) fn user_caps(device_caps: u32, has_events: bool) -> u32 {
    let known = CAPS.iter().filter(|(device, _)| device_caps & device != 0);
    let always = user::caps::CQ_SOURCE_GID
        | if has_events {
            user::caps::CQ_NOTIFICATIONS
        } else {
            0
        };
    known.fold(always, |all, (_, bit)| all | bit)
}

pub(crate) fn device(ferry: &Ferry<'_>, udata: Option<&Udata>) -> Result<DeviceAttr> {
    let Features { device, queues, .. } = &ferry.features;
    if let Some(udata) = udata {
        udata.no_request()?;
        udata.respond(&user::DeviceResponse {
            comp_mask: 0,
            max_sq_depth: queues.max_sq_depth,
            max_rq_depth: queues.max_rq_depth,
            max_send_sge: queues.max_send_sge,
            max_recv_sge: queues.max_recv_sge,
            max_rdma_size: device.max_rdma_size,
            caps: user_caps(device.caps, !ferry.eqs.is_empty()),
        })?;
    }

    let (pci, mut attr) = (ferry.hardware.pci, DeviceAttr::default());
    attr.vendor_id = ferry_abi::regs::VENDOR_ID.into();
    attr.vendor_part_id = pci.device_id().into();
    attr.hw_ver = pci.subsystem_device_id().into();
    attr.max_mr_size = u64::from(queues.max_mr_pages) * PAGE_SIZE as u64;
    attr.page_size_cap = device.page_sizes;
    attr.max_qp = queues.max_qp;
    attr.max_qp_wr = queues.max_sq_depth.min(queues.max_rq_depth);
    attr.max_send_sge = queues.max_send_sge.into();
    attr.max_recv_sge = queues.max_recv_sge.into();
    attr.max_sge_rd = queues.max_rdma_sge.into();
    attr.max_cq = queues.max_cq;
    attr.max_cqe = queues.max_cq_depth;
    attr.max_mr = queues.max_mr;
    attr.max_pd = queues.max_pd;
    attr.max_ah = queues.max_ah;
    attr.max_fast_reg_page_list_len = queues.max_mr_pages.min(MAX_FAST_PAGES);
    attr.max_pkeys = 1;
    Ok(attr)
}

pub(crate) fn port(features: &Features) -> PortAttr {
    let gbps = Some(features.device.link_gbps)
        .filter(|&gbps| gbps != 0)
        .unwrap_or(DEFAULT_GBPS);
    let link = LINKS.iter().find(|(least, ..)| gbps >= *least);
    let (width, speed) = link.map_or((PortWidth::X1, PortSpeed::Edr), |&(_, width, speed)| {
        (width, speed)
    });
    let mut attr = PortAttr::new(width, speed, u64::from(gbps) * 1000, features.network.mtu);
    // There are no LIDs, but this is what programs have always seen.
    attr.lmc = 1;
    attr
}

// SPDX-License-Identifier: GPL-2.0

//! What both devices, and their ports, look like to verbs.

use super::{
    device::Ferry,
    mr::MAX_FAST_PAGES, //
};
use crate::hw::features::Features;

use kernel::page::PAGE_SIZE;
use rdma::{DeviceAttr, PortAttr, PortSpeed, PortWidth};

/// For devices that do not say.
const DEFAULT_GBPS: u16 = 100;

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

pub(crate) fn device<O>(ferry: &Ferry<'_, O>) -> DeviceAttr {
    let Features { device, queues, .. } = &ferry.features;
    let (pci, mut attr) = (ferry.hardware.pci, DeviceAttr::default());
    attr.vendor_id = pci.vendor_id().as_raw().into();
    attr.vendor_part_id = pci.device_id().into();
    attr.hw_ver = pci.subsystem_device_id().into();
    attr.max_mr_size = u64::from(queues.max_mr_pages) * PAGE_SIZE as u64;
    attr.page_size_cap = device.page_size_cap;
    attr.max_qp = queues.max_qp;
    attr.max_qp_wr = queues.max_sq_depth.min(queues.max_rq_depth);
    attr.max_send_sge = queues.max_wr_send_sges.into();
    attr.max_recv_sge = queues.max_wr_recv_sges.into();
    attr.max_sge_rd = queues.max_wr_rdma_sges.into();
    attr.max_cq = queues.max_cq;
    attr.max_cqe = queues.max_cq_depth;
    attr.max_mr = queues.max_mr;
    attr.max_pd = queues.max_pd;
    attr.max_ah = queues.max_ah;
    attr.max_fast_reg_page_list_len = queues.max_mr_pages.min(MAX_FAST_PAGES);
    attr.max_pkeys = 1;
    attr
}

pub(crate) fn port(features: &Features) -> PortAttr {
    let gbps = Some(features.device.max_link_speed_gbps)
        .filter(|&gbps| gbps != 0)
        .unwrap_or(DEFAULT_GBPS);
    let link = LINKS.iter().find(|(least, ..)| gbps >= *least);
    let (width, speed) = link.map_or((PortWidth::X1, PortSpeed::Edr), |&(_, width, speed)| {
        (width, speed)
    });
    PortAttr::new(width, speed, u64::from(gbps) * 1000, features.network.mtu)
}

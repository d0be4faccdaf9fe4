// SPDX-License-Identifier: GPL-2.0

//! The part of `query_device` and `query_port` that is the same for EFA and the RoCE device.

use super::{
    device::Ferry,
    mr::MAX_FAST_REG_PAGES, //
};
use crate::hw::features::Features;
use kernel::page::PAGE_SIZE;
use rdma::{
    DeviceAttr,
    PortAttr,
    PortSpeed,
    PortWidth, //
};

/// The link speed in Gb/s of a device that reports no speed.
const DEFAULT_GBPS: u16 = 100;
const MBPS_PER_GBPS: u64 = 1000;

/// Returns the InfiniBand link width and lane speed that stand for `gbps`, as in the kernel's `efa`
/// driver.
fn width_and_speed(gbps: u16) -> (PortWidth, PortSpeed) {
    match gbps {
        1600.. => (PortWidth::X8, PortSpeed::Xdr),
        800.. => (PortWidth::X8, PortSpeed::Ndr),
        400.. => (PortWidth::X8, PortSpeed::Hdr),
        200.. => (PortWidth::X4, PortSpeed::Hdr),
        120.. => (PortWidth::X12, PortSpeed::Fdr10),
        100.. => (PortWidth::X4, PortSpeed::Edr),
        60.. => (PortWidth::X12, PortSpeed::Ddr),
        50.. => (PortWidth::X1, PortSpeed::Hdr),
        40.. => (PortWidth::X4, PortSpeed::Fdr10),
        30.. => (PortWidth::X12, PortSpeed::Sdr),
        _ => (PortWidth::X1, PortSpeed::Edr),
    }
}

/// Returns the device attributes that follow from the PCI function and the common features.
pub(crate) fn device_attr<S>(ferry: &Ferry<'_, S>) -> DeviceAttr {
    let Features { device, queues, .. } = &ferry.features;
    let pci = ferry.hardware.pci;
    DeviceAttr {
        vendor_id: pci.vendor_id().as_raw().into(),
        vendor_part_id: pci.device_id().into(),
        hw_ver: pci.subsystem_device_id().into(),
        max_mr_size: u64::from(queues.max_mr_pages) * PAGE_SIZE as u64,
        page_size_cap: device.page_size_cap,
        max_qp: queues.max_qp,
        max_qp_wr: queues.max_sq_depth.min(queues.max_rq_depth),
        max_send_sge: queues.max_wr_send_sges.into(),
        max_recv_sge: queues.max_wr_recv_sges.into(),
        max_sge_rd: queues.max_wr_rdma_sges.into(),
        max_cq: queues.max_cq,
        max_cqe: queues.max_cq_depth,
        max_mr: queues.max_mr,
        max_pd: queues.max_pd,
        max_ah: queues.max_ah,
        max_fast_reg_page_list_len: queues.max_mr_pages.min(MAX_FAST_REG_PAGES),
        max_pkeys: 1,
        ..Default::default()
    }
}

/// Returns the attributes of an active port with the device's link speed and MTU.
pub(crate) fn port_attr(features: &Features) -> PortAttr {
    let gbps = match features.device.max_link_speed_gbps {
        0 => DEFAULT_GBPS,
        gbps => gbps,
    };
    let (width, speed) = width_and_speed(gbps);
    let mbps = u64::from(gbps) * MBPS_PER_GBPS;
    PortAttr::new(width, speed, mbps, features.network.mtu)
}

// SPDX-License-Identifier: GPL-2.0

//! What a device and its ports say about themselves.

use crate::{
    bindings,
    device::Device,
    object::status,
    Operations,
    Udata, //
};
use kernel::prelude::*;

/// A port's address, in network byte order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gid(pub [u8; 16]);

c_enum! {
    /// What kind of node a device is.
    #[non_exhaustive]
    NodeType {
        /// None of InfiniBand, RoCE and iWARP. Its ports have no link layer and no management.
        Unspecified = RDMA_NODE_UNSPECIFIED,
    }
}

c_enum! {
    /// The number of a link's lanes.
    PortWidth {
        /// 1 lane.
        X1 = IB_WIDTH_1X,
        /// 2 lanes.
        X2 = IB_WIDTH_2X,
        /// 4 lanes.
        X4 = IB_WIDTH_4X,
        /// 8 lanes.
        X8 = IB_WIDTH_8X,
        /// 12 lanes.
        X12 = IB_WIDTH_12X,
    }
}

c_enum! {
    /// The speed of one lane.
    #[non_exhaustive]
    PortSpeed {
        /// 2.5 Gb/s.
        Sdr = IB_SPEED_SDR,
        /// 5 Gb/s.
        Ddr = IB_SPEED_DDR,
        /// 10 Gb/s, with 64b/66b encoding.
        Fdr10 = IB_SPEED_FDR10,
        /// 25 Gb/s.
        Edr = IB_SPEED_EDR,
        /// 50 Gb/s.
        Hdr = IB_SPEED_HDR,
        /// 100 Gb/s.
        Ndr = IB_SPEED_NDR,
        /// 200 Gb/s.
        Xdr = IB_SPEED_XDR,
    }
}

/// What never changes about a device.
#[non_exhaustive]
pub struct Identity {
    /// The kind of node.
    pub node_type: NodeType,
    /// In network byte order.
    pub guid: [u8; 8],
    /// The number of ports.
    pub ports: u32,
    /// The number of completion vectors; at least 1.
    pub completion_vectors: u16,
}

impl Identity {
    /// A device with one port and one completion vector.
    pub fn new(node_type: NodeType, guid: [u8; 8]) -> Self {
        Self {
            node_type,
            guid,
            ports: 1,
            completion_vectors: 1,
        }
    }
}

/// A device's limits. The fields are those of `struct ib_device_attr`; 0 is "not supported".
#[derive(Default)]
#[non_exhaustive]
#[expect(missing_docs)]
pub struct DeviceAttr {
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub hw_ver: u32,
    pub max_mr_size: u64,
    pub page_size_cap: u64,
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_sge_rd: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
    pub max_mr: u32,
    pub max_pd: u32,
    pub max_ah: u32,
    pub max_fast_reg_page_list_len: u32,
    pub max_pkeys: u16,
}

/// A port's state.
#[non_exhaustive]
pub struct PortAttr {
    /// Whether the link is up and carries traffic.
    pub active: bool,
    /// The number of lanes.
    pub width: PortWidth,
    /// The speed of each.
    pub speed: PortSpeed,
    /// The link's speed in Mb/s, which the two above may only approximate.
    pub mbps: u64,
    /// In bytes. Verbs round it down to one of InfiniBand's MTUs.
    pub mtu: u32,
    /// The longest message, in bytes.
    pub max_message: u32,
    /// The length of the address table.
    pub gids: u16,
    /// The length of the partition table.
    pub pkeys: u16,
    /// The LID mask count.
    pub lmc: u8,
}

impl PortAttr {
    /// An active port with one address and one partition, whose messages are one packet long.
    pub fn new(width: PortWidth, speed: PortSpeed, mbps: u64, mtu: u32) -> Self {
        Self {
            active: true,
            width,
            speed,
            mbps,
            mtu,
            max_message: mtu,
            gids: 1,
            pkeys: 1,
            lmc: 0,
        }
    }
}

pub(crate) fn ops<T: Operations>() -> &'static bindings::ib_device_ops {
    ops! {
        query_device: Some(query_device::<T>),
        query_port: Some(query_port::<T>),
        query_port_speed: Some(query_port_speed::<T>),
        get_port_immutable: Some(get_port_immutable::<T>),
        get_link_layer: Some(get_link_layer),
        query_gid: Some(query_gid::<T>),
        query_pkey: Some(query_pkey::<T>),
    }
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a [`Device<T>`].
unsafe extern "C" fn query_device<T: Operations>(
    device: *mut bindings::ib_device,
    out: *mut bindings::ib_device_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core passes its device, a zeroed `out` of its own, and this call's udata or null.
    let (driver, out, udata) = unsafe {
        (
            Device::<T>::driver(device),
            &mut *out,
            Udata::from_raw(udata),
        )
    };
    status(driver.query_device(udata).map(|attr| {
        out.vendor_id = attr.vendor_id;
        out.vendor_part_id = attr.vendor_part_id;
        out.hw_ver = attr.hw_ver;
        out.max_mr_size = attr.max_mr_size;
        out.page_size_cap = attr.page_size_cap;
        out.max_qp = attr.max_qp;
        out.max_qp_wr = attr.max_qp_wr;
        out.max_send_sge = attr.max_send_sge;
        out.max_recv_sge = attr.max_recv_sge;
        out.max_sge_rd = attr.max_sge_rd;
        out.max_cq = attr.max_cq;
        out.max_cqe = attr.max_cqe;
        out.max_mr = attr.max_mr;
        out.max_pd = attr.max_pd;
        out.max_ah = attr.max_ah;
        out.max_fast_reg_page_list_len = attr.max_fast_reg_page_list_len;
        out.max_pkeys = attr.max_pkeys;
    }))
}

/// Asks the driver about a port, and has `fill` pass the answer on.
///
/// # Safety
///
/// `device` is a [`Device<T>`] whose operation is running, and `out` is valid and not shared.
unsafe fn with_port<T: Operations, O>(
    device: *mut bindings::ib_device,
    port: u32,
    out: *mut O,
    fill: impl FnOnce(PortAttr, &mut O),
) -> c_int {
    // SAFETY: The caller vouches for both.
    let (driver, out) = unsafe { (Device::<T>::driver(device), &mut *out) };
    status(driver.query_port(port).map(|attr| fill(attr, out)))
}

/// # Safety
///
/// As for [`query_device`].
unsafe extern "C" fn query_port<T: Operations>(
    device: *mut bindings::ib_device,
    port: u32,
    out: *mut bindings::ib_port_attr,
) -> c_int {
    let fill = |attr: PortAttr, out: &mut bindings::ib_port_attr| {
        let (state, physical) = match attr.active {
            true => (
                bindings::IB_PORT_ACTIVE,
                bindings::IB_PORT_PHYS_STATE_LINK_UP,
            ),
            false => (
                bindings::IB_PORT_DOWN,
                bindings::IB_PORT_PHYS_STATE_DISABLED,
            ),
        };
        out.state = state;
        out.phys_state = physical as u8;
        let mtu = attr.mtu.try_into().unwrap_or(c_int::MAX);
        // SAFETY: The function only compares its argument.
        out.max_mtu = unsafe { bindings::rdma_rs_mtu_int_to_enum(mtu) };
        out.active_mtu = out.max_mtu;
        out.active_width = attr.width as u8;
        out.active_speed = attr.speed as u16;
        out.max_msg_sz = attr.max_message;
        out.gid_tbl_len = attr.gids.into();
        out.pkey_tbl_len = attr.pkeys;
        out.lmc = attr.lmc;
        out.max_vl_num = 1;
    };
    // SAFETY: The core passes its device and a zeroed `out` of its own.
    unsafe { with_port::<T, _>(device, port, out, fill) }
}

/// # Safety
///
/// As for [`query_device`].
unsafe extern "C" fn query_port_speed<T: Operations>(
    device: *mut bindings::ib_device,
    port: u32,
    out: *mut u64,
) -> c_int {
    let mut hundreds = 0;
    // SAFETY: The core passes its device, and `hundreds` is ours.
    let status = unsafe {
        with_port::<T, _>(device, port, &mut hundreds, |attr, out| {
            *out = attr.mbps / 100
        })
    };
    // SAFETY: The core passes a place for the answer, which it has not initialised.
    unsafe { out.write(hundreds) };
    status
}

/// # Safety
///
/// As for [`query_device`].
unsafe extern "C" fn get_port_immutable<T: Operations>(
    device: *mut bindings::ib_device,
    port: u32,
    out: *mut bindings::ib_port_immutable,
) -> c_int {
    let fill = |attr: PortAttr, out: &mut bindings::ib_port_immutable| {
        out.gid_tbl_len = attr.gids.into();
        out.pkey_tbl_len = attr.pkeys.into();
    };
    // SAFETY: The core passes its device and a zeroed `out`, before anyone else can read it.
    unsafe { with_port::<T, _>(device, port, out, fill) }
}

extern "C" fn get_link_layer(_: *mut bindings::ib_device, _: u32) -> bindings::rdma_link_layer {
    bindings::IB_LINK_LAYER_UNSPECIFIED
}

/// # Safety
///
/// As for [`query_device`].
unsafe extern "C" fn query_gid<T: Operations>(
    device: *mut bindings::ib_device,
    port: u32,
    index: c_int,
    out: *mut bindings::ib_gid,
) -> c_int {
    // SAFETY: The core passes its device.
    let gid = unsafe { Device::<T>::driver(device) }.query_gid(port, index as u32);
    // SAFETY: The core passes a place for the 16 bytes of a GID.
    status(gid.map(|gid| unsafe { out.cast::<[u8; 16]>().write(gid.0) }))
}

/// # Safety
///
/// As for [`query_device`].
unsafe extern "C" fn query_pkey<T: Operations>(
    device: *mut bindings::ib_device,
    port: u32,
    index: u16,
    out: *mut u16,
) -> c_int {
    // SAFETY: The core passes its device.
    let pkey = unsafe { Device::<T>::driver(device) }.query_pkey(port, index);
    // SAFETY: The core passes a place for the answer.
    status(pkey.map(|pkey| unsafe { out.write(pkey) }))
}

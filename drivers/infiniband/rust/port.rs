// SPDX-License-Identifier: GPL-2.0

//! What a device's ports say about themselves.

use crate::{
    bindings,
    device::Device,
    object::status,
    roce::Port,
    Operations, //
};
use kernel::prelude::*;

/// A port's address, in network byte order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// # Safety
    ///
    /// `raw` is valid for reads.
    pub(crate) unsafe fn read(raw: *const bindings::ib_gid) -> Self {
        // SAFETY: The caller vouches for it, and a GID is 16 bytes.
        Self(unsafe { raw.cast::<[u8; 16]>().read() })
    }
}

c_enum! {
    /// The number of a link's lanes.
    PortWidth {
        /// 1 lane.
        X1 = ib_port_width_IB_WIDTH_1X,
        /// 2 lanes.
        X2 = ib_port_width_IB_WIDTH_2X,
        /// 4 lanes.
        X4 = ib_port_width_IB_WIDTH_4X,
        /// 8 lanes.
        X8 = ib_port_width_IB_WIDTH_8X,
        /// 12 lanes.
        X12 = ib_port_width_IB_WIDTH_12X,
    }
}

c_enum! {
    /// The speed of one lane.
    #[non_exhaustive]
    PortSpeed {
        /// 2.5 Gb/s.
        Sdr = ib_port_speed_IB_SPEED_SDR,
        /// 5 Gb/s.
        Ddr = ib_port_speed_IB_SPEED_DDR,
        /// 10 Gb/s, with 64b/66b encoding.
        Fdr10 = ib_port_speed_IB_SPEED_FDR10,
        /// 25 Gb/s.
        Edr = ib_port_speed_IB_SPEED_EDR,
        /// 50 Gb/s.
        Hdr = ib_port_speed_IB_SPEED_HDR,
        /// 100 Gb/s.
        Ndr = ib_port_speed_IB_SPEED_NDR,
        /// 200 Gb/s.
        Xdr = ib_port_speed_IB_SPEED_XDR,
    }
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
    /// The length of the address table. Only the first answer counts, as for `pkeys`.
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
        query_port: Some(query_port::<T>),
        query_port_speed: Some(query_port_speed::<T>),
        get_port_immutable: Some(get_port_immutable::<T>),
        get_link_layer: Some(get_link_layer::<T>),
        query_gid: Some(query_gid::<T>),
        query_pkey: Some(query_pkey::<T>),
    }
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
    fill: impl FnOnce(PortAttr, Option<&Port>, &mut O),
) -> c_int {
    // SAFETY: The caller vouches for both.
    let (state, out) = unsafe { (Device::<T>::state(device), &mut *out) };
    let roce = state.port.as_ref().map(|pairing| &*pairing.port);
    status(
        state
            .driver
            .query_port(port)
            .map(|attr| fill(attr, roce, out)),
    )
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a [`Device<T>`].
unsafe extern "C" fn query_port<T: Operations>(
    device: *mut bindings::ib_device,
    port: u32,
    out: *mut bindings::ib_port_attr,
) -> c_int {
    let code = |mtu: u32| {
        // SAFETY: The function only compares its argument.
        unsafe { bindings::ib_mtu_int_to_enum(mtu.try_into().unwrap_or(c_int::MAX)) }
    };
    // The core has made its tables by the first answer, and fills them by the later ones.
    // SAFETY: The core passes its device and a port of it, whose entry no longer changes.
    let first = unsafe { &*bindings::ib_port_immutable_read(device, port) };
    let fill = |mut attr: PortAttr, roce: Option<&Port>, out: &mut bindings::ib_port_attr| {
        out.max_mtu = code(attr.mtu);
        if let Some(roce) = roce {
            out.port_cap_flags = roce.describe(&mut attr);
            out.set_ip_gids(1);
        }
        let (state, physical) = match attr.active {
            true => (
                bindings::ib_port_state_IB_PORT_ACTIVE,
                bindings::ib_port_phys_state_IB_PORT_PHYS_STATE_LINK_UP,
            ),
            false => (
                bindings::ib_port_state_IB_PORT_DOWN,
                bindings::ib_port_phys_state_IB_PORT_PHYS_STATE_DISABLED,
            ),
        };
        out.state = state;
        out.phys_state = physical as u8;
        out.active_mtu = code(attr.mtu);
        out.active_width = attr.width as u8;
        out.active_speed = attr.speed as u16;
        out.max_msg_sz = attr.max_message;
        out.gid_tbl_len = first.gid_tbl_len;
        out.pkey_tbl_len = first.pkey_tbl_len as u16;
        out.lmc = attr.lmc;
        out.max_vl_num = 1;
    };
    // SAFETY: The core passes its device and a zeroed `out` of its own.
    unsafe { with_port::<T, _>(device, port, out, fill) }
}

/// # Safety
///
/// `device` is a [`Device<T>`] that the core is registering or has registered, and `out` is valid
/// and not shared.
unsafe extern "C" fn query_port_speed<T: Operations>(
    device: *mut bindings::ib_device,
    port: u32,
    out: *mut u64,
) -> c_int {
    let mut hundreds = 0;
    // SAFETY: The core passes its device, and `hundreds` is ours.
    let status = unsafe {
        with_port::<T, _>(device, port, &mut hundreds, |attr, _, out| {
            *out = attr.mbps / 100
        })
    };
    // SAFETY: The core passes a place for the answer, which it has not initialised.
    unsafe { out.write(hundreds) };
    status
}

/// # Safety
///
/// `device` is a [`Device<T>`] that the core is registering or has registered, and `out` is valid
/// and not shared.
unsafe extern "C" fn get_port_immutable<T: Operations>(
    device: *mut bindings::ib_device,
    port: u32,
    out: *mut bindings::ib_port_immutable,
) -> c_int {
    let fill = |attr: PortAttr, roce: Option<&Port>, out: &mut bindings::ib_port_immutable| {
        if roce.is_some() {
            out.core_cap_flags = bindings::RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP;
            out.max_mad_size = bindings::IB_MGMT_MAD_SIZE;
        }
        out.gid_tbl_len = attr.gids.into();
        out.pkey_tbl_len = attr.pkeys.into();
    };
    // SAFETY: The core passes its device and a zeroed `out`, before anyone else can read it.
    unsafe { with_port::<T, _>(device, port, out, fill) }
}

/// # Safety
///
/// `device` is a [`Device<T>`] that the core is registering or has registered.
unsafe extern "C" fn get_link_layer<T: Operations>(
    device: *mut bindings::ib_device,
    _: u32,
) -> bindings::rdma_link_layer {
    // SAFETY: The core passes its device.
    match unsafe { Device::<T>::state(device) }.port {
        Some(_) => bindings::rdma_link_layer::IB_LINK_LAYER_ETHERNET,
        None => bindings::rdma_link_layer::IB_LINK_LAYER_UNSPECIFIED,
    }
}

/// # Safety
///
/// `device` is a [`Device<T>`] that the core is registering or has registered, and `out` is valid
/// and not shared.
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
/// `device` is a [`Device<T>`] that the core is registering or has registered, and `out` is valid
/// and not shared.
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

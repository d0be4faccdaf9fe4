// SPDX-License-Identifier: GPL-2.0

//! The attributes of a device's ports.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::bindings;
use kernel::prelude::*;

c_enum! {
    /// The largest payload of a packet: `enum ib_mtu`.
    Mtu {
        /// 256 bytes.
        Mtu256 = ib_mtu_IB_MTU_256,
        /// 512 bytes.
        Mtu512 = ib_mtu_IB_MTU_512,
        /// 1024 bytes.
        Mtu1024 = ib_mtu_IB_MTU_1024,
        /// 2048 bytes.
        Mtu2048 = ib_mtu_IB_MTU_2048,
        /// 4096 bytes.
        Mtu4096 = ib_mtu_IB_MTU_4096,
    }
}

/// Returns C's code for the largest [`Mtu`] of at most `bytes`, or for the smallest if none fits.
pub(crate) fn mtu_int_to_enum(bytes: u32) -> bindings::ib_mtu {
    let bytes = bytes.try_into().unwrap_or(c_int::MAX);
    // SAFETY: `ib_mtu_int_to_enum` only compares its argument with constants.
    unsafe { bindings::ib_mtu_int_to_enum(bytes) }
}

c_enum! {
    /// Whether a port carries traffic: `enum ib_port_state`.
    PortState {
        /// The link is down.
        Down = ib_port_state_IB_PORT_DOWN,
        /// The link is up, and carries traffic.
        Active = ib_port_state_IB_PORT_ACTIVE,
    }
}

c_enum! {
    /// The number of lanes of a link: `enum ib_port_width`.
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
    /// The speed of one lane: `enum ib_port_speed`.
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

/// A port's attributes: `struct ib_port_attr`.
pub struct PortAttr {
    /// Whether the port carries traffic.
    pub state: PortState,
    /// The number of lanes.
    pub active_width: PortWidth,
    /// The speed of each lane.
    pub active_speed: PortSpeed,
    /// The speed of the whole link in Mb/s, which the width and the lanes' speed may only
    /// approximate. `query_port_speed` reports it.
    pub speed_mbps: u64,
    /// The largest payload of a packet, in bytes. It is rounded down to an [`Mtu`], and reported as
    /// `max_mtu` and `active_mtu`.
    pub mtu: u32,
    /// The length of the longest message, in bytes.
    pub max_msg_sz: u32,
    /// The length of the GID table. A change after the device's registration is ignored.
    pub gid_tbl_len: u16,
    /// The length of the P_Key table. A change after the device's registration is ignored.
    pub pkey_tbl_len: u16,
    /// The LID mask count.
    pub lmc: u8,
}

impl PortAttr {
    /// Describes an active port with one GID and one P_Key, whose messages are at most one packet
    /// long.
    pub fn new(
        active_width: PortWidth,
        active_speed: PortSpeed,
        speed_mbps: u64,
        mtu: u32,
    ) -> Self {
        Self {
            state: PortState::Active,
            active_width,
            active_speed,
            speed_mbps,
            mtu,
            max_msg_sz: mtu,
            gid_tbl_len: 1,
            pkey_tbl_len: 1,
            lmc: 0,
        }
    }

    /// Fills in the fields of `out` that describe the link as it is at present.
    ///
    /// `max_mtu`, the capabilities and the lengths of the tables are left to the caller.
    pub(crate) fn store_link(&self, out: &mut bindings::ib_port_attr) {
        let phys_state = match self.state {
            PortState::Active => bindings::ib_port_phys_state_IB_PORT_PHYS_STATE_LINK_UP,
            PortState::Down => bindings::ib_port_phys_state_IB_PORT_PHYS_STATE_DISABLED,
        };
        out.state = self.state as u32;
        out.phys_state = phys_state as u8;
        out.active_mtu = mtu_int_to_enum(self.mtu);
        out.active_width = self.active_width as u8;
        out.active_speed = self.active_speed as u16;
        out.max_msg_sz = self.max_msg_sz;
        out.lmc = self.lmc;
        // This is InfiniBand's code for a port that has only virtual lane 0.
        out.max_vl_num = 1;
    }
}

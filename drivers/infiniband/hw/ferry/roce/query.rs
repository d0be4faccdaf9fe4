// SPDX-License-Identifier: GPL-2.0

//! What the device and its port look like to verbs.

use super::Roce;
use ferry_abi::roce::{io::MAX_SGE, CLOCK_KHZ, MAX_MSG_SIZE};
use rdma::{
    AtomicCap, DeviceAttr, DeviceCapFlag::*, OdpCaps, OdpTransportCap, PortAttr, PortState,
};

/// A descriptor names its source address in one byte.
const MAX_GIDS: u16 = 1 << u8::BITS;
/// The device answers within 4.096 µs times 2 to this power, if its host gives it the time.
const ACK_DELAY: u8 = 15;

pub(super) fn device(roce: &Roce<'_>) -> DeviceAttr {
    let (mut attr, own) = (crate::verbs::query::device(roce), &roce.specific.feature);
    for buffers in [
        &mut attr.max_send_sge,
        &mut attr.max_recv_sge,
        &mut attr.max_sge_rd,
    ] {
        *buffers = (*buffers).min(MAX_SGE as u32);
    }
    // The interface's version, where programs show the firmware's major number.
    attr.fw_ver = u64::from(own.version) << 32;
    // They take nothing of the device.
    attr.max_ah = i32::MAX as u32;
    attr.max_qp_rd_atom = own.max_qp_rd_atom.into();
    attr.max_mw = own.max_mw;
    (attr.max_mcast_grp, attr.max_mcast_qp_attach) = (own.max_mcast_grp, own.max_mcast_qp_attach);
    (attr.max_srq, attr.max_srq_sge) = (own.max_srq, attr.max_recv_sge);
    attr.max_srq_wr = roce.features.queues.max_rq_depth;
    attr.local_ca_ack_delay = ACK_DELAY;
    attr.atomic_cap = AtomicCap::Hca;
    attr.timestamp_mask = u64::MAX;
    attr.hca_core_clock = CLOCK_KHZ;
    attr.masked_atomic_cap = AtomicCap::Hca;
    attr.cq_caps.max_cq_moderation_count = u16::MAX;
    attr.cq_caps.max_cq_moderation_period = u16::MAX;
    attr.device_cap_flags = CurrQpStateMod
        | PortActiveEvent
        | SysImageGuid
        | RcRnrNakGen
        | SrqResize
        | MemWindow
        | MemWindowType2B
        | Xrc
        | MemMgtExtensions
        | FlushGlobal
        | AtomicWrite;
    let ud = OdpTransportCap::Send | OdpTransportCap::Recv | OdpTransportCap::SrqRecv;
    let uc = ud | OdpTransportCap::Write;
    let rc = uc
        | OdpTransportCap::Read
        | OdpTransportCap::Atomic
        | OdpTransportCap::Flush
        | OdpTransportCap::AtomicWrite;
    attr.odp_caps = OdpCaps {
        rc_odp_caps: rc,
        uc_odp_caps: uc,
        ud_odp_caps: ud,
        xrc_odp_caps: rc,
    };
    attr
}

pub(super) fn port(roce: &Roce<'_>) -> PortAttr {
    let mut attr = crate::verbs::query::port(&roce.features);
    if roce.hardware.reset_was_tried() {
        attr.state = PortState::Down;
    }
    attr.max_msg_sz = MAX_MSG_SIZE;
    attr.gid_tbl_len = roce.specific.feature.gid_tbl_len.clamp(1, MAX_GIDS);
    attr
}

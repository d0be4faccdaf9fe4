// SPDX-License-Identifier: GPL-2.0

//! `query_device` and `query_port` for the RoCE device.

use super::Roce;
use crate::verbs;
use ferry_abi::roce::{
    io::MAX_SGE,
    CLOCK_KHZ,
    MAX_MSG_SIZE, //
};
use rdma::{
    AtomicCap,
    DeviceAttr,
    DeviceCapFlag,
    DeviceCapFlags,
    OdpCaps,
    OdpTransportCap,
    PortAttr,
    PortState, //
};

/// The most entries of the GID table that the one byte of an `sgid_index` can name.
const MAX_GIDS: u16 = 1 << u8::BITS;

/// The device acknowledges within 4.096 us * 2^15, about 134 ms, provided that the process that
/// emulates it gets CPU time.
const LOCAL_CA_ACK_DELAY: u8 = 15;

/// The position of the lowest bit of the major number in `fw_ver`.
const FW_VER_MAJOR_SHIFT: u32 = 32;

fn device_cap_flags() -> DeviceCapFlags {
    use DeviceCapFlag::*;
    CurrQpStateMod
        | PortActiveEvent
        | SysImageGuid
        | RcRnrNakGen
        | SrqResize
        | MemWindow
        | MemWindowType2B
        | Xrc
        | MemMgtExtensions
        | FlushGlobal
        | AtomicWrite
}

/// Returns the operations that work on MRs with on-demand paging: all that each transport has.
fn odp_caps() -> OdpCaps {
    let ud = OdpTransportCap::Send | OdpTransportCap::Recv | OdpTransportCap::SrqRecv;
    let uc = ud | OdpTransportCap::Write;
    let rc = uc
        | OdpTransportCap::Read
        | OdpTransportCap::Atomic
        | OdpTransportCap::Flush
        | OdpTransportCap::AtomicWrite;
    OdpCaps {
        rc_odp_caps: rc,
        uc_odp_caps: uc,
        ud_odp_caps: ud,
        xrc_odp_caps: rc,
    }
}

pub(super) fn device_attr(roce: &Roce<'_>) -> DeviceAttr {
    let roce_attr = &roce.specific.attr;
    let mut attr = verbs::query::device_attr(roce);

    // A WQE has no room for more SGEs, whatever the device reports.
    let max_sge = MAX_SGE as u32;
    attr.max_send_sge = attr.max_send_sge.min(max_sge);
    attr.max_recv_sge = attr.max_recv_sge.min(max_sge);
    attr.max_sge_rd = attr.max_sge_rd.min(max_sge);

    // The device has no firmware, so the version of its interface is shown instead.
    attr.fw_ver = u64::from(roce_attr.version) << FW_VER_MAJOR_SHIFT;
    // AHs use no resources in the device, so their limit is the largest that verbs can report.
    attr.max_ah = i32::MAX as u32;
    attr.max_qp_rd_atom = roce_attr.max_qp_rd_atom.into();
    attr.max_mw = roce_attr.max_mw;
    attr.max_mcast_grp = roce_attr.max_mcast_grp;
    attr.max_mcast_qp_attach = roce_attr.max_mcast_qp_attach;
    attr.max_srq = roce_attr.max_srq;
    attr.max_srq_sge = attr.max_recv_sge;
    attr.max_srq_wr = roce.features.queues.max_rq_depth;
    attr.local_ca_ack_delay = LOCAL_CA_ACK_DELAY;
    attr.atomic_cap = AtomicCap::Hca;
    attr.masked_atomic_cap = AtomicCap::Hca;
    attr.timestamp_mask = u64::MAX;
    attr.hca_core_clock = CLOCK_KHZ;
    attr.cq_caps.max_cq_moderation_count = u16::MAX;
    attr.cq_caps.max_cq_moderation_period = u16::MAX;
    attr.device_cap_flags = device_cap_flags();
    attr.odp_caps = odp_caps();
    attr
}

pub(super) fn port_attr(roce: &Roce<'_>) -> PortAttr {
    let mut attr = verbs::query::port_attr(&roce.features);
    if roce.hardware.reset_was_tried() {
        attr.state = PortState::Down;
    }
    attr.max_msg_sz = MAX_MSG_SIZE;
    attr.gid_tbl_len = roce.specific.attr.gid_tbl_len.clamp(1, MAX_GIDS);
    attr
}

// SPDX-License-Identifier: GPL-2.0

//! A device's identity, limits and capabilities.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::bindings;
use kernel::prelude::*;

c_enum! {
    /// The kind of node that a device is: `enum rdma_node_type`.
    NodeType {
        /// The device is not InfiniBand, RoCE or iWARP. Its ports have no link layer and no
        /// management datagrams.
        Unspecified = RDMA_NODE_UNSPECIFIED,
        /// The device is a channel adapter, as a [RoCE](crate::roce) device is.
        IbCa = RDMA_NODE_IB_CA,
    }
}

/// The fields of `struct ib_device` that a driver sets before it registers the device.
pub struct Identity {
    /// The kind of node.
    pub node_type: NodeType,
    /// The node's GUID, in network byte order.
    pub node_guid: [u8; 8],
    /// The node's description, of which 64 bytes are kept. If a device has a description, an
    /// administrator can change it through sysfs.
    pub node_desc: Option<&'static CStr>,
    /// The number of ports, from 1 to 255.
    pub phys_port_cnt: u32,
    /// The number of completion vectors, which is at least 1.
    pub num_comp_vectors: u16,
}

impl Identity {
    /// Describes a device with one port, one completion vector and no description.
    pub fn new(node_type: NodeType, node_guid: [u8; 8]) -> Self {
        Self {
            node_type,
            node_guid,
            node_desc: None,
            phys_port_cnt: 1,
            num_comp_vectors: 1,
        }
    }
}

c_flags! {
    /// A set of [`DeviceCapFlag`]s.
    DeviceCapFlags(u64);
    /// An optional capability of a device: `enum ib_device_cap_flags`.
    DeviceCapFlag {
        /// `modify_qp` accepts `cur_qp_state`.
        CurrQpStateMod = ib_device_cap_flags_IB_DEVICE_CURR_QP_STATE_MOD,
        /// A port raises an event when it becomes active.
        PortActiveEvent = ib_device_cap_flags_IB_DEVICE_PORT_ACTIVE_EVENT,
        /// The device has a system image GUID. This crate reports the node's GUID in that field.
        SysImageGuid = ib_device_cap_flags_IB_DEVICE_SYS_IMAGE_GUID,
        /// An RC responder sends an RNR NAK when no receive is posted.
        RcRnrNakGen = ib_device_cap_flags_IB_DEVICE_RC_RNR_NAK_GEN,
        /// `modify_srq` can resize an SRQ.
        SrqResize = ib_device_cap_flags_IB_DEVICE_SRQ_RESIZE,
        /// The device has memory windows of type 1.
        MemWindow = ib_device_cap_flags_IB_DEVICE_MEM_WINDOW,
        /// The device has memory windows of type 2B, which are tied to both a PD and a QP.
        MemWindowType2B = ib_device_cap_flags_IB_DEVICE_MEM_WINDOW_TYPE_2B,
        /// The device has the XRC transport.
        Xrc = ib_device_cap_flags_IB_DEVICE_XRC,
        /// The device has fast registration, and local and remote invalidation.
        MemMgtExtensions = ib_device_cap_flags_IB_DEVICE_MEM_MGT_EXTENSIONS,
        /// The device can flush RDMA writes to global visibility.
        FlushGlobal = ib_device_cap_flags_IB_DEVICE_FLUSH_GLOBAL,
        /// The device has atomic writes.
        AtomicWrite = ib_device_cap_flags_IB_DEVICE_ATOMIC_WRITE,
    }
}

c_enum! {
    /// What a device's atomic operations are atomic against: `enum ib_atomic_cap`.
    #[derive(Default)]
    AtomicCap {
        /// The device has no atomic operations.
        #[default]
        None = ib_atomic_cap_IB_ATOMIC_NONE,
        /// Atomic operations are atomic only against those of the same device.
        Hca = ib_atomic_cap_IB_ATOMIC_HCA,
        /// Atomic operations are also atomic against the CPUs and other devices.
        Glob = ib_atomic_cap_IB_ATOMIC_GLOB,
    }
}

/// The limits of [`modify_cq`](crate::Operations::modify_cq): `struct ib_cq_caps`.
#[derive(Clone, Copy, Default)]
pub struct CqCaps {
    /// The largest number of completions that a completion event can wait for.
    pub max_cq_moderation_count: u16,
    /// The longest time that a completion event can wait, in microseconds.
    pub max_cq_moderation_period: u16,
}

c_flags! {
    /// A set of [`OdpTransportCap`]s.
    OdpTransportCaps(u32);
    /// An operation that works on an on-demand paging MR: `enum ib_odp_transport_cap_bits`.
    OdpTransportCap {
        /// The MR can hold the data of a send.
        Send = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_SEND,
        /// The MR can hold the buffers of a receive.
        Recv = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_RECV,
        /// The MR can hold the buffers of an SRQ's receive.
        SrqRecv = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_SRQ_RECV,
        /// The MR can be at either end of an RDMA write.
        Write = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_WRITE,
        /// The MR can be at either end of an RDMA read.
        Read = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_READ,
        /// The MR can be at either end of an atomic operation.
        Atomic = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_ATOMIC,
        /// The MR can be the target of a flush.
        Flush = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_FLUSH,
        /// The MR can be the target of an atomic write.
        AtomicWrite = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_ATOMIC_WRITE,
    }
}

/// The operations that work on on-demand paging MRs, for each transport: `struct ib_odp_caps`.
#[derive(Clone, Copy, Default)]
pub struct OdpCaps {
    /// The operations of RC QPs.
    pub rc_odp_caps: OdpTransportCaps,
    /// The operations of UC QPs.
    pub uc_odp_caps: OdpTransportCaps,
    /// The operations of UD QPs.
    pub ud_odp_caps: OdpTransportCaps,
    /// The operations of XRC QPs.
    pub xrc_odp_caps: OdpTransportCaps,
}

impl OdpCaps {
    /// Adds on-demand paging, both explicit and implicit, to the capabilities in `out`.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(crate) fn store(&self, out: &mut bindings::ib_device_attr) {
        let general_caps = bindings::ib_odp_general_cap_bits_IB_ODP_SUPPORT
            | bindings::ib_odp_general_cap_bits_IB_ODP_SUPPORT_IMPLICIT;
        out.kernel_cap_flags = bindings::ib_kernel_cap_flags_IBK_ON_DEMAND_PAGING.into();
        out.odp_caps.general_caps = general_caps.into();

        let transports = &mut out.odp_caps.per_transport_caps;
        transports.rc_odp_caps = self.rc_odp_caps.known_bits();
        transports.uc_odp_caps = self.uc_odp_caps.known_bits();
        transports.ud_odp_caps = self.ud_odp_caps.known_bits();
        transports.xrc_odp_caps = self.xrc_odp_caps.known_bits();
    }
}

/// A device's limits: `struct ib_device_attr`. A limit of 0 means that the feature is missing.
#[derive(Default)]
pub struct DeviceAttr {
    /// The ID of the device's vendor.
    pub vendor_id: u32,
    /// The vendor's ID for this kind of device.
    pub vendor_part_id: u32,
    /// The version of the hardware.
    pub hw_ver: u32,
    /// The version of the firmware.
    pub fw_ver: u64,
    /// The length of the largest MR, in bytes.
    pub max_mr_size: u64,
    /// The page sizes that an MR can have, with a bit set for each size.
    pub page_size_cap: u64,
    /// The largest number of QPs.
    pub max_qp: u32,
    /// The largest number of outstanding WRs on a send queue or a receive queue.
    pub max_qp_wr: u32,
    /// The largest number of SGEs in a send WR.
    pub max_send_sge: u32,
    /// The largest number of SGEs in a receive WR.
    pub max_recv_sge: u32,
    /// The largest number of SGEs in an RDMA read.
    pub max_sge_rd: u32,
    /// The largest number of CQs.
    pub max_cq: u32,
    /// The largest number of CQEs in a CQ.
    pub max_cqe: u32,
    /// The largest number of MRs.
    pub max_mr: u32,
    /// The largest number of PDs.
    pub max_pd: u32,
    /// The largest number of AHs.
    pub max_ah: u32,
    /// The largest number of pages in a fast registration.
    pub max_fast_reg_page_list_len: u32,
    /// The largest number of partitions.
    pub max_pkeys: u16,
    /// The largest number of outstanding RDMA reads and atomic operations on a QP. This crate
    /// reports the same limit for the responder and for the requester.
    pub max_qp_rd_atom: u32,
    /// The largest number of MWs.
    pub max_mw: u32,
    /// The largest number of multicast groups.
    pub max_mcast_grp: u32,
    /// The largest number of QPs in one multicast group.
    pub max_mcast_qp_attach: u32,
    /// The largest number of SRQs.
    pub max_srq: u32,
    /// The largest number of outstanding WRs on an SRQ.
    pub max_srq_wr: u32,
    /// The largest number of SGEs in an SRQ's WR.
    pub max_srq_sge: u32,
    /// The device acknowledges a request within 4.096 us times 2 to this power.
    pub local_ca_ack_delay: u8,
    /// The valid bits of a completion's timestamp. If the mask is not 0, a process can ask for
    /// [timestamps](crate::CqInit::timestamp_completion).
    pub timestamp_mask: u64,
    /// The frequency of the clock that timestamps come from, in kHz.
    pub hca_core_clock: u64,
    /// The device's optional capabilities.
    pub device_cap_flags: DeviceCapFlags,
    /// Whether the device has atomic operations.
    pub atomic_cap: AtomicCap,
    /// Whether the device has masked atomic operations, which only kernel clients can post.
    pub masked_atomic_cap: AtomicCap,
    /// The limits of CQ moderation.
    pub cq_caps: CqCaps,
    /// What works with on-demand paging. It is reported only if the driver has called
    /// `Builder::odp`.
    pub odp_caps: OdpCaps,
}

impl DeviceAttr {
    /// Fills in a zeroed `out` with everything but [`Self::odp_caps`].
    pub(crate) fn store(&self, node_guid: bindings::__be64, out: &mut bindings::ib_device_attr) {
        out.vendor_id = self.vendor_id;
        out.vendor_part_id = self.vendor_part_id;
        out.hw_ver = self.hw_ver;
        out.fw_ver = self.fw_ver;
        out.max_mr_size = self.max_mr_size;
        out.page_size_cap = self.page_size_cap;
        out.max_qp = self.max_qp;
        out.max_qp_wr = self.max_qp_wr;
        out.max_send_sge = self.max_send_sge;
        out.max_recv_sge = self.max_recv_sge;
        out.max_sge_rd = self.max_sge_rd;
        out.max_cq = self.max_cq;
        out.max_cqe = self.max_cqe;
        out.max_mr = self.max_mr;
        out.max_pd = self.max_pd;
        out.max_ah = self.max_ah;
        out.max_fast_reg_page_list_len = self.max_fast_reg_page_list_len;
        out.max_pkeys = self.max_pkeys;
        out.max_qp_rd_atom = self.max_qp_rd_atom;
        out.max_qp_init_rd_atom = self.max_qp_rd_atom;
        out.max_res_rd_atom = self.max_qp_rd_atom.saturating_mul(self.max_qp);
        out.max_mw = self.max_mw;
        out.max_mcast_grp = self.max_mcast_grp;
        out.max_mcast_qp_attach = self.max_mcast_qp_attach;
        out.max_total_mcast_qp_attach = self.max_mcast_grp.saturating_mul(self.max_mcast_qp_attach);
        out.max_srq = self.max_srq;
        out.max_srq_wr = self.max_srq_wr;
        out.max_srq_sge = self.max_srq_sge;
        out.local_ca_ack_delay = self.local_ca_ack_delay;
        out.timestamp_mask = self.timestamp_mask;
        out.hca_core_clock = self.hca_core_clock;
        out.device_cap_flags = self.device_cap_flags.known_bits();
        if self.device_cap_flags.contains(DeviceCapFlag::SysImageGuid) {
            out.sys_image_guid = node_guid;
        }
        out.atomic_cap = self.atomic_cap as u32;
        out.masked_atomic_cap = self.masked_atomic_cap as u32;
        out.cq_caps.max_cq_moderation_count = self.cq_caps.max_cq_moderation_count;
        out.cq_caps.max_cq_moderation_period = self.cq_caps.max_cq_moderation_period;
    }
}

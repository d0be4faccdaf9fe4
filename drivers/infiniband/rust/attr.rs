// SPDX-License-Identifier: GPL-2.0

//! What a device says about itself.

use crate::{
    bindings,
    device::Device,
    object::status,
    Operations,
    Udata, //
};
use kernel::prelude::*;

c_enum! {
    /// What kind of node a device is.
    #[non_exhaustive]
    NodeType {
        /// None of InfiniBand, RoCE and iWARP. Its ports have no link layer and no management.
        Unspecified = RDMA_NODE_UNSPECIFIED,
        /// A channel adapter, as a [RoCE](crate::roce) device is.
        ChannelAdapter = RDMA_NODE_IB_CA,
    }
}

/// What never changes about a device.
#[non_exhaustive]
pub struct Identity {
    /// The kind of node.
    pub node_type: NodeType,
    /// In network byte order.
    pub guid: [u8; 8],
    /// The number of ports, from 1 to 255.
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

c_flags! {
    /// What a device can do.
    Capabilities(u64);
    /// Something that not every device can do.
    Capability {
        /// A change of a QP can name the state that it starts from.
        CurrentQpState = ib_device_cap_flags_IB_DEVICE_CURR_QP_STATE_MOD,
        /// A port that becomes active raises an event.
        PortActiveEvent = ib_device_cap_flags_IB_DEVICE_PORT_ACTIVE_EVENT,
        /// It has a system image GUID, which is its own GUID.
        SystemImageGuid = ib_device_cap_flags_IB_DEVICE_SYS_IMAGE_GUID,
        /// An RC responder says when it has no receive.
        RnrNak = ib_device_cap_flags_IB_DEVICE_RC_RNR_NAK_GEN,
        /// Shared receive queues can grow.
        SrqResize = ib_device_cap_flags_IB_DEVICE_SRQ_RESIZE,
        /// Memory windows of type 1.
        Windows = ib_device_cap_flags_IB_DEVICE_MEM_WINDOW,
        /// Memory windows of type 2, tied to a PD and a QP.
        Windows2B = ib_device_cap_flags_IB_DEVICE_MEM_WINDOW_TYPE_2B,
        /// XRC.
        Xrc = ib_device_cap_flags_IB_DEVICE_XRC,
        /// Fast registration, and local and remote invalidation.
        MemoryManagement = ib_device_cap_flags_IB_DEVICE_MEM_MGT_EXTENSIONS,
        /// Flushes to global visibility.
        FlushGlobal = ib_device_cap_flags_IB_DEVICE_FLUSH_GLOBAL,
        /// Atomic writes.
        AtomicWrite = ib_device_cap_flags_IB_DEVICE_ATOMIC_WRITE,
    }
}

c_flags! {
    /// The uses of on-demand regions that a transport has.
    PagingUses(u32);
    /// A use of an on-demand region.
    PagingUse {
        /// As a send's data.
        Send = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_SEND,
        /// As a receive.
        Recv = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_RECV,
        /// As a receive of a shared queue.
        SrqRecv = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_SRQ_RECV,
        /// At either end of a write.
        Write = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_WRITE,
        /// At either end of a read.
        Read = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_READ,
        /// At either end of an atomic operation.
        Atomic = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_ATOMIC,
        /// As the target of a flush.
        Flush = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_FLUSH,
        /// As the target of an atomic write.
        AtomicWrite = ib_odp_transport_cap_bits_IB_ODP_SUPPORT_ATOMIC_WRITE,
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
    pub fw_ver: u64,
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
    pub max_qp_rd_atom: u32,
    pub max_mw: u32,
    pub max_mcast_grp: u32,
    pub max_mcast_qp_attach: u32,
    pub max_srq: u32,
    pub max_srq_wr: u32,
    pub max_srq_sge: u32,
    pub local_ca_ack_delay: u8,
    /// With a mask, a process can ask for [timestamps](crate::CqInit::timestamps).
    pub timestamp_mask: u64,
    /// In kHz.
    pub hca_core_clock: u64,
    pub capabilities: Capabilities,
    /// Whether it has atomic operations, which are atomic among its own.
    pub atomics: bool,
    /// Whether it also has their masked forms, for kernel clients.
    pub masked_atomics: bool,
    /// The largest count that a CQ's [moderation](crate::CqModeration) can have.
    pub max_cq_moderation_count: u16,
    /// The longest period, in microseconds.
    pub max_cq_moderation_period: u16,
    /// For RC, UC, UD and XRC. They are shown only by a device that has on-demand paging.
    pub paging: [PagingUses; 4],
}

pub(crate) fn ops<T: Operations>() -> &'static bindings::ib_device_ops {
    ops! {
    query_device: Some(query_device::<T>),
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
    let (state, guid, out, udata) = unsafe {
        (
            Device::<T>::state(device),
            (*device).node_guid,
            &mut *out,
            Udata::from_raw(udata),
        )
    };
    status(state.driver.query_device(udata).map(|attr| {
        out.vendor_id = attr.vendor_id;
        out.vendor_part_id = attr.vendor_part_id;
        out.hw_ver = attr.hw_ver;
        out.fw_ver = attr.fw_ver;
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
        out.max_qp_rd_atom = attr.max_qp_rd_atom;
        out.max_qp_init_rd_atom = attr.max_qp_rd_atom;
        out.max_res_rd_atom = attr.max_qp_rd_atom.saturating_mul(attr.max_qp);
        out.max_mw = attr.max_mw;
        out.max_mcast_grp = attr.max_mcast_grp;
        out.max_mcast_qp_attach = attr.max_mcast_qp_attach;
        out.max_total_mcast_qp_attach = attr.max_mcast_grp.saturating_mul(attr.max_mcast_qp_attach);
        out.max_srq = attr.max_srq;
        out.max_srq_wr = attr.max_srq_wr;
        out.max_srq_sge = attr.max_srq_sge;
        out.local_ca_ack_delay = attr.local_ca_ack_delay;
        out.timestamp_mask = attr.timestamp_mask;
        out.hca_core_clock = attr.hca_core_clock;
        out.device_cap_flags = attr.capabilities.known();
        if attr.capabilities.contains(Capability::SystemImageGuid) {
            out.sys_image_guid = guid;
        }
        if attr.atomics {
            out.atomic_cap = bindings::ib_atomic_cap_IB_ATOMIC_HCA;
        }
        if attr.masked_atomics {
            out.masked_atomic_cap = bindings::ib_atomic_cap_IB_ATOMIC_HCA;
        }
        out.cq_caps.max_cq_moderation_count = attr.max_cq_moderation_count;
        out.cq_caps.max_cq_moderation_period = attr.max_cq_moderation_period;
        if state.makers.on_demand.is_some() {
            out.kernel_cap_flags = bindings::ib_kernel_cap_flags_IBK_ON_DEMAND_PAGING.into();
            out.odp_caps.general_caps = (bindings::ib_odp_general_cap_bits_IB_ODP_SUPPORT
                | bindings::ib_odp_general_cap_bits_IB_ODP_SUPPORT_IMPLICIT)
                .into();
            let caps = &mut out.odp_caps.per_transport_caps;
            [
                caps.rc_odp_caps,
                caps.uc_odp_caps,
                caps.ud_odp_caps,
                caps.xrc_odp_caps,
            ] = attr.paging.map(PagingUses::known);
        }
    }))
}

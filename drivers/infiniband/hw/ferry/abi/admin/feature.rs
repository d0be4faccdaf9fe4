// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The admin commands `GET_FEATURE` and `SET_FEATURE`, by which the driver reads the device's
//! attributes and limits, enables asynchronous events, and describes its host. A *feature* is one
//! numbered structure of such settings. The *host* is the machine that the driver runs on, even if
//! that is a guest.
//!
//! `commands!` pairs each command with the type of its reply. In `Name[8]`, the number is the
//! structure's size in bytes.
//!
//! C header: [`efa_admin_cmds_defs.h`](srctree/drivers/infiniband/hw/efa/efa_admin_cmds_defs.h)

use super::{Command, CtrlBuffInfo, Opcode};
use crate::Field;
use core::marker::PhantomData;
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

codes! {
    /// Selects the feature to get or set: `enum efa_admin_aq_feature_id`.
    FeatureId(u8) {
        DeviceAttr = 1,
        AenqConfig = 2,
        NetworkAttr = 3,
        QueueAttr1 = 4,
        HwHints = 5,
        HostInfo = 6,
        EventQueueAttr = 7,
        QueueAttr2 = 9,
        /// Only the RoCE device has this feature.
        RoceAttr = 32,
    }
}

impl FeatureId {
    /// Returns the feature's bit in [`DeviceAttrDesc::supported_features`].
    pub const fn bit(self) -> u64 {
        1 << self as u8
    }
}

/// A structure that [`GetFeature`] can read from the device.
pub trait Feature:
    zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable + core::fmt::Debug
{
    /// The id that selects this structure.
    const ID: FeatureId;
}

/// The bits of [`DeviceAttrDesc::device_caps`].
pub mod caps {
    /// The device supports RDMA read.
    pub const RDMA_READ: u32 = 1 << 0;
    /// A QP's `rnr_retry` can be set.
    pub const RNR_RETRY: u32 = 1 << 1;
    /// Each aligned block of 128 bytes is written in order, so a program may poll its last byte.
    pub const DATA_POLLING_128: u32 = 1 << 2;
    /// The device supports RDMA write.
    pub const RDMA_WRITE: u32 = 1 << 3;
    /// A QP can take RDMA writes with immediate data without consuming receive WQEs.
    pub const UNSOLICITED_WRITE_RECV: u32 = 1 << 4;
    /// The device has event counters, which count the completions of QPs.
    pub const EVENT_COUNTERS: u32 = 1 << 5;
    /// Send WQEs can have 64-bit request ids. A request id is software's number for a WR.
    pub const SQ_64_BIT_REQ_ID: u32 = 1 << 10;
}

layout! {
    /// The start of both [`GetFeature`] and [`SetFeature`].
    FeatureHeader[16] {
        /// Only used for [`FeatureId::HostInfo`].
        control_buffer: CtrlBuffInfo,
        reserved: u8,
        /// A [`FeatureId`].
        feature_id: u8,
        reserved2: u16,
    }

    /// Writes a feature.
    SetFeature[24] {
        header: FeatureHeader,
        /// Only used for [`FeatureId::AenqConfig`].
        aenq: AenqDesc,
    }

    /// The device's identity and capabilities: `struct efa_admin_feature_device_attr_desc`.
    DeviceAttrDesc[56] {
        /// A bit for each [`FeatureId`] that the device has.
        supported_features: u64,
        /// Bit `n` is set if an MR can have pages of `1 << n` bytes.
        page_size_cap: u64,
        fw_version: u32,
        admin_api_version: u32,
        device_version: u32,
        /// The number of the doorbell BAR.
        db_bar: u16,
        phys_addr_width: u8,
        virt_addr_width: u8,
        /// Bits of [`caps`].
        device_caps: u32,
        max_rdma_size: u32,
        guid: [u8; 8],
        /// 0 on devices that do not report their speed.
        max_link_speed_gbps: u16,
        reserved: [u16; 3],
    }

    /// The sets of [`AenqGroup`](crate::event::AenqGroup)s that the device can report and is asked
    /// to report: `struct efa_admin_feature_aenq_desc`.
    AenqDesc[8] {
        supported_groups: u32,
        enabled_groups: u32,
    }

    /// The port's attributes: `struct efa_admin_feature_network_attr_desc`.
    NetworkAttrDesc[20] {
        /// The port's GID.
        addr: [u8; 16],
        mtu: u32,
    }

    /// The limits of QPs, CQs, MRs, PDs and AHs: `struct efa_admin_feature_queue_attr_desc_1`.
    QueueAttrDesc1[56] {
        max_qp: u32,
        max_sq_depth: u32,
        /// The most bytes of inline data in a send WQE.
        inline_buf_size: u32,
        /// On EFA this counts [`RxDesc`](crate::io::RxDesc)s, of which a WR takes one for each SGE.
        max_rq_depth: u32,
        max_cq: u32,
        max_cq_depth: u32,
        /// The number of rings (sub-CQs) that an EFA CQ consists of.
        sub_cqs_per_cq: u16,
        min_sq_depth: u16,
        max_wr_send_sges: u16,
        max_wr_recv_sges: u16,
        max_mr: u32,
        max_mr_pages: u32,
        max_pd: u32,
        max_ah: u32,
        /// The most bytes of device memory that one send queue can have.
        max_llq_size: u32,
        max_wr_rdma_sges: u16,
        /// The most WQEs that may be written between two doorbells, or 0 for no limit.
        max_tx_batch: u16,
    }

    /// Limits that only newer devices report: `struct efa_admin_feature_queue_attr_desc_2`.
    QueueAttrDesc2[24] {
        /// The most bytes of inline data in a [`TxWqe128`](crate::io::TxWqe128).
        inline_buf_size_ex: u16,
        reserved: [u8; 6],
        /// A set of [`CounterEvent`](super::CounterEvent)s.
        supported_event_counter_qp_events: u32,
        max_event_counters: u32,
        /// A counter wraps to 0 after this value.
        event_counter_max_val: u64,
    }

    /// The timeouts that the device suggests, in milliseconds: `struct efa_admin_hw_hints`. A value
    /// of 0 leaves that timeout to the driver.
    HwHints[8] {
        mmio_read_timeout: u16,
        driver_watchdog_timeout: u16,
        admin_completion_timeout: u16,
        poll_interval: u16,
    }

    /// The limits of event queues (EQs): `struct efa_admin_event_queue_attr_desc`.
    EventQueueAttrDesc[12] {
        max_eq: u32,
        max_eq_depth: u32,
        /// The values that [`CreateEq::event_bitmask`](super::CreateEq::event_bitmask) may have.
        event_bitmask: u32,
    }

    /// The driver's description of its host, in the control buffer of [`FeatureId::HostInfo`]:
    /// `struct efa_admin_host_info`.
    HostInfo[180] {
        /// One string of 128 bytes. It is cut in four because longer arrays have no `Default`.
        os_dist_str: [[u8; 32]; 4],
        /// The operating system, where 0 means Linux.
        os_type: u32,
        kernel_ver_str: [u8; 32],
        kernel_ver: u32,
        /// See [`HostInfo::DRIVER_MAJOR`].
        driver_ver: u32,
        /// The device's PCI bus, device and function.
        bdf: u16,
        /// The version of EFA's specification that the driver follows, with the major number in the
        /// high byte.
        spec_ver: u16,
        flags: u32,
    }
}

impl FeatureHeader {
    /// Creates a header for the feature `id`, without a control buffer.
    pub fn new(id: FeatureId) -> Self {
        Self {
            feature_id: id as u8,
            ..Self::default()
        }
    }
}

impl HostInfo {
    /// The major number in `driver_ver`. A driver of the RoCE device puts
    /// [`roce::VERSION`](crate::roce::VERSION) there, so that the device can report a mismatch.
    pub const DRIVER_MAJOR: Field = Field::new(31, 24);
}

/// Reads the feature `F`.
#[repr(transparent)]
#[derive(Debug, FromBytes, IntoBytes, Immutable)]
pub struct GetFeature<F>(pub FeatureHeader, PhantomData<F>);

impl<F: Feature> Default for GetFeature<F> {
    fn default() -> Self {
        Self(FeatureHeader::new(F::ID), PhantomData)
    }
}

impl<F: Feature> Command for GetFeature<F> {
    const OPCODE: Opcode = Opcode::GetFeature;
    type Reply = F;
}

commands! {
    SetFeature -> (),
}

/// Implements [`Feature`] for each `Structure = FeatureId` pair.
macro_rules! features {
    ($($name:ident = $id:ident,)*) => {$(
        impl Feature for $name {
            const ID: FeatureId = FeatureId::$id;
        }
    )*};
}

features! {
    DeviceAttrDesc = DeviceAttr,
    AenqDesc = AenqConfig,
    NetworkAttrDesc = NetworkAttr,
    QueueAttrDesc1 = QueueAttr1,
    QueueAttrDesc2 = QueueAttr2,
    HwHints = HwHints,
    EventQueueAttrDesc = EventQueueAttr,
}

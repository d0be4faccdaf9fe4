// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Features: what the device says about itself, and what the driver tells it.
//!
//! The layouts follow `drivers/infiniband/hw/efa/efa_admin_cmds_defs.h`.

use super::{Buffer, Command, Opcode};
use core::marker::PhantomData;
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

codes! {
    /// Names a feature.
    FeatureId(u8) {
        Device = 1,
        Events = 2,
        Network = 3,
        Queues = 4,
        Hints = 5,
        HostInfo = 6,
        EventQueues = 7,
        MoreQueues = 9,
        /// Only on the RoCE device.
        Roce = 32,
    }
}

impl FeatureId {
    /// The feature's bit in [`DeviceFeature::features`].
    pub const fn bit(self) -> u64 {
        1 << self as u8
    }
}

/// A feature that can be read.
pub trait Feature:
    zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable + core::fmt::Debug
{
    /// Its name.
    const ID: FeatureId;
}

/// The bits of [`DeviceFeature::caps`].
pub mod caps {
    /// RDMA read.
    pub const RDMA_READ: u32 = 1 << 0;
    /// The RNR retry count can be set.
    pub const RNR_RETRY: u32 = 1 << 1;
    /// Aligned blocks of 128 bytes are written in order.
    pub const DATA_POLLING_128: u32 = 1 << 2;
    /// RDMA write.
    pub const RDMA_WRITE: u32 = 1 << 3;
    /// Writes with immediate data that consume no receive.
    pub const UNSOLICITED_WRITES: u32 = 1 << 4;
    /// Event counters.
    pub const COUNTERS: u32 = 1 << 5;
    /// Send requests can have ids of 64 bits.
    pub const WIDE_IDS: u32 = 1 << 10;
}

layout! {
    /// Starts the commands that read and write a feature.
    FeatureHeader[16] {
        buffer: Buffer,
        reserved: u8,
        /// A [`FeatureId`].
        id: u8,
        reserved2: u16,
    }

    /// Writes a feature.
    SetFeature[24] {
        header: FeatureHeader,
        /// Only for [`FeatureId::Events`].
        events: EventsFeature,
    }

    /// Identity and capabilities.
    DeviceFeature[56] {
        /// A bit for each [`FeatureId`].
        features: u64,
        /// A bit for each page size of a memory region.
        page_sizes: u64,
        firmware_version: u32,
        admin_version: u32,
        device_version: u32,
        doorbell_bar: u16,
        physical_address_bits: u8,
        virtual_address_bits: u8,
        /// Bits of [`caps`].
        caps: u32,
        max_rdma_size: u32,
        guid: [u8; 8],
        /// 0 on devices that do not say.
        link_gbps: u16,
        reserved: [u16; 3],
    }

    /// Sets of asynchronous event [groups](crate::event::Group).
    EventsFeature[8] {
        supported: u32,
        enabled: u32,
    }

    /// The port.
    NetworkFeature[20] {
        gid: [u8; 16],
        mtu: u32,
    }

    /// Limits of objects.
    QueuesFeature[56] {
        max_qp: u32,
        max_sq_depth: u32,
        max_inline: u32,
        /// In descriptors.
        max_rq_depth: u32,
        max_cq: u32,
        max_cq_depth: u32,
        sub_cqs: u16,
        min_sq_depth: u16,
        max_send_sge: u16,
        max_recv_sge: u16,
        max_mr: u32,
        max_mr_pages: u32,
        max_pd: u32,
        max_ah: u32,
        max_sq_bytes: u32,
        max_rdma_sge: u16,
        /// The descriptors that may be written between two doorbells; 0 is any number.
        max_tx_batch: u16,
    }

    /// Limits that later devices have added.
    MoreQueuesFeature[24] {
        /// Inline bytes in a [wide descriptor](crate::io::WideDescriptor).
        max_inline_wide: u16,
        reserved: [u8; 6],
        /// Bits of [`CounterEvent`](super::CounterEvent).
        counter_events: u32,
        max_counters: u32,
        /// After this a counter is 0 again.
        max_count: u64,
    }

    /// Timeouts in milliseconds; 0 leaves one to the driver.
    HintsFeature[8] {
        register_read: u16,
        watchdog: u16,
        admin: u16,
        poll_interval: u16,
    }

    /// Limits of event queues.
    EventQueuesFeature[12] {
        max_eq: u32,
        max_eq_depth: u32,
        events: u32,
    }

    /// What the driver says about its host, in the buffer of [`FeatureId::HostInfo`].
    HostInfo[180] {
        distribution: [[u8; 32]; 4],
        /// 0 is Linux.
        os: u32,
        kernel_name: [u8; 32],
        kernel_version: u32,
        driver_version: u32,
        pci_address: u16,
        /// The version of the interface that the driver follows; the major is the high byte.
        spec_version: u16,
        flags: u32,
    }
}

impl FeatureHeader {
    /// A header without a buffer.
    pub fn new(id: FeatureId) -> Self {
        Self {
            id: id as u8,
            ..Self::default()
        }
    }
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

impl Command for SetFeature {
    const OPCODE: Opcode = Opcode::SetFeature;
    type Reply = ();
}

macro_rules! features {
    ($($name:ident = $id:ident,)*) => {$(
        impl Feature for $name {
            const ID: FeatureId = FeatureId::$id;
        }
    )*};
}

features! {
    DeviceFeature = Device,
    EventsFeature = Events,
    NetworkFeature = Network,
    QueuesFeature = Queues,
    MoreQueuesFeature = MoreQueues,
    HintsFeature = Hints,
    EventQueuesFeature = EventQueues,
}

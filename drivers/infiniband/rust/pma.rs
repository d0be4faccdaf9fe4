// SPDX-License-Identifier: GPL-2.0

//! The performance management agent, from which the core fills a port's `counters` in sysfs.

use crate::{
    bindings,
    device::Device,
    Builder,
    Operations, //
};
use core::mem::zeroed;
use kernel::prelude::*;

// `include/rdma/ib_pma.h` has these in network byte order, which bindgen cannot evaluate.
const CLASS_PORT_INFO: u16 = 0x01;
const PORT_COUNTERS: u16 = 0x12;
const PORT_COUNTERS_EXTENDED: u16 = 0x1d;
const EXTENDED_WIDTH: u16 = 1 << 9;
/// The reserved bytes between the header and the attribute.
const RESERVED: usize = 40;
/// Data is counted in units of so many bytes.
const DATA_UNIT: u64 = 4;

/// What has gone through a port in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// With the headers.
    pub bytes: u64,
    /// Packets to a single address.
    pub unicast: u64,
    /// Packets to a group.
    pub multicast: u64,
}

impl Traffic {
    fn packets(&self) -> u64 {
        self.unicast.wrapping_add(self.multicast)
    }
}

/// InfiniBand's standard counters of a port. The narrow ones stop at their largest value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortCounters {
    /// What it has sent.
    pub transmitted: Traffic,
    /// What it has received.
    pub received: Traffic,
    /// How often the link has gone down.
    pub link_downed: u64,
    /// Packets that were malformed, or had a wrong CRC.
    pub receive_errors: u64,
    /// Packets for another partition.
    pub receive_constraint_errors: u64,
}

impl PortCounters {
    fn narrow(&self) -> bindings::ib_pma_portcounters {
        let word = |count: u64| count.try_into().unwrap_or(u32::MAX).to_be();
        bindings::ib_pma_portcounters {
            link_downed_counter: self.link_downed.try_into().unwrap_or(u8::MAX),
            port_rcv_errors: self.receive_errors.try_into().unwrap_or(u16::MAX).to_be(),
            port_rcv_constraint_errors: self
                .receive_constraint_errors
                .try_into()
                .unwrap_or(u8::MAX),
            port_xmit_data: word(self.transmitted.bytes / DATA_UNIT),
            port_rcv_data: word(self.received.bytes / DATA_UNIT),
            port_xmit_packets: word(self.transmitted.packets()),
            port_rcv_packets: word(self.received.packets()),
            // SAFETY: It holds only integers.
            ..unsafe { zeroed() }
        }
    }

    fn extended(&self) -> bindings::ib_pma_portcounters_ext {
        let (out, incoming) = (&self.transmitted, &self.received);
        bindings::ib_pma_portcounters_ext {
            port_xmit_data: (out.bytes / DATA_UNIT).to_be(),
            port_rcv_data: (incoming.bytes / DATA_UNIT).to_be(),
            port_xmit_packets: out.packets().to_be(),
            port_rcv_packets: incoming.packets().to_be(),
            port_unicast_xmit_packets: out.unicast.to_be(),
            port_unicast_rcv_packets: incoming.unicast.to_be(),
            port_multicast_xmit_packets: out.multicast.to_be(),
            port_multicast_rcv_packets: incoming.multicast.to_be(),
            // SAFETY: It holds only integers.
            ..unsafe { zeroed() }
        }
    }
}

/// A driver whose ports have the standard counters.
pub trait PerformanceManagement: Operations {
    /// Reads those of `port`. It may sleep.
    fn query_counters(&self, port: u32) -> Result<PortCounters>;
}

impl<T: PerformanceManagement> Builder<'_, T> {
    /// Shows the counters in sysfs. Queries from the network are not answered.
    pub fn performance_management(self) -> Self {
        self.with(ops! { process_mad: Some(process_mad::<T>), })
    }
}

/// # Safety
///
/// `A` has no padding.
unsafe fn put<A>(reply: &mut bindings::ib_mad, attribute: A) {
    let place = &mut reply.data[RESERVED..][..size_of::<A>()];
    // SAFETY: The place has the attribute's size, and by the caller's promise stays initialised.
    unsafe { place.as_mut_ptr().cast::<A>().write_unaligned(attribute) };
}

/// # Safety
///
/// Only for the core to call, as the operation of this name of a [`Device<T>`].
unsafe extern "C" fn process_mad<T: PerformanceManagement>(
    device: *mut bindings::ib_device,
    _: c_int,
    port: u32,
    arrival: *const bindings::ib_wc,
    _: *const bindings::ib_grh,
    query: *const bindings::ib_mad,
    reply: *mut bindings::ib_mad,
    _: *mut usize,
    _: *mut u16,
) -> c_int {
    // SAFETY: The core passes a whole datagram.
    let header = unsafe { &(*query).mad_hdr };
    // Every datagram that arrives comes by here first, and this lets it go on.
    if !arrival.is_null()
        || u32::from(header.mgmt_class) != bindings::IB_MGMT_CLASS_PERF_MGMT
        || u32::from(header.method) != bindings::IB_MGMT_METHOD_GET
    {
        return bindings::ib_mad_result_IB_MAD_RESULT_SUCCESS as c_int;
    }
    // SAFETY: The core passes its device and, for a query of its own, a zeroed reply of its own.
    let (driver, reply) = unsafe { (Device::<T>::driver(device), &mut *reply) };
    let answered = match u16::from_be(header.attr_id) {
        // SAFETY: It holds only integers, each at its natural alignment, and has no gaps.
        CLASS_PORT_INFO => unsafe {
            let (capability_mask, base_version, class_version) = (EXTENDED_WIDTH.to_be(), 1, 1);
            put(
                reply,
                bindings::ib_class_port_info {
                    base_version,
                    class_version,
                    capability_mask,
                    ..zeroed()
                },
            );
            Ok(())
        },
        PORT_COUNTERS => driver.query_counters(port).map(|counters| {
            // SAFETY: The structure is packed.
            unsafe { put(reply, counters.narrow()) }
        }),
        PORT_COUNTERS_EXTENDED => driver.query_counters(port).map(|counters| {
            // SAFETY: The structure is packed.
            unsafe { put(reply, counters.extended()) }
        }),
        _ => Err(EOPNOTSUPP),
    };
    match answered {
        Ok(()) => {
            (bindings::ib_mad_result_IB_MAD_RESULT_SUCCESS
                | bindings::ib_mad_result_IB_MAD_RESULT_REPLY) as c_int
        }
        Err(_) => bindings::ib_mad_result_IB_MAD_RESULT_FAILURE as c_int,
    }
}

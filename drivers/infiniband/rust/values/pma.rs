// SPDX-License-Identifier: GPL-2.0

//! A port's standard counters, which its performance management agent (PMA) reports.
//!
//! C header: [`include/rdma/ib_pma.h`](srctree/include/rdma/ib_pma.h)

use crate::bindings;
use core::mem;

/// The PMA counts data in units of this many bytes.
const DATA_UNIT: u64 = 4;

/// The traffic of a port in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The number of bytes, headers included.
    pub bytes: u64,
    /// The number of packets for a single destination.
    pub unicast_packets: u64,
    /// The number of packets for a multicast group.
    pub multicast_packets: u64,
}

impl Traffic {
    fn data_units(&self) -> u64 {
        self.bytes / DATA_UNIT
    }

    fn packets(&self) -> u64 {
        self.unicast_packets.wrapping_add(self.multicast_packets)
    }
}

/// The counters of `struct ib_pma_portcounters` and `struct ib_pma_portcounters_ext`.
///
/// Where C's field is narrower than 64 bits, the reported count stops at the field's largest value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortCounters {
    /// What the port has transmitted.
    pub xmit: Traffic,
    /// What the port has received.
    pub rcv: Traffic,
    /// The number of times that the link has gone down.
    pub link_downed_counter: u64,
    /// The number of received packets that were malformed or had a wrong CRC.
    pub port_rcv_errors: u64,
    /// The number of received packets that were for another partition.
    pub port_rcv_constraint_errors: u64,
}

impl PortCounters {
    /// Encodes the PortCounters attribute.
    pub(crate) fn to_portcounters(self) -> bindings::ib_pma_portcounters {
        let to_u8 = |count: u64| count.try_into().unwrap_or(u8::MAX);
        let to_be16 = |count: u64| count.try_into().unwrap_or(u16::MAX).to_be();
        let to_be32 = |count: u64| count.try_into().unwrap_or(u32::MAX).to_be();
        bindings::ib_pma_portcounters {
            link_downed_counter: to_u8(self.link_downed_counter),
            port_rcv_errors: to_be16(self.port_rcv_errors),
            port_rcv_constraint_errors: to_u8(self.port_rcv_constraint_errors),
            port_xmit_data: to_be32(self.xmit.data_units()),
            port_rcv_data: to_be32(self.rcv.data_units()),
            port_xmit_packets: to_be32(self.xmit.packets()),
            port_rcv_packets: to_be32(self.rcv.packets()),
            // SAFETY: `ib_pma_portcounters` holds only integers.
            ..unsafe { mem::zeroed() }
        }
    }

    /// Encodes the PortCountersExtended attribute.
    pub(crate) fn to_portcounters_ext(self) -> bindings::ib_pma_portcounters_ext {
        bindings::ib_pma_portcounters_ext {
            port_xmit_data: self.xmit.data_units().to_be(),
            port_rcv_data: self.rcv.data_units().to_be(),
            port_xmit_packets: self.xmit.packets().to_be(),
            port_rcv_packets: self.rcv.packets().to_be(),
            port_unicast_xmit_packets: self.xmit.unicast_packets.to_be(),
            port_unicast_rcv_packets: self.rcv.unicast_packets.to_be(),
            port_multicast_xmit_packets: self.xmit.multicast_packets.to_be(),
            port_multicast_rcv_packets: self.rcv.multicast_packets.to_be(),
            // SAFETY: `ib_pma_portcounters_ext` holds only integers.
            ..unsafe { mem::zeroed() }
        }
    }
}

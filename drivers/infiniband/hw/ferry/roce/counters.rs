// SPDX-License-Identifier: GPL-2.0

//! The RoCE port's counts of packets and errors.
//!
//! They are shown in two places: all of them in sysfs's `hw_counters`, and those that InfiniBand
//! defines in sysfs's `counters`.

use super::Specific;
use crate::{
    hw::hardware::Hardware,
    verbs::counters::SpecificCounters, //
};
use ferry_abi::roce::stats::{
    GetPortStats,
    PortStatsType, //
};
use kernel::prelude::*;
use rdma::pma::{
    PortCounters,
    Traffic, //
};

/// The number of counters that one admin command reads.
const COUNTERS_PER_SET: usize = 6;

/// Reads a `set` of counters, in the order of [`PortStatsType::names`].
fn read_set(hardware: &Hardware<'_>, set: PortStatsType) -> Result<[u64; COUNTERS_PER_SET]> {
    hardware.run(&GetPortStats {
        stats_type: set as u32,
    })
}

impl SpecificCounters for Specific {
    fn names(&self) -> impl Iterator<Item = &'static CStr> {
        let sets = PortStatsType::ALL.iter();
        sets.flat_map(|set| set.names()).copied()
    }

    fn read(&self, hardware: &Hardware<'_>, values: &mut [u64]) -> Result {
        // `values` is in the order of `names`, which lists the sets as `PortStatsType::ALL` does.
        let values_by_set = values.chunks_exact_mut(COUNTERS_PER_SET);
        for (values_of_set, &set) in values_by_set.zip(PortStatsType::ALL) {
            values_of_set.copy_from_slice(&read_set(hardware, set)?);
        }
        Ok(())
    }
}

/// Returns the traffic in one direction. `packets` includes the `multicast_packets`.
fn traffic(bytes: u64, packets: u64, multicast_packets: u64) -> Traffic {
    Traffic {
        bytes,
        unicast_packets: packets.wrapping_sub(multicast_packets),
        multicast_packets,
    }
}

/// Reads the counters that InfiniBand's performance management defines for a port.
pub(super) fn port_counters(hardware: &Hardware<'_>) -> Result<PortCounters> {
    // Both patterns follow `PortStatsType::names`. The two counters that are skipped are
    // `duplicate_requests` and `out_of_sequence`.
    let [tx_bytes, tx_frames, tx_multicast, rx_bytes, rx_frames, rx_multicast] =
        read_set(hardware, PortStatsType::Traffic)?;
    let [_, _, icrc_errors, malformed, pkey_violations, link_downed] =
        read_set(hardware, PortStatsType::Errors)?;
    Ok(PortCounters {
        xmit: traffic(tx_bytes, tx_frames, tx_multicast),
        rcv: traffic(rx_bytes, rx_frames, rx_multicast),
        link_downed_counter: link_downed,
        port_rcv_errors: icrc_errors.saturating_add(malformed),
        port_rcv_constraint_errors: pkey_violations,
    })
}

// SPDX-License-Identifier: GPL-2.0

//! The counters of the port's packets.

use super::Specific;
use crate::{hw::hardware::Hardware, verbs::counters::OwnCounters};
use ferry_abi::roce::stats::{GetPortStats, PortStatsType};
use kernel::prelude::*;
use rdma::pma::{PortCounters, Traffic};

fn read(hardware: &Hardware<'_>, set: PortStatsType) -> Result<[u64; 6]> {
    hardware.run(&GetPortStats {
        stats_type: set as u32,
    })
}

impl OwnCounters for Specific {
    fn names(&self) -> impl Iterator<Item = &'static CStr> {
        let sets = PortStatsType::ALL.iter();
        sets.flat_map(|set| set.names()).copied()
    }

    fn read(&self, hardware: &Hardware<'_>, values: &mut [u64]) -> Result {
        for (values, &set) in values.chunks_exact_mut(6).zip(PortStatsType::ALL) {
            values.copy_from_slice(&read(hardware, set)?);
        }
        Ok(())
    }
}

fn traffic(bytes: u64, frames: u64, multicast: u64) -> Traffic {
    Traffic {
        bytes,
        unicast_packets: frames.wrapping_sub(multicast),
        multicast_packets: multicast,
    }
}

/// Reads InfiniBand's standard counters of the port.
pub(super) fn port_counters(hardware: &Hardware<'_>) -> Result<PortCounters> {
    let [tx_bytes, tx_frames, tx_multicast, rx_bytes, rx_frames, rx_multicast] =
        read(hardware, PortStatsType::Traffic)?;
    let [_, _, icrc_errors, malformed, pkey_violations, link_downed] =
        read(hardware, PortStatsType::Errors)?;
    Ok(PortCounters {
        xmit: traffic(tx_bytes, tx_frames, tx_multicast),
        rcv: traffic(rx_bytes, rx_frames, rx_multicast),
        link_downed_counter: link_downed,
        port_rcv_errors: icrc_errors.saturating_add(malformed),
        port_rcv_constraint_errors: pkey_violations,
    })
}

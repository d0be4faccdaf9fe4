// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The RoCE device's admin command that reads the packet counters of its port. The driver shows
//! them in `hw_counters` in sysfs, and derives the port's standard counters from them.
//!
//! `commands!` pairs each command with the type of its reply. In `Name[8]`, the number is the
//! structure's size in bytes.

use crate::admin::{Command, Opcode};

// Every set has 6 counters, which `PortStatsType::names` lists.
commands! {
    GetPortStats -> [u64; 6],
}

codes! {
    /// A set of counters that one [`GetPortStats`] reads.
    PortStatsType(u32) {
        Traffic = 0,
        Naks = 1,
        Errors = 2,
    }
}

impl PortStatsType {
    /// Returns the names that the counters have in sysfs, in the order of the reply.
    pub const fn names(self) -> &'static [&'static core::ffi::CStr; 6] {
        match self {
            Self::Traffic => &[
                c"tx_frame_bytes",
                c"tx_frames",
                c"tx_multicast_frames",
                c"rx_frame_bytes",
                c"rx_frames",
                c"rx_multicast_frames",
            ],
            Self::Naks => &[
                c"rnr_naks_sent",
                c"rnr_naks_received",
                c"sequence_naks_sent",
                c"sequence_naks_received",
                c"error_naks_sent",
                c"error_naks_received",
            ],
            Self::Errors => &[
                c"duplicate_requests",
                c"out_of_sequence",
                c"icrc_errors",
                c"malformed_packets",
                c"pkey_violations",
                c"link_downed",
            ],
        }
    }
}

layout! {
    /// Reads a set of counters.
    GetPortStats[4] {
        /// A [`PortStatsType`].
        stats_type: u32,
    }
}

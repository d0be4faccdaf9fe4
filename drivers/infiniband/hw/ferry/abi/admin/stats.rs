// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The device's counters.
//!
//! The layouts follow `drivers/infiniband/hw/efa/efa_admin_cmds_defs.h`.

use super::{Buffer, Command, Opcode};

codes! {
    /// A set of counters that one command reads.
    StatsKind(u8) {
        Basic = 0,
        Messages = 1,
        RdmaRead = 2,
        RdmaWrite = 3,
        Network = 4,
    }
}

impl StatsKind {
    /// The counters' names in sysfs, in the order of the reply.
    ///
    /// The basic set has one more counter, of queue key violations, which sysfs does not show.
    pub const fn names(self) -> &'static [&'static core::ffi::CStr] {
        match self {
            Self::Basic => &[
                c"tx_bytes",
                c"tx_pkts",
                c"rx_bytes",
                c"rx_pkts",
                c"rx_drops",
            ],
            Self::Messages => &[c"send_bytes", c"send_wrs", c"recv_bytes", c"recv_wrs"],
            Self::RdmaRead => &[
                c"rdma_read_wrs",
                c"rdma_read_bytes",
                c"rdma_read_wr_err",
                c"rdma_read_resp_bytes",
            ],
            Self::RdmaWrite => &[
                c"rdma_write_wrs",
                c"rdma_write_bytes",
                c"rdma_write_wr_err",
                c"rdma_write_recv_bytes",
            ],
            Self::Network => &[
                c"retrans_bytes",
                c"retrans_pkts",
                c"retrans_timeout_events",
                c"unresponsive_remote_events",
                c"impaired_remote_conn_events",
            ],
        }
    }
}

layout! {
    /// Reads a set of counters.
    GetStats[16] {
        buffer: Buffer,
        /// A [`StatsKind`].
        kind: u8,
        /// 0 is the whole device.
        scope: u8,
        scope_id: u16,
    }
}

impl Command for GetStats {
    const OPCODE: Opcode = Opcode::GetStats;
    type Reply = [u64; 6];
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The admin command `GET_STATS`, which reads the traffic counters that the port's `hw_counters`
//! directory in sysfs shows. Both EFA and the RoCE device have this command.
//!
//! `commands!` pairs each command with the type of its reply. In `Name[8]`, the number is the
//! structure's size in bytes.
//!
//! C header: [`efa_admin_cmds_defs.h`](srctree/drivers/infiniband/hw/efa/efa_admin_cmds_defs.h)

use super::{Command, CtrlBuffInfo, Opcode};

// The reply has room for the 6 counters of the largest set, `StatsType::Basic`.
commands! {
    GetStats -> [u64; 6],
}

codes! {
    /// A set of counters that one [`GetStats`] reads: `enum efa_admin_get_stats_type`.
    StatsType(u8) {
        Basic = 0,
        Messages = 1,
        RdmaRead = 2,
        RdmaWrite = 3,
        Network = 4,
    }
}

impl StatsType {
    /// Returns the names that the counters have in sysfs, in the order of the reply.
    ///
    /// The basic set ends with one more counter, `qkey_viol`, which `hw_counters` does not show.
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
    /// Reads a set of counters: `struct efa_admin_aq_get_stats_cmd`.
    GetStats[16] {
        /// Unused, because the counters fit in the reply.
        control_buffer: CtrlBuffInfo,
        /// A [`StatsType`].
        stats_type: u8,
        /// 0 asks for the counters of the whole device.
        scope: u8,
        scope_modifier: u16,
    }
}

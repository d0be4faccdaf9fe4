// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Tells whether something listens at a port, without connecting: many servers take one client only.

use super::netlink;
use std::fs;

const TCP_LISTEN: &str = "0A";

fn has_tcp_listener(table: &str, port: u16) -> bool {
    let end = format!(":{port:04X}");
    table.lines().any(
        |line| match Vec::from_iter(line.split_whitespace().take(4))[..] {
            [_, local, _, state] => state == TCP_LISTEN && local.ends_with(&end),
            _ => false,
        },
    )
}

/// By TCP, or by the RDMA connection manager.
pub(super) fn is_listening(port: u16) -> bool {
    let mut tables = ["/proc/net/tcp", "/proc/net/tcp6"]
        .into_iter()
        .flat_map(fs::read_to_string);
    tables.any(|table| has_tcp_listener(&table, port))
        || netlink::rdma_listeners().is_ok_and(|ports| ports.contains(&port))
}

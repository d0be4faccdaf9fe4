// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Finds out whether a server in this guest is listening on a TCP or RDMA CM port, for
//! `ferry-wait`, the command with which a client waits for its server.
//!
//! This module asks the kernel instead of connecting, because many RDMA test servers accept only
//! one client.

use crate::netlink;
use procfs::net::{TcpState, tcp, tcp6};

fn has_tcp_listener(port: u16) -> bool {
    // A kernel without IPv6 has no `/proc/net/tcp6`, so an error counts as no sockets.
    let mut sockets = tcp().unwrap_or_default();
    sockets.extend(tcp6().unwrap_or_default());
    sockets
        .iter()
        .any(|socket| socket.state == TcpState::Listen && socket.local_address.port() == port)
}

fn has_rdma_cm_listener(port: u16) -> bool {
    netlink::rdma::listening_ports().is_ok_and(|ports| ports.contains(&port))
}

/// Returns whether a TCP socket or an RDMA CM ID is listening on `port`.
pub(crate) fn is_listening(port: u16) -> bool {
    has_tcp_listener(port) || has_rdma_cm_listener(port)
}

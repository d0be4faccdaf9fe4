// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Closes the NICs' vfio-user connections in good order, for `ferry ctl kill`.
//!
//! QEMU 11.1 aborts if its connection is reset, which happens when a process exits with data
//! unread. So the connections are shut down first. The `vfio_user` crate does not expose its
//! sockets, so they are looked for among the process's file descriptors.

use anyhow::Result;
use ferry_protocol::run_dir;
use procfs::process::{FDTarget, Process};
use std::{
    net::Shutdown,
    os::{
        fd::{FromRawFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
};

/// Returns a duplicate of the file descriptor `fd`, or `None` if it has been closed meanwhile.
///
/// `pidfd_getfd` would do this without `unsafe`, but containers forbid that system call.
#[expect(unsafe_code)]
fn duplicate(fd: RawFd) -> Option<OwnedFd> {
    // SAFETY: `F_DUPFD_CLOEXEC` takes no pointer (0 is the lowest number for the duplicate), and
    // does not change or close `fd`. It fails with `EBADF` if `fd` is not open.
    let duplicate = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) };
    if duplicate < 0 {
        return None;
    }
    // SAFETY: `fcntl` has just opened `duplicate`, so nothing else owns it.
    Some(unsafe { OwnedFd::from_raw_fd(duplicate) })
}

/// Returns whether `socket` is a connection that has been accepted at a NIC's socket.
fn is_nic_connection(socket: &UnixStream) -> bool {
    let Ok(address) = socket.local_addr() else {
        return false;
    };
    // The listening socket has the same path, but no peer.
    socket.peer_addr().is_ok() && address.as_pathname().is_some_and(run_dir::is_nic_socket)
}

/// Shuts the connection of every NIC down.
pub(crate) fn hang_up() -> Result<()> {
    for entry in Process::myself()?.fd()?.flatten() {
        if !matches!(entry.target, FDTarget::Socket(_)) {
            continue;
        }
        let Some(socket) = duplicate(entry.fd).map(UnixStream::from) else {
            continue;
        };
        if is_nic_connection(&socket) {
            socket.shutdown(Shutdown::Both)?;
        }
    }
    Ok(())
}

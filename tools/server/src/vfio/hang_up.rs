// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Closes the NICs' vfio-user connections in good order, for `ferry ctl kill`.
//!
//! QEMU 11.1 aborts if its connection is reset, which happens when a process exits with data
//! unread. And if a connection closes while a request is unanswered, QEMU freezes the guest until
//! that request times out. So each connection first stops taking requests. Its thread then answers
//! those that have already arrived, and closes the connection.
//!
//! The `vfio_user` crate does not expose its sockets, so they are looked for among the process's
//! file descriptors.

use anyhow::Result;
use ferry_protocol::run_dir;
use procfs::process::{FDTarget, Process};
use std::{
    net::Shutdown,
    os::{
        fd::{FromRawFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
    thread,
    time::Duration,
};

/// How often [`hang_up`] looks whether the connections have been closed.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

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

/// Makes QEMU's further requests fail on every NIC's connection. Returns how many connections are
/// still open.
fn refuse_requests() -> Result<usize> {
    let mut open_connections = 0;
    for entry in Process::myself()?.fd()?.flatten() {
        if !matches!(entry.target, FDTarget::Socket(_)) {
            continue;
        }
        let Some(socket) = duplicate(entry.fd).map(UnixStream::from) else {
            continue;
        };
        if is_nic_connection(&socket) {
            socket.shutdown(Shutdown::Read)?;
            open_connections += 1;
        }
    }
    Ok(open_connections)
}

/// Ends the connection of every NIC, and returns once all have been closed.
pub(crate) fn hang_up() -> Result<()> {
    while refuse_requests()? > 0 {
        thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{
        io::{self, ErrorKind, Write},
        os::unix::net::UnixListener,
    };

    #[test]
    fn a_request_from_before_a_kill_is_answered_and_a_later_one_fails_at_once() -> Result<()> {
        let dir = tempfile::tempdir()?;
        let path = dir.path().join(run_dir::nic_socket(0));
        let listener = UnixListener::bind(&path)?;
        let mut qemu = UnixStream::connect(&path)?;
        let (mut server, _) = listener.accept()?;
        qemu.write_all(b"request")?;

        assert!(refuse_requests()? > 0);
        let later = qemu.write_all(b"later request");
        assert_eq!(
            later.map_err(|error| error.kind()),
            Err(ErrorKind::BrokenPipe)
        );

        assert_eq!(io::read_to_string(&mut server)?, "request");
        server.write_all(b"reply")?;
        drop(server);
        hang_up()?;
        assert_eq!(io::read_to_string(&mut qemu)?, "reply");
        Ok(())
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The user that a job, one command in a guest, runs as. `ferry-rsh` runs its command as the user
//! who called it.

use rustix::{
    fs::fchown,
    net::sockopt::socket_peercred,
    process::{Gid, Uid},
    stdio::{stderr, stdin, stdout},
    thread::{set_thread_gid, set_thread_groups, set_thread_uid},
};
use serde::{Deserialize, Serialize};
use std::{
    io,
    os::{fd::AsRawFd, unix::net::UnixStream},
};

/// The kernel's limit on the number of a process's supplementary groups.
const NGROUPS_MAX: usize = 65536;

/// A process's user and groups. The ids mean the same in every guest of a run, since those guests
/// have the same root file system.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// The supplementary groups.
    pub(crate) groups: Vec<u32>,
}

/// Returns the supplementary groups that a socket's peer had when it connected.
#[expect(unsafe_code)]
fn peer_groups(socket: &UnixStream) -> io::Result<Vec<u32>> {
    let mut groups = vec![0; NGROUPS_MAX];
    let mut length = size_of_val(groups.as_slice()) as libc::socklen_t;
    let buffer = groups.as_mut_ptr().cast();
    // SAFETY: `buffer` points to `length` writable bytes, and the kernel writes no more than that.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERGROUPS,
            buffer,
            &mut length,
        )
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    groups.truncate(length as usize / size_of::<u32>());
    Ok(groups)
}

impl User {
    /// Asks the kernel which user is at the other end of a Unix socket.
    pub(crate) fn of_peer(socket: &UnixStream) -> io::Result<Self> {
        let peer = socket_peercred(socket)?;
        Ok(Self {
            uid: peer.uid.as_raw(),
            gid: peer.gid.as_raw(),
            groups: peer_groups(socket)?,
        })
    }

    /// Returns a function that makes a forked child this user. The function does not allocate, so
    /// it can run between fork and exec.
    pub(super) fn switcher(&self) -> impl Fn() -> io::Result<()> + use<> {
        let uid = Uid::from_raw(self.uid);
        let gid = Gid::from_raw(self.gid);
        let groups: Vec<Gid> = self.groups.iter().copied().map(Gid::from_raw).collect();
        move || {
            // The streams are given to the user, since only a pipe's owner can open the pipe again,
            // as `echo >/dev/stderr` does.
            for stream in [stdin(), stdout(), stderr()] {
                fchown(stream, Some(uid), Some(gid))?;
            }
            set_thread_groups(&groups)?;
            set_thread_gid(gid)?;
            set_thread_uid(uid)?;
            Ok(())
        }
    }
}

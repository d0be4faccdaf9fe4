// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The user that a share's virtiofsd runs as, and who therefore owns the files that a guest
//! creates.
//!
//! A *share* is a directory of the host that `--share` mounts in the guests. *Root* is always the
//! host's superuser here.

use crate::confinement::{Filter, capabilities};
use rustix::{
    fs::{Mode, OFlags, fstat},
    process::{Gid, Uid, getegid, geteuid},
    thread::{
        CapabilitySet, CapabilitySets, configure_capability_in_ambient_set, set_capabilities,
        set_keep_capabilities, set_thread_res_gid, set_thread_res_uid,
    },
};
use std::{io, path::Path};

/// The capabilities with which a virtiofsd that root has started can change every user's files.
pub(super) const FILE_CAPABILITIES: CapabilitySet =
    CapabilitySet::DAC_OVERRIDE.union(CapabilitySet::FOWNER);
/// The capabilities that root needs to start virtiofsd as another user, and to kill it.
const SWITCH_USER_CAPABILITIES: CapabilitySet = FILE_CAPABILITIES
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::KILL);

/// A user and a group of the host.
pub(super) struct Identity {
    pub(super) uid: Uid,
    pub(super) gid: Gid,
}

impl Identity {
    /// Returns this process's effective user and group.
    pub(super) fn current() -> Self {
        Self {
            uid: geteuid(),
            gid: getegid(),
        }
    }

    /// Returns who should own the files that a guest creates in `directory`.
    ///
    /// That is normally the current user. Root uses the directory's owner if it can, so that a run
    /// in a container leaves no files of root's in a user's checkout.
    pub(super) fn for_writable_share(directory: &Path) -> Self {
        let can_switch_user =
            geteuid().is_root() && capabilities::permitted().contains(SWITCH_USER_CAPABILITIES);
        // With O_NOATIME, the open fails if the owner has no mapping in this user namespace.
        let flags = OFlags::RDONLY | OFlags::NOATIME | OFlags::CLOEXEC;
        match rustix::fs::open(directory, flags, Mode::empty()).and_then(fstat) {
            Ok(stat) if can_switch_user && stat.st_uid != 0 => Self {
                uid: Uid::from_raw(stat.st_uid),
                gid: Gid::from_raw(stat.st_gid),
            },
            _ => Self::current(),
        }
    }

    /// Switches the calling thread, and so the programs that it starts, to this user. The thread
    /// and the programs keep [`FILE_CAPABILITIES`], which also prevents the user's other processes
    /// from tracing them.
    pub(super) fn assume(&self) -> io::Result<()> {
        if self.uid == geteuid() {
            return Ok(());
        }
        set_keep_capabilities(true)?;
        set_thread_res_gid(self.gid, self.gid, self.gid)?;
        set_thread_res_uid(self.uid, self.uid, self.uid)?;
        let sets = CapabilitySets {
            effective: FILE_CAPABILITIES,
            permitted: FILE_CAPABILITIES,
            inheritable: FILE_CAPABILITIES,
        };
        set_capabilities(None, sets)?;
        // For a user other than root, only ambient capabilities survive exec.
        for capability in FILE_CAPABILITIES {
            configure_capability_in_ambient_set(capability, true)?;
        }
        Ok(())
    }

    /// Adds the seccomp rules that let virtiofsd work without the capabilities that it expects.
    pub(super) fn add_rules(&self, filter: &mut Filter) -> io::Result<()> {
        // virtiofsd tries to join the guest user's groups, which all map to one group of the host.
        filter.ignore(libc::SYS_setgroups)?;
        if self.uid.is_root() {
            // A virtiofsd that finds itself to be root sets its own capabilities, and exits if it
            // lacks CAP_SETPCAP for that. With this rule `geteuid` fails, so virtiofsd sees a user
            // id of -1.
            filter.deny(&[libc::SYS_geteuid], &[])?;
        }
        Ok(())
    }
}

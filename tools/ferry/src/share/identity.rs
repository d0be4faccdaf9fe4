// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The user as whom a share's server runs, and to whom its new files therefore belong.

use crate::confinement::{self, Filter};
use rustix::{
    fs::{Mode, OFlags, fstat},
    process::{Gid, Uid, getegid, geteuid},
    thread::{
        CapabilitySet, CapabilitySets, configure_capability_in_ambient_set, set_capabilities,
        set_keep_capabilities, set_thread_res_gid, set_thread_res_uid,
    },
};
use std::{io, path::Path};

/// What root's server needs to change every user's files in a share.
pub(super) const TO_CHANGE_FILES: CapabilitySet =
    CapabilitySet::DAC_OVERRIDE.union(CapabilitySet::FOWNER);
/// What root needs to start that server as another user, and to end it.
const TO_CHANGE_USER: CapabilitySet = TO_CHANGE_FILES
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::KILL);

pub(super) struct Identity {
    pub(super) uid: Uid,
    pub(super) gid: Gid,
}

impl Identity {
    pub(super) fn own() -> Self {
        Self {
            uid: geteuid(),
            gid: getegid(),
        }
    }

    /// Root leaves the files in another user's directory to that user, if it is able to.
    pub(super) fn for_new_files(directory: &Path) -> Self {
        let can_change = geteuid().is_root() && confinement::held().contains(TO_CHANGE_USER);
        // O_NOATIME is refused for an owner who does not exist in this user namespace.
        let flags = OFlags::RDONLY | OFlags::NOATIME | OFlags::CLOEXEC;
        match rustix::fs::open(directory, flags, Mode::empty()).and_then(fstat) {
            Ok(found) if can_change && found.st_uid != 0 => Self {
                uid: Uid::from_raw(found.st_uid),
                gid: Gid::from_raw(found.st_gid),
            },
            _ => Self::own(),
        }
    }

    /// Makes the calling thread this user, and so the programs that it starts. They keep
    /// [`TO_CHANGE_FILES`], which also keeps the user from tracing them.
    pub(super) fn assume(&self) -> io::Result<()> {
        if self.uid == geteuid() {
            return Ok(());
        }
        set_keep_capabilities(true)?;
        set_thread_res_gid(self.gid, self.gid, self.gid)?;
        set_thread_res_uid(self.uid, self.uid, self.uid)?;
        let kept = TO_CHANGE_FILES;
        set_capabilities(
            None,
            CapabilitySets {
                effective: kept,
                permitted: kept,
                inheritable: kept,
            },
        )?;
        for capability in kept {
            configure_capability_in_ambient_set(capability, true)?;
        }
        Ok(())
    }

    /// Adds the rules under which virtiofsd works without the capabilities that it has not got.
    pub(super) fn add_rules(&self, filter: &mut Filter) -> io::Result<()> {
        // It would take on a group of the guest's user, and all of those stand for one group here.
        filter.add(
            libseccomp::ScmpAction::Errno(0),
            &[libc::SYS_setgroups],
            &[],
        )?;
        if self.uid.is_root() {
            // If virtiofsd finds that it is root, it insists on choosing its own capabilities, and
            // ends unless it has CAP_SETPCAP for that. With this rule it sees a user id of -1.
            filter.refuse(&[libc::SYS_geteuid], &[])?;
        }
        Ok(())
    }
}

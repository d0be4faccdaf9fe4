// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Drops the capabilities that a confined program, QEMU or virtiofsd, would inherit when Ferry runs
//! as the superuser, root.

use rustix::{
    fs::{Access, AtFlags, CWD, accessat},
    thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities},
};
use std::{io, path::PathBuf, thread};

/// Returns the calling thread's permitted capabilities.
pub(crate) fn permitted() -> CapabilitySet {
    capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.permitted)
}

/// Drops all of the calling thread's capabilities but `wanted`. If the thread has `no_new_privs`,
/// not even root regains any at exec.
pub(super) fn keep_only(wanted: CapabilitySet) -> io::Result<()> {
    let kept = wanted & permitted();
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        // A user other than root keeps an ambient capability only while it is inheritable.
        inheritable: kept & capabilities(None)?.inheritable,
    };
    set_capabilities(None, sets)?;
    Ok(())
}

/// Returns the weakest capability with which this process can read any file. In a container, root
/// usually lacks `CAP_DAC_READ_SEARCH`.
pub(crate) fn to_read_any_file() -> CapabilitySet {
    if permitted().contains(CapabilitySet::DAC_READ_SEARCH) {
        CapabilitySet::DAC_READ_SEARCH
    } else {
        CapabilitySet::DAC_OVERRIDE
    }
}

/// Returns whether this user can read all of `paths` without any capability.
pub(super) fn can_read_without_any(paths: &[PathBuf]) -> bool {
    let is_readable = |path| accessat(CWD, path, Access::READ_OK, AtFlags::EACCESS).is_ok();
    let probe = || {
        if keep_only(CapabilitySet::empty()).is_err() {
            return false;
        }
        paths.iter().all(is_readable)
    };
    // Capabilities belong to a thread, so a short-lived thread can drop them and try to read the
    // paths.
    thread::scope(|scope| scope.spawn(probe).join().unwrap_or(false))
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Takes root's capabilities from a confined program.

use rustix::{
    fs::{Access, AtFlags, CWD, accessat},
    thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities},
};
use std::{io, path::PathBuf, thread};

/// The capabilities that the calling thread has.
pub(crate) fn held() -> CapabilitySet {
    capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.permitted)
}

/// For the calling thread. Once that has `no_new_privs`, not even root regains any at exec.
pub(super) fn keep_only(wanted: Option<CapabilitySet>) -> io::Result<()> {
    let kept = wanted.unwrap_or(CapabilitySet::empty()) & held();
    // A user other than root keeps an ambient capability only while it is inheritable.
    let inheritable = kept & capabilities(None)?.inheritable;
    Ok(set_capabilities(
        None,
        CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable,
        },
    )?)
}

/// The least capability with which root reads any file. A container's root lacks the weaker one.
pub(crate) fn to_read_any() -> CapabilitySet {
    match held().contains(CapabilitySet::DAC_READ_SEARCH) {
        true => CapabilitySet::DAC_READ_SEARCH,
        false => CapabilitySet::DAC_OVERRIDE,
    }
}

/// Whether this user can read all of `paths` without a capability.
pub(super) fn are_readable_without(paths: &[PathBuf]) -> bool {
    let is_readable = |path| accessat(CWD, path, Access::READ_OK, AtFlags::EACCESS).is_ok();
    // Capabilities belong to a thread, so a new one can try without.
    let probe = || keep_only(None).is_ok() && paths.iter().all(is_readable);
    thread::scope(|scope| scope.spawn(probe).join().unwrap_or(false))
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The Landlock ruleset of a confined program, QEMU or virtiofsd: the files that it can open, and
//! on a recent kernel the sockets that it can reach.
//!
//! Each version of Landlock's ABI restricts more. An older kernel confines less, but a run works.

use super::Role;
use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, Scope,
};
use rustix::fs::{Mode, OFlags};
use std::{io, path::PathBuf};

/// The first ABI that can allow a file to be moved or linked to another directory.
pub(crate) const RENAME_ABI: ABI = ABI::V2;
/// The first ABI that restricts truncation.
pub(crate) const TRUNCATE_ABI: ABI = ABI::V3;
/// The first ABI that restricts signals and abstract Unix sockets.
const SCOPE_ABI: ABI = ABI::V6;
/// The first ABI that restricts connections to the Unix sockets in the file system.
pub(crate) const SOCKET_ABI: ABI = ABI::V9;

/// Returns the newest ABI that the running kernel supports, among those that make a difference
/// here: ABI 1 and the `*_ABI` constants.
pub(crate) fn landlock_abi() -> ABI {
    for abi in [SOCKET_ABI, SCOPE_ABI, TRUNCATE_ABI, RENAME_ABI, ABI::V1] {
        let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        if deny_everything(ruleset, abi).is_ok() {
            return abi;
        }
    }
    ABI::Unsupported
}

/// Returns the ABI to use for a program with `role`, on a kernel that supports `abi`. ABI 1 forbids
/// every rename between directories, so on a kernel that has only ABI 1, the virtiofsd of a
/// writable `--share` directory must do without Landlock.
pub(super) fn usable_abi(abi: ABI, role: Role) -> ABI {
    if role == Role::FileServer && abi < RENAME_ABI {
        ABI::Unsupported
    } else {
        abi
    }
}

/// Creates a ruleset that denies every kind of file access that `abi` knows, until rules are added.
fn deny_everything(ruleset: Ruleset, abi: ABI) -> Result<RulesetCreated> {
    let mut ruleset = ruleset.handle_access(AccessFs::from_all(abi))?;
    if abi >= SCOPE_ABI {
        ruleset = ruleset.scope(Scope::from_all(abi))?;
    }
    Ok(ruleset.create()?)
}

/// Creates the ruleset that allows only these paths. Returns `None` if there is no Landlock.
pub(super) fn ruleset(
    abi: ABI,
    readable: &[PathBuf],
    writable: &[PathBuf],
) -> Result<Option<RulesetCreated>> {
    if abi == ABI::Unsupported {
        return Ok(None);
    }
    let read_access = AccessFs::from_read(abi);
    let write_access = AccessFs::from_all(abi) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
    let mut ruleset = deny_everything(Ruleset::default(), abi)?;
    for (paths, access) in [(readable, read_access), (writable, write_access)] {
        for path in paths {
            let fd = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
                .with_context(|| format!("cannot open {}", path.display()))?;
            // For a file, the `landlock` crate drops the rights that apply only to a directory.
            ruleset = ruleset.add_rule(PathBeneath::new(fd, access))?;
        }
    }
    Ok(Some(ruleset))
}

/// Restricts the calling thread, and the program that it executes.
pub(super) fn enforce(ruleset: &RulesetCreated) -> io::Result<()> {
    match ruleset.try_clone()?.restrict_self() {
        Ok(_status) => Ok(()),
        // Between fork and exec, only an errno can be reported to the parent.
        Err(_) => Err(io::Error::last_os_error()),
    }
}

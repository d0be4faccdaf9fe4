// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Landlock: the files that a confined program can open, and the sockets that it can reach.

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, Scope,
};
use rustix::fs::{Mode, OFlags};
use std::{io, path::PathBuf};

/// Under an earlier ABI, no file can be moved or linked to another directory.
pub(crate) const RENAME_ABI: ABI = ABI::V2;
/// The first that restricts truncation.
pub(super) const TRUNCATE_ABI: ABI = ABI::V3;
/// The first that restricts signals and abstract Unix sockets.
const SCOPE_ABI: ABI = ABI::V6;
/// The first that restricts connections to the Unix sockets in the file system.
pub(crate) const SOCKET_ABI: ABI = ABI::V9;

/// The newest of the ABIs that matter here which the kernel has.
pub(crate) fn landlock_abi() -> ABI {
    let is_there = |&abi: &ABI| {
        let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        handle_all(ruleset, abi).is_ok()
    };
    let known = [SOCKET_ABI, SCOPE_ABI, TRUNCATE_ABI, RENAME_ABI, ABI::V1];
    known.into_iter().find(is_there).unwrap_or(ABI::Unsupported)
}

/// A program that `renames` between directories has to go without the first ABI.
pub(super) fn usable_abi(abi: ABI, renames: bool) -> ABI {
    if renames && abi < RENAME_ABI {
        ABI::Unsupported
    } else {
        abi
    }
}

fn handle_all(ruleset: Ruleset, abi: ABI) -> Result<RulesetCreated> {
    let mut ruleset = ruleset.handle_access(AccessFs::from_all(abi))?;
    if abi >= SCOPE_ABI {
        ruleset = ruleset.scope(Scope::from_all(abi))?;
    }
    Ok(ruleset.create()?)
}

/// `None` without Landlock.
pub(super) fn ruleset(
    abi: ABI,
    readable: &[PathBuf],
    writable: &[PathBuf],
) -> Result<Option<RulesetCreated>> {
    if abi == ABI::Unsupported {
        return Ok(None);
    }
    let mut ruleset = handle_all(Ruleset::default(), abi)?;
    let writing = AccessFs::from_all(abi) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
    for (paths, access) in [(readable, AccessFs::from_read(abi)), (writable, writing)] {
        for path in paths {
            let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
            let file = file.with_context(|| format!("cannot open {}", path.display()))?;
            // For a file, the library leaves out the rights that only a directory has.
            ruleset = ruleset.add_rule(PathBeneath::new(file, access))?;
        }
    }
    Ok(Some(ruleset))
}

/// For the calling thread.
pub(super) fn enforce(ruleset: Option<&RulesetCreated>) -> io::Result<()> {
    if let Some(ruleset) = ruleset {
        // Only an errno gets from a child to its parent.
        ruleset
            .try_clone()?
            .restrict_self()
            .map_err(|_| io::Error::last_os_error())?;
    }
    Ok(())
}

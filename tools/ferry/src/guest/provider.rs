// SPDX-License-Identifier: GPL-2.0

//! Makes `libferry` look installed.

use anyhow::{Context, Result};
use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

/// Where the host puts its files, laid out as on Debian.
const PROVIDER: &str = "/opt/ferry";
const DEBIANS: [&str; 2] = ["/usr/lib/x86_64-linux-gnu", "/etc/libibverbs.d"];

/// Makes `place` a link, whatever it was.
pub(super) fn link(target: &Path, place: &Path) -> Result<()> {
    let _ = fs::remove_file(place);
    (place.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| symlink(target, place)))
        .with_context(|| format!("cannot make {}", place.display()))
}

/// `directories` are those that the root has in place of [`DEBIANS`].
pub(super) fn install(directories: &[PathBuf; 2]) -> Result<()> {
    for entry in WalkDir::new(PROVIDER) {
        let entry = entry?;
        if entry.file_type().is_dir() {
            continue;
        }
        let place = Path::new("/").join(entry.path().strip_prefix(PROVIDER)?);
        link(entry.path(), &place)?;
        for (debians, own) in DEBIANS.iter().zip(directories) {
            if let Ok(rest) = place.strip_prefix(debians) {
                link(entry.path(), &own.join(rest))?;
            }
        }
    }
    Ok(())
}

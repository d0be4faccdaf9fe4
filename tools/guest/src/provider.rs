// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Makes `libferry` and Ferry's commands look installed.

use anyhow::{Context, Result};
use ferry_protocol::wire::DEBIAN_LIBIBVERBS;
use rustix::mount::{mount_bind, mount_bind_recursive};
use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

/// Where init puts its files, laid out as on Debian.
const MOUNTED: &str = "/opt/ferry";
/// The same files, and the commands, where no shared directory can hide them.
const PROVIDER: &str = "/run/ferry/provider";
pub(super) const COMMANDS: &str = "/run/ferry/bin";

/// The names that this program also has in a guest, and the subcommands that they stand for.
pub const ALIASES: [(&str, &str); 3] = [
    ("ferry-rsh", "rsh"),
    ("ferry-barrier", "barrier"),
    ("ferry-wait", "wait"),
];

/// Makes `place` a link, whatever it was.
fn link(target: &Path, place: &Path) -> Result<()> {
    let _ = fs::remove_file(place);
    (place
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| symlink(target, place)))
    .with_context(|| format!("cannot make {}", place.display()))
}

fn install_commands() -> Result<()> {
    let program = Path::new(COMMANDS).join("ferry");
    File::create(&program)?;
    mount_bind("/usr/local/bin/ferry", program)?;
    let dirs = [COMMANDS, "/usr/local/bin"].map(Path::new);
    let mut places = ALIASES
        .iter()
        .flat_map(|(name, _)| dirs.map(|dir| dir.join(name)));
    places.try_for_each(|place| link("ferry".as_ref(), &place))
}

/// `directories` are those that the root has in place of [`DEBIAN_LIBIBVERBS`].
pub(super) fn install(directories: &[PathBuf; 2]) -> Result<()> {
    [PROVIDER, COMMANDS]
        .iter()
        .try_for_each(fs::create_dir_all)?;
    install_commands()?;
    mount_bind_recursive(MOUNTED, PROVIDER)?;
    for entry in WalkDir::new(PROVIDER) {
        let entry = entry?;
        if entry.file_type().is_dir() {
            continue;
        }
        let place = Path::new("/").join(entry.path().strip_prefix(PROVIDER)?);
        link(entry.path(), &place)?;
        for (debians, own) in DEBIAN_LIBIBVERBS.iter().zip(directories) {
            if let Ok(rest) = place.strip_prefix(debians) {
                link(entry.path(), &own.join(rest))?;
            }
        }
    }
    Ok(())
}

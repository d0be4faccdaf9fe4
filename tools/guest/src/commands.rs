// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Installs Ferry's own commands in a guest. Each is a symbolic link to the `ferry` binary, which
//! looks at the name that it was called by.

use crate::files::force_symlink;
use anyhow::Result;
use rustix::mount::mount_bind;
use std::{
    fs::{self, File},
    path::Path,
};

/// Where `mounts::switch_root` bind-mounts the `ferry` binary of the initramfs.
pub(crate) const FERRY_BINARY: &str = "/usr/local/bin/ferry";
/// A second directory with the commands, at the end of `PATH`, since a host directory that
/// `--share` mounts may hide `/usr/local`.
pub(crate) const FALLBACK_DIR: &str = "/run/ferry/bin";

/// A name under which the `ferry` binary runs one of its subcommands.
pub struct Alias {
    pub name: &'static str,
    pub subcommand: &'static str,
}

/// The commands that a guest has besides `ferry`.
pub const ALIASES: [Alias; 3] = [
    Alias {
        name: "ferry-rsh",
        subcommand: "rsh",
    },
    Alias {
        name: "ferry-barrier",
        subcommand: "barrier",
    },
    Alias {
        name: "ferry-wait",
        subcommand: "wait",
    },
];

/// Mounts the binary in [`FALLBACK_DIR`] too, and links each alias to the binary in both
/// directories.
pub(crate) fn install() -> Result<()> {
    fs::create_dir_all(FALLBACK_DIR)?;
    let fallback_binary = Path::new(FALLBACK_DIR).join("ferry");
    File::create(&fallback_binary)?;
    mount_bind(FERRY_BINARY, &fallback_binary)?;

    for alias in ALIASES {
        for binary in [&fallback_binary, Path::new(FERRY_BINARY)] {
            force_symlink(Path::new("ferry"), &binary.with_file_name(alias.name))?;
        }
    }
    Ok(())
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Installs `libferry`, the libibverbs provider for Ferry's emulated RoCE device, into the guest's
//! root file system.

use crate::files::force_symlink;
use anyhow::Result;
use ferry_protocol::wire::{DEBIAN_LIBIBVERBS, LibibverbsDirs};
use rustix::mount::mount_bind_recursive;
use std::{fs, path::Path};
use walkdir::WalkDir;

/// Where `mounts::switch_root` bind-mounts the provider's files from the initramfs. Below this
/// directory, they have Debian's paths. The mount stays after `install`, so a command of
/// `ferry exec` finds the files here both in a guest and on the host (`tools/setup/src/exec.rs`).
pub(crate) const MOUNT_POINT: &str = "/opt/ferry";
/// A second mount of the same files, to which the symbolic links of `install` point, since a host
/// directory that `--share` mounts may hide `/opt`.
const LINK_TARGET_DIR: &str = "/run/ferry/provider";

/// Makes a symbolic link to each of the provider's files, at the path that the file has on Debian.
/// Files for Debian's two libibverbs directories also get a link in `dirs`, where the libibverbs of
/// another distribution looks.
pub(crate) fn install(dirs: &LibibverbsDirs) -> Result<()> {
    fs::create_dir_all(LINK_TARGET_DIR)?;
    mount_bind_recursive(MOUNT_POINT, LINK_TARGET_DIR)?;

    let [debian_library_dir, debian_config_dir] = DEBIAN_LIBIBVERBS;
    for entry in WalkDir::new(LINK_TARGET_DIR) {
        let entry = entry?;
        if entry.file_type().is_dir() {
            continue;
        }
        let file = entry.path();
        let debian_path = Path::new("/").join(file.strip_prefix(LINK_TARGET_DIR)?);
        force_symlink(file, &debian_path)?;
        if let Ok(relative) = debian_path.strip_prefix(debian_library_dir) {
            force_symlink(file, &dirs.library.join(relative))?;
        }
        if let Ok(relative) = debian_path.strip_prefix(debian_config_dir) {
            force_symlink(file, &dirs.config.join(relative))?;
        }
    }
    Ok(())
}

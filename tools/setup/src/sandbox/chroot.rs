// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Enters a sandbox with `chroot` alone. This is for the superuser in a container, which can mount
//! nothing.
//!
//! The chroot shows a command the right files, but does not confine it, and always has the host's
//! network. Its directory is called the *jail*.
//!
//! A *sandbox* runs a command on the host with another directory as its `/`.

use super::{PRIVATE_DIRS, Sandbox, linked_tree::LinkedTree, path_on_host};
use crate::host_tools::CHROOT;
use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

/// The major number of the kernel's memory devices.
const MEM_MAJOR: u32 = 1;
/// The memory devices that a jail has in `/dev`, each with its minor number.
const MEM_DEVICES: [(&str, u32); 5] = [
    ("null", 3),
    ("zero", 5),
    ("full", 7),
    ("random", 8),
    ("urandom", 9),
];
/// The directories that programs expect, each with its mode.
const SYSTEM_DIRS: [(&str, u32); 4] = [
    ("dev/shm", 0o1777),
    ("proc/self", 0o755),
    ("run", 0o755),
    ("tmp", 0o1777),
];
/// A stand-in for `/proc/self/maps`. The kernel's objtool refuses to start unless it finds a stack
/// in that file, though it needs the address only to report a crash.
const FAKE_MAPS: &str = "7ffffffde000-7ffffffff000 rw-p 00000000 00:00 0 [stack]\n";

/// Creates in `jail` what programs expect of `/dev`, `/proc`, `/run` and `/tmp`.
pub(super) fn create_system_files(jail: &Path) -> Result<()> {
    for (dir, mode) in SYSTEM_DIRS {
        fs::create_dir_all(jail.join(dir))?;
        fs::set_permissions(jail.join(dir), Permissions::from_mode(mode))?;
    }
    for (name, minor) in MEM_DEVICES {
        let path = jail.join("dev").join(name);
        let device = makedev(MEM_MAJOR, minor);
        mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), device)
            .with_context(|| format!("setup needs namespaces, or CAP_MKNOD to make /dev/{name}"))?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
    }
    Ok(fs::write(jail.join("proc/self/maps"), FAKE_MAPS)?)
}

/// Empties `/dev` and `/proc` again, in a jail that is to become an image.
pub(super) fn remove_system_files(jail: &Path) -> Result<()> {
    for dir in ["dev", "proc"] {
        fs::remove_dir_all(jail.join(dir))?;
        fs::create_dir(jail.join(dir))?;
    }
    Ok(())
}

/// A sandbox's root file system and mounts, imitated by hard links and copies in a jail.
pub(super) struct LinkedMounts {
    /// The host's path of each mount point in the jail.
    mount_points: Vec<PathBuf>,
    /// The mounts whose changes must be carried back to the host.
    writable: Vec<LinkedTree>,
}

impl LinkedMounts {
    /// Creates the directory `jail` with the root file system and the mounts of `sandbox`.
    pub(super) fn create(sandbox: &Sandbox, jail: &Path) -> Result<Self> {
        ensure!(
            sandbox.root != "/",
            "building with the host's compilers needs namespaces"
        );
        let mount_points: Vec<PathBuf> = sandbox
            .mounts
            .iter()
            .map(|mount| path_on_host(jail, &mount.mount_point))
            .collect();

        // As with real mounts, a mount point hides whatever lies under it.
        let mut hidden_in_root = mount_points.clone();
        hidden_in_root.extend(PRIVATE_DIRS.map(|dir| path_on_host(jail, dir)));
        LinkedTree::create(sandbox.root(), jail, &hidden_in_root)?;

        let mut writable = Vec::new();
        // `mount_points` was made from `sandbox.mounts`, and is in the same order.
        for (mount, mount_point) in sandbox.mounts.iter().zip(&mount_points) {
            let tree = LinkedTree::create(mount.host_path.as_ref(), mount_point, &mount_points)?;
            if mount.is_writable {
                writable.push(tree);
            }
        }
        Ok(Self {
            mount_points,
            writable,
        })
    }

    /// Carries the command's changes in the writable mounts back to the host's files.
    pub(super) fn write_back(self) -> Result<()> {
        for tree in self.writable {
            tree.write_back(&self.mount_points)?;
        }
        Ok(())
    }
}

/// Returns a command that enters `jail` with the environment and the user of `sandbox`, for the
/// caller to add a program and its arguments to.
pub(super) fn command(sandbox: &Sandbox, jail: &Path) -> Command {
    let mut chroot = sandbox.tools.command(CHROOT);
    chroot.env_clear().envs(&sandbox.environment);
    if let Some(user) = sandbox.unprivileged_user() {
        // The plus signs keep chroot from looking the numbers up as names.
        chroot.arg(format!("--userspec=+{}:+{}", user.uid, user.gid));
        chroot.arg("--groups=");
    }
    chroot.arg(jail);
    chroot.args(["env", "--chdir"]).arg(&sandbox.current_dir);
    chroot.arg("--");
    chroot
}

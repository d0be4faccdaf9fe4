// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A sandbox for root in a container, which can call `chroot` but can mount nothing.
//!
//! It shows a command the right files, and does not confine it. It has the host's network.

use super::{Sandbox, mirror::Mirror, on_host};
use crate::host_tools::CHROOT;
use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

/// The memory devices, each with its minor number.
const DEVICES: [(&str, u32); 5] = [
    ("null", 3),
    ("zero", 5),
    ("full", 7),
    ("random", 8),
    ("urandom", 9),
];
/// What is made anew in each chroot.
const OWN_PLACES: [&str; 4] = ["dev", "proc", "run", "tmp"];
/// objtool refuses to start unless it finds its stack here, which it needs only to report a crash.
const MAPS: &str = "7ffffffde000-7ffffffff000 rw-p 00000000 00:00 0 [stack]\n";

/// Gives `root` what programs expect of `/dev`, `/proc` and `/tmp`.
pub(super) fn furnish(root: &Path) -> Result<()> {
    for (dir, mode) in [
        ("dev/shm", 0o1777),
        ("proc/self", 0o755),
        ("run", 0o755),
        ("tmp", 0o1777),
    ] {
        fs::create_dir_all(root.join(dir))?;
        fs::set_permissions(root.join(dir), Permissions::from_mode(mode))?;
    }
    for (name, minor) in DEVICES {
        let path = root.join("dev").join(name);
        mknodat(
            CWD,
            &path,
            FileType::CharacterDevice,
            Mode::empty(),
            makedev(1, minor),
        )
        .with_context(|| format!("setup needs namespaces, or CAP_MKNOD to make /dev/{name}"))?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
    }
    Ok(fs::write(root.join("proc/self/maps"), MAPS)?)
}

/// Removes what [`furnish`] has made, from a root that is to be kept.
pub(super) fn unfurnish(root: &Path) -> Result<()> {
    for dir in ["dev", "proc"] {
        fs::remove_dir_all(root.join(dir))?;
        fs::create_dir(root.join(dir))?;
    }
    Ok(())
}

/// The mounts of a sandbox, mirrored in a directory.
pub(super) struct Mounts {
    places: Vec<PathBuf>,
    writable: Vec<Mirror>,
}

impl Mounts {
    /// Mirrors the sandbox's root at `jail`, unless that is the root, and then its mounts.
    pub(super) fn new(sandbox: &Sandbox, jail: &Path) -> Result<Self> {
        ensure!(
            sandbox.root != "/",
            "building with the host's compilers needs namespaces"
        );
        let places = Vec::from_iter(sandbox.mounts.iter().map(|mount| on_host(jail, &mount.to)));
        let is_mounted = |path: &Path| places.iter().any(|place| place == path);
        if sandbox.root() != jail {
            let own = OWN_PLACES.map(|place| jail.join(place));
            let is_hidden = |path: &Path| is_mounted(path) || own.iter().any(|it| it == path);
            Mirror::new(sandbox.root(), jail, is_hidden)?;
        }
        let mut writable = Vec::new();
        for (mount, place) in sandbox.mounts.iter().zip(&places) {
            let mirror = Mirror::new(mount.from.as_ref(), place, is_mounted)?;
            writable.extend(mount.is_writable.then_some(mirror));
        }
        Ok(Self { places, writable })
    }

    pub(super) fn write_back(self) -> Result<()> {
        for mirror in self.writable {
            mirror.write_back(|path| self.places.iter().any(|place| place == path))?;
        }
        Ok(())
    }
}

pub(super) fn command(sandbox: &Sandbox, jail: &Path) -> Command {
    let mut chroot = sandbox.tools.command(CHROOT);
    chroot.env_clear().envs(&sandbox.environment);
    if let Some((user, group)) = sandbox.user() {
        chroot.args([&format!("--userspec=+{user}:+{group}"), "--groups="]);
    }
    chroot
        .arg(jail)
        .args(["env", "--chdir"])
        .arg(&sandbox.directory)
        .arg("--");
    chroot
}

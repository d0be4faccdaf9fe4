// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Debian's programs that Ferry runs on the host, whatever distribution that is.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::{ffi::OsString, path::Path, process::Command};

pub(crate) const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";
pub(crate) const LOADER: &str = "usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2";

pub(crate) const BUBBLEWRAP: &str = "usr/bin/bwrap";
pub(crate) const CHROOT: &str = "usr/sbin/chroot";
pub(crate) const MAKE_IMAGE: &str = "usr/bin/mkfs.erofs";
pub(crate) const TAR: &str = "usr/bin/bsdtar";
pub(crate) const UNPACK_IMAGE: &str = "usr/bin/fsck.erofs";
pub(crate) const UNSHARE: &str = "usr/bin/unshare";

/// A directory that is laid out as Debian is: a checkout's toolchain, or a bundle's `host`.
#[derive(Clone, Serialize, Deserialize)]
pub struct HostTools(OsString);

impl HostTools {
    pub const QEMU: &str = "usr/bin/qemu-system-x86_64";
    pub const VIRTIOFSD: &str = "usr/libexec/virtiofsd";
    /// The directory that has QEMU's firmware.
    pub const FIRMWARE: &str = "usr/share/qemu";

    pub(crate) fn new(prefix: &Path) -> Self {
        Self(prefix.into())
    }

    pub fn prefix(&self) -> &Path {
        self.0.as_ref()
    }

    /// Starts `program` through the prefix's own loader, so that it uses no library of the host's.
    ///
    /// It starts in the prefix, since the loader would split a longer path of libraries at a colon.
    /// So the paths in its arguments must be absolute.
    pub fn command(&self, program: &str) -> Command {
        self.loader(&[program])
    }

    pub(crate) fn loader(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.prefix().join(LOADER));
        command
            .current_dir(self.prefix())
            .env_remove("LD_PRELOAD")
            .env_remove("LD_AUDIT");
        command
            .args(["--inhibit-cache", "--library-path", LIBRARIES])
            .args(arguments);
        command
    }

    /// Writes an erofs image of `dir`. It is not compressed, since an emulated CPU would have to
    /// decompress it.
    pub(crate) fn make_image(&self, dir: &Path, image: &Path, options: &[&str]) -> Result<()> {
        // A guest may be reading the last image.
        let part = image.with_extension("part");
        let mut mkfs = self.command(MAKE_IMAGE);
        mkfs.arg("--quiet").args(options).arg(&part).arg(dir);
        output(&mut mkfs).with_context(|| format!("cannot write {}", image.display()))?;
        Ok(std::fs::rename(part, image)?)
    }

    pub(crate) fn unpack_image(&self, image: &Path, dir: &Path, options: &[&str]) -> Result<()> {
        let mut extract = OsString::from("--extract=");
        extract.push(dir);
        let mut fsck = self.command(UNPACK_IMAGE);
        fsck.arg(extract).args(options).arg(image);
        output(&mut fsck)
            .map(drop)
            .with_context(|| format!("cannot unpack {}", image.display()))
    }
}

/// Runs a short command, and returns what it prints. The error is the first line of its complaints.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let is_warning = |line: &&str| line.starts_with("W: ") || line.contains("Removing leading");
    let cause = errors.lines().find(|line| !is_warning(line));
    ensure!(
        output.status.success(),
        "{}",
        cause.unwrap_or(&output.status.to_string())
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

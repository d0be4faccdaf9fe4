// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The programs that Ferry runs directly on the host, such as QEMU and virtiofsd.
//!
//! They are Debian's builds, and start through Debian's dynamic loader with Debian's libraries. So
//! they work whatever distribution the host has.
//!
//! The *toolchain* is the Debian root file system that has Ferry's compilers. A *bundle* is a
//! ready-built copy of Ferry, as opposed to a checkout of its source.

use crate::subprocess::capture;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::{ffi::OsString, fs, path::Path, process::Command};

// These paths are relative to `HostTools::prefix`.
pub(crate) const LIBRARY_DIR: &str = "usr/lib/x86_64-linux-gnu";
pub(crate) const LOADER: &str = "usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2";
pub(crate) const BSDTAR: &str = "usr/bin/bsdtar";
pub(crate) const BUBBLEWRAP: &str = "usr/bin/bwrap";
pub(crate) const CHROOT: &str = "usr/sbin/chroot";
pub(crate) const FSCK_EROFS: &str = "usr/bin/fsck.erofs";
pub(crate) const MKFS_EROFS: &str = "usr/bin/mkfs.erofs";
pub(crate) const UNSHARE: &str = "usr/bin/unshare";

/// What becomes of the owners of files when an erofs image is made or unpacked.
#[derive(Clone, Copy)]
pub(crate) enum Owners {
    /// Each file keeps its owner. Unpacking in this way takes the superuser, at least of a user
    /// namespace.
    Preserve,
    /// All files belong to the superuser in an image, and to the calling user when they are
    /// unpacked.
    Discard,
}

/// A directory with the programs, laid out as a Debian root file system: a checkout's toolchain, or
/// a bundle's `lib/ferry/host`.
#[derive(Clone, Serialize, Deserialize)]
pub struct HostTools {
    /// The directory's path. It is an `OsString` because serde refuses a `PathBuf` that is not
    /// UTF-8.
    prefix: OsString,
}

impl HostTools {
    /// QEMU, relative to [`Self::prefix`].
    pub const QEMU: &str = "usr/bin/qemu-system-x86_64";
    /// virtiofsd, relative to [`Self::prefix`].
    pub const VIRTIOFSD: &str = "usr/libexec/virtiofsd";
    /// The directory of QEMU's firmware, relative to [`Self::prefix`].
    pub const FIRMWARE: &str = "usr/share/qemu";

    pub(crate) fn new(prefix: &Path) -> Self {
        Self {
            prefix: prefix.into(),
        }
    }

    /// Returns the directory under which the programs and their libraries lie.
    pub fn prefix(&self) -> &Path {
        Path::new(&self.prefix)
    }

    /// Returns a command that runs `program`, a path relative to the prefix, with no library of the
    /// host's.
    ///
    /// The command's working directory is the prefix, so paths in its arguments must be absolute.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.loader();
        command.arg(program);
        command
    }

    /// Returns a command that runs the prefix's dynamic loader, for the caller to add arguments to.
    pub(crate) fn loader(&self) -> Command {
        let mut command = Command::new(self.prefix().join(LOADER));
        // The library path is relative, because the loader would split an absolute one at any colon
        // in the prefix.
        command.current_dir(self.prefix());
        command.args(["--inhibit-cache", "--library-path", LIBRARY_DIR]);
        command.env_remove("LD_PRELOAD").env_remove("LD_AUDIT");
        command
    }

    /// Writes an erofs image of `dir`. It is not compressed, since an emulated CPU would have to
    /// decompress it.
    pub(crate) fn make_image(&self, dir: &Path, image: &Path, owners: Owners) -> Result<()> {
        // A guest may be reading an earlier image of the same name, so the new image is written
        // beside it and then renamed.
        let partial = image.with_extension("part");
        let mut mkfs = self.command(MKFS_EROFS);
        mkfs.arg("--quiet");
        if let Owners::Discard = owners {
            mkfs.arg("--all-root");
        }
        mkfs.arg(&partial).arg(dir);
        capture(&mut mkfs).with_context(|| format!("cannot write {}", image.display()))?;
        Ok(fs::rename(partial, image)?)
    }

    /// Unpacks the erofs `image` into `dir`. The files keep their modes.
    pub(crate) fn unpack_image(&self, image: &Path, dir: &Path, owners: Owners) -> Result<()> {
        let mut extract_option = OsString::from("--extract=");
        extract_option.push(dir);
        let mut fsck = self.command(FSCK_EROFS);
        fsck.arg(extract_option);
        match owners {
            Owners::Preserve => fsck.arg("--preserve"),
            Owners::Discard => fsck.args(["--no-preserve-owner", "--preserve-perms"]),
        };
        fsck.arg(image);
        capture(&mut fsck).with_context(|| format!("cannot unpack {}", image.display()))?;
        Ok(())
    }
}

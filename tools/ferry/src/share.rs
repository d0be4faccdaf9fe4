// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Starts a confined virtiofsd that serves one of the host's directories to one guest.
//!
//! virtiofsd normally isolates itself with namespaces or a chroot, which need privileges that a run
//! may not have. Here [`confinement`](crate::confinement) and [`syscall_checks`] take their place.

mod identity;
mod syscall_checks;
#[cfg(test)]
mod tests;

pub(crate) use syscall_checks::can_check_names;

use crate::confinement::{Confinement, Role, capabilities};
use anyhow::{Context, Result};
use ferry_protocol::wire::Share;
use identity::Identity;
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};
use std::{
    fs::File,
    io::Write,
    os::{
        fd::OwnedFd,
        unix::{net::UnixListener, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

/// What a guest may do with an exported directory, and how it sees the directory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// A `--share` that the guest can change. Every file appears to belong to the superuser.
    Writable,
    /// A `--share` that the guest can only read. Every file appears to belong to the superuser.
    ReadOnly,
    /// The guest's root file system, which is read-only and which the guest caches. The files of
    /// the user who runs Ferry appear to belong to the superuser, and all others keep the owners
    /// that they have on the host.
    Root,
}

/// A directory of the host to serve to a guest.
#[derive(Clone)]
pub(crate) struct Export {
    pub(crate) path: PathBuf,
    pub(crate) access: Access,
}

impl From<&Share> for Export {
    fn from(share: &Share) -> Self {
        let access = if share.read_only {
            Access::ReadOnly
        } else {
            Access::Writable
        };
        let path = share.path.clone();
        Self { path, access }
    }
}

/// Returns the library built from `tools/ferry/src/share/realpath.c`, as a file in memory. When
/// preloaded, it lets virtiofsd serve a directory whose path is not UTF-8.
fn realpath_library() -> Result<File> {
    let mut file = File::from(memfd_create("realpath.so", MemfdFlags::CLOEXEC)?);
    file.write_all(include_bytes!(concat!(env!("OUT_DIR"), "/realpath.so")))?;
    Ok(file)
}

impl Export {
    /// Returns the confinement of this directory's virtiofsd, whose own files are under `prefix`.
    fn confinement(&self, prefix: &Path) -> Confinement {
        let mut confinement = Confinement::default();
        confinement.readable.push(prefix.into());
        // virtiofsd raises its limit on open files to the number in this file.
        confinement.readable.push("/proc/sys/fs/nr_open".into());
        if self.access == Access::Writable {
            confinement.role = Role::FileServer;
            confinement.writable.push(self.path.clone());
            confinement.capabilities = Some(identity::FILE_CAPABILITIES);
        } else {
            confinement.role = Role::ReadOnlyFileServer;
            confinement.readable.push(self.path.clone());
            confinement.capabilities = Some(capabilities::to_read_any_file());
        }
        confinement
    }

    /// Adds the options for write access, caching and ownership to a virtiofsd that runs as
    /// `identity`, a user and a group of the host.
    fn add_access_options(&self, virtiofsd: &mut Command, identity: &Identity) {
        let uid = identity.uid.as_raw();
        let gid = identity.gid.as_raw();
        if self.access != Access::Writable {
            virtiofsd.arg("--readonly");
        }
        if self.access == Access::Root {
            virtiofsd.arg("--cache=always");
            // overlayfs refuses to enter a submount of its lower layer.
            virtiofsd.arg("--no-announce-submounts");
            // The syntax is `host:HOST_ID:GUEST_ID:COUNT`.
            virtiofsd.arg(format!("--translate-uid=host:{uid}:0:1"));
            virtiofsd.arg(format!("--translate-gid=host:{gid}:0:1"));
            return;
        }
        // The guest caches neither data nor names. That keeps the guests and the host coherent, and
        // leaves nothing to lose when a guest is killed.
        virtiofsd.args(["--cache=never", "--allow-mmap"]);
        // Every user of the guest acts as `identity`, and every file appears to belong to uid 0.
        // Each option has the form `squash-SIDE:FIRST:TARGET:COUNT`, and maps COUNT ids of SIDE
        // (guest or host), from FIRST on, to the one id TARGET of the other side.
        let all_ids = u32::MAX;
        virtiofsd.arg(format!("--translate-uid=squash-guest:0:{uid}:{all_ids}"));
        virtiofsd.arg(format!("--translate-gid=squash-guest:0:{gid}:{all_ids}"));
        virtiofsd.arg(format!("--translate-uid=squash-host:0:0:{all_ids}"));
        virtiofsd.arg(format!("--translate-gid=squash-host:0:0:{all_ids}"));
    }

    /// Starts `virtiofsd`, whose own files are under `prefix`, for the QEMU that connects to
    /// `listener`.
    ///
    /// The child leads a process group, has its standard error piped, and dies with this process.
    pub(crate) fn serve(
        &self,
        mut virtiofsd: Command,
        prefix: &Path,
        listener: UnixListener,
    ) -> Result<Child> {
        let directory = rustix::fs::open(&self.path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .with_context(|| format!("cannot open {}", self.path.display()))?;
        let mut confinement = self.confinement(prefix);
        // virtiofsd accepts only a UTF-8 path, so it gets the directory as /proc/self/fd/N. The
        // "/." is needed because virtiofsd does not follow a link at the end of a path.
        let shared_dir = confinement.inherit(directory)? + "/.";
        if self.path.to_str().is_none() {
            virtiofsd.env("LD_PRELOAD", confinement.inherit(realpath_library()?)?);
        }
        // Descriptor 0, standard input, is `listener`.
        virtiofsd.args(["--fd=0", "--log-level=error", "--sandbox=none"]);
        virtiofsd.args(["--shared-dir", &shared_dir]);

        let identity = match self.access {
            Access::Writable => Identity::for_writable_share(&self.path),
            Access::ReadOnly | Access::Root => Identity::current(),
        };
        self.add_access_options(&mut virtiofsd, &identity);

        // virtiofsd tests for openat2 by opening its working directory, so it starts in `prefix`,
        // which its confinement lets it read.
        virtiofsd
            .current_dir(prefix)
            .stdin(OwnedFd::from(listener))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .process_group(0);
        confinement.apply(&mut virtiofsd)?;
        syscall_checks::spawn(virtiofsd, self.access, identity).context("cannot start virtiofsd")
    }
}

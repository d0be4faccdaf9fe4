// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Has a confined virtiofsd serve one of the host's directories to one guest.

mod guard;
mod identity;
#[cfg(test)]
mod tests;

pub(crate) use guard::is_possible as can_check_names;

use crate::confinement::{self, Confinement, Role};
use anyhow::{Context, Result};
use ferry_protocol::wire::Share;
use identity::Identity;
use rustix::{
    fs::{MemfdFlags, Mode, OFlags, memfd_create},
    process::{getegid, geteuid},
};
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

/// The guest caches neither data nor names, so every read and write goes to the host's file.
/// That keeps the guests and the host coherent, and leaves nothing to lose when a guest is killed.
const COHERENCE: [&str; 2] = ["--cache=never", "--allow-mmap"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// A share that the guest can change. Every file appears as root's.
    Writable,
    /// The same, read-only.
    ReadOnly,
    /// The guest's root, which is read-only, and which the guest caches. The user's own files
    /// appear as root's, and all others with the owners that they have on the host.
    Root,
}

/// A directory to serve.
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
        Self {
            path: share.path.clone(),
            access,
        }
    }
}

/// The options by which every host file appears as root's, and every guest user acts as `identity`.
fn squashed_ids(identity: &Identity) -> [String; 4] {
    let all = u32::MAX;
    [
        format!(
            "--translate-uid=squash-guest:0:{}:{all}",
            identity.uid.as_raw()
        ),
        format!(
            "--translate-gid=squash-guest:0:{}:{all}",
            identity.gid.as_raw()
        ),
        format!("--translate-uid=squash-host:0:0:{all}"),
        format!("--translate-gid=squash-host:0:0:{all}"),
    ]
}

fn realpath_library() -> Result<File> {
    let mut file = File::from(memfd_create("realpath.so", MemfdFlags::CLOEXEC)?);
    file.write_all(include_bytes!(concat!(env!("OUT_DIR"), "/realpath.so")))?;
    Ok(file)
}

impl Export {
    /// Starts `virtiofsd`, whose files are under `prefix`, for the QEMU that connects to `listener`.
    /// It leads a process group, has its standard error piped, and dies with this process.
    pub(crate) fn serve(
        &self,
        mut virtiofsd: Command,
        prefix: &Path,
        listener: UnixListener,
    ) -> Result<Child> {
        let directory = rustix::fs::open(&self.path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .with_context(|| format!("cannot open {}", self.path.display()))?;
        let mut confinement = Confinement::default();
        confinement.readable.push(prefix.into());
        // virtiofsd takes only paths in UTF-8, and does not follow a link at the end of one.
        let shared = confinement.inherit(directory)? + "/.";
        virtiofsd.args([
            "--fd=0",
            "--log-level=error",
            "--sandbox=none",
            "--shared-dir",
            &shared,
        ]);
        if self.path.to_str().is_none() {
            virtiofsd.env("LD_PRELOAD", confinement.inherit(realpath_library()?)?);
        }
        // It uses openat2 only if that can open its working directory.
        virtiofsd.current_dir(prefix);
        // It raises its limit on open files to this one.
        confinement.readable.push("/proc/sys/fs/nr_open".into());

        let is_writable = self.access == Access::Writable;
        let identity = if is_writable {
            Identity::for_new_files(&self.path)
        } else {
            Identity::own()
        };
        if is_writable {
            confinement.role = Role::FileServer;
            confinement.writable.push(self.path.clone());
            confinement.capabilities = Some(identity::TO_CHANGE_FILES);
        } else {
            confinement.role = Role::ReadOnlyFileServer;
            confinement.readable.push(self.path.clone());
            confinement.capabilities = Some(confinement::to_read_any());
            virtiofsd.arg("--readonly");
        }
        if self.access == Access::Root {
            // overlayfs refuses to enter a submount of its lower layer.
            virtiofsd.args(["--cache=always", "--no-announce-submounts"]);
            virtiofsd.arg(format!("--translate-uid=host:{}:0:1", geteuid().as_raw()));
            virtiofsd.arg(format!("--translate-gid=host:{}:0:1", getegid().as_raw()));
        } else {
            virtiofsd.args(COHERENCE).args(squashed_ids(&identity));
        }

        virtiofsd
            .stdin(OwnedFd::from(listener))
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        virtiofsd.process_group(0);
        confinement.apply(&mut virtiofsd)?;
        guard::spawn(virtiofsd, is_writable, identity).context("cannot start virtiofsd")
    }
}

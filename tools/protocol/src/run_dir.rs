// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The private directory that holds a run's sockets.

use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock};
use std::{
    fs::{self, DirBuilder, File},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};
use tempfile::TempDir;

/// The device's control socket.
pub const CONTROL_SOCKET: &str = "control";

const NIC_PREFIX: &str = "nic";

/// The socket of a NIC.
pub fn nic_socket(nic: usize) -> String {
    format!("{NIC_PREFIX}{nic}")
}

pub fn is_nic_socket(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.to_string_lossy().starts_with(NIC_PREFIX))
}

/// The socket of a guest's network interface.
pub fn ethernet_socket(index: usize) -> String {
    format!("net{index}")
}

/// The socket on which the device asks a guest about its programs.
pub fn check_socket(index: usize) -> String {
    format!("check{index}")
}

/// The socket of a guest's debugger.
pub fn gdb_socket(rank: usize) -> String {
    format!("gdb{rank}")
}

/// The socket of a cluster that stays.
pub fn cluster_socket(name: &str) -> String {
    format!("cluster-{name}")
}

/// The process that made a run's directory.
pub fn owner(dir: &Path) -> Option<u32> {
    dir.file_name()?.to_str()?.split_once('-')?.0.parse().ok()
}

/// Removed on drop. If its owner is killed, the next run removes it.
pub struct RunDir {
    dir: TempDir,
    _lock: File,
}

/// Where this user's runs are. A socket's path must be short, so `TMPDIR` is no candidate.
fn parent() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let path = PathBuf::from(format!("/tmp/ferry-{user}"));
    let _ = DirBuilder::new().mode(0o700).create(&path);
    let found =
        fs::symlink_metadata(&path).with_context(|| format!("cannot make {}", path.display()))?;
    let private = found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0;
    ensure!(
        private,
        "{} is not a private directory of this user",
        path.display()
    );
    Ok(path)
}

fn lock(path: &Path, operation: FlockOperation) -> std::io::Result<File> {
    let file = File::open(path)?;
    flock(&file, operation)?;
    Ok(file)
}

/// The directories of the runs that are alive. Those of dead ones are removed.
pub fn live() -> Result<Vec<PathBuf>> {
    let parent = parent()?;
    let _alone = lock(&parent, FlockOperation::LockExclusive)?;
    let mut paths = Vec::new();
    for path in fs::read_dir(parent)?.flatten().map(|entry| entry.path()) {
        match lock(&path, FlockOperation::NonBlockingLockExclusive) {
            Ok(_dead) => drop(fs::remove_dir_all(path)),
            Err(_) => paths.push(path),
        }
    }
    Ok(paths)
}

impl RunDir {
    pub fn new() -> Result<Self> {
        live()?;
        let parent = parent()?;
        let _alone = lock(&parent, FlockOperation::LockExclusive)?;
        let dir = TempDir::with_prefix_in(format!("{}-", std::process::id()), parent)?;
        Ok(Self {
            _lock: lock(dir.path(), FlockOperation::LockExclusive)?,
            dir,
        })
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }
}

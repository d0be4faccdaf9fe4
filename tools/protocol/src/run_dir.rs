// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The private directory that holds a run's Unix sockets, and the names of those sockets that more
//! than one part of Ferry must find.
//!
//! Each run has a directory `/tmp/ferry-UID/PID-RANDOM`, and holds a `flock` on it for as long as
//! it lives. `ferry ctl`, `ferry gdb` and `ferry on` find a run by listing the locked directories.
//! A `ferry device` that the user starts has such a directory too, and `ferry up` has a second one
//! for its clients' socket.
//!
//! A *run* is one `ferry run` or `ferry up`, with its QEMU guests. The *device server* is the host
//! process that emulates the RDMA NICs of all guests.

use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock};
use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};
use tempfile::TempDir;

/// The device server's control socket; see [`control`](crate::control).
pub const CONTROL_SOCKET: &str = "control";

const NIC_PREFIX: &str = "nic";

/// Names the vfio-user socket of an emulated NIC. `nic` is the NIC's index among the NICs of all
/// guests of the run.
pub fn nic_socket(nic: usize) -> String {
    format!("{NIC_PREFIX}{nic}")
}

/// Returns whether `path` ends in a name from [`nic_socket`].
pub fn is_nic_socket(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.to_string_lossy().starts_with(NIC_PREFIX))
}

/// Names the socket that connects a network interface to the Ethernet switch. `index` is the
/// interface's position among the interfaces of all guests of the run.
pub fn ethernet_socket(index: usize) -> String {
    format!("net{index}")
}

/// Names the socket over which the device server sends a guest the questions of `--check`. `index`
/// counts the guests of this run from 0.
pub fn check_socket(index: usize) -> String {
    format!("check{index}")
}

/// Names the socket of QEMU's gdb stub. `rank` is the number in the guest's name.
pub fn gdb_socket(rank: usize) -> String {
    format!("gdb{rank}")
}

/// Names the socket on which the background process of `ferry up --name NAME` accepts clients, such
/// as `ferry on`.
pub fn cluster_socket(name: &str) -> String {
    format!("cluster-{name}")
}

/// Returns the pid of the process that created the run directory `dir`.
pub fn owner(dir: &Path) -> Option<u32> {
    let name = dir.file_name()?.to_str()?;
    let (pid, _random) = name.split_once('-')?;
    pid.parse().ok()
}

/// A run's directory, which is removed on drop. If the process is killed, the next run removes it.
pub struct RunDir {
    dir: TempDir,
    /// Shows other processes that the run is alive.
    _lock: File,
}

/// Returns the directory that holds this user's run directories, and creates it if need be.
///
/// `TMPDIR` is ignored, because the path of a Unix socket must be short.
fn parent_dir() -> Result<PathBuf> {
    const GROUP_AND_OTHER_BITS: u32 = 0o077;

    let uid = rustix::process::geteuid().as_raw();
    let path = PathBuf::from(format!("/tmp/ferry-{uid}"));
    // The directory usually exists. Any other error makes `symlink_metadata` fail below.
    let _ = DirBuilder::new().mode(0o700).create(&path);
    let metadata =
        fs::symlink_metadata(&path).with_context(|| format!("cannot make {}", path.display()))?;
    let is_private =
        metadata.is_dir() && metadata.uid() == uid && metadata.mode() & GROUP_AND_OTHER_BITS == 0;
    ensure!(
        is_private,
        "{} is not a private directory of this user",
        path.display()
    );
    Ok(path)
}

/// Locks `path` until the result is dropped.
fn lock(path: &Path, operation: FlockOperation) -> io::Result<File> {
    let file = File::open(path)?;
    flock(&file, operation)?;
    Ok(file)
}

/// Returns the directories of this user's live runs, and removes those of dead runs.
pub fn live() -> Result<Vec<PathBuf>> {
    let parent = parent_dir()?;
    let _parent_lock = lock(&parent, FlockOperation::LockExclusive)?;
    let mut live_dirs = Vec::new();
    for entry in fs::read_dir(parent)?.flatten() {
        let path = entry.path();
        match lock(&path, FlockOperation::NonBlockingLockExclusive) {
            // Nobody held the lock, so the run is dead.
            Ok(_lock) => {
                let _ = fs::remove_dir_all(path);
            }
            Err(_) => live_dirs.push(path),
        }
    }
    Ok(live_dirs)
}

/// Returns the path of the socket called `name` in each live run that has one.
pub fn find_sockets(name: &str) -> Result<Vec<PathBuf>> {
    let paths = live()?.into_iter().map(|dir| dir.join(name));
    Ok(paths.filter(|path| path.exists()).collect())
}

impl RunDir {
    /// Creates a directory for this process, after removing the directories of dead runs.
    pub fn new() -> Result<Self> {
        // Listing the live runs removes the directories of the dead ones.
        live()?;
        let parent = parent_dir()?;
        // Until the new directory is locked, `live` in another process would take it for dead.
        // `live` takes the parent's lock too, so holding that lock closes the gap.
        let _parent_lock = lock(&parent, FlockOperation::LockExclusive)?;
        let dir = TempDir::with_prefix_in(format!("{}-", std::process::id()), parent)?;
        let dir_lock = lock(dir.path(), FlockOperation::LockExclusive)?;
        Ok(Self {
            dir,
            _lock: dir_lock,
        })
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Builds the guests' initramfs for each run. It holds this very `ferry` binary as init
//! (`tools/guest/src/init.rs`), the kernel modules that are needed to mount the root file system,
//! and, for the emulated RoCE device, its libibverbs provider `libferry`.

use anyhow::{Context, Result};
use cpio::NewcBuilder;
use ferry_protocol::wire::{INITRAMFS_MODULES, INITRAMFS_PROGRAM, INITRAMFS_PROVIDER};
use libc::{S_IFDIR, S_IFLNK, S_IFREG};
use rustix::fs::{MemfdFlags, memfd_create};
use std::{
    fs::{self, File},
    io::{BufWriter, Cursor},
    path::Path,
};
use walkdir::WalkDir;

const DIRECTORY_MODE: u32 = S_IFDIR | 0o755;
const FILE_MODE: u32 = S_IFREG | 0o755;
const SYMLINK_MODE: u32 = S_IFLNK | 0o777;

/// The members of a cpio archive, in the form that `cpio::write_cpio` takes.
#[derive(Default)]
struct Archive(Vec<(NewcBuilder, Cursor<Vec<u8>>)>);

impl Archive {
    fn add(&mut self, name: &str, mode: u32, contents: Vec<u8>) {
        let header = NewcBuilder::new(name).mode(mode);
        self.0.push((header, Cursor::new(contents)));
    }

    fn add_directory(&mut self, name: &str) {
        self.add(name, DIRECTORY_MODE, Vec::new());
    }

    /// Adds everything in the host's directory `source`, below the archive's directory `name`.
    fn add_contents(&mut self, name: &str, source: &Path) -> Result<()> {
        for entry in WalkDir::new(source).min_depth(1) {
            let entry = entry?;
            let path = entry.path();
            let member = format!("{name}/{}", path.strip_prefix(source)?.display());
            if entry.file_type().is_dir() {
                self.add_directory(&member);
            } else if entry.file_type().is_symlink() {
                let target = fs::read_link(path)?.into_os_string();
                self.add(&member, SYMLINK_MODE, target.into_encoded_bytes());
            } else {
                let contents =
                    fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
                self.add(&member, FILE_MODE, contents);
            }
        }
        Ok(())
    }
}

/// Returns the initramfs as a file in memory, since `/tmp` may be small. `modules_dir` has the
/// kernel modules, and `provider_dir` the files of `libferry`.
pub(super) fn build(modules_dir: &Path, provider_dir: Option<&Path>) -> Result<File> {
    let mut archive = Archive::default();
    archive.add(INITRAMFS_PROGRAM, FILE_MODE, fs::read("/proc/self/exe")?);
    archive.add_directory(INITRAMFS_MODULES);
    archive.add_contents(INITRAMFS_MODULES, modules_dir)?;
    archive.add_directory(INITRAMFS_PROVIDER);
    if let Some(dir) = provider_dir {
        archive.add_contents(INITRAMFS_PROVIDER, dir)?;
    }

    let file = File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
    let writer = cpio::write_cpio(archive.0.into_iter(), BufWriter::new(file))?;
    Ok(writer.into_inner()?)
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A guest's first files: this program, the modules that reach the root, and `libferry`.

use anyhow::{Context, Result};
use cpio::NewcBuilder;
use ferry_protocol::wire::{INITRAMFS_MODULES, INITRAMFS_PROGRAM, INITRAMFS_PROVIDER};
use rustix::fs::{MemfdFlags, memfd_create};
use std::{
    fs::{self, File},
    io::{BufWriter, Cursor},
    path::Path,
};
use walkdir::WalkDir;

const DIRECTORY: u32 = 0o040_755;
const FILE: u32 = 0o100_755;
const LINK: u32 = 0o120_777;

type Member = (NewcBuilder, Cursor<Vec<u8>>);

fn member(name: &str, mode: u32, contents: Vec<u8>) -> Member {
    (NewcBuilder::new(name).mode(mode), Cursor::new(contents))
}

/// Adds a directory called `name`, with all that `dir` holds, if there is one.
fn add_tree(members: &mut Vec<Member>, name: &str, dir: Option<&Path>) -> Result<()> {
    members.push(member(name, DIRECTORY, Vec::new()));
    let Some(dir) = dir else { return Ok(()) };
    for entry in WalkDir::new(dir).min_depth(1) {
        let entry = entry?;
        let path = entry.path();
        let name = format!("{name}/{}", path.strip_prefix(dir)?.display());
        members.push(if entry.file_type().is_dir() {
            member(&name, DIRECTORY, Vec::new())
        } else if entry.file_type().is_symlink() {
            member(
                &name,
                LINK,
                fs::read_link(path)?.into_os_string().into_encoded_bytes(),
            )
        } else {
            let contents =
                fs::read(path).with_context(|| format!("cannot read {}", path.display()));
            member(&name, FILE, contents?)
        });
    }
    Ok(())
}

/// Returns the archive as a file in memory, since `/tmp` may be small.
pub(super) fn make(modules: &Path, provider: Option<&Path>) -> Result<File> {
    let mut members = vec![member(INITRAMFS_PROGRAM, FILE, fs::read("/proc/self/exe")?)];
    add_tree(&mut members, INITRAMFS_MODULES, Some(modules))?;
    add_tree(&mut members, INITRAMFS_PROVIDER, provider)?;
    let file = BufWriter::new(File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?));
    Ok(cpio::write_cpio(members.into_iter(), file)?.into_inner()?)
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry module`: builds a user's out-of-tree module for the guests' kernel.

use crate::{
    kernel::{Kernel, KernelTree, ModuleFile},
    modules::modules_built_in,
    setup::Setup,
};
use anyhow::{Context, Result, ensure};
use ferry_protocol::{FAILED, Stream};
use std::{ffi::OsString, fs, io, path::Path};

/// The directory in Ferry's sources of the `rdma` crate, the Rust abstractions for RDMA drivers.
const RDMA_CRATE_SOURCE: &str = "drivers/infiniband/rust";
/// The subdirectory in which a module's Kbuild finds the `rdma` crate.
const RDMA_CRATE_DIR: &str = "rdma";

/// Returns the files in the directory `source`, plus the `rdma` crate unless `source` has its own.
///
/// Each file is mounted by itself in the build's sandbox. Such a mount follows symbolic links, and
/// lets the crate appear among the files without a change to the user's directory.
fn source_files(setup: &Setup, source: &Path) -> Result<Vec<ModuleFile>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        // A dangling link cannot be mounted.
        if entry.path().exists() {
            files.push(ModuleFile {
                host_path: entry.path(),
                name: entry.file_name().into(),
            });
        }
    }
    if !source.join(RDMA_CRATE_DIR).exists() {
        files.push(ModuleFile {
            host_path: setup.sources.join(RDMA_CRATE_SOURCE),
            name: RDMA_CRATE_DIR.into(),
        });
    }
    Ok(files)
}

/// Builds the modules in `source` into `output`, prints their paths, and returns make's exit
/// status, or `FAILED` if a signal has ended make. `arguments` are passed to make.
pub fn build(
    setup: &Setup,
    kernel: &Kernel,
    source: &Path,
    output: &Path,
    arguments: &[OsString],
) -> Result<u8> {
    ensure!(
        source.join("Kbuild").is_file() || source.join("Makefile").is_file(),
        "{} has no Kbuild or Makefile; one line such as 'obj-m += hello.o' will do",
        source.display()
    );
    fs::create_dir_all(output).with_context(|| format!("cannot make {}", output.display()))?;
    // No guest is booted, so the kernel need not suit any RDMA driver.
    let tree = KernelTree::prepare(setup, kernel, None)?;

    let files = source_files(setup, source)?;
    let mut make = tree.make_modules(&files, &output.canonicalize()?)?;
    // Standard output is kept for the modules' paths.
    let status = make.args(arguments).stdout(io::stderr()).status()?;
    if !status.success() {
        return Ok(status.code().map_or(FAILED, |code| code as u8));
    }

    // After `make clean` there is no list of modules, and then no path is printed.
    for module in modules_built_in(output).unwrap_or_default() {
        let line = format!("{}\n", output.join(module).display());
        Stream::Out.write(line.as_bytes())?;
    }
    Ok(0)
}

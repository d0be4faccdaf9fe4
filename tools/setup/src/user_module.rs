// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry module`: builds a user's kernel module for the guests.

use crate::{
    kernel::{Kernel, KernelTree},
    modules::built_in,
    setup::Setup,
};
use anyhow::{Context, Result, ensure};
use ferry_protocol::{FAILED, Stream};
use std::{ffi::OsString, fs, path::Path};

/// The `rdma` crate, and the name that a module's Kbuild knows it by.
const CRATE: &str = "drivers/infiniband/rust";
const CRATE_NAME: &str = "rdma";

/// Builds the modules in `source` into `output`, and prints their paths. The status is make's.
pub fn build(
    setup: &Setup,
    kernel: &Kernel,
    source: &Path,
    output: &Path,
    arguments: &[OsString],
) -> Result<u8> {
    ensure!(
        ["Kbuild", "Makefile"]
            .iter()
            .any(|file| source.join(file).is_file()),
        "{} has no Kbuild or Makefile; one line such as 'obj-m += hello.o' will do",
        source.display()
    );
    fs::create_dir_all(output).with_context(|| format!("cannot make {}", output.display()))?;
    let kernel = KernelTree::prepare(setup, kernel, "")?;

    // Entry by entry, so that links are followed, and the crate can stand among them.
    let mut files = Vec::new();
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        if entry.path().exists() {
            files.push((entry.path(), entry.file_name().into()));
        }
    }
    if !source.join(CRATE_NAME).exists() {
        files.push((setup.sources.join(CRATE), CRATE_NAME.into()));
    }
    let mut make = kernel.make_modules(&files, &output.canonicalize()?)?;
    make.args(arguments).stdout(std::io::stderr());
    let status = make.status()?.code().unwrap_or(FAILED.into());
    if status == 0 {
        // After `clean` there is none.
        for module in built_in(output).unwrap_or_default() {
            Stream::Out.write(format!("{}\n", output.join(module).display()).as_bytes())?;
        }
    }
    Ok(status as u8)
}

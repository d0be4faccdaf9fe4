// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads and checks a kernel's build directory (Kbuild's `objtree`), whoever has built the kernel.
//!
//! The *toolchain* is the Debian root file system that has Ferry's compilers, and a *sandbox* runs
//! a command on the host with such a directory as its `/`.

use crate::{sandbox::Sandbox, toolchain};
use anyhow::{Result, bail};
use std::{
    ffi::OsString,
    fs,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

/// The file that Ferry writes last into a build directory that it has made with the toolchain. It
/// holds the host's path of the kernel's source. `scripts/build-module` reads it too.
const COMPLETE_MARKER: &str = ".whole";

/// Records that the toolchain has finished building `objtree` from the source in `srctree`.
pub(super) fn mark_complete(objtree: &Path, srctree: &Path) -> Result<()> {
    let contents = srctree.as_os_str().as_encoded_bytes();
    Ok(fs::write(objtree.join(COMPLETE_MARKER), contents)?)
}

/// Whether [`mark_complete`] has been called for `objtree`.
pub(super) fn is_complete(objtree: &Path) -> bool {
    objtree.join(COMPLETE_MARKER).exists()
}

/// Returns the source directory that [`mark_complete`] has recorded for `objtree`.
pub(super) fn recorded_srctree(objtree: &Path) -> Option<PathBuf> {
    let bytes = fs::read(objtree.join(COMPLETE_MARKER)).ok()?;
    Some(OsString::from_vec(bytes).into())
}

/// Returns the kernel's release, as `uname -r` prints it.
pub(super) fn release(objtree: &Path) -> Result<String> {
    let text = fs::read_to_string(objtree.join("include/config/kernel.release"))?;
    Ok(text.trim().into())
}

/// Fails unless `ferry.ko` can be built against `objtree`, as `scripts/check-kernel` decides.
///
/// `srctree` is the source from which missing Rust metadata would be made. Both paths are in
/// `sandbox`.
pub(super) fn check_suits_ferry(
    sandbox: &Sandbox,
    objtree: &Path,
    srctree: Option<&Path>,
) -> Result<()> {
    let mut script = sandbox.command(&toolchain::script("check-kernel"))?;
    let output = script.arg(objtree).args(srctree).output()?;
    if output.status.success() {
        return Ok(());
    }
    // The script prints a line for each problem, and Ferry's errors have one line.
    let stderr = String::from_utf8_lossy(&output.stderr);
    let problems: Vec<&str> = stderr
        .lines()
        .map(|line| line.trim_start_matches("ferry: "))
        .collect();
    bail!("{}", problems.join("; "))
}

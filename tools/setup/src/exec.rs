// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Commands that run in a sandbox on the host, and not in a guest.
//!
//! `ferry exec` runs a user's command among the guests' files, to build a program for the guests.
//! `ferry toolchain` runs a command in the toolchain, for the Makefile, the scripts and the tests.
//!
//! The *toolchain* is the Debian root file system that has Ferry's compilers, and a *sandbox* runs
//! a command on the host with such a directory as its `/`. `libferry` is the libibverbs provider of
//! Ferry's RoCE device.

use crate::{
    guest_files::{GuestFiles, RootChoice},
    sandbox::{Sandbox, has_namespaces},
    setup::Setup,
    toolchain::{self, SOURCES_MOUNT},
};
use anyhow::{Context, Result, ensure};
use ferry_protocol::{PATH, SHELL};
use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

/// Where the files of `libferry` are mounted. A guest installs them in `/usr`, but the sandbox's
/// root file system is read-only, so they go elsewhere.
const LIBFERRY_MOUNT: &str = "/opt/ferry";
/// The environment variables with which compilers and the loader find `libferry`, each with its
/// directory under `usr` in [`LIBFERRY_MOUNT`].
const LIBFERRY_SEARCH_PATHS: [(&str, &str); 4] = [
    ("CPATH", "include"),
    ("LD_LIBRARY_PATH", "lib/x86_64-linux-gnu"),
    ("LIBRARY_PATH", "lib/x86_64-linux-gnu"),
    ("PKG_CONFIG_PATH", "lib/x86_64-linux-gnu/pkgconfig"),
];
/// The directories from which `ferry exec` refuses to run. It mounts the current directory at the
/// same path, and each of these would hide files that the guests' programs need.
const SYSTEM_DIRS: [&str; 3] = ["/", "/etc", "/usr"];

/// Returns a sandbox that has the guests' root file system, and `libferry` if that can be built for
/// the libibverbs there.
fn guest_root_sandbox(setup: &Setup, choice: &RootChoice<'_>) -> Result<Sandbox> {
    // A command may have no use for `libferry`, so a failure to build it is not an error.
    let needs_libferry = false;
    let files = GuestFiles::prepare(setup, choice, needs_libferry)?;
    let mut sandbox = setup.sandbox(&files.root_dir(setup)?)?.env("PATH", PATH);
    if let Some(libferry) = &files.provider {
        sandbox = sandbox.read_only(libferry, LIBFERRY_MOUNT);
    }
    for (variable, dir) in LIBFERRY_SEARCH_PATHS {
        sandbox = sandbox.env(variable, format!("{LIBFERRY_MOUNT}/usr/{dir}"));
    }
    Ok(sandbox)
}

/// Returns a command that runs `argv` in `sandbox`, or an interactive shell if `argv` is empty.
///
/// `sh` starts the program, so that the exit status is the usual 126 or 127 if it cannot be run.
fn command_through_shell(sandbox: &Sandbox, argv: &[OsString]) -> Result<Command> {
    let script = if argv.is_empty() {
        SHELL
    } else {
        r#"exec "$@""#
    };
    let mut command = sandbox.command("/bin/sh")?;
    // "ferry" becomes the shell's `$0`, with which its error messages begin.
    command.args(["-c", script, "ferry"]).args(argv);
    Ok(command)
}

/// Returns the current directory. Fails if it cannot be mounted at the same path among the guests'
/// files.
pub fn working_directory() -> Result<PathBuf> {
    let dir = env::current_dir().context("the current directory is gone")?;
    ensure!(
        !SYSTEM_DIRS.map(Path::new).contains(&dir.as_path()),
        "the current directory, {}, would hide the guests' own files",
        dir.display()
    );
    Ok(dir)
}

/// Returns the command with which `ferry exec` runs `argv` on the host, or `None` if the host has
/// no namespaces to confine it with.
pub fn on_host(
    setup: &Setup,
    choice: &RootChoice<'_>,
    argv: &[OsString],
) -> Result<Option<Command>> {
    let dir = working_directory()?;
    if !has_namespaces(&setup.host_tools()?) {
        return Ok(None);
    }
    // The directory keeps its path, as it does in a guest with `ferry run --share`, because build
    // systems write that path into their output.
    let sandbox = guest_root_sandbox(setup, choice)?
        .writable(&dir, &dir)
        .current_dir(&dir)
        .with_network(&setup.sources)?;
    Ok(Some(command_through_shell(&sandbox, argv)?))
}

/// The options of `ferry toolchain`, which runs a command of the checkout's own build with the
/// checkout at `/src`.
#[derive(Default)]
pub struct BuildCommand<'a> {
    /// Whether to use the compilers and libraries of the guests' root file system, and not the
    /// toolchain's.
    pub in_guest_root: bool,
    /// Debian packages to add to the guests' root file system.
    pub packages: &'a [String],
    /// Whether the command is kept from the network, and from the host's settings for it. On a host
    /// without namespaces, only the settings are withheld.
    pub is_offline: bool,
    /// Read-only mounts, as pairs: a path on the host, and then its mount point.
    pub read_only: &'a [PathBuf],
    /// Writable mounts, as pairs: a path on the host, and then its mount point.
    pub writable: &'a [PathBuf],
    /// The command's working directory in the sandbox. The default is `/src`.
    pub directory: Option<&'a Path>,
    /// The program and its arguments.
    pub words: &'a [OsString],
}

impl BuildCommand<'_> {
    /// Returns a command that enters the sandbox and runs the program there.
    pub fn command(&self, setup: &Setup) -> Result<Command> {
        let mut sandbox = if self.in_guest_root {
            let choice = RootChoice {
                packages: self.packages,
                ..Default::default()
            };
            guest_root_sandbox(setup, &choice)?
        } else {
            toolchain::sandbox_for_cargo(setup)?
        };
        sandbox = sandbox
            .writable(&setup.sources, SOURCES_MOUNT)
            .env("CARGO_TARGET_DIR", format!("{SOURCES_MOUNT}/build/cargo"))
            .current_dir(self.directory.unwrap_or(Path::new(SOURCES_MOUNT)));
        for pair in self.read_only.chunks_exact(2) {
            sandbox = sandbox.read_only(&pair[0], &pair[1]);
        }
        for pair in self.writable.chunks_exact(2) {
            sandbox = sandbox.writable(&pair[0], &pair[1]);
        }
        if !self.is_offline {
            sandbox = sandbox.with_network(&setup.sources)?;
        }
        command_through_shell(&sandbox, self.words)
    }
}

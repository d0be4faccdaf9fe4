// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Commands on the host's own CPUs: `ferry exec` among the guests' files, and the Makefile's in the
//! toolchain.

use crate::{
    guest_files::{GuestFiles, RootChoice},
    sandbox::{Sandbox, has_namespaces},
    setup::Setup,
    toolchain::{self, SOURCES},
};
use anyhow::{Context, Result, ensure};
use ferry_protocol::{PATH, SHELL};
use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

/// The root is read-only, so `libferry` cannot be linked into it as it is in a guest.
const PROVIDER: &str = "/opt/ferry";
const SEARCH_PATHS: [(&str, &str); 4] = [
    ("CPATH", "include"),
    ("LD_LIBRARY_PATH", "lib/x86_64-linux-gnu"),
    ("LIBRARY_PATH", "lib/x86_64-linux-gnu"),
    ("PKG_CONFIG_PATH", "lib/x86_64-linux-gnu/pkgconfig"),
];

fn among_guest_files(setup: &Setup, choice: &RootChoice<'_>) -> Result<Sandbox> {
    let files = GuestFiles::prepare(setup, choice, false)?;
    let mut sandbox = setup
        .sandbox(&files.directory(setup)?)?
        .variable("PATH", PATH);
    if let Some(provider) = &files.provider {
        sandbox = sandbox.read_only(provider, PROVIDER);
    }
    for (name, path) in SEARCH_PATHS {
        sandbox = sandbox.variable(name, format!("{PROVIDER}/usr/{path}"));
    }
    Ok(sandbox)
}

/// The shell gives its usual statuses for a command that cannot be run.
fn through_shell(sandbox: &Sandbox, words: &[OsString]) -> Result<Command> {
    let script = if words.is_empty() {
        SHELL
    } else {
        r#"exec "$@""#
    };
    let mut command = sandbox.command("/bin/sh")?;
    command.args(["-c", script, "ferry"]).args(words);
    Ok(command)
}

/// The current directory, if a command can have it at the same path among the guests' files.
pub fn working_directory() -> Result<PathBuf> {
    let here = std::env::current_dir().context("the current directory is gone")?;
    ensure!(
        !["/", "/etc", "/usr"]
            .map(Path::new)
            .contains(&here.as_path()),
        "the current directory, {}, would hide the guests' own files",
        here.display()
    );
    Ok(here)
}

/// `ferry exec`'s command, or `None` if the host has no namespaces to confine it with.
pub fn on_host(
    setup: &Setup,
    choice: &RootChoice<'_>,
    words: &[OsString],
) -> Result<Option<Command>> {
    let here = working_directory()?;
    if !has_namespaces(&setup.host_tools()?) {
        return Ok(None);
    }
    // The directory keeps its path, as with --share: build systems write it into what they make.
    let sandbox = among_guest_files(setup, choice)?
        .writable(&here, &here)
        .directory(&here);
    through_shell(&sandbox.online(&setup.sources)?, words).map(Some)
}

/// A command of the checkout's own build. It sees the checkout at `/src`.
#[derive(Default)]
pub struct BuildCommand<'a> {
    /// It uses the guests' compilers and libraries, and not the toolchain's.
    pub in_guest_root: bool,
    /// Packages to add to the guests' root.
    pub packages: &'a [String],
    pub is_offline: bool,
    /// Each is a path on the host, and then its place in the sandbox.
    pub read_only: &'a [PathBuf],
    pub writable: &'a [PathBuf],
    pub directory: Option<&'a Path>,
    pub words: &'a [OsString],
}

impl BuildCommand<'_> {
    pub fn command(&self, setup: &Setup) -> Result<Command> {
        let mut sandbox = if self.in_guest_root {
            among_guest_files(
                setup,
                &RootChoice {
                    packages: self.packages,
                    ..Default::default()
                },
            )?
        } else {
            toolchain::with_crates(setup, toolchain::sandbox(setup)?)?
        };
        sandbox = sandbox
            .writable(&setup.sources, SOURCES)
            .variable("CARGO_TARGET_DIR", format!("{SOURCES}/build/cargo"))
            .directory(self.directory.unwrap_or(SOURCES.as_ref()));
        for pair in self.read_only.chunks_exact(2) {
            sandbox = sandbox.read_only(&pair[0], &pair[1]);
        }
        for pair in self.writable.chunks_exact(2) {
            sandbox = sandbox.writable(&pair[0], &pair[1]);
        }
        if !self.is_offline {
            sandbox = sandbox.online(&setup.sources)?;
        }
        through_shell(&sandbox, self.words)
    }
}

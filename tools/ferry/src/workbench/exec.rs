// SPDX-License-Identifier: GPL-2.0

//! `ferry exec`: runs a command among the guests' files, on the host's own kernel and CPUs.

use super::Workbench;
use crate::cli::ExecOptions;
use anyhow::{Context, Result, ensure};
use std::{fs, io, os::unix::process::CommandExt, path::Path, process::Command};

/// The root is read-only, so `libferry` cannot be linked into it as it is in a guest.
const PROVIDER: &str = "/opt/ferry";
const SEARCH_PATHS: [(&str, &str); 4] = [
    ("CPATH", "include"),
    ("LD_LIBRARY_PATH", "lib/x86_64-linux-gnu"),
    ("LIBRARY_PATH", "lib/x86_64-linux-gnu"),
    ("PKG_CONFIG_PATH", "lib/x86_64-linux-gnu/pkgconfig"),
];

/// Shows what `from` holds at `to`, piece by piece along `path`, so that `path` can be made.
fn mount_around(bwrap: &mut Command, from: &Path, to: &Path, path: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to, kind) = (entry.path(), to.join(entry.file_name()), entry.file_type()?);
        if kind.is_symlink() {
            bwrap.arg("--symlink").args([fs::read_link(from)?, to]);
        } else if kind.is_dir() && path.starts_with(&to) {
            mount_around(bwrap, &from, &to, path)?;
        } else {
            bwrap.arg("--ro-bind").args([from, to]);
        }
    }
    Ok(())
}

pub(crate) fn exec(options: &ExecOptions) -> Result<u8> {
    let here = std::env::current_dir().context("the current directory is gone")?;
    ensure!(
        !["/", "/etc", "/usr"].map(Path::new).contains(&here.as_path()),
        "the current directory, {}, would hide the guests' own files",
        here.display()
    );
    let bench = Workbench::find()?;
    let root = bench.root_with(&options.root.packages)?;

    // The directory keeps its path, as with --share: build systems write it into what they make.
    let mut bwrap = bench.script();
    bwrap.args(["enter", "--tmpfs", "/"]);
    mount_around(&mut bwrap, &root, Path::new("/"), &here)?;
    bwrap.args(["--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]);
    for file in ["/etc/hosts", "/etc/resolv.conf"] {
        bwrap.args(["--ro-bind-try", file, file]);
    }
    bwrap.arg("--ro-bind").arg(bench.provider()?).arg(PROVIDER);
    for (name, path) in SEARCH_PATHS {
        bwrap.args(["--setenv", name, &format!("{PROVIDER}/usr/{path}")]);
    }
    bwrap.args(["--unsetenv", "CARGO_HOME", "--unsetenv", "CARGO_TARGET_DIR"]);
    bwrap.arg("--bind").args([&here, &here]).args(["--remount-ro", "/"]);
    // `env` also gives the statuses that a shell would, for a command that cannot be run.
    bwrap.args(["--", "env", "--unset=PWD", "--chdir"]).arg(&here).arg("--").args(&options.command);
    bwrap.args(options.command.is_empty().then_some("bash"));
    Err(bwrap.exec()).context("cannot enter the Debian root")
}

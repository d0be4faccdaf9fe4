// SPDX-License-Identifier: GPL-2.0

//! `ferry gdb`: the Debian root's gdb, attached to the kernel of a running guest.

use super::{KernelTree, Workbench};
use crate::{cli::GdbOptions, run_dir};
use anyhow::{Context, Result, bail, ensure};
use std::{
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

/// Links in a run's directory.
const KERNEL: &str = "kernel";
const MODULES: &str = "modules";

/// Notes in a run's directory where its symbols are.
pub(crate) fn offer(dir: &Path, kernel: &KernelTree<'_>, modules: &Path) -> Result<()> {
    symlink(kernel.path(), dir.join(KERNEL))?;
    Ok(symlink(modules, dir.join(MODULES))?)
}

fn find_run(pid: Option<u32>) -> Result<PathBuf> {
    let mut runs = run_dir::live()?;
    runs.retain(|dir| dir.join(KERNEL).exists() && (pid.is_none() || run_dir::owner(dir) == pid));
    match (runs.as_slice(), pid) {
        ([], None) => bail!("no `ferry run` is running"),
        ([], Some(pid)) => bail!("process {pid} is not a `ferry run` of this user"),
        ([dir], _) => Ok(dir.clone()),
        (several, _) => {
            let pids = several.iter().filter_map(|dir| Some(run_dir::owner(dir)?.to_string()));
            bail!("several are running; give --pid one of: {}", Vec::from_iter(pids).join(" "))
        }
    }
}

pub(crate) fn attach(options: &GdbOptions) -> Result<u8> {
    let (dir, socket) = (find_run(options.pid)?, run_dir::gdb_socket(options.guest));
    ensure!(dir.join(&socket).exists(), "the run has no guest{}", options.guest);
    let (kernel, modules) = (dir.join(KERNEL).read_link()?, dir.join(MODULES).read_link()?);
    let mounts: [[&dyn AsRef<_>; 3]; 3] = [
        [&"--ro-bind", &dir, &"/run/ferry"],
        [&"--ro-bind", &kernel, &"/linux"],
        [&"--ro-bind", &modules, &"/usr/lib/modules"],
    ];
    let mut gdb = Workbench::find()?.enter(mounts.as_flattened(), "gdb");
    gdb.args(["-q", "/linux/vmlinux", "-ex", &format!("target remote /run/ferry/{socket}")]);
    gdb.args(&options.arguments);
    // Ctrl-C is for gdb, which stops the guest with it. It would end the sandbox.
    let mut shielded = Command::new("env");
    shielded.arg("--ignore-signal=INT").arg(gdb.get_program()).args(gdb.get_args());
    Err(shielded.exec()).context("cannot run gdb")
}

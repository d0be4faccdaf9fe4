// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A guest's process 1.
//!
//! Init, the agent and the host's `ferry` command are one static binary.
//! `tools/ferry/src/run/initramfs.rs` copies that binary into the initramfs as `/init`, which the
//! kernel starts.
//!
//! Init mounts the root file system and starts the *agent*, the process that sets the guest up and
//! runs the user's commands.

use crate::{files, marker, mounts};
use anyhow::{Context, Result, bail, ensure};
use ferry_protocol::wire::INITRAMFS_MODULES;
use rustix::{
    process::{Pid, WaitOptions, getpid, wait},
    system::finit_module,
};
use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    process::Command,
};

/// Loads the kernel modules that are needed to mount the root file system.
fn load_initramfs_modules() -> Result<()> {
    for path in files::sorted_entries(INITRAMFS_MODULES)? {
        let module = File::open(&path)?;
        // The module gets no parameters, and the call no flags.
        finit_module(module, c"", 0).with_context(|| format!("cannot load {}", path.display()))?;
        // The file is no longer needed, and in the initramfs it takes up the guest's memory.
        fs::remove_file(path)?;
    }
    Ok(())
}

/// Mounts the root file system, starts the agent, and then reaps orphans. Returns only on failure.
///
/// The agent is a separate process, so that reaping here cannot take the status of a child that
/// the agent is waiting for.
pub fn init() -> Result<u8> {
    ensure!(
        getpid().is_init(),
        "this is only for a guest's first process"
    );
    load_initramfs_modules()?;
    mounts::switch_root()?;
    // This creates the file by which later `ferry` processes know that they are in a guest.
    marker::set()?;

    // The agent is this same binary, run as `ferry agent`. After the switch of root,
    // `/proc/self/exe` still leads to the initramfs's `/init`.
    let agent = Command::new("/proc/self/exe")
        .arg0("ferry")
        .arg("agent")
        .spawn()?;
    let agent_pid = Pid::from_child(&agent);
    loop {
        let exited = wait(WaitOptions::empty())?;
        if exited.is_some_and(|(pid, _status)| pid == agent_pid) {
            bail!("the agent has ended");
        }
    }
}

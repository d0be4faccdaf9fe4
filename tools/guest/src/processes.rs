// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Lists the user's processes to explain a timeout, and kills them between the executions of the
//! command that `--repeat` asks for.

use anyhow::{Result, bail};
use ferry_protocol::wire;
use procfs::process::{ProcState, Process, Stat, all_processes};
use rustix::process::{Pid, Signal, getpid, kill_process};
use std::{
    thread,
    time::{Duration, Instant},
};

const INIT_PID: i32 = 1;
/// The parent of all kernel threads.
const KTHREADD_PID: i32 = 2;

/// The most processes that [`list`] returns.
const MAX_LISTED: usize = 4;
/// A process counts as blocked if it is in uninterruptible sleep both before and after this time.
const BLOCKED_TIME: Duration = Duration::from_millis(200);
/// Shorter than the 60 seconds of `ANSWER_TIMEOUT` in `tools/ferry/src/run/supervisor.rs`, so that
/// the user gets the agent's error, which names the process.
const KILL_TIMEOUT: Duration = Duration::from_secs(50);
const KILL_POLL_INTERVAL: Duration = Duration::from_millis(10);

fn is_uninterruptible(stat: &Stat) -> bool {
    matches!(stat.state(), Ok(ProcState::Waiting))
}

/// Returns whether a process has released everything that it held. A zombie whose other threads are
/// still exiting may still hold files and memory.
fn has_exited(stat: &Stat) -> bool {
    matches!(stat.state(), Ok(ProcState::Zombie)) && stat.num_threads <= 1
}

/// Returns the live processes, except for init, this process (Ferry's agent) and the kernel's
/// threads.
///
/// Only `/proc/PID/stat` is read. Reading `cmdline` would block on a process that is stuck while it
/// holds its `mmap_lock`.
fn user_processes() -> Vec<Stat> {
    let Ok(processes) = all_processes() else {
        return Vec::new();
    };
    let system_pids = [INIT_PID, KTHREADD_PID, getpid().as_raw_nonzero().get()];
    processes
        .flatten()
        .filter(|process| !system_pids.contains(&process.pid))
        .filter_map(|process| process.stat().ok())
        .filter(|stat| stat.ppid != KTHREADD_PID && !has_exited(stat))
        .collect()
}

fn is_still_uninterruptible(pid: i32) -> bool {
    let stat = Process::new(pid).and_then(|process| process.stat());
    stat.is_ok_and(|stat| is_uninterruptible(&stat))
}

/// Returns a few processes that may explain a timeout: first those that are blocked in the kernel,
/// and then those that have no children. A parent is usually just waiting for its child.
pub(crate) fn list() -> Vec<wire::Process> {
    let processes = user_processes();
    if processes.iter().any(is_uninterruptible) {
        thread::sleep(BLOCKED_TIME);
    }
    let mut listed = Vec::new();
    for stat in &processes {
        let has_children = processes.iter().any(|other| other.ppid == stat.pid);
        if is_uninterruptible(stat) || !has_children {
            listed.push(wire::Process {
                command: stat.comm.clone(),
                is_blocked: is_uninterruptible(stat) && is_still_uninterruptible(stat.pid),
            });
        }
    }
    listed.sort_by_key(|process| !process.is_blocked);
    listed.truncate(MAX_LISTED);
    listed
}

/// Kills the user's processes, and returns once they have released their sockets and RDMA objects.
pub(crate) fn kill_all() -> Result<()> {
    let start = Instant::now();
    loop {
        let remaining = user_processes();
        let Some(first) = remaining.first() else {
            return Ok(());
        };
        if start.elapsed() > KILL_TIMEOUT {
            bail!("{} cannot be killed", first.comm);
        }
        for pid in remaining.iter().filter_map(|stat| Pid::from_raw(stat.pid)) {
            let _ = kill_process(pid, Signal::KILL);
        }
        thread::sleep(KILL_POLL_INTERVAL);
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The user's processes in a guest.

use anyhow::{Result, bail};
use ferry_protocol::wire::Process;
use rustix::process::{Pid, Signal, kill_process};
use std::{
    fs, thread,
    time::{Duration, Instant},
};

/// The parent of the kernel's threads.
const KTHREADD: i32 = 2;
const MOST_LISTED: usize = 4;
const KILL_TIMEOUT: Duration = Duration::from_secs(50);
/// A process counts as blocked if it is at both ends of this time.
const BLOCKED_TIME: Duration = Duration::from_millis(200);

struct Status {
    pid: i32,
    parent: i32,
    state: char,
    threads: usize,
}

fn status(pid: i32) -> Option<Status> {
    let text = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let fields = Vec::from_iter(text.rsplit_once(") ")?.1.split(' '));
    let (state, parent) = (
        fields.first()?.chars().next()?,
        fields.get(1)?.parse().ok()?,
    );
    Some(Status {
        pid,
        parent,
        state,
        threads: fields.get(17)?.parse().ok()?,
    })
}

/// All that still hold anything, but for init, the agent and the kernel's threads.
fn all() -> Vec<Status> {
    let names = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let others = pids.filter(|&pid| pid > KTHREADD && pid != std::process::id() as i32);
    let is_alive = |it: &Status| it.state != 'Z' || it.threads > 1;
    others
        .filter_map(status)
        .filter(|it| it.parent != KTHREADD && is_alive(it))
        .collect()
}

fn command(pid: i32) -> String {
    // Unlike its command line, a process's name can be read while it holds the lock of its memory.
    let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    String::from_utf8_lossy(&name).trim_end().into()
}

/// A few of those that have no children, the blocked ones first.
pub(super) fn list() -> Vec<Process> {
    let all = all();
    let is_leaf = |it: &&Status| it.state == 'D' || all.iter().all(|other| other.parent != it.pid);
    if all.iter().any(|it| it.state == 'D') {
        thread::sleep(BLOCKED_TIME);
    }
    let describe = |it: &Status| Process {
        command: command(it.pid),
        is_blocked: it.state == 'D' && status(it.pid).is_some_and(|now| now.state == 'D'),
    };
    let mut found = Vec::from_iter(all.iter().filter(is_leaf).map(describe));
    found.sort_by_key(|process| !process.is_blocked);
    found.truncate(MOST_LISTED);
    found
}

/// Returns once they have let go of their ports and their RDMA objects.
pub(super) fn kill_all() -> Result<()> {
    let start = Instant::now();
    loop {
        let left = all();
        let Some(first) = left.first() else {
            return Ok(());
        };
        if start.elapsed() > KILL_TIMEOUT {
            bail!("{} cannot be killed", command(first.pid));
        }
        for pid in left.iter().filter_map(|it| Pid::from_raw(it.pid)) {
            let _ = kill_process(pid, Signal::KILL);
        }
        thread::sleep(Duration::from_millis(10));
    }
}

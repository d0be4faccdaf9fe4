// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A child process together with everything that it starts.

use super::supervisor::ProcessEnd;
use rustix::{
    io::retry_on_intr,
    process::{
        Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, kill_process_group,
        set_child_subreaper, waitid, waitpgid,
    },
};
use std::{
    io,
    os::unix::process::CommandExt,
    process::{Child, Command},
};

/// A process group that a child leads. The terminal's Ctrl-C does not reach it.
///
/// Dropping the group kills all of its members, and returns once they are gone.
pub(super) struct ProcessGroup {
    leader: Pid,
}

impl ProcessGroup {
    /// Starts `command` in a new group. The `Child` is only for taking its streams, since dropping
    /// the `ProcessGroup` reaps the process.
    pub(super) fn spawn(command: &mut Command) -> io::Result<(Self, Child)> {
        // Orphaned members then become this process's children, so that it can wait for them.
        set_child_subreaper(Some(getpid()))?;
        // With 0, the child's own pid becomes the group's id.
        let child = command.process_group(0).spawn()?;
        Ok((Self::led_by(&child), child))
    }

    /// Takes charge of a child that was started in a new process group.
    pub(super) fn led_by(child: &Child) -> Self {
        let leader = Pid::from_child(child);
        Self { leader }
    }

    pub(super) fn signal(&self, signal: Signal) {
        let _ = kill_process_group(self.leader, signal);
    }

    pub(super) fn waiter(&self) -> Waiter {
        Waiter(self.leader)
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        loop {
            let reaped = retry_on_intr(|| waitpgid(self.leader, WaitOptions::empty()));
            if reaped.is_err() {
                // No member is left.
                break;
            }
        }
    }
}

/// Lets another thread wait for a group's leader to exit.
pub(super) struct Waiter(Pid);

impl Waiter {
    /// Blocks until the leader has exited. The leader is not reaped, so the group's id cannot be
    /// reused before the [`ProcessGroup`] is dropped.
    pub(super) fn wait(&self) -> ProcessEnd {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let Ok(Some(status)) = retry_on_intr(|| waitid(WaitId::Pid(self.0), options)) else {
            // The group has been dropped meanwhile, and nobody needs the result. Signal 0 is only a
            // placeholder.
            return ProcessEnd::Signal(0);
        };
        match status.exit_status() {
            Some(0) => ProcessEnd::Clean,
            Some(code) => ProcessEnd::Status(code),
            None => ProcessEnd::Signal(status.terminating_signal().unwrap_or(0)),
        }
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A child, and all that it starts.

use super::supervisor::End;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, kill_process_group,
    set_child_subreaper, waitid, waitpgid,
};
use std::{
    io,
    os::unix::process::CommandExt,
    process::{Child, Command},
};

/// A process group, which Ctrl-C does not reach. It is killed on drop, at whatever stage of its
/// start it is, and is gone once that returns.
pub(super) struct Group(Pid);

impl Group {
    /// The child is for its streams. The group waits for it.
    pub(super) fn spawn(command: &mut Command) -> io::Result<(Self, Child)> {
        // Members whose parents die first become this process's children.
        set_child_subreaper(Some(getpid()))?;
        let child = command.process_group(0).spawn()?;
        Ok((Self::led_by(&child), child))
    }

    /// For a child that has been started in a process group of its own.
    pub(super) fn led_by(child: &Child) -> Self {
        Self(Pid::from_child(child))
    }

    pub(super) fn signal(&self, signal: Signal) {
        let _ = kill_process_group(self.0, signal);
    }

    /// A function that waits for the child's end. It reaps nothing, so the group's id stays taken.
    pub(super) fn waiter(&self) -> impl Fn() -> End + Clone + use<> {
        let (pid, options) = (self.0, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        move || {
            let found = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options));
            let found = found.ok().flatten();
            match found.as_ref().and_then(|it| it.exit_status()) {
                Some(0) => End::Clean,
                Some(status) => End::Status(status),
                None => End::Signal(found.and_then(|it| it.terminating_signal()).unwrap_or(0)),
            }
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        while rustix::io::retry_on_intr(|| waitpgid(self.0, WaitOptions::empty())).is_ok() {}
    }
}

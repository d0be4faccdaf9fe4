// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Looks at, signals and talks to the processes that a test has started.

use super::outcome::Run;
use procfs::process::{Process, Status};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use std::{
    io::{Read, Write},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Waits until `condition` holds. Returns false if it does not within `limit`.
#[must_use]
pub(crate) fn wait_until(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() >= limit {
            return false;
        }
        thread::sleep(POLL_INTERVAL);
    }
    true
}

/// The directory in which each `ferry run` of this user has a directory named `PID-SUFFIX`.
pub(crate) fn runs_dir() -> PathBuf {
    format!("/tmp/ferry-{}", geteuid().as_raw()).into()
}

/// Starts a program, and waits for the first line of its output, which is returned with its
/// newline.
pub(crate) fn start_and_read_line(command: &mut Command) -> (Child, String) {
    let mut child = command.stdout(Stdio::piped()).start();
    let stdout = child.stdout.as_mut().expect("standard output is piped");
    let mut line = Vec::new();
    // This reads a byte at a time, since a buffered reader would take later lines away from the
    // caller.
    while line.last() != Some(&b'\n') {
        let mut byte = [0];
        let count = stdout.read(&mut byte).expect("cannot read from a child");
        if count == 0 {
            break;
        }
        line.extend(byte);
    }
    (child, String::from_utf8_lossy(&line).into_owned())
}

/// Writes `text` to a child's standard input, and then closes that input.
pub(crate) fn finish_input(child: &mut Child, text: &str) {
    let mut stdin = child.stdin.take().expect("standard input is piped");
    stdin
        .write_all(text.as_bytes())
        .expect("cannot write to a child");
}

/// Closes a child's standard input, and waits for the child, which must exit with status 0.
#[track_caller]
pub(crate) fn expect_success(child: &mut Child) {
    // `wait` closes the input first.
    let status = child.wait().expect("cannot wait for a child");
    assert!(status.success(), "the child has ended with {status}");
}

/// A process by its id. Once it is gone, `open` and `signal` panic, and the other queries return
/// `None`, false or nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProcessId(pub(crate) i32);

impl ProcessId {
    pub(crate) fn of(child: &Child) -> Self {
        Self(Pid::from_child(child).as_raw_nonzero().get())
    }

    /// The process's directory in `/proc`.
    #[track_caller]
    pub(crate) fn open(self) -> Process {
        Process::new(self.0).expect("the process has ended")
    }

    pub(crate) fn status(self) -> Option<Status> {
        Process::new(self.0).ok()?.status().ok()
    }

    /// The state's letter, as `ps` shows it.
    fn state(self) -> Option<char> {
        let stat = Process::new(self.0).ok()?.stat().ok()?;
        Some(stat.state)
    }

    /// Whether the process exists, and is not a zombie.
    pub(crate) fn is_alive(self) -> bool {
        self.state().is_some_and(|state| state != 'Z')
    }

    pub(crate) fn is_stopped(self) -> bool {
        self.state() == Some('T')
    }

    /// The words of the command line.
    pub(crate) fn argv(self) -> Vec<String> {
        let words = Process::new(self.0).and_then(|process| process.cmdline());
        words.unwrap_or_default()
    }

    /// The children of the process, their children, and so on. Each comes after its descendants.
    pub(crate) fn descendants(self) -> Vec<Self> {
        let mut descendants = Vec::new();
        let Ok(threads) = Process::new(self.0).and_then(|process| process.tasks()) else {
            return descendants;
        };
        for thread in threads.flatten() {
            for pid in thread.children().unwrap_or_default() {
                let child = Self(pid as i32);
                descendants.extend(child.descendants());
                descendants.push(child);
            }
        }
        descendants
    }

    /// The first descendant that has `text` in a word of its command line.
    #[track_caller]
    pub(crate) fn descendant_running(self, text: &str) -> Self {
        let has_text = |process: &Self| process.argv().iter().any(|word| word.contains(text));
        match self.descendants().into_iter().find(has_text) {
            Some(process) => process,
            None => panic!("no descendant of {self:?} runs {text}"),
        }
    }

    #[track_caller]
    pub(crate) fn signal(self, signal: Signal) {
        let pid = Pid::from_raw(self.0).expect("a process's id is not 0");
        kill_process(pid, signal).expect("cannot signal a process");
    }
}

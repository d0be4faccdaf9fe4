// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs `build/ferry` and other programs for tests.

use std::{
    fmt, fs,
    path::Path,
    process::{Command, Output, Stdio},
};
use tempfile::TempDir;

/// Seconds. Far beyond what a test needs, so that only a hang reaches it.
const TIMEOUT: &str = "900";

pub(crate) struct Outcome {
    /// `None` if a signal ended the program.
    pub(crate) status: Option<i32>,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "status {:?}\n{}{}", self.status, self.out, self.err)
    }
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            status: output.status.code(),
            out: text(&output.stdout),
            err: text(&output.stderr),
        }
    }
}

impl Outcome {
    #[track_caller]
    pub(crate) fn expect_status(self, status: i32) -> Self {
        assert!(
            self.status == Some(status),
            "expected status {status}, got {self}"
        );
        self
    }

    #[track_caller]
    pub(crate) fn expect_err(self, text: &str) -> Self {
        assert!(
            self.err.contains(text),
            "expected {text:?} on standard error, got {self}"
        );
        self
    }
}

pub(crate) fn outcome(command: &mut Command) -> Outcome {
    // A test's make must behave as a user's does, and not as a part of the one that runs the tests.
    for name in ["MAKEFLAGS", "MAKELEVEL", "MFLAGS"] {
        command.env_remove(name);
    }
    command
        .output()
        .unwrap_or_else(|why| panic!("cannot run {command:?}: {why}"))
        .into()
}

/// `ferry` with arguments that hold no spaces.
pub(crate) fn ferry(arguments: &str) -> Command {
    let mut command = Command::new("build/ferry");
    command
        .args(arguments.split_whitespace())
        .stdin(Stdio::null());
    command
}

/// `ferry run` up to the `--`, with a timeout unless `options` have one. Doorbells have the mode that
/// users get, unless `options` or the variable `DOORBELL` name another.
pub(crate) fn run(options: &str) -> Command {
    let mut command = ferry("run");
    if !options.contains("--timeout") {
        command.args(["--timeout", TIMEOUT]);
    }
    let has_doorbells = !options
        .split(' ')
        .any(|word| ["rxe", "siw"].contains(&word));
    if let Ok(mode) = std::env::var("DOORBELL") {
        if has_doorbells && !options.contains("--doorbell") {
            command.args(["--doorbell", &mode]);
        }
    }
    command.args(options.split_whitespace()).arg("--");
    command
}

/// Runs a shell script in the guests.
pub(crate) fn script(options: &str, script: &str) -> Outcome {
    outcome(run(options).args(["bash", "-c", script]))
}

/// Runs a shell script in the checkout, with `$dir` set. It must succeed.
#[track_caller]
pub(crate) fn shell(dir: &Path, script: &str) -> Outcome {
    let mut command = Command::new("timeout");
    let script = format!("trap 'echo \"this failed: $BASH_COMMAND\" >&2' ERR\n{script}");
    command
        .args(["900", "bash", "-euc", &script])
        .env("dir", dir);
    // Under sudo, `make install` builds nothing.
    command.env_remove("SUDO_USER");
    outcome(&mut command).expect_status(0)
}

pub(crate) fn scratch() -> TempDir {
    TempDir::with_prefix("ferry test ").expect("cannot make a directory")
}

/// The processes below `pid`.
pub(crate) fn descendants(pid: u32) -> Vec<u32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten();
    let lists: String = tasks
        .filter_map(|task| fs::read_to_string(task.path().join("children")).ok())
        .collect();
    let children = lists
        .split_whitespace()
        .filter_map(|child| child.parse().ok());
    children
        .flat_map(|child| descendants(child).into_iter().chain([child]))
        .collect()
}

/// What `act` gives under our driver and under the C driver, which run side by side.
pub(crate) fn under_both<T: Send>(act: impl Fn(&str) -> T + Sync) -> [T; 2] {
    std::thread::scope(|scope| {
        let threads = ["ferry", "efa"].map(|driver| scope.spawn(|| act(driver)));
        threads.map(|thread| {
            thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}

pub(crate) fn is_running(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

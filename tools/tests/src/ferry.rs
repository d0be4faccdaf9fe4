// SPDX-License-Identifier: GPL-2.0

//! Runs `build/ferry` and other programs for tests.

use std::{
    fmt,
    process::{Command, Stdio},
};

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

impl Outcome {
    #[track_caller]
    pub(crate) fn expect_status(self, status: i32) -> Self {
        assert!(self.status == Some(status), "expected status {status}, got {self}");
        self
    }

    #[track_caller]
    pub(crate) fn expect_err(self, text: &str) -> Self {
        assert!(self.err.contains(text), "expected {text:?} on standard error, got {self}");
        self
    }
}

pub(crate) fn outcome(command: &mut Command) -> Outcome {
    // A test's make must behave as a user's does, and not as a part of the one that runs the tests.
    for name in ["MAKEFLAGS", "MAKELEVEL", "MFLAGS"] {
        command.env_remove(name);
    }
    let output = command.output().unwrap_or_else(|why| panic!("cannot run {command:?}: {why}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Outcome { status: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
}

/// `ferry` with arguments that hold no spaces.
pub(crate) fn ferry(arguments: &str) -> Command {
    let mut command = Command::new("build/ferry");
    command.args(arguments.split_whitespace()).stdin(Stdio::null());
    command
}

/// `ferry run` up to the `--`. Unless `options` say otherwise it has a timeout, and the doorbell mode
/// that `DOORBELL` names: with `auto`, what is tested would depend on the host.
pub(crate) fn run(options: &str) -> Command {
    let unless = |word: &str, value: &str| match options.contains(word) {
        true => String::new(),
        false => format!("{word} {value}"),
    };
    let mode = std::env::var("DOORBELL").unwrap_or("trap".into());
    let software = ["--device rxe", "--device siw"].iter().any(|word| options.contains(word));
    let doorbell = if software { String::new() } else { unless("--doorbell", &mode) };
    ferry(&format!("run {} {doorbell} {options} --", unless("--timeout", TIMEOUT)))
}

/// Runs a shell script in the guests.
pub(crate) fn script(options: &str, script: &str) -> Outcome {
    outcome(run(options).args(["bash", "-c", script]))
}

/// What `act` gives under our driver and under the C driver, which run side by side.
pub(crate) fn under_both<T: Send>(act: impl Fn(&str) -> T + Sync) -> [T; 2] {
    std::thread::scope(|scope| {
        let threads = ["ferry", "efa"].map(|driver| scope.spawn(|| act(driver)));
        threads.map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

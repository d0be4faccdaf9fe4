// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs the tests' shell code, which is kept in `tools/tests/steps` for shellcheck to see.

use super::{
    ferry::ferry_run,
    outcome::{Outcome, Run},
};
use std::{fs, path::Path, process::Command};
use tempfile::TempDir;

/// The limit for shell code on the host. It is far beyond what any needs, so that only a hang
/// reaches it.
const TIMEOUT_SECONDS: &str = "900";

/// A temporary directory. Its name has spaces, to find the code that forgets to quote a path.
pub(crate) fn scratch() -> TempDir {
    TempDir::with_prefix("ferry test ").expect("cannot make a directory")
}

/// The text of a file that must exist.
#[track_caller]
pub(crate) fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    match fs::read_to_string(path) {
        Ok(text) => text,
        Err(error) => panic!("cannot read {}: {error}", path.display()),
    }
}

/// The text of a file in `tools/tests/steps`, to be passed to `sh -c`, `python3 -c` or the like.
#[track_caller]
pub(crate) fn source_of(file: &str) -> String {
    read(Path::new("tools/tests/steps").join(file))
}

/// `timeout`, for a command that is to run on the host.
fn with_timeout() -> Command {
    let mut command = Command::new("timeout");
    command.arg(TIMEOUT_SECONDS);
    // With `SUDO_USER` set, `make install` would assume that it runs under sudo, and build nothing.
    command.env_remove("SUDO_USER");
    command
}

/// Has bash run a short command line in the checkout. The command must succeed.
#[track_caller]
pub(crate) fn on_host(command_line: &str) -> Outcome {
    with_timeout()
        .args(["bash", "-euc", command_line])
        .succeed()
}

/// A file of bash functions in `tools/tests/steps`. Each function is a *step* of a test.
///
/// A step runs after `tools/tests/steps/prelude.sh`, which makes the first command that fails end
/// the step.
pub(crate) struct Steps(pub(crate) &'static str);

impl Steps {
    /// A script for `bash -c` that calls the function which its first argument names.
    pub(crate) fn code(&self) -> String {
        format!("{}{}\"$@\"", source_of("prelude.sh"), source_of(self.0))
    }

    /// The words of a command that calls `function` with the words that follow them.
    ///
    /// The code is passed as text, so the command also works where the checkout is out of sight: in
    /// a guest that does not mount it, or in a sandbox.
    pub(crate) fn argv(&self, function: &str) -> [String; 5] {
        // The file's name becomes `$0`, which bash shows in its errors.
        ["bash", "-c", &self.code(), self.0, function].map(String::from)
    }

    /// A command that calls `function` on the host, in the checkout.
    pub(crate) fn command(&self, function: &str) -> Command {
        let mut command = with_timeout();
        command.args(self.argv(function));
        command
    }

    /// Like [`Self::command`], with `$SCRATCH` naming `dir`.
    pub(crate) fn command_with(&self, dir: &impl AsRef<Path>, function: &str) -> Command {
        let mut command = self.command(function);
        command.env("SCRATCH", dir.as_ref());
        command
    }

    /// Calls `function` on the host, with `$SCRATCH` naming `dir`. The step must succeed.
    #[track_caller]
    pub(crate) fn run_with(&self, dir: &impl AsRef<Path>, function: &str) -> Outcome {
        self.command_with(dir, function).succeed()
    }

    /// Calls `function` on the host, with `$SCRATCH` naming a new directory. The step must succeed.
    #[track_caller]
    pub(crate) fn run(&self, function: &str) -> Outcome {
        self.run_with(&scratch(), function)
    }

    /// A `ferry run` with `options` that calls `function` in each guest.
    pub(crate) fn in_guests(&self, options: &str, function: &str) -> Command {
        let mut command = ferry_run(options);
        command.args(self.argv(function));
        command
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs a program to its end, and checks its exit status and output.

use super::exit;
use std::{
    fmt,
    process::{Child, Command, Output},
};

/// How a program has ended, and what it has printed.
///
/// Each `expect_` method panics, and shows the whole outcome, unless its condition holds.
pub(crate) struct Outcome {
    /// `None` if a signal ended the program.
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "status {:?}\n{}{}",
            self.status, self.stdout, self.stderr
        )
    }
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

impl Outcome {
    /// Waits for a child, and collects the streams that are piped.
    pub(crate) fn of_child(child: Child) -> Self {
        child
            .wait_with_output()
            .expect("cannot wait for a child")
            .into()
    }

    pub(crate) fn stdout_lines(&self) -> Vec<&str> {
        self.stdout.lines().collect()
    }

    #[track_caller]
    pub(crate) fn expect_status(self, status: i32) -> Self {
        assert!(
            self.status == Some(status),
            "expected status {status}, got {self}"
        );
        self
    }

    /// Standard output contains `text`.
    #[track_caller]
    pub(crate) fn expect_stdout(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text),
            "expected {text:?} on standard output, got {self}"
        );
        self
    }

    /// Standard output contains `text` exactly `count` times.
    #[track_caller]
    pub(crate) fn expect_stdout_count(self, text: &str, count: usize) -> Self {
        assert!(
            self.stdout.matches(text).count() == count,
            "expected {text:?} {count} times on standard output, got {self}"
        );
        self
    }

    /// Standard output is `text` and nothing else.
    #[track_caller]
    pub(crate) fn expect_exact_stdout(self, text: &str) -> Self {
        assert!(
            self.stdout == text,
            "expected exactly {text:?} on standard output, got {self}"
        );
        self
    }

    /// Standard error contains `text`.
    #[track_caller]
    pub(crate) fn expect_stderr(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text),
            "expected {text:?} on standard error, got {self}"
        );
        self
    }

    /// Standard error contains `text` exactly `count` times.
    #[track_caller]
    pub(crate) fn expect_stderr_count(self, text: &str, count: usize) -> Self {
        assert!(
            self.stderr.matches(text).count() == count,
            "expected {text:?} {count} times on standard error, got {self}"
        );
        self
    }

    /// Standard error does not contain `text`.
    #[track_caller]
    pub(crate) fn expect_no_stderr(self, text: &str) -> Self {
        self.expect_stderr_count(text, 0)
    }

    /// `ferry` itself has failed, with status 125 and a single line that contains all `texts`.
    #[track_caller]
    pub(crate) fn expect_one_error_line(self, texts: &[&str]) -> Self {
        let mut outcome = self.expect_status(exit::FAILED);
        for text in texts {
            outcome = outcome.expect_stderr(text);
        }
        outcome.expect_stderr_count("\n", 1)
    }

    /// The program has failed with a single `ferry: ` line that contains all `texts`. The lines
    /// that make adds do not count.
    #[track_caller]
    pub(crate) fn expect_refusal(self, texts: &[&str]) -> Self {
        let has_failed = self.status.is_some_and(|status| status != 0);
        assert!(has_failed, "expected a failure, got {self}");
        let mut lines: Vec<&str> = self.stderr.lines().collect();
        lines.retain(|line| !line.starts_with("make: "));
        let [line] = lines[..] else {
            panic!("expected one line, got {self}")
        };
        assert!(
            line.starts_with("ferry: "),
            "the line is not Ferry's: {line}"
        );
        for text in texts {
            assert!(line.contains(text), "no {text:?} in: {line}");
        }
        self
    }
}

/// Ways to run a [`Command`] that panic if it cannot be started.
pub(crate) trait Run {
    /// Runs the command to its end.
    fn outcome(&mut self) -> Outcome;

    /// Runs the command to its end. It must exit with status 0.
    #[track_caller]
    fn succeed(&mut self) -> Outcome {
        self.outcome().expect_status(0)
    }

    /// Starts the command, and does not wait for it.
    fn start(&mut self) -> Child;
}

impl Run for Command {
    fn outcome(&mut self) -> Outcome {
        // A test's make must behave as a user's does, and not as a part of the make that runs the
        // tests.
        for name in ["MAKEFLAGS", "MAKELEVEL", "MFLAGS"] {
            self.env_remove(name);
        }
        match self.output() {
            Ok(output) => output.into(),
            Err(error) => panic!("cannot run {self:?}: {error}"),
        }
    }

    fn start(&mut self) -> Child {
        match self.spawn() {
            Ok(child) => child,
            Err(error) => panic!("cannot start {self:?}: {error}"),
        }
    }
}

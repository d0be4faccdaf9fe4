// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs a command under `--check`, and reads the parts of its JSON report that the tests look at.
//!
//! `--check` makes Ferry look for mistakes in a program's use of verbs. What it reports of a
//! mistake is a *finding*.

use crate::support::{Outcome, Run, ferry, read, scratch};
use serde::Deserialize;

/// The status of a run or a round whose command has succeeded, but that has findings.
pub(super) const STATUS_FINDINGS: i32 = 123;
/// What each finding starts with on standard error.
pub(super) const FINDING_PREFIX: &str = "ferry: check: ";

#[derive(Debug, Deserialize)]
pub(super) struct Report {
    pub(super) rounds: Vec<Round>,
    pub(super) findings: Vec<Finding>,
}

/// One execution of the guests' command under `--repeat`. Each round has the next seed.
#[derive(Debug, Deserialize)]
pub(super) struct Round {
    /// The round's exit status.
    pub(super) status: Option<i32>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Finding {
    pub(super) kind: String,
    /// The seed of the round in which the mistake was first seen.
    pub(super) seed: usize,
    /// How often the mistake was seen. `count` and `callers` are absent if the finding is a report
    /// from a guest's kernel.
    #[serde(default)]
    pub(super) count: usize,
    #[serde(default)]
    pub(super) callers: Vec<Caller>,
}

/// A call of a verb that has a part in a finding.
#[derive(Debug, Deserialize)]
pub(super) struct Caller {
    pub(super) process: String,
    pub(super) function: Option<String>,
    pub(super) wr_id: Option<u64>,
}

/// Runs `argv` with `ferry run --check --share . OPTIONS`.
pub(super) fn run_checked(
    options: &[&str],
    argv: impl IntoIterator<Item = String>,
) -> (Outcome, Report) {
    let dir = scratch();
    let path = dir.path().join("report.json");
    let outcome = ferry("run --timeout 1h --check --share .")
        .args(options)
        .arg("--report")
        .arg(&path)
        .arg("--")
        .args(argv)
        .outcome();
    assert!(path.exists(), "there is no report: {outcome}");
    let report = serde_json::from_str(&read(path)).expect("the report has another form");
    (outcome, report)
}

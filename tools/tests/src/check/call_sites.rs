// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The checker (`ferry run --check`) reports a program's mistakes in using verbs as *findings*. It
//! merges the occurrences of one mistake, drops suppressed findings, and keeps only so many
//! records. None of that may hide a mistake at another call site, or move a finding to another
//! round.
//!
//! A *round* is one execution of the guests' command under `--repeat`, and has its own seed.

use super::report::{FINDING_PREFIX, Finding, STATUS_FINDINGS, run_checked};
use crate::support::{scratch, source_of};
use std::fs;

/// What a round runs, and the findings that it must have after suppression.
struct Round {
    /// The name of a program (a *tool*) in `tools/tests/verbs/check_findings.c`.
    tool: &'static str,
    /// The kind of each finding, or empty if there is none.
    kind: &'static str,
    /// How many findings there must be.
    findings: usize,
}

const fn round(tool: &'static str, kind: &'static str, findings: usize) -> Round {
    Round {
        tool,
        kind,
        findings,
    }
}

/// The arguments of `round` are the program, the kind of its findings, and their number. The round
/// with seed N runs entry N.
const ROUNDS: &[Round] = &[
    round("amid_known", "lost-message", 1),
    round("two_processes", "lost-message", 1),
    round("many_places", "lost-message", 300),
    round("many_stale_places", "stale-region", 100),
    round("two_stale_regions", "stale-region", 1),
    round("two_users", "region-in-use", 1),
    round("refused_deregistration", "stale-region", 1),
    round("old_region", "stale-region", 1),
    round("old_receive", "region-in-use", 1),
    round("no_journal", "lost-message", 2),
    round("ends", "", 0),
    // This tool leaves a process behind, which is killed at the end of its round. The tool's second
    // round shows that the kill causes no finding there.
    round("lingers", "", 0),
    round("lingers", "", 0),
];

/// Runs `ROUNDS` on `device`. Each round must have exactly its own findings.
pub(super) fn are_kept_apart(device: &str) {
    let dir = scratch();
    let suppressions = dir.path().join("known");
    // This suppresses every kind of finding in functions and processes named `known...`.
    fs::write(&suppressions, "*:^known\n").expect("cannot write");
    let suppressions = suppressions.to_str().expect("a path is not text");
    let repeat = ROUNDS.len().to_string();
    let options = [
        "--device",
        device,
        "--seed",
        "0",
        "--repeat",
        &repeat,
        "--suppress",
        suppressions,
    ];
    let mut argv = vec![
        "sh".into(),
        "-c".into(),
        source_of("run_tool_by_seed.sh"),
        "sh".into(),
    ];
    argv.extend(ROUNDS.iter().map(|round| round.tool.to_owned()));

    let (outcome, report) = run_checked(&options, argv);
    assert_eq!(report.rounds.len(), ROUNDS.len(), "{outcome}");
    let mut failures = Vec::new();
    for (seed, expected) in ROUNDS.iter().enumerate() {
        let findings: Vec<&Finding> = report
            .findings
            .iter()
            .filter(|finding| finding.seed == seed)
            .collect();
        let are_right = findings
            .iter()
            .all(|finding| finding.kind == expected.kind && finding.count == 1);
        let status = report.rounds[seed].status;
        let expected_status = if expected.findings == 0 {
            0
        } else {
            STATUS_FINDINGS
        };
        if findings.len() != expected.findings || !are_right || status != Some(expected_status) {
            failures.push(format!(
                "{}: status {status:?} and {} findings, of which the first is {:?}",
                expected.tool,
                findings.len(),
                findings.first()
            ));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));

    let total = ROUNDS.iter().map(|round| round.findings).sum();
    outcome.expect_stderr_count(FINDING_PREFIX, total);
}

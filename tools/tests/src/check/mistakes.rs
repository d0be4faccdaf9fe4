// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs each *variant* of `tools/tests/verbs/mistakes.c` under `--check`. A variant is a short
//! program that either makes one mistake, or is the corrected form of one that does. A round's seed
//! picks one.
//!
//! The *checker*, `ferry run --check`, reports a program's mistakes in using verbs as *findings*. A
//! *round* is one execution of the guests' command under `--repeat`, and has its own seed.

use super::report::{Caller, Finding, STATUS_FINDINGS, run_checked};
use crate::support::source_of;
use std::collections::BTreeMap;

/// The functions of `tools/tests/verbs/post_poll.c` that post WRs.
const POSTING_FUNCTIONS: [&str; 4] = ["post_wr", "add_wr", "start_wr", "try_post_recv"];
/// The `wr_id` that a variant gives to its wrong WR.
const WRONG_WR_ID: u64 = 0xbad;
/// A mistake may go unnoticed once in this many runs. The allowance is rounded up, so one miss is
/// allowed even in two runs.
const RUNS_PER_ALLOWED_MISS: usize = 20;

/// How many variants `tools/tests/verbs/mistakes.c` has for the device.
fn variant_count(device: &str) -> usize {
    match device {
        "efa" => 66,
        // The RoCE device.
        _ => 100,
    }
}

/// What a variant expects of the checker. The variant prints `NAME KIND WR_ID`, with 0 for no
/// `wr_id`.
struct Expectation<'a> {
    /// The kind of finding, or `none` for a correct program.
    kind: &'a str,
    /// Whether the finding must name the wrong WR and the function that has posted it.
    names_the_wr: bool,
    /// The name under which `tools/tests/steps/run_mistake.sh` runs the variant.
    process: String,
}

impl<'a> Expectation<'a> {
    fn parse(line: &'a str, variant: usize) -> Option<Self> {
        let words: Vec<&str> = line.split(' ').collect();
        let [_name, kind, wr_id] = words[..] else {
            return None;
        };
        Some(Self {
            kind,
            names_the_wr: wr_id != "0",
            process: format!("verbs{variant}"),
        })
    }

    /// Whether `caller` is in the variant's process and, if a WR must be named, has posted that WR.
    fn is_the_culprit(&self, caller: &Caller) -> bool {
        if caller.process != self.process {
            return false;
        }
        let function = caller.function.as_deref().unwrap_or_default();
        let is_wrong_wr =
            POSTING_FUNCTIONS.contains(&function) && caller.wr_id == Some(WRONG_WR_ID);
        is_wrong_wr || !self.names_the_wr
    }

    /// Whether a variant's findings are all of the right kind, and one names the culprit.
    fn is_met_by(&self, findings: &[&Finding]) -> bool {
        let have_the_kind = findings.iter().all(|finding| finding.kind == self.kind);
        let mut callers = findings.iter().flat_map(|finding| &finding.callers);
        have_the_kind && callers.any(|caller| self.is_the_culprit(caller))
    }
}

/// Runs each variant `runs` times. Each mistake must be found, but for the misses that
/// `RUNS_PER_ALLOWED_MISS` allows, and nothing in a correct program.
pub(super) fn are_found(device: &str, extra_options: &[&str], runs: usize) {
    let variants = variant_count(device);
    let rounds = (variants * runs).to_string();
    let options = [
        &["--device", device, "--seed", "0", "--repeat", &rounds],
        extra_options,
    ]
    .concat();
    let argv = [
        "sh",
        "-c",
        &source_of("run_mistake.sh"),
        "sh",
        &variants.to_string(),
    ];
    let (outcome, report) = run_checked(&options, argv.map(String::from));
    let lines = outcome.stdout_lines();
    assert_eq!(lines.len(), variants * runs, "{outcome}");

    // How often each mistake was found, by its variant's line.
    let mut times_found: BTreeMap<&str, usize> = BTreeMap::new();
    let mut failures = Vec::new();
    // Each round prints one line, and the lines and the report's rounds are in the seeds' order.
    for (seed, (line, round)) in lines.iter().zip(&report.rounds).enumerate() {
        let variant = seed % variants;
        let Some(expectation) = Expectation::parse(line, variant) else {
            panic!("cannot parse {line:?} of {outcome}")
        };
        let findings = report
            .findings
            .iter()
            .filter(|finding| finding.seed % variants == variant);
        let findings: Vec<&Finding> = findings.collect();
        match round.status {
            Some(0) if expectation.kind == "none" => {}
            Some(0) => {
                // The mistake went unnoticed. The entry makes sure that its count is checked below.
                times_found.entry(line).or_insert(0);
            }
            Some(STATUS_FINDINGS) if expectation.is_met_by(&findings) => {
                *times_found.entry(line).or_insert(0) += 1;
            }
            status => failures.push(format!("{line}: status {status:?} in round {seed}")),
        }
    }

    let fewest = times_found.values().min().expect("there are no mistakes");
    println!(
        "{} mistakes on {device}; the hardest was caught in {fewest} of {runs} runs",
        times_found.len()
    );
    let required = runs - runs.div_ceil(RUNS_PER_ALLOWED_MISS);
    for (line, &count) in &times_found {
        if count < required {
            failures.push(format!("{line}: caught in {count} of {runs}"));
        }
    }
    assert!(
        failures.is_empty(),
        "{}\n{}",
        outcome.stderr,
        failures.join("\n")
    );
}

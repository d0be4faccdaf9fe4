// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs the unit tests, cargo's on the host and KUnit's in a guest, and records each as a test.
//!
//! The *debug kernel* is Ferry's build of Linux with KASAN, lockdep and the like.

use crate::{
    runner::{Filter, Plan, Results, Verdict},
    support::{
        Outcome, Run, Steps, ferry, ferry_run,
        ktap::{self, Status},
    },
};
use std::process::Command;

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("units.sh");

const HOST_PREFIX: &str = "host/";

/// What a program that runs unit tests has reported.
struct UnitTests {
    /// The verdicts, by the tests' names without their prefix.
    verdicts: Vec<(String, Verdict)>,
    /// Whether each test that the program has announced has a verdict.
    is_complete: bool,
}

impl UnitTests {
    /// Records the selected tests. If results are missing, or the program has failed although no
    /// selected test has, a test named `run` fails. All names get `prefix` before them.
    fn record(self, results: &mut Results, filter: &Filter, prefix: &str, outcome: &Outcome) {
        let mut has_failure = false;
        for (name, verdict) in self.verdicts {
            let name = format!("{prefix}{name}");
            if filter.selects(&name) {
                has_failure |= verdict.is_err();
                results.record(&name, verdict);
            }
        }
        let is_unexplained_failure = outcome.status != Some(0) && !has_failure;
        if !self.is_complete || is_unexplained_failure {
            let reason = format!("results are missing, or the run has failed; {outcome}");
            results.record(&format!("{prefix}run"), Err(reason));
        }
    }
}

/// Reads the output of `cargo test`. A test is named by its function, without the modules.
fn parse_cargo(outcome: &Outcome) -> UnitTests {
    let mut verdicts = Vec::new();
    let mut programs = 0;
    let mut announced = 0;
    for line in outcome.stdout.lines() {
        let words: Vec<&str> = line.split(' ').collect();
        match words[..] {
            ["running", count, "test" | "tests"] => {
                programs += 1;
                announced += count.parse().unwrap_or(0);
            }
            ["test", path, .., "...", "ok"] => verdicts.push((function_of(path), Ok(()))),
            // A test that is ignored has not passed either.
            ["test", path, ..] if words.contains(&"...") => {
                let reason = format!("{line}\n{}", captured_output(&outcome.stdout, path));
                verdicts.push((function_of(path), Err(reason)));
            }
            _ => {}
        }
    }
    UnitTests {
        is_complete: programs > 0 && verdicts.len() == announced,
        verdicts,
    }
}

fn function_of(test_path: &str) -> String {
    test_path.rsplit("::").next().unwrap_or_default().into()
}

/// What `cargo test` shows of a failed test's own output.
fn captured_output<'a>(stdout: &'a str, test_path: &str) -> &'a str {
    let Some((_, from_start)) = stdout.split_once(&format!("---- {test_path} stdout ----\n"))
    else {
        return "";
    };
    let next_sections = ["\n---- ", "\nfailures:\n"];
    let end = next_sections
        .iter()
        .filter_map(|heading| from_start.find(heading))
        .min();
    &from_start[..end.unwrap_or(from_start.len())]
}

/// Adds the unit tests of all packages in `tools`.
pub(crate) fn plan_host(plan: &mut Plan) {
    let filter = plan.filter().clone();
    plan.discovering_job(HOST_PREFIX, move |results| {
        // There is no timeout, since the first run compiles all of the tests.
        let mut cargo = Command::new("env");
        cargo.args(STEPS.argv("cargo_test"));
        let outcome = cargo.args(filter.filters_after(HOST_PREFIX)).outcome();
        parse_cargo(&outcome).record(results, &filter, HOST_PREFIX, &outcome);
    });
}

/// Reads KUnit's KTAP. A test is named `SUITE/CASE`, and `is_ours` picks the tests by that name.
fn parse_kunit(outcome: &Outcome, is_ours: impl Fn(&str) -> bool) -> UnitTests {
    let reports = ktap::parse(&outcome.stdout);
    let mut verdicts = Vec::new();
    let mut is_complete = reports.iter().all(ktap::Report::is_complete);
    for suite in reports.iter().flat_map(|report| &report.results) {
        let Some(cases) = &suite.subtests else {
            is_complete = false;
            continue;
        };
        for case in &cases.results {
            let name = format!("{}/{}", suite.name, case.name);
            let verdict = match case.status {
                Status::Passed => Ok(()),
                Status::Failed => Err(case.log.clone()),
                Status::Skipped => Err(format!("KUnit has skipped it\n{}", case.log)),
            };
            if is_ours(&name) {
                verdicts.push((name, verdict));
            }
        }
    }
    // The driver's suites (`ferry_`) and the `rdma` crate's (`rdma_`) are built separately, and
    // neither may be left out.
    let has_suite = |prefix: &str| verdicts.iter().any(|(name, _)| name.starts_with(prefix));
    UnitTests {
        is_complete: is_complete && has_suite("ferry_") && has_suite("rdma_"),
        verdicts,
    }
}

/// The words of a guest's command that loads the `ferry.ko` in `module_dir`, which is built with
/// its KUnit suites, and prints their results.
pub(crate) fn kunit_command(module_dir: &str) -> Vec<String> {
    let mut words = STEPS.argv("guest_runs_kunit").to_vec();
    words.push(module_dir.into());
    words
}

/// Adds the KUnit tests, each named `prefix` and then `SUITE/CASE`. `boot` runs a [`kunit_command`]
/// in a guest.
pub(crate) fn add_kunit(
    plan: &mut Plan,
    prefix: &str,
    boot: impl FnOnce() -> Outcome + Send + 'static,
) {
    let filter = plan.filter().clone();
    let test_prefix = prefix.to_owned();
    plan.discovering_job(prefix, move |results| {
        let outcome = boot();
        parse_kunit(&outcome, |_| true).record(results, &filter, &test_prefix, &outcome);
    });
}

/// Records Ferry's tests among all the KUnit results of a kernel that has Ferry in its tree. The
/// words of `TEST=` do not apply to them.
pub(crate) fn record_in_tree_kunit(results: &mut Results, prefix: &str, outcome: &Outcome) {
    let is_ours = |name: &str| name.starts_with("ferry_") || name.starts_with("rdma_");
    let all_tests = Filter::new(&[], &[]);
    parse_kunit(outcome, is_ours).record(results, &all_tests, prefix, outcome);
}

/// Adds the KUnit tests on the debug kernel.
pub(crate) fn plan_kunit(plan: &mut Plan) {
    add_kunit(plan, "kunit/", || {
        ferry("prepare --kernel debug --kunit").succeed();
        let mut run = ferry_run("--kernel debug --share .");
        run.args(kunit_command("build/debug/ferry-kunit")).outcome()
    });
}

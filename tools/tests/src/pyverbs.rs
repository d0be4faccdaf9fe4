// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! rdma-core's own tests, which use its Python binding, pyverbs. For each device a list,
//! `tools/tests/pyverbs-passing*.txt`, names those that must pass, and any other may only skip.
//!
//! `--driver ferry` selects Ferry's driver for the emulated EFA, and `--driver efa` the kernel's C
//! driver. A *profile*, `efa0` to `efa3`, is the generation of EFA that the device emulates.

use crate::{
    runner::{Plan, Verdict},
    support::{
        Outcome, Run, Steps, ferry_run,
        ktap::{self, Status},
        under_both_drivers,
    },
};
use std::collections::BTreeMap;

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("pyverbs.sh");

/// How many tests `tools/tests/guest/pyverbs.sh` finds in the guests' usual rdma-core.
const TEST_COUNT: usize = 201;
const PASSING_ON_EFA: &str = include_str!("../pyverbs-passing.txt");
const PASSING_ON_ROCE: &str = include_str!("../pyverbs-passing-roce.txt");

/// The tests' statuses, by names of the form `MODULE.CLASS.METHOD`.
type Statuses = BTreeMap<String, Status>;

fn names_in(list: &str) -> Vec<&str> {
    list.lines().filter(|line| !line.starts_with('#')).collect()
}

/// Reads the KTAP of `tools/tests/guest/pyverbs.sh`, which has a result for each of its processes,
/// with that process's tests nested in it. A failed process, and fewer results than KTAP's plan
/// line announces, appear as failed tests.
fn statuses_of(outcome: &Outcome) -> Statuses {
    let report = ktap::parse(&outcome.stdout).pop().unwrap_or_default();
    let mut statuses = Statuses::new();
    for process in &report.results {
        for test in process.subtests.iter().flat_map(|nested| &nested.results) {
            statuses.insert(test.name.clone(), test.status);
        }
        if process.status != Status::Passed {
            statuses.insert(format!("the process of {}", process.name), Status::Failed);
        }
    }
    if !report.is_complete() {
        statuses.insert("the plan".into(), Status::Failed);
    }
    statuses
}

/// Exactly the listed tests have passed in a run of all, and the others have skipped.
fn unlisted_tests_skip(list: &str, outcome: &Outcome) -> Verdict {
    let listed = names_in(list);
    let mut statuses = statuses_of(outcome);
    let count = statuses.len();
    statuses.retain(|name, status| {
        let expected = if listed.contains(&name.as_str()) {
            Status::Passed
        } else {
            Status::Skipped
        };
        *status != expected
    });
    if statuses.is_empty() && count == TEST_COUNT && outcome.status == Some(0) {
        return Ok(());
    }
    Err(format!(
        "{outcome}\n{count} tests; unexpected: {statuses:?}"
    ))
}

/// Adds each test of `list`, with `prefix` before its name, and a test that the unlisted ones skip.
/// All run in one boot, with the `options` of `ferry run`.
fn add_list(plan: &mut Plan, prefix: &'static str, list: &'static str, options: &'static str) {
    let mut selected = names_in(list);
    selected.retain(|name| plan.filter().selects(&format!("{prefix}{name}")));
    let mut tests: Vec<String> = selected
        .iter()
        .map(|name| format!("{prefix}{name}"))
        .collect();
    let unlisted_test = format!("{prefix}unlisted_tests_skip");
    let runs_all = plan.filter().selects(&unlisted_test);
    if runs_all {
        tests.push(unlisted_test.clone());
    }

    plan.job(prefix, tests, move |results| {
        let mut run = ferry_run(&format!("{options} --share ."));
        run.arg("tools/tests/guest/pyverbs.sh");
        if !runs_all {
            run.args(&selected);
        }
        let outcome = run.outcome();
        let statuses = statuses_of(&outcome);
        for name in selected {
            let verdict = match statuses.get(name) {
                Some(Status::Passed) => Ok(()),
                Some(status) => Err(format!("its status is {status:?}")),
                None => Err("the guest has reported no result for it".into()),
            };
            results.record(&format!("{prefix}{name}"), verdict);
        }
        if runs_all {
            results.record(&unlisted_test, unlisted_tests_skip(list, &outcome));
        }
    });
}

fn count_passed(statuses: &Statuses) -> usize {
    statuses
        .values()
        .filter(|&&status| status == Status::Passed)
        .count()
}

/// Runs the tests of the newer rdma-core in forky, the Debian release after the guests' usual one.
/// None may fail.
fn run_in_forky(options: &str) -> Statuses {
    let outcome = STEPS
        .in_guests(
            &format!("--suite forky --share . {options}"),
            "guest_runs_tests_of_new_rdma_core",
        )
        .succeed();
    let statuses = statuses_of(&outcome);
    let failed: Vec<_> = statuses
        .iter()
        .filter(|&(_, &status)| status == Status::Failed)
        .collect();
    assert!(failed.is_empty(), "{outcome}\n{failed:?}");
    assert!(statuses.len() >= TEST_COUNT, "{outcome}");
    println!(
        "{options}: {} of {} pass, and the others skip",
        count_passed(&statuses),
        statuses.len()
    );
    statuses
}

/// Both drivers pass the same tests, among them each test of EFA for which the generation `profile`
/// has the verbs.
fn forky_on_efa(profile: &str) {
    let statuses = under_both_drivers(|driver| {
        run_in_forky(&format!("--driver {driver} --profile {profile}"))
    });
    assert_eq!(statuses.ferry, statuses.efa);

    let mut efa_tests = statuses.ferry;
    efa_tests.retain(|name, _| name.starts_with("test_efa"));
    // The number is a loose lower bound, which shows that the prefix still matches.
    assert!(efa_tests.len() > 20, "{efa_tests:#?}");
    for (name, &status) in &efa_tests {
        // The oldest generation of EFA has no RDMA reads and writes.
        let is_supported = profile != "efa0" || !name.contains("_srd_rdma_");
        assert_eq!(
            status == Status::Passed,
            is_supported,
            "{name} in {efa_tests:#?}"
        );
    }
}

/// At least as many tests pass as with the guests' usual rdma-core.
fn forky_on_roce() {
    let usual_count = names_in(PASSING_ON_ROCE).len();
    let statuses = run_in_forky("--device roce");
    assert!(
        count_passed(&statuses) >= usual_count,
        "fewer than {usual_count} pass: {statuses:#?}"
    );
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_list(plan, "pyverbs/efa/", PASSING_ON_EFA, "");
    add_list(plan, "pyverbs/roce/", PASSING_ON_ROCE, "--device roce");
}

/// Adds this file's tests of `make stress PART=libraries`.
pub(crate) fn stress(plan: &mut Plan) {
    for profile in ["efa0", "efa1", "efa2", "efa3"] {
        plan.test_alone(&format!("stress/pyverbs/forky/{profile}"), move || {
            forky_on_efa(profile)
        });
    }
    plan.test("stress/pyverbs/forky/roce", forky_on_roce);
    add_list(
        plan,
        "stress/pyverbs/c_driver/",
        PASSING_ON_EFA,
        "--driver efa",
    );
    add_list(
        plan,
        "stress/pyverbs/packets/",
        PASSING_ON_ROCE,
        "--device roce --link packets",
    );
}

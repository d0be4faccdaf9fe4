// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry run --check` finds each mistake in a program's use of verbs, and nothing in programs that
//! have none. What it reports of a mistake is a *finding*.
//!
//! A *round* is one execution of the guests' command under `--repeat`, and has its own seed. A
//! *suite* is a list of test cases, from scripts and C files in `tools/tests`, that share one boot.

mod call_sites;
mod mistakes;
mod report;

use crate::{
    runner::{Plan, add_tests},
    support::{Run, Steps, Suite, exit, ferry, ferry_run, in_guests, read, scratch},
};
use report::{FINDING_PREFIX, STATUS_FINDINGS, run_checked};
use std::{collections::BTreeMap, fs};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("check.sh");
/// The values of `--device` that select Ferry's emulated NICs.
const DEVICES: [&str; 2] = ["efa", "roce"];
/// How often each program of `tools/tests/verbs/mistakes.c` runs, in `make test` and in
/// `make stress`.
const FEW_RUNS: usize = 2;
const MANY_RUNS: usize = 20;

/// The mistake of `samples/reused_buffer.c` is traced to `main`, with and without optimisation,
/// which changes the depth of the stack. Over two rounds, each build's mistake is reported once.
fn sample() {
    let (outcome, report) = run_checked(
        &["--repeat", "2"],
        STEPS.argv("guest_runs_both_builds_of_the_sample"),
    );
    outcome
        .expect_status(STATUS_FINDINGS)
        // `slow` is the build without optimisation.
        .expect_stderr("by slow (pid ")
        .expect_stderr(", wr_id 0x")
        .expect_stderr_count(FINDING_PREFIX, 2)
        .expect_stderr_count(&format!("{FINDING_PREFIX}buffer-changed: "), 2);
    for finding in &report.findings {
        // `count` is how often the mistake was seen: at least once in each round.
        assert!(finding.count >= 2, "{finding:?}");
        assert_eq!(
            finding.callers[0].function.as_deref(),
            Some("main"),
            "{finding:?}"
        );
    }
}

/// A suppressed finding and a kind that was not asked for are left out, and a command's own failure
/// takes precedence over a finding. `tools/tests/steps/check.sh` has what each of the four rounds
/// does.
fn kinds_and_suppressions() {
    let dir = scratch();
    let suppressions = dir.path().join("known");
    let junit = dir.path().join("report.xml");
    // The file has CRLF line ends, and both the file and `--check` spell a kind in another way than
    // the help does. Ferry must accept both.
    fs::write(&suppressions, "# Ours\r\nBuffer-Changed: ^known$\r\n").expect("cannot write");
    ferry("run --timeout 15m --device roce --share . --seed 0 --repeat 4 --check=Data_Race,buffer-changed")
        .arg("--suppress")
        .arg(suppressions)
        .arg("--report")
        .arg(&junit)
        .arg("--")
        .args(STEPS.argv("guest_makes_a_mistake_by_seed"))
        .outcome()
        // The guest's command exits with 3 in round 2.
        .expect_status(3)
        .expect_stderr("their seeds: 1 2\n")
        .expect_stderr_count(FINDING_PREFIX, 1)
        // 123 is `STATUS_FINDINGS`, the status of a round that only its findings fail.
        .expect_stderr("seed 1 failed with status 123")
        .expect_stderr("has left out 1 of 2 findings");
    let junit = read(junit);
    // The report numbers its findings from 1.
    assert!(
        junit.contains(r#"<testcase name="buffer-changed 1" classname="ferry.check">"#),
        "{junit}"
    );
}

/// `--check=help` lists the kinds of finding, and each misuse of the checker's options is refused.
fn wrong_options() {
    let help = ferry("run --check=help").succeed();
    // The help has a line for each of the nine kinds of finding.
    assert_eq!(help.stdout_lines().len(), 9, "{help}");
    assert!(help.stdout.starts_with("buffer-changed "), "{help}");
    for (options, complaint) in [
        ("--check=race", "there is no check 'race'"),
        ("--check --device rxe", "--check is only for"),
        ("--check --doorbell poll", "cannot go with --doorbell poll"),
        ("--suppress /dev/null", "--check"),
        ("--check --suppress /no/such/file", "No such file"),
    ] {
        ferry(&format!("run {options} -- true"))
            .outcome()
            .expect_status(exit::USAGE)
            .expect_stderr(complaint);
    }

    let dir = scratch();
    let bad_file = dir.path().join("suppressions");
    fs::write(&bad_file, "# A comment.\n\nnonsense\n").expect("cannot write a file");
    ferry("run --check --suppress")
        .arg(bad_file)
        .args(["--", "true"])
        .outcome()
        .expect_status(exit::USAGE)
        .expect_stderr("line 3: ");
}

/// A run that hangs after a mistake still reports the finding, at its timeout.
fn finding_at_the_timeout() {
    in_guests(
        "--check --share . --timeout 1m",
        "build/samples/reused_buffer; sleep 900",
    )
    .expect_status(exit::TIMED_OUT)
    .expect_stderr("ferry: check: buffer-changed: ");
}

/// The milliseconds that each program of `tools/tests/guest/timed.sh` takes. Each is the better of
/// two rounds, since the first round also reads the program's files.
fn program_times(device: &str, options: &str) -> BTreeMap<String, f64> {
    let outcome = ferry_run(&format!(
        "--device {device} --guests 2 --share . --repeat 2 {options}"
    ))
    .arg("tools/tests/guest/timed.sh")
    .succeed();
    let mut times = BTreeMap::new();
    for (program, time) in outcome
        .stdout
        .lines()
        .filter_map(|line| line.split_once(' '))
    {
        let time: f64 = time.parse().expect("a time is not a number");
        let best = times.entry(program.to_owned()).or_insert(time);
        *best = time.min(*best);
    }
    times
}

/// No program takes more than three times as long under `--check`.
fn slowdown(device: &str) {
    let plain = program_times(device, "");
    let checked = program_times(device, "--check");
    // `timed.sh` times nine programs on EFA, and more on RoCE.
    assert!(plain.len() > 8, "too few programs were timed: {plain:?}");
    let mut too_slow = Vec::new();
    for (program, time) in &plain {
        let factor = checked[program] / time;
        println!("{device} {program}: {time} ms, and {factor:.2} times that under --check");
        if checked[program] > 3.0 * time {
            too_slow.push(program);
        }
    }
    assert!(too_slow.is_empty(), "{too_slow:?}");
}

/// A suite for correct programs on EFA. Any finding fails the suite. `driver` is `ferry` for
/// Ferry's driver, or `efa` for the kernel's C driver.
fn efa_suite(group: &str, driver: &str) -> Suite {
    Suite::new(
        &format!("{group}/{driver}"),
        &format!("--check --guests 2 --driver {driver}"),
    )
    .environment(&format!("EXPECTED_DRIVER={driver}"))
}

/// A suite for correct programs on the RoCE device. Any finding fails it.
fn roce_suite(group: &str) -> Suite {
    Suite::new(&format!("{group}/roce"), "--check --guests 2 --device roce")
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    for device in DEVICES {
        plan.test(&format!("check/mistakes/{device}"), move || {
            mistakes::are_found(device, &[], FEW_RUNS)
        });
        plan.test(&format!("check/call_sites/{device}"), move || {
            call_sites::are_kept_apart(device)
        });
    }
    add_tests!(
        plan,
        "check",
        [sample, kinds_and_suppressions, wrong_options]
    );
    efa_suite("check", "ferry")
        .cases(
            "verbs/check_ordering.c",
            &["flag_after_data", "last_byte", "receive_is_left_alone"],
        )
        .cases(
            "guest/programs.sh",
            &["ibv_ud_pingpong", "ib_write_bw", "fi_pingpong_rdm"],
        )
        .add_to(plan);
    roce_suite("check")
        .cases(
            "verbs/check_ordering.c",
            &["flag_after_data", "receive_is_left_alone"],
        )
        .cases(
            "guest/roce_programs.sh",
            &["ibv_rc_pingpong", "rping", "ucx_perftest", "nvme"],
        )
        .add_to(plan);
}

/// Adds this file's tests of `make stress PART=check`.
pub(crate) fn stress(plan: &mut Plan) {
    for device in DEVICES {
        plan.test(&format!("stress/check/mistakes/{device}"), move || {
            mistakes::are_found(device, &[], MANY_RUNS)
        });
    }
    plan.test("stress/check/packets", || {
        mistakes::are_found("roce", &["--link", "packets"], FEW_RUNS)
    });
    plan.test("stress/check/timeout", finding_at_the_timeout);
    efa_suite("stress/check/programs", "efa")
        .files(&["guest/programs.sh"])
        .add_to(plan);
    roce_suite("stress/check/programs")
        .files(&["guest/roce_programs.sh"])
        .add_to(plan);
    // The profile `efa1` is the generation of EFA that can write a message's blocks in order.
    Suite::new("stress/check/in_order", "--check --profile efa1")
        .cases("verbs/check_ordering.c", &["last_byte_in_order"])
        .add_to(plan);
}

/// Adds this file's tests of `make stress PART=check-cost`.
pub(crate) fn stress_slowdown(plan: &mut Plan) {
    for device in DEVICES {
        plan.test_alone(&format!("stress/check/slowdown/{device}"), move || {
            slowdown(device)
        });
    }
}

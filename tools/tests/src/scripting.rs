// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The options of `ferry run` and the guests' commands that spare a CI job a wrapper script:
//! `--env`, `--on`, `--fail-fast`, `--repeat`, `--report`, `--nics`, `ferry-barrier` and
//! `ferry-wait`.
//!
//! A *run* is one `ferry run`, which boots QEMU guests and runs a command in each. The *launcher*
//! is that `ferry` process. A *share* is a host directory that the guests mount (`--share`).
//! `ferry-barrier` waits until all guests have called it, and `ferry-wait` until a server listens.

use crate::{
    conda,
    runner::{Plan, add_tests},
    support::{Run, Steps, ferry, in_guests, read, scratch, source_of},
};
use std::{collections::BTreeSet, fs};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("scripting.sh");

/// Nested shares, variables and barriers work, and a barrier that a guest never reaches fails.
fn shares_variables_and_barrier() {
    let dir = scratch();
    let path = |name| dir.path().join(name);
    fs::create_dir_all(path("work/fixed")).expect("cannot make a directory");
    fs::create_dir(path("other")).expect("cannot make a directory");
    fs::write(path("work/fixed/file"), "text\n").expect("cannot write");

    let mut command =
        ferry("run --timeout 15m --guests 2 --cpus 1 --device roce --seed 5 --prefix");
    command.args(["--env", "A=a=b c", "--env", "B", "--env", "C"]);
    command.env("B", "passed").env_remove("C");
    for share in ["work", "other", "work/fixed:RO"] {
        command.arg("--share").arg(path(share));
    }
    // These two shares hide the directories in which a guest has Ferry's own files, which must work
    // all the same.
    command.args(["--share", "/opt:ro", "--share", "/usr/local:ro"]);
    command
        .arg("--")
        .args(STEPS.argv("guest_uses_shares_variables_and_barriers"))
        .outcome()
        // guest1 waits at a last barrier that guest0 never reaches, and so exits with 1.
        .expect_status(1)
        .expect_stderr("guest1: ferry: barrier: guest0's")
        .expect_stderr("guest1's command failed with status 1")
        .expect_exact_stdout("guest0: no newline\nguest1: no newline");

    // The guests have written these lines in turns, with a barrier after each.
    assert_eq!(read(path("other/turns")), "0\n1\n2\n3\n");
    let read_only_files = fs::read_dir(path("work/fixed")).expect("cannot read a directory");
    let names: Vec<_> = read_only_files
        .flatten()
        .map(|entry| entry.file_name())
        .collect();
    assert_eq!(names, ["file"]);
}

/// Each guest has its own command. The client's guest fails while one of its sends gets RNR NAKs
/// without end, and the launcher's message and both reports explain that.
fn client_and_server() {
    let dir = scratch();
    // `--on` takes a command line for sh, so the steps' code reaches the guests in `$STEPS`.
    let call = |function| format!("exec bash -c \"$STEPS\" scripting.sh {function}");
    // The seed is arbitrary, but `tools/tests/steps/check_reports.py` expects it in the reports.
    let outcome = ferry("run --timeout 15m --device roce --fail-fast --seed 9 --env STEPS")
        .env("STEPS", STEPS.code())
        .arg("--report")
        .arg(dir.path().join("a.json"))
        .arg("--report")
        .arg(dir.path().join("a.XML"))
        .args(["--on", "0", &call("guest_serves")])
        .args(["--on", "Guest1", &call("guest_is_the_client")])
        .outcome()
        // The client's step exits with 3.
        .expect_status(3)
        .expect_stderr("status 3; --fail-fast ends the others")
        .expect_no_stderr("kernel log");

    let explanation = outcome
        .stderr
        .lines()
        .find(|line| line.contains("a send has been retried"));
    let explanation = explanation.unwrap_or_default();
    assert!(explanation.starts_with("ferry: guest1 qp 0x"), "{outcome}");
    assert!(
        explanation.contains(" times, because guest0 qp 0x"),
        "{outcome}"
    );
    assert!(explanation.ends_with(" has no receive posted"), "{outcome}");

    STEPS.run_with(&dir, "check_reports");
}

/// Each round (execution of the command) of `--repeat` has its own seed, and `--seed` alone
/// reproduces a round.
fn repeat() {
    let run = |options: &str| {
        let options = format!("--fault admin-fail,op=alloc-pd,percent=50 {options}");
        let mut command = STEPS.in_guests(&options, "guest_allocates_pds");
        command.arg(source_of("allocate_pds.c")).outcome()
    };
    // The step fails for odd seeds, and the rounds have the seeds 10 to 13.
    let outcome = run("--seed 10 --repeat 4")
        .expect_status(1)
        .expect_stderr("2 of 4 rounds failed; their seeds: 11 13\n")
        .expect_stderr("--seed was 11")
        .expect_stderr("guest0 admin AllocPd failed: ");
    // A round prints which of its allocations have failed.
    let rounds = outcome.stdout_lines();
    let distinct_rounds: BTreeSet<&str> = rounds.iter().copied().collect();
    assert_eq!(rounds.len(), 4, "{outcome}");
    assert_eq!(distinct_rounds.len(), 4, "{outcome}");
    assert_eq!(
        run("--seed 13").expect_status(1).stdout.trim_end(),
        rounds[3]
    );
}

/// Two guests with four NICs each move data over one NIC at a time. `program` is a step that runs a
/// benchmark, followed by its arguments. The NIC's number is appended to them.
fn use_each_nic(options: &str, program: &[&str]) {
    STEPS
        .in_guests(
            &format!("--guests 2 --nics 4 {options}"),
            "guest_uses_each_nic",
        )
        .args(program)
        .succeed()
        // Each of the two guests prints this for each of the four NICs.
        .expect_stdout_count("moved data over NIC", 8);
}

fn nics_libfabric() {
    use_each_nic("", &["fi_pingpong_on"]);
}

/// A guest can have 32 NICs, the most that `--nics` allows.
fn maximum_nics() {
    for device in ["efa", "roce"] {
        in_guests(
            &format!("--device {device} --nics 32 --timeout 5m"),
            "ibv_devinfo",
        )
        .expect_status(0)
        .expect_stdout_count("PORT_ACTIVE", 32);
    }
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(
        plan,
        "scripting",
        [
            shares_variables_and_barrier,
            client_and_server,
            repeat,
            nics_libfabric
        ]
    );
}

/// Adds this file's tests of `make stress PART=command`.
pub(crate) fn stress(plan: &mut Plan) {
    for link in ["direct", "packets"] {
        plan.test(&format!("stress/scripting/nics_ucx_{link}"), move || {
            // The step's arguments are the program, the prefix of the devices' names, and UCX's
            // transport.
            let program = ["ucx_perftest_on", "ucx_perftest", "ferry", "rc"];
            use_each_nic(&format!("--device roce --link {link}"), &program);
        });
    }
    conda::with_micromamba(plan, |plan| {
        plan.test("stress/scripting/nics_ucx_srd", || {
            conda::set_up();
            let program = [
                "ucx_perftest_on",
                "build/conda/openmpi/bin/ucx_perftest",
                "efa",
                "srd",
            ];
            use_each_nic("--share . --memory 2G", &program);
        });
    });
    add_tests!(plan, "stress/scripting", [maximum_nics]);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! One program's trouble with the device must not harm another, the *bystander*. Some of these
//! tests inject admin faults, and compare the damage under both drivers. The others stall the
//! device's process.
//!
//! An *admin fault* makes the emulated device mishandle one command of its admin queue. The two
//! drivers are `ferry.ko` and the kernel's C driver for EFA. The *device's process* is the host
//! process that emulates the NIC.

use crate::{
    faults::SHORT_ADMIN_TIMEOUT,
    runner::Plan,
    support::{
        Outcome, Run, ferry_run,
        process::{ProcessId, finish_input, start_and_read_line},
        under_both_drivers,
    },
};
use rustix::process::Signal;
use std::{process::Stdio, thread, time::Duration};

/// The admin commands that a program's verbs cause.
const PROGRAM_COMMANDS: &[&str] = &[
    "alloc-uar",
    "alloc-pd",
    "reg-mr",
    "create-cq",
    "create-qp",
    "modify-qp",
    "create-ah",
    "get-stats",
    "query-qp",
    "destroy-qp",
    "destroy-cq",
    "destroy-ah",
    "dereg-mr",
    "dealloc-pd",
    "dealloc-uar",
];
/// The admin commands that only probe and unbind send.
const PROBE_COMMANDS: &[&str] = &["get-feature", "set-feature", "create-eq", "destroy-eq"];

/// Makes the device reply with random values.
const GARBAGE_FAULT: &str = "admin-wild";
/// The faults after which `ferry.ko` goes on using its admin queue. With the 1500 ms of
/// `SHORT_ADMIN_TIMEOUT`, the delay of 300 ms is in time, and that of 2500 ms is late.
const RECOVERABLE_FAULTS: &[&str] = &[
    "admin-fail",
    "admin-delay,ms=300",
    "admin-repeat",
    "admin-delay,ms=2500",
    "admin-drop",
];
/// The faults after which `ferry.ko` may close its admin queue.
const FATAL_FAULTS: &[&str] = &["admin-corrupt", "admin-wrong-id", GARBAGE_FAULT];

/// A fault on one admin command.
struct Injection {
    fault: &'static str,
    command: &'static str,
}

impl Injection {
    /// The argument of `ferry ctl fault`.
    fn spec(&self) -> String {
        format!("{},op={}", self.fault, self.command)
    }

    /// What must still work under `ferry.ko`, even where the C driver does worse. A fault at probe
    /// or unbind may leave no device, so nothing is guaranteed after one.
    fn guaranteed(&self) -> Working {
        if PROBE_COMMANDS.contains(&self.command) {
            return Working::default();
        }
        Working {
            traffic: self.fault != GARBAGE_FAULT,
            verbs: RECOVERABLE_FAULTS.contains(&self.fault),
        }
    }
}

/// What works for the bystander after a fault.
#[derive(Clone, Copy, Debug, Default)]
struct Working {
    /// The bystander's QPs still move data.
    traffic: bool,
    /// The bystander's verbs that need an admin command still succeed.
    verbs: bool,
}

impl Working {
    /// Parses a line of `tools/tests/guest/isolation.sh`.
    fn parse(line: &str) -> Self {
        Self {
            traffic: line.contains("traffic=1"),
            verbs: line.contains("verbs=1"),
        }
    }

    fn is_at_least(self, other: Self) -> bool {
        self.traffic >= other.traffic && self.verbs >= other.verbs
    }
}

/// What works after each injection under `driver`, in the order of `injections`. They share a boot
/// until a kernel warning ends it, except that each `GARBAGE_FAULT` has its own.
fn observe(driver: &str, injections: &[Injection]) -> Vec<Working> {
    let mut observed = Vec::new();
    while observed.len() < injections.len() {
        let mut batch = &injections[observed.len()..];
        // Only a new boot with the same seed draws the same random value under both drivers.
        if batch[0].fault == GARBAGE_FAULT {
            batch = &batch[..1];
        }
        let outcome = ferry_run(&format!(
            "--driver {driver} --share . --seed 1 {SHORT_ADMIN_TIMEOUT}"
        ))
        .arg("tools/tests/guest/isolation.sh")
        .args(batch.iter().map(Injection::spec))
        .outcome();
        // The C driver can make ib_core warn, which ends the run. ferry.ko must cause no warning.
        let c_driver_has_warned = driver == "efa" && outcome.stderr.contains("reported a fault");
        assert!(
            outcome.status == Some(0) || c_driver_has_warned,
            "{outcome}"
        );

        if outcome.stdout.is_empty() {
            // The batch's first injection has ended the run, so nothing works after it.
            observed.push(Working::default());
        }
        observed.extend(outcome.stdout.lines().map(Working::parse));
    }
    observed
}

/// After each injection, `ferry.ko` leaves at least as much working as the C driver does, and all
/// that is guaranteed.
fn compare_drivers(injections: &[Injection]) {
    let observed = under_both_drivers(|driver| observe(driver, injections));
    let mut failures = Vec::new();
    for (index, injection) in injections.iter().enumerate() {
        let ferry = observed.ferry[index];
        let efa = observed.efa[index];
        if !ferry.is_at_least(efa) || !ferry.is_at_least(injection.guaranteed()) {
            failures.push(format!(
                "{}: {ferry:?} under ferry, {efa:?} under efa",
                injection.spec()
            ));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

/// Stops the device's process for `seconds` while a guest has admin commands and traffic in flight.
/// The guest's program must only be delayed.
fn stall(options: &str, seconds: u64) {
    let mut command = ferry_run(&format!("--share . {options}"));
    command
        .args(["build/tests/verbs", "outlast_stall"])
        .stdin(Stdio::piped());
    let (mut run, first_line) = start_and_read_line(&mut command);
    assert_eq!(first_line, "ready\n");

    let is_device = |process: &ProcessId| process.argv().iter().any(|word| word == "device");
    let device = ProcessId::of(&run)
        .descendants()
        .into_iter()
        .find(is_device);
    let device = device.expect("no device runs");
    device.signal(Signal::STOP);
    thread::sleep(Duration::from_secs(seconds));
    device.signal(Signal::CONT);
    // The program gets a second, which is arbitrary, to catch up.
    thread::sleep(Duration::from_secs(1));

    // The program then ends, and prints the longest that it had to wait, in whole seconds.
    finish_input(&mut run, "\n");
    let outcome = Outcome::of_child(run).expect_status(0);
    let longest_wait: u64 = outcome
        .stdout
        .trim()
        .parse()
        .expect("the program printed no number");
    // The program rounds its number, so a second is allowed as a margin.
    assert!(
        longest_wait + 1 >= seconds,
        "the stall has not reached the program: {outcome}"
    );
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    plan.test("comparison/fault_isolation", || {
        let injections = [
            ("admin-fail", "destroy-cq"),
            ("admin-fail", "dealloc-pd"),
            ("admin-drop", "dereg-mr"),
        ];
        compare_drivers(&injections.map(|(fault, command)| Injection { fault, command }));
    });
}

/// Adds this file's tests of `make test-debug`.
pub(crate) fn debug(plan: &mut Plan) {
    // The device server is stopped for an arbitrary 7 seconds.
    plan.test("faults/stall", || stall("", 7));
}

fn compare_on_each_command(fault: &'static str) {
    let mut commands = PROGRAM_COMMANDS.to_vec();
    // A random limit at probe misleads any driver, so the garbage fault skips probe's commands. The
    // case `garbage_limits` of `tools/tests/guest/faults.sh` covers them.
    if fault != GARBAGE_FAULT {
        commands.extend(PROBE_COMMANDS);
    }
    let injections: Vec<Injection> = commands
        .into_iter()
        .map(|command| Injection { fault, command })
        .collect();
    compare_drivers(&injections);
}

/// Adds this file's tests of `make stress PART=bystander`.
pub(crate) fn stress(plan: &mut Plan) {
    for &fault in RECOVERABLE_FAULTS.iter().chain(FATAL_FAULTS) {
        plan.test(&format!("stress/fault_isolation/{fault}"), move || {
            compare_on_each_command(fault)
        });
    }
    // The last argument of `stall` is the seconds for which the device server is stopped.
    plan.test("stress/stall/efa", || stall("", 30));
    plan.test("stress/stall/efa_trapped", || stall("--doorbell trap", 30));
    plan.test("stress/stall/roce", || stall("--device roce", 30));
    // This stall stays under the C driver's admin timeout of 30 seconds.
    plan.test("stress/stall/c_driver", || stall("--driver efa", 28));
}

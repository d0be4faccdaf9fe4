// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a program sees when another's command meets a fault, or the device's process stalls.

use crate::{
    ferry::{self, descendants, outcome, under_both},
    plan::Plan,
};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    process::Stdio,
    thread,
    time::Duration,
};

const PROGRAMS_COMMANDS: &str = "alloc-uar alloc-pd reg-mr create-cq create-qp modify-qp create-ah \
    get-stats query-qp destroy-qp destroy-cq destroy-ah dereg-mr dealloc-pd dealloc-uar";
const PROBES_COMMANDS: &str = "get-feature set-feature create-eq destroy-eq";
/// Each with whether our driver keeps its admin queue after it.
const FAULTS: [(&str, bool); 8] = [
    ("admin-fail", true),
    ("admin-delay,ms=300", true),
    ("admin-repeat", true),
    ("admin-delay,ms=2500", true),
    ("admin-drop", true),
    ("admin-corrupt", false),
    ("admin-wrong-id", false),
    ("admin-wild", false),
];

/// Whether the bystander's traffic works, and its verbs.
type Sight = (bool, bool);

/// What each fault leaves, in as few boots as the kernel allows.
fn sights(driver: &str, mut faults: &[String]) -> Vec<Sight> {
    let mut all = Vec::new();
    while let Some(first) = faults.first() {
        // A new boot with the same seed draws the same wild value under both drivers.
        let together = if first.contains("wild") {
            &faults[..1]
        } else {
            faults
        };
        let options = format!("--driver {driver} --share . --seed 1 --set admin-timeout-ms=1500");
        let run = outcome(
            ferry::run(&options)
                .arg("tools/tests/guest/bystander.sh")
                .args(together),
        );
        let sight = |line: &str| (line.contains("traffic=1"), line.contains("verbs=1"));
        let mut seen: Vec<Sight> = run.out.lines().map(sight).collect();
        // The C driver makes the core warn, which ends the run. Ours must not.
        assert!(
            run.status == Some(0) || (driver == "efa" && run.err.contains("reported a fault")),
            "{run}"
        );
        if seen.is_empty() {
            seen.push((false, false));
        }
        faults = &faults[seen.len()..];
        all.extend(seen);
    }
    all
}

fn compare(cells: &[(String, bool)]) {
    let faults: Vec<String> = cells.iter().map(|(fault, _)| fault.clone()).collect();
    let [ours, theirs] = under_both(|driver| sights(driver, &faults));
    let mut worse = Vec::new();
    for (((fault, keeps_queue), ours), theirs) in cells.iter().zip(ours).zip(theirs) {
        let of_program = !PROBES_COMMANDS
            .split(' ')
            .any(|command| fault.ends_with(command));
        let least = (
            of_program && !fault.contains("wild"),
            of_program && *keeps_queue,
        );
        if (!ours.0 && (theirs.0 || least.0)) || (!ours.1 && (theirs.1 || least.1)) {
            worse.push(format!(
                "{fault}: {ours:?} under ours, {theirs:?} under the C driver"
            ));
        }
    }
    assert!(worse.is_empty(), "(traffic, verbs): {worse:#?}");
}

/// Stops the device's process for `seconds`, under commands and traffic.
fn stall(options: &str, seconds: u64) {
    let mut command = ferry::run(&format!("--share . {options}"));
    command
        .args(["build/tests/verbs", "outlast_stall"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut run = command.spawn().expect("cannot run ferry");
    let (mut out, mut text) = (
        BufReader::new(run.stdout.take().expect("it is piped")),
        String::new(),
    );
    out.read_line(&mut text).expect("cannot read");
    assert_eq!(text, "ready\n");
    let is_device = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.contains("\0device\0"))
    };
    let device = descendants(run.id())
        .into_iter()
        .find(is_device)
        .expect("no device runs");
    let device = Pid::from_raw(device as i32).expect("it is no process");
    for (signal, wait) in [(Signal::STOP, seconds), (Signal::CONT, 1)] {
        kill_process(device, signal).expect("cannot signal the device");
        thread::sleep(Duration::from_secs(wait));
    }
    run.stdin
        .take()
        .expect("it is piped")
        .write_all(b"\n")
        .expect("the run has ended");
    text.clear();
    out.read_to_string(&mut text).expect("cannot read");
    assert!(run.wait().expect("cannot wait").success());
    assert!(
        text.trim()
            .parse()
            .is_ok_and(|longest: u64| longest + 1 >= seconds),
        "{text}"
    );
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("comparison/bystander", || {
        let faults = [
            "admin-fail,op=destroy-cq",
            "admin-fail,op=dealloc-pd",
            "admin-drop,op=dereg-mr",
        ];
        compare(&faults.map(|fault| (fault.into(), true)))
    });
}

pub(crate) fn debug(plan: &mut Plan) {
    plan.test("faults/stall", || stall("", 7));
}

pub(crate) fn stress(plan: &mut Plan) {
    for (fault, keeps_queue) in FAULTS {
        plan.test(&format!("stress/bystander/{fault}"), move || {
            // A wild limit misleads any driver, and `wild_limits` has those.
            let probes = PROBES_COMMANDS
                .split(' ')
                .filter(|_| !fault.contains("wild"));
            let commands = PROGRAMS_COMMANDS.split_whitespace().chain(probes);
            compare(
                &commands
                    .map(|op| (format!("{fault},op={op}"), keeps_queue))
                    .collect::<Vec<_>>(),
            )
        });
    }
    for (name, options, seconds) in [
        ("efa", "", 30),
        ("efa_trapped", "--doorbell trap", 30),
        ("roce", "--device roce", 30),
        // Its own timeout is 30 s.
        ("c_driver", "--driver efa", 28),
    ] {
        plan.test(&format!("stress/stall/{name}"), move || {
            stall(options, seconds)
        });
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Unit tests: cargo's on the host, and KUnit's in a guest.

use crate::{
    ferry::{ferry, outcome, script},
    plan::Plan,
    report::Report,
};
use std::process::Command;

/// KUnit says nothing if suites are left out of a build, so their size is stated here.
const KUNIT_TESTS: usize = 57;

fn cargo(report: &mut Report<'_>) {
    let arguments =
        "enter -- env -C tools cargo test --locked --release --workspace --no-fail-fast";
    let result = outcome(Command::new("scripts/root").args(arguments.split(' ')));
    for (name, verdict) in
        result.out.lines().filter_map(|line| line.strip_prefix("test ")?.split_once(" ... "))
    {
        report.record(
            &format!("host/{name}"),
            if verdict == "ok" { Ok(()) } else { Err(verdict.into()) },
        );
    }
    if result.status != Some(0) {
        report.record("host/cargo", Err(result.to_string()));
    }
}

fn kunit(report: &mut Report<'_>) {
    let built = outcome(&mut ferry("prepare --kunit"));
    let load = "rmmod ferry && insmod build/fast-kunit/ferry.ko && cat /sys/kernel/debug/kunit/ferry*/results";
    let result = if built.status == Some(0) { script("--share .", load) } else { built };
    let (mut suite, mut count) = ("", 0);
    // A suite's own lines are not indented, and its tests' are.
    for line in result.out.lines().filter_map(|line| line.strip_prefix("    ")) {
        let words: Vec<&str> = line.split_whitespace().collect();
        let (name, passed) = match words[..] {
            ["#", "Subtest:", name] => {
                suite = name;
                continue;
            }
            ["ok", _, name] => (name, true),
            ["ok", _, name, ..] | ["not", "ok", _, name, ..] => (name, false),
            _ => continue,
        };
        count += 1;
        report.record(
            &format!("kunit/{suite}/{name}"),
            if passed { Ok(()) } else { Err(result.to_string()) },
        );
    }
    let whole = result.status == Some(0) && count == KUNIT_TESTS;
    report.record(
        "kunit/count",
        if whole { Ok(()) } else { Err(format!("{count} of {KUNIT_TESTS} ran; {result}")) },
    );
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.group("host/", cargo);
    plan.group("kunit/", kunit);
}

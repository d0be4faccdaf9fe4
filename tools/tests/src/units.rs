// SPDX-License-Identifier: GPL-2.0

//! Unit tests: cargo's on the host, and KUnit's in a guest.
//!
//! Their names are read from the source, so one that is left out of a build fails.

use crate::{
    ferry::{Outcome, ferry, outcome, script},
    plan::Plan,
    report::Report,
};
use std::{collections::BTreeMap, fs, process::Command};
use walkdir::WalkDir;

/// The tests under `dir`. Those of KUnit have their suite in front.
fn tests_in(dir: &str) -> Vec<String> {
    let files = WalkDir::new(dir).sort_by_file_name().into_iter();
    let files = files.filter_entry(|entry| entry.file_name() != "target").flatten();
    let mut names = Vec::new();
    for file in files.filter(|file| file.path().extension().is_some_and(|end| end == "rs")) {
        let source = fs::read_to_string(file.path()).expect("cannot read a test's source");
        let (mut suite, mut marked) = (String::new(), false);
        for line in source.lines().map(str::trim) {
            marked |= line == "#[test]";
            if let Some(name) = line.strip_prefix("#[kunit_tests(") {
                suite = name.replace(")]", "/");
            } else if let Some(rest) = line.strip_prefix("fn ").filter(|_| marked) {
                names.push(format!("{suite}{}", rest.split('(').next().unwrap_or_default()));
                marked = false;
            }
        }
    }
    names
}

/// Records each of `names` by its entry in `passed`, and the run itself if only that failed.
fn judge(
    report: &mut Report<'_>,
    start: &str,
    names: &[String],
    passed: &BTreeMap<String, bool>,
    run: &Outcome,
) {
    // The output comes once, with the first failure.
    let mut output = Some(run.to_string());
    for name in names {
        let result = match passed.get(name) {
            Some(true) => Ok(()),
            Some(false) => Err(output.take().unwrap_or_default()),
            None => Err(output.take().unwrap_or_default() + "it did not run"),
        };
        report.record(&format!("{start}{name}"), result);
    }
    if let Some(output) = output.filter(|_| run.status != Some(0)) {
        report.record(&format!("{start}run"), Err(output));
    }
}

fn cargo(report: &mut Report<'_>, names: &[String]) {
    let arguments = "enter -- env -C tools cargo test --locked --release --no-fail-fast \
        --package ferry --package ferry-device --package ferry-layers --tests --";
    let run = outcome(Command::new("scripts/root").args(arguments.split(' ')).args(names));
    let mut passed = BTreeMap::new();
    for (path, verdict) in
        run.out.lines().filter_map(|line| line.strip_prefix("test ")?.split_once(" ... "))
    {
        let name = path.rsplit("::").next().unwrap_or_default();
        *passed.entry(name.into()).or_insert(true) &= verdict == "ok";
    }
    judge(report, "host/", names, &passed, &run);
}

fn kunit(report: &mut Report<'_>, names: &[String]) {
    let only = if let [name] = names { name.replace('/', ".") } else { "*".into() };
    let load = format!(
        "printf '{only}' >/sys/module/kunit/parameters/filter_glob && rmmod ferry &&
        insmod build/debug/ferry-kunit/ferry.ko && cat /sys/kernel/debug/kunit/{{ferry,rdma}}*/results"
    );
    let built = outcome(&mut ferry("prepare --kernel debug --kunit"));
    let run =
        if built.status == Some(0) { script("--kernel debug --share .", &load) } else { built };
    let (mut suite, mut passed) = ("", BTreeMap::new());
    // A suite's own lines are not indented, and its tests' are.
    for line in run.out.lines().filter_map(|line| line.strip_prefix("    ")) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#", "Subtest:", name] => suite = name,
            ["ok", _, name] => drop(passed.insert(format!("{suite}/{name}"), true)),
            ["ok", _, name, ..] | ["not", "ok", _, name, ..] => {
                passed.insert(format!("{suite}/{name}"), false);
            }
            _ => {}
        }
    }
    judge(report, "kunit/", names, &passed, &run);
}

fn add(plan: &mut Plan, start: &str, dir: &str, job: fn(&mut Report<'_>, &[String])) {
    let all = tests_in(dir);
    assert!(!all.is_empty(), "{dir} has no tests");
    let names = plan.pick(start, all);
    if !names.is_empty() {
        plan.add(start, move |report| job(report, &names));
    }
}

pub(crate) fn plan_host(plan: &mut Plan) {
    add(plan, "host/", "tools", cargo);
}

pub(crate) fn plan_kunit(plan: &mut Plan) {
    add(plan, "kunit/", "drivers", kunit);
}

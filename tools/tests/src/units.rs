// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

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
    let files = files
        .filter_entry(|entry| entry.file_name() != "target")
        .flatten();
    let mut names = Vec::new();
    for file in files.filter(|file| file.path().extension().is_some_and(|end| end == "rs")) {
        let source = fs::read_to_string(file.path()).expect("cannot read a test's source");
        let (mut suite, mut marked) = (String::new(), false);
        for line in source.lines().map(str::trim) {
            marked |= line == "#[test]";
            if let Some(name) = line.strip_prefix("#[kunit_tests(") {
                suite = name.replace(")]", "/");
            } else if let Some(rest) = line.strip_prefix("fn ").filter(|_| marked) {
                names.push(format!(
                    "{suite}{}",
                    rest.split('(').next().unwrap_or_default()
                ));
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
    let arguments = "toolchain -- env -C tools cargo test --locked --release --no-fail-fast \
        --package ferry --package ferry-bench --package ferry-device --package ferry-layers \
        --package ferry-guest --package ferry-protocol --package ferry-server --package ferry-setup \
        --tests --";
    let run = outcome(
        Command::new("build/ferry")
            .args(arguments.split(' '))
            .args(names),
    );
    let mut passed = BTreeMap::new();
    for (path, verdict) in run
        .out
        .lines()
        .filter_map(|line| line.strip_prefix("test ")?.split_once(" ... "))
    {
        let name = path.rsplit("::").next().unwrap_or_default();
        *passed.entry(name.into()).or_insert(true) &= verdict == "ok";
    }
    judge(report, "host/", names, &passed, &run);
}

/// A guest's command that loads the `ferry.ko` in `dir`, and prints the results of `only` its tests.
pub(crate) fn load(dir: &str, only: &str) -> String {
    format!(
        "printf '{only}' >/sys/module/kunit/parameters/filter_glob && rmmod ferry &&
        insmod {dir}/ferry.ko && cat /sys/kernel/debug/kunit/{{ferry,rdma}}*/results"
    )
}

/// Whether each test has passed, by KUnit's output.
fn kunit_results(output: &str) -> BTreeMap<String, bool> {
    let (mut suite, mut passed) = ("", BTreeMap::new());
    // A suite's own lines are not indented, and its tests' are.
    for line in output.lines().filter_map(|line| line.strip_prefix("    ")) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#", "Subtest:", name] => suite = name,
            ["ok", _, name] => drop(passed.insert(format!("{suite}/{name}"), true)),
            ["ok", _, name, ..] | ["not", "ok", _, name, ..] => {
                passed.insert(format!("{suite}/{name}"), false);
            }
            _ => {}
        }
    }
    passed
}

/// In the tree, each example of the `rdma` crate is a doctest. They are named by file and number.
fn doctests() -> Vec<String> {
    const CRATE: &str = "drivers/infiniband/rust/";
    let mut names = Vec::new();
    for file in WalkDir::new(CRATE)
        .sort_by_file_name()
        .into_iter()
        .flatten()
    {
        let source = fs::read_to_string(file.path()).unwrap_or_default();
        let path = file.path().to_string_lossy().replace(CRATE, "rdma/");
        let path = path
            .replace("rdma/rdma.rs", "rdma.rs")
            .replace("rdma/support/sig", "sync/sig");
        let name = |number| {
            let path = path.replace(['/', '.'], "_");
            format!("rust_doctests_kernel/rust_doctest_kernel_{path}_{number}")
        };
        names.extend((0..source.matches("```\n").count() / 2).map(name));
    }
    names
}

/// Judges the results of a kernel that has the series of patches.
pub(crate) fn judge_in_tree(report: &mut Report<'_>, start: &str, run: &Outcome) {
    let mut names = tests_in("drivers");
    names.retain(|name| !name.starts_with("rdma_examples/"));
    names.extend(doctests());
    judge(report, start, &names, &kunit_results(&run.out), run);
}

type Job = Box<dyn FnOnce(&mut Report<'_>, &[String]) + Send>;

fn add(plan: &mut Plan, start: &str, dir: &str, job: Job) {
    let all = tests_in(dir);
    assert!(!all.is_empty(), "{dir} has no tests");
    let names = plan.pick(start, all);
    if !names.is_empty() {
        plan.add(start, move |report| job(report, &names));
    }
}

pub(crate) fn plan_host(plan: &mut Plan) {
    add(plan, "host/", "tools", Box::new(cargo));
}

/// `boot` gets the pattern for [`load`].
pub(crate) fn add_kunit(
    plan: &mut Plan,
    start: &str,
    boot: impl FnOnce(&str) -> Outcome + Send + 'static,
) {
    let own = start.to_owned();
    let job = move |report: &mut Report<'_>, names: &[String]| {
        let run = boot(&if let [name] = names {
            name.replace('/', ".")
        } else {
            "*".into()
        });
        judge(report, &own, names, &kunit_results(&run.out), &run);
    };
    add(plan, start, "drivers", Box::new(job));
}

pub(crate) fn plan_kunit(plan: &mut Plan) {
    add_kunit(plan, "kunit/", |only| {
        let built = outcome(&mut ferry("prepare --kernel debug --kunit"));
        let load = load("build/debug/ferry-kunit", only);
        if built.status == Some(0) {
            script("--kernel debug --share .", &load)
        } else {
            built
        }
    });
}

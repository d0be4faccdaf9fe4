// SPDX-License-Identifier: GPL-2.0

//! rdma-core's own tests. A list names those that must pass, and any other may only skip.

use crate::{
    ferry::{self, Outcome, outcome, under_both},
    plan::Plan,
    report::Report,
};
use std::collections::BTreeMap;

const TESTS: usize = 201;

/// Each test's verdict in the output of Python's unittest.
fn verdicts(output: &str) -> BTreeMap<String, String> {
    let (mut verdicts, mut name) = (BTreeMap::new(), "");
    for line in output.lines() {
        if let Some((_, rest)) = line.split_once(" (tests.").filter(|_| line.starts_with("test")) {
            name = rest.split(')').next().unwrap_or_default();
        }
        // What pyverbs prints during a test pushes the verdict to a line of its own.
        let last = line.rsplit(" ... ").next().unwrap_or_default();
        let verdict = last.split(' ').next().unwrap_or_default();
        if ["ok", "skipped", "FAIL", "ERROR"].contains(&verdict) {
            verdicts.insert(name.into(), verdict.into());
        }
    }
    verdicts
}

/// With no `names`, all tests run.
fn run(options: &str, names: &[String]) -> Outcome {
    let mut command = ferry::run(&format!("{options} --share ."));
    outcome(command.arg("tools/tests/guest/pyverbs.sh").args(names))
}

/// Each of `required` must have passed in all of the runs.
fn judge(report: &mut Report<'_>, start: &str, required: &[String], runs: &[Outcome]) {
    let all: Vec<_> = runs.iter().map(|run| verdicts(&run.out)).collect();
    for name in required {
        let each: Vec<_> = all.iter().map(|run| run.get(name).map(String::as_str)).collect();
        let passed = each.iter().all(|&verdict| verdict == Some("ok"));
        let result = if passed { Ok(()) } else { Err(format!("{each:?}")) };
        report.record(&format!("{start}{name}"), result);
    }
}

fn the_rest_skip(list: &[String], runs: &[Outcome]) -> Result<(), String> {
    let complaints = runs.iter().filter_map(|run| {
        let verdicts = verdicts(&run.out);
        let wanted = |name| if list.contains(name) { "ok" } else { "skipped" };
        let odd: Vec<_> = verdicts.iter().filter(|&(name, got)| got != wanted(name)).collect();
        let fine = odd.is_empty() && verdicts.len() == TESTS && run.status == Some(0);
        (!fine).then(|| format!("{run}\n{} tests; unexpected: {odd:?}\n", verdicts.len()))
    });
    let complaints: String = complaints.collect();
    if complaints.is_empty() { Ok(()) } else { Err(complaints) }
}

fn add(plan: &mut Plan, start: &'static str, list: &str, runs: fn(&[String]) -> Vec<Outcome>) {
    let list = Vec::from_iter(list.lines().filter(|line| !line.starts_with('#')).map(String::from));
    let (names, rest) = (plan.pick(start, list.clone()), format!("{start}the_rest_skip"));
    let whole = plan.wants(&rest);
    if whole || !names.is_empty() {
        plan.add(start, move |report| {
            let runs = runs(if whole { &[] } else { &names });
            judge(report, start, &names, &runs);
            if whole {
                report.record(&rest, the_rest_skip(&list, &runs));
            }
        });
    }
}

pub(crate) fn plan(plan: &mut Plan) {
    add(plan, "pyverbs/efa/", include_str!("../pyverbs-passing.txt"), |names| {
        under_both(|driver| run(&format!("--driver {driver}"), names)).into()
    });
    add(plan, "pyverbs/roce/", include_str!("../pyverbs-passing-roce.txt"), |names| {
        vec![run("--device roce", names)]
    });
}

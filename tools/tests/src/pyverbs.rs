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

fn run(options: &str) -> Outcome {
    outcome(ferry::run(&format!("{options} --share .")).arg("tools/tests/guest/pyverbs.sh"))
}

/// Records each test of the list, which must have passed in all of the runs.
fn judge(report: &mut Report<'_>, start: &str, list: &str, runs: &[Outcome]) {
    let all: Vec<_> = runs.iter().map(|run| verdicts(&run.out)).collect();
    let required: Vec<&str> = list.lines().filter(|line| !line.starts_with('#')).collect();
    for &name in &required {
        let each: Vec<_> = all.iter().map(|run| run.get(name).map(String::as_str)).collect();
        let passed = each.iter().all(|&verdict| verdict == Some("ok"));
        let result = if passed { Ok(()) } else { Err(format!("{each:?}")) };
        report.record(&format!("{start}{name}"), result);
    }
    let complaints = runs.iter().zip(&all).filter_map(|(run, verdicts)| {
        let wanted = |name: &str| if required.contains(&name) { "ok" } else { "skipped" };
        let odd: Vec<_> = verdicts.iter().filter(|&(name, got)| got != wanted(name)).collect();
        let fine = odd.is_empty() && verdicts.len() == TESTS && run.status == Some(0);
        (!fine).then(|| format!("{run}\n{} tests; unexpected: {odd:?}\n", verdicts.len()))
    });
    let complaints: String = complaints.collect();
    let result = if complaints.is_empty() { Ok(()) } else { Err(complaints) };
    report.record(&format!("{start}the_rest_skip"), result);
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.group("pyverbs/efa/", |report| {
        let runs = under_both(|driver| run(&format!("--driver {driver}")));
        judge(report, "pyverbs/efa/", include_str!("../pyverbs-passing.txt"), &runs);
    });
    plan.group("pyverbs/roce/", |report| {
        let list = include_str!("../pyverbs-passing-roce.txt");
        judge(report, "pyverbs/roce/", list, &[run("--device roce")]);
    });
}

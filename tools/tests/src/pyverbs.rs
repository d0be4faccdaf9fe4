// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! rdma-core's own tests. A list names those that must pass, and any other may only skip.

use crate::{
    ferry::{self, Outcome, outcome, under_both},
    plan::Plan,
    report::Report,
};
use std::collections::BTreeMap;

const TESTS: usize = 201;
const PASSING_ON_EFA: &str = include_str!("../pyverbs-passing.txt");
const PASSING_ON_ROCE: &str = include_str!("../pyverbs-passing-roce.txt");

/// Each test's verdict in the output of Python's unittest.
fn verdicts(output: &str) -> BTreeMap<String, String> {
    let (mut verdicts, mut name) = (BTreeMap::new(), "");
    for line in output.lines() {
        if let Some((_, rest)) = line
            .split_once(" (tests.")
            .filter(|_| line.starts_with("test"))
        {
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

/// Each of `required` must have passed.
fn judge(report: &mut Report<'_>, start: &str, required: &[String], run: &Outcome) {
    let verdicts = verdicts(&run.out);
    for name in required {
        let verdict = verdicts.get(name).map(String::as_str);
        let result = if verdict == Some("ok") {
            Ok(())
        } else {
            Err(format!("{verdict:?}"))
        };
        report.record(&format!("{start}{name}"), result);
    }
}

fn the_rest_skip(list: &[String], run: &Outcome) -> Result<(), String> {
    let verdicts = verdicts(&run.out);
    let wanted = |name| if list.contains(name) { "ok" } else { "skipped" };
    let odd: Vec<_> = verdicts
        .iter()
        .filter(|&(name, got)| got != wanted(name))
        .collect();
    if odd.is_empty() && verdicts.len() == TESTS && run.status == Some(0) {
        return Ok(());
    }
    Err(format!(
        "{run}\n{} tests; unexpected: {odd:?}\n",
        verdicts.len()
    ))
}

fn add(plan: &mut Plan, start: &'static str, list: &str, options: &'static str) {
    let list = Vec::from_iter(
        list.lines()
            .filter(|line| !line.starts_with('#'))
            .map(String::from),
    );
    let (names, rest) = (
        plan.pick(start, list.clone()),
        format!("{start}the_rest_skip"),
    );
    let whole = plan.wants(&rest);
    if whole || !names.is_empty() {
        plan.add(start, move |report| {
            let outcome = run(options, if whole { &[] } else { &names });
            judge(report, start, &names, &outcome);
            if whole {
                report.record(&rest, the_rest_skip(&list, &outcome));
            }
        });
    }
}

/// The verdicts in Debian's forky, which must have rdma-core 65 or later. None may be a failure.
fn run_in_forky(options: &str) -> BTreeMap<String, String> {
    let script = "dpkg --compare-versions $(dpkg-query -W -f '${Version}' libibverbs1) gt 65~ && \
        tools/tests/guest/pyverbs.sh";
    let run = ferry::script(&format!("--suite forky --share . {options}"), script).expect_status(0);
    let all = verdicts(&run.out);
    let failed = Vec::from_iter(
        all.iter()
            .filter(|(_, it)| !["ok", "skipped"].contains(&it.as_str())),
    );
    assert!(failed.is_empty() && all.len() >= TESTS, "{run}\n{failed:?}");
    println!(
        "{options}: {} of {} pass, and the others skip",
        passed(&all),
        all.len()
    );
    all
}

fn passed(verdicts: &BTreeMap<String, String>) -> usize {
    verdicts.values().filter(|&verdict| verdict == "ok").count()
}

fn forky_on_efa(profile: &str) {
    let [ours, theirs] =
        under_both(|driver| run_in_forky(&format!("--driver {driver} --profile {profile}")));
    assert_eq!(ours, theirs);
    let own = Vec::from_iter(ours.iter().filter(|(name, _)| name.starts_with("test_efa")));
    // The oldest generation has no reads and writes.
    let lacks = |name: &str| profile == "efa0" && name.contains("_srd_rdma_");
    let as_expected = own
        .iter()
        .all(|(name, verdict)| (*verdict == "ok") != lacks(name));
    assert!(own.len() > 20 && as_expected, "{own:#?}");
}

fn forky_on_roce() {
    let before = PASSING_ON_ROCE
        .lines()
        .filter(|line| !line.starts_with('#'))
        .count();
    let now = run_in_forky("--device roce");
    assert!(
        passed(&now) >= before,
        "{before} pass under rdma-core 56, but now: {now:#?}"
    );
}

pub(crate) fn plan(plan: &mut Plan) {
    add(plan, "pyverbs/efa/", PASSING_ON_EFA, "");
    add(plan, "pyverbs/roce/", PASSING_ON_ROCE, "--device roce");
}

pub(crate) fn stress(plan: &mut Plan) {
    for profile in ["efa0", "efa1", "efa2", "efa3"] {
        plan.test_alone(&format!("stress/pyverbs/forky/{profile}"), move || {
            forky_on_efa(profile)
        });
    }
    plan.test("stress/pyverbs/forky/roce", forky_on_roce);
    add(
        plan,
        "stress/pyverbs/c_driver/",
        PASSING_ON_EFA,
        "--driver efa",
    );
    add(
        plan,
        "stress/pyverbs/packets/",
        PASSING_ON_ROCE,
        "--device roce --link packets",
    );
}

// SPDX-License-Identifier: GPL-2.0

//! Our driver beside the C driver: the same programs must see the same things.

use crate::{
    ferry::{self, outcome, under_both},
    report::Report,
};
use std::collections::BTreeMap;

/// The tests of rdma-core that must pass. Any other may only skip.
const MUST_PASS: &str = include_str!("../pyverbs-passing.txt");
const PYVERBS_TESTS: usize = 201;

/// Lines of `describe.sh` that differ, by their start. Documentation/ names each of them.
const DIFFERENCES: [&str; 5] = [
    "call create_cq(ep) raw.by_write",
    "infiniband/efa_0/hw_counters/cmds_err ",
    "infiniband/efa_0/hw_counters/completed_cmds ",
    "infiniband/efa_0/hw_counters/submitted_cmds ",
    "driver ",
];

/// Settings, and what a program sees under them.
const VARIANTS: [(&str, &str); 4] = [
    (
        "admin-format=0.1 pci-id=efa0 rdma-read=off rdma-write=off rnr-retry=off max-eq=0",
        "id=efa0 max_qp=256 caps=0x4 remote_write=EOPNOTSUPP events=EOPNOTSUPP",
    ),
    (
        "admin-format=0.2 pci-id=efa1 unsolicited-write=off max-qp=5 sub-cqs=1",
        "id=efa1 max_qp=5 caps=0xf remote_write=0 events=0",
    ),
    (
        "pci-id=efa3 max-tx-batch=2 min-sq-depth=32 dma-width=32 link-gbps=400",
        "id=efa3 max_qp=256 caps=0x1f remote_write=0 events=0",
    ),
    (
        "pci-id=efa4 dma-width=64 link-gbps=0 sub-cqs=4 max-eq=1",
        "id=efa4 max_qp=256 caps=0x1f remote_write=0 events=0",
    ),
];

fn output_of(driver: &str, options: &str, command: &[&str]) -> String {
    outcome(ferry::run(&format!("--driver {driver} --share . {options}")).args(command))
        .expect_status(0)
        .out
}

fn descriptions() {
    let [ours, theirs] =
        under_both(|driver| output_of(driver, "", &["tools/tests/guest/describe.sh"]));
    let refused =
        ours.lines().filter(|line| line.starts_with("call ") && !line.ends_with(": 0")).count();
    assert!(
        refused >= 100 && ours.contains("hw_counters/rx_drops") && ours.contains("PORT_ACTIVE"),
        "{ours}"
    );
    assert_eq!(ours.lines().count(), theirs.lines().count(), "ours:\n{ours}\ntheirs:\n{theirs}");
    let differing: Vec<(&str, &str)> =
        ours.lines().zip(theirs.lines()).filter(|(one, other)| one != other).collect();
    let known = differing.len() == DIFFERENCES.len()
        && differing.iter().zip(DIFFERENCES).all(|((line, _), start)| line.starts_with(start));
    assert!(known, "(ferry, efa): {differing:#?}");
}

fn variant(settings: &str, expected: &str) {
    let options: String =
        settings.split_whitespace().flat_map(|setting| [" --set ", setting]).collect();
    let script =
        "build/tests/verbs adapt && ibv_devinfo -v && rdma statistic | grep -o '[a-z_]*' | xargs";
    let [ours, theirs] = under_both(|driver| output_of(driver, &options, &["sh", "-c", script]));
    assert_eq!(ours, theirs);
    assert_eq!(ours.lines().next(), Some(expected));
}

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

fn pyverbs(report: &mut Report) {
    let command = |driver: &str| {
        outcome(
            ferry::run(&format!("--driver {driver} --share .")).arg("tools/tests/guest/pyverbs.sh"),
        )
    };
    let results = under_both(command);
    let [ours, theirs] = [&results[0], &results[1]].map(|result| verdicts(&result.out));
    let required: Vec<&str> = MUST_PASS.lines().filter(|line| !line.starts_with('#')).collect();
    for &name in &required {
        let both = [ours.get(name), theirs.get(name)];
        let passed = both.iter().all(|verdict| verdict.is_some_and(|verdict| verdict == "ok"));
        report.record(
            &format!("pyverbs/{name}"),
            if passed { Ok(()) } else { Err(format!("(ferry, efa): {both:?}")) },
        );
    }
    let expected = |(name, verdict): (&String, &String)| {
        verdict == if required.contains(&name.as_str()) { "ok" } else { "skipped" }
    };
    let same = ours == theirs && ours.len() == PYVERBS_TESTS && ours.iter().all(expected);
    let result = match same && results.iter().all(|result| result.status == Some(0)) {
        true => Ok(()),
        false => {
            let odd = ours.iter().chain(&theirs).filter(|&entry| !expected(entry));
            let odd: Vec<_> = odd.collect();
            Err(format!(
                "ferry: {}\nefa: {}\n{} tests; unexpected: {odd:?}",
                results[0],
                results[1],
                ours.len()
            ))
        }
    };
    report.record("pyverbs/the_rest_skip_under_both_drivers", result);
}

pub(crate) fn run(report: &mut Report) {
    report.test("comparison/devinfo_sysfs_and_errnos", descriptions);
    for (settings, expected) in VARIANTS {
        report.test(&format!("comparison/{}", settings.replace(' ', ",")), || {
            variant(settings, expected)
        });
    }
    if report.wants("pyverbs/") {
        pyverbs(report);
    }
}

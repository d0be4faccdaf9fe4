// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Our driver beside the C driver: the same programs must see the same things.

use crate::{
    ferry::{self, outcome, under_both},
    plan::Plan,
};

/// Lines of `describe.sh` that differ, by their start. Documentation/ names each of them.
const DIFFERENCES: [&str; 5] = [
    "call create_cq(ep) raw.by_write",
    "infiniband/efa_0/hw_counters/cmds_err ",
    "infiniband/efa_0/hw_counters/completed_cmds ",
    "infiniband/efa_0/hw_counters/submitted_cmds ",
    "driver ",
];

/// A profile and settings, and what a program sees under them.
const VARIANTS: [(&str, &str); 4] = [
    (
        "efa0 admin-format=0.1 rnr-retry=off max-eq=0",
        "id=efa0 max_qp=256 caps=0x4 remote_write=EOPNOTSUPP events=EOPNOTSUPP",
    ),
    (
        "efa1 admin-format=0.2 unsolicited-write=off max-qp=5 pci-express=off",
        "id=efa1 max_qp=5 caps=0xf remote_write=0 events=0",
    ),
    (
        "efa3 max-tx-batch=2 min-sq-depth=32 dma-width=32",
        "id=efa3 max_qp=256 caps=0x1f remote_write=0 events=0",
    ),
    (
        "efa2 pci-id=efa4 dma-width=64 link-gbps=0 sub-cqs=4 max-eq=1",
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
    let refused = ours
        .lines()
        .filter(|line| line.starts_with("call ") && !line.ends_with(": 0"))
        .count();
    assert!(
        refused >= 100 && ours.contains("hw_counters/rx_drops") && ours.contains("PORT_ACTIVE"),
        "{ours}"
    );
    assert_eq!(
        ours.lines().count(),
        theirs.lines().count(),
        "ours:\n{ours}\ntheirs:\n{theirs}"
    );
    let differing: Vec<(&str, &str)> = ours
        .lines()
        .zip(theirs.lines())
        .filter(|(one, other)| one != other)
        .collect();
    let known = differing.len() == DIFFERENCES.len()
        && differing
            .iter()
            .zip(DIFFERENCES)
            .all(|((line, _), start)| line.starts_with(start));
    assert!(known, "(ferry, efa): {differing:#?}");
}

fn variant(settings: &str, expected: &str) {
    let options = format!("--profile {}", settings.replace(' ', " --set "));
    let script =
        "build/tests/verbs adapt && ibv_devinfo -v && rdma statistic | grep -o '[a-z_]*' | xargs";
    let [ours, theirs] = under_both(|driver| output_of(driver, &options, &["sh", "-c", script]));
    assert_eq!(ours, theirs);
    assert_eq!(ours.lines().next(), Some(expected));
}

fn variants(plan: &mut Plan, group: &str, variants: &[(&'static str, &'static str)]) {
    for &(settings, expected) in variants {
        plan.test(
            &format!("{group}/{}", settings.replace(' ', ",")),
            move || variant(settings, expected),
        );
    }
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("comparison/devinfo_sysfs_and_errnos", descriptions);
    variants(plan, "comparison", &VARIANTS[..2]);
}

pub(crate) fn stress(plan: &mut Plan) {
    variants(plan, "stress/comparison", &VARIANTS[2..]);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry.ko` beside the kernel's C driver for EFA: programs must see the same under both.
//!
//! A *profile*, `efa0` to `efa3`, is the generation of EFA that the device emulates. `verbs` is the
//! test program in `tools/tests/verbs`.

use crate::{
    runner::{Plan, add_tests},
    support::{Run, Steps, ferry_run, under_both_drivers},
};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("comparison.sh");

/// How the lines of `tools/tests/guest/describe.sh` start that differ between the drivers.
/// `Documentation/infiniband/ferry.rst` explains each of these differences.
const KNOWN_DIFFERENCES: [&str; 5] = [
    "call create_cq(ep) raw.by_write",
    "infiniband/efa_0/hw_counters/cmds_err ",
    "infiniband/efa_0/hw_counters/completed_cmds ",
    "infiniband/efa_0/hw_counters/submitted_cmds ",
    "driver ",
];

/// A device other than the default one.
struct Variant {
    /// A profile, and then values for `--set`.
    settings: &'static str,
    /// What `verbs adapt` prints of the device's abilities: its PCI device ID, `max_qp`, efadv's
    /// `device_caps`, and the errnos of asking for remote write access and for completion events.
    summary: &'static str,
}

const VARIANTS: &[Variant] = &[
    Variant {
        settings: "efa0 admin-format=0.1 rnr-retry=off max-eq=0",
        summary: "id=efa0 max_qp=256 caps=0x4 remote_write=EOPNOTSUPP events=EOPNOTSUPP",
    },
    Variant {
        settings: "efa1 admin-format=0.2 unsolicited-write=off max-qp=5 pci-express=off",
        summary: "id=efa1 max_qp=5 caps=0xf remote_write=0 events=0",
    },
];

const STRESS_VARIANTS: &[Variant] = &[
    Variant {
        settings: "efa3 max-tx-batch=2 min-sq-depth=32 dma-width=32",
        summary: "id=efa3 max_qp=256 caps=0x1f remote_write=0 events=0",
    },
    Variant {
        settings: "efa2 pci-id=efa4 dma-width=64 link-gbps=0 sub-cqs=4 max-eq=1",
        summary: "id=efa4 max_qp=256 caps=0x1f remote_write=0 events=0",
    },
];

/// The drivers differ in nothing that `tools/tests/guest/describe.sh` prints, but for the known
/// differences.
fn devinfo_sysfs_and_errnos() {
    let description = under_both_drivers(|driver| {
        let mut run = ferry_run(&format!("--driver {driver} --share ."));
        run.arg("tools/tests/guest/describe.sh").succeed()
    });
    let ferry = description
        .ferry
        .expect_stdout("hw_counters/rx_drops")
        .expect_stdout("PORT_ACTIVE");
    let efa = description.efa;
    // Comparing errnos proves little unless many calls fail. The minimum of 100 is arbitrary.
    let is_refused_call = |line: &&str| line.starts_with("call ") && !line.ends_with(": 0");
    assert!(
        ferry.stdout.lines().filter(is_refused_call).count() >= 100,
        "{ferry}"
    );
    assert_eq!(
        ferry.stdout_lines().len(),
        efa.stdout_lines().len(),
        "ferry: {ferry}\nefa: {efa}"
    );

    // Both drivers' lines come in the same order, which is also that of `KNOWN_DIFFERENCES`.
    let mut differences: Vec<(&str, &str)> = ferry.stdout.lines().zip(efa.stdout.lines()).collect();
    differences.retain(|(ferry_line, efa_line)| ferry_line != efa_line);
    assert_eq!(
        differences.len(),
        KNOWN_DIFFERENCES.len(),
        "(ferry, efa): {differences:#?}"
    );
    for ((ferry_line, _), known) in differences.iter().zip(KNOWN_DIFFERENCES) {
        assert!(
            ferry_line.starts_with(known),
            "(ferry, efa): {differences:#?}"
        );
    }
}

/// Both drivers describe the variant alike, and as its `summary` has it.
fn compare_variant(variant: &Variant) {
    // `settings` becomes the text after `--profile`, as in `efa0 --set KEY=VALUE --set KEY=VALUE`.
    let settings = variant.settings.replace(' ', " --set ");
    let description = under_both_drivers(|driver| {
        let options = format!("--driver {driver} --share . --profile {settings}");
        STEPS
            .in_guests(&options, "guest_describes_the_device")
            .succeed()
            .stdout
    });
    assert_eq!(description.ferry, description.efa);
    assert_eq!(description.ferry.lines().next(), Some(variant.summary));
}

fn add_variants(plan: &mut Plan, group: &str, variants: &'static [Variant]) {
    for variant in variants {
        plan.test(
            &format!("{group}/{}", variant.settings.replace(' ', ",")),
            || compare_variant(variant),
        );
    }
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(plan, "comparison", [devinfo_sysfs_and_errnos]);
    add_variants(plan, "comparison", VARIANTS);
}

/// Adds this file's tests of `make stress PART=efa`.
pub(crate) fn stress(plan: &mut Plan) {
    add_variants(plan, "stress/comparison", STRESS_VARIANTS);
}

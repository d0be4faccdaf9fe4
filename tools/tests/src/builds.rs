// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The tests on kernels that take too long to build for `make test-debug`: for arm64, with CFI, and with
//! the series of patches.

use crate::{
    efa,
    ferry::{Outcome, outcome, script},
    plan::Plan,
    report::Report,
    suite::Suite,
    units,
};
use std::{
    process::{Command, Stdio},
    sync::Once,
};

/// The debug kernel with CFI and the kernel's clients.
pub(crate) const CFI: &str = "--kernel build/kernels/cfi";
const PATCHED: &str = "--kernel build/kernels/patched";
const ARM64: [&str; 2] = ["arm64-4k", "arm64-64k"];
const KERNEL_VERBS: &[&str] = &["ud", "errors", "chain", "packed", "drain"];

#[track_caller]
fn host(command: &str) -> Outcome {
    let words = Vec::from_iter(command.split_whitespace());
    outcome(Command::new(words[0]).args(&words[1..])).expect_status(0)
}

pub(crate) fn build_cfi() {
    static BUILT: Once = Once::new();
    BUILT.call_once(|| drop(host("scripts/build-kernel cfi")));
}

pub(crate) fn cfi(plan: &mut Plan) {
    units::add_kunit(plan, "cfi/kunit/", |only| {
        build_cfi();
        host("mkdir -p build/kernels/cfi.kunit");
        host(
            "scripts/build-kernel cfi -- M=/src MO=/src/build/kernels/cfi.kunit \
            CONFIG_FERRY_KUNIT_TEST=y modules",
        );
        script(
            &format!("{CFI} --share ."),
            &units::load("build/kernels/cfi.kunit", only),
        )
    });
    let efa = efa::verbs(Suite::new("cfi/efa", CFI)).after(build_cfi);
    efa.cases("guest/kernel_verbs.sh", KERNEL_VERBS)
        .add_to(plan);
    // With these the core calls every operation that takes an enum.
    Suite::new("cfi/roce", &format!("{CFI} --device roce"))
        .after(build_cfi)
        .files(&[
            "verbs/operations.c",
            "verbs/resizing.c",
            "verbs/paging.c",
            "verbs/details.c",
        ])
        .files(&[
            "verbs/windows.c",
            "verbs/sharing.c",
            "guest/roce_kernel_verbs.sh",
        ])
        .add_to(plan);
}

/// `options` are a kernel and a driver.
fn arm64_guest(options: &str) -> Command {
    static PREPARED: [Once; ARM64.len()] = [const { Once::new() }; ARM64.len()];
    let index = ARM64
        .iter()
        .position(|it| options.starts_with(it))
        .expect("no such kernel");
    PREPARED[index]
        .call_once(|| drop(host(&format!("tools/tests/arm64/prepare {}", ARM64[index]))));
    let mut command = Command::new("tools/tests/arm64/run");
    command.args(options.split(' ')).stdin(Stdio::null());
    command
}

pub(crate) fn arm64(plan: &mut Plan) {
    for kernel in ARM64 {
        for driver in ["ferry", "efa"] {
            let suite = Suite::new(&format!("{kernel}/{driver}"), &format!("{kernel} {driver}"));
            let kernel_verbs = if driver == "ferry" { KERNEL_VERBS } else { &[] };
            efa::verbs(suite.launcher(arm64_guest))
                .cases("guest/kernel_verbs.sh", kernel_verbs)
                // It needs libferry, which is built only for x86-64.
                .without("no_direct_verbs_of_roce")
                .add_to(plan);
        }
        units::add_kunit(plan, &format!("{kernel}/kunit/"), move |only| {
            let load = units::load(&format!("build/arm64/{kernel}/ferry-kunit"), only);
            outcome(arm64_guest(&format!("{kernel} ferry")).args(["bash", "-c", &load]))
        });
    }
}

/// The tree's own driver, as `setting` has it, passes KUnit and moves data.
fn patched(report: &mut Report<'_>, name: &str, setting: &str) {
    host(&format!(
        "scripts/build-kernel patched CONFIG_WERROR=y CONFIG_RUST_RDMA_ABSTRACTIONS=y \
        CONFIG_INFINIBAND_FERRY={setting} CONFIG_INFINIBAND_FERRY_KUNIT_TEST=y \
        CONFIG_RUST_KUNIT_TESTS=y CONFIG_RUST_RDMA_KUNIT_TEST=y CONFIG_RUST_KERNEL_DOCTESTS=y \
        CONFIG_KUNIT_DEBUGFS=y"
    ));
    let file = script(PATCHED, "modinfo -F filename ferry")
        .expect_status(0)
        .out;
    let wanted = if setting == "y" {
        "(builtin)"
    } else {
        "kernel/drivers/infiniband/hw/ferry/"
    };
    assert!(file.contains(wanted), "the guest's driver is {file}");

    let results = script(PATCHED, "cat /sys/kernel/debug/kunit/*/results");
    units::judge_in_tree(report, &format!("{name}/kunit/"), &results);
    for (transport, device, case) in [
        ("srd", "efa", "programs.sh:srd_transfer_sample"),
        ("rc", "roce", "roce_programs.sh:ibv_rc_pingpong"),
    ] {
        let options = format!("{PATCHED} --device {device} --guests 2 --share .");
        let run = script(
            &options,
            &format!("tools/tests/guest/run.sh tools/tests/guest/{case}"),
        );
        assert!(run.out.starts_with("ok "), "{run}");
        run.expect_status(0);
        report.record(&format!("{name}/{transport}"), Ok(()));
    }
}

/// These share one tree, and each builds on the one before.
pub(crate) fn patches(plan: &mut Plan) {
    let steps = plan.pick(
        "patches/",
        ["each_builds", "module", "built_in"].map(String::from),
    );
    plan.add("patches/", move |report| {
        for step in steps {
            let name = format!("patches/{step}");
            match &*step {
                "module" => patched(report, &name, "m"),
                "built_in" => patched(report, &name, "y"),
                _ => {
                    host("scripts/patches/check");
                    report.record(&name, Ok(()));
                }
            }
        }
    });
}

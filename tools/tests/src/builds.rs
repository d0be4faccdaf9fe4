// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The tests on kernels that take too long to build for `make test-debug`: for arm64, with
//! control-flow integrity (CFI), and with the series of patches.
//!
//! The patches add Ferry to the kernel's own tree. The *debug kernel* is Ferry's build of Linux
//! with KASAN, lockdep and the like. A *suite* is a list of test cases, from scripts and C files in
//! `tools/tests`, that share one boot.

use crate::{
    efa,
    runner::{Plan, Results},
    support::{Run, Suite, ferry, ferry_run, in_guests, ktap},
    units,
};
use std::{
    process::{Command, Stdio},
    sync::Once,
};

/// The option for the debug kernel with CFI and the kernel's RDMA clients. See [`build_cfi`].
pub(crate) const CFI_KERNEL: &str = "--kernel build/kernels/cfi";
const PATCHED_KERNEL: &str = "--kernel build/kernels/patched";
/// The kernels for arm64, named by their page size.
const ARM64_KERNELS: [&str; 2] = ["arm64-4k", "arm64-64k"];

/// Runs `ferry test-kernel`, which builds in `build/kernels/NAME`. NAME is the first word of
/// `arguments`.
#[track_caller]
fn build_kernel(arguments: &str) {
    ferry(&format!("test-kernel {arguments}")).succeed();
}

/// Builds the kernel with CFI, once for all tests.
pub(crate) fn build_cfi() {
    static BUILT: Once = Once::new();
    BUILT.call_once(|| build_kernel("cfi"));
}

/// Adds the tests of `make test-cfi`.
pub(crate) fn cfi(plan: &mut Plan) {
    units::add_kunit(plan, "cfi/kunit/", || {
        // `M=` is the checkout, which the build sees at /src, and `MO=` gets the modules.
        let module_dir = "build/kernels/cfi.kunit";
        build_cfi();
        std::fs::create_dir_all(module_dir).expect("cannot make a directory");
        build_kernel(&format!(
            "cfi -- M=/src MO=/src/{module_dir} CONFIG_FERRY_KUNIT_TEST=y modules"
        ));
        let mut run = ferry_run(&format!("{CFI_KERNEL} --share ."));
        run.args(units::kunit_command(module_dir)).outcome()
    });
    efa::with_verbs_cases(Suite::new("cfi/efa", CFI_KERNEL))
        .set_up(build_cfi)
        .cases("guest/kernel_verbs.sh", efa::LOOPBACK_KERNEL_VERBS)
        .add_to(plan);
    // These files make ib_core call every operation that takes an enum. CFI checks the function's
    // type at such a call, and C and Rust can disagree on an enum's type.
    Suite::new("cfi/roce", &format!("{CFI_KERNEL} --device roce"))
        .set_up(build_cfi)
        .files(&[
            "verbs/operations.c",
            "verbs/resizing.c",
            "verbs/paging.c",
            "verbs/roce_queries.c",
            "verbs/windows.c",
            "verbs/sharing.c",
            "guest/roce_kernel_verbs.sh",
        ])
        .add_to(plan);
}

/// A command that runs its further arguments in an arm64 guest. `options` is `KERNEL DRIVER`: one
/// of `ARM64_KERNELS`, and `ferry` for Ferry's driver or `efa` for the kernel's C driver.
fn arm64_guest(options: &str) -> Command {
    static PREPARED: [Once; ARM64_KERNELS.len()] = [const { Once::new() }; ARM64_KERNELS.len()];

    let (kernel, driver) = options.split_once(' ').expect("no driver is named");
    let index = ARM64_KERNELS.iter().position(|name| *name == kernel);
    PREPARED[index.expect("there is no such kernel")].call_once(|| {
        Command::new("tools/tests/arm64/prepare")
            .arg(kernel)
            .succeed();
    });
    let mut command = Command::new("tools/tests/arm64/run");
    command.args([kernel, driver]).stdin(Stdio::null());
    command
}

/// Adds the tests of `make test-arm64`.
pub(crate) fn arm64(plan: &mut Plan) {
    for kernel in ARM64_KERNELS {
        for driver in ["ferry", "efa"] {
            let suite = Suite::new(&format!("{kernel}/{driver}"), &format!("{kernel} {driver}"));
            let mut suite = efa::with_verbs_cases(suite.launcher(arm64_guest))
                // The case needs libferry, the RoCE device's rdma-core provider, which is built
                // only for x86-64.
                .without("no_direct_verbs_of_roce");
            if driver == "ferry" {
                suite = suite.cases("guest/kernel_verbs.sh", efa::LOOPBACK_KERNEL_VERBS);
            }
            suite.add_to(plan);
        }
        units::add_kunit(plan, &format!("{kernel}/kunit/"), move || {
            let kunit = units::kunit_command(&format!("build/arm64/{kernel}/ferry-kunit"));
            arm64_guest(&format!("{kernel} ferry"))
                .args(kunit)
                .outcome()
        });
    }
}

/// How the patched kernel has the RDMA core, the `rdma` crate and the drivers.
#[derive(Clone, Copy)]
enum Linkage {
    Module,
    BuiltIn,
}

/// Builds the patched kernel with its own copy of the driver, which must pass KUnit, share the
/// `rdma` crate with a second driver, and move data on both devices.
///
/// The tests' names start with `group`. The two devices are the emulated EFA and RoCE NICs.
fn test_patched_kernel(results: &mut Results, group: &str, linkage: Linkage) {
    let (setting, module_file) = match linkage {
        Linkage::Module => ("m", "kernel/drivers/infiniband/hw/ferry/"),
        Linkage::BuiltIn => ("y", "(builtin)"),
    };
    build_kernel(&format!(
        "patched CONFIG_WERROR=y CONFIG_KUNIT_DEBUGFS=y CONFIG_INFINIBAND={setting} \
        CONFIG_INFINIBAND_USER_ACCESS={setting} CONFIG_INFINIBAND_USER_MAD={setting} \
        CONFIG_RUST_RDMA_ABSTRACTIONS={setting} CONFIG_RUST_RDMA_KUNIT_TEST=y \
        CONFIG_INFINIBAND_FERRY={setting} CONFIG_INFINIBAND_FERRY_KUNIT_TEST=y"
    ));
    in_guests(PATCHED_KERNEL, "modinfo -F filename ferry")
        .expect_status(0)
        .expect_stdout(module_file);

    // The KUnit suites have run during the boot.
    let kunit = in_guests(PATCHED_KERNEL, "cat /sys/kernel/debug/kunit/*/results");
    units::record_in_tree_kunit(results, &format!("{group}/kunit/"), &kunit);

    ferry_run(&format!(
        "{PATCHED_KERNEL} --device roce --nics 2 --share ."
    ))
    .arg("tools/tests/guest/second_driver.sh")
    .succeed()
    .expect_stdout("/sys/class/infiniband/ferry_1 /sys/class/infiniband/minimal_0");
    results.record(&format!("{group}/two_drivers"), Ok(()));

    for (transport, device, case) in [
        (
            "srd",
            "efa",
            "tools/tests/guest/programs.sh:srd_transfer_sample",
        ),
        (
            "rc",
            "roce",
            "tools/tests/guest/roce_programs.sh:ibv_rc_pingpong",
        ),
    ] {
        let mut run = ferry_run(&format!(
            "{PATCHED_KERNEL} --device {device} --guests 2 --share ."
        ));
        let outcome = run.args(["tools/tests/guest/run.sh", case]).succeed();
        let report = ktap::parse(&outcome.stdout).pop().unwrap_or_default();
        let status = report.result_of(case).map(|result| result.status);
        assert_eq!(status, Some(ktap::Status::Passed), "{outcome}");
        results.record(&format!("{group}/{transport}"), Ok(()));
    }
}

/// Adds the tests of `make test-patches`. They run one after another, since they build in one tree.
pub(crate) fn patches(plan: &mut Plan) {
    let filter = plan.filter().clone();
    plan.discovering_job("patches/", move |results| {
        if filter.selects("patches/each_builds") {
            Command::new("scripts/patches/check").succeed();
            results.record("patches/each_builds", Ok(()));
        }
        if filter.selects("patches/debian_config") {
            Command::new("scripts/patches/build-debian").succeed();
            results.record("patches/debian_config", Ok(()));
        }
        for (group, linkage) in [
            ("patches/module", Linkage::Module),
            ("patches/built_in", Linkage::BuiltIn),
        ] {
            if filter.selects(group) {
                test_patched_kernel(results, group, linkage);
            }
        }
    });
}

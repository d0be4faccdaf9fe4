// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The fault tests: the driver must survive a device that fails or lies. Most run on the debug
//! kernel, whose checkers (KASAN, lockdep, kmemleak and others) fail a run in which they report.
//!
//! The `checkers/` tests here show that those checkers do report, and that a case fails if its
//! fault was not injected. They have nothing to do with `ferry run --check`.
//!
//! A *suite* is a list of test cases, from scripts and C files in `tools/tests`, that share one
//! boot. A *fault* is a misbehavior that the emulated device is told to show, and an *admin
//! command* is a request on the device's admin queue.

use crate::{
    runner::{Plan, add_tests},
    support::{Run, Steps, Suite, exit, ferry, ferry_run, in_guests, read, source_of},
};
use std::fs;

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("faults.sh");

/// Makes the driver give up on an admin command soon enough for a test to wait for the timeout.
pub(crate) const SHORT_ADMIN_TIMEOUT: &str = "--set admin-timeout-ms=1500";
/// Limits that a test can reach. `max-qp` is not among them, since the case `stale_completions`
/// needs a QP number to come back within 300 QPs. On EFA, a smaller `max-qp` leaves more of a
/// number's bits to count its reuses, so numbers would repeat later.
const SMALL_LIMITS: &str = "--set max-mr=200 --set max-uar=24 --set max-cq=48 --set max-pd=100";
const DEBUG_KERNEL: &str = "--kernel debug";
/// The debug kernel boots sooner in a small guest.
const SMALL_DEBUG_GUEST: &str = "--kernel debug --cpus 1 --memory 384M";

/// Under `make stress`, these cases take about as long as all the other cases of their file
/// together, so `Device::stress_file` gives them a boot of their own.
const LONGEST_CASES: &[&str] = &[
    "error_paths_of_probe",
    "teardown_order",
    "page_lists",
    "garbage_replies",
    "event_count_wraps",
    "paging_races",
    "paging_races_under_memory_pressure",
];

/// The fault tests of one device.
struct Device {
    name: &'static str,
    /// The options of `ferry run`.
    options: &'static str,
    /// The scripts that have the device's cases.
    files: &'static [&'static str],
    /// Cases that get the debug kernel only in `make stress`, since that kernel is five times as
    /// slow.
    on_default_kernel: &'static [&'static str],
    /// Cases that only `make stress` runs on this device.
    only_in_stress: &'static [&'static str],
}

/// With `check-ah-gid=off`, the device accepts an AH for a GID that no guest has.
const EFA: Device = Device {
    name: "efa",
    options: "--set max-ah=100 --set check-ah-gid=off",
    files: &["guest/faults.sh", "guest/last_faults.sh"],
    on_default_kernel: &[
        "accounting",
        "restarts_are_bounded",
        "failed_commands_leak_no_slot",
        "fatal_error_and_restart",
        "idle_process_does_not_delay_a_reset",
        "revoked_access_is_gone",
        "page_lists",
        "ring_wrap",
    ],
    only_in_stress: &[],
};

const ROCE: Device = Device {
    name: "roce",
    options: "--device roce --set max-qp=256 --set max-srq=40 --set max-mw=40 --set max-xrcd=40",
    files: &[
        "guest/faults.sh",
        "guest/roce_faults.sh",
        "guest/last_faults.sh",
    ],
    // The debug kernel runs similar code on EFA, or in another case of this device.
    on_default_kernel: &[
        "removal_with_files_open",
        "garbage_replies",
        "garbage_limits",
        "garbage_events_and_completions",
        "ring_wrap",
        "accounting",
        "restarts_are_bounded",
        "refused_and_late_commands",
        "idle_process_does_not_delay_a_reset",
        "revoked_access_is_gone",
        "refused_gids",
        "link_is_cut_under_nvme",
        "paging_races",
        "failed_paging_commands",
        "sudden_reset_under_load",
        "dead_device",
    ],
    only_in_stress: &[
        // This case takes 131,000 admin commands.
        "event_count_wraps",
        // These run the same code of the driver and of the emulated device as they do on EFA.
        "late_or_wrong_admin_completions",
        "failed_commands_leak_no_slot",
        "error_paths_of_verbs",
        "error_paths_of_probe",
        "teardown_order",
        "fatal_error_and_restart",
        "refusals_of_kernel_queues",
        "page_lists",
    ],
};

impl Device {
    /// A suite without cases, on this device with small limits.
    fn suite(&self, name: &str, options: &str) -> Suite {
        Suite::new(
            name,
            &format!(
                "{SMALL_LIMITS} {SHORT_ADMIN_TIMEOUT} {} {options}",
                self.options
            ),
        )
    }

    /// A suite with all cases that `make test-debug` runs on this device. `job` names the suite's
    /// job in the runner, and `kernel_option` is empty for the default kernel.
    fn short_suite(&self, job: &str, kernel_option: &str) -> Suite {
        let mut suite = self
            .suite(job, &format!("{kernel_option} --timeout 2700"))
            .group(&format!("faults/{}", self.name))
            .files(self.files);
        for case in self.only_in_stress {
            suite = suite.without(case);
        }
        suite
    }

    /// Adds the device's tests of `make test-debug`.
    fn plan(&'static self, plan: &mut Plan) {
        let group = format!("faults/{}", self.name);
        plan.test(&format!("{group}/reboot_under_load"), || {
            reboot_under_load(self.options)
        });
        self.short_suite(&group, DEBUG_KERNEL)
            .only(|case| !self.on_default_kernel.contains(&case))
            .add_to(plan);
        self.short_suite(&format!("{group}/default"), "")
            .only(|case| self.on_default_kernel.contains(&case))
            .add_to(plan);
    }

    /// A suite without cases for `make stress`, where `STRESS=1` makes the cases repeat more often.
    fn stress_suite(&self, job: &str) -> Suite {
        let group = format!("stress/{}", self.name);
        self.suite(
            &format!("{group}/{job}"),
            &format!("{DEBUG_KERNEL} --memory 2G --timeout 3600"),
        )
        .group(&group)
        .environment("STRESS=1")
    }

    /// Adds a file's cases to `make stress`, in two boots of similar length, one for each core.
    fn stress_file(&self, plan: &mut Plan, job: &str, file: &'static str) {
        let mut add_half = |half: &str, has_case: fn(&str) -> bool| {
            let job = format!("{job}/{half}");
            self.stress_suite(&job)
                .files(&[file])
                .only(has_case)
                .group(&format!("stress/{}/{job}", self.name))
                .files(&["guest/last_faults.sh"])
                .add_to(plan);
        };
        add_half("longest", |case| LONGEST_CASES.contains(&case));
        add_half("others", |case| !LONGEST_CASES.contains(&case));
    }

    /// Adds the tests of `make stress` that both devices have.
    fn stress(&'static self, plan: &mut Plan) {
        plan.test(&format!("stress/{}/reboot_under_load", self.name), || {
            reboot_under_load(&format!("{DEBUG_KERNEL} {}", self.options));
        });
        self.stress_file(plan, "faults", "guest/faults.sh");
    }
}

/// Before the machine goes down, the driver must reset the device, which then does no more DMA.
fn reboot_under_load(options: &str) {
    let trace_file = tempfile::NamedTempFile::new().expect("cannot make a file");
    ferry_run(&format!(
        "{options} --share . --trace {}",
        trace_file.path().display()
    ))
    .args(["tools/tests/guest/reboot.sh", "under_load"])
    .outcome()
    .expect_status(exit::WENT_DOWN)
    .expect_stderr("guest0 went down");

    let trace = read(&trace_file);
    let (before_reset, after_reset) = trace
        .split_once("reset: Shutdown")
        .expect("the device was not reset");
    assert!(
        before_reset.contains(" completed"),
        "there was no traffic: {before_reset}"
    );
    assert!(
        // The trace names the QP in each line about a WR.
        !after_reset.contains(" qp "),
        "after the reset: {after_reset}"
    );
}

/// While a process that is stuck in a verb keeps ib_core from unregistering the device, another
/// process can deregister an MR, and the machine can reboot.
fn blocked_removal() {
    ferry_run(&format!("--device roce --share . {SHORT_ADMIN_TIMEOUT}"))
        .args(["tools/tests/guest/reboot.sh", "during_blocked_removal"])
        .outcome()
        .expect_status(exit::WENT_DOWN)
        .expect_stderr("guest0 went down");
}

/// Each case, given as `FILE:NAME` with a file in `tools/tests/guest`, must notice that its fault
/// was never injected, and fail. The step replaces the guest's `ferry` with one that ignores
/// requests for admin and completion faults.
fn fail_without_injection(cases: &[&str]) {
    let outcome = STEPS
        .in_guests(
            "--device roce --share .",
            "guest_runs_cases_without_injection",
        )
        .args(cases)
        .succeed();
    assert_eq!(outcome.stdout_lines().len(), cases.len(), "{outcome}");
}

/// A DMA to an unmapped address fails the run. The guest has RAM at that address, so only the IOMMU
/// keeps the device from it.
fn dma_outside_the_iommu_mappings() {
    ferry_run(SMALL_DEBUG_GUEST)
        .args(["python3", "-c", &source_of("unmapped_dma.py")])
        .outcome()
        .expect_status(exit::FAILED)
        // The script uses the address 0x1000. The last digit is left open, so any of the first 16
        // bytes there matches.
        .expect_stderr("guest0 made its device try a DMA write to unmapped address 0x100");
}

/// The `rdma` crate and the driver are compiled for KASAN, which otherwise would not see their
/// accesses.
fn rust_is_instrumented() {
    ferry("prepare --kernel debug").succeed();
    for object in ["rust/rdma.o", "hw/ferry/ferry.o"] {
        let path = format!("build/debug/ferry/drivers/infiniband/{object}");
        let bytes = fs::read(path).expect("an object file was not built");
        // The compiler's instrumentation calls functions whose names start with `__asan_`.
        let calls_kasan = String::from_utf8_lossy(&bytes).contains("__asan_");
        assert!(calls_kasan, "{object} calls no KASAN function");
    }
}

/// Adds the tests which show that the fault tests and the kernel's checkers can fail.
fn plan_checkers(plan: &mut Plan) {
    plan.test("checkers/fault_that_is_not_injected", || {
        fail_without_injection(&["faults.sh:garbage_replies"]);
    });
    // ferry_misbehave.ko has the bug that its parameter names.
    for (bug, kernel_report) in [
        ("use-after-free", "KASAN: slab-use-after-free"),
        ("sleep", "sleeping function called"),
    ] {
        plan.test(&format!("checkers/{bug}"), move || {
            in_guests(
                SMALL_DEBUG_GUEST,
                &format!("modprobe ferry_misbehave how={bug}"),
            )
            .expect_status(exit::FAILED)
            .expect_stderr(kernel_report);
        });
    }
    add_tests!(
        plan,
        "checkers",
        [dma_outside_the_iommu_mappings, rust_is_instrumented]
    );
}

/// Adds this file's tests of `make test-debug` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    EFA.plan(plan);
    ROCE.plan(plan);
    plan_checkers(plan);
    plan.test("faults/roce/blocked_removal", blocked_removal);
}

/// Adds this file's tests of `make stress PART=faults-efa`.
pub(crate) fn stress_efa(plan: &mut Plan) {
    EFA.stress(plan);
}

/// Adds this file's tests of `make stress PART=faults-roce`.
pub(crate) fn stress_roce(plan: &mut Plan) {
    ROCE.stress(plan);
}

/// Adds this file's tests of `make stress PART=faults-roce-only`.
pub(crate) fn stress_roce_only(plan: &mut Plan) {
    ROCE.stress_file(plan, "roce_faults", "guest/roce_faults.sh");
}

/// Adds this file's tests of `make stress PART=soak`.
pub(crate) fn stress_soak(plan: &mut Plan) {
    for device in [&EFA, &ROCE] {
        device
            .stress_suite("soak")
            .files(&["guest/soak.sh"])
            .add_to(plan);
    }
}

/// Adds this file's tests of `make stress PART=kills`.
pub(crate) fn stress_kills(plan: &mut Plan) {
    Suite::new(
        "stress/efa/kills",
        &format!("{DEBUG_KERNEL} --memory 3G --timeout 3600"),
    )
    .environment("STRESS=1")
    .files(&["guest/kills.sh"])
    .cases("guest/last_faults.sh", &["no_memory_was_leaked"])
    .add_to(plan);
    plan.test("stress/checkers/faults_that_are_not_injected", || {
        fail_without_injection(&[
            "faults.sh:failed_destroys_free_nothing_in_use",
            "faults.sh:garbage_limits",
            "roce_faults.sh:refused_gids",
            "faults.sh:garbage_events_and_completions",
        ]);
    });
}

/// Adds the tests of `make compare-faults`: EFA's fault tests under the kernel's C driver.
pub(crate) fn under_c_driver(plan: &mut Plan) {
    plan.test("c_driver/reboot_under_load", || {
        reboot_under_load(&format!("{DEBUG_KERNEL} --driver efa"));
    });
    EFA.suite(
        "c_driver",
        &format!("{DEBUG_KERNEL} --driver efa --timeout 1500"),
    )
    .environment("CASE_TIMEOUT=200")
    .files(EFA.files)
    // The C driver has no kernel verbs, and never restarts a device.
    .without("stale_completions")
    .without("refusals_of_kernel_queues")
    .without("restarts_are_bounded")
    .without("idle_process_does_not_delay_a_reset")
    // The C driver reports success for a destroy of a CQ or an AH that has failed.
    .without("revoked_access_is_gone")
    .add_to(plan);
}

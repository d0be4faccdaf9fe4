// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The fault tests, and the debug kernel that watches them.

use crate::{
    ferry::{self, script},
    plan::Plan,
    suite::Suite,
};
use std::fs;

/// Small limits and a short timeout, so that they can be reached. With fewer QPs, their numbers
/// would repeat too late for `stale_completions`.
const LIMITS: &str = "--set max-mr=200 --set max-uar=24 --set max-cq=48 --set max-pd=100 \
    --set admin-timeout-ms=1500";
const DEBUG: &str = "--kernel debug";
/// Boots sooner.
const SMALL_DEBUG: &str = "--kernel debug --cpus 1 --memory 384M";

/// The long forms of these cases take about as long as those of all others in their file.
const LONGEST: &[&str] = &[
    "half_made_devices_in_probe",
    "teardown_order",
    "page_lists",
    "wild_replies",
    "event_count_wraps",
    "paging_races",
    "paging_races_under_memory_pressure",
];

struct Device {
    name: &'static str,
    options: &'static str,
    files: &'static [&'static str],
    /// Cases that get the debug kernel only in `make stress`, since it takes five times as long.
    on_default_kernel: &'static [&'static str],
    /// Cases that only `make stress` runs with these options.
    left_out: &'static [&'static str],
}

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
    left_out: &[],
};

const ROCE: Device = Device {
    name: "roce",
    options: "--device roce --set max-qp=256 --set max-srq=40 --set max-mw=40 --set max-xrcd=40",
    files: &[
        "guest/faults.sh",
        "guest/roce_faults.sh",
        "guest/last_faults.sh",
    ],
    // The checkers see their like on EFA, or in another case of this device.
    on_default_kernel: &[
        "removal_with_files_open",
        "wild_replies",
        "wild_limits",
        "wild_events_and_completions",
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
        "dead_device",
    ],
    left_out: &[
        // It takes 131,000 admin commands.
        "event_count_wraps",
        // The rest run the same code of the driver and the model on both devices.
        "late_or_wrong_admin_completions",
        "failed_commands_leak_no_slot",
        "half_made_objects_in_verbs",
        "half_made_devices_in_probe",
        "teardown_order",
        "fatal_error_and_restart",
        "refusals_of_kernel_queues",
        "page_lists",
    ],
};

impl Device {
    fn suite(&self, name: &str, options: &str) -> Suite {
        Suite::new(name, &format!("{LIMITS} {} {options}", self.options))
    }

    fn plan(&'static self, plan: &mut Plan) {
        let name = format!("faults/{}", self.name);
        plan.test(&format!("{name}/reboot_under_load"), || {
            reboot_under_load(self.options)
        });
        let suite = |job: &str, kernel| {
            let suite = self.suite(job, &format!("{kernel} --timeout 2700"));
            self.left_out
                .iter()
                .fold(suite.group(&name).files(self.files), |it, case| {
                    it.without(case)
                })
        };
        let is_plain = |case: &str| self.on_default_kernel.contains(&case);
        suite(&name, DEBUG)
            .only(|case| !is_plain(case))
            .add_to(plan);
        suite(&format!("{name}/default"), "")
            .only(is_plain)
            .add_to(plan);
    }

    /// A boot of the debug kernel for the long forms.
    fn long_suite(&self, job: &str) -> Suite {
        let group = format!("stress/{}", self.name);
        let options = format!("{DEBUG} --memory 2G --timeout 3600");
        self.suite(&format!("{group}/{job}"), &options)
            .group(&group)
            .environment("STRESS=1")
    }

    /// Runs the long forms of a file's cases in two boots, so that each core has one.
    fn stress_file(&self, plan: &mut Plan, job: &str, file: &'static str) {
        for (half, has_longest) in [("longest", true), ("others", false)] {
            let job = format!("{job}/{half}");
            self.long_suite(&job)
                .files(&[file])
                .only(|case| LONGEST.contains(&case) == has_longest)
                .group(&format!("stress/{}/{job}", self.name))
                .files(&["guest/last_faults.sh"])
                .add_to(plan);
        }
    }

    fn stress(&'static self, plan: &mut Plan) {
        let reboot = || reboot_under_load(&format!("{DEBUG} {}", self.options));
        plan.test(&format!("stress/{}/reboot_under_load", self.name), reboot);
        self.stress_file(plan, "faults", "guest/faults.sh");
    }
}

/// The device must be reset, and then do no more DMA, before the machine goes down.
fn reboot_under_load(options: &str) {
    let trace = tempfile::NamedTempFile::new().expect("cannot make a file");
    let options = format!("{options} --share . --trace {}", trace.path().display());
    let load = ". tools/tests/guest/lib.sh; start_kernel_load; start leave_work_behind; start steady_traffic
                python3 -c 'import ctypes; ctypes.CDLL(None).reboot(0x01234567)'";
    script(&options, load)
        .expect_status(255)
        .expect_err("guest0 went down");
    let trace = fs::read_to_string(trace.path()).expect("cannot read the trace");
    let (before, after) = trace
        .split_once("reset: Shutdown")
        .expect("the device was not reset");
    assert!(
        before.contains(" completed") && !after.contains(" qp "),
        "after the reset: {after}"
    );
}

/// While the core cannot unregister the device, a deregistration and a reboot still work.
fn held_up_removal() {
    let steps = "set -e; . tools/tests/guest/lib.sh
        start stay_in_a_verb
        start deregister_during_removal $started
        unbind &
        wait $started
        wait $!
        bind
        start stay_in_a_verb
        verbs fence_takes_the_port_down
        eventually test ! -e /sys/class/infiniband_verbs/uverbs0
        python3 -c 'import ctypes; ctypes.CDLL(None).reboot(0x01234567)'";
    script("--device roce --share .", steps)
        .expect_status(255)
        .expect_err("guest0 went down");
}

/// Runs cases under a `ferry` that arms no fault.
const DISARMED: &str = r#"
    printf '%s\n' '#!/bin/sh' 'case $3 in admin-* | completion-*) exit ;; esac' \
        'exec /usr/local/bin/ferry "$@"' >/usr/local/sbin/ferry
    chmod +x /usr/local/sbin/ferry
    . tools/tests/guest/lib.sh
    for each in $cases; do
        rebind
        tools/tests/guest/run.sh "tools/tests/guest/$each" | grep 'did not strike'
    done"#;

fn fail_when_disarmed(cases: &[&str]) {
    let steps = format!("cases='{}'{DISARMED}", cases.join(" "));
    let result = script("--device roce --share .", &steps).expect_status(0);
    assert_eq!(result.out.lines().count(), cases.len(), "{result}");
}

fn checkers(plan: &mut Plan) {
    plan.test("checkers/a_fault_that_does_not_strike", || {
        fail_when_disarmed(&["faults.sh:wild_replies"])
    });
    for (how, sign) in [
        ("use-after-free", "KASAN: slab-use-after-free"),
        ("sleep", "sleeping function called"),
    ] {
        plan.test(&format!("checkers/{how}"), move || {
            script(SMALL_DEBUG, &format!("modprobe ferry_misbehave how={how}"))
                .expect_status(125)
                .expect_err(sign);
        });
    }
    plan.test("checkers/dma_outside_the_iommu_mappings", || {
        // The guest has RAM at that address, so only the IOMMU keeps the device from it.
        let stray = r#"import mmap, struct
with open("/sys/class/infiniband/efa_0/device/resource0", "r+b") as file:
    words = memoryview(mmap.mmap(file.fileno(), 4096)).cast("I")
    before = words[0x60 // 4]
    words[0x60 // 4], words[0x5c // 4], words[0x60 // 4] = 0x1000, 1, before"#;
        let result = ferry::outcome(ferry::run(SMALL_DEBUG).args(["python3", "-c", stray]));
        result
            .expect_status(125)
            .expect_err("guest0 made its device try a DMA write to unmapped address 0x100");
    });
    plan.test("checkers/rust_is_instrumented", || {
        ferry::outcome(&mut ferry::ferry("prepare --kernel debug")).expect_status(0);
        for object in ["rust/rdma.o", "hw/ferry/ferry.o"] {
            let bytes = fs::read(format!("build/debug/ferry/drivers/infiniband/{object}"))
                .expect("it was not built");
            assert!(
                String::from_utf8_lossy(&bytes).contains("__asan_"),
                "{object} calls no KASAN function"
            );
        }
    });
}

pub(crate) fn plan(plan: &mut Plan) {
    EFA.plan(plan);
    ROCE.plan(plan);
    checkers(plan);
    plan.test("faults/roce/held_up_removal", held_up_removal);
}

pub(crate) fn stress_efa(plan: &mut Plan) {
    EFA.stress(plan);
}

pub(crate) fn stress_roce(plan: &mut Plan) {
    ROCE.stress(plan);
}

pub(crate) fn stress_roce_only(plan: &mut Plan) {
    ROCE.stress_file(plan, "own_faults", "guest/roce_faults.sh");
}

pub(crate) fn stress_soak(plan: &mut Plan) {
    for device in [&EFA, &ROCE] {
        device
            .long_suite("soak")
            .files(&["guest/soak.sh"])
            .add_to(plan);
    }
}

pub(crate) fn stress_kills(plan: &mut Plan) {
    Suite::new(
        "stress/efa/kills",
        &format!("{DEBUG} --memory 3G --timeout 3600"),
    )
    .environment("STRESS=1")
    .files(&["guest/kills.sh"])
    .cases("guest/last_faults.sh", &["no_memory_was_leaked"])
    .add_to(plan);
    plan.test("stress/checkers/faults_that_do_not_strike", || {
        fail_when_disarmed(&[
            "faults.sh:failed_destroys_free_nothing_in_use",
            "faults.sh:wild_limits",
            "roce_faults.sh:refused_gids",
            "faults.sh:wild_events_and_completions",
        ])
    });
}

pub(crate) fn under_c_driver(plan: &mut Plan) {
    plan.test("c_driver/reboot_under_load", || {
        reboot_under_load(&format!("{DEBUG} --driver efa"))
    });
    EFA.suite("c_driver", &format!("{DEBUG} --driver efa --timeout 1500"))
        .environment("CASE_TIMEOUT=200")
        .files(EFA.files)
        // The C driver has no kernel verbs, and restarts no device.
        .without("stale_completions")
        .without("refusals_of_kernel_queues")
        .without("restarts_are_bounded")
        .without("idle_process_does_not_delay_a_reset")
        // It reports success for a destroy of a CQ or an AH that has failed.
        .without("revoked_access_is_gone")
        .add_to(plan);
}

// SPDX-License-Identifier: GPL-2.0

//! The tests on the debug kernel.

use crate::{
    ferry::{self, script},
    plan::Plan,
    suite::Suite,
};
use std::fs;

/// Small limits, so that they can be reached. With fewer QPs, their numbers would repeat too late
/// for `stale_completions`.
const FAULTS: &str = "--kernel debug --memory 2G --set max-mr=200 --set max-uar=24 \
                      --set max-cq=48 --set max-pd=100";

struct Device {
    name: &'static str,
    options: &'static str,
    files: &'static [&'static str],
}

const EFA: Device = Device {
    name: "efa",
    options: "--set max-ah=100",
    files: &["guest/faults.sh", "guest/last_faults.sh"],
};

const ROCE: Device = Device {
    name: "roce",
    options: "--device roce --set max-qp=256 --set max-srq=40 --set max-mw=40 --set max-xrcd=40",
    files: &["guest/faults.sh", "guest/roce_faults.sh", "guest/last_faults.sh"],
};

/// Cases that run the same code of the driver and the model on both devices. The RoCE device gets
/// them only in `make stress`.
const SAME_CODE: [&str; 3] =
    ["late_or_wrong_admin_completions", "failed_commands_leak_no_slot", "page_lists"];

impl Device {
    fn suite(&self, name: &str, options: &str) -> Suite {
        Suite::new(name, &format!("{FAULTS} {} {options}", self.options))
    }
}

/// The device must be reset, and then do no more DMA, before the machine goes down.
fn reboot_under_load(options: &str) {
    let trace = tempfile::NamedTempFile::new().expect("cannot make a file");
    let options = format!("{FAULTS} {options} --share . --trace {}", trace.path().display());
    let load = ". tools/tests/guest/lib.sh; start_kernel_load; start leave_work_behind; start steady_traffic
                python3 -c 'import ctypes; ctypes.CDLL(None).reboot(0x01234567)'";
    script(&options, load).expect_status(255).expect_err("guest0 went down");
    let trace = fs::read_to_string(trace.path()).expect("cannot read the trace");
    let (before, after) = trace.split_once("reset: Shutdown").expect("the device was not reset");
    assert!(before.contains(" completed") && !after.contains(" qp "), "after the reset: {after}");
}

fn checkers(plan: &mut Plan) {
    for (how, sign) in
        [("use-after-free", "KASAN: slab-use-after-free"), ("sleep", "sleeping function called")]
    {
        plan.test(&format!("checkers/{how}"), move || {
            script(FAULTS, &format!("modprobe ferry_misbehave how={how}"))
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
        let result = ferry::outcome(ferry::run(FAULTS).args(["python3", "-c", stray]));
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

impl Device {
    fn plan(&self, plan: &mut Plan, without: &[&str]) {
        let (name, options) = (format!("faults/{}", self.name), self.options);
        plan.test(&format!("{name}/reboot_under_load"), move || reboot_under_load(options));
        let suite = self.suite(&name, "--timeout 2700").files(self.files);
        without.iter().fold(suite, |suite, case| suite.without(case)).add_to(plan);
    }
}

pub(crate) fn plan(plan: &mut Plan) {
    EFA.plan(plan, &[]);
    ROCE.plan(plan, &SAME_CODE);
    checkers(plan);
}

pub(crate) fn stress(plan: &mut Plan) {
    for device in [&EFA, &ROCE] {
        let group = format!("stress/{}", device.name);
        for (part, files) in [("faults", device.files), ("soak", &["guest/soak.sh"])] {
            let suite = device.suite(&format!("{group}/{part}"), "--timeout 14400").group(&group);
            suite.environment("STRESS=1").files(files).add_to(plan);
        }
    }
}

pub(crate) fn under_c_driver(plan: &mut Plan) {
    plan.test("c_driver/reboot_under_load", || reboot_under_load("--driver efa"));
    EFA.suite("c_driver", "--driver efa --timeout 1500")
        .environment("CASE_TIMEOUT=200")
        .files(EFA.files)
        // The C driver has no kernel verbs.
        .without("stale_completions")
        .add_to(plan);
}

// SPDX-License-Identifier: GPL-2.0

//! The cases of the scripts in `guest/` and of the program in `verbs/`, many to a boot.

use crate::{
    ferry::{self, script},
    report::Report,
};
use std::{
    fs,
    io::{BufRead, BufReader, Read, Seek},
    process::Stdio,
};

/// Small limits, so that they can be reached. With fewer QPs, their numbers would repeat too late
/// for `stale_completions`.
const FAULTS: &str = "--kernel debug --memory 2G --set max-mr=200 --set max-ah=100 --set max-uar=24 \
                      --set max-cq=48 --set max-pd=100";

struct Suite<'a> {
    name: String,
    /// For `ferry run`.
    options: String,
    /// Under `tools/tests`.
    file: &'a str,
    /// `NAME=VALUE` words for the guests.
    environment: &'a str,
}

/// The cases that a file defines, in order.
fn cases_of(file: &str) -> Vec<String> {
    let source =
        fs::read_to_string(format!("tools/tests/{file}")).expect("cannot read a test's source");
    let name = |line: &str| {
        let rest = line.strip_prefix("case_").or(line.strip_prefix("TEST("))?;
        Some(rest.split(['(', ')']).next()?.to_owned())
    };
    source.lines().filter_map(name).collect()
}

impl Suite<'_> {
    fn run(&self, report: &mut Report) {
        self.run_cases(report, cases_of(self.file));
    }

    fn run_cases(&self, report: &mut Report, mut cases: Vec<String>) {
        cases.retain(|case| report.wants(&format!("{}/{case}", self.name)));
        let mut rest = &cases[..];
        while !rest.is_empty() {
            rest = self.boot(report, rest);
        }
    }

    /// Runs cases until one fails, which may have spoilt the guest. Returns those after it.
    fn boot<'c>(&self, report: &mut Report, cases: &'c [String]) -> &'c [String] {
        let mut errors = tempfile::tempfile().expect("cannot make a file");
        let mut command = ferry::run(&format!("--share . {}", self.options));
        command.arg("env").args(self.environment.split_whitespace());
        command
            .args(["tools/tests/guest/run.sh", &format!("tools/tests/{}", self.file)])
            .args(cases);
        command.stdout(Stdio::piped()).stderr(errors.try_clone().expect("cannot share a file"));
        let mut child = command.spawn().expect("cannot run ferry");

        let (mut waiting, mut notes) = (cases.iter(), String::new());
        let mut next = || waiting.next().map(|case| format!("{}/{case}", self.name));
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).split(b'\n');
        for line in lines.map_while(Result::ok) {
            if line.starts_with(b"ok ") {
                report.record(&next().expect("too many results"), Ok(()));
            } else {
                notes += &format!("{}\n", String::from_utf8_lossy(&line).trim_start_matches("# "));
            }
        }

        let succeeded = child.wait().is_ok_and(|status| status.success());
        let _ = errors.rewind().and_then(|()| errors.read_to_string(&mut notes));
        // The first case without a result is the one that the run ended in.
        if let Some(name) = next().or((!succeeded).then(|| self.name.clone())) {
            report.record(&name, Err(notes));
        }
        waiting.as_slice()
    }
}

/// The black-box tests. The C driver passing them shows that the device is not bent to suit ours.
pub(crate) fn both_drivers(report: &mut Report) {
    let limited = "--guests 2 --set page-budget=1024 --set reorder=off --set peer-timeout-ms=60000";
    for driver in ["ferry", "efa"] {
        let environment = &format!("EXPECTED_DRIVER={driver}");
        let suite = |name, options, file| Suite {
            name: format!("{driver}/{name}"),
            options: format!("--driver {driver} {options}"),
            file,
            environment,
        };
        suite("features", "", "verbs/features.c").run(report);
        suite("errors", "", "verbs/errors.c").run(report);
        let memory = ["page_lists", "access_matrix"].map(String::from);
        suite("memory", "", "verbs/memory.c").run_cases(report, memory.into());
        suite("behaviour", "--guests 2", "guest/behaviour.sh").run(report);
        let mut cases = cases_of("guest/limited.sh");
        // It takes a fatal error, after which the C driver cannot close a file without a WARN.
        cases.retain(|case| driver == "ferry" || case != "err_8_peer_is_reset");
        suite("limited", limited, "guest/limited.sh").run_cases(report, cases);
        suite("programs", "--guests 2", "guest/programs.sh").run(report);
        if driver == "ferry" {
            suite("kernel_verbs", "--guests 2", "guest/kernel_verbs.sh").run(report);
        }
    }
}

fn fault_suite<'a>(name: &str, options: &str, environment: &'a str) -> Suite<'a> {
    Suite {
        name: name.into(),
        options: format!("{FAULTS} {options}"),
        file: "guest/faults.sh",
        environment,
    }
}

/// The device must be reset, and then do no more DMA, before the machine goes down.
fn reboot_under_load(driver: &str) {
    let trace = tempfile::NamedTempFile::new().expect("cannot make a file");
    let options =
        format!("{FAULTS} --driver {driver} --share . --trace {}", trace.path().display());
    let load = ". tools/tests/guest/lib.sh; start_kernel_load; start leave_work_behind; start steady_traffic
                python3 -c 'import ctypes; ctypes.CDLL(None).reboot(0x01234567)'";
    script(&options, load).expect_status(255).expect_err("guest0 went down");
    let trace = fs::read_to_string(trace.path()).expect("cannot read the trace");
    let (before, after) = trace.split_once("reset: Shutdown").expect("the device was not reset");
    assert!(before.contains(" completed") && !after.contains(" qp "), "after the reset: {after}");
}

pub(crate) fn faults(report: &mut Report) {
    for (how, sign) in
        [("use-after-free", "KASAN: slab-use-after-free"), ("sleep", "sleeping function called")]
    {
        report.test(&format!("checkers/{how}"), || {
            script(FAULTS, &format!("modprobe ferry_misbehave how={how}"))
                .expect_status(125)
                .expect_err(sign);
        });
    }
    report.test("checkers/dma_outside_the_iommu_mappings", || {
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
    report.test("checkers/rust_is_instrumented", || {
        ferry::outcome(&mut ferry::ferry("prepare --kernel debug")).expect_status(0);
        for object in ["rust/rdma.o", "hw/ferry/ferry.o"] {
            let bytes = fs::read(format!("build/debug/drivers/infiniband/{object}"))
                .expect("it was not built");
            assert!(
                String::from_utf8_lossy(&bytes).contains("__asan_"),
                "{object} calls no KASAN function"
            );
        }
    });
    fault_suite("faults", "--timeout 2700", "").run(report);
    report.test("faults/reboot_under_load", || reboot_under_load("ferry"));
}

pub(crate) fn stress(report: &mut Report) {
    fault_suite("stress", "--timeout 7200", "STRESS=1").run(report);
    Suite { file: "guest/soak.sh", ..fault_suite("stress", "--timeout 1500", "STRESS=1") }
        .run(report);
}

pub(crate) fn faults_under_c_driver(report: &mut Report) {
    let suite = fault_suite("c_driver", "--driver efa --timeout 1500", "CASE_TIMEOUT=200");
    let mut cases = cases_of(suite.file);
    // The C driver has no kernel verbs.
    cases.retain(|case| case != "stale_completions");
    suite.run_cases(report, cases);
    report.test("c_driver/reboot_under_load", || reboot_under_load("efa"));
}

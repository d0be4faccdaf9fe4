// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A run must end cleanly, and explain itself, under signals, blocked streams, lack of memory and a
//! host that lacks something.
//!
//! A *run* is one `ferry run`, which boots QEMU guests and runs a command in each. The *launcher*
//! is that `ferry` process. `ferry device` serves an emulated NIC to a user's own QEMU.

mod signals;

use crate::{
    runner::{Plan, add_tests},
    support::{
        Outcome, Run, Steps, exit, ferry, in_guests,
        process::{ProcessId, start_and_read_line},
    },
};
use rustix::process::Signal;
use signals::{nohup_and_job_control, unread_output};
use std::{
    fs::File,
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("robustness.sh");

/// The status of a command that SIGKILL has ended: 128 plus the signal's number.
const STATUS_KILLED: i32 = 137;

/// The launcher names the program that the OOM killer has ended, and the option that helps. The run
/// gets endless input, and must end all the same.
fn out_of_memory() {
    let endless_input = File::open("/dev/zero").expect("cannot open /dev/zero");
    STEPS
        .in_guests(
            "--memory 0.25G --timeout 10m --device RoCE",
            "guest_runs_out_of_memory",
        )
        .stdin(endless_input)
        .outcome()
        .expect_status(STATUS_KILLED)
        // `tail` is the program with which the step uses up the memory.
        .expect_stderr("(tail)); --memory gives")
        .expect_no_stderr("kernel log");
}

/// A guest that is out of memory is noticed even if no allocation starts the OOM killer.
fn out_of_memory_while_quiet() {
    STEPS
        .in_guests(
            "--memory 0.25G --timeout 3m",
            "guest_raises_its_reserve_over_free_memory",
        )
        .outcome()
        .expect_status(STATUS_KILLED)
        .expect_stderr("guest0 ran out of memory");
}

/// With a `/dev/kvm` that opens and can do nothing, `--accel auto` falls back to emulation,
/// `--accel kvm` fails, and `--accel tcg` does not try KVM.
fn kvm_that_does_not_work() {
    let outcome = STEPS.run("run_with_broken_kvm");
    let lines = outcome.stdout_lines();
    assert!(
        lines[0].starts_with("ferry: no guest starts under KVM"),
        "{outcome}"
    );
    assert_eq!(lines[1], "ran", "{outcome}");
    // With `--accel kvm` the status is `exit::FAILED`, and with `--accel tcg` 0 lines give a reason
    // for not using KVM.
    assert!(outcome.stdout.ends_with("status 125\n0\n"), "{outcome}");
}

/// Commands of QEMU's qtest protocol, which stand in for a guest.
const QTEST_COMMANDS: [&str; 7] = [
    // A write to RAM.
    "writel 0 1",
    // Through the I/O ports for PCI configuration, give the NIC (device 1) the address 0xe0000000
    // in BAR 0 (offset 0x10), and enable memory access (2) in its command register (offset 4).
    "outl 0xcf8 0x80000810",
    "outl 0xcfc 0xe0000000",
    "outl 0xcf8 0x80000804",
    "outw 0xcfc 2",
    // A write to the NIC's control register (`DEV_CTL`, at 0x54), and a read that waits for that
    // write.
    "writel 0xe0000054 0",
    "readl 0xe0000000",
];

/// The options for the guest's RAM in the line that `ferry device` prints.
const SHARED_RAM: &str =
    "-machine q35,memory-backend=ram -object memory-backend-memfd,id=ram,size=1G,share=on";

/// The outcome of `ferry device` under a QEMU that has `ram_options` in place of [`SHARED_RAM`].
fn device_under_qemu_with(ram_options: &str) -> Outcome {
    let (device, qemu_arguments) = start_and_read_line(ferry("device").stderr(Stdio::piped()));
    let mut qemu = Command::new("env")
        .args(STEPS.argv("qemu_with_qtest"))
        .arg(qemu_arguments.replace(SHARED_RAM, ram_options))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .start();
    let commands = qemu.stdin.as_mut().expect("standard input is piped");
    writeln!(commands, "{}", QTEST_COMMANDS.join("\n")).expect("cannot write to QEMU");
    let answers = BufReader::new(qemu.stdout.as_mut().expect("standard output is piped")).lines();
    let answer_count = answers.take(QTEST_COMMANDS.len()).count();
    let _ = qemu.kill();
    let _ = qemu.wait();

    ProcessId::of(&device).signal(Signal::INT);
    let outcome = Outcome::of_child(device);
    assert_eq!(answer_count, QTEST_COMMANDS.len(), "{outcome}");
    outcome
}

/// `ferry device` complains, once, of a QEMU whose RAM it cannot map.
fn ram_that_is_not_shared() {
    let complaint = "cannot reach the RAM";
    device_under_qemu_with(SHARED_RAM).expect_no_stderr(complaint);
    device_under_qemu_with("-machine q35").expect_stderr_count(complaint, 1);
    device_under_qemu_with(&SHARED_RAM.replace("share=on", "share=off"))
        .expect_stderr_count(complaint, 1);
}

/// One guest fails while the other waits for it. The launcher reports the failure at once and again
/// at the timeout, with what the other guest is waiting for.
fn timeout_explains_itself() {
    // `$FERRY_RANK` is the guest's number. The status 7 is arbitrary.
    let command_line = "if [ $FERRY_RANK = 1 ]; then exit 7; fi; ibv_rc_pingpong -g 1";
    in_guests("--device roce --guests 2 --timeout 1.5m", command_line)
        .expect_status(exit::TIMED_OUT)
        .expect_stderr_count("guest1's command failed with status 7", 2)
        .expect_no_stderr("kernel log")
        .expect_stderr("guest0 still runs: ibv_rc_pingpong")
        // ibv_rc_pingpong posts 500 receives by default.
        .expect_stderr("500 receives are waiting");
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    plan.test("robustness/interrupts", || {
        // The arguments are the number of runs, the longest delay before a run's signal, and the
        // time that a run then has to end.
        signals::interrupt_runs(8, Duration::from_secs(1), Duration::from_secs(20));
    });
    add_tests!(
        plan,
        "robustness",
        [
            unread_output,
            nohup_and_job_control,
            out_of_memory,
            out_of_memory_while_quiet,
            kvm_that_does_not_work,
            ram_that_is_not_shared,
        ]
    );
}

/// Adds this file's tests of `make stress PART=command`.
pub(crate) fn stress(plan: &mut Plan) {
    add_tests!(plan, "stress/robustness", [timeout_explains_itself]);
    // In about one boot of twenty, the allocation that fails first is one under `GFP_NOFS`, which
    // does not start the OOM killer; see `tools/guest/src/oom.rs`. 60 boots are likely to include
    // such a boot.
    plan.test("stress/robustness/out_of_memory", || {
        for _ in 0..60 {
            out_of_memory();
        }
    });
    plan.test_alone("stress/robustness/interrupts", || {
        let start = Instant::now();
        in_guests("--guests 2", "true").expect_status(0);
        // The signals then come at any time from the start to well after the boot.
        let latest_signal = start.elapsed().mul_f64(1.2);
        signals::interrupt_runs(200, latest_signal, Duration::from_secs(5));
    });
}

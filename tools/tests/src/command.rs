// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The `ferry` command as its users meet it: arguments, streams, exit statuses and messages.
//!
//! A *run* is one `ferry run`, which boots QEMU guests and runs a command in each. The *launcher*
//! is that `ferry` process. A *share* is a host directory that the guests mount (`--share`).

mod options;

// `quick` adds the tests that boot no guest, which `make quick` runs too.
pub(crate) use options::quick;

use crate::{
    runner::{Plan, add_tests},
    support::{
        Run, Steps, exit, ferry, ferry_run, in_guests,
        process::{ProcessId, expect_success, finish_input, start_and_read_line, wait_until},
        read,
    },
};
use rustix::process::Signal;
use std::{
    io::{Seek, Write},
    process::{Child, Stdio},
    time::Duration,
};
use tempfile::{NamedTempFile, TempDir};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("command.sh");

/// Awkward arguments, a long input and a share with an awkward name all reach the guest unchanged.
fn arguments_input_and_share() {
    let share = TempDir::with_prefix("a dir, with 'marks'").expect("cannot make a directory");
    let mut input = tempfile::tempfile().expect("cannot make a file");
    input
        .write_all(&b"0123456789".repeat(50_000))
        .expect("cannot write a file");
    input.rewind().expect("cannot rewind a file");
    let arguments = ["two  spaces", "", "'\"$HOME\\`x`", "--", "line\nbreak", "é"];

    let outcome = ferry("run --timeout 300 --share")
        .arg(share.path())
        .arg("--")
        .args(STEPS.argv("guest_shows_arguments_input_and_directory"))
        .args(arguments)
        .stdin(input)
        .succeed();
    assert_eq!(
        outcome.stdout,
        arguments.map(|word| format!("[{word}]")).concat()
    );
    assert_eq!(outcome.stderr.trim_end(), share.path().to_string_lossy());
    // The guest has counted the bytes of its input: 50,000 times ten.
    assert_eq!(read(share.path().join("count")), "500000\n");
}

/// The guests' lines are not mixed, and the run has the status of the one guest that fails.
fn three_guests() {
    let outcome = STEPS
        .in_guests(
            "--guests 3 --cpus 1 --memory 256M --seed 42",
            "guest_prints_lines_in_pieces",
        )
        .outcome()
        // The step exits with 7 in guest1.
        .expect_status(7)
        .expect_stderr("--seed was 42");
    // A rank is a guest's number.
    for rank in 0..3 {
        let expected = format!("{rank}/3 efa_0 guest{rank}");
        let whole_lines = outcome.stdout.lines().filter(|line| *line == expected);
        // The step prints 200 lines in each guest.
        assert_eq!(whole_lines.count(), 200, "{outcome}");
    }
}

/// With no command, a shell reads standard input. A missing program gives status 127, as in a
/// shell.
fn shell_and_missing_program() {
    STEPS
        .command("pipe_a_script_into_a_run")
        .outcome()
        // The script exits with 9 if it has worked.
        .expect_status(9);
    ferry_run("")
        .arg("no-such-program")
        .outcome()
        .expect_status(exit::NOT_FOUND)
        .expect_stderr("no-such-program");
}

/// A guest can have Soft-RoCE (`rxe`) or Soft-iWARP (`siw`) in place of an emulated NIC.
fn software_devices() {
    for device in ["rxe", "siw"] {
        let outcome = in_guests(&format!("--device {device}"), "rdma link").expect_status(0);
        assert_eq!(outcome.stdout_lines().len(), 1, "{outcome}");
        assert!(
            outcome
                .stdout
                .starts_with(&format!("link {device}0/1 state ACTIVE")),
            "{outcome}"
        );
    }
}

/// A timeout during the boot shows the kernel's log. The driver's probe waits 35 s for the answer
/// that the fault drops, so the guest is still booting at the timeout however fast the host is.
fn timeout() {
    ferry_run("--fault admin-drop,op=create-eq --timeout 5s")
        .args(["sleep", "600"])
        .outcome()
        .expect_status(exit::TIMED_OUT)
        .expect_stderr("kernel log of guest0");
}

/// A kernel's warning fails the run. `ferry_misbehave` is a test module that warns on request.
fn kernel_warning() {
    in_guests("", "modprobe ferry_misbehave how=warn")
        .expect_status(exit::FAILED)
        .expect_stderr("WARNING:")
        .expect_stderr("as asked");
}

/// The run fails if the device refuses an admin command that the driver's probe needs.
fn failed_probe() {
    in_guests("--fault admin-fail,op=create-eq", "true")
        .expect_status(exit::FAILED)
        .expect_stderr("made no RDMA device");
}

/// The launcher passes on what the driver logs while stopping and restarting a device.
fn stopped_device() {
    STEPS
        .in_guests("--fault fatal", "guest_waits_for_the_restart")
        .succeed()
        .expect_stderr(
            "guest0's driver reports: closing the admin queue: the device reported a fatal error",
        )
        .expect_stderr("stopping the device: it has lost its admin queue")
        // The driver restarts a device at most five times.
        .expect_stderr("restarted the device (1 of 5)");
}

/// `--trace` has admin commands, WQEs, completions, and the cause of an error.
fn trace() {
    let trace_file = NamedTempFile::new().expect("cannot make a file");
    let options = format!("--share . --trace {}", trace_file.path().display());
    // This test of `tools/tests/verbs/efa_errors.c` writes 8 bytes with the rkey of another PD,
    // which is EFA's error 7. The rkey 0x100000 is that of the device's first MR: its index, 0, is
    // in bits 19:0, and bits 23:20 count the uses of that index from 1.
    in_guests(&options, "build/tests/verbs err_7_bad_rkey").expect_status(0);
    let trace = read(&trace_file);
    for text in [
        "admin CreateQp {",
        "Write of 8 bytes",
        "vendor_err 7: rkey 0x100000 belongs to another PD",
        // After the error, the test sends a message. 0 is libefa's request ID for the receive.
        "receive 0 completed",
    ] {
        assert!(trace.contains(text), "no {text:?} in:\n{trace}");
    }
}

/// A run whose trace cannot be written fails, although its command has succeeded.
fn trace_on_a_full_disk() {
    in_guests("--trace /dev/full", "true")
        .expect_status(exit::FAILED)
        .expect_stderr("--trace: /dev/full is incomplete: No space left on device");
}

/// Starts a run, and returns once its command is waiting for a line of input.
fn start_waiting_run() -> Child {
    let mut command = ferry_run("--memory 256M");
    command
        .args(["sh", "-c", "echo up; read line"])
        .stdin(Stdio::piped());
    let (run, first_line) = start_and_read_line(&mut command);
    assert_eq!(first_line, "up\n");
    run
}

fn mount_points() -> Vec<String> {
    let mounts = procfs::mounts().expect("cannot read the mounts");
    mounts.into_iter().map(|mount| mount.fs_file).collect()
}

/// A run that a signal ends, even SIGKILL, leaves no process and no mount behind.
fn signals() {
    let mounts_before = mount_points();
    // 130 is 128 plus SIGINT's number. A killed process has no exit status.
    for (signal, expected_status) in [(Signal::INT, Some(130)), (Signal::KILL, None)] {
        let mut run = start_waiting_run();
        // The "device" below is the device server, the process that emulates the NICs.
        let descendants = ProcessId::of(&run).descendants();
        assert!(
            descendants.len() >= 2,
            "a device and a QEMU should run: {descendants:?}"
        );
        // `wait` would close the run's input, and so end the guest's command. Taking the pipe out
        // of `run` keeps it open.
        let _open_input = run.stdin.take();
        ProcessId::of(&run).signal(signal);
        assert_eq!(run.wait().expect("cannot wait").code(), expected_status);

        let have_ended = || !descendants.iter().any(|process| process.is_alive());
        assert!(
            wait_until(Duration::from_secs(20), have_ended),
            "{signal:?} left one of {descendants:?} behind"
        );
    }
    assert_eq!(mount_points(), mounts_before);
}

/// With two runs, `ferry ctl` on the host lists their sockets, and `--socket` picks one.
fn two_runs_and_ctl_from_the_host() {
    let runs = [start_waiting_run(), start_waiting_run()];
    let listing = ferry("ctl counters")
        .outcome()
        .expect_status(exit::FAILED)
        .expect_stderr("several");
    let ctl = |run: &Child, action: &str| {
        // A run's socket is in a directory whose name starts with the launcher's process id.
        let run_dir = format!("/{}-", run.id());
        let socket = listing
            .stderr
            .split_whitespace()
            .find(|word| word.contains(&run_dir));
        let socket = socket.expect("a run's socket is not listed");
        ferry(&format!("ctl --socket {socket} {action}")).outcome()
    };

    let [first, second] = &runs;
    // `warning` is a harmless fault: the device only reports events to its driver.
    ctl(first, "fault warning").expect_status(0);
    // The fault's name here, and the counter's name below, are misspelled on purpose.
    ctl(first, "fault warming")
        .expect_status(exit::FAILED)
        .expect_stderr("warming");
    ctl(first, "counters tx_bites")
        .expect_status(exit::FAILED)
        .expect_stderr("tx_bites");
    ctl(second, "counters tx_bytes")
        .expect_status(0)
        .expect_exact_stdout("guest0 tx_bytes 0\n");
    ctl(second, "objects")
        .expect_status(0)
        // An idle device has the event queues that the driver's probe has created. The first uses
        // MSI-X vector 1, since vector 0 is the admin queue's.
        .expect_stdout("guest0 eq 0x0 vector=1\n");
    for mut run in runs {
        finish_input(&mut run, "\n");
        expect_success(&mut run);
    }
}

/// `ferry device` prints the arguments with which any QEMU gets the device.
fn device_for_another_qemu() {
    let (mut device, qemu_arguments) = start_and_read_line(ferry("device").stderr(Stdio::null()));
    let outcome = STEPS
        .command("list_pci_devices")
        .arg(qemu_arguments)
        .outcome();
    ProcessId::of(&device).signal(Signal::INT);
    expect_success(&mut device);
    // 1d0f is Amazon's PCI vendor ID, and efa2 the device ID of the default generation of EFA.
    outcome.expect_stdout("PCI device 1d0f:efa2");
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    quick(plan);
    add_tests!(
        plan,
        "command",
        [
            arguments_input_and_share,
            three_guests,
            shell_and_missing_program,
            software_devices,
            timeout,
            kernel_warning,
            failed_probe,
            stopped_device,
            trace,
            trace_on_a_full_disk,
            signals,
            two_runs_and_ctl_from_the_host,
            device_for_another_qemu,
        ]
    );
}

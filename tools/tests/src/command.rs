// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The `ferry` command, as its users meet it.

mod options;

pub(crate) use options::quick;

use crate::{
    ferry::{self, descendants, ferry, is_running, outcome, script},
    plan::Plan,
};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    fs,
    io::{BufRead, BufReader, Seek, Write},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

fn arguments_input_and_share() {
    let dir =
        tempfile::TempDir::with_prefix("a dir, with 'marks'").expect("cannot make a directory");
    let mut input = tempfile::tempfile().expect("cannot make a file");
    input
        .write_all(&b"0123456789".repeat(50_000))
        .and_then(|()| input.rewind())
        .expect("cannot write a file");
    let words = ["two  spaces", "", "'\"$HOME\\`x`", "--", "line\nbreak", "é"];
    let mut command = ferry("run --timeout 300 --share");
    command.arg(dir.path()).args([
        "--",
        "sh",
        "-c",
        r#"printf '[%s]' "$@"; wc -c >count; pwd >&2"#,
        "sh",
    ]);
    let result = outcome(command.args(words).stdin(input)).expect_status(0);
    assert_eq!(result.out, words.map(|word| format!("[{word}]")).concat());
    assert_eq!(result.err.trim_end(), dir.path().to_string_lossy());
    assert_eq!(
        fs::read_to_string(dir.path().join("count")).expect("the guest wrote no file"),
        "500000\n"
    );
}

fn three_guests() {
    let each = r#"device=$(ls /sys/class/infiniband)
        for i in $(seq 200); do printf "$FERRY_RANK/$FERRY_GUESTS "; echo $device $HOSTNAME; done
        ferry-rsh guest$(((FERRY_RANK + 1) % 3)) true && ! ip route | grep default && exit $((FERRY_RANK == 1 ? 7 : 0))"#;
    let result = script("--guests 3 --cpus 1 --memory 256M --seed 42", each)
        .expect_status(7)
        .expect_err("--seed was 42");
    for rank in 0..3 {
        let whole = result
            .out
            .lines()
            .filter(|line| *line == format!("{rank}/3 efa_0 guest{rank}"));
        assert_eq!(whole.count(), 200, "{result}");
    }
}

fn shell_and_missing_program() {
    let piped = "echo 'gcc -x c -o /tmp/a - -libverbs <<<\"#include <infiniband/verbs.h>
        int main() { return ibv_get_device_list(0)[0] ? 9 : 1; }\" && /tmp/a' | build/ferry run --timeout 300";
    outcome(Command::new("sh").args(["-c", piped])).expect_status(9);
    outcome(ferry::run("").arg("no-such-program"))
        .expect_status(127)
        .expect_err("no-such-program");
}

fn software_devices() {
    for device in ["rxe", "siw"] {
        let result = script(&format!("--device {device}"), "rdma link").expect_status(0);
        assert!(
            result
                .out
                .starts_with(&format!("link {device}0/1 state ACTIVE"))
                && result.out.lines().count() == 1
        );
    }
}

fn timeout() {
    outcome(ferry::run("--timeout 0.5s").args(["sleep", "600"]))
        .expect_status(124)
        .expect_err("kernel log of guest0");
}

fn kernel_warning() {
    script("", "modprobe ferry_misbehave how=warn")
        .expect_status(125)
        .expect_err("WARNING:")
        .expect_err("as asked");
}

fn failed_probe() {
    script("--fault admin-fail,op=create-eq", "true")
        .expect_status(125)
        .expect_err("made no RDMA device");
}

fn stopped_device() {
    let wait = "until dmesg | grep -q restarted; do sleep 0.2; done; ibv_devinfo";
    script("--fault fatal", wait)
        .expect_status(0)
        .expect_err(
            "guest0's driver says: closing the admin queue: the device reported a fatal error",
        )
        .expect_err("stopping the device: it has lost its admin queue")
        .expect_err("restarted the device (1 of 5)");
}

fn trace() {
    let file = tempfile::NamedTempFile::new().expect("cannot make a file");
    let options = format!("--share . --trace {}", file.path().display());
    script(&options, "build/tests/verbs err_7_bad_rkey").expect_status(0);
    let trace = fs::read_to_string(file.path()).expect("cannot read the trace");
    for words in [
        "admin CreateQp {",
        "Write of 8 bytes",
        "vendor_err 7: rkey 0x100000 belongs to another PD",
        "receive 0 completed",
    ] {
        assert!(trace.contains(words), "no {words:?} in:\n{trace}");
    }
}

fn trace_on_a_full_disk() {
    script("--trace /dev/full", "true")
        .expect_status(125)
        .expect_err("--trace: /dev/full is incomplete: No space left on device");
}

/// Starts a run whose command has begun, and waits for its input.
fn started() -> Child {
    let mut command = ferry::run("--memory 256M");
    command
        .args(["sh", "-c", "echo up; read line"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut child = command.spawn().expect("cannot run ferry");
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().expect("it is piped"))
        .read_line(&mut line)
        .expect("cannot read");
    assert_eq!(line, "up\n");
    child
}

fn signals() {
    let mounts = || fs::read_to_string("/proc/self/mounts").expect("cannot read the mounts");
    let before = mounts();
    for (signal, status) in [(Signal::INT, Some(130)), (Signal::KILL, None)] {
        let mut child = started();
        let family = descendants(child.id());
        assert!(
            family.len() >= 2,
            "a device and a QEMU should run: {family:?}"
        );
        let _input = child.stdin.take();
        kill_process(Pid::from_child(&child), signal).expect("cannot signal ferry");
        assert_eq!(child.wait().expect("cannot wait").code(), status);
        let start = Instant::now();
        while family.iter().any(|&pid| is_running(pid)) {
            assert!(
                start.elapsed() < Duration::from_secs(20),
                "{signal:?} left one of {family:?} behind"
            );
            thread::sleep(Duration::from_millis(50));
        }
    }
    assert_eq!(mounts(), before);
}

fn two_runs_and_ctl_from_the_host() {
    let runs = [started(), started()];
    let several = outcome(&mut ferry("ctl counters"))
        .expect_status(125)
        .expect_err("several");
    let sockets = runs.each_ref().map(|run| {
        let own = several
            .err
            .split_whitespace()
            .find(|word| word.contains(&format!("/{}-", run.id())));
        own.expect("a run's socket is not listed")
    });
    let ctl = |run: usize, action: &str| {
        outcome(&mut ferry(&format!(
            "ctl --socket {} {action}",
            sockets[run]
        )))
    };
    ctl(0, "fault warning").expect_status(0);
    ctl(0, "fault warming")
        .expect_status(125)
        .expect_err("warming");
    ctl(0, "counters tx_bites")
        .expect_status(125)
        .expect_err("tx_bites");
    assert_eq!(
        ctl(1, "counters tx_bytes").expect_status(0).out,
        "guest0 tx_bytes 0\n"
    );
    assert!(
        ctl(1, "objects")
            .expect_status(0)
            .out
            .contains("guest0 eq 0x0 vector=1\n")
    );
    for mut run in runs {
        run.stdin
            .take()
            .expect("it is piped")
            .write_all(b"\n")
            .expect("cannot write");
        assert!(run.wait().expect("cannot wait").success());
    }
}

fn device_for_another_qemu() {
    let mut device = ferry("device")
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .expect("cannot run ferry");
    let mut arguments = String::new();
    BufReader::new(device.stdout.as_mut().expect("it is piped"))
        .read_line(&mut arguments)
        .expect("cannot read");
    let qemu = format!(
        "printf 'info pci\\nquit\\n' | timeout 60 qemu-system-x86_64 -S -nodefaults -display none -monitor stdio {arguments}"
    );
    let result = outcome(Command::new("build/ferry").args([
        "toolchain",
        "--writable",
        "/tmp",
        "/tmp",
        "--",
        "sh",
        "-c",
        &qemu,
    ]));
    kill_process(Pid::from_child(&device), Signal::INT).expect("cannot signal ferry");
    assert!(device.wait().expect("cannot wait").success());
    assert!(result.out.contains("PCI device 1d0f:efa2"), "{result}");
}

pub(crate) fn plan(plan: &mut Plan) {
    quick(plan);
    macro_rules! tests {
        ($($test:ident),*) => { $(plan.test(concat!("command/", stringify!($test)), $test);)* };
    }
    tests!(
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
        device_for_another_qemu
    );
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! That the guests' kernels boot, and what programs expect of them.

use crate::{
    ferry::{self, Outcome, descendants, ferry, outcome, scratch, script, shell},
    install,
    plan::{Plan, cores},
    suite::Suite,
};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    fs,
    io::Read,
    process::Stdio,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

#[track_caller]
pub(crate) fn expect_one_line(result: Outcome, texts: &[&str]) {
    let result = texts
        .iter()
        .fold(result.expect_status(125), |it, text| it.expect_err(text));
    assert_eq!(result.err.lines().count(), 1, "{result}");
}

fn tree_of(kernel: &str) -> String {
    let printed = outcome(&mut ferry(&format!("prepare --kernel {kernel} --print")));
    printed.expect_status(0).out.trim_end().into()
}

fn own_tree_with_ferry() {
    let options = format!("--kernel {} --share .", tree_of("debug"));
    let steps = "build/tests/verbs immediate_data && test -d /sys/module/ferry && uname -r";
    let result = script(&options, steps).expect_status(0);
    assert!(
        result.out.starts_with("7.") && !result.out.contains("deb"),
        "{result}"
    );
}

fn own_tree_lacks_settings() {
    let dir = scratch();
    let run = || outcome(ferry("run --device siw --kernel").arg(dir.path()));
    expect_one_line(run(), &["is not built"]);
    let config = format!(
        r#"mkdir -p "$dir/include/config"
        grep -vE 'EROFS_FS|SIW|_RUST=' '{}/include/config/auto.conf' >"$dir/include/config/auto.conf""#,
        tree_of("debian")
    );
    shell(dir.path(), &config);
    expect_one_line(run(), &["needs CONFIG_EROFS_FS, CONFIG_RDMA_SIW\n"]);
}

/// Kills the first QEMU of a run as soon as there is one.
fn guest_that_dies_is_booted_again() {
    let mut command = ferry::run("--guests 2 --cpus 1 --cpu Nehalem");
    let each = "grep -m 1 Nehalem /proc/cpuinfo && ferry-rsh guest$((1 - FERRY_RANK)) ibv_devices";
    command
        .args(["sh", "-c", each])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut run = command.spawn().expect("cannot run ferry");
    let has_started = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.contains("qemu-system") && !status.contains("RssShmem:\t       0 kB")
    };
    let qemu = loop {
        assert!(
            run.try_wait().expect("cannot wait").is_none(),
            "it ended too soon"
        );
        match descendants(run.id()).into_iter().find(has_started) {
            Some(pid) => break Pid::from_raw(pid as i32).expect("it is no process"),
            None => thread::sleep(Duration::from_millis(10)),
        }
    };
    kill_process(qemu, Signal::KILL).expect("cannot signal QEMU");
    let result = Outcome::from(run.wait_with_output().expect("cannot wait")).expect_status(0);
    assert_eq!(
        result.err.matches("booting it again").count(),
        1,
        "{result}"
    );
    assert_eq!(result.out.matches("efa_0").count(), 2, "{result}");
}

fn refused_cpu_is_not_tried_again() {
    let result = script("--cpu Z80", "true")
        .expect_status(125)
        .expect_err("CPU model 'Z80'");
    assert!(!result.err.contains("again"), "{result}");
}

/// A timer that ticks on at the kernel's rate would wake QEMU's main thread 250 times a second.
fn idle_guest_lets_qemu_sleep() {
    let mut command = ferry::run("--cpus 1");
    command
        .args(["sh", "-c", "echo; cat"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut run = command.spawn().expect("cannot run ferry");
    run.stdout
        .as_mut()
        .expect("it is piped")
        .read_exact(&mut [0])
        .expect("it has not booted");
    let status = |pid: u32| fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let qemu = descendants(run.id())
        .into_iter()
        .find(|&pid| status(pid).contains("qemu-system"));
    let sleeps = || {
        let text = status(qemu.expect("there is no QEMU"));
        let count = text
            .lines()
            .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        count
            .and_then(|count| count.trim().parse::<u64>().ok())
            .expect("QEMU has ended")
    };
    let in_a_second = |_| {
        let before = sleeps();
        thread::sleep(Duration::from_secs(1));
        sleeps() - before
    };
    let is_quiet = (0..20).map(in_a_second).any(|count| count < 125);
    assert!(run.wait().expect("cannot wait").success() && is_quiet);
}

/// The kernel can take a second over a new link, and the rest of a quick boot takes less.
fn network_is_ready() {
    let first_look = r#"
        for state in /sys/class/net/eth*/operstate; do read -r it <"$state"; echo "$it"; done
        grep -Ec '^fe80[0-9a-f]{28} 80 .* eth[0-9]$' /proc/net/ipv6_route
    "#;
    let look = |options: &str| script(&format!("--cpus 1 {options}"), first_look).expect_status(0);
    assert_eq!(look("--driver efa").out, "up\n1\n");
    assert_eq!(look("--device siw --nics 2").out, "up\nup\n2\n");
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("kernel/network_is_ready", network_is_ready);
    plan.test(
        "kernel/idle_guest_lets_qemu_sleep",
        idle_guest_lets_qemu_sleep,
    );
    plan.test("kernel/own_tree_lacks_settings", own_tree_lacks_settings);
    plan.test(
        "kernel/guest_that_dies_is_booted_again",
        guest_that_dies_is_booted_again,
    );
    plan.test(
        "kernel/refused_cpu_is_not_tried_again",
        refused_cpu_is_not_tried_again,
    );
}

pub(crate) fn debug(plan: &mut Plan) {
    plan.test("kernel/own_tree_under_gdb", || {
        install::gdb(&format!(
            "--kernel {} --driver efa --cpus 1",
            tree_of("debug")
        ))
    });
}

/// With a run more than there are cores. Not one guest may need a second boot.
fn many_boots() {
    let started = AtomicUsize::new(0);
    let boot = || {
        while let number @ ..300 = started.fetch_add(1, Ordering::Relaxed) {
            let result = script(["--device efa", "--device roce"][number % 2], "true");
            assert!(
                result.status == Some(0) && result.err.is_empty(),
                "boot {number}: {result}"
            );
        }
    };
    outcome(&mut ferry("prepare")).expect_status(0);
    thread::scope(|scope| (0..=cores()).for_each(|_| drop(scope.spawn(boot))));
}

fn boot_time() {
    let boot = |kernel: &str| {
        let start = Instant::now();
        outcome(ferry::run(&format!("--kernel {kernel}")).arg("true")).expect_status(0);
        start.elapsed().as_secs_f32()
    };
    // In turns, since a host's speed drifts.
    let turns = Vec::from_iter((0..9).map(|_| ["debian", "fast"].map(boot)));
    let [debian, fast] = [0, 1].map(|kernel| {
        let mut times = Vec::from_iter(turns.iter().map(|turn| turn[kernel]));
        times.sort_by(f32::total_cmp);
        times[times.len() / 2]
    });
    println!("a run takes {debian:.2} s on Debian's kernel, and {fast:.2} s on the fast one");
    assert!(debian <= 2.0 * fast);
}

pub(crate) fn stress(plan: &mut Plan) {
    plan.test("stress/kernel/300_boots", many_boots);
    plan.test("stress/kernel/own_tree", own_tree_with_ferry);
    let patching = Suite::new("stress/kernel", "--timeout 1500").environment("STRESS=1");
    patching.files(&["guest/patching.sh"]).add_to(plan);
}

/// This builds the fast kernel.
pub(crate) fn stress_boot_time(plan: &mut Plan) {
    plan.test_alone("stress/kernel/boot_time", boot_time);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' kernels: that they boot reliably and quickly, and `--kernel` with a user's own tree.
//!
//! Ferry's own choices are `debian`, the default, `fast`, which is built to boot quickly, and
//! `debug`, which has KASAN and the like. A *run* is one `ferry run`, which boots QEMU guests and
//! runs a command in each. A *suite* is a list of test cases, from scripts and C files in
//! `tools/tests`, that share one boot.

use crate::{
    install,
    runner::{Plan, add_tests, cores},
    support::{
        Outcome, Run, Steps, Suite, exit, ferry, ferry_run, in_guests, join,
        process::{ProcessId, expect_success, start_and_read_line},
        read, scratch,
    },
};
use rustix::process::Signal;
use std::{
    fs,
    path::Path,
    process::{Child, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("kernels.sh");

/// The directory in which one of Ferry's kernels is built. It stands in for a user's tree.
fn tree_of(kernel: &str) -> String {
    let outcome = ferry(&format!("prepare --kernel {kernel} --print")).succeed();
    outcome.stdout.trim_end().into()
}

/// `ferry.ko` is built for a user's tree, and works there.
fn custom_tree() {
    let options = format!("--kernel {} --share .", tree_of("debug"));
    let release = STEPS
        .in_guests(&options, "guest_uses_ferry_and_prints_its_release")
        .succeed();
    // Ferry is written for Linux 7, and the releases of Debian's kernels have "deb" in them.
    assert!(release.stdout.starts_with("7."), "{release}");
    assert!(
        !release.stdout.contains("deb"),
        "the kernel is Debian's: {release}"
    );
}

/// A tree that cannot be used is refused with the settings that this run needs of it. Soft-iWARP
/// needs no `CONFIG_RUST`.
fn custom_tree_lacks_settings() {
    let tree = scratch();
    let run = || {
        ferry("run --device siw --kernel")
            .arg(tree.path())
            .outcome()
    };
    run().expect_one_error_line(&["is not built"]);

    // This is Debian's configuration without EROFS, Soft-iWARP and Rust. The error must name only
    // the first two.
    let mut config = String::new();
    for line in read(Path::new(&tree_of("debian")).join("include/config/auto.conf")).lines() {
        if !["EROFS_FS", "SIW", "_RUST="]
            .iter()
            .any(|setting| line.contains(setting))
        {
            config += &format!("{line}\n");
        }
    }
    let config_dir = tree.path().join("include/config");
    fs::create_dir_all(&config_dir).expect("cannot make a directory");
    fs::write(config_dir.join("auto.conf"), config).expect("cannot write");
    run().expect_one_error_line(&["needs CONFIG_EROFS_FS, CONFIG_RDMA_SIW\n"]);
}

/// Waits until a run has a QEMU that has begun to use its guest's RAM, which is shared memory.
fn first_booting_qemu(run: &mut Child) -> ProcessId {
    loop {
        assert!(
            run.try_wait().expect("cannot wait").is_none(),
            "the run has ended too soon"
        );
        for process in ProcessId::of(run).descendants() {
            let Some(status) = process.status() else {
                continue;
            };
            if status.name.contains("qemu-system") && status.rssshmem > Some(0) {
                return process;
            }
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// A QEMU that dies during the boot is replaced by one with the same CPU, NIC and network. Under
/// KVM such a death would cause a fall back on emulated CPUs instead, so the test asks for those.
fn guest_that_dies_is_booted_again() {
    let mut run = STEPS
        .in_guests(
            "--accel tcg --guests 2 --cpus 1 --cpu Nehalem",
            "guest_shows_cpu_and_peers_devices",
        )
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .start();
    first_booting_qemu(&mut run).signal(Signal::KILL);
    Outcome::of_child(run)
        .expect_status(0)
        .expect_stderr_count("booting it again", 1)
        // Each of the two guests lists the other's device.
        .expect_stdout_count("efa_0", 2);
}

/// A guest is not booted a second time if QEMU does not know its CPU model.
fn refused_cpu_is_not_tried_again() {
    in_guests("--cpu Z80", "true")
        .expect_status(exit::FAILED)
        .expect_stderr("CPU model 'Z80'")
        .expect_no_stderr("again");
}

/// How often the main thread of a process goes to sleep in the next second.
fn sleeps_in_a_second(process: ProcessId) -> u64 {
    let sleeps = || {
        let status = process.status().expect("the process has ended");
        status
            .voluntary_ctxt_switches
            .expect("the kernel does not count context switches")
    };
    let before = sleeps();
    thread::sleep(Duration::from_secs(1));
    sleeps() - before
}

/// An idle guest lets QEMU sleep. A timer that went on ticking would wake QEMU `KERNEL_HZ` times a
/// second.
fn idle_guest_lets_qemu_sleep() {
    const KERNEL_HZ: u64 = 250;

    let mut command = ferry_run("--cpus 1");
    command
        .args(["sh", "-c", "echo; cat"])
        .stdin(Stdio::piped());
    let (mut run, first_line) = start_and_read_line(&mut command);
    assert_eq!(first_line, "\n", "the guest has not booted");
    let qemu = ProcessId::of(&run).descendant_running("qemu-system");

    // The guest may still be busy after its boot, so one quiet second in twenty is enough.
    let mut is_quiet = false;
    for _ in 0..20 {
        is_quiet = sleeps_in_a_second(qemu) < KERNEL_HZ / 2;
        if is_quiet {
            break;
        }
    }
    // This closes the run's input, which ends the guest's `cat`.
    expect_success(&mut run);
    assert!(is_quiet);
}

/// Each Ethernet interface is up and has its link-local route when the command starts. The kernel
/// can take a second to report a new interface as up, which is longer than the rest of a quick
/// boot.
fn network_is_ready() {
    // The step prints each interface's state, and then the number of link-local routes.
    for (options, expected) in [
        ("--driver efa", "up\n1\n"),
        ("--device siw --nics 2", "up\nup\n2\n"),
    ] {
        STEPS
            .in_guests(
                &format!("--cpus 1 {options}"),
                "guest_shows_links_and_routes",
            )
            .succeed()
            .expect_exact_stdout(expected);
    }
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(
        plan,
        "kernel",
        [
            network_is_ready,
            idle_guest_lets_qemu_sleep,
            custom_tree_lacks_settings,
            guest_that_dies_is_booted_again,
            refused_cpu_is_not_tried_again,
        ]
    );
}

fn custom_tree_under_gdb() {
    install::gdb_reads_the_kernel(&format!(
        "--kernel {} --driver efa --cpus 1",
        tree_of("debug")
    ));
}

/// Adds this file's tests of `make test-debug`.
pub(crate) fn debug(plan: &mut Plan) {
    add_tests!(plan, "kernel", [custom_tree_under_gdb]);
}

/// No guest may need a second boot, even with one more run at a time than the host has cores.
fn many_boots() {
    const BOOTS: usize = 300;

    let next_boot = AtomicUsize::new(0);
    let boot_until_done = || {
        loop {
            let number = next_boot.fetch_add(1, Ordering::Relaxed);
            if number >= BOOTS {
                return;
            }
            let device = if number % 2 == 0 { "efa" } else { "roce" };
            let outcome = in_guests(&format!("--device {device}"), "true");
            assert!(
                outcome.status == Some(0) && outcome.stderr.is_empty(),
                "boot {number}: {outcome}"
            );
        }
    };
    // This builds what the guests need first, so that no boot prints progress to standard error.
    ferry("prepare").succeed();
    thread::scope(|scope| {
        let threads: Vec<_> = (0..=cores())
            .map(|_| scope.spawn(boot_until_done))
            .collect();
        for thread in threads {
            join(thread);
        }
    });
}

fn time_of_a_run(kernel: &str) -> Duration {
    let start = Instant::now();
    ferry_run(&format!("--kernel {kernel}"))
        .arg("true")
        .succeed();
    start.elapsed()
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// A run on Debian's kernel takes at most twice as long as on the one that is built to boot fast.
fn boot_time() {
    let mut debian_times = Vec::new();
    let mut fast_times = Vec::new();
    // The kernels take turns, since a host's speed drifts. Nine runs of each are arbitrary.
    for _ in 0..9 {
        debian_times.push(time_of_a_run("debian"));
        fast_times.push(time_of_a_run("fast"));
    }
    let debian = median(debian_times);
    let fast = median(fast_times);
    println!("a run takes {debian:.2?} on Debian's kernel, and {fast:.2?} on the fast one");
    assert!(debian <= 2 * fast);
}

/// Adds this file's tests of `make stress PART=boots`.
pub(crate) fn stress(plan: &mut Plan) {
    plan.test("stress/kernel/300_boots", many_boots);
    add_tests!(plan, "stress/kernel", [custom_tree]);
    Suite::new("stress/kernel", "--timeout 1500")
        .environment("STRESS=1")
        .files(&["guest/patching.sh"])
        .add_to(plan);
}

/// Adds the test of `make stress PART=boot-time`, the only one that needs the `fast` kernel.
pub(crate) fn stress_boot_time(plan: &mut Plan) {
    plan.test_alone("stress/kernel/boot_time", boot_time);
}

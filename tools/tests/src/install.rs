// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Ferry as its users get it: installed, packaged, beside a QEMU of their own, or as the base of
//! their own driver.
//!
//! Other tests read the bundle at the same time, so `make_with_bundle` in
//! `tools/tests/steps/install.sh` tells `make` not to write the bundle again.
//!
//! The *bundle* is the self-contained build of Ferry that `make bundle` makes. A *run* is one
//! `ferry run`, which boots QEMU guests and runs a command in each. The *cache* is the directory in
//! which Ferry keeps what it has downloaded and built.

use crate::{
    bundle, no_kernel,
    runner::{Plan, add_tests},
    support::{
        Outcome, Run, Steps, exit, ferry, ferry_run, on_host,
        process::{ProcessId, expect_success, start_and_read_line},
        read, scratch,
    },
};
use rustix::process::Signal;
use std::{
    fs,
    process::{Command, Stdio},
};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("install.sh");

/// Calls a step with the bundle's directory as its argument. The step must succeed.
#[track_caller]
fn run_with_bundle(function: &str) -> Outcome {
    let dir = scratch();
    STEPS
        .command_with(&dir, function)
        .arg(bundle::directory())
        .succeed()
}

/// `make install` replaces an earlier install, the new install's first run builds nothing, and
/// `make uninstall` leaves only the files of other programs.
fn replaces_and_removes() {
    run_with_bundle("install_run_and_uninstall").expect_stdout("state ACTIVE");
}

/// Another program that is also called `ferry` is neither replaced nor removed.
fn spares_another_programs_files() {
    let prefix = scratch();
    let files = ["bin/ferry", "lib/ferry/manifest"].map(|file| prefix.path().join(file));
    for file in &files {
        fs::create_dir_all(file.parent().expect("no parent")).expect("cannot make a directory");
        fs::write(file, "").expect("cannot write");
    }
    for action in ["install", "uninstall"] {
        Command::new("scripts/install")
            .arg(action)
            .env("PREFIX", prefix.path())
            .outcome()
            .expect_refusal(&["is not an installed Ferry"]);
    }
    for file in &files {
        assert!(file.exists(), "{file:?} is gone");
    }
}

/// The Debian package has the bundle's files, and depends on no other package.
fn package() {
    run_with_bundle("build_and_extract_package")
        .expect_stdout("a bundle, with all that a run needs");
}

/// An installed `ferry` sets up what it lacks, from an empty cache and with the checkout out of
/// sight.
fn sets_up_without_a_checkout() {
    run_with_bundle("use_installed_ferry")
        // The step has jq print 6 * 7.
        .expect_stdout("jq says 42")
        .expect_stdout("/hello/build/hello.ko\n")
        .expect_stdout("minimal_0/1 state ACTIVE");
}

/// `ferry cache clean` removes what is unused, spares what is not Ferry's, and refuses while a run
/// holds the cache.
fn cache() {
    let cache = scratch();
    // The names have the form of the cache's entries, with an arbitrary hash.
    // A `root-` entry is a root file system for the guests.
    let unused_root = "root-0123456789ab";
    let kernel = "kernel-fast-0123456789ab";
    let foreign = "root-of-another-program";
    for name in [unused_root, kernel, foreign] {
        fs::create_dir(cache.path().join(name)).expect("cannot make a directory");
    }
    let run = |arguments| {
        // Which kernels count as used depends on the kernel's source, for which `make test` has set
        // a path that does not exist. So that variable is removed.
        let mut command = ferry(arguments);
        command
            .env("FERRY_CACHE", cache.path())
            .env_remove(no_kernel::SOURCE_VARIABLE);
        command.succeed()
    };
    let contents = || Command::new("ls").arg(cache.path()).succeed().stdout;

    run("cache")
        .expect_stdout(&format!("unused  {unused_root}"))
        .expect_stdout(&format!("used    {kernel}"));
    STEPS
        .run_with(&cache, "fail_to_clean_a_busy_cache")
        .expect_stderr("is using");
    run("cache clean");
    assert_eq!(contents(), format!("{kernel}\n{foreign}\n"));
    run("cache clean --all");
    assert_eq!(contents(), format!("{foreign}\n"));
}

/// `ferry` and `scripts/install` name what is wrong with an argument or with the cache's path.
fn bad_input() {
    ferry("doctor")
        .env("FERRY_CACHE", "/dev/null/cache")
        .outcome()
        // `ferry doctor` exits with 1 if the host lacks something.
        .expect_status(1)
        .expect_stdout("lacks   cannot write /dev/null/cache");
    for (arguments, status, complaint) in [
        ("run --package a/b", exit::USAGE, "one Debian package"),
        ("module Documentation", exit::FAILED, "no Kbuild"),
        ("exec -- no-such-program", exit::NOT_FOUND, ""),
        ("gdb --pid 1", exit::FAILED, "is not a `ferry run`"),
    ] {
        ferry(arguments)
            .outcome()
            .expect_status(status)
            .expect_stderr(complaint);
    }
    on_host("! PREFIX=here scripts/install install").expect_stderr("not an absolute");
}

/// `ferry gdb` attaches to a run with `options`, and has the symbols of the guest's kernel.
pub(crate) fn gdb_reads_the_kernel(options: &str) {
    let mut command = ferry_run(options);
    command
        .args(["sh", "-c", "rdma link; cat"])
        .stdin(Stdio::piped());
    let (mut run, first_line) = start_and_read_line(&mut command);
    assert!(first_line.contains("state ACTIVE"), "{first_line}");
    let gdb = ferry(&format!("gdb --pid {} -- -batch -ex", run.id()))
        .arg("print (char *) &linux_banner")
        .outcome();
    // This closes the run's input, which ends the guest's `cat`.
    expect_success(&mut run);
    gdb.expect_stdout("Linux version");
}

/// A boot of the bundle's kernel in a user's own QEMU.
struct CustomQemu {
    /// What `tools/tests/steps/custom_qemu_init.sh` has written to its log.
    log: String,
    outcome: Outcome,
}

impl CustomQemu {
    /// Gives QEMU the line that `ferry device --device DEVICE` prints, and waits for QEMU to end.
    fn run(device: &str) -> Self {
        let bundle = bundle::directory();
        let dir = scratch();
        let mut command = ferry(&format!("device --device {device}"));
        let (mut server, qemu_arguments) = start_and_read_line(command.stderr(Stdio::null()));
        let outcome = STEPS
            .command_with(&dir, "boot_in_a_custom_qemu")
            .args([&bundle, device, &qemu_arguments])
            .outcome();
        ProcessId::of(&server).signal(Signal::INT);
        expect_success(&mut server);
        let log = fs::read_to_string(dir.path().join("log")).unwrap_or_default();
        Self { log, outcome }
    }
}

/// In a user's own QEMU, the RoCE device's port becomes active once its Ethernet interface is up.
fn roce_port_comes_up() {
    let qemu = CustomQemu::run("roce");
    // This is the port's `state` in sysfs, where 4 is `IB_PORT_ACTIVE`.
    assert_eq!(qemu.log, "4: ACTIVE\n", "{}", qemu.outcome);
    qemu.outcome.expect_status(0);
}

/// The device works again after a hard reset of its machine, and after an orderly reboot.
fn device_survives_reboots() {
    let qemu = CustomQemu::run("efa");
    // The guest writes `worked` and `booted` in each of its three boots.
    assert_eq!(qemu.log, "worked\nbooted\n".repeat(3), "{}", qemu.outcome);
}

/// `samples/minimal` builds, and registers a device.
fn minimal_driver() {
    on_host("make minimal");
    STEPS
        .in_guests(
            "--device roce --share build/minimal",
            "guest_loads_the_minimal_driver",
        )
        .succeed()
        .expect_stdout("minimal_0: node_type")
        .expect_stdout("minimal_0/1 state ACTIVE");
}

/// What a user does on a real EFA: installing `ferry.ko` does not displace the C driver,
/// `scripts/efa-report` passes, and DKMS has the right version.
fn real_machine() {
    ferry("exec -- make -s build/host/verbs").succeed();
    STEPS
        .in_guests(
            "--driver efa --share .",
            "guest_switches_drivers_and_reports",
        )
        .succeed()
        .expect_stdout("passed, 0 failed")
        .expect_stdout("under ferry");
    assert!(read("dkms.conf").contains(concat!(
        "PACKAGE_VERSION=",
        env!("CARGO_PKG_VERSION"),
        "\n"
    )));
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(
        plan,
        "install",
        [
            replaces_and_removes,
            spares_another_programs_files,
            package,
            cache,
            bad_input,
            device_survives_reboots,
            roce_port_comes_up,
            real_machine,
        ]
    );
}

/// Adds this file's tests of `make stress PART=install`.
pub(crate) fn stress(plan: &mut Plan) {
    // The symbols of Debian's kernel are a download of more than a gigabyte.
    plan.test("stress/install/gdb", || gdb_reads_the_kernel(""));
    add_tests!(
        plan,
        "stress/install",
        [sets_up_without_a_checkout, minimal_driver]
    );
}

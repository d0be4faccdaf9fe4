// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--share`: what a guest writes is on the host, and what the host writes is in the guests.
//!
//! A *share* is a host directory that the guests mount (`--share`). A virtiofsd serves it. A *run*
//! is one `ferry run`, which boots QEMU guests and runs a command in each. The *launcher* is that
//! `ferry` process. A *suite* is a list of test cases, from scripts and C files in `tools/tests`,
//! that share one boot.

use crate::{
    runner::{Plan, add_tests},
    support::{
        Outcome, Run, Steps, Suite, exit, ferry, on_host,
        process::{ProcessId, start_and_read_line},
        read, scratch, source_of,
    },
};
use rustix::process::Signal;
use std::process::{Command, Stdio};
use tempfile::TempDir;

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("shares.sh");

/// `ferry run --share DIR --`, to which the caller adds the guest's command.
fn run_in(share: &TempDir) -> Command {
    let mut command = ferry("run --timeout 900 --share");
    command.arg(share.path()).arg("--");
    command
}

/// A write is on the host at once: the file is still open when the launcher is killed.
fn killed_writer() {
    let share = scratch();
    let mut command = run_in(&share);
    command.args([
        "sh",
        "-c",
        "exec 3>log; echo hi >&3; echo written; sleep 900",
    ]);
    let (mut run, first_line) = start_and_read_line(&mut command);
    run.kill().expect("cannot kill ferry");
    run.wait().expect("cannot wait");

    assert_eq!(first_line, "written\n");
    assert_eq!(read(share.path().join("log")), "hi\n");
}

/// A store to a mapped file reaches the host even if its program still runs when the run ends.
fn mapped_at_the_end() {
    let share = scratch();
    run_in(&share)
        .args(STEPS.argv("guest_leaves_a_file_mapped"))
        .arg(source_of("store_and_sleep.py"))
        .succeed();
    assert_eq!(read(share.path().join("log")), "hi\n");
}

/// If a share's disk is full, the guest's program gets `ENOSPC`, and the run has that program's
/// status.
fn full_disk() {
    STEPS
        .run("copy_to_a_small_disk")
        .expect_stderr("No space left on device")
        // The step prints the run's status, which is that of `cp`.
        .expect_exact_stdout("1\n");
}

/// The run fails if a virtiofsd dies, since the guest would wait for that server for ever.
fn lost_server() {
    let share = scratch();
    let mut command = run_in(&share);
    command
        .args(["sh", "-c", "echo up; sleep 900"])
        .stderr(Stdio::piped());
    let (run, first_line) = start_and_read_line(&mut command);
    assert_eq!(first_line, "up\n");
    ProcessId::of(&run)
        .descendant_running("libexec/virtiofsd")
        .signal(Signal::KILL);
    Outcome::of_child(run)
        .expect_status(exit::FAILED)
        .expect_stderr("the virtiofsd of");
}

/// A user who is not the superuser can use a share. The script has the checks.
fn ordinary_user() {
    on_host("tools/tests/ordinary_user.sh");
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(
        plan,
        "shares",
        [
            killed_writer,
            mapped_at_the_end,
            full_disk,
            lost_server,
            ordinary_user
        ]
    );
    // The cases of `ferry-rsh`, the remote shell between guests, also need two guests, and so share
    // the boot.
    Suite::new("shares/two_guests", "--guests 2 --cpus 1")
        .files(&["guest/share.sh"])
        .group("command/rsh")
        .files(&["guest/rsh.sh"])
        .add_to(plan);
}

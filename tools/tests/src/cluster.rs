// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry up`, `ferry on` and `ferry down`: guests that stay up between commands.
//!
//! Such guests are a *cluster*.

use crate::{
    runner::{Plan, add_tests},
    support::{Run, Steps, scratch},
};
use std::process::Command;

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("cluster.sh");

/// A developer's session, at the end of which one guest powers off and the other's kernel warns.
/// The expected messages are those of the commands that the step makes fail.
fn edit_and_run() {
    STEPS
        .run("edit_and_run")
        .expect_stderr("is up already")
        .expect_stderr("has no guest2")
        .expect_stderr("guest1 is down")
        .expect_stderr("WARNING:")
        .expect_stderr("`ferry up` boots it");
}

/// A cluster leaves nothing behind after a failed start, `ferry down` or `--idle`.
fn down_and_idle() {
    STEPS
        .run("down_and_idle")
        .expect_stderr("/no/such/dir/trace");
}

/// The disk fills up under a cluster, and later commands must report that the recording is
/// incomplete. The last of `options` is `--trace` or `--pcap`, to which the step adds the path of a
/// file on that disk.
fn record_on_a_full_disk(options: &[&str]) {
    let dir = scratch();
    // The step mounts a small tmpfs, so it needs a user and a mount namespace.
    Command::new("unshare")
        .args(["--map-current-user", "--keep-caps", "--mount"])
        .args(STEPS.argv("record_on_a_full_disk"))
        .args(options)
        .env("SCRATCH", dir.path())
        .succeed();
}

/// The file of `--trace` is written by the host process that emulates the NICs.
fn trace_on_a_full_disk() {
    record_on_a_full_disk(&["--trace"]);
}

/// With Soft-RoCE, the file of `--pcap` is written by the process that has started the guests.
fn pcap_on_a_full_disk() {
    record_on_a_full_disk(&["--device", "rxe", "--pcap"]);
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    // This test compares two times, which another test's load would distort.
    plan.test_alone("cluster/edit_and_run", edit_and_run);
    add_tests!(
        plan,
        "cluster",
        [down_and_idle, trace_on_a_full_disk, pcap_on_a_full_disk]
    );
}

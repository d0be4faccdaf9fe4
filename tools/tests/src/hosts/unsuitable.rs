// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! On a host that it cannot use, setup must stop before its first download, and say what is wrong.
//!
//! *Setup* is Ferry's download and build, on first use, of all that its guests need.

use super::private::PRIVATE_HOST_STEPS;
use crate::{
    runner::{Plan, add_tests},
    support::{Run, Steps, scratch},
};
use std::{path, process::Command};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("unsuitable_hosts.sh");

/// Runs `make demo` in a fresh checkout with an empty home, after the step `restriction` has
/// changed the host. Setup must stop with a line that has all `texts`, and must have written no
/// file.
#[track_caller]
fn expect_setup_to_stop(restriction: &str, texts: &[&str]) {
    let dir = scratch();
    PRIVATE_HOST_STEPS
        .command("copy_checkout")
        .arg(dir.path().join("ferry"))
        .succeed();
    // The sandbox has its own mounts, and its own network, in which the mirror is a closed port.
    Command::new("timeout")
        // The limit, in seconds, is one that only a hang reaches.
        .arg("300")
        .arg(path::absolute("tools/tests/bwrap").expect("the checkout is gone"))
        .args([
            "--unshare-user",
            "--unshare-net",
            "--uid",
            "0",
            "--gid",
            "0",
        ])
        .args(["--cap-add", "ALL", "--dev-bind", "/", "/"])
        .args(STEPS.argv("make_demo_and_list_new_files"))
        .arg(restriction)
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .current_dir(&dir)
        .outcome()
        .expect_refusal(texts)
        .expect_exact_stdout("");
}

fn arm64() {
    expect_setup_to_stop("pretend_to_be_arm64", &["aarch64", "x86-64"]);
}

fn without_apt() {
    expect_setup_to_stop("hide_apt", &["apt", "bundle"]);
}

fn small_disk() {
    expect_setup_to_stop("shrink_home", &["FERRY_CACHE", "GiB of disk"]);
}

fn little_memory() {
    expect_setup_to_stop("pretend_to_have_256_mib", &["memory", "256 MiB"]);
}

fn unreachable_mirror() {
    // In each of these tests the mirror is TCP port 9 of the sandbox, on which nothing listens.
    expect_setup_to_stop("change_nothing", &["127.0.0.1:9/debian", "FERRY_MIRROR"]);
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(
        plan,
        "hosts",
        [
            arm64,
            without_apt,
            small_disk,
            little_memory,
            unreachable_mirror
        ]
    );
}

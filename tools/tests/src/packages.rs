// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Other people's packages: servers from `--package`, package registries in `ferry exec`, and DKMS.
//!
//! `--package` adds a Debian package to the guests' root file system, and `ferry exec` runs a
//! command in that file system without a guest. A *suite* is a list of test cases, from scripts and
//! C files in `tools/tests`, that share one boot.

use crate::{
    runner::{Plan, add_tests},
    support::{Run, Steps, Suite, ferry, ferry_run, on_host},
};
use std::process::Command;

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("packages.sh");

const ALL_SERVERS: &str =
    "--package nfs-kernel-server --package postgresql --package valkey-server";

/// In `ferry exec`, pip and cargo refuse a self-signed certificate, unless the host's
/// `SSL_CERT_FILE` names it.
fn host_certificates() {
    let outcome = STEPS.run("fetch_without_and_with_trust");
    let mut events = outcome.stdout_lines();
    events.retain(|line| line.ends_with("trusted") || line.ends_with("works"));
    // The step prints `untrusted` and tries both tools. It then prints `trusted`, and tries them
    // with its server's certificate, which alone works.
    assert_eq!(
        events,
        ["untrusted", "trusted", "pip works", "cargo works"],
        "{outcome}"
    );
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(plan, "packages", [host_certificates]);
    Suite::new("packages/servers", "--package valkey-server")
        .cases("guest/servers.sh", &["valkey"])
        .add_to(plan);
}

/// Adds this file's tests of `make stress PART=install`.
pub(crate) fn stress(plan: &mut Plan) {
    Suite::new("stress/packages/servers", ALL_SERVERS)
        .files(&["guest/servers.sh"])
        .add_to(plan);
}

fn build_debian_packages() {
    on_host("make deb");
}

/// A run whose guest has the kernel's headers, and all that `ferry-dkms` depends on.
fn run_with_dkms_dependencies(options: &str) -> Command {
    let dependencies = on_host("dpkg-deb --field build/ferry-dkms_*.deb Depends").stdout;
    let release = ferry("prepare -- -s kernelrelease").succeed().stdout;
    let mut options = format!(
        "--share . {options} --package linux-headers-{}",
        release.trim()
    );
    for package in dependencies.split(',') {
        options += &format!(" --package {}", package.trim());
    }
    ferry_run(&options)
}

/// Adds this file's tests of `make stress PART=dkms`.
pub(crate) fn dkms(plan: &mut Plan) {
    // The limits, in seconds, allow four hours for compiling the driver on an emulated CPU.
    Suite::new("stress/packages", "--memory 4G --timeout 14400")
        .set_up(build_debian_packages)
        .launcher(run_with_dkms_dependencies)
        .environment("CASE_TIMEOUT=14000")
        .files(&["guest/dkms.sh"])
        .add_to(plan);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Hosts on which setup must stop before its first download.

use super::private::COPY_CHECKOUT;
use crate::{
    ferry::{outcome, scratch, shell},
    plan::Plan,
    refusal::expect_refusal,
};
use std::process::Command;

/// Runs `make demo` in a fresh checkout with an empty home, after `restrict` has changed the host.
/// It must stop with a line that has `words`, and must have written nothing.
///
/// The test has its own network, in which the mirror is a closed port.
#[track_caller]
fn expect_to_stop(restrict: &str, words: &[&str]) {
    let dir = scratch();
    shell(
        dir.path(),
        &format!("copy=$dir/ferry\n{COPY_CHECKOUT}\nmkdir \"$dir\"/{{bin,home}}"),
    );
    let script = format!(
        r#"export HOME=$PWD/home FERRY_MIRROR=http://127.0.0.1:9/debian FERRY_SNAPSHOT=http://127.0.0.1:9/snapshot
        {restrict}
        before=$(find ferry home)
        status=0
        make --no-print-directory -C ferry demo || status=$?
        diff <(echo "$before") <(find ferry home) || true
        exit $status"#
    );
    let mut command = Command::new("timeout");
    command
        .arg("300")
        .arg(std::path::absolute("tools/tests/bwrap").expect("it has no path"));
    command.args([
        "--unshare-user",
        "--unshare-net",
        "--uid",
        "0",
        "--gid",
        "0",
    ]);
    command.args([
        "--cap-add",
        "ALL",
        "--dev-bind",
        "/",
        "/",
        "bash",
        "-euc",
        &script,
    ]);
    command
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .current_dir(&dir);
    let result = outcome(&mut command);
    expect_refusal(&result, words);
    assert_eq!(result.out, "", "setup has written files");
}

/// An x86-64 kernel cannot be made to report arm64, so `uname` is a stand-in.
fn arm64() {
    let restrict = r#"
        printf '#!/bin/sh\n/bin/uname "$@" | sed s/x86_64/aarch64/g\n' >bin/uname
        chmod +x bin/uname
        PATH=$PWD/bin:$PATH"#;
    expect_to_stop(restrict, &["aarch64", "x86-64"]);
}

fn without_apt() {
    let restrict = r#"
        ln -s /usr/bin/* bin
        rm -f bin/apt* bin/dpkg* bin/mmdebstrap
        PATH=$PWD/bin"#;
    expect_to_stop(restrict, &["apt", "bundle"]);
}

fn small_disk() {
    expect_to_stop(
        "mount -t tmpfs -o size=64m tmpfs home",
        &["FERRY_CACHE", "GiB of disk"],
    );
}

fn little_memory() {
    let restrict = r#"
        sed -E 's/^(Mem[A-Za-z]*: *)[0-9]+/\1262144/; s/^(Swap[A-Za-z]*: *)[0-9]+/\10/' /proc/meminfo >meminfo
        mount --bind meminfo /proc/meminfo"#;
    expect_to_stop(restrict, &["memory", "256 MiB"]);
}

fn unreachable_mirror() {
    expect_to_stop("", &["127.0.0.1:9/debian", "FERRY_MIRROR"]);
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("hosts/arm64", arm64);
    plan.test("hosts/without_apt", without_apt);
    plan.test("hosts/small_disk", small_disk);
    plan.test("hosts/little_memory", little_memory);
    plan.test("hosts/unreachable_mirror", unreachable_mirror);
}

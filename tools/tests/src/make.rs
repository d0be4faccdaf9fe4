// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The make targets that a user runs, and a rule about the driver's source.

use crate::{
    runner::{Plan, add_tests},
    support::{Outcome, Run, ferry, read},
};
use serde::Deserialize;
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

/// The status with which make reports that a recipe has failed.
const MAKE_FAILED: i32 = 2;

fn make(arguments: &[&str]) -> Outcome {
    Command::new("make").args(arguments).outcome()
}

fn demo() {
    make(&["demo"])
        .expect_status(0)
        .expect_stdout("driver: ferry")
        .expect_stdout("PORT_ACTIVE")
        .expect_stdout("Connection type : SRD")
        // This is a column of perftest's results, with which the demo ends.
        .expect_stdout("t_typical");
}

/// `make modules` builds `ferry.ko` for the tree that `KDIR` names, here that of the guests'
/// kernel.
fn modules_for_a_given_kernel() {
    let kernel_tree = ferry("prepare --print").succeed().stdout;
    // A module from an earlier build must not satisfy the check below.
    let _ = fs::remove_dir_all("build/module");
    make(&[&format!("KDIR={}", kernel_tree.trim_end()), "modules"]).expect_status(0);
    assert!(Path::new("build/module/ferry.ko").exists());
}

/// `make modules` names all that a kernel's tree lacks. The test's tree gains files step by step.
fn unsuitable_kernel() {
    let tree = tempfile::tempdir().expect("cannot make a directory");
    let kdir = format!("KDIR={}", tree.path().display());
    // Ferry needs Linux 7.3, so the release 6.12.0 below is wrong, and 7.3.1 is right.
    let write = |file: &str, text: &str| {
        let path = tree.path().join("include").join(file);
        fs::create_dir_all(path.parent().expect("no parent")).expect("cannot make a directory");
        fs::write(path, text).expect("cannot write");
    };

    make(&[&kdir, "modules"])
        .expect_status(MAKE_FAILED)
        .expect_stderr("not configured");

    write("config/kernel.release", "6.12.0\n");
    write("config/auto.conf", "CONFIG_64BIT=y\n");
    make(&[&kdir, "modules"])
        .expect_status(MAKE_FAILED)
        .expect_stderr("is 6.12.0, not 7.3")
        .expect_stderr("lacks CONFIG_RUST")
        .expect_stderr("lacks CONFIG_INFINIBAND");

    write("config/kernel.release", "7.3.1\n");
    write(
        "config/auto.conf",
        "CONFIG_RUST=y\nCONFIG_RUSTC_VERSION_TEXT=rustc 1.0\n",
    );
    make(&[&kdir, "modules"])
        .expect_status(MAKE_FAILED)
        .expect_stderr("lacks rust/libkernel.rmeta")
        .expect_stderr("was built by rustc 1.0")
        .expect_stderr("install linux-source-7.3, or name the kernel's source");

    // The kernel's source must come from a package of the kernel's own version. Any file of another
    // installed package fails that check, so `/usr/bin/dpkg` stands in for the source.
    write(
        "generated/package.h",
        "#define LINUX_PACKAGE_ID \" Debian 7.3.1-1\"\n",
    );
    make(&[&kdir, "KERNEL_SOURCE=/usr/bin/dpkg", "modules"])
        .expect_status(MAKE_FAILED)
        .expect_stderr("is Debian's 7.3.1-1, but dpkg is");
}

/// `rust-project.json`, which tells rust-analyzer of the crates that Kbuild builds.
#[derive(Deserialize)]
struct RustProject {
    crates: Vec<Crate>,
}

#[derive(Debug, Deserialize)]
struct Crate {
    root_module: PathBuf,
}

/// `make rust-analyzer` lists Rust's core and the kernel's and Ferry's crates, by paths that exist.
fn rust_analyzer() {
    make(&["rust-analyzer"]).expect_status(0);
    let project: RustProject =
        serde_json::from_str(&read("rust-project.json")).expect("the file has another form");
    let crates = project.crates;
    for Crate { root_module } in &crates {
        assert!(root_module.exists(), "{root_module:?} does not exist");
    }
    for file in [
        "core/src/lib.rs",
        "kernel/lib.rs",
        "rdma.rs",
        "ferry_abi.rs",
        "ferry.rs",
    ] {
        let is_listed = crates
            .iter()
            .any(|Crate { root_module }| root_module.ends_with(file));
        assert!(is_listed, "no {file} in {crates:?}");
    }
}

/// The driver denies `unsafe`, with at most four exceptions, all in the code that binds a device.
fn unsafe_only_in_probe() {
    let crate_root = "drivers/infiniband/hw/ferry/ferry.rs";
    let probe_files = [crate_root, "drivers/infiniband/hw/ferry/instance.rs"];
    assert!(read(crate_root).contains("#![deny(unsafe_code)]"));

    let exceptions = Command::new("grep")
        .args([
            "-rE",
            r"(allow|expect)\(unsafe_code",
            "drivers/infiniband/hw",
        ])
        .outcome();
    assert!(exceptions.stdout_lines().len() <= 4, "{exceptions}");
    for line in exceptions.stdout.lines() {
        assert!(
            probe_files.iter().any(|file| line.starts_with(file)),
            "{line}"
        );
    }
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(
        plan,
        "make",
        [
            demo,
            modules_for_a_given_kernel,
            unsuitable_kernel,
            rust_analyzer,
            unsafe_only_in_probe
        ]
    );
}

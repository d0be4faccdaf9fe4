// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The make targets, and the rules about the driver's source.

use crate::{
    ferry::{Outcome, ferry, outcome},
    plan::Plan,
};
use std::{fs, path::Path, process::Command};

fn make(arguments: &[&str]) -> Outcome {
    outcome(Command::new("make").args(arguments))
}

fn demo() {
    let result = make(&["demo"]).expect_status(0);
    for words in [
        "driver: ferry",
        "PORT_ACTIVE",
        "Connection type : SRD",
        "t_typical",
    ] {
        assert!(result.out.contains(words), "no {words:?} in {result}");
    }
}

fn modules_for_a_given_kernel() {
    let tree = outcome(&mut ferry("prepare --print")).expect_status(0).out;
    let _ = fs::remove_dir_all("build/module");
    make(&[&format!("KDIR={}", tree.trim_end()), "modules"]).expect_status(0);
    assert!(Path::new("build/module/ferry.ko").exists());
}

fn unsuitable_kernel() {
    let dir = tempfile::tempdir().expect("cannot make a directory");
    let build = || make(&[&format!("KDIR={}", dir.path().display()), "modules"]).expect_status(2);
    build().expect_err("not configured");
    let config = dir.path().join("include/config");
    fs::create_dir_all(&config).expect("cannot make a directory");
    let describe = |release, settings| {
        let files = [("kernel.release", release), ("auto.conf", settings)];
        files
            .iter()
            .for_each(|(name, text)| fs::write(config.join(name), text).expect("cannot write"));
    };
    describe("6.12.0\n", "CONFIG_64BIT=y\n");
    build()
        .expect_err("is 6.12.0, not 7.3")
        .expect_err("lacks CONFIG_RUST")
        .expect_err("lacks CONFIG_INFINIBAND");
    describe(
        "7.3.1\n",
        "CONFIG_RUST=y\nCONFIG_RUSTC_VERSION_TEXT=rustc 1.0\n",
    );
    build()
        .expect_err("lacks rust/libkernel.rmeta")
        .expect_err("was built by rustc 1.0");
    build().expect_err("install linux-source-7.3, or name the kernel's source");

    // Any file of a package stands in for a source archive of another version.
    fs::create_dir(dir.path().join("include/generated")).expect("cannot make a directory");
    let id = "#define LINUX_PACKAGE_ID \" Debian 7.3.1-1\"\n";
    fs::write(dir.path().join("include/generated/package.h"), id).expect("cannot write");
    make(&[
        &format!("KDIR={}", dir.path().display()),
        "KERNEL_SOURCE=/usr/bin/dpkg",
        "modules",
    ])
    .expect_status(2)
    .expect_err("is Debian's 7.3.1-1, but dpkg is");
}

fn rust_analyzer() {
    make(&["rust-analyzer"]).expect_status(0);
    let project = fs::read_to_string("rust-project.json").expect("it was not written");
    let roots: Vec<&str> = project
        .lines()
        .filter(|line| line.contains("\"root_module\""))
        .filter_map(|line| line.split('"').nth(3))
        .collect();
    assert!(
        roots.iter().all(|root| Path::new(root).exists()),
        "{roots:?}"
    );
    for name in [
        "core/src/lib.rs",
        "kernel/lib.rs",
        "/rdma.rs",
        "/ferry_abi.rs",
        "/ferry.rs",
    ] {
        assert!(
            roots.iter().any(|root| root.ends_with(name)),
            "no {name} in {roots:?}"
        );
    }
}

fn unsafe_only_in_probe() {
    let root = "drivers/infiniband/hw/ferry/ferry.rs";
    let found = outcome(Command::new("grep").args([
        "-rE",
        r"(allow|expect)\(unsafe_code",
        "drivers/infiniband/hw",
    ]))
    .out;
    assert!(
        fs::read_to_string(root)
            .expect("cannot read the driver")
            .contains("#![deny(unsafe_code)]")
    );
    let probe = [root, "drivers/infiniband/hw/ferry/instance.rs"];
    let in_probe = |line: &str| probe.iter().any(|file| line.starts_with(file));
    assert!(
        found.lines().count() <= 4 && found.lines().all(in_probe),
        "{found}"
    );
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("workbench/demo", demo);
    plan.test(
        "workbench/modules_for_a_given_kernel",
        modules_for_a_given_kernel,
    );
    plan.test("workbench/unsuitable_kernel", unsuitable_kernel);
    plan.test("workbench/rust_analyzer", rust_analyzer);
    plan.test("workbench/unsafe_only_in_probe", unsafe_only_in_probe);
}

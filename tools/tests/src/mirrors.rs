// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Where setup takes Debian's packages from: a mirror, a folder, or the dated snapshot that
//! `debian.lock` names.
//!
//! *Setup* is Ferry's download and build, on first use, of all that its guests need. A *root* is a
//! Debian root file system that setup makes, and the kernel's *series* is its version, such as 7.3.

mod http;

use crate::{
    runner::{Plan, add_tests},
    support::{Outcome, Run, Steps, ferry, in_guests, on_host, read, scratch},
};
use http::{LOGIN, Reply, serve};
use std::{path::Path, process::Command};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("mirrors.sh");

/// What an error about the kernel's packages advises.
const ADVICE: &str = "such as a dated snapshot, or FERRY_KERNEL_DEBS to a folder";

/// Serves the files in `dir`, of which those under `mirror` need the login. Returns the address.
fn serve_files(dir: &Path) -> String {
    let dir = dir.to_owned();
    serve(move |request| {
        if request.path.starts_with("mirror") && !request.has_login {
            return Reply::Unauthorized;
        }
        Reply::File(dir.join(&request.path))
    })
}

/// The date of the snapshot in `debian.lock`.
fn locked_date() -> String {
    let lock = read("debian.lock");
    let date = lock.lines().find_map(|line| line.strip_prefix("date="));
    date.expect("debian.lock has no date").into()
}

/// Setup has failed with one line that has `texts` and the advice, but not the mirror's password.
#[track_caller]
fn expect_advice(outcome: Outcome, texts: &[&str]) {
    outcome
        .expect_no_stderr(LOGIN)
        .expect_one_error_line(texts)
        .expect_stderr(ADVICE);
}

/// The kernel's packages come from a mirror, a folder or the snapshot, or the error says where else
/// to look.
fn kernel_origins() {
    let dir = scratch();
    let release = STEPS.run_with(&dir, "copy_kernel_packages").stdout;
    let address = serve_files(dir.path());
    let mirror = format!("http://{LOGIN}@{address}/mirror");
    let snapshots = format!("http://{address}/snapshots");
    let prepare_with = |program: &Path, variable: &str, value: &str| {
        Command::new(program)
            .args(["prepare", "--", "-s", "kernelrelease"])
            .env("FERRY_CACHE", dir.path().join("cache"))
            .env("FERRY_SNAPSHOT", &snapshots)
            .env(variable, value)
            .outcome()
    };
    let prepare = |variable, value: &str| prepare_with(Path::new("build/ferry"), variable, value);

    // From a mirror that needs a password, which Ferry's cache must not keep.
    prepare("FERRY_MIRROR", &mirror)
        .expect_status(0)
        .expect_stderr("fetching Debian's")
        .expect_no_stderr("snapshots")
        .expect_exact_stdout(&release);
    let mut search = STEPS.command_with(&dir, "list_cached_files_that_contain");
    search.arg(LOGIN).succeed().expect_exact_stdout("");

    // From a folder, and then from one that lacks a package.
    let folder = dir.path().join("my debs");
    let folder = folder.to_str().expect("a path is not text");
    prepare("FERRY_KERNEL_DEBS", folder)
        .expect_status(0)
        .expect_exact_stdout(&release);
    STEPS.run_with(&dir, "remove_kbuild_package");
    expect_advice(
        prepare("FERRY_KERNEL_DEBS", folder),
        &["has no linux-kbuild-"],
    );

    // From the snapshot, since this mirror has no `trixie-backports`, the suite with the kernel.
    let notice = format!(
        "has no Linux 7.3; taking Debian as it was, from trixie-backports at {snapshots}/{}",
        locked_date()
    );
    prepare("FERRY_MIRROR", &format!("{mirror}/gone"))
        .expect_status(0)
        .expect_stderr(&notice)
        .expect_exact_stdout(&release);

    // A mirror that cannot be read may well have the kernel, so no snapshot takes its place.
    let without_login = format!("http://{address}/mirror/private");
    expect_advice(
        prepare("FERRY_MIRROR", &without_login),
        &["cannot read", "401"],
    );

    // Neither the mirror nor the snapshot has the kernel that this copy of Ferry wants.
    STEPS.run_with(&dir, "copy_ferry_for_linux_5_1");
    let outcome = prepare_with(&dir.path().join("ferry"), "FERRY_MIRROR", &mirror);
    expect_advice(outcome, &["has no Linux 5.1, nor has"]);
}

/// A root file system is made from the mirror while the mirror has the kernel's series, and from
/// the snapshot afterwards.
fn archive_of_a_root() {
    let dir = scratch();
    STEPS.run_with(&dir, "make_small_archives");
    let address = serve_files(dir.path());
    let choose = |mirror: &str| {
        STEPS
            .command("choose_archive")
            .args([&address, mirror])
            .outcome()
    };

    // Of the mirrors, `current` has Linux 7.3, `later` has only 7.30, `closed` has no backports,
    // and `absent` does not exist.
    choose("current").expect_exact_stdout(&format!("http://{address}/current/a.deb\n"));
    let snapshot = format!("http://{address}/snapshots/{}", locked_date());
    for mirror in ["later", "closed"] {
        let notice =
            format!("{mirror} no longer has Linux 7.3; taking Debian as it was, from {snapshot}");
        choose(mirror).expect_exact_stdout(&format!(
            "ferry: http://{address}/{notice}\n{snapshot}/a.deb\n"
        ));
    }
    choose("absent")
        .expect_status(1)
        .expect_stdout("FERRY_MIRROR names another mirror");
}

/// `ferry --version` names the packages that `debian.lock` does, with the versions that are in use.
fn versions_are_printed() {
    let printed = ferry("--version").succeed();
    let mut lines = printed.stdout.lines();
    assert_eq!(
        lines.next(),
        Some(concat!("ferry ", env!("CARGO_PKG_VERSION")))
    );
    let (names, versions): (Vec<&str>, Vec<&str>) =
        lines.filter_map(|line| line.split_once(' ')).unzip();

    let lock = read("debian.lock");
    // The packages are the last lines of `debian.lock`, and the first two are Linux and QEMU.
    let package_lines = lock.lines().skip_while(|line| !line.starts_with("linux="));
    let locked_packages = package_lines.filter_map(|line| line.split_once('='));
    let locked_names: Vec<&str> = locked_packages.map(|(name, _)| name).collect();
    assert_eq!(names, locked_names);

    let [linux_version, qemu_version, ..] = versions[..] else {
        panic!("too few versions in {printed}")
    };
    ferry("toolchain -- qemu-system-x86_64 --version")
        .outcome()
        .expect_stdout(qemu_version);
    in_guests("--cpus 1", "uname -v").expect_stdout(linux_version);
}

/// A whole setup works with a mirror whose backports lack the kernel.
///
/// The test's server redirects to the real mirror. The snapshot is the real mirror as it is. For
/// the mirror `later`, the server substitutes Debian's `-updates` suite for `-backports`.
fn whole_setup_from_the_snapshot() {
    let find_mirror =
        r#"grep -om 1 '[a-z]*://[^ ]*' "$(build/ferry path toolchain)/etc/apt/sources.list""#;
    let real_mirror = on_host(find_mirror).stdout.trim().to_owned();
    let snapshot = format!("snapshots/{}/", locked_date());
    let address = serve(move |request| {
        if let Some(path) = request.path.strip_prefix(&snapshot) {
            return Reply::Redirect(format!("{real_mirror}/{path}"));
        }
        match request.path.strip_prefix("later/dists/") {
            Some(path) => Reply::Redirect(format!(
                "{real_mirror}/dists/{}",
                path.replace("-backports", "-updates")
            )),
            None => Reply::NotFound,
        }
    });
    let dir = scratch();
    STEPS
        .command_with(&dir, "make_demo_in_a_copy")
        .env("FERRY_MIRROR", format!("http://{address}/later"))
        .env("FERRY_SNAPSHOT", format!("http://{address}/snapshots"))
        .succeed()
        .expect_stderr("no longer has Linux 7.3; taking Debian")
        // This is a column of perftest's results, with which the demo ends.
        .expect_stdout("t_typical");
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(
        plan,
        "mirrors",
        [kernel_origins, archive_of_a_root, versions_are_printed]
    );
}

/// Adds this file's tests of `make stress PART=snapshot`.
pub(crate) fn stress(plan: &mut Plan) {
    add_tests!(plan, "stress/mirrors", [whole_setup_from_the_snapshot]);
}

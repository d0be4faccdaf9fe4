// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' root file system: `--suite` for other Debian suites, and `--root` for a user's own
//! directory or archive.
//!
//! A *root* here is always such a file system, and never the superuser. libferry is the rdma-core
//! provider for Ferry's RoCE device.

use crate::{
    runner::{Plan, add_tests},
    support::{Run, Steps, exit, ferry, scratch},
};
use std::path::Path;

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("roots.sh");

/// Runs a sample between two guests that have `root`. The samples check every byte of their 2000
/// messages.
#[track_caller]
fn expect_transfer(root: &Path, device: &str) {
    let sample = if device == "efa" {
        "./srd_transfer"
    } else {
        "./direct_transfer"
    };
    ferry(&format!(
        "run --timeout 600 --guests 2 --cpus 1 --device {device} --share build/samples --root"
    ))
    .arg(root)
    .args(["--", sample])
    .succeed()
    .expect_stdout("verified 2000 messages");
}

/// A small root works as an archive and as a directory, and the directory is not written to.
fn archive_and_directory() {
    let dir = scratch();
    STEPS.run_with(&dir, "make_small_root_and_archive");
    expect_transfer(&dir.path().join("root.tar.gz"), "efa");
    expect_transfer(&dir.path().join("root"), "roce");
    STEPS
        .run_with(&dir, "list_programs_and_changed_files")
        // These are the small root's only programs. A changed file would be listed after them.
        .expect_exact_stdout("/usr/bin/ibv_devices /usr/bin/sh /usr/bin/sleep\n");
    STEPS.run_with(&dir, "remove_archives_from_the_cache");
}

/// A directory given to `--root` may have a mount in it, and more files than the virtiofsd that
/// serves it can have open. The step sets that limit to 3000.
fn large_directory() {
    let outcome = STEPS.run("count_files_on_host_and_in_guest");
    let [count_on_host, mounted_file, count_in_guest] = outcome.stdout_lines()[..] else {
        panic!("expected three lines, got {outcome}")
    };
    assert!(
        // The files must be well over the limit of 3000.
        count_on_host.parse::<u32>().is_ok_and(|count| count > 4000),
        "{outcome}"
    );
    assert_eq!(mounted_file, "mounted");
    assert_eq!(count_in_guest, count_on_host);
}

/// A root that cannot work is refused with the reason.
fn unsuitable() {
    let dir = scratch();
    STEPS.run_with(&dir, "make_small_root");
    // `tools/tests/steps/roots.sh` has what each of these does to a copy of the root.
    for (defect, complaint) in [
        ("no_shell", "no shell at /bin/sh"),
        ("dangling_shell", "no shell at /bin/sh"),
        ("docker_save", "docker export"),
        ("arm64_shell", "not for x86-64"),
        ("no_libibverbs", "no libibverbs.so.1"),
        // 44 is the version of rdma-core that the copy claims to have.
        ("old_libibverbs", "the guests have 44"),
        ("text_file", "cannot unpack it"),
    ] {
        STEPS
            .command_with(&dir, "copy_root_with_defect")
            .arg(defect)
            .succeed();
        let outcome = ferry("run --timeout 60 --device roce --root")
            .arg(dir.path().join("copy"))
            .outcome()
            .expect_status(exit::FAILED);
        let complaints = outcome
            .stderr
            .lines()
            .filter(|line| line.contains(complaint));
        assert_eq!(complaints.count(), 1, "{defect}: {outcome}");
        assert!(outcome.stderr.ends_with('\n'), "{defect}: {outcome}");
    }
    for (arguments, complaint) in [
        ("run --root . --package jq", "--package"),
        ("exec --root /dev/null", "tar archive"),
        ("exec --suite buster", "forky"),
    ] {
        ferry(arguments)
            .outcome()
            .expect_status(exit::USAGE)
            .expect_stderr(complaint);
    }
}

/// An archive whose members lead out of it is refused, and changes no file outside.
fn archive_stays_in_the_cache() {
    let dir = scratch();
    STEPS
        .run_with(&dir, "use_escaping_archive")
        // 125 is `exit::FAILED`, and `kept` is the text of a file that the archive tries to empty.
        .expect_exact_stdout("status 125\nkept\n");
    STEPS.run_with(&dir, "remove_archives_from_the_cache");
}

/// With `--suite`, the guests have that Debian suite's packages and rdma-core tests, and a libferry
/// that works there.
fn debian_suite(suite: &str) {
    let options =
        format!("--suite {suite} --device roce --guests 2 --share build/samples --package jq");
    STEPS
        .in_guests(&options, "guest_uses_its_suite")
        .arg(suite)
        .succeed()
        // The step runs a sample, which sends 2000 messages.
        .expect_stdout("verified 2000 messages")
        // Python's unittest prints this line if rdma-core's tests have passed.
        .expect_stderr("\nOK\n");
    ferry(&format!("exec --suite {suite} -- sh -c"))
        .arg("gcc -o /tmp/a samples/direct_transfer.c $(pkg-config --cflags --libs libferry)")
        .succeed();
}

/// A minimal root of a newer Debian works with both devices.
fn archive_of_forky() {
    let dir = scratch();
    let root = dir.path().join("root.tar");
    STEPS
        .command_with(&dir, "make_debian_archive")
        .arg("forky")
        .succeed();
    expect_transfer(&root, "efa");
    expect_transfer(&root, "roce");
    STEPS.run_with(&dir, "remove_archives_from_the_cache");
}

/// An older Debian works with EFA. Its rdma-core is too old for libferry, which the error says.
fn archive_of_bookworm() {
    let dir = scratch();
    let root = dir.path().join("root.tar");
    STEPS
        .command_with(&dir, "make_debian_archive")
        .arg("bookworm")
        .succeed();
    expect_transfer(&root, "efa");
    ferry("run --device roce --root")
        .arg(root)
        .outcome()
        .expect_status(exit::FAILED)
        // 44 is the version of bookworm's rdma-core.
        .expect_stderr("the guests have 44");
    STEPS.run_with(&dir, "remove_archives_from_the_cache");
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(
        plan,
        "roots",
        [
            archive_and_directory,
            large_directory,
            unsuitable,
            archive_stays_in_the_cache
        ]
    );
}

/// Adds this file's tests of `make stress PART=roots`.
pub(crate) fn stress(plan: &mut Plan) {
    for suite in ["forky", "sid"] {
        plan.test(&format!("stress/roots/suite_{suite}"), || {
            debian_suite(suite)
        });
    }
    add_tests!(
        plan,
        "stress/roots",
        [archive_of_forky, archive_of_bookworm]
    );
}

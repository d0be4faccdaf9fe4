// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The bundle: the archive of `make bundle`, with which Ferry runs on any x86-64 Linux. Most of
//! these tests run it as the user `nobody`, with no user namespaces, no network and no checkout.
//!
//! *Setup* is Ferry's download and build, on first use, of all that its guests need.

use crate::{
    runner::{Plan, add_tests},
    support::{Outcome, Run, Steps, exit, ferry, on_host, read, scratch},
};
use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};
use walkdir::WalkDir;

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("bundle.sh");

/// The name of the archive, without its extension, and of its top directory.
const NAME: &str = concat!("ferry-", env!("CARGO_PKG_VERSION"), "-x86_64");
const MAX_ARCHIVE_BYTES: u64 = 700_000_000;

/// The archive's absolute path. `make bundle` runs once for all tests.
pub(crate) fn archive() -> &'static Path {
    static ARCHIVE: OnceLock<PathBuf> = OnceLock::new();
    ARCHIVE.get_or_init(|| {
        on_host("make bundle");
        fs::canonicalize(format!("build/{NAME}.tar.zst")).expect("make bundle left no archive")
    })
}

/// The directory of which `make bundle` has made the archive, relative to the checkout.
pub(crate) fn directory() -> String {
    archive();
    format!("build/{NAME}")
}

/// The archive's own files, which are unpacked once for all tests.
fn unpacked() -> &'static Path {
    static UNPACKED: OnceLock<PathBuf> = OnceLock::new();
    UNPACKED.get_or_init(|| {
        let dir = Path::new("build/tests/bundle");
        archive();
        STEPS
            .command_with(&dir, "unpack")
            .arg(format!("build/{NAME}.tar.zst"))
            .succeed();
        fs::canonicalize(dir.join(NAME)).expect("the archive has another top directory")
    })
}

/// A command that calls a step in the sandbox of `tools/tests/nobody.sh`, which has `bundle` on its
/// `PATH`.
fn sandboxed(bundle: &Path, function: &str) -> Command {
    let mut command = Command::new("timeout");
    // The limit, in seconds, is one that only a hang reaches.
    command.args(["900", "tools/tests/nobody.sh"]).arg(bundle);
    command.args(STEPS.argv(function));
    command
}

/// Calls a step as `nobody`, with the unpacked archive. The step must succeed.
#[track_caller]
fn as_nobody(function: &str) -> Outcome {
    sandboxed(unpacked(), function).succeed()
}

fn size_and_checksum() {
    let size = fs::metadata(archive())
        .expect("cannot read the archive")
        .len();
    assert!(size <= MAX_ARCHIVE_BYTES, "the archive has {size} bytes");
    // The checksum's file must name the archive without a directory, as it lies after a download.
    on_host(&format!(
        "cd build; sha256sum --check {NAME}.tar.zst.sha256"
    ))
    .expect_exact_stdout(&format!("{NAME}.tar.zst: OK\n"));
}

/// Symbolic links stay inside the bundle, all users may read its files, and its manifest (the
/// description of its contents) names no path of the host that has built it.
fn files_suit_any_place_and_user() {
    const READ_AND_EXECUTE: u32 = 0o5;
    const SET_ID_OR_GROUP_WRITABLE: u32 = 0o6020;

    let top = unpacked();
    let mut count = 0;
    for entry in WalkDir::new(top) {
        let entry = entry.expect("cannot read the bundle");
        let path = entry.path();
        count += 1;
        if entry.path_is_symlink() {
            let target = fs::read_link(path).expect("cannot read a link");
            let is_inside = fs::canonicalize(path).is_ok_and(|real| real.starts_with(top));
            assert!(
                target.is_relative() && is_inside,
                "{path:?} links to {target:?}"
            );
            continue;
        }
        let mode = entry
            .metadata()
            .expect("cannot read a mode")
            .permissions()
            .mode();
        let owners_rights = (mode >> 6) & 0o7;
        let others_rights = mode & 0o7;
        assert_eq!(
            others_rights,
            owners_rights & READ_AND_EXECUTE,
            "{path:?} has the mode {mode:o}"
        );
        assert_eq!(
            mode & SET_ID_OR_GROUP_WRITABLE,
            0,
            "{path:?} has the mode {mode:o}"
        );
    }
    // The number is arbitrary. It shows that the loop has seen a real bundle.
    assert!(count > 100, "the bundle has only {count} files");

    let manifest = read(top.join("lib/ferry/manifest"));
    let checkout = env::current_dir().expect("the checkout is gone");
    let cache = ferry("path cache").succeed().stdout;
    for path in [&checkout.to_string_lossy(), cache.trim_end()] {
        assert!(!manifest.contains(path), "the manifest names {path}");
    }
}

/// The rows of a table whose columns are separated by tabs.
fn rows_of(table: &str) -> Vec<Vec<&str>> {
    let lines = table.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.split('\t').collect()).collect()
}

/// The bundle has the licence of each crate and Debian package in it, and says where its source is.
fn notices() {
    let docs = unpacked().join("share/doc/ferry");
    let expect_file = |path: &str| {
        let has_text = fs::metadata(docs.join(path)).is_ok_and(|file| file.len() > 0);
        assert!(has_text, "the bundle lacks share/doc/ferry/{path}");
    };
    for path in [
        "copyright",
        "LICENSES/GPL-2.0",
        "LICENSES/BSD-2-Clause",
        "LICENSES/Linux-syscall-note",
        "third-party/README",
        "third-party/debian/common-licenses/LGPL-2.1",
        "Documentation/reference/command.rst",
    ] {
        expect_file(path);
    }
    if Path::new("Documentation/conf.py").exists() {
        expect_file("html/index.html");
    }

    // The columns are the name, the version, the licence and the repository.
    let crates = read(docs.join("third-party/crates.txt"));
    assert!(crates.contains("\nvfio_user\t"), "{crates}");
    for row in rows_of(&crates) {
        let dir = docs.join(format!("third-party/crates/{}-{}", row[0], row[1]));
        let has_notice = fs::read_dir(&dir).is_ok_and(|files| files.count() > 0);
        assert!(has_notice, "{dir:?} has no notice");
    }

    // The first two columns are the bundle's part and the package.
    let packages = read(docs.join("third-party/debian-packages.txt"));
    for name in ["qemu-system-x86", "glibc", "linux"] {
        assert!(
            packages.contains(&format!("\t{name}\t")),
            "no {name} in {packages}"
        );
    }
    let listed = rows_of(&packages).into_iter().map(|row| row[1]);
    let required = [
        "libc6-dev",
        "libibverbs1",
        "libseccomp-dev",
        "libstd-rust-dev",
        "linux",
        "qemu-system-x86",
        "virtiofsd",
    ];
    for package in listed.chain(required) {
        expect_file(&format!("third-party/debian/{package}/copyright"));
    }
}

/// Without user namespaces, `ferry exec` falls back to running the compiler in a guest.
/// The sample that is compiled sends 2000 messages.
fn srd_transfer() {
    as_nobody("srd_transfer")
        .expect_stdout("verified 2000 messages")
        .expect_stderr("runs in a guest");
}

/// A RoCE sample compiles against the bundle's libferry, and moves data between two guests.
fn rc_transfer() {
    as_nobody("rc_transfer").expect_stdout("verified ");
}

/// `--check` finds that the sample `reused_buffer.c` changes a buffer that is still in use.
fn check_finds_the_mistake() {
    as_nobody("check_reused_buffer")
        // `ferry run` exits with 123 if `--check` has found a mistake.
        .expect_stdout("status 123")
        .expect_stderr("check: buffer-changed")
        .expect_stderr("in main");
}

/// The bundle also has Soft-RoCE, Soft-iWARP and EFA's C driver.
fn other_drivers() {
    as_nobody("other_drivers")
        .expect_stdout("link rxe")
        .expect_stdout("link siw")
        .expect_stdout("drivers/efa\n")
        // Each of the three drivers has one active port.
        .expect_stdout_count("state ACTIVE", 3);
}

/// A guest that `ferry up` has left running (a *cluster*) compiles and runs a C++ program.
fn cluster_compiles_cxx() {
    as_nobody("compile_cxx_in_a_cluster")
        .expect_stdout("caught efa_0\n")
        .expect_stdout("the cluster is down");
}

/// `ferry --version` agrees with what the kernel, QEMU and the compiler themselves report.
fn versions() {
    let reported = STEPS.run("print_versions_of_the_parts");
    // The step prints one line each for the kernel, QEMU and the compiler.
    assert_eq!(reported.stdout_lines().len(), 3, "{reported}");
    let mut printed =
        as_nobody("print_version").expect_stdout(concat!("ferry ", env!("CARGO_PKG_VERSION")));
    for version in reported.stdout.split_whitespace() {
        printed = printed.expect_stdout(version);
    }
}

/// An ordinary user's setup needs user namespaces or sudo, and `nobody` has neither. So an option
/// that needs setup is refused, before any packet is sent.
fn setup_names_what_the_host_lacks() {
    for option in [["--package", "jq"], ["--kernel", "debug"]] {
        sandboxed(unpacked(), "run_and_count_packets")
            .args(option)
            .outcome()
            .expect_status(exit::FAILED)
            .expect_refusal(&["user namespaces", "sudo"])
            .expect_exact_stdout("packets: 0\nthe count works\n");
    }
}

/// `ferry` refuses a bundle whose manifest has a format that it does not know.
fn later_format() {
    let dir = scratch();
    STEPS
        .command_with(&dir, "copy_with_format_999")
        .arg(directory())
        .succeed();
    sandboxed(dir.path(), "run_true")
        .outcome()
        .expect_status(exit::FAILED)
        .expect_refusal(&["format", "999"]);
}

/// The bundle runs in a root file system that has what the `Containerfile` copies, and no base
/// image at all: no libc and no shell.
fn root_with_no_other_file() {
    let containerfile = read("Containerfile");
    let destination = containerfile
        .lines()
        .find_map(|line| line.strip_prefix("COPY . "));
    let destination = destination.expect("the Containerfile does not copy its context");
    let work_dir = scratch();
    STEPS
        .command_with(&work_dir, "demo_in_an_empty_root")
        .arg(unpacked())
        .arg(destination)
        .succeed()
        // This is a column of perftest's results, with which the demo ends.
        .expect_stdout("t_typical");
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(
        plan,
        "bundle",
        [
            size_and_checksum,
            files_suit_any_place_and_user,
            notices,
            srd_transfer,
            rc_transfer,
            check_finds_the_mistake,
            other_drivers,
            cluster_compiles_cxx,
            versions,
            setup_names_what_the_host_lacks,
            later_format,
            root_with_no_other_file,
        ]
    );
}

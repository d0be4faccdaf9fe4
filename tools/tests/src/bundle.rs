// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The bundle, on a host that gives it nothing.

use crate::{
    ferry::{Outcome, outcome, scratch, shell},
    plan::Plan,
    refusal::expect_refusal,
};
use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};
use walkdir::WalkDir;

const NAME: &str = concat!("ferry-", env!("CARGO_PKG_VERSION"), "-x86_64");
const LARGEST_ARCHIVE: u64 = 700_000_000;

/// The path of the archive. `make bundle` runs once for all tests.
pub(crate) fn archive() -> &'static Path {
    static ARCHIVE: OnceLock<PathBuf> = OnceLock::new();
    ARCHIVE.get_or_init(|| {
        shell(Path::new(""), "make bundle");
        fs::canonicalize(format!("build/{NAME}.tar.zst")).expect("make bundle left no archive")
    })
}

/// What `make bundle` has left unpacked, as a path from the checkout's top.
pub(crate) fn directory() -> String {
    archive();
    format!("build/{NAME}")
}

/// The archive's files, which are unpacked once for all tests. The host may have no zstd.
fn unpacked() -> &'static Path {
    static UNPACKED: OnceLock<PathBuf> = OnceLock::new();
    UNPACKED.get_or_init(|| {
        archive();
        let unpack = format!(
            r#"rm -rf "$dir"
            mkdir -p "$dir"
            build/ferry toolchain --offline -- tar -xf build/{NAME}.tar.zst -C "$dir""#
        );
        let dir = Path::new("build/tests/bundle");
        shell(dir, &unpack);
        fs::canonicalize(dir.join(NAME)).expect("the archive has another top directory")
    })
}

/// Runs a script as `nobody.sh` describes, with `$examples` set too.
fn as_nobody_with(bundle: &Path, script: &str) -> Outcome {
    let script = format!("examples=$bundle/share/doc/ferry/examples\n{script}");
    outcome(
        Command::new("timeout")
            .args(["900", "tools/tests/nobody.sh"])
            .arg(bundle)
            .arg(script),
    )
}

/// The script must succeed, and print each of `texts`.
#[track_caller]
fn as_nobody(script: &str, texts: &[&str]) -> Outcome {
    let result = as_nobody_with(unpacked(), script).expect_status(0);
    for text in texts {
        assert!(result.out.contains(text), "no {text:?} in {result}");
    }
    result
}

fn size_and_checksum() {
    let size = fs::metadata(archive())
        .expect("cannot read the archive")
        .len();
    assert!(size <= LARGEST_ARCHIVE, "the archive has {size} bytes");
    // The file must name the archive without a directory, as it lies after a download.
    let check = format!("cd build; sha256sum --check {NAME}.tar.zst.sha256");
    assert_eq!(
        shell(Path::new(""), &check).out,
        format!("{NAME}.tar.zst: OK\n")
    );
}

/// That no path of the build machine is needed is shown by the tests as `nobody`.
fn files_suit_any_place_and_user() {
    let top = unpacked();
    let mut count = 0;
    for entry in WalkDir::new(top) {
        let entry = entry.expect("cannot read the bundle");
        let path = entry.path();
        count += 1;
        if entry.path_is_symlink() {
            let target = fs::read_link(path).expect("cannot read a link");
            assert!(target.is_relative(), "{path:?} links to {target:?}");
            let is_inside = fs::canonicalize(path).is_ok_and(|real| real.starts_with(top));
            assert!(
                is_inside,
                "{path:?} links to {target:?}, which is not in the bundle"
            );
        } else {
            let mode = entry
                .metadata()
                .expect("cannot read a mode")
                .permissions()
                .mode();
            let is_for_all = mode & 0o007 == (mode >> 6) & 0o005;
            assert!(
                is_for_all && mode & 0o6020 == 0,
                "{path:?} has the mode {mode:o}"
            );
        }
    }
    assert!(count > 100, "the bundle has only {count} files");

    let manifest = fs::read_to_string(top.join("lib/ferry/manifest")).expect("no manifest");
    let checkout = env::current_dir().expect("the checkout is gone");
    let cache = shell(Path::new(""), "build/ferry path cache").out;
    for path in [&checkout.to_string_lossy(), cache.trim_end()] {
        assert!(!manifest.contains(path), "the manifest names {path}");
    }
}

/// `ferry exec` has no namespace here, and so runs in a guest.
fn srd_transfer() {
    let script = r#"
        cp "$examples/srd_transfer.c" .
        ferry exec -- cc -O2 -o srd_transfer srd_transfer.c -lefa -libverbs
        [ -O srd_transfer ]
        ferry run --guests 2 --share . -- ./srd_transfer"#;
    as_nobody(script, &["verified 2000 messages"]).expect_err("runs in a guest");
}

fn rc_transfer() {
    let script = r#"
        ferry run --device roce --guests 2 --share "$examples:ro" -- sh -ec '
            cc -o /tmp/transfer direct_transfer.c -lferry -libverbs
            /tmp/transfer'"#;
    as_nobody(script, &["verified "]);
}

fn check_finds_the_mistake() {
    let script = r#"
        ferry run --check --share "$examples:ro" -- sh -ec '
            cc -o /tmp/reused_buffer reused_buffer.c -lefa -libverbs
            /tmp/reused_buffer' || echo "status $?""#;
    as_nobody(script, &["status 123"])
        .expect_err("check: buffer-changed")
        .expect_err("in main");
}

/// The transfers have the two emulated devices under Ferry's driver.
fn other_drivers() {
    let script = r#"
        ferry run --device rxe -- rdma link
        ferry run --device siw -- rdma link
        ferry run --driver efa -- sh -c 'rdma link; readlink /sys/class/infiniband/*/device/driver'"#;
    let result = as_nobody(script, &["link rxe", "link siw", "drivers/efa\n"]);
    assert_eq!(result.out.matches("state ACTIVE").count(), 3, "{result}");
}

fn cluster_compiles_cxx() {
    let script = r#"
        cat >devices.cpp <<END
#include <infiniband/verbs.h>
#include <stdexcept>
#include <cstdio>
int main()
{
    try {
        throw std::runtime_error(ibv_get_device_name(*ibv_get_device_list(nullptr)));
    } catch (const std::exception &thrown) {
        std::printf("caught %s\n", thrown.what());
    }
}
END
        ferry up --share .
        ferry on guest0 -- c++ -o devices devices.cpp -libverbs
        ferry on guest0 -- ./devices
        ferry down
        ferry on guest0 -- true 2>/dev/null || echo "the cluster is down""#;
    as_nobody(script, &["caught efa_0\n", "the cluster is down"]);
}

/// The versions are held against what the kernel, QEMU and the compiler say themselves.
fn versions() {
    let ask = r#"
        build/ferry prepare -- -s kernelversion
        build/ferry toolchain --offline -- qemu-system-x86_64 --version | awk '{ print $4; exit }'
        build/ferry toolchain --offline -- rustc --version | cut -d' ' -f2"#;
    let answers = shell(Path::new(""), ask).out;
    let mut versions: Vec<&str> = answers.split_whitespace().collect();
    assert_eq!(versions.len(), 3, "{answers}");
    versions.push(concat!("ferry ", env!("CARGO_PKG_VERSION")));
    as_nobody("ferry --version", &versions);
}

/// Counts the IP packets that have been sent in the sandbox, or that had no route.
const COUNT_PACKETS: &str = r#"
    packets() {
        awk '$1 == "Ip:" && !named { for (i = 2; i <= NF; i++) column[$i] = i; named = 1; next }
            $1 == "Ip:" { print $column["OutRequests"] + $column["OutNoRoutes"] }' /proc/net/snmp
    }"#;

fn setup_names_what_the_host_lacks() {
    for option in ["--package jq", "--kernel debug"] {
        let script = format!(
            r#"{COUNT_PACKETS}
            status=0
            ferry run {option} -- true || status=$?
            echo "packets: $(packets)"
            # This shows that an attempt would have been counted.
            (: </dev/tcp/127.0.0.1/9) 2>/dev/null || [ "$(packets)" = 0 ] || echo "the count works"
            exit $status"#
        );
        let result = as_nobody_with(unpacked(), &script).expect_status(125);
        expect_refusal(&result, &["user namespaces", "sudo"]);
        assert_eq!(result.out, "packets: 0\nthe count works\n");
    }
}

fn later_format() {
    let dir = scratch();
    let copy = r#"
        mkdir -p "$dir/bin" "$dir/lib/ferry"
        cp "$bundle/bin/ferry" "$dir/bin"
        sed '/format/s/[0-9]\+/999/' "$bundle/lib/ferry/manifest" >"$dir/lib/ferry/manifest"
        chmod -R a+rX "$dir""#;
    shell(dir.path(), &format!("bundle={}\n{copy}", directory()));
    let result = as_nobody_with(dir.path(), "exec ferry run -- true").expect_status(125);
    expect_refusal(&result, &["format", "999"]);
}

/// The root has what the `Containerfile` copies, and no base image at all: no libc and no shell.
fn root_with_no_other_file() {
    let containerfile = fs::read_to_string("Containerfile").expect("cannot read the Containerfile");
    let place = containerfile
        .lines()
        .find_map(|line| line.strip_prefix("COPY . "));
    let place = place.expect("the Containerfile does not copy its context");
    let work = scratch();
    fs::copy("samples/demo.sh", work.path().join("demo.sh")).expect("cannot copy the demo");

    let mut command = Command::new("timeout");
    command.args([
        "900",
        "tools/tests/bwrap",
        "--die-with-parent",
        "--unshare-all",
        "--unshare-user",
    ]);
    command.args(["--uid", "0", "--gid", "0", "--cap-drop", "ALL"]);
    command.args(["--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]);
    command.arg("--ro-bind").arg(unpacked()).arg(place);
    command
        .arg("--bind")
        .arg(work.path())
        .args(["/work", "--chdir", "/work"]);
    command.args(["--clearenv", "--setenv", "PATH", "/usr/local/bin"]);
    command.args([
        "ferry", "run", "--guests", "2", "--share", ".", "--", "sh", "demo.sh",
    ]);
    let result = outcome(&mut command).expect_status(0);
    assert!(result.out.contains("t_typical"), "{result}");
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("bundle/size_and_checksum", size_and_checksum);
    plan.test(
        "bundle/files_suit_any_place_and_user",
        files_suit_any_place_and_user,
    );
    plan.test("bundle/srd_transfer", srd_transfer);
    plan.test("bundle/rc_transfer", rc_transfer);
    plan.test("bundle/check_finds_the_mistake", check_finds_the_mistake);
    plan.test("bundle/other_drivers", other_drivers);
    plan.test("bundle/cluster_compiles_cxx", cluster_compiles_cxx);
    plan.test("bundle/versions", versions);
    plan.test(
        "bundle/setup_names_what_the_host_lacks",
        setup_names_what_the_host_lacks,
    );
    plan.test("bundle/later_format", later_format);
    plan.test("bundle/root_with_no_other_file", root_with_no_other_file);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Ferry as others get it: installed, beside a QEMU of their own, or as the base of a driver.
//!
//! The tests share one bundle, so make must not write it again while another test reads it.

use crate::{
    bundle,
    ferry::{Outcome, ferry, outcome, scratch, script, shell},
    plan::Plan,
    refusal::expect_refusal,
};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
};

#[track_caller]
fn expect_out(result: &Outcome, texts: &[&str]) {
    for text in texts {
        assert!(result.out.contains(text), "no {text:?} in {result}");
    }
}

/// Starts a program, and returns it with its first line.
fn start(command: &mut Command) -> (Child, String) {
    let mut child = command
        .stdout(Stdio::piped())
        .spawn()
        .expect("cannot run ferry");
    let mut line = String::new();
    let out = child.stdout.as_mut().expect("it is piped");
    BufReader::new(out)
        .read_line(&mut line)
        .expect("cannot read");
    (child, line)
}

/// The files that Ferry 0.1.0 installed, among another program's.
const OLD_INSTALL: &str = r#"
    prefix="$dir/a prefix"
    mkdir -p "$prefix"/{bin,lib/ferry/scripts,share/doc/ferry,share/man/man1}
    touch "$prefix"/lib/ferry/{.installed,ferry,scripts/root} "$prefix/share/doc/ferry/old.rst"
    ln -s ../lib/ferry/ferry "$prefix/bin/ferry"
    touch "$prefix"/{bin/other,share/man/man1/other.1}"#;

/// `make install` puts the bundle's files in place of the old ones, and the first run builds nothing.
fn replaces_and_removes() {
    let dir = scratch();
    let steps = r#"
        make --assume-old bundle-files install PREFIX="$prefix"
        diff --recursive --no-dereference --exclude 'other*' "$bundle" "$prefix"
        # A second install meets the new layout.
        make --assume-old bundle-files install DESTDIR="$dir" PREFIX="/a prefix"
        FERRY_CACHE=$dir/cache "$prefix/bin/ferry" run --timeout 900 -- rdma link
        [ ! -e "$dir/cache" ] || [ -z "$(ls -A "$dir/cache")" ]
        make uninstall PREFIX="$prefix"
        [ "$(find "$prefix" ! -type d -printf '%f\n' | sort | xargs)" = 'other other.1' ]"#;
    let bundle = bundle::directory();
    let result = shell(
        dir.path(),
        &format!("bundle={bundle}\n{OLD_INSTALL}\n{steps}"),
    );
    expect_out(&result, &["state ACTIVE"]);
}

fn spares_another_programs_files() {
    let dir = scratch();
    let files = r#"mkdir -p "$dir"/{bin,lib/ferry}; touch "$dir"/{bin/ferry,lib/ferry/manifest}"#;
    shell(dir.path(), files);
    for action in ["install", "uninstall"] {
        let result = outcome(
            Command::new("scripts/install")
                .arg(action)
                .env("PREFIX", dir.path()),
        );
        expect_refusal(&result, &["is not an installed Ferry"]);
    }
    shell(
        dir.path(),
        r#"[ -e "$dir/bin/ferry" ]; [ -e "$dir/lib/ferry/manifest" ]"#,
    );
}

/// The package has the bundle's files, and needs no other package.
fn package() {
    let steps = r#"
        make --assume-old bundle-files deb
        test -s build/ferry-dkms_*_all.deb
        package=$(echo build/ferry_*_amd64.deb)
        [ -z "$(dpkg-deb --field "$package" Depends)" ]
        build/ferry toolchain --offline --writable "$dir" /mnt -- dpkg-deb --extract "$package" /mnt
        diff --recursive --no-dereference --exclude share "$bundle" "$dir/usr"
        test -s "$dir/usr/share/man/man1/ferry-run.1.gz"
        test -s "$dir/usr/share/zsh/vendor-completions/_ferry"
        FERRY_CACHE=$dir/cache "$dir/usr/bin/ferry" doctor"#;
    let result = shell(
        scratch().path(),
        &format!("bundle={}\n{steps}", bundle::directory()),
    );
    expect_out(&result, &["a bundle, with all that a run needs"]);
}

/// An installed `ferry` sets up what it lacks, from an empty cache and with the checkout out of sight.
fn sets_up_without_a_checkout() {
    let steps = r#"
        make --assume-old bundle-files install PREFIX="$dir/a prefix"
        checkout=$PWD
        export FERRY_CACHE=$dir/cache
        ferry() { "$checkout/tools/tests/bwrap" --dev-bind / / --tmpfs "$checkout" "$dir/a prefix/bin/ferry" "$@"; }
        mkdir -p "$dir/my work/hello"
        cd "$dir/my work"
        touch started
        cp -R "$dir/a prefix"/share/doc/ferry/examples/{direct_transfer.c,minimal} .
        ferry exec -- sh -c 'cc direct_transfer.c $(pkg-config --cflags --libs libferry libibverbs)'
        ferry run --package jq -- jq -n '"jq says \(6 * 7)"'

        echo 'obj-m += hello.o' >hello/Makefile
        printf '%s\n' '#include <linux/module.h>' 'MODULE_LICENSE("GPL");' >hello/hello.c
        ferry module hello
        ferry module minimal
        ferry run --device roce --share . -- sh -ec 'insmod hello/build/hello.ko; rmmod ferry
            insmod minimal/build/rdma_minimal.ko; rdma dev; rdma link; rmmod rdma_minimal'
        [ -z "$(find "$dir/a prefix" -newer started)" ]"#;
    bundle::directory();
    let result = shell(scratch().path(), steps);
    expect_out(
        &result,
        &[
            "jq says 42",
            "/hello/build/hello.ko\n",
            "minimal_0/1 state ACTIVE",
        ],
    );
}

fn cache() {
    let dir = scratch();
    let (stale, kernel) = ("root-0123456789ab", "kernel-fast-0123456789ab");
    for name in [stale, kernel, "root-of-another-program"] {
        fs::create_dir(dir.path().join(name)).expect("cannot make a directory");
    }
    let run = |arguments| {
        // Which kernels are in use depends on the source, which `make test` has replaced.
        let mut command = ferry(arguments);
        outcome(
            command
                .env("FERRY_CACHE", dir.path())
                .env_remove(crate::no_kernel::SOURCE_VARIABLE),
        )
    };
    let left = || shell(dir.path(), r#"ls "$dir""#).out;
    expect_out(
        &run("cache"),
        &[&format!("unused  {stale}"), &format!("used    {kernel}")],
    );
    let busy = r#"! FERRY_CACHE=$dir flock --shared "$dir" build/ferry cache clean"#;
    shell(dir.path(), busy).expect_err("is using");
    run("cache clean").expect_status(0);
    assert_eq!(left(), format!("{kernel}\nroot-of-another-program\n"));
    run("cache clean --all").expect_status(0);
    assert_eq!(left(), "root-of-another-program\n");
}

fn bad_input() {
    let doctor = outcome(ferry("doctor").env("FERRY_CACHE", "/dev/null/cache")).expect_status(1);
    expect_out(&doctor, &["lacks   cannot write /dev/null/cache"]);
    outcome(&mut ferry("run --package a/b"))
        .expect_status(2)
        .expect_err("one Debian package");
    outcome(&mut ferry("module Documentation"))
        .expect_status(125)
        .expect_err("no Kbuild");
    outcome(&mut ferry("exec -- no-such-program")).expect_status(127);
    outcome(&mut ferry("gdb --pid 1"))
        .expect_status(125)
        .expect_err("is not a `ferry run`");
    shell(Path::new(""), "! PREFIX=here scripts/install install").expect_err("not an absolute");
}

pub(crate) fn gdb(options: &str) {
    let mut command = crate::ferry::run(options);
    let (mut run, line) = start(
        command
            .args(["sh", "-c", "rdma link; cat"])
            .stdin(Stdio::piped()),
    );
    assert!(line.contains("state ACTIVE"), "{line}");
    let mut gdb = ferry(&format!("gdb --pid {} -- -batch -ex", run.id()));
    let result = outcome(gdb.arg("print (char *) &linux_banner"));
    drop(run.stdin.take());
    assert!(run.wait().expect("cannot wait").success());
    expect_out(&result, &["Linux version"]);
}

/// What both inits begin with. `/mnt/ferry` is the bundle's `lib/ferry`, and the disks have its modules.
const MOUNT_MODULES: &str = r#"
    export PATH=/usr/sbin:/usr/bin LD_LIBRARY_PATH=/mnt/ferry/provider/usr/lib/x86_64-linux-gnu
    mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t tmpfs tmpfs /run
    for module in /mnt/ferry/kernel/initramfs-modules/*; do insmod $module; done
    mkdir -p /run/vda /run/vdb /run/lib/modules
    mount -t erofs -o ro /dev/vda /run/vda; mount -t erofs -o ro /dev/vdb /run/vdb
    mount -t overlay -o lowerdir=/run/vda:/run/vdb overlay /run/lib/modules
    export MODPROBE_OPTIONS='--dirname /run'
"#;

/// The first boot ends with a reset under the driver, and the second with an orderly reboot.
const REBOOTING_INIT: &str = r#"
    modprobe -a ib_uverbs ferry && /mnt/test/verbs immediate_data && echo worked >>/mnt/test/boots
    echo booted >>/mnt/test/boots
    reboot() { python3 -c "import ctypes; ctypes.CDLL(None).reboot($1)"; }
    case $(grep -c booted /mnt/test/boots) in
    1) echo b >/proc/sysrq-trigger ;;
    2) reboot 0x01234567 ;;
    *) reboot 0x4321fedc ;;
    esac
"#;

/// Runs in the toolchain. Debian's kernel has virtiofs built in, so it needs no initramfs.
const OWN_QEMU: &str = r#"
    for name in root mnt; do
        # As root, virtiofsd insists on capabilities that it cannot have here. With no ids mapped it is nobody.
        unshare --user /usr/libexec/virtiofsd --sandbox none --log-level error \
            --translate-uid map:0:65534:1 --translate-gid map:0:65534:1 \
            --shared-dir /srv/$name --socket-path /run/$name &
        until [ -S /run/$name ]; do kill -0 $!; sleep 0.1; done
        set -- "$@" -chardev socket,id=$name,path=/run/$name -device vhost-user-fs-pci,chardev=$name,tag=$name
    done
    cd /srv/mnt/ferry/kernel
    timeout 300 qemu-system-x86_64 -nodefaults -display none -serial stdio \
        -cpu qemu64,+popcnt,+ssse3,+sse4.1,+sse4.2 -kernel image \
        -drive file=modules.erofs,format=raw,if=virtio,readonly=on \
        -drive file=debian-modules.erofs,format=raw,if=virtio,readonly=on \
        -append 'console=ttyS0 quiet no_timer_check mitigations=off root=root rootfstype=virtiofs
            init=/bin/sh -- -c "mount -t devtmpfs dev /dev; mount -t virtiofs mnt /mnt; . /mnt/test/init"' "$@"
"#;

/// Boots the bundle's kernel in a QEMU of the user's, with the line that `ferry device` prints.
/// Returns what `init` has written to `/mnt/test/boots`.
fn own_qemu(device: &str, init: &str) -> (String, Outcome) {
    let bundle = bundle::directory();
    let dir = scratch();
    fs::write(dir.path().join("init"), format!("{MOUNT_MODULES}{init}")).expect("cannot write");
    fs::write(dir.path().join("qemu"), OWN_QEMU).expect("cannot write");
    let (mut device, arguments) =
        start(ferry(&format!("device --device {device}")).stderr(Stdio::null()));
    let qemu = format!(
        r#"cp build/tests/verbs "$dir"
        build/ferry toolchain --offline --writable /tmp /tmp --writable "$dir" /srv/mnt/test \
            --read-only "$(build/ferry path root-files)" /srv/root \
            --read-only "$PWD/{bundle}/lib/ferry" /srv/mnt/ferry -- sh -e /srv/mnt/test/qemu {arguments}"#
    );
    let result = outcome(
        Command::new("sh")
            .args(["-ec", &qemu])
            .env("dir", dir.path()),
    );
    kill_process(Pid::from_child(&device), Signal::INT).expect("cannot signal ferry");
    assert!(device.wait().expect("cannot wait").success());
    (
        fs::read_to_string(dir.path().join("boots")).unwrap_or_default(),
        result,
    )
}

const ROCE_INIT: &str = r#"
    modprobe -a virtio_net ferry && ip link set eth0 up
    for _ in $(seq 300); do grep ACTIVE /sys/class/infiniband/*/ports/1/state >/mnt/test/boots && break; sleep 0.1; done
    echo o >/proc/sysrq-trigger
    # No program can be loaded once the root's device is shut down, and init must not end.
    while :; do :; done
"#;

fn roce_port_comes_up() {
    let (state, result) = own_qemu("roce", ROCE_INIT);
    assert!(
        state == "4: ACTIVE\n" && result.status == Some(0),
        "{state}{result}"
    );
}

fn device_survives_reboots() {
    let (boots, result) = own_qemu("efa", REBOOTING_INIT);
    assert!(boots == "worked\nbooted\n".repeat(3), "{boots}{result}");
}

fn minimal_driver() {
    shell(Path::new(""), "make minimal");
    let steps =
        "rmmod ferry && insmod rdma_minimal.ko && rdma dev && rdma link && rmmod rdma_minimal";
    let result = script("--device roce --share build/minimal", steps).expect_status(0);
    expect_out(
        &result,
        &["minimal_0: node_type", "minimal_0/1 state ACTIVE"],
    );
}

/// Installing must not displace `efa`, and the tests for a real machine must pass.
fn real_machine() {
    shell(
        Path::new(""),
        "build/ferry exec -- make -s build/host/verbs",
    );
    let steps = r#"set -e
        test -z "$(modinfo -F alias ferry)"
        modprobe ferry
        test -d /sys/bus/pci/drivers/efa/0000:*
        rmmod ferry efa
        modprobe ferry
        scripts/efa-report /tmp/report
        head -n 1 /tmp/report"#;
    let result = script("--driver efa --share .", steps).expect_status(0);
    expect_out(&result, &["passed, 0 failed", "under ferry"]);
    let dkms = fs::read_to_string("dkms.conf").expect("cannot read dkms.conf");
    assert!(dkms.contains(concat!("PACKAGE_VERSION=", env!("CARGO_PKG_VERSION"), "\n")));
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("install/replaces_and_removes", replaces_and_removes);
    plan.test(
        "install/spares_another_programs_files",
        spares_another_programs_files,
    );
    plan.test("install/package", package);
    plan.test("install/cache", cache);
    plan.test("install/bad_input", bad_input);
    plan.test("install/device_survives_reboots", device_survives_reboots);
    plan.test("install/roce_port_comes_up", roce_port_comes_up);
    plan.test("install/real_machine", real_machine);
}

pub(crate) fn stress(plan: &mut Plan) {
    // Debian's symbols are a download of more than a gigabyte.
    plan.test("stress/install/gdb", || gdb(""));
    plan.test(
        "stress/install/sets_up_without_a_checkout",
        sets_up_without_a_checkout,
    );
    plan.test("stress/install/minimal_driver", minimal_driver);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' files: other Debian suites, and roots that are the user's.

use crate::{
    ferry::{ferry, outcome, scratch, script, shell},
    plan::Plan,
};
use std::path::Path;

/// Lays a few of Debian's files out as another distribution has them. There is no `ip`, `modprobe`,
/// `env` or `bash`, and the links are of the kinds that images have.
const SMALL_ROOT: &str = r#"
    cat >"$dir/make" <<'END'
    mkdir -p root/usr/bin root/usr/lib64 root/etc/libibverbs.d
    cd root
    ln -s usr/bin bin; ln -s /usr/lib64 lib64; ln -s usr/lib64 lib
    ln -s /run/nowhere etc/resolv.conf
    echo 'hosts: files' >etc/nsswitch.conf
    echo 'driver efa' >etc/libibverbs.d/efa.driver
    cp /usr/bin/sh /usr/bin/sleep /usr/bin/ibv_devices usr/bin
    lib=/usr/lib/x86_64-linux-gnu
    ldd $lib/libefa.so.1 /opt/ferry$lib/libferry.so.1 | grep -o '/.* (' | tr -d '(' | sort -u |
        grep -v libibverbs | xargs cp -t usr/lib64 $lib/libefa.so.1
    cp -P $lib/libibverbs.so.1* usr/lib64
    ln -s libefa.so.1 usr/lib64/libefa-rdmav34.so
END
    ferry=$PWD/build/ferry
    cd "$dir"
    "$ferry" exec -- sh -e make
"#;

/// The samples check every byte that they move.
fn transfer(root: &Path, device: &str, sample: &str) {
    let mut command = ferry(&format!(
        "run --timeout 600 --guests 2 --cpus 1 --device {device}"
    ));
    command
        .args(["--share", "build/samples", "--root"])
        .arg(root)
        .args(["--", sample]);
    let result = outcome(&mut command).expect_status(0);
    assert!(result.out.contains("verified 2000 messages"), "{result}");
}

/// Removes what the cache has unpacked of `$dir/root.tar*`.
fn forget_archives(dir: &Path) {
    let remove = r#"for archive in "$dir"/root.tar*; do
        rm -rf "$(build/ferry path cache)/archive-$(sha256sum <"$archive" | cut -c-12)"{,.lock}; done"#;
    shell(dir, remove);
}

fn archive_and_directory() {
    let dir = scratch();
    shell(
        dir.path(),
        &format!("{SMALL_ROOT} tar -czf root.tar.gz -C root . && touch made"),
    );
    transfer(&dir.path().join("root.tar.gz"), "efa", "./srd_transfer");
    transfer(&dir.path().join("root"), "roce", "./direct_transfer");
    let exec = r#"build/ferry exec --root "$dir/root.tar.gz" -- sh -c 'echo /usr/bin/*'
        find "$dir/root" -cnewer "$dir/made""#;
    assert_eq!(
        shell(dir.path(), exec).out,
        "/usr/bin/ibv_devices /usr/bin/sh /usr/bin/sleep\n"
    );
    forget_archives(dir.path());
}

/// The directory has a mount in it, and more files than its server on the host can have open.
const LARGE_DIRECTORY: &str = r#"
    root=$(build/ferry path root-files)
    count='find /usr/include /usr/share/man -type f -size +0 | wc -l'
    build/ferry exec -- sh -c "$count"
    ulimit -n 3000
    unshare --map-current-user --keep-caps --mount sh -ec '
        mount -t tmpfs tmpfs "$1/srv"
        echo mounted >"$1/srv/file"
        build/ferry run --timeout 600 --cpus 1 --root "$1" -- sh -ec "cat /srv/file; $2"' sh "$root" "$count"
"#;

fn large_directory() {
    let result = shell(Path::new(""), LARGE_DIRECTORY);
    let lines = Vec::from_iter(result.out.lines());
    assert!(
        lines[0].parse::<u32>().is_ok_and(|files| files > 4000),
        "{result}"
    );
    assert_eq!(lines[1..], ["mounted", lines[0]], "{result}");
}

fn unsuitable() {
    let dir = scratch();
    shell(dir.path(), SMALL_ROOT);
    for (change, cause) in [
        ("rm usr/bin/sh", "no shell at /bin/sh"),
        ("ln -sf /usr/bin/dash usr/bin/sh", "no shell at /bin/sh"),
        ("rm bin; touch manifest.json", "docker export"),
        (
            r"printf '\267' | dd of=usr/bin/sh bs=1 seek=18 conv=notrunc",
            "not for x86-64",
        ),
        ("rm usr/lib64/libibverbs*", "no libibverbs.so.1"),
        (
            "cd usr/lib64; mv libibverbs.so.1.* libibverbs.so.1.14.44.0
            ln -sf libibverbs.so.1.* libibverbs.so.1",
            "the guests have 44",
        ),
        ("cd ..; rm -r copy; echo text >copy", "cannot unpack it"),
    ] {
        shell(
            dir.path(),
            &format!(r#"cd "$dir"; rm -rf copy; cp -a root copy; cd copy; {change}"#),
        );
        let mut command = ferry("run --timeout 60 --device roce --root");
        let result = outcome(command.arg(dir.path().join("copy"))).expect_status(125);
        let lines = result.err.lines().filter(|line| line.contains(cause));
        assert!(
            lines.count() == 1 && result.err.ends_with('\n'),
            "{change}: {result}"
        );
    }
    outcome(&mut ferry("run --root . --package jq"))
        .expect_status(2)
        .expect_err("--package");
    outcome(&mut ferry("exec --root /dev/null"))
        .expect_status(2)
        .expect_err("tar archive");
    outcome(&mut ferry("exec --suite buster"))
        .expect_status(2)
        .expect_err("forky");
}

/// Each member aims at a file beside the archive, or beside its place in the cache.
const ESCAPES: &str = r#"
    cat >"$dir/make" <<'END'
import sys, tarfile
with tarfile.open("root.tar", "w") as archive:
    def add(name, kind=tarfile.REGTYPE, target=""):
        member = tarfile.TarInfo(name)
        member.type, member.linkname = kind, target
        archive.addfile(member)
    for index, place in enumerate([sys.argv[1], "../..", "/cache"]):
        add(f"link{index}", tarfile.SYMTYPE, place)
        add(f"link{index}/escaped")
        add(f"{place}/escaped")
    add("hard", tarfile.LNKTYPE, sys.argv[1] + "/kept")
    add("hard")
END
    ferry=$PWD/build/ferry cache=$(build/ferry path cache)
    cd "$dir"
    echo kept >kept
    "$ferry" exec -- python3 make "$dir"
    "$ferry" exec --root root.tar -- true || echo "status $?"
    find "$dir" "$cache" -maxdepth 2 -name escaped
    cat kept
"#;

fn archive_stays_in_the_cache() {
    let dir = scratch();
    assert_eq!(shell(dir.path(), ESCAPES).out, "status 125\nkept\n");
    forget_archives(dir.path());
}

fn suite(name: &str) {
    let options = format!("--suite {name} --device roce --guests 2 --share build/samples");
    let steps = format!(
        "./direct_transfer && grep -q -e {name} /etc/apt/sources.list && jq --version &&
        cd /usr/share/doc/rdma-core/tests && python3 run_tests.py tests.test_pd"
    );
    let result = script(&format!("{options} --package jq"), &steps).expect_status(0);
    assert!(result.out.contains("verified 2000 messages"), "{result}");
    result.expect_err("\nOK\n");
    let build = "gcc -o /tmp/a samples/direct_transfer.c $(pkg-config --cflags --libs libferry)";
    outcome(ferry(&format!("exec --suite {name} -- sh -c")).arg(build)).expect_status(0);
}

/// A root that mmdebstrap has made, with nothing but rdma-core and what that needs.
fn debian_archive(suite: &str, has_provider: bool) {
    let dir = scratch();
    let make = format!(
        r#"mmdebstrap --quiet --variant=essential --include=ibverbs-providers,ibverbs-utils \
            --keyring="$(build/ferry path toolchain)/usr/share/keyrings/debian-archive-keyring.gpg" \
            --aptopt="$(apt-config dump | grep -E '^Acquire::(Check-|Retries|https?::)' || echo //)" \
            {suite} "$dir/root.tar" ${{FERRY_MIRROR:+"$FERRY_MIRROR"}}"#
    );
    shell(dir.path(), &make);
    let root = dir.path().join("root.tar");
    transfer(&root, "efa", "./srd_transfer");
    if has_provider {
        transfer(&root, "roce", "./direct_transfer");
    } else {
        let result = outcome(ferry("run --device roce --root").arg(root));
        result.expect_status(125).expect_err("the guests have 44");
    }
    forget_archives(dir.path());
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("roots/archive_and_directory", archive_and_directory);
    plan.test("roots/large_directory", large_directory);
    plan.test("roots/unsuitable", unsuitable);
    plan.test(
        "roots/archive_stays_in_the_cache",
        archive_stays_in_the_cache,
    );
}

pub(crate) fn stress(plan: &mut Plan) {
    for name in ["forky", "sid"] {
        plan.test(&format!("stress/roots/suite_{name}"), || suite(name));
    }
    plan.test("stress/roots/archive_of_forky", || {
        debian_archive("forky", true)
    });
    plan.test("stress/roots/archive_of_bookworm", || {
        debian_archive("bookworm", false)
    });
}

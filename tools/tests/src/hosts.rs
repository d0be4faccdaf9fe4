// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Setup on the hosts that users have. Each test imposes its host's restrictions, shows that they
//! hold, and then sets up from a fresh checkout and an empty cache.

mod private;
mod unsuitable;

use crate::{ferry::Outcome, plan::Plan};
use private::{Host, User, on_a_private_host};

pub(crate) use unsuitable::plan;

/// Setup must install these on a host that lacks them, or do without.
const HOST_PACKAGES: &str = "mmdebstrap uidmap";

const CARGO_CONFIGURATION: &str = r#"
    printf '#!/bin/sh\nexit 1\n' >~/wrapper
    chmod +x ~/wrapper
    cat >>~/.cargo/config.toml <<END

[build]
rustc-wrapper = "$HOME/wrapper"
rustflags = ["-Clink-arg=-fuse-ld=mold"]

[target.x86_64-unknown-linux-gnu]
rustflags = ["-Ctarget-cpu=native", "-Clink-arg=-fuse-ld=mold"]
END"#;

fn install(host: &Host, packages: &str) {
    let apt = "DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends";
    host.run(
        User::Root,
        &format!("{apt} update; {apt} install {packages}"),
    );
}

fn remove_host_packages(host: &Host) {
    let installed = format!(
        "dpkg-query --show --showformat '${{db:Status-Status}} ${{Package}}\\n' {HOST_PACKAGES} 2>/dev/null | \
        sed -n 's/^installed //p'"
    );
    let script = format!(
        r#"{installed} | xargs -r apt-get -qq -y remove
        [ -z "$(type -p mmdebstrap newuidmap)" ]"#
    );
    host.run(User::Root, &script);
}

#[track_caller]
fn demo(host: &Host, user: User) -> Outcome {
    let result = host.run(user, "make demo");
    for words in ["driver: ferry", "Connection type : SRD", "t_typical"] {
        assert!(result.out.contains(words), "no {words:?} in {result}");
    }
    result
}

#[track_caller]
fn build_and_run_a_sample(host: &Host, user: User) {
    let script = "
        rm -f srd_transfer
        build/ferry exec -- cc -O2 -o srd_transfer samples/srd_transfer.c -lefa -libverbs
        build/ferry run --guests 2 --timeout 600 --share . -- ./srd_transfer";
    let result = host.run(user, script);
    assert!(result.out.contains("verified 2000 messages"), "{result}");
}

#[track_caller]
fn add_a_package(host: &Host, user: User) {
    let script = "
        build/ferry run --timeout 600 --package jq -- jq -n '6 * 7'
        build/ferry exec --package jq -- jq -n '6 * 8'";
    assert_eq!(host.run(user, script).out, "42\n48\n");
}

#[track_caller]
fn expect_only_the_users_files(host: &Host) {
    let others = "find /home/tester /tmp -mindepth 1 ! '(' -user tester -group tester ')' | head";
    assert_eq!(host.run(User::Root, others).out, "");
}

/// The guests read and change a file that only its owner may open.
#[track_caller]
fn share_the_users_files(host: &Host, user: User) {
    host.run(
        User::Tester,
        "mkdir -p -m 700 ~/share; umask 077; echo host >~/share/file",
    );
    let append = "build/ferry run --timeout 600 --share /home/tester/share -- sh -c 'sed -i s/host/read/ file; echo written >>file'";
    host.run(user, append);
    assert_eq!(
        host.run(
            User::Root,
            "cat /home/tester/share/file; rm /home/tester/share/file"
        )
        .out,
        "read\nwritten\n"
    );
}

/// This user also has a small `/tmp` and a cargo configuration of their own, and has no sudo.
fn user_with_namespaces(host: &Host) {
    remove_host_packages(host);
    install(
        host,
        "ca-certificates debian-archive-keyring mmdebstrap uidmap",
    );
    let restrict = "
        echo tester:100000:65536 | tee /etc/subuid /etc/subgid
        mount -t tmpfs -o size=16m,mode=1777 tmpfs /tmp";
    host.run(User::Root, restrict);
    host.run(User::Tester, CARGO_CONFIGURATION);
    let restrictions_hold = r#"
        unshare --map-auto --map-root-user true
        [ "$(sudo -n id -u 2>/dev/null)" != 0 ]
        head -c 17M /dev/zero 2>&1 >/tmp/large | grep -q 'No space left'
        rm /tmp/large"#;
    host.run(User::Tester, restrictions_hold);

    let first = demo(host, User::Tester);
    assert!(!first.err.contains("sudo"), "{first}");
    build_and_run_a_sample(host, User::Tester);
    add_a_package(host, User::Tester);
    expect_only_the_users_files(host);
}

fn user_with_sudo(host: &Host) {
    install(host, "sudo");
    remove_host_packages(host);
    host.run(
        User::Root,
        "echo 'tester ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/tester",
    );
    host.refuse_user_namespaces();
    let restrictions_hold = r#"
        unshare --user true 2>&1 | grep -q 'Operation not permitted'
        [ "$(sudo -n id -u)" = 0 ]"#;
    host.run(User::Tester, restrictions_hold);

    let first = demo(host, User::Tester);
    let gives_the_reason = |line: &str| line.contains("sudo") && line.contains("user namespaces");
    assert!(first.err.lines().any(gives_the_reason), "{first}");
    add_a_package(host, User::Tester);
    expect_only_the_users_files(host);

    host.run(User::Root, "rm /etc/sudoers.d/tester");
    host.run(User::Tester, r#"[ "$(sudo -n id -u 2>/dev/null)" != 0 ]"#);
    let second = demo(host, User::Tester);
    assert!(!second.err.contains("sudo"), "{second}");
    build_and_run_a_sample(host, User::Tester);
    add_a_package(host, User::Tester);
}

/// The checkout is another user's. Root sets it up in a container, and then builds it outside too.
fn root_in_a_container(host: &Host) {
    remove_host_packages(host);
    host.in_a_container(|container| {
        let restrictions_hold = r#"
            grep -q '^CapEff:.00000000a80425fb$' /proc/self/status
            for kind in --user --mount --pid --net; do
                unshare $kind true 2>&1 | grep -q 'Operation not permitted'
            done
            mount -t tmpfs tmpfs /tmp 2>&1 | grep -q 'permission denied'
            [ ! -e /dev/kvm ]
            [ "$(df --block-size 1M --output=size /dev/shm | tail -n 1)" -eq 64 ]
            [ "$(stat -c '%U %a' .)" = 'tester 700' ]"#;
        container.run(User::ContainerRoot, restrictions_hold);

        demo(container, User::ContainerRoot);
        build_and_run_a_sample(container, User::ContainerRoot);
        share_the_users_files(container, User::ContainerRoot);
        add_a_package(container, User::ContainerRoot);
    });

    // With namespaces, setup enters the toolchain in another way. A changed source makes it do so.
    host.run(
        User::Tester,
        "echo | tee -a tools/ferry/src/main.rs drivers/infiniband/hw/ferry/ferry.rs",
    );
    demo(host, User::Root);
    build_and_run_a_sample(host, User::Root);
    share_the_users_files(host, User::Root);
}

pub(crate) fn stress(plan: &mut Plan) {
    let add = |plan: &mut Plan| {
        plan.test("stress/hosts/user_with_namespaces", || {
            on_a_private_host(user_with_namespaces)
        });
        plan.test("stress/hosts/user_with_sudo", || {
            on_a_private_host(user_with_sudo)
        });
        plan.test("stress/hosts/root_in_a_container", || {
            on_a_private_host(root_in_a_container)
        });
    };
    if rustix::process::geteuid().is_root() {
        add(plan);
    } else {
        plan.skip("only root can make other users", add);
    }
}

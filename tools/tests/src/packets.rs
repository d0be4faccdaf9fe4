// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The RoCE device with real packets on an Ethernet: with itself, with Soft-RoCE, and between two
//! runs that a bridge joins.
//!
//! A *run* is one `ferry run`, which boots QEMU guests and runs a command in each. Runs that are
//! joined authenticate each other by a shared secret, the *join key*. `ferry-rsh` runs a command in
//! another guest. A *suite* is a list of test cases, from scripts and C files in `tools/tests`,
//! that share one boot.

use crate::{
    runner::{Plan, add_tests},
    support::{Run, Steps, Suite, exit, ferry, on_host},
};

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("packets.sh");

/// Which end of a connection Ferry's device is. Soft-RoCE is the other end, and guest0 is the
/// client.
#[derive(Clone, Copy)]
enum Role {
    Client,
    Server,
}

/// The cases of `tools/tests/guest/interop.sh`, over IPv4 or IPv6.
fn against_rxe(group: &str, role: Role, ip_version: u8) -> Suite {
    // `--device` lists a device for each guest. `nic_guest` is the number of the one with Ferry's.
    let (role_name, devices, nic_guest) = match role {
        Role::Client => ("client", "roce,rxe", 0),
        Role::Server => ("server", "rxe,roce", 1),
    };
    Suite::new(
        &format!("{group}/{role_name}/ipv{ip_version}"),
        &format!("--device {devices}"),
    )
    .environment(&format!("NIC_GUEST={nic_guest} IP_VERSION={ip_version}"))
    .files(&["guest/interop.sh"])
}

/// Two runs with `--tap` form one network, whose RoCE MTU follows the bridge's 1500 bytes.
fn two_machines() {
    let outcome = on_host("tools/tests/bridge.sh tools/tests/guest/joined.sh");
    let lines = outcome.stdout_lines();
    let expected = [
        "guest1 is 1 of 2",
        // This is the largest RoCE MTU that fits into 1500 bytes, and 3 is `IBV_MTU_1024`.
        "active_mtu: 1024 (3)",
        "collectives verified",
    ];
    assert!(lines.starts_with(&expected), "{outcome}");

    // rping's server reads ten messages of 10,000 bytes.
    let counter = lines
        .last()
        .and_then(|line| line.strip_prefix("guest1 rdma_read_bytes "));
    let read_bytes: Option<u64> = counter.and_then(|value| value.parse().ok());
    assert!(read_bytes >= Some(100_000), "{outcome}");
}

/// A run on the same bridge that has another join key cannot use `ferry-rsh`.
fn wrong_join_key_is_refused() {
    let outcome = on_host(
        "tools/tests/bridge.sh tools/tests/guest/wrong_join_key.sh the-key-of-another-user",
    );
    assert!(
        // 125 is `exit::FAILED`.
        outcome.stdout.starts_with("status 125: ferry: refused: "),
        "{outcome}"
    );
    assert_eq!(outcome.stdout_lines().len(), 1, "{outcome}");
}

/// The error for a `--pcap` file or a tap interface that cannot be opened says what is missing.
fn what_is_missing_is_named() {
    for device in ["roce", "rxe"] {
        ferry(&format!(
            "run --device {device} --pcap /no/such/dir/file -- true"
        ))
        .outcome()
        .expect_status(exit::FAILED)
        .expect_stderr("/no/such/dir/file");
    }
    STEPS
        .run("fail_on_missing_and_wrong_tap")
        .expect_stderr("ip tuntap add tap0")
        .expect_stderr("not a tap interface");
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    add_tests!(
        plan,
        "packets",
        [
            two_machines,
            wrong_join_key_is_refused,
            what_is_missing_is_named
        ]
    );
    Suite::new("packets/ferry", "--device roce --guests 2 --link packets")
        .files(&["verbs/operations.c", "guest/stacking.sh"])
        .cases("guest/roce_kernel_verbs.sh", &["masked_atomics"])
        .cases(
            "guest/roce_programs.sh",
            &["ibv_xsrq_pingpong", "port_counters"],
        )
        .add_to(plan);
    // The last argument of `against_rxe` is the IP version. `make stress` has the other two
    // combinations too, and `perftest_latency`.
    against_rxe("packets/rxe", Role::Client, 4)
        .without("perftest_latency")
        .cases("guest/stacking.sh", &["vlan"])
        .add_to(plan);
    against_rxe("packets/rxe", Role::Server, 6)
        .without("perftest_latency")
        .add_to(plan);
}

/// Adds this file's tests of `make stress PART=roce`.
pub(crate) fn stress(plan: &mut Plan) {
    for role in [Role::Client, Role::Server] {
        for ip_version in [4, 6] {
            against_rxe("stress/packets/rxe", role, ip_version).add_to(plan);
        }
    }
}

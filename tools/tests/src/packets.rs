// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The RoCE device on an Ethernet: with itself, with Soft-RoCE, and across a bridge.

use crate::{
    ferry::{ferry, outcome, shell},
    plan::Plan,
    suite::Suite,
};
use std::path::Path;

/// The guests' devices, and which has Ferry's.
const ROLES: [(&str, &str, usize); 2] = [("client", "roce,rxe", 0), ("server", "rxe,roce", 1)];

fn against_rxe(start: &str, (role, devices, guest): (&str, &str, usize), family: u8) -> Suite {
    Suite::new(
        &format!("{start}/{role}/ipv{family}"),
        &format!("--device {devices}"),
    )
    .environment(&format!("NIC_GUEST={guest} FAMILY={family}"))
    .files(&["guest/interop.sh"])
}

fn two_machines() {
    let result = shell(
        Path::new(""),
        "tools/tests/bridge.sh tools/tests/guest/joined.sh",
    );
    let wanted = [
        "guest1 is 1 of 2",
        "active_mtu: 1024 (3)",
        "collectives verified",
    ];
    assert_eq!(
        Vec::from_iter(result.out.lines().take(3)),
        wanted,
        "{result}"
    );
    let read = result
        .out
        .lines()
        .last()
        .and_then(|line| line.strip_prefix("guest1 rdma_read_bytes "));
    assert!(
        read.and_then(|bytes| bytes.parse().ok()) >= Some(100_000),
        "{result}"
    );
}

fn stranger_is_refused() {
    let script = "tools/tests/bridge.sh tools/tests/guest/stranger.sh the-key-of-a-stranger";
    let result = shell(Path::new(""), script);
    assert!(
        result.out.starts_with("status 125: ferry: refused: "),
        "{result}"
    );
    assert_eq!(result.out.lines().count(), 1, "{result}");
}

fn what_is_missing_is_named() {
    for (options, cause) in [
        (
            "--device roce --pcap /no/such/dir/file",
            "/no/such/dir/file",
        ),
        ("--device rxe --pcap /no/such/dir/file", "/no/such/dir/file"),
    ] {
        outcome(&mut ferry(&format!("run {options} -- true")))
            .expect_status(125)
            .expect_err(cause);
    }
    let script = "for name in tap0 lo; do
        ! FERRY_JOIN_KEY=the-key-of-this-test unshare --map-current-user --net build/ferry run --device roce --tap $name -- true; done";
    shell(Path::new(""), script)
        .expect_err("ip tuntap add tap0")
        .expect_err("not a tap interface");
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("packets/two_machines", two_machines);
    plan.test("packets/stranger_is_refused", stranger_is_refused);
    plan.test("packets/what_is_missing_is_named", what_is_missing_is_named);
    Suite::new("packets/ferry", "--device roce --guests 2 --link packets")
        .files(&["verbs/operations.c", "guest/stacking.sh"])
        .cases("guest/roce_kernel_verbs.sh", &["masked_atomics"])
        .cases(
            "guest/roce_programs.sh",
            &["ibv_xsrq_pingpong", "port_counters"],
        )
        .add_to(plan);
    against_rxe("packets/rxe", ROLES[0], 4)
        .without("perftest_latency")
        .cases("guest/stacking.sh", &["vlan"])
        .add_to(plan);
    against_rxe("packets/rxe", ROLES[1], 6)
        .without("perftest_latency")
        .add_to(plan);
}

pub(crate) fn stress(plan: &mut Plan) {
    for (role, family) in ROLES.into_iter().flat_map(|role| [(role, 4), (role, 6)]) {
        against_rxe("stress/packets/rxe", role, family).add_to(plan);
    }
}

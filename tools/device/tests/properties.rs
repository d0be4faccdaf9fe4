// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The fuzzers on seeded random input: their properties hold, and they still reach deep code.

use ferry_rig::{Rig, fuzz};

/// Plays random inputs, and checks that each of `counters` moved in some of them.
fn play(fuzzer: fn(&[u8]) -> Rig, counters: &[&str]) {
    let mut unmoved = counters.to_vec();
    for seed in 0..500 {
        let mut bytes = [0; 2000];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        let rig = std::panic::catch_unwind(|| fuzzer(&bytes));
        let rig = rig.unwrap_or_else(|_| panic!("seed {seed} fails"));
        unmoved.retain(|name| rig.count(0, name) == 0);
    }
    assert!(unmoved.is_empty(), "no input moved {unmoved:?}");
}

#[test]
fn registers() {
    play(fuzz::registers, &["admin_failures", "dma_faults"]);
}

#[test]
fn admin() {
    play(
        fuzz::admin,
        &["admin_failures", "dma_faults", "injected_faults"],
    );
}

#[test]
fn descriptors() {
    let good = [
        "recv_wrs",
        "rdma_read_wrs",
        "rdma_write_wrs",
        "reordered_wrs",
        "cq_events",
    ];
    let bad = ["failed_wrs", "retrans_pkts", "rx_drops", "dma_faults"];
    play(fuzz::descriptors, &[&good[..], &bad].concat());
}

#[test]
fn roce() {
    let good = [
        "recv_wrs",
        "rdma_read_wrs",
        "rdma_write_wrs",
        "cq_events",
        "page_faults",
    ];
    let bad = [
        "failed_wrs",
        "retrans_pkts",
        "rx_drops",
        "dma_faults",
        "admin_failures",
    ];
    play(fuzz::roce, &[good, bad].concat());
}

#[test]
fn packets() {
    let good = [
        "recv_wrs",
        "rdma_read_wrs",
        "rdma_write_wrs",
        "page_faults",
        "rnr_naks_sent",
    ];
    let bad = [
        "duplicate_requests",
        "out_of_sequence",
        "error_naks_sent",
        "rx_drops",
    ];
    play(
        fuzz::packets,
        &[
            &good[..],
            &bad,
            &["icrc_errors", "malformed_packets", "pkey_violations"],
        ]
        .concat(),
    );
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs the device model's fuzzers on seeded random input. Each fuzzer asserts its own invariants,
//! and returns its *rig*, the test bench with two emulated NICs. The statistics counters of NIC 0
//! then show whether the fuzzer still reaches deep code.

use ferry_rig::{Rig, fuzz};

/// Runs `fuzzer` on 500 inputs, and asserts that each of `counters` is above 0 after at least one
/// of them. The number and the size of the inputs are arbitrary.
fn assert_reaches(fuzzer: fn(&[u8]) -> Rig, counters: &[&str]) {
    let mut unmoved = counters.to_vec();
    for seed in 0..500 {
        let mut input = [0; 2000];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        let Ok(rig) = std::panic::catch_unwind(|| fuzzer(&input)) else {
            panic!("seed {seed} fails");
        };
        unmoved.retain(|name| rig.counter(0, name) == 0);
    }
    assert!(unmoved.is_empty(), "no input has moved {unmoved:?}");
}

#[test]
fn the_registers_fuzzer_reaches_the_admin_queue_and_dma() {
    assert_reaches(fuzz::registers, &["admin_failures", "dma_faults"]);
}

#[test]
fn the_admin_fuzzer_reaches_errors_and_injected_faults() {
    assert_reaches(
        fuzz::admin,
        &["admin_failures", "dma_faults", "injected_faults"],
    );
}

#[test]
fn the_descriptors_fuzzer_reaches_traffic_and_its_errors() {
    let counters = [
        "recv_wrs",
        "rdma_read_wrs",
        "rdma_write_wrs",
        "reordered_wrs",
        "cq_events",
        "failed_wrs",
        "retrans_pkts",
        "rx_drops",
        "dma_faults",
    ];
    assert_reaches(fuzz::descriptors, &counters);
}

#[test]
fn the_roce_fuzzer_reaches_traffic_and_its_errors() {
    let counters = [
        "recv_wrs",
        "rdma_read_wrs",
        "rdma_write_wrs",
        "cq_events",
        "page_faults",
        "failed_wrs",
        "retrans_pkts",
        "rx_drops",
        "dma_faults",
        "admin_failures",
    ];
    assert_reaches(fuzz::roce, &counters);
}

#[test]
fn the_packets_fuzzer_reaches_the_responder_and_each_check_of_a_frame() {
    let counters = [
        "recv_wrs",
        "rdma_read_wrs",
        "rdma_write_wrs",
        "page_faults",
        "rnr_naks_sent",
        "duplicate_requests",
        "out_of_sequence",
        "error_naks_sent",
        "rx_drops",
        "icrc_errors",
        "malformed_packets",
        "pkey_violations",
    ];
    assert_reaches(fuzz::packets, &counters);
}

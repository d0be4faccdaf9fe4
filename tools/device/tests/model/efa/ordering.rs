// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The order in which messages arrive, and fairness between queues.
//!
//! SRD may deliver messages out of order. The emulated NIC does so at random, from a seed, unless
//! it has the setting `reorder=off`.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - The string that a rig is made with has settings as for `ferry run --set`.
//! - `expect_trace(text)` asserts that the NICs have logged `text`.
//! - `send(length)` builds a send WQE.
//! - `execute` posts a WQE, and returns the status of its CQE.
//! - `post_recv(qp, req_id)` posts a receive, whose CQE will carry `req_id`.
//! - `reg_mr(qp, length, access)` registers new memory.

use super::{srd_rig, with_req_id};
use ferry_abi::{admin::*, io::*};
use ferry_rig::{
    Rig,
    efa::{DEPTH, Endpoint},
};

/// The number of sends in a *series*, which the tests post all at once. Each send has its position
/// in the series as its length, by which the receiver can tell the order.
const SERIES: u16 = 32;

fn in_order() -> Vec<u16> {
    (0..SERIES).collect()
}

fn post_series(rig: &mut Rig, local: &Endpoint) {
    for position in 0..SERIES {
        rig.post_send(local, with_req_id(local.send(position.into()), position));
    }
}

fn post_recvs_for_series(rig: &mut Rig, peer: &Endpoint) {
    for req_id in 0..SERIES {
        rig.post_recv(peer, req_id);
    }
}

fn received_lengths(rig: &mut Rig, peer: &Endpoint) -> Vec<u16> {
    rig.poll_cq(peer).iter().map(|cqe| cqe.length).collect()
}

/// Sends a series on a new rig, and returns the lengths in the order of their arrival.
fn arrival_order(settings: &str, seed: u64, qp_type: QpType) -> Vec<u16> {
    const LONGEST_REORDER_DELAY_US: u64 = 200;
    let mut rig = Rig::with_seed(settings, seed);
    let (local, peer) = rig.create_pair(qp_type);
    post_recvs_for_series(&mut rig, &peer);
    post_series(&mut rig, &local);
    rig.run_for_us(LONGEST_REORDER_DELAY_US);
    let order = received_lengths(&mut rig, &peer);
    assert_eq!(rig.counter(0, "reordered_wrs") == 0, order.is_sorted());
    order
}

#[test]
fn the_seed_decides_the_order() {
    // The seeds 1 and 2 are arbitrary.
    let order = arrival_order("", 1, QpType::Srd);
    assert_eq!(arrival_order("", 1, QpType::Srd), order);
    assert_ne!(arrival_order("", 2, QpType::Srd), order);
}

#[test]
fn reordering_is_bounded_and_loses_nothing() {
    for seed in 0..20 {
        let mut order = arrival_order("", seed, QpType::Srd);
        assert!(!order.is_sorted());
        order.sort();
        assert_eq!(order, in_order());
    }
}

#[test]
fn ud_keeps_its_order_and_so_does_srd_without_reordering() {
    const GRH_SIZE: u16 = 40;
    let with_grh: Vec<u16> = (GRH_SIZE..GRH_SIZE + SERIES).collect();
    // 1 is the seed, and is arbitrary.
    assert_eq!(arrival_order("", 1, QpType::Ud), with_grh);
    assert_eq!(arrival_order("reorder=off", 1, QpType::Srd), in_order());
}

#[test]
fn without_reordering_the_order_survives_rnr_retries() {
    let (mut rig, local, peer) = srd_rig("reorder=off");
    post_series(&mut rig, &local);
    for req_id in 0..SERIES {
        // The receives come late and at uneven intervals, so that the sends have to retry.
        rig.run_for_us(150 * u64::from(req_id));
        rig.post_recv(&peer, req_id);
    }
    rig.run_for_us(100_000);
    assert!(rig.counter(1, "rx_drops") > 0);
    assert_eq!(received_lengths(&mut rig, &peer), in_order());
}

#[test]
fn a_lone_wr_is_never_delayed() {
    let (mut rig, local, peer) = srd_rig("");
    for _ in 0..100 {
        rig.post_recv(&peer, 0);
        assert_eq!(rig.execute(&local, local.send(8)), CompStatus::Ok);
    }
    assert!(rig.now().is_zero());
}

#[test]
fn a_small_send_can_overtake_a_large_rdma_write_only_with_reordering() {
    const SEND_ID: u16 = 1;
    let overtakes = |settings, seed| {
        let mut rig = Rig::with_seed(settings, seed);
        let (local, peer) = rig.srd_pair();
        let target = rig.reg_mr(&peer, 1 << 20, access::ALL);
        let source = rig.reg_mr(&local, 1 << 20, access::ALL);
        rig.post_recv(&peer, 0);
        rig.post_send(&local, local.rdma_write(target, source));
        rig.post_send(&local, with_req_id(local.send(8), SEND_ID));
        rig.run_for_us(1000);
        rig.poll_cq(&local)[0].req_id == SEND_ID
    };
    assert!((0..8).any(|seed| overtakes("", seed)));
    assert!(!(0..8).any(|seed| overtakes("reorder=off", seed)));
}

#[test]
fn a_busy_queue_does_not_starve_another() {
    let (mut rig, busy, busy_peer) = srd_rig("");
    let (local, peer) = rig.srd_pair();
    let target = rig.reg_mr(&busy_peer, 8 << 20, access::ALL);
    let source = rig.reg_mr(&busy, 8 << 20, access::ALL);
    for _ in 0..DEPTH {
        rig.post_send(&busy, busy.rdma_write(target, source));
    }
    rig.run_once();
    rig.post_recv(&peer, 0);
    rig.post_send(&local, local.send(8));
    rig.run_once();
    assert_eq!(rig.poll_cq(&local).len(), 1);
    assert_eq!(rig.poll_cq(&busy), []);
}

#[test]
fn a_peer_without_receives_does_not_hold_up_sends_to_another() {
    let (mut rig, local, _) = srd_rig("reorder=off");
    let ready_peer = rig.create_endpoint(1);
    post_series(&mut rig, &local);
    rig.post_recv(&ready_peer, 0);
    let send = TxWqe {
        req_id: 99,
        dest_qp_num: ready_peer.qp.qp_num,
        ..local.send(8)
    };
    assert_eq!(rig.execute(&local, send), CompStatus::Ok);
    assert!(rig.now().is_zero());
}

#[test]
fn an_invalid_doorbell_breaks_only_its_own_qp() {
    // With `max-tx-batch=4`, one doorbell may announce at most 4 send WQEs. A doorbell's value is
    // the number posted.
    let (mut rig, local, peer) = srd_rig("max-tx-batch=4");
    for (queue, value, reason) in [
        (
            QueueType::Send,
            DEPTH + 1,
            "its send doorbell overruns the ring",
        ),
        (
            QueueType::Recv,
            DEPTH + 1,
            "its receive doorbell overruns the ring",
        ),
        (QueueType::Send, 5, "one doorbell has too many requests"),
    ] {
        let victim = rig.create_endpoint(0);
        let doorbell = if queue == QueueType::Send {
            victim.qp.sq_db_offset
        } else {
            victim.qp.rq_db_offset
        };
        rig.ring_doorbell(0, doorbell, value);
        rig.expect_trace(reason);
        assert_eq!(rig.qp_state(&victim), QpState::Error);
        rig.post_recv(&peer, 0);
        assert_eq!(rig.execute(&local, local.send(8)), CompStatus::Ok);
    }
}

#[test]
fn reseeding_gives_the_order_of_a_new_network_with_that_seed() {
    let (mut rig, local, peer) = srd_rig("");
    for seed in [3, 2] {
        rig.network.reseed(seed);
        post_recvs_for_series(&mut rig, &peer);
        post_series(&mut rig, &local);
        rig.run_for_us(1000);
        // Empty the sender's CQ for the next round.
        rig.poll_cq(&local);
        assert_eq!(
            received_lengths(&mut rig, &peer),
            arrival_order("", seed, QpType::Srd)
        );
    }
}

#[test]
fn failures_and_waits_are_explained() {
    let (mut rig, local, peer) = srd_rig("");
    rig.execute(
        &local,
        TxWqe {
            qkey: 7,
            ..local.send(8)
        },
    );
    let failures = rig.network.take_failures();
    assert_eq!(failures.len(), 1, "{failures:?}");
    assert!(failures[0].ends_with("has another qkey"), "{failures:?}");

    // A QP's waiting send is reported in preference to its receive.
    rig.post_recv(&local, 0);
    rig.post_send(&local, local.send(8));
    rig.run_for_us(1000);
    // The waits between retries double from 200 µs, so 1000 µs have room for three tries.
    let local_qp = local.qp.qp_num.0;
    let peer_qp = peer.qp.qp_num.0;
    let line = format!(
        "guest0 qp {local_qp:#x}: a send has been retried 3 times, \
         because guest1 qp {peer_qp:#x} has no receive posted"
    );
    assert_eq!(rig.network.describe_waits(), [line]);

    rig.post_recv(&peer, 0);
    rig.run_for_us(1000);
    let line = format!("guest0 qp {local_qp:#x}: a receive is waiting for a message");
    assert_eq!(rig.network.describe_waits(), [line]);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The order in which requests arrive, and fairness between queues.

use ferry_abi::{admin::*, io::*};
use ferry_rig::{DEPTH, End, Rig};

const BURST: u16 = 32;

fn post_burst(rig: &mut Rig, a: &End) {
    (0..BURST).for_each(|id| {
        rig.post(
            a,
            TxWqe {
                req_id: id,
                ..a.message(id.into())
            },
        )
    });
}

/// A message's length is its place in the burst.
fn arrivals(rig: &mut Rig, b: &End) -> Vec<u16> {
    rig.poll(b).iter().map(|entry| entry.length).collect()
}

/// What has arrived of a burst once the longest hold is over.
fn order(settings: &str, seed: u64, transport: QpType) -> Vec<u16> {
    let mut rig = Rig::seeded(settings, seed);
    let (a, b) = rig.pair_with(1, |_, qp| qp.qp_type = transport as u8);
    (0..BURST).for_each(|id| rig.receive(&b, id));
    post_burst(&mut rig, &a);
    rig.pass(200);
    let order = arrivals(&mut rig, &b);
    assert_eq!(rig.count(0, "reordered_wrs") == 0, order.is_sorted());
    order
}

#[test]
fn the_seed_decides_the_order() {
    let [first, again, other] = [1, 1, 2].map(|seed| order("", seed, QpType::Srd));
    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
fn reordering_is_bounded_and_loses_nothing() {
    for seed in 0..20 {
        let mut order = order("", seed, QpType::Srd);
        assert!(!order.is_sorted());
        order.sort();
        assert_eq!(order, Vec::from_iter(0..BURST));
    }
}

#[test]
fn datagrams_keep_their_order_and_so_does_srd_if_told_to() {
    assert_eq!(order("", 1, QpType::Ud), Vec::from_iter(40..40 + BURST));
    assert_eq!(
        order("reorder=off", 1, QpType::Srd),
        Vec::from_iter(0..BURST)
    );
}

#[test]
fn order_is_kept_across_rnr() {
    let mut rig = Rig::new("reorder=off");
    let (a, b) = rig.pair();
    post_burst(&mut rig, &a);
    for id in 0..BURST {
        rig.pass(150 * u64::from(id));
        rig.receive(&b, id);
    }
    rig.pass(100_000);
    assert!(rig.count(1, "rx_drops") > 0);
    assert_eq!(arrivals(&mut rig, &b), Vec::from_iter(0..BURST));
}

#[test]
fn a_lone_request_is_never_held() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair();
    for _ in 0..100 {
        rig.receive(&b, 0);
        assert_eq!(rig.perform(&a, a.message(8)), CompStatus::Ok);
    }
    assert!(rig.now().is_zero());
}

#[test]
fn a_small_message_can_overtake_a_large_write_only_with_reordering() {
    let overtakes = |settings, seed| {
        let mut rig = Rig::seeded(settings, seed);
        let (a, b) = rig.pair();
        let buffers = [b, a].map(|end| rig.region(&end, 1 << 20, access::ALL));
        rig.receive(&b, 0);
        rig.post(&a, a.request(SendOpType::RdmaWrite, &buffers));
        rig.post(
            &a,
            TxWqe {
                req_id: 1,
                ..a.message(8)
            },
        );
        rig.pass(1000);
        rig.poll(&a)[0].req_id == 1
    };
    assert!((0..8).any(|seed| overtakes("", seed)));
    assert!(!(0..8).any(|seed| overtakes("reorder=off", seed)));
}

#[test]
fn a_busy_queue_does_not_starve_another() {
    let mut rig = Rig::new("");
    let ((hog, target), (a, b)) = (rig.pair(), rig.pair());
    let buffers = [target, hog].map(|end| rig.region(&end, 8 << 20, access::ALL));
    (0..DEPTH).for_each(|_| rig.post(&hog, hog.request(SendOpType::RdmaWrite, &buffers)));
    rig.step();
    rig.receive(&b, 0);
    rig.post(&a, a.message(8));
    rig.step();
    assert_eq!((rig.poll(&a).len(), rig.poll(&hog).len()), (1, 0));
}

#[test]
fn a_peer_that_is_not_ready_does_not_hold_up_another() {
    let mut rig = Rig::new("reorder=off");
    let ((a, _), other) = (rig.pair(), rig.open(1, |_, _| {}));
    post_burst(&mut rig, &a);
    rig.receive(&other, 0);
    let request = TxWqe {
        req_id: 99,
        dest_qp_num: other.qp.qp_num,
        ..a.message(8)
    };
    assert_eq!(rig.perform(&a, request), CompStatus::Ok);
    assert!(rig.now().is_zero());
}

#[test]
fn a_wild_doorbell_breaks_only_its_own_qp() {
    let mut rig = Rig::new("max-tx-batch=4");
    let (a, b) = rig.pair();
    for (recv, count, words) in [
        (false, DEPTH + 1, "its send doorbell overruns the ring"),
        (true, DEPTH + 1, "its receive doorbell overruns the ring"),
        (false, 5, "one doorbell has too many requests"),
    ] {
        let qp = rig.open(0, |_, _| {}).qp;
        rig.ring(
            0,
            if recv {
                qp.rq_db_offset
            } else {
                qp.sq_db_offset
            },
            count,
        );
        rig.expect_trace(words);
        assert_eq!(
            rig.admin(
                0,
                QueryQp {
                    qp_handle: qp.qp_handle
                }
            )
            .qp_state,
            QpState::Error as u32
        );
        rig.receive(&b, 0);
        assert_eq!(rig.perform(&a, a.message(8)), CompStatus::Ok);
    }
}

#[test]
fn a_new_seed_gives_the_order_of_a_new_network() {
    let mut rig = Rig::seeded("", 1);
    let (a, b) = rig.pair();
    let mut round = |seed| {
        rig.network.reseed(seed);
        (0..BURST).for_each(|id| rig.receive(&b, id));
        post_burst(&mut rig, &a);
        rig.pass(1000);
        rig.poll(&a);
        arrivals(&mut rig, &b)
    };
    assert_eq!(
        [3, 2].map(&mut round),
        [3, 2].map(|seed| order("", seed, QpType::Srd))
    );
}

#[test]
fn failures_and_waits_are_explained() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair();
    rig.perform(
        &a,
        TxWqe {
            qkey: 7,
            ..a.message(8)
        },
    );
    let failures = rig.network.take_failures();
    assert!(
        matches!(&failures[..], [line] if line.ends_with("has another qkey")),
        "{failures:?}"
    );

    rig.receive(&a, 0);
    rig.post(&a, a.message(8));
    rig.pass(1000);
    let (near, far) = (a.qp.qp_num.0, b.qp.qp_num.0);
    let line = format!(
        "guest0 qp {near:#x}: a send has been retried 3 times, \
         because guest1 qp {far:#x} has no receive posted"
    );
    assert_eq!(rig.network.describe_waits(), [line]);
    rig.receive(&b, 0);
    rig.pass(1000);
    let line = format!("guest0 qp {near:#x}: a receive is waiting for a message");
    assert_eq!(rig.network.describe_waits(), [line]);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! An EFA whose send and receive doorbells are shared memory, which the NIC polls. A *command* in a
//! test's name is an admin command.
//!
//! A *run* is one step of the model, in which a NIC polls and does the work that is due. `run_once`
//! returns the time until the next run is needed. In each run a NIC polls its recently used QPs and
//! four of its idle ones, and at intervals it polls them all.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - The string that a rig is made with has settings as for `ferry run --set`.
//! - `send(length)` builds a send WQE.
//! - `execute` posts a WQE, and returns the status of its CQE.
//! - `post_recv(qp, req_id)` posts a receive, whose CQE will carry `req_id`.

use ferry_abi::{
    admin::{QpState, QpType},
    io::{CompStatus, TxWqe},
};
use ferry_rig::{Rig, efa::Endpoint};
use std::time::Duration;

/// Returns a rig whose NICs poll their doorbells in shared memory.
fn polled_rig(settings: &str) -> Rig {
    let mut rig = Rig::new(settings);
    rig.share_doorbells();
    rig
}

fn create_endpoints(rig: &mut Rig, nic: usize, count: usize) -> Vec<Endpoint> {
    (0..count).map(|_| rig.create_endpoint(nic)).collect()
}

/// Posts a malformed WQE to each endpoint. Such a WQE completes as soon as the NIC sees its
/// doorbell.
fn post_to_all(rig: &mut Rig, endpoints: &[Endpoint]) {
    for endpoint in endpoints {
        rig.post_send(endpoint, TxWqe::default());
    }
}

fn count_cqes(rig: &mut Rig, endpoints: &[Endpoint]) -> usize {
    endpoints
        .iter()
        .map(|endpoint| rig.poll_cq(endpoint).len())
        .sum()
}

#[test]
fn polling_is_constant_after_work_then_becomes_rare_and_ends_with_the_last_qp() {
    let mut rig = polled_rig("");
    let (local, peer) = rig.srd_pair();
    rig.network.set_busy_poll_time(Duration::from_millis(1));
    rig.post_recv(&peer, 1);
    rig.post_send(&local, local.send(8));
    assert!(rig.run_once().unwrap() < Duration::from_micros(1));
    assert_eq!(rig.poll_cq(&peer).len(), 1);
    // An idle NIC sleeps for an eighth of the time that it has been idle, but at most 4 ms.
    for (idle_micros, interval_micros) in [(1000, 125), (100_000, 4000)] {
        rig.advance_clock(Duration::from_micros(idle_micros));
        assert_eq!(rig.run_once(), Some(Duration::from_micros(interval_micros)));
    }
    rig.destroy_qp(&local);
    rig.destroy_qp(&peer);
    assert_eq!(rig.run_once(), None);
}

#[test]
fn a_datagram_finds_a_receive_whose_doorbell_has_not_been_polled() {
    let mut rig = polled_rig("");
    let (local, peer) = rig.create_pair(QpType::Ud);
    // While a NIC is busy, each run polls only a few of its QPs. These 20 further QPs keep NIC 1
    // from getting to the doorbell of `peer` in time.
    create_endpoints(&mut rig, 1, 20);
    rig.network.set_busy_poll_time(Duration::from_secs(1));
    rig.run_once();
    rig.post_recv(&peer, 7);
    rig.post_send(&local, local.send(8));
    rig.run_once();
    assert_eq!(rig.poll_cq(&peer)[0].req_id, 7);
}

#[test]
fn many_idle_qps_are_polled_a_few_at_a_time_and_all_at_intervals() {
    let mut rig = polled_rig("");
    let endpoints = create_endpoints(&mut rig, 0, 100);
    post_to_all(&mut rig, &endpoints);
    rig.run_once();
    let in_first_run = count_cqes(&mut rig, &endpoints);
    // One run polls at most four idle QPs.
    assert!(in_first_run <= 4, "{in_first_run}");
    // The interval for polling all QPs is 500 ns for each QP, and so 50 µs for 100.
    rig.advance_clock(Duration::from_micros(50));
    rig.run_once();
    assert_eq!(in_first_run + count_cqes(&mut rig, &endpoints), 100);
}

#[test]
fn a_command_takes_effect_after_what_was_posted_before_it() {
    let mut rig = polled_rig("");
    let (local, _) = rig.srd_pair();
    rig.post_send(&local, local.send(8));
    rig.set_qp_state(&local, QpState::Error);
    assert_eq!(rig.poll_cq(&local)[0].status, CompStatus::Flushed as u8);
}

#[test]
fn a_command_takes_effect_after_the_posts_to_every_qp_wherever_polling_has_got_to() {
    for earlier_runs in 0..4 {
        let mut rig = polled_rig("");
        // 11 QPs, so that each earlier run leaves the polling at another QP.
        let endpoints = create_endpoints(&mut rig, 0, 11);
        for _ in 0..earlier_runs {
            rig.run_once();
        }
        post_to_all(&mut rig, &endpoints);
        rig.set_qp_state(&endpoints[0], QpState::Error);
        for endpoint in &endpoints {
            assert_eq!(rig.poll_cq(endpoint).len(), 1);
        }
    }
}

#[test]
fn doorbells_start_from_zero_after_a_qps_reset() {
    let mut rig = polled_rig("max-tx-batch=1");
    let (local, peer) = rig.srd_pair();
    for req_id in 0..3 {
        rig.post_recv(&peer, req_id);
        assert_eq!(rig.execute(&local, local.send(8)), CompStatus::Ok);
        rig.restart_qp(&local);
        rig.run_for_us(1000);
        assert_eq!(rig.poll_cq(&local), []);
        assert_eq!(rig.poll_cq(&peer).len(), 1);
    }
}

#[test]
fn a_nic_publishes_when_its_next_run_is_due() {
    let mut rig = polled_rig("");
    let (local, peer) = rig.srd_pair();
    // A NIC's `activity` tells other threads when its next run is due, or `None` if it is idle.
    let time_until_peer_runs = |rig: &Rig| {
        let due = rig.network.activity(peer.nic).due()?;
        Some(due.saturating_sub(rig.network.now()))
    };
    rig.advance_clock(Duration::from_secs(1));
    // `run_once` would read counters, and any access from outside a run makes a NIC due at once.
    // After a second of idleness, the NIC sleeps for its longest time, 4 ms.
    rig.network.run();
    assert_eq!(time_until_peer_runs(&rig), Some(Duration::from_millis(4)));

    // Only the sender is run. The message makes the receiving NIC poll at its shortest interval,
    // 30 µs.
    rig.post_recv(&peer, 1);
    rig.post_send(&local, local.send(8));
    rig.network.run_nic(local.nic);
    assert_eq!(time_until_peer_runs(&rig), Some(Duration::from_micros(30)));
    assert_eq!(
        rig.network.activity(local.nic).last_traffic(),
        rig.network.now()
    );
    assert_eq!(
        rig.network.activity(peer.nic).last_traffic(),
        Duration::ZERO
    );

    rig.network.power_cycle(peer.nic);
    assert_eq!(time_until_peer_runs(&rig), Some(Duration::ZERO));
    rig.network.run();
    assert_eq!(time_until_peer_runs(&rig), None);
}

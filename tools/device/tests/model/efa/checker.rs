// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The timing and the counting of the *checker*, which looks for a program's mistakes under
//! `ferry run --check`, and reports each as a *finding*. Which mistakes it finds is tested by
//! `tools/tests/verbs/mistakes.c`, in guests.
//!
//! The checker *holds* a WR back for a while, to give a program the time to make a mistake with it.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - The string that a rig is made with has settings as for `ferry run --set`. The word `check`
//!   turns the checker on.
//! - `send(length)` builds a send WQE.
//! - `execute` posts a WQE, and returns the status of its CQE.
//! - `post_recv(qp, req_id)` posts a receive, whose CQE will carry `req_id`.
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `reg_mr(qp, length, access)` registers new memory.

use super::srd_rig;
use ferry_abi::{
    admin::access,
    io::{CompStatus, SendOpType},
};
use ferry_device::{Call, Check, Finding};
use ferry_rig::{Rig, efa::Endpoint, sub_sge};
use std::time::Duration;

fn post_message(rig: &mut Rig, local: &Endpoint, peer: &Endpoint) {
    rig.post_recv(peer, 0);
    rig.post_send(local, local.send(8));
}

/// Makes the mistake of changing the buffer of a send that has not completed.
fn change_send_buffer(rig: &Rig, local: &Endpoint) {
    let first_byte = rig.read(0, local.buffer)[0];
    rig.write(0, local.buffer, &[first_byte.wrapping_add(1)]);
}

fn complete_message(rig: &mut Rig, local: &Endpoint, peer: &Endpoint) {
    rig.wait_for_cqe(local);
    rig.poll_cq(peer);
}

#[test]
fn holds_take_their_share_of_steady_traffic_and_are_long_after_a_pause() {
    // Holds take 32 % of all time where WRs can overtake each other, and otherwise 10 %. With
    // 300 µs between messages, the mean hold is about 141 µs or 33 µs.
    for (settings, expected_micros) in [("check", 135..=147), ("check reorder=off", 30..=37)] {
        let (mut rig, local, peer) = srd_rig(settings);
        // Sends `messages` messages with `gap` before each, and returns their mean hold.
        let mut mean_hold = |messages: u32, gap: Duration| {
            let start = rig.now();
            for _ in 0..messages {
                rig.advance_clock(gap);
                post_message(&mut rig, &local, &peer);
                complete_message(&mut rig, &local, &peer);
            }
            (rig.now() - start) / messages - gap
        };
        let steady_gap = Duration::from_micros(300);
        // The checker starts with a credit of time for holds. These 200 messages use it up.
        mean_hold(200, steady_gap);
        let steady_hold = mean_hold(100, steady_gap);
        assert!(
            expected_micros.contains(&steady_hold.as_micros()),
            "{settings}"
        );
        assert_eq!(
            // A pause of a second earns enough credit for the longest hold.
            mean_hold(1, Duration::from_secs(1)),
            Duration::from_millis(20)
        );
    }
}

/// The device model cannot tell which occurrences come from the same place in a program, so it must
/// not merge any.
#[test]
fn reseeding_makes_holds_as_long_as_in_a_new_network() {
    let (mut rig, local, peer) = srd_rig("check reorder=off");
    let next_hold = |rig: &mut Rig| {
        let start = rig.now();
        post_message(rig, &local, &peer);
        complete_message(rig, &local, &peer);
        rig.now() - start
    };
    let first_hold = next_hold(&mut rig);
    // These messages use the credit up.
    for _ in 0..20 {
        next_hold(&mut rig);
    }
    assert!(next_hold(&mut rig) < first_hold / 10);

    rig.network.reseed(1);
    assert_eq!(next_hold(&mut rig), first_hold);
}

#[test]
fn every_occurrence_of_a_mistake_is_reported() {
    let (mut rig, local, peer) = srd_rig("check");
    for message in 0..100 {
        post_message(&mut rig, &local, &peer);
        if message % 2 == 0 {
            change_send_buffer(&rig, &local);
        }
        complete_message(&mut rig, &local, &peer);
    }
    let findings = rig.take_findings();
    assert!(
        findings
            .iter()
            .all(|finding| finding.mistake.check == Check::BufferChanged)
    );
    // Every second one of the 100 messages had the mistake.
    assert_eq!(findings.len(), 50);
}

/// Returns the ordinal of each WR that a finding names. A QP's first send WR has the ordinal 0.
fn ordinals(finding: &Finding) -> Vec<u64> {
    let calls = finding
        .participants
        .iter()
        .map(|participant| &participant.call);
    calls
        .map(|call| match call {
            Call::PostSend { ordinal, .. } => *ordinal,
            _ => panic!("{call:?} is not a post"),
        })
        .collect()
}

#[test]
fn a_wr_is_reported_with_each_wr_that_it_races_with() {
    let (mut rig, local, peer) = srd_rig("check");
    // Three RDMA writes put different values in the same byte.
    rig.write(0, local.buffer, &[1, 2, 3]);
    for offset in 0..3 {
        let write = local.rdma_write(sub_sge(peer.buffer, 0, 1), sub_sge(local.buffer, offset, 1));
        rig.post_send(&local, write);
    }
    rig.run_for_us(1_000_000);
    let races: Vec<Vec<u64>> = rig.take_findings().iter().map(ordinals).collect();
    // Each finding names the later WR, and then the earlier one that it races with.
    assert_eq!(races, [[1, 0], [2, 1], [2, 0]]);
}

#[test]
fn wrs_are_held_while_many_findings_are_unacknowledged() {
    let (mut rig, local, peer) = srd_rig("check");
    // This calls `Network::run` itself, because the rig's `run_once` acknowledges all findings.
    let run_and_poll = |rig: &mut Rig| {
        for _ in 0..3 {
            rig.advance_clock(Duration::from_secs(1));
            rig.network.run();
        }
        rig.poll_cq(&peer);
        rig.poll_cq(&local)
    };
    let mut completed = 0;
    while completed < 2000 {
        post_message(&mut rig, &local, &peer);
        change_send_buffer(&rig, &local);
        let cqes = run_and_poll(&mut rig);
        if cqes.is_empty() {
            break;
        }
        completed += 1;
    }
    // Each message makes one finding, and WRs are held once more than 1024 are unacknowledged.
    assert_eq!(completed, 1025);
    // Acknowledging one finding gets back within the limit of 1024.
    rig.network.acknowledge_findings(1);
    assert!(!run_and_poll(&mut rig).is_empty());
}

#[test]
fn what_the_nic_writes_to_a_send_buffer_is_not_the_programs_change() {
    let (mut rig, local, peer) = srd_rig("check");
    rig.fill(1, peer.buffer);
    // The send finds no receive, and so reads its buffer again at each retry.
    rig.post_send(&local, local.send(8));
    rig.run_for_us(100_000);
    let write = peer.rdma_write(sub_sge(local.buffer, 0, 8), sub_sge(peer.buffer, 0, 8));
    assert_eq!(rig.execute(&peer, write), CompStatus::Ok);
    rig.run_for_us(100_000);
    assert!(rig.take_findings().is_empty());
}

/// Under the checker, about half of EFA's RDMA reads and writes place their end before their start.
#[test]
fn a_message_that_is_placed_out_of_order_arrives_whole() {
    let (mut rig, local, peer) = srd_rig("check");
    let mut rng = fastrand::Rng::with_seed(1);
    let remote_mr = rig.reg_mr(&peer, 1 << 20, access::ALL);
    let local_mr = rig.reg_mr(&local, 1 << 20, access::ALL);
    for round in 0..40 {
        let max_length = 1 << rng.u32(..=20);
        let length = rng.u32(1..=max_length);
        // The buffer on each NIC.
        let buffers = [local_mr, remote_mr].map(|mr| sub_sge(mr, 0, length));
        let (op_type, source_nic, target_nic) = match round % 2 {
            0 => (SendOpType::RdmaWrite, 0, 1),
            _ => (SendOpType::RdmaRead, 1, 0),
        };
        rig.write(target_nic, buffers[target_nic], &vec![0; length as usize]);
        let data = rig.fill(source_nic, buffers[source_nic]);
        assert_eq!(
            rig.execute(&local, local.rdma(op_type, buffers[1], buffers[0])),
            CompStatus::Ok
        );
        assert!(
            rig.read(target_nic, buffers[target_nic]) == data,
            "{op_type:?} of {length} bytes"
        );
    }
    assert!(rig.take_findings().is_empty());
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The effects of injected faults on EFA. `roce/links.rs` tests the faults of RoCE packets.
//!
//! A fault is written as for `ferry run --fault`. A fault of an admin command or a WR happens once
//! by default. The `wild` faults make the NIC report garbage.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - The string that a rig is made with has settings as for `ferry run --set`.
//! - `boot(nic)` resets a NIC, and sets up its admin queue again.
//! - `counter(nic, name)` reads a statistic or, for a name such as `pd`, counts those objects.
//! - `send(length)` builds a send WQE.
//! - `execute` posts a WQE, and returns the status of its CQE.
//! - `create_eq(nic, vector, depth)` creates an event queue (EQ) for completion events.
//! - `inject(fault)` takes a fault as for `ferry run --fault`.

use ferry_abi::{admin::*, event::AenqGroup, io::*};
use ferry_rig::{
    Rig,
    efa::{DEPTH, Endpoint},
    entry_of,
};
use std::time::Duration;

fn submit_alloc_pd(rig: &mut Rig) -> Vec<AcqEntry> {
    rig.submit(0, entry_of(AllocPd {}))
}

/// What has become of a NIC's first admin command.
struct FirstCommand {
    rig: Rig,
    completions: Vec<AcqEntry>,
    was_executed: bool,
}

/// Injects `fault`, submits an admin command, and asserts that the fault leaves the next command
/// alone.
fn first_command_under(fault: &str) -> FirstCommand {
    let mut rig = Rig::new("");
    rig.inject(fault);
    let completions = submit_alloc_pd(&mut rig);
    // PDs are numbered from 0, so the next PD's number is the count of those that exist.
    let pd_count = rig.counter(0, "pd");
    assert_eq!(
        rig.admin(0, AllocPd {}),
        PdId(pd_count as u16),
        "the fault was injected twice"
    );
    FirstCommand {
        rig,
        completions,
        was_executed: pd_count == 1,
    }
}

/// Returns a rig with `fault` injected, and the endpoints `local` and `peer`. `peer` has 32
/// receives posted, with the IDs 0 to 31.
fn pair_under(settings: &str, qp_type: QpType, fault: &str) -> (Rig, Endpoint, Endpoint) {
    let mut rig = Rig::new(settings);
    let (local, peer) = rig.create_pair(qp_type);
    for req_id in 0..32 {
        rig.post_recv(&peer, req_id);
    }
    rig.enable_events(0, AenqGroup::EFA_GROUPS & !AenqGroup::KeepAlive.bit());
    rig.inject(fault);
    (rig, local, peer)
}

fn srd_pair_under(fault: &str) -> (Rig, Endpoint, Endpoint) {
    pair_under("", QpType::Srd, fault)
}

/// Sends 8 bytes, and returns the status.
fn send(rig: &mut Rig, local: &Endpoint) -> CompStatus {
    rig.execute(local, local.send(8))
}

#[test]
fn admin_fail_and_admin_drop_do_not_execute_the_command() {
    let failed = first_command_under("admin-fail");
    assert_eq!(failed.completions[0].status, Status::UnknownError as u8);
    assert!(!failed.was_executed);

    let dropped = first_command_under("admin-drop");
    assert_eq!(dropped.completions, []);
    assert!(!dropped.was_executed);
}

#[test]
fn admin_delay_executes_the_command_and_completes_it_late() {
    let FirstCommand {
        mut rig,
        completions,
        was_executed,
    } = first_command_under("admin-delay,ms=5");
    assert!(was_executed);
    assert_eq!(completions, []);
    // The completion comes after exactly 5 ms. The first command has the ID 0.
    rig.run_for_us(4999);
    assert_eq!(rig.take_admin_completions(0), []);
    rig.run_for_us(1);
    assert_eq!(rig.take_admin_completions(0)[0].command_id, 0);
}

#[test]
fn admin_repeat_completes_the_command_twice() {
    let repeated = first_command_under("admin-repeat");
    assert!(repeated.was_executed);
    assert_eq!(repeated.completions, [repeated.completions[0]; 2]);
}

#[test]
fn admin_corrupt_gives_a_wrong_checksum() {
    let FirstCommand {
        rig, completions, ..
    } = first_command_under("admin-corrupt");
    assert_ne!(
        completions[0].checksum,
        completions[0].expected_checksum(rig.admin_format)
    );
}

#[test]
fn admin_wrong_id_gives_another_id_with_a_right_checksum() {
    let FirstCommand {
        rig, completions, ..
    } = first_command_under("admin-wrong-id");
    assert_ne!(completions[0].command_id, 0);
    assert_eq!(
        completions[0].checksum,
        completions[0].expected_checksum(rig.admin_format)
    );
}

#[test]
fn the_fault_for_garbage_replies_changes_some_reply() {
    let mut rig = Rig::new("");
    rig.inject("admin-wild,count=all");
    let has_wrong_reply = (0..16).any(|pd| rig.admin(0, AllocPd {}) != PdId(pd));
    assert!(has_wrong_reply);
}

#[test]
fn guest_op_nth_and_count_choose_the_commands_that_fail() {
    let mut rig = Rig::new("");
    rig.inject("admin-fail,guest=0,op=alloc-pd,nth=2,count=2");
    let mut successes = Vec::new();
    for _ in 0..5 {
        // Neither another opcode nor another guest counts.
        rig.admin(0, AllocUar {});
        rig.admin(1, AllocPd {});
        successes.push(rig.try_admin(0, AllocPd {}).is_ok());
    }
    assert_eq!(successes, [true, false, false, true, true]);
    assert_eq!(rig.counter(0, "injected_faults"), 2);
}

#[test]
fn a_fault_with_a_percentage_lasts_until_it_is_cleared() {
    let failures_in_100 = |rig: &mut Rig| {
        (0..100)
            .filter(|_| submit_alloc_pd(rig)[0].status != 0)
            .count()
    };
    let mut rig = Rig::new("");
    rig.inject("admin-fail,percent=25");
    // About 25 of the 100 should fail. The range allows four standard deviations or so.
    assert!((10..45).contains(&failures_in_100(&mut rig)));
    rig.inject("clear");
    assert_eq!(failures_in_100(&mut rig), 0);
}

#[test]
fn a_seed_repeats_a_faults_choices_whatever_other_faults_do() {
    // Returns which of 64 `AllocPd` commands on NIC 0 fail. For each of `other_faults`, other
    // commands are run in between, and must not change the result.
    let failures = |seed, other_faults: &[&str]| {
        let mut rig = Rig::with_seed("", seed);
        for fault in other_faults {
            rig.inject(fault);
        }
        rig.inject("admin-fail,op=alloc-pd,percent=50");
        let mut failures = Vec::new();
        for _ in 0..64 {
            for nic in 0..other_faults.len() {
                let _ = rig.try_admin(1, AllocPd {});
                let _ = rig.try_admin(nic, AllocUar {});
            }
            failures.push(rig.try_admin(0, AllocPd {}).is_err());
        }
        failures
    };
    let other_faults = [
        "admin-fail,op=alloc-uar,percent=30",
        "admin-wild,op=alloc-uar,percent=70",
    ];
    // The seeds 1 and 2 are arbitrary.
    assert_eq!(failures(1, &[]), failures(1, &other_faults));
    assert_ne!(failures(1, &[]), failures(2, &[]));
}

#[test]
fn the_fault_for_garbage_cqes_changes_some_cqe() {
    let (mut rig, local, peer) = srd_pair_under("completion-wild,guest=1,count=all");
    for _ in 0..16 {
        send(&mut rig, &local);
    }
    let cqes = rig.poll_cq(&peer);
    assert_eq!(cqes.len(), 16);
    // The receives were posted with the IDs 0, 1 and so on, and complete in that order.
    let is_right = |(req_id, cqe): (u16, &Cqe)| {
        cqe.req_id == req_id && cqe.qp_num == peer.qp.qp_num && cqe.length == 8
    };
    assert!(!(0..).zip(&cqes).all(is_right));
}

#[test]
fn request_fail_fails_one_wr_with_the_given_status() {
    // These are EFA's error statuses from `Flushed` to `LocalErrorUnreachRemote`.
    for vendor_err in 1..=15 {
        let (mut rig, local, peer) = srd_pair_under(&format!("request-fail,err={vendor_err}"));
        assert_eq!(send(&mut rig, &local) as u8, vendor_err);
        assert_eq!(send(&mut rig, &local), CompStatus::Ok);
        assert_eq!(rig.poll_cq(&peer).len(), 1);
    }
}

#[test]
fn delay_delays_one_wr() {
    let (mut rig, local, _) = srd_pair_under("delay,ms=7");
    for _ in 0..2 {
        assert_eq!(send(&mut rig, &local), CompStatus::Ok);
    }
    assert_eq!(rig.now(), Duration::from_millis(7));
}

#[test]
fn delay_also_delays_a_wr_that_is_queued_behind_another() {
    let (mut rig, local, peer) = pair_under("reorder=off", QpType::Srd, "delay,ms=7,nth=2");
    for _ in 0..3 {
        rig.post_send(&local, local.send(8));
    }
    // The second WR is delayed by 7 ms, and the third waits behind it.
    rig.run_for_us(6999);
    assert_eq!(rig.poll_cq(&peer).len(), 1);
    rig.run_for_us(1);
    assert_eq!(rig.poll_cq(&peer).len(), 2);
}

#[test]
fn rnr_makes_a_send_retry_without_using_up_a_receive() {
    let (mut rig, local, peer) = srd_pair_under("rnr,count=3");
    assert_eq!(send(&mut rig, &local), CompStatus::Ok);
    assert_eq!(rig.counter(1, "rx_drops"), 3);
    assert_eq!(rig.wait_for_cqe(&peer).req_id, 0);
}

#[test]
fn ud_loss_loses_one_datagram_without_an_error() {
    let (mut rig, local, peer) = pair_under("", QpType::Ud, "ud-loss");
    for _ in 0..3 {
        assert_eq!(send(&mut rig, &local), CompStatus::Ok);
    }
    assert_eq!(rig.poll_cq(&peer).len(), 2);
}

#[test]
fn the_faults_for_warnings_and_for_garbage_events_raise_them() {
    const VECTOR: u8 = 2;
    let (mut rig, ..) = srd_pair_under("warning");
    assert_eq!(
        rig.take_event_groups(0),
        [AenqGroup::Warning as u16, AenqGroup::Notification as u16]
    );
    rig.create_eq(0, VECTOR, DEPTH);
    rig.inject("event-wild");
    assert_eq!(AenqGroup::from_raw(rig.take_event_groups(0)[0]), None);
    assert!(rig.take_interrupts(0).contains(&VECTOR.into()));
}

#[test]
fn a_send_times_out_on_a_lost_link_and_is_delivered_if_the_link_returns_in_time() {
    for fault in ["link-down,guest=1", "unreachable,guest=1,peer=0"] {
        let (mut rig, local, peer) = srd_pair_under(fault);
        assert_eq!(send(&mut rig, &local), CompStatus::LocalErrorUnreachRemote);
        rig.post_send(&local, local.send(8));
        // Half of the second for which a WR waits for its peer.
        rig.run_for_us(500_000);
        rig.inject("link-up,guest=1");
        assert_eq!(rig.wait_for_status(&local), CompStatus::Ok);
        assert_eq!(rig.wait_for_cqe(&peer).req_id, 0);
    }
}

#[test]
fn fatal_at_the_nth_wr_stops_the_device_until_a_reset() {
    let (mut rig, local, _) = srd_pair_under("fatal,guest=0,nth=2");
    assert_eq!(send(&mut rig, &local), CompStatus::Ok);
    rig.post_send(&local, local.send(8));
    rig.run_for_us(2_000_000);
    assert_eq!(rig.take_event_groups(0), [AenqGroup::FatalError as u16]);
    assert!(rig.has_fatal_error(0));
    assert_eq!(rig.poll_cq(&local), []);
    assert_eq!(submit_alloc_pd(&mut rig), []);
    rig.boot(0);
    assert_eq!(rig.admin(0, AllocPd {}), PdId(0));
}

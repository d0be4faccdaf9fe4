// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! An EFA whose send and receive doorbells are shared memory.

use ferry_abi::{admin::*, io::*};
use ferry_rig::{End, Rig};
use std::time::Duration;

fn polled(settings: &str) -> (Rig, End, End) {
    let mut rig = Rig::new(settings);
    rig.share_doorbells();
    let (a, b) = rig.pair();
    (rig, a, b)
}

#[test]
fn looking_never_pauses_after_work_and_then_becomes_rare() {
    let (mut rig, a, b) = polled("");
    rig.network.set_busy_poll_time(Duration::from_millis(1));
    rig.receive(&b, 1);
    rig.post(&a, a.message(8));
    assert!(
        rig.step()
            .is_some_and(|wait| wait < Duration::from_micros(1))
    );
    assert_eq!(rig.poll(&b).len(), 1);
    for (idle, sleep) in [(1000, 125), (100_000, 4000)] {
        rig.skip(Duration::from_micros(idle));
        assert_eq!(rig.step(), Some(Duration::from_micros(sleep)));
    }
    for end in [a, b] {
        rig.admin(
            end.nic,
            DestroyQp {
                qp_handle: end.qp.qp_handle,
            },
        );
    }
    assert_eq!(rig.step(), None);
}

#[test]
fn a_datagram_finds_a_receive_whose_doorbell_has_not_been_polled() {
    let mut rig = Rig::new("");
    rig.share_doorbells();
    let (a, b) = rig.pair_with(1, |_, qp| qp.qp_type = QpType::Ud as u8);
    // While there is work, only a few of these are looked at in a run.
    for _ in 0..20 {
        rig.open(1, |_, _| {});
    }
    rig.network.set_busy_poll_time(Duration::from_secs(1));
    rig.step();
    rig.receive(&b, 7);
    rig.post(&a, a.message(8));
    rig.step();
    assert_eq!(rig.poll(&b)[0].req_id, 7);
}

#[test]
fn a_crowd_of_idle_qps_is_looked_at_now_and_then() {
    let mut rig = Rig::new("");
    rig.share_doorbells();
    let crowd: Vec<End> = (0..100).map(|_| rig.open(0, |_, _| {})).collect();
    for end in &crowd {
        rig.post(end, TxWqe::default());
    }
    rig.step();
    let heard = |rig: &mut Rig| crowd.iter().map(|end| rig.poll(end).len()).sum::<usize>();
    let at_once = heard(&mut rig);
    assert!(at_once <= 4, "{at_once}");
    rig.skip(Duration::from_micros(50));
    rig.step();
    assert_eq!(at_once + heard(&mut rig), 100);
}

#[test]
fn a_command_comes_after_what_was_posted_before_it() {
    let (mut rig, a, _) = polled("");
    rig.post(&a, a.message(8));
    rig.admin(0, a.transition(QpState::Error));
    assert_eq!(rig.poll(&a)[0].status, CompStatus::Flushed as u8);
}

#[test]
fn a_command_comes_after_the_posts_to_every_qp_wherever_polling_has_got_to() {
    for steps in 0..4 {
        let mut rig = Rig::new("");
        rig.share_doorbells();
        let crowd: Vec<End> = (0..11).map(|_| rig.open(0, |_, _| {})).collect();
        (0..steps).for_each(|_| _ = rig.step());
        crowd.iter().for_each(|end| rig.post(end, TxWqe::default()));
        rig.admin(0, crowd[0].transition(QpState::Error));
        assert_eq!(
            Vec::from_iter(crowd.iter().map(|end| rig.poll(end).len())),
            [1; 11]
        );
    }
}

#[test]
fn doorbells_start_again_after_a_reset() {
    let (mut rig, a, b) = polled("max-tx-batch=1");
    for id in 0..3 {
        rig.receive(&b, id);
        assert_eq!(rig.perform(&a, a.message(8)), CompStatus::Ok);
        rig.restart(&a)
            .into_iter()
            .for_each(|command| rig.admin(0, command));
        rig.pass(1000);
        assert_eq!((rig.poll(&a).len(), rig.poll(&b).len()), (0, 1));
    }
}

#[test]
fn a_nic_tells_without_its_lock_when_it_is_due() {
    let (mut rig, a, b) = polled("");
    let wait_of = |rig: &Rig, nic| {
        rig.network
            .activity(nic)
            .due()
            .map(|due| due.saturating_sub(rig.network.now()))
    };
    rig.skip(Duration::from_secs(1));
    // Not a step, which reads counters: any access from outside a run makes a NIC due.
    rig.network.run();
    assert_eq!(wait_of(&rig, b.nic), Some(Duration::from_millis(4)));
    rig.receive(&b, 1);
    rig.post(&a, a.message(8));
    // Only the sender is run, and its peer is watched closely from then on.
    rig.network.run_nic(a.nic);
    assert_eq!(wait_of(&rig, b.nic), Some(Duration::from_micros(30)));
    let traffic = [a.nic, b.nic].map(|nic| rig.network.activity(nic).last_traffic());
    assert_eq!(traffic, [rig.network.now(), Duration::ZERO]);
    rig.network.power_cycle(b.nic);
    assert_eq!(wait_of(&rig, b.nic), Some(Duration::ZERO));
    rig.network.run();
    assert_eq!(wait_of(&rig, b.nic), None);
}

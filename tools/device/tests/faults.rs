// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Each kind of injected fault has its effect, and no more.

use ferry_abi::{admin::*, event::AenqGroup, io::*, regs};
use ferry_rig::{End, Rig};
use std::time::Duration;

fn alloc_pd(rig: &mut Rig) -> Vec<AcqEntry> {
    rig.submit(0, AqEntry::new(&AllocPd {}, 0), |_| {})
}

/// The completions of a NIC's first command under `fault`, and whether it was carried out.
fn first_command(fault: &str) -> (Rig, Vec<AcqEntry>, bool) {
    let mut rig = Rig::new("");
    rig.inject(fault);
    let (completions, pds) = (alloc_pd(&mut rig), rig.count(0, "pd"));
    assert_eq!(
        rig.admin(0, AllocPd {}),
        PdId(pds as u16),
        "the fault struck twice"
    );
    (rig, completions, pds == 1)
}

/// A pair with receives posted, under `fault`.
fn traffic(settings: &str, transport: QpType, fault: &str) -> (Rig, End, End) {
    let mut rig = Rig::new(settings);
    let (a, b) = rig.pair_with(1, |_, qp| qp.qp_type = transport as u8);
    (0..32).for_each(|id| rig.receive(&b, id));
    rig.enable_events(0, AenqGroup::EFA_GROUPS & !AenqGroup::KeepAlive.bit());
    rig.inject(fault);
    (rig, a, b)
}

fn srd(fault: &str) -> (Rig, End, End) {
    traffic("", QpType::Srd, fault)
}

fn send<const N: usize>(rig: &mut Rig, a: &End) -> [u8; N] {
    [(); N].map(|()| rig.perform(a, a.message(8)) as u8)
}

#[test]
fn admin_fail_and_drop_do_nothing() {
    let (_, done, carried_out) = first_command("admin-fail");
    assert_eq!(
        (done[0].status, carried_out),
        (Status::UnknownError as u8, false)
    );
    let (_, done, carried_out) = first_command("admin-drop");
    assert_eq!((done, carried_out), (vec![], false));
}

#[test]
fn admin_delay() {
    let (mut rig, done, carried_out) = first_command("admin-delay,ms=5");
    rig.pass(4999);
    assert_eq!(
        (done, rig.admin_completions(0), carried_out),
        (vec![], vec![], true)
    );
    rig.pass(1);
    assert_eq!(rig.admin_completions(0)[0].command_id, 0);
}

#[test]
fn admin_repeat_corrupt_and_wrong_id() {
    let (_, done, carried_out) = first_command("admin-repeat");
    assert!(carried_out && done == [done[0]; 2]);
    let (rig, done, _) = first_command("admin-corrupt");
    assert_ne!(done[0].checksum, done[0].expected_checksum(rig.format));
    let (rig, done, _) = first_command("admin-wrong-id");
    assert!(done[0].command_id != 0 && done[0].checksum == done[0].expected_checksum(rig.format));
}

#[test]
fn admin_wild() {
    let mut rig = Rig::new("");
    rig.inject("admin-wild,count=all");
    assert!((0..16).any(|pd| rig.admin(0, AllocPd {}) != PdId(pd)));
}

#[test]
fn keys_choose_the_occasions() {
    let mut rig = Rig::new("");
    rig.inject("admin-fail,guest=0,op=alloc-pd,nth=2,count=2");
    let passed = [(); 5].map(|()| {
        rig.admin(0, AllocUar {});
        rig.admin(1, AllocPd {});
        rig.command(0, AllocPd {}, 0).is_ok()
    });
    assert_eq!(passed, [true, false, false, true, true]);
    assert_eq!(rig.count(0, "injected_faults"), 2);
}

#[test]
fn a_chance_strikes_until_it_is_cleared() {
    let mut rig = Rig::new("");
    rig.inject("admin-fail,percent=25");
    let failures = |rig: &mut Rig| (0..100).filter(|_| alloc_pd(rig)[0].status != 0).count();
    assert!((10..45).contains(&failures(&mut rig)));
    rig.inject("clear");
    assert_eq!(failures(&mut rig), 0);
}

#[test]
fn a_seed_repeats_the_occasions_whatever_else_draws() {
    let struck = |seed, others: &[&str]| {
        let mut rig = Rig::seeded("", seed);
        others.iter().for_each(|fault| rig.inject(fault));
        rig.inject("admin-fail,op=alloc-pd,percent=50");
        [(); 64].map(|()| {
            for nic in 0..others.len() {
                let _ = (
                    rig.command(1, AllocPd {}, 0),
                    rig.command(nic, AllocUar {}, 0),
                );
            }
            rig.command(0, AllocPd {}, 0).is_err()
        })
    };
    let others = [
        "admin-fail,op=alloc-uar,percent=30",
        "admin-wild,op=alloc-uar,percent=70",
    ];
    assert_eq!(struck(1, &[]), struck(1, &others));
    assert_ne!(struck(1, &[]), struck(2, &[]));
}

#[test]
fn completion_wild() {
    let (mut rig, a, b) = srd("completion-wild,guest=1,count=all");
    send::<16>(&mut rig, &a);
    let sane = |(id, entry): (u16, &Cqe)| {
        (entry.req_id, entry.qp_num, entry.length) == (id, b.qp.qp_num, 8)
    };
    let entries = rig.poll(&b);
    assert!(entries.len() == 16 && !(0..).zip(&entries).all(sane));
}

#[test]
fn request_fail() {
    for code in 1..=15 {
        let (mut rig, a, b) = srd(&format!("request-fail,err={code}"));
        assert_eq!((send(&mut rig, &a), rig.poll(&b).len()), ([code, 0], 1));
    }
}

#[test]
fn delay() {
    let (mut rig, a, _) = srd("delay,ms=7");
    assert_eq!(
        (send(&mut rig, &a), rig.now()),
        ([0, 0], Duration::from_millis(7))
    );
}

#[test]
fn delay_holds_a_request_that_is_queued_behind_another() {
    let (mut rig, a, b) = traffic("reorder=off", QpType::Srd, "delay,ms=7,nth=2");
    (0..3).for_each(|_| rig.post(&a, a.message(8)));
    rig.pass(6999);
    assert_eq!(rig.poll(&b).len(), 1);
    rig.pass(1);
    assert_eq!(rig.poll(&b).len(), 2);
}

#[test]
fn rnr() {
    let (mut rig, a, b) = srd("rnr,count=3");
    assert_eq!(
        (
            send(&mut rig, &a),
            rig.count(1, "rx_drops"),
            rig.wait(&b).req_id
        ),
        ([0], 3, 0)
    );
}

#[test]
fn ud_loss() {
    let (mut rig, a, b) = traffic("", QpType::Ud, "ud-loss");
    assert_eq!((send(&mut rig, &a), rig.poll(&b).len()), ([0; 3], 2));
}

#[test]
fn warning_and_event_wild() {
    let (mut rig, ..) = srd("warning");
    assert_eq!(
        rig.async_events(0),
        [AenqGroup::Warning as u16, AenqGroup::Notification as u16]
    );
    rig.event_queue(0, 2);
    rig.inject("event-wild");
    assert_eq!(AenqGroup::from_raw(rig.async_events(0)[0]), None);
    assert!(rig.interrupts(0).contains(&2));
}

#[test]
fn a_lost_link_times_out_and_a_mended_one_delivers() {
    for fault in ["link-down,guest=1", "unreachable,guest=1,peer=0"] {
        let (mut rig, a, b) = srd(fault);
        assert_eq!(send(&mut rig, &a), [15]);
        rig.post(&a, a.message(8));
        rig.pass(500_000);
        rig.inject("link-up,guest=1");
        assert_eq!((rig.wait(&a).status, rig.wait(&b).req_id), (0, 0));
    }
}

#[test]
fn fatal_at_the_nth_request_stops_the_device_until_a_reset() {
    let (mut rig, a, _) = srd("fatal,guest=0,nth=2");
    assert_eq!(send(&mut rig, &a), [0]);
    rig.post(&a, a.message(8));
    rig.pass(2_000_000);
    assert_eq!(rig.async_events(0), [AenqGroup::FatalError as u16]);
    assert_ne!(
        rig.register(0, regs::DEV_STS) & regs::DEV_STS_FATAL_ERROR,
        0
    );
    assert_eq!((rig.poll(&a), alloc_pd(&mut rig)), (vec![], vec![]));
    rig.boot(0);
    assert_eq!(rig.admin(0, AllocPd {}), PdId(0));
}

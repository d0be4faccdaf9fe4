// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Completion events and asynchronous events.

use ferry_abi::{admin::*, event::*, io::CQ_DB_ARM, regs};
use ferry_rig::{End, Rig};

const VECTOR: u32 = 3;

/// An end whose CQ reports to an armed EQ, that EQ, and its ring's address.
fn start() -> (Rig, End, EqId, u64) {
    let mut rig = Rig::new("");
    let (eq, made) = rig.event_queue(0, VECTOR as u8);
    rig.open(0, |_, _| {});
    let end = rig.open(0, |cq, _| {
        (cq.cq_caps_1, cq.eqn) = (CreateCq::INTERRUPT_MODE_ENABLED, eq)
    });
    rig.interrupts(0);
    (rig, end, eq, made.base_addr.get())
}

/// A request without an AH completes at once.
fn complete(rig: &mut Rig, end: &End) {
    rig.perform(end, end.message(0));
}

#[test]
fn each_arming_gives_one_event() {
    let (mut rig, end, _, ring) = start();
    complete(&mut rig, &end);
    rig.ring(0, end.cq.db_offset, CQ_DB_ARM | 1);
    // A poller's write must not disarm.
    rig.ring(0, end.cq.db_offset, 1);
    assert!(rig.interrupts(0).is_empty());
    complete(&mut rig, &end);
    complete(&mut rig, &end);
    assert_eq!(rig.interrupts(0), [VECTOR]);
    let event = Eqe {
        common: 1,
        cqn: end.cq.cq_idx,
        ..Default::default()
    };
    assert_eq!(rig.ram[0].get::<[Eqe; 2]>(ring), [event, Eqe::default()]);
}

#[test]
fn arming_behind_an_unseen_entry_gives_an_event_at_once() {
    let (mut rig, end, ..) = start();
    complete(&mut rig, &end);
    rig.ring(0, end.cq.db_offset, CQ_DB_ARM);
    assert_eq!(rig.interrupts(0), [VECTOR]);
    rig.ring(0, end.cq.db_offset, CQ_DB_ARM);
    assert_eq!(rig.count(0, "cq_events"), 1);
}

#[test]
fn an_eq_holds_its_interrupt_until_it_is_armed() {
    let (mut rig, end, eq, _) = start();
    for consumed in 0..2 {
        rig.ring(0, end.cq.db_offset, CQ_DB_ARM | consumed);
        complete(&mut rig, &end);
    }
    assert_eq!(
        (rig.count(0, "cq_events"), rig.interrupts(0)),
        (2, vec![VECTOR])
    );
    rig.arm_eq(0, eq);
    assert_eq!(rig.interrupts(0), [VECTOR]);
    rig.arm_eq(0, eq);
    assert!(rig.interrupts(0).is_empty());
}

#[test]
fn keep_alives_come_each_second_while_enabled() {
    let mut rig = Rig::new("");
    assert_eq!(rig.step(), None);
    rig.enable_events(0, AenqGroup::KeepAlive.bit());
    rig.interrupts(0);
    rig.pass(3_500_000);
    assert_eq!(rig.async_events(0), [AenqGroup::KeepAlive as u16; 3]);
    assert_eq!(rig.interrupts(0), [0; 3]);
    rig.enable_events(0, 0);
    assert_eq!(rig.step(), None);
}

#[test]
fn a_full_event_queue_is_not_overwritten() {
    let mut rig = Rig::new("");
    rig.enable_events(0, AenqGroup::EFA_GROUPS);
    rig.pass(40_000_000);
    assert_eq!(rig.async_events(0).len(), 32);
    rig.expect_trace("the queue is full");
    rig.pass(1_000_000);
    assert_eq!(rig.async_events(0).len(), 1);
}

/// Consumes keep-alives until there have been more than 16 bits can count.
fn pass_16_bits_of_events() -> (Rig, u32) {
    let mut rig = Rig::new("");
    rig.enable_events(0, AenqGroup::KeepAlive.bit());
    let mut consumed = 0;
    while consumed <= u32::from(u16::MAX) {
        rig.pass(16_000_000);
        let events = rig.async_events(0).len();
        assert!(events > 0, "the events have stopped after {consumed}");
        consumed += events as u32;
    }
    (rig, consumed)
}

#[test]
fn the_event_doorbell_counts_in_32_bits() {
    let (mut rig, consumed) = pass_16_bits_of_events();
    assert_eq!(
        rig.register(0, regs::DEV_STS) & regs::DEV_STS_FATAL_ERROR,
        0
    );
    rig.set_register(0, regs::AENQ_CONS_DB, consumed & 0xffff);
    assert_ne!(
        rig.register(0, regs::DEV_STS) & regs::DEV_STS_FATAL_ERROR,
        0
    );
    rig.expect_trace("the asynchronous event queue is broken");
}

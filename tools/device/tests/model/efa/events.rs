// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Completion events and asynchronous events.
//!
//! An event queue (EQ) carries completion events. The asynchronous events have a queue of their
//! own, with 32 entries, which raises vector 0.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`.
//!
//! - `expect_trace(text)` asserts that the NICs have logged `text`.
//! - `send(length)` builds a send WQE.
//! - `execute` posts a WQE, and returns the status of its CQE.
//! - `create_eq(nic, vector, depth)` creates an event queue (EQ) for completion events.

use ferry_abi::{admin::*, event::*, io::CQ_DB_ARM, regs};
use ferry_rig::{
    Rig,
    efa::{DEPTH, Endpoint},
};

/// The MSI-X vector of the EQ. Any but 0 would do.
const VECTOR: u32 = 3;

/// Returns a rig, an endpoint (a QP with its CQ) whose CQ reports to an armed EQ, and the address
/// of that EQ's ring.
fn endpoint_with_eq() -> (Rig, Endpoint, u64) {
    let mut rig = Rig::new("");
    let (eqn, create_eq) = rig.create_eq(0, VECTOR as u8, DEPTH);
    // A first, unused endpoint takes CQ number 0, which in an event could not be told from an empty
    // field.
    rig.create_endpoint(0);
    let endpoint = rig.create_endpoint_with(0, |cq, _| {
        cq.cq_caps_1 = CreateCq::INTERRUPT_MODE_ENABLED;
        cq.eqn = eqn;
    });
    // Discard the interrupts of the admin commands so far.
    rig.take_interrupts(0);
    (rig, endpoint, create_eq.base_addr.get())
}

/// Produces and polls one CQE. The endpoint has no AH, so its send fails at once.
fn produce_cqe(rig: &mut Rig, endpoint: &Endpoint) {
    rig.execute(endpoint, endpoint.send(0));
}

/// Arms an endpoint's CQ, and tells the NIC that `polled` CQEs have been read.
fn arm_cq(rig: &mut Rig, endpoint: &Endpoint, polled: u32) {
    rig.ring_doorbell(0, endpoint.cq.db_offset, CQ_DB_ARM | polled);
}

#[test]
fn each_arming_gives_one_event() {
    let (mut rig, endpoint, eq_ring) = endpoint_with_eq();
    produce_cqe(&mut rig, &endpoint);
    arm_cq(&mut rig, &endpoint, 1);
    // A doorbell that only reports the polled CQEs must not disarm the CQ.
    rig.ring_doorbell(0, endpoint.cq.db_offset, 1);
    assert!(rig.take_interrupts(0).is_empty());
    produce_cqe(&mut rig, &endpoint);
    produce_cqe(&mut rig, &endpoint);
    assert_eq!(rig.take_interrupts(0), [VECTOR]);
    let event = Eqe {
        // The phase bit.
        common: 1,
        cqn: endpoint.cq.cq_idx,
        ..Default::default()
    };
    assert_eq!(
        rig.ram[0].read_value::<[Eqe; 2]>(eq_ring),
        [event, Eqe::default()]
    );
}

#[test]
fn arming_behind_an_unpolled_cqe_gives_one_event_at_once() {
    let (mut rig, endpoint, _) = endpoint_with_eq();
    produce_cqe(&mut rig, &endpoint);
    arm_cq(&mut rig, &endpoint, 0);
    assert_eq!(rig.take_interrupts(0), [VECTOR]);
    arm_cq(&mut rig, &endpoint, 0);
    assert_eq!(rig.counter(0, "cq_events"), 1);
}

#[test]
fn an_eq_holds_its_interrupt_until_it_is_armed() {
    let (mut rig, endpoint, _) = endpoint_with_eq();
    let eqn = endpoint.create_cq.eqn;
    for polled in 0..2 {
        arm_cq(&mut rig, &endpoint, polled);
        produce_cqe(&mut rig, &endpoint);
    }
    assert_eq!(rig.counter(0, "cq_events"), 2);
    assert_eq!(rig.take_interrupts(0), [VECTOR]);
    rig.arm_eq(0, eqn);
    assert_eq!(rig.take_interrupts(0), [VECTOR]);
    rig.arm_eq(0, eqn);
    assert!(rig.take_interrupts(0).is_empty());
}

#[test]
fn keep_alives_come_each_second_while_they_are_enabled() {
    let mut rig = Rig::new("");
    assert_eq!(rig.run_once(), None);
    rig.enable_events(0, AenqGroup::KeepAlive.bit());
    rig.take_interrupts(0);
    rig.run_for_us(3_500_000);
    assert_eq!(rig.take_event_groups(0), [AenqGroup::KeepAlive as u16; 3]);
    // Each of the three keep-alives has raised vector 0.
    assert_eq!(rig.take_interrupts(0), [0; 3]);
    // An empty mask of groups disables all events.
    rig.enable_events(0, 0);
    assert_eq!(rig.run_once(), None);
}

#[test]
fn a_full_event_queue_is_not_overwritten() {
    let mut rig = Rig::new("");
    rig.enable_events(0, AenqGroup::EFA_GROUPS);
    // 40 keep-alives, for a queue of 32.
    rig.run_for_us(40_000_000);
    assert_eq!(rig.take_events(0).len(), 32);
    rig.expect_trace("the queue is full");
    rig.run_for_us(1_000_000);
    assert_eq!(rig.take_events(0).len(), 1);
}

#[test]
fn the_event_doorbell_counts_in_32_bits() {
    let mut rig = Rig::new("");
    rig.enable_events(0, AenqGroup::KeepAlive.bit());
    let mut consumed = 0;
    while consumed <= u32::from(u16::MAX) {
        // 16 keep-alives at a time, which fit in the queue.
        rig.run_for_us(16_000_000);
        let new_events = rig.take_events(0).len();
        assert!(new_events > 0, "the events have stopped after {consumed}");
        consumed += new_events as u32;
    }
    assert!(!rig.has_fatal_error(0));

    // A driver that counts in 16 bits breaks the queue.
    rig.write_register(0, regs::AENQ_CONS_DB, consumed & 0xffff);
    assert!(rig.has_fatal_error(0));
    rig.expect_trace("the asynchronous event queue is broken");
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Send queues and CQs: doorbells, counts, turns and resizing.
//!
//! - A WQE's *count* is its sequence number in its queue, which its CQE repeats as `tag`. A queue's
//!   header has the count of the next WQE that software will post.
//! - A NIC serves its QPs round robin. A *turn* is one QP's go, in which it sends up to 256 KiB.
//! - A UAR is a page of doorbells, and each endpoint has its own.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - `expect_trace(text)` asserts that the NICs have logged `text`.
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `statuses_after_us(qp, micros)` lets `micros` microseconds pass, and polls the QP's CQ.
//! - `roce_pair(qp_type, buffer_size)` creates two connected QPs.
//! - `roce_endpoint(nic, qp_type, buffer_size)` creates one QP.

use super::{connected, post_small_write};
use ferry_abi::{
    admin::{CreateAh, Status},
    roce::{
        admin::{AllocXrcd, QpType, ResizeCq},
        event::ObjectEvent,
        io::{WcStatus::Success, WqeOpcode},
        queue::{CqeFormat, QueueMemory, RingLayout, header},
    },
};
use ferry_rig::{
    NICS, PAGE_SIZE, Rig, gid,
    roce::{CQ_DEPTH, DEPTH, single_page, wqe},
    sub_sge,
};
use std::time::Duration;

#[test]
fn each_device_refuses_the_others_commands() {
    let (mut rig, local, _) = connected("", QpType::Rc);
    let create_ah = CreateAh {
        dest_addr: gid(1),
        pd: local.pd,
    };
    assert_eq!(rig.admin_error(0, create_ah), Status::BadOpcode);
    let mut efa_rig = Rig::new("");
    assert_eq!(efa_rig.admin_error(0, AllocXrcd {}), Status::BadOpcode);
}

#[test]
fn a_post_needs_a_doorbell_only_if_the_device_does_not_poll_the_queue() {
    let (mut rig, mut local, peer) = connected("", QpType::Rc);
    let post_needs_doorbell = post_small_write;
    rig.run_for_us(1);
    // The device polls from a doorbell until the queue is idle.
    assert!(post_needs_doorbell(&mut rig, &mut local, peer.buffer));
    assert!(!post_needs_doorbell(&mut rig, &mut local, peer.buffer));
    assert_eq!(rig.statuses_after_us(&mut local, 1), [Success; 2]);

    // With busy polling, the device goes on polling for the given time after the last completion.
    rig.network.set_busy_poll_time(Duration::from_micros(100));
    assert!(post_needs_doorbell(&mut rig, &mut local, peer.buffer));
    rig.run_once();
    rig.advance_clock(Duration::from_micros(99));
    assert!(rig.run_once().unwrap() < Duration::from_micros(1));
    assert!(!post_needs_doorbell(&mut rig, &mut local, peer.buffer));
    // The first run completes the WR, and by the second run the 100 µs of polling are over.
    for micros in [1, 101] {
        rig.advance_clock(Duration::from_micros(micros));
        rig.run_once();
    }
    assert_eq!(rig.roce_poll_cq(&mut local).len(), 2);
    assert_eq!(rig.run_once(), None);
    assert!(post_needs_doorbell(&mut rig, &mut local, peer.buffer));
}

#[test]
fn a_doorbell_reaches_only_the_qps_of_its_own_uar() {
    let (mut rig, mut local, peer) = connected("", QpType::Rc);
    rig.run_for_us(1);
    // Make the post ring its doorbell in another UAR's page.
    local.uar.0 += 1;
    post_small_write(&mut rig, &mut local, peer.buffer);
    assert_eq!(rig.statuses_after_us(&mut local, 1000), []);
    rig.expect_trace("its UAR has no QP");
}

#[test]
fn a_long_message_lets_other_queues_have_their_turns() {
    const LENGTH: u32 = 8 << 20;
    const FIRST_SGE_LENGTH: u32 = 300_001;
    let mut rig = Rig::roce("");
    let [mut busy, mut busy_peer] = rig.roce_pair(QpType::Rc, LENGTH);
    let [mut local, peer] = rig.roce_pair(QpType::Rc, 4096);
    let source = busy.buffer;
    let target = busy_peer.buffer;
    let data = rig.fill(0, source);
    let recv_sges = [
        sub_sge(target, 0, FIRST_SGE_LENGTH),
        sub_sge(target, FIRST_SGE_LENGTH.into(), LENGTH - FIRST_SGE_LENGTH),
    ];
    rig.roce_post_recv(&mut busy_peer, &recv_sges);
    rig.roce_post_send(&mut busy, wqe(WqeOpcode::Send, target), &[source]);
    rig.run_once();
    rig.expect_trace("Send of 8388608 bytes");

    post_small_write(&mut rig, &mut local, peer.buffer);
    rig.run_once();
    rig.run_once();
    assert_eq!(rig.roce_poll_cq(&mut local).len(), 1);
    assert_eq!(rig.roce_poll_cq(&mut busy).len(), 0);

    rig.run_for_us(1);
    assert_eq!(rig.roce_poll_cq(&mut busy).len(), 1);
    assert!(rig.read(1, target) == data);
}

#[test]
fn counts_continue_from_before_the_reset_state_and_wrap() {
    const FIRST_COUNT: u32 = u32::MAX - 2;
    let mut rig = Rig::roce("");
    let [mut local, peer] = NICS.map(|nic| rig.roce_endpoint(nic, QpType::Rc, 4096));
    // While the QP is in the reset state, make its empty send queue start just before the wrap.
    local.sq.rewind_to(FIRST_COUNT);
    local.sq.reset(&rig.queue_ram(0, local.qp_page));
    rig.connect_endpoints(&local, &peer);
    for index in 0..3 * DEPTH {
        let count = FIRST_COUNT.wrapping_add(index);
        post_small_write(&mut rig, &mut local, peer.buffer);
        rig.run_for_us(1);
        let cqes = rig.roce_poll_cq(&mut local);
        assert_eq!(cqes.len(), 1);
        assert_eq!(cqes[0].tag, count);
        assert_eq!(cqes[0].status, Success as u8);
        // A WQE can be retired only once.
        assert!(local.sq.retire(count).is_some());
        assert!(local.sq.retire(count).is_none());
    }
}

#[test]
fn a_count_beyond_the_ring_puts_its_qp_in_the_error_state() {
    let (mut rig, local, _) = connected("", QpType::Rc);
    rig.run_for_us(1);
    rig.queue_ram(0, local.qp_page)
        .set(header::COUNT, (DEPTH + 1).into());
    // `local` has the NIC's first UAR.
    let doorbell_offset = 0;
    rig.ring_doorbell(0, doorbell_offset, local.qp_num.0);
    rig.run_once();
    assert_eq!(
        rig.take_object_events(0),
        [(ObjectEvent::QpFatal, local.qp_num.0)]
    );
    rig.expect_trace("enters the error state");
}

#[test]
fn a_resize_moves_the_unpolled_cqes_of_a_wrapped_ring() {
    let (mut rig, mut local, peer) = connected("", QpType::Rc);
    // This leaves five CQEs: two at the end of the ring of 16, and three at its start.
    for count in 0..CQ_DEPTH + 3 {
        post_small_write(&mut rig, &mut local, peer.buffer);
        rig.run_for_us(1);
        if count < CQ_DEPTH - 2 {
            rig.roce_poll_cq(&mut local);
        }
    }
    let new_page = rig.ram[0].alloc(PAGE_SIZE);
    let resize_to = |depth| ResizeCq {
        memory: single_page(new_page),
        depth,
        cqn: local.cqn,
        reserved: 0,
    };
    // A depth of 4 is too small for the five CQEs, and 8 is enough.
    assert_eq!(rig.admin_error(0, resize_to(4)), Status::IllegalParameter);
    let new_layout = RingLayout::for_cq(8, CqeFormat::Plain).unwrap();
    let new_cq = local
        .cq
        .prepare_resize(&rig.queue_ram(0, new_page), new_layout);
    rig.admin(0, resize_to(8));
    local.cq = new_cq;
    local.cq_page = new_page;

    post_small_write(&mut rig, &mut local, peer.buffer);
    rig.run_for_us(1);
    let tags: Vec<u32> = rig
        .roce_poll_cq(&mut local)
        .iter()
        .map(|cqe| cqe.tag)
        .collect();
    // The counts of the WQEs of the five CQEs that were moved, and of the new one.
    assert_eq!(tags, [14, 15, 16, 17, 18, 19]);
}

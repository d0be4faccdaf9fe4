// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Completion events, and asynchronous events that have to wait for room in their queue.
//!
//! Completion events go to an event queue (EQ), which has to be armed again after each interrupt.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - `roce_pair(qp_type, buffer_size)` creates two connected QPs.

use super::{connected, post_small_write};
use ferry_abi::{
    admin::{DestroyQp, QpHandle, QpState},
    roce::{
        admin::{QpAttr, QpType},
        event::ObjectEvent,
    },
};
use ferry_rig::{
    Rig,
    roce::{EQ, EQ_VECTOR, Endpoint},
};

/// For which completions a step of the test arms the CQ.
#[derive(Clone, Copy, PartialEq)]
enum Arm {
    Nothing,
    NextCompletion,
    Solicited,
}

#[test]
fn arming_gives_one_event_for_the_cqes_that_come_after_it() {
    let (mut rig, mut local, peer) = connected("", QpType::Rc);
    // Each step arms the CQ in some way, and then completes one WR, which is not solicited.
    for (arm, expected_events) in [
        (Arm::Nothing, 0),
        (Arm::NextCompletion, 1),
        (Arm::Nothing, 0),
        (Arm::Solicited, 0),
        (Arm::NextCompletion, 1),
        (Arm::Nothing, 0),
    ] {
        if arm != Arm::Nothing {
            local
                .cq
                .arm(&rig.queue_ram(0, local.cq_page), arm == Arm::Solicited);
        }
        post_small_write(&mut rig, &mut local, peer.buffer);
        rig.run_for_us(1);
        rig.arm_eq(0, EQ);
        let mut interrupts = rig.take_interrupts(0);
        interrupts.retain(|&vector| vector == u32::from(EQ_VECTOR));
        assert_eq!(interrupts.len(), expected_events);
    }
}

#[test]
fn no_event_is_lost_while_its_queue_is_full_and_none_follows_a_destroy() {
    let mut rig = Rig::roce("");
    // 40 QPs raise an event each, and the queue for asynchronous events holds 32.
    let mut endpoints: Vec<Endpoint> = (0..40)
        .map(|_| rig.roce_pair(QpType::Rc, 4096)[0])
        .collect();
    let drain_with_event = QpAttr {
        attr_mask: QpAttr::STATE | QpAttr::EN_SQD_ASYNC_NOTIFY,
        qp_state: QpState::Sqd as u8,
        sq_draining: 1,
        ..Default::default()
    };
    for endpoint in &endpoints {
        rig.roce_modify_qp(endpoint, drain_with_event);
        rig.run_once();
    }
    // The last QP's event is still waiting for room when that QP is destroyed.
    let last = endpoints.pop().unwrap();
    rig.admin(
        0,
        DestroyQp {
            qp_handle: QpHandle(last.qp_num.0),
        },
    );

    // The first `take_object_events` empties the queue, and the second call gets the events that
    // were waiting.
    let mut events = rig.take_object_events(0);
    events.extend(rig.take_object_events(0));
    let expected: Vec<_> = endpoints
        .iter()
        .map(|endpoint| (ObjectEvent::SqDrained, endpoint.qp_num.0))
        .collect();
    assert_eq!(events, expected);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Limits, lifetimes and ownership of objects.

use ferry_abi::{admin::*, io::CompStatus};
use ferry_rig::{Rig, gid};

/// Twice, makes objects until none is left and destroys them. `room` must fit each time.
#[track_caller]
fn exhaust<C: Command, D: Command>(
    rig: &mut Rig,
    room: usize,
    make: impl Fn(usize) -> C,
    destroy: impl Fn(C::Reply) -> D,
) {
    let before = rig.network.object_counts(0);
    for _ in 0..2 {
        let made: Vec<_> = (0..room).map(|n| rig.admin(0, make(n))).collect();
        assert_eq!(
            rig.refusal(0, make(room)),
            Status::ResourceAllocationFailure
        );
        for reply in made {
            rig.admin(0, destroy(reply));
        }
        assert_eq!(rig.network.object_counts(0), before);
    }
}

#[test]
fn each_limit_is_reached_twice_at_the_same_count() {
    let rig = &mut Rig::new("max-mr=300 check-ah-gid=off");
    let end = rig.open(0, |_, _| {});
    let (pd, (_, eq)) = (end.pd, rig.event_queue(0, 1));
    exhaust(rig, 255, |_| AllocPd {}, |pd| DeallocPd { pd });
    exhaust(rig, 255, |_| AllocUar {}, |uar| DeallocUar { uar });
    let ah = |n| CreateAh {
        dest_addr: (n as u128).to_le_bytes(),
        pd,
    };
    exhaust(rig, 1024, ah, |ah| DestroyAh { ah, pd });
    let mr = AllocMr {
        pd,
        reserved: 0,
        max_pages: 1,
    };
    exhaust(rig, 299, |_| mr, |mr| DeregMr { lkey: mr.lkey });
    exhaust(rig, 7, |_| eq, |eq| DestroyEq { eqn: eq });
    exhaust(
        rig,
        511,
        |_| end.made.0,
        |cq| DestroyCq { cq_idx: cq.cq_idx },
    );
    exhaust(
        rig,
        255,
        |_| end.made.1,
        |qp| DestroyQp {
            qp_handle: qp.qp_handle,
        },
    );
}

#[test]
fn an_object_in_use_is_busy_until_its_users_go() {
    let mut rig = Rig::new("");
    let (eq, _) = rig.event_queue(0, 1);
    let end = rig.open(0, |cq, _| {
        (cq.cq_caps_1, cq.eqn) = (CreateCq::INTERRUPT_MODE_ENABLED, eq)
    });
    let (pd, uar, cq) = (end.pd, end.made.0.uar, end.cq.cq_idx);
    assert_eq!(
        rig.refusal(0, DestroyCq { cq_idx: cq }),
        Status::ResourceBusy
    );
    rig.admin(
        0,
        DestroyQp {
            qp_handle: end.qp.qp_handle,
        },
    );
    assert_eq!(rig.refusal(0, DestroyEq { eqn: eq }), Status::ResourceBusy);
    assert_eq!(rig.refusal(0, DeallocUar { uar }), Status::ResourceBusy);
    rig.admin(0, DestroyCq { cq_idx: cq });
    rig.admin(0, DestroyEq { eqn: eq });
    rig.admin(0, DeallocUar { uar });
    assert_eq!(rig.refusal(0, DeallocPd { pd }), Status::ResourceBusy);
    rig.admin(
        0,
        DeregMr {
            lkey: end.buffer.key,
        },
    );
    let ah = rig.admin(
        0,
        CreateAh {
            dest_addr: gid(1),
            pd,
        },
    );
    assert_eq!(rig.refusal(0, DeallocPd { pd }), Status::ResourceBusy);
    rig.admin(0, DestroyAh { ah, pd });
    rig.admin(0, DeallocPd { pd });
    assert_eq!(rig.refusal(0, DeallocPd { pd }), Status::IllegalParameter);
    assert!(rig.network.describe_objects(0).is_empty());
}

#[test]
fn objects_of_another_owner_are_refused() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair_with(0, |_, _| {});
    rig.refusal(
        0,
        CreateQp {
            uar: b.made.1.uar,
            ..a.made.1
        },
    );
    rig.expect_trace("a CQ belongs to another UAR");
    rig.refusal(0, DestroyAh { ah: a.ah, pd: b.pd });
    rig.expect_trace("the AH belongs to another PD");
    rig.refusal(
        0,
        CreateAh {
            dest_addr: gid(0),
            pd: a.pd,
        },
    );
    rig.expect_trace("already has an AH");
}

#[test]
fn only_a_reset_leaves_the_error_state() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair();
    rig.admin(0, a.transition(QpState::Error));
    let mask = ModifyQp::QP_STATE | ModifyQp::CUR_QP_STATE;
    let lie = ModifyQp {
        modify_mask: mask,
        cur_qp_state: QpState::Rtr as u32,
        ..a.transition(QpState::Rts)
    };
    assert_eq!(rig.refusal(0, lie), Status::IllegalParameter);
    for command in rig.restart(&a) {
        rig.admin(0, command);
    }
    rig.receive(&b, 0);
    assert_eq!(rig.perform(&a, a.message(8)), CompStatus::Ok);
}

#[test]
fn a_destroyed_qp_sends_nothing_and_its_number_is_not_reused_at_once() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair();
    rig.receive(&b, 0);
    rig.post(&a, a.message(8));
    rig.admin(
        0,
        DestroyQp {
            qp_handle: a.qp.qp_handle,
        },
    );
    let next = rig.admin(0, a.made.1);
    rig.pass(1000);
    assert_eq!((rig.poll(&a), rig.poll(&b)), (vec![], vec![]));
    assert_eq!(next.qp_handle, a.qp.qp_handle);
    assert_ne!(next.qp_num, a.qp.qp_num);
}

#[test]
fn a_doorbell_in_the_pages_of_another_uar_is_ignored() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair_with(0, |_, _| {});
    rig.receive(&b, 0);
    let count = rig.stage(&a, a.message(8));
    rig.ring(
        0,
        (b.qp.sq_db_offset & !0xfff) | (a.qp.sq_db_offset & 0xfff),
        count,
    );
    rig.pass(1000);
    assert_eq!(rig.poll(&a), []);
    rig.expect_trace("its UAR has no such queue");
    rig.ring(0, a.qp.sq_db_offset, count);
    assert_eq!(rig.wait(&a).status, 0);
}

#[test]
fn a_descriptor_page_stays_with_its_uar() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair_with(0, |_, _| {});
    rig.admin(
        0,
        DestroyQp {
            qp_handle: a.qp.qp_handle,
        },
    );
    assert_ne!(
        rig.admin(0, b.made.1).llq_descriptors_offset,
        a.qp.llq_descriptors_offset
    );
    let again = rig.admin(0, a.made.1);
    assert_eq!(again.llq_descriptors_offset, a.qp.llq_descriptors_offset);

    rig.admin(
        0,
        DestroyQp {
            qp_handle: again.qp_handle,
        },
    );
    rig.admin(
        0,
        DestroyCq {
            cq_idx: a.cq.cq_idx,
        },
    );
    rig.admin(0, DeallocUar { uar: a.made.1.uar });
    assert_eq!(
        rig.admin(0, b.made.1).llq_descriptors_offset,
        a.qp.llq_descriptors_offset
    );
}

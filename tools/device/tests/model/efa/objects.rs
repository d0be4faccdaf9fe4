// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The limits, the lifetimes and the owners of objects.
//!
//! A UAR is a page of doorbells. Each open device context has its own, so a UAR stands for an
//! owner.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - The string that a rig is made with has settings as for `ferry run --set`.
//! - `expect_trace(text)` asserts that the NICs have logged `text`.
//! - `send(length)` builds a send WQE.
//! - `execute` posts a WQE, and returns the status of its CQE.
//! - `post_recv(qp, req_id)` posts a receive, whose CQE will carry `req_id`.
//! - `create_eq(nic, vector, depth)` creates an event queue (EQ) for completion events.

use super::srd_rig;
use ferry_abi::{admin::*, io::CompStatus};
use ferry_rig::{Rig, efa::DEPTH, gid};

/// Asserts that exactly `room` more objects can be created, and that destroying them makes the same
/// room again. `create` gets the index of the object.
#[track_caller]
fn assert_room<C: Command, D: Command>(
    rig: &mut Rig,
    room: usize,
    create: impl Fn(usize) -> C,
    destroy: impl Fn(C::Reply) -> D,
) {
    let counts_before = rig.network.object_counts(0);
    for _ in 0..2 {
        let replies: Vec<_> = (0..room).map(|index| rig.admin(0, create(index))).collect();
        assert_eq!(
            rig.admin_error(0, create(room)),
            Status::ResourceAllocationFailure
        );
        for reply in replies {
            rig.admin(0, destroy(reply));
        }
        assert_eq!(rig.network.object_counts(0), counts_before);
    }
}

#[test]
fn each_limit_is_reached_twice_at_the_same_count() {
    let rig = &mut Rig::new("max-mr=300 check-ah-gid=off");
    // The endpoint and the EQ take one object of each kind but AHs.
    let local = rig.create_endpoint(0);
    let (_, create_eq) = rig.create_eq(0, 1, DEPTH);
    let pd = local.pd;
    let create_ah = |index| CreateAh {
        dest_addr: (index as u128).to_le_bytes(),
        pd,
    };
    let alloc_mr = AllocMr {
        pd,
        reserved: 0,
        max_pages: 1,
    };
    let destroy_cq = |cq: CreateCqResp| DestroyCq { cq_idx: cq.cq_idx };
    let destroy_qp = |qp: CreateQpResp| DestroyQp {
        qp_handle: qp.qp_handle,
    };
    // The limits are 256 PDs, 256 UARs, 1024 AHs, 300 MRs, 8 EQs, 512 CQs and 256 QPs. Each number
    // below is a limit less the object that exists already, if any.
    assert_room(rig, 255, |_| AllocPd {}, |pd| DeallocPd { pd });
    assert_room(rig, 255, |_| AllocUar {}, |uar| DeallocUar { uar });
    assert_room(rig, 1024, create_ah, |ah| DestroyAh { ah, pd });
    assert_room(rig, 299, |_| alloc_mr, |mr| DeregMr { lkey: mr.lkey });
    assert_room(rig, 7, |_| create_eq, |eqn| DestroyEq { eqn });
    assert_room(rig, 511, |_| local.create_cq, destroy_cq);
    assert_room(rig, 255, |_| local.create_qp, destroy_qp);
}

#[test]
fn an_object_is_busy_until_its_users_are_destroyed() {
    let mut rig = Rig::new("");
    let (eqn, _) = rig.create_eq(0, 1, DEPTH);
    let local = rig.create_endpoint_with(0, |cq, _| {
        cq.cq_caps_1 = CreateCq::INTERRUPT_MODE_ENABLED;
        cq.eqn = eqn;
    });
    let pd = local.pd;
    let uar = local.create_cq.uar;
    let cq_idx = local.cq.cq_idx;

    // The QP uses the CQ, and the CQ uses the EQ and the UAR.
    assert_eq!(
        rig.admin_error(0, DestroyCq { cq_idx }),
        Status::ResourceBusy
    );
    rig.destroy_qp(&local);
    assert_eq!(rig.admin_error(0, DestroyEq { eqn }), Status::ResourceBusy);
    assert_eq!(rig.admin_error(0, DeallocUar { uar }), Status::ResourceBusy);
    rig.admin(0, DestroyCq { cq_idx });
    rig.admin(0, DestroyEq { eqn });
    rig.admin(0, DeallocUar { uar });

    // An MR uses the PD, and so does an AH.
    assert_eq!(rig.admin_error(0, DeallocPd { pd }), Status::ResourceBusy);
    rig.admin(
        0,
        DeregMr {
            lkey: local.buffer.key,
        },
    );
    let ah = rig.admin(
        0,
        CreateAh {
            dest_addr: gid(1),
            pd,
        },
    );
    assert_eq!(rig.admin_error(0, DeallocPd { pd }), Status::ResourceBusy);
    rig.admin(0, DestroyAh { ah, pd });
    rig.admin(0, DeallocPd { pd });
    assert_eq!(
        rig.admin_error(0, DeallocPd { pd }),
        Status::IllegalParameter
    );
    assert!(rig.network.describe_objects(0).is_empty());
}

#[test]
fn objects_of_another_owner_are_refused() {
    let mut rig = Rig::new("");
    let (local, other) = rig.loopback_pair();
    rig.admin_error(
        0,
        CreateQp {
            uar: other.create_qp.uar,
            ..local.create_qp
        },
    );
    rig.expect_trace("a CQ belongs to another UAR");
    rig.admin_error(
        0,
        DestroyAh {
            ah: local.ah,
            pd: other.pd,
        },
    );
    rig.expect_trace("the AH belongs to another PD");
    rig.admin_error(
        0,
        CreateAh {
            dest_addr: gid(0),
            pd: local.pd,
        },
    );
    rig.expect_trace("already has an AH");
}

#[test]
fn a_qp_leaves_the_error_state_only_through_reset() {
    let (mut rig, local, peer) = srd_rig("");
    rig.set_qp_state(&local, QpState::Error);
    // The command claims that the QP is in RTR, from where RTS would be allowed.
    let with_false_state = ModifyQp {
        modify_mask: ModifyQp::QP_STATE | ModifyQp::CUR_QP_STATE,
        cur_qp_state: QpState::Rtr as u32,
        ..local.modify_to(QpState::Rts)
    };
    assert_eq!(
        rig.admin_error(0, with_false_state),
        Status::IllegalParameter
    );
    rig.restart_qp(&local);
    rig.post_recv(&peer, 0);
    assert_eq!(rig.execute(&local, local.send(8)), CompStatus::Ok);
}

#[test]
fn a_destroyed_qp_sends_nothing_and_its_number_is_not_reused_at_once() {
    let (mut rig, local, peer) = srd_rig("");
    rig.post_recv(&peer, 0);
    rig.post_send(&local, local.send(8));
    rig.destroy_qp(&local);
    let new_qp = rig.admin(0, local.create_qp);
    rig.run_for_us(1000);
    assert_eq!(rig.poll_cq(&local), []);
    assert_eq!(rig.poll_cq(&peer), []);
    assert_eq!(new_qp.qp_handle, local.qp.qp_handle);
    assert_ne!(new_qp.qp_num, local.qp.qp_num);
}

#[test]
fn a_doorbell_in_the_page_of_another_uar_is_ignored() {
    const OFFSET_IN_PAGE: u32 = 0xfff;
    let mut rig = Rig::new("");
    let (local, other) = rig.loopback_pair();
    rig.post_recv(&other, 0);
    let doorbell_value = rig.write_send_wqe(&local, local.send(8));
    let other_page = other.qp.sq_db_offset & !OFFSET_IN_PAGE;
    rig.ring_doorbell(
        0,
        other_page | (local.qp.sq_db_offset & OFFSET_IN_PAGE),
        doorbell_value,
    );
    rig.run_for_us(1000);
    assert_eq!(rig.poll_cq(&local), []);
    rig.expect_trace("its UAR has no such queue");
    rig.ring_doorbell(0, local.qp.sq_db_offset, doorbell_value);
    assert_eq!(rig.wait_for_status(&local), CompStatus::Ok);
}

/// A process can keep a send queue's page mapped after the QP is gone.
#[test]
fn a_send_queues_page_stays_with_its_uar_until_that_is_deallocated() {
    let mut rig = Rig::new("");
    let (local, other) = rig.loopback_pair();
    // `llq_descriptors_offset` is the place of a QP's send queue in the NIC's own memory. The page
    // must go to the same UAR's next QP, and to another UAR's only once the first UAR is gone.
    let page = local.qp.llq_descriptors_offset;
    rig.destroy_qp(&local);
    assert_ne!(rig.admin(0, other.create_qp).llq_descriptors_offset, page);
    let new_qp = rig.admin(0, local.create_qp);
    assert_eq!(new_qp.llq_descriptors_offset, page);

    rig.admin(
        0,
        DestroyQp {
            qp_handle: new_qp.qp_handle,
        },
    );
    rig.admin(
        0,
        DestroyCq {
            cq_idx: local.cq.cq_idx,
        },
    );
    rig.admin(
        0,
        DeallocUar {
            uar: local.create_qp.uar,
        },
    );
    assert_eq!(rig.admin(0, other.create_qp).llq_descriptors_offset, page);
}

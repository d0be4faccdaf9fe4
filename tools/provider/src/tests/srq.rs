// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Shared receive queues, whose WRs complete in any order and which can grow.
//!
//! The tests play the device. A WQE's *count* is its sequence number in its ring, from 0. A queue's
//! `count()` is the number of WQEs that the provider has given to the device. The first argument of
//! `post` and `post_recv` is an arbitrary `wr_id`. An SRQ starts with room for `DEPTH` WRs.

use super::{
    fake_kernel::{fail_next_command, last_driver_cmd},
    fixture::{DEPTH, Device, DeviceQueue, MAX_SGE, TestQp, TestSrq, recv_layout, test_sge},
};
use crate::{
    bindings as c,
    error::{EBUSY, EINVAL, ENOMEM},
    qp, srq,
};
use ferry_abi::roce::{io::Sge, user::RingCmd};

/// Creates an RC QP in RTS that takes its receive WRs from `srq`.
fn qp_on(device: &Device, srq: &TestSrq) -> TestQp {
    let mut attr = device.qp_attr(c::IBV_QPT_RC);
    attr.srq = srq.verbs;
    device.create_qp(attr).unwrap()
}

/// Fills a new SRQ with WRs whose `wr_id`s are 10, 11 and so on: the WQE with the count `n` has the
/// `wr_id` `10 + n`, and the SGE `test_sge(n)`. Then checks that the SRQ is full.
fn fill(srq: &TestSrq) {
    for count in 0..DEPTH {
        srq.post(10 + u64::from(count), &[test_sge(count)]).unwrap();
    }
    assert_eq!(srq.post(99, &[]), Err(ENOMEM));
}

/// Has `qp` complete the WQE that has this `count` in `queue`.
fn complete(device: &Device, qp: &TestQp, queue: DeviceQueue, count: u32) {
    let (wqe, ()) = queue.recv_wqe(count);
    device.complete(qp.cmd.recv_cookie, wqe.tag);
}

#[test]
fn srq_wrs_complete_in_any_order_and_on_any_qp() {
    let device = Device::open();
    let srq = device.srq();
    let first_qp = qp_on(&device, &srq);
    let second_qp = qp_on(&device, &srq);
    fill(&srq);
    complete(&device, &first_qp, srq.queue, 2);
    complete(&device, &second_qp, srq.queue, 0);
    assert_eq!(device.poll_wr_ids(), [12, 10]);

    // `fill` has used the counts below `DEPTH`, so this WR has the count `DEPTH`.
    srq.post(20, &[]).unwrap();
    complete(&device, &first_qp, srq.queue, DEPTH);
    complete(&device, &first_qp, srq.queue, 1);
    assert_eq!(device.poll_wr_ids(), [20, 11]);
}

#[test]
fn a_qp_on_an_srq_has_no_receive_queue() {
    let device = Device::open();
    let qp = qp_on(&device, &device.srq());
    assert_eq!(qp.post_recv(1, &[]), Err(EINVAL));
}

#[test]
fn a_refused_srq_wr_takes_no_room() {
    let srq = Device::open().srq();
    assert_eq!(srq.post(1, &[test_sge(1); MAX_SGE + 1]), Err(EINVAL));
    assert_eq!(srq.queue.count(), 0);
    // `fill` fails unless the SRQ has room for exactly `DEPTH` WRs.
    fill(&srq);
}

#[test]
fn an_srq_cannot_be_destroyed_before_its_qp_and_gets_that_qps_unpolled_wrs_back() {
    let device = Device::open();
    let srq = device.srq();
    let qp = qp_on(&device, &srq);
    fill(&srq);
    complete(&device, &qp, srq.queue, 0);
    // SAFETY: The SRQ is live, and stays so because this fails.
    assert_eq!(unsafe { srq::destroy_srq(srq.verbs) }, EBUSY.0);

    // SAFETY: The QP is live, and is not used again.
    assert_eq!(unsafe { qp::destroy_qp(qp.verbs) }, 0);
    assert_eq!(device.poll_wr_ids(), []);
    // The SRQ was full, so this WR takes the place of the one whose CQE was never polled.
    assert_eq!(srq.post(20, &[]), Ok(()));
    // SAFETY: The SRQ is live, and is not used again.
    assert_eq!(unsafe { srq::destroy_srq(srq.verbs) }, 0);
}

#[test]
fn a_grown_srq_keeps_its_wrs_at_their_counts() {
    let device = Device::open();
    let srq = device.srq();
    let qp = qp_on(&device, &srq);
    fill(&srq);
    // The depth is rounded up to a power of two.
    assert_eq!(srq.resize(DEPTH + 1), Ok(2 * DEPTH));
    let address = last_driver_cmd::<RingCmd>().memory;
    let new_queue = DeviceQueue::new(address, recv_layout(2 * DEPTH));
    assert_eq!(new_queue.count(), DEPTH.into());
    // WQE 3 is the last one that `fill` has posted to the old ring.
    let (_, sge) = new_queue.recv_wqe::<Sge>(3);
    assert_eq!(sge.length, test_sge(3).length);

    for wr_id in 20..20 + DEPTH {
        srq.post(wr_id.into(), &[]).unwrap();
    }
    assert_eq!(srq.post(99, &[]), Err(ENOMEM));
    complete(&device, &qp, new_queue, 3);
    complete(&device, &qp, new_queue, DEPTH);
    assert_eq!(device.poll_wr_ids(), [13, 20]);
}

#[test]
fn an_srq_is_unchanged_if_the_kernel_refuses_to_grow_it() {
    let srq = Device::open().srq();
    fail_next_command(ENOMEM);
    assert_eq!(srq.resize(2 * DEPTH), Err(ENOMEM));
    fill(&srq);
    assert_eq!(srq.queue.count(), DEPTH.into());
}

#[test]
fn an_srq_never_shrinks_and_refuses_less_room_than_its_wrs_need() {
    let srq = Device::open().srq();
    assert_eq!(srq.resize(1), Ok(DEPTH));
    fill(&srq);
    assert_eq!(srq.resize(DEPTH - 1), Err(EINVAL));
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Polling a CQ: how CQEs are matched with WRs, and translated to work completions.
//!
//! The test plays the device. `device.complete(cookie, count)` writes a successful CQE: the
//! *cookie* names a work queue, and the *count* names a WQE by its sequence number in that queue,
//! from 0. A CQE holds that number in its field `tag`.
//!
//! The first argument of `post_empty_send` and `post_recv` is an arbitrary `wr_id`.
//! `device.poll(n)` polls for at most `n` completions. Lengths, QP numbers and timestamps are
//! arbitrary too. Each work queue has room for `DEPTH` WRs.

use super::fixture::{DEPTH, Device};
use crate::{
    bindings as c,
    error::{ENOENT, ENOMEM},
    qp,
};
use ferry_abi::roce::io::{Cqe, QpNumber, WcStatus, WqeOpcode};

/// Posts a receive with the `wr_id` 5, completes it with `cqe`, and returns the work completion.
fn receive(cqe: Cqe) -> c::ibv_wc {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_RC);
    qp.post_recv(5, &[]).unwrap();
    device.write_cqe(Cqe {
        cookie: qp.cmd.recv_cookie,
        ..cqe
    });
    device.poll(1)[0]
}

fn imm_data(wc: &c::ibv_wc) -> u32 {
    // SAFETY: Both members of the union are 32-bit integers.
    unsafe { wc.__bindgen_anon_1.imm_data }
}

#[test]
fn a_cqe_also_frees_the_unsignaled_wrs_before_it() {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_RC);
    // Enough rounds for both the send queue and the CQ to wrap several times.
    for round in 0..3 * Device::CQ_DEPTH {
        let first = round * DEPTH;
        let last = first + DEPTH - 1;
        // The arbitrary offset of 1000 makes each `wr_id` differ from the WQE's count.
        for count in first..=last {
            qp.post_empty_send(1000 + u64::from(count)).unwrap();
        }
        assert_eq!(qp.post_empty_send(0), Err(ENOMEM));
        device.complete(qp.cmd.send_cookie, last);
        assert_eq!(device.poll_wr_ids(), [1000 + u64::from(last)]);
    }
}

#[test]
fn a_cqe_that_names_no_outstanding_wr_is_skipped() {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_RC);
    let cookie = qp.cmd.send_cookie;
    qp.post_empty_send(10).unwrap();
    qp.post_empty_send(11).unwrap();
    // Three of these CQEs are skipped: `u32::MAX` is no queue's cookie, WQE 2 was never posted, and
    // WQE 0 has completed already when its CQE is repeated.
    device.complete(u32::MAX, 0);
    device.complete(cookie, 2);
    device.complete(cookie, 0);
    device.complete(cookie, 0);
    device.complete(cookie, 1);
    assert_eq!(device.poll_wr_ids(), [10, 11]);
    // The provider has consumed all five CQEs.
    assert_eq!(device.cq_queue.count(), 5);
}

#[test]
fn a_poll_takes_no_more_cqes_than_it_has_room_for() {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_RC);
    for count in 0..3 {
        qp.post_empty_send(count.into()).unwrap();
        device.complete(qp.cmd.send_cookie, count);
    }
    assert_eq!(device.poll(0).len(), 0);
    assert_eq!(device.poll(2).len(), 2);
    assert_eq!(device.poll_wr_ids(), [2]);
}

#[test]
fn a_send_completion_has_the_opcode_and_the_status_of_its_cqe() {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_RC);
    let opcodes = [
        (WqeOpcode::Send, c::IBV_WC_SEND),
        (WqeOpcode::RdmaWrite, c::IBV_WC_RDMA_WRITE),
        (WqeOpcode::RdmaRead, c::IBV_WC_RDMA_READ),
        (WqeOpcode::CompareSwap, c::IBV_WC_COMP_SWAP),
        (WqeOpcode::FetchAdd, c::IBV_WC_FETCH_ADD),
        (WqeOpcode::AtomicWrite, c::IBV_WC_ATOMIC_WRITE),
        (WqeOpcode::Flush, c::IBV_WC_FLUSH),
        (WqeOpcode::LocalInv, c::IBV_WC_LOCAL_INV),
        (WqeOpcode::BindMw, c::IBV_WC_BIND_MW),
    ];
    // Each round posts one WR, so the round's number is the WQE's count, and so its tag.
    for (tag, (opcode, wc_opcode)) in (0..).zip(opcodes) {
        qp.post_empty_send(1).unwrap();
        device.write_cqe(Cqe {
            status: WcStatus::RemAccessErr as u8,
            opcode: opcode as u8,
            cookie: qp.cmd.send_cookie,
            tag,
            ..Default::default()
        });
        let wc = device.poll(1)[0];
        assert_eq!(wc.opcode, wc_opcode, "{opcode:?}");
        assert_eq!(wc.status, c::IBV_WC_REM_ACCESS_ERR);
    }
}

#[test]
fn an_unknown_status_is_a_general_error() {
    let wc = receive(Cqe {
        // No `WcStatus` has this value.
        status: 200,
        ..Default::default()
    });
    assert_eq!(wc.status, c::IBV_WC_GENERAL_ERR);
}

#[test]
fn immediate_data_is_in_network_order_and_an_invalidated_rkey_is_not() {
    let wc = receive(Cqe {
        flags: Cqe::WITH_IMM,
        opcode: WqeOpcode::RdmaWrite as u8,
        byte_len: 64,
        imm_data: 0x0102_0304,
        qp_num: QpNumber(8),
        ..Default::default()
    });
    assert_eq!(wc.opcode, c::IBV_WC_RECV_RDMA_WITH_IMM);
    // `receive` has posted the WR with the `wr_id` 5.
    assert_eq!((wc.wr_id, wc.byte_len, wc.qp_num), (5, 64, 8));
    assert_eq!(wc.wc_flags, c::IBV_WC_WITH_IMM);
    // These are the bytes of 0x0102_0304 in network order.
    assert_eq!(imm_data(&wc).to_ne_bytes(), [1, 2, 3, 4]);

    let wc = receive(Cqe {
        flags: Cqe::WITH_INV,
        imm_data: 0x0102_0304,
        ..Default::default()
    });
    assert_eq!(wc.opcode, c::IBV_WC_RECV);
    assert_eq!(wc.wc_flags, c::IBV_WC_WITH_INV);
    assert_eq!(imm_data(&wc), 0x0102_0304);
}

#[test]
fn the_sl_of_a_datagram_is_the_type_of_its_network_header() {
    // Without a GRH, `sl` is the CQE's own, here 5. With a GRH it is 1 for IPv6, and 2 for IPv4.
    for (flags, expected_sl) in [(0, 5), (Cqe::GRH, 1), (Cqe::GRH | Cqe::IPV4, 2)] {
        let wc = receive(Cqe {
            flags,
            sl: 5,
            src_qp: QpNumber(9),
            ..Default::default()
        });
        assert_eq!((wc.sl, wc.src_qp), (expected_sl, 9));
        assert_eq!(wc.wc_flags == c::IBV_WC_GRH, flags != 0);
    }
}

#[test]
fn resetting_a_qp_removes_only_its_own_cqes_and_empties_its_queues() {
    let device = Device::open();
    let reset_qp = device.qp(c::IBV_QPT_RC);
    let other_qp = device.qp(c::IBV_QPT_RC);
    for count in 0..DEPTH {
        reset_qp.post_empty_send(count.into()).unwrap();
        device.complete(reset_qp.cmd.send_cookie, count);
        other_qp.post_empty_send(100 + u64::from(count)).unwrap();
        device.complete(other_qp.cmd.send_cookie, count);
    }
    reset_qp.reset().unwrap();
    // Only the completions of `other_qp` remain.
    assert_eq!(device.poll_wr_ids(), [100, 101, 102, 103]);
    // The whole send queue is free again.
    for _ in 0..DEPTH {
        reset_qp.post_empty_send(1).unwrap();
    }
}

#[test]
fn a_new_qp_does_not_get_the_cqes_of_a_destroyed_one_with_the_same_cookie() {
    let device = Device::open();
    // An XRC initiator has only a send queue, and so only one cookie for the next QP to reuse.
    let old_qp = device.qp(c::IBV_QPT_XRC_SEND);
    old_qp.post_empty_send(1).unwrap();
    device.complete(old_qp.cmd.send_cookie, 0);
    // SAFETY: The QP is live, and its pointer is not used again.
    assert_eq!(unsafe { qp::destroy_qp(old_qp.verbs) }, 0);

    let new_qp = device.qp(c::IBV_QPT_XRC_SEND);
    assert_eq!(new_qp.cmd.send_cookie, old_qp.cmd.send_cookie);
    new_qp.post_empty_send(2).unwrap();
    assert_eq!(device.poll_wr_ids(), []);
}

#[test]
fn an_extended_poll_returns_each_completion_with_its_timestamp() {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_RC);
    let cq_ex = device.cq.cast::<c::ibv_cq_ex>();
    // SAFETY: The CQ is live, and was created as an extended one.
    let ops = unsafe { cq_ex.read() };
    // SAFETY: The CQ is live, and the attributes are readable.
    let start_poll = || unsafe { ops.start_poll.unwrap()(cq_ex, &mut Default::default()) };
    // A start that finds nothing must leave the CQ unlocked, or the next one would hang.
    assert_eq!(start_poll(), ENOENT.0);

    for tag in 0..2 {
        qp.post_recv(10 + u64::from(tag), &[]).unwrap();
        let cqe = Cqe {
            cookie: qp.cmd.recv_cookie,
            tag,
            ..Default::default()
        };
        device.write_cqe_at_time(cqe, 500 + u64::from(tag));
    }
    let mut completions = Vec::new();
    let mut status = start_poll();
    while status == 0 {
        // SAFETY: This thread is polling the CQ.
        let wr_id = unsafe { (*cq_ex).wr_id };
        // SAFETY: This thread is polling the CQ.
        let timestamp = unsafe { ops.read_completion_ts.unwrap()(cq_ex) };
        completions.push((wr_id, timestamp));
        // SAFETY: This thread is polling the CQ.
        status = unsafe { ops.next_poll.unwrap()(cq_ex) };
    }
    assert_eq!(completions, [(10, 500), (11, 501)]);
    // SAFETY: This thread is polling the CQ.
    unsafe { ops.end_poll.unwrap()(cq_ex) };
    assert_eq!(start_poll(), ENOENT.0);
}

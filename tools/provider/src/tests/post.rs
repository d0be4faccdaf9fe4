// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ibv_post_send()` and `ibv_post_recv()`: the WQEs that they write, and the WRs that they refuse.
//!
//! The test plays the device. `device.complete(cookie, count)` writes a successful CQE: the
//! *cookie* names a work queue, and the *count* names a WQE by its sequence number in that queue,
//! from 0.
//!
//! A queue's `count()` is the number of WQEs that the provider has given to the device, and
//! `send_wqe(n)` reads WQE number `n`. A send WQE's own field `count` is its number of SGEs or of
//! inline bytes.
//!
//! The first argument of `send_wr`, `post_empty_send` and `post_recv` is a `wr_id`. Those, and all
//! addresses, keys and operands, are arbitrary. `test_sge(n)` is an SGE that differs for each `n`.
//! Each work queue has room for `DEPTH` WRs.

use super::{
    fake_kernel::{AV, QP_NUM},
    fixture::{DEPTH, Device, MAX_INLINE, MAX_SGE, send_wr, test_sge},
};
use crate::{
    bindings as c,
    error::{EINVAL, ENOMEM},
    qp,
    wr_list::sge,
};
use ferry_abi::{
    admin::{Key, QpState},
    roce::{
        access,
        io::{BindMwSegment, DatagramSegment, RdmaSegment, SendWqe, Sge, WqeOpcode},
        queue::header,
    },
};
use std::ptr;
use zerocopy::transmute;

/// Returns the device's form of [`test_sge`].
fn device_sge(number: u32) -> Sge {
    let verbs_sge = test_sge(number);
    sge(verbs_sge.lkey, verbs_sge.addr, verbs_sge.length)
}

/// Returns an SGE that describes `bytes`, for an inline WR.
fn inline_sge(bytes: &[u8]) -> c::ibv_sge {
    c::ibv_sge {
        addr: bytes.as_ptr().expose_provenance() as u64,
        length: bytes.len() as u32,
        lkey: 0,
    }
}

fn inline_wr(opcode: c::ibv_wr_opcode) -> c::ibv_send_wr {
    c::ibv_send_wr {
        send_flags: c::IBV_SEND_INLINE,
        ..send_wr(1, opcode)
    }
}

#[test]
fn an_rdma_write_has_its_target_flags_immediate_data_and_sges() {
    let qp = Device::open().qp(c::IBV_QPT_RC);
    let mut wr = send_wr(1, c::IBV_WR_RDMA_WRITE_WITH_IMM);
    wr.send_flags = c::IBV_SEND_SIGNALED | c::IBV_SEND_FENCE | c::IBV_SEND_SOLICITED;
    wr.__bindgen_anon_1.imm_data = 0x0102_0304_u32.to_be();
    wr.wr.rdma.remote_addr = 0xabcd;
    wr.wr.rdma.rkey = 7;
    qp.post_send(wr, &[test_sge(1), test_sge(2)]).unwrap();

    let (wqe, sg_list) = qp.sq.send_wqe::<[Sge; 2]>(0);
    assert_eq!(wqe.opcode, WqeOpcode::RdmaWrite as u8);
    let flags = SendWqe::SIGNALED | SendWqe::FENCE | SendWqe::SOLICITED | SendWqe::WITH_IMM;
    assert_eq!(wqe.flags, flags);
    assert_eq!(wqe.imm_data, 0x0102_0304);
    assert_eq!(wqe.count, 2);
    assert_eq!(sg_list, [device_sge(1), device_sge(2)]);
    let segment: RdmaSegment = transmute!(wqe.segment);
    assert_eq!(segment.remote_addr, 0xabcd);
    assert_eq!(segment.rkey, Key(7));
    assert_eq!(qp.sq.count(), 1);
}

#[test]
fn atomic_wrs_have_their_operands() {
    let qp = Device::open().qp(c::IBV_QPT_RC);
    for opcode in [c::IBV_WR_ATOMIC_CMP_AND_SWP, c::IBV_WR_ATOMIC_FETCH_AND_ADD] {
        let mut wr = send_wr(1, opcode);
        wr.wr.atomic.compare_add = 11;
        wr.wr.atomic.swap = 22;
        qp.post_send(wr, &[test_sge(1)]).unwrap();
    }

    let (wqe, ()) = qp.sq.send_wqe(0);
    let segment: RdmaSegment = transmute!(wqe.segment);
    assert_eq!(wqe.opcode, WqeOpcode::CompareSwap as u8);
    assert_eq!((segment.compare, segment.operand), (11, 22));
    let (wqe, ()) = qp.sq.send_wqe(1);
    let segment: RdmaSegment = transmute!(wqe.segment);
    assert_eq!(wqe.opcode, WqeOpcode::FetchAdd as u8);
    // A fetch-and-add has its addend, `compare_add`, in `operand`, and compares nothing.
    assert_eq!((segment.compare, segment.operand), (0, 11));
}

#[test]
fn sq_sig_all_signals_every_wqe() {
    let device = Device::open();
    let mut attr = device.qp_attr(c::IBV_QPT_RC);
    attr.sq_sig_all = 1;
    let qp = device.create_qp(attr).unwrap();
    qp.post_empty_send(1).unwrap();
    let (wqe, ()) = qp.sq.send_wqe(0);
    assert_eq!(wqe.flags, SendWqe::SIGNALED);
}

#[test]
fn a_datagram_needs_an_ah_and_carries_its_address_vector() {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_UD);
    let mut wr = send_wr(1, c::IBV_WR_SEND);
    assert_eq!(qp.post_send(wr, &[]), Err(EINVAL));

    wr.wr.ud.ah = device.ah();
    wr.wr.ud.remote_qpn = 9;
    wr.wr.ud.remote_qkey = 0x1111;
    qp.post_send(wr, &[]).unwrap();
    let (wqe, ()) = qp.sq.send_wqe(0);
    let segment: DatagramSegment = transmute!(wqe.segment);
    assert_eq!(segment.av, AV);
    assert_eq!((segment.remote_qpn.0, segment.remote_qkey), (9, 0x1111));

    // UD has no send with invalidate, even with a valid destination.
    wr.opcode = c::IBV_WR_SEND_WITH_INV;
    assert_eq!(qp.post_send(wr, &[]), Err(EINVAL));
}

#[test]
fn a_bind_changes_only_the_lowest_byte_of_the_rkey_and_needs_an_mr() {
    let qp = Device::open().qp(c::IBV_QPT_RC);
    let mut mw = c::ibv_mw {
        rkey: 0x8000_0500,
        type_: c::IBV_MW_TYPE_2,
        ..Default::default()
    };
    let mut mr = c::ibv_mr {
        lkey: 0x300,
        ..Default::default()
    };
    let mut wr = send_wr(1, c::IBV_WR_BIND_MW);
    wr.__bindgen_anon_2.bind_mw.mw = &mut mw;
    wr.__bindgen_anon_2.bind_mw.rkey = 0x1234_5678;
    wr.__bindgen_anon_2.bind_mw.bind_info.length = 64;
    wr.__bindgen_anon_2.bind_mw.bind_info.mw_access_flags =
        c::IBV_ACCESS_REMOTE_READ | c::IBV_ACCESS_ZERO_BASED;
    assert_eq!(qp.post_send(wr, &[]), Err(EINVAL));

    wr.__bindgen_anon_2.bind_mw.bind_info.mr = &mut mr;
    qp.post_send(wr, &[]).unwrap();
    let (wqe, ()) = qp.sq.send_wqe(0);
    let segment: BindMwSegment = transmute!(wqe.segment);
    // The upper three bytes are those of the MW's old rkey, and the lowest is from the WR's.
    assert_eq!(segment.mw_rkey, Key(0x8000_0578));
    assert_eq!(segment.mr_lkey, Key(0x300));
    assert_eq!(segment.access, access::REMOTE_READ);
    // 2 is `IBV_MW_TYPE_2`.
    assert_eq!(segment.mw_type, 2);
    assert!(segment.is_zero_based());
}

#[test]
fn inline_data_is_gathered_from_the_sges_up_to_the_limit() {
    let qp = Device::open().qp(c::IBV_QPT_RC);
    let data: [u8; MAX_INLINE] = std::array::from_fn(|index| index as u8);
    // An SGE of no bytes may have any address.
    let empty = c::ibv_sge::default();
    // The data is split at an arbitrary point.
    let sg_list = [inline_sge(&data[..3]), empty, inline_sge(&data[3..])];
    qp.post_send(inline_wr(c::IBV_WR_SEND), &sg_list).unwrap();
    let (wqe, inline_data) = qp.sq.send_wqe::<[u8; MAX_INLINE]>(0);
    assert_eq!(wqe.flags, SendWqe::INLINE);
    assert_eq!(usize::from(wqe.count), MAX_INLINE);
    assert_eq!(inline_data, data);

    let one_byte_more = [inline_sge(&data), inline_sge(&data[..1])];
    let result = qp.post_send(inline_wr(c::IBV_WR_SEND), &one_byte_more);
    assert_eq!(result, Err(EINVAL));
    // An RDMA read sends no data, so it cannot be inline.
    let result = qp.post_send(inline_wr(c::IBV_WR_RDMA_READ), &[inline_sge(&data)]);
    assert_eq!(result, Err(EINVAL));
    assert_eq!(qp.sq.count(), 1);
}

#[test]
fn more_sges_than_fit_in_a_wqe_are_refused() {
    let qp = Device::open().qp(c::IBV_QPT_RC);
    let sg_list = [test_sge(1); MAX_SGE + 1];
    let wr = send_wr(1, c::IBV_WR_SEND);
    assert_eq!(qp.post_send(wr, &sg_list), Err(EINVAL));
    assert_eq!(qp.post_recv(1, &sg_list), Err(EINVAL));
    assert_eq!(qp.post_send(wr, &sg_list[..MAX_SGE]), Ok(()));
    assert_eq!(qp.post_recv(1, &sg_list[..MAX_SGE]), Ok(()));
}

#[test]
fn an_operation_that_the_qp_type_lacks_is_refused() {
    let device = Device::open();
    for (qp_type, opcode) in [
        (c::IBV_QPT_UC, c::IBV_WR_RDMA_READ),
        (c::IBV_QPT_UC, c::IBV_WR_ATOMIC_FETCH_AND_ADD),
        (c::IBV_QPT_UD, c::IBV_WR_RDMA_WRITE),
        (c::IBV_QPT_RC, c::IBV_WR_TSO),
    ] {
        let result = device.qp(qp_type).post_send(send_wr(1, opcode), &[]);
        assert_eq!(result, Err(EINVAL), "opcode {opcode} on type {qp_type}");
    }
    let xrc_initiator = device.qp(c::IBV_QPT_XRC_SEND);
    assert_eq!(xrc_initiator.post_recv(1, &[]), Err(EINVAL));
}

#[test]
fn sends_are_accepted_from_rts_on_and_receives_from_init_on() {
    let device = Device::open();
    for &qp_state in QpState::ALL {
        let qp = device.qp(c::IBV_QPT_RC);
        qp.set_state(qp_state);
        let send = qp.post_empty_send(1);
        assert_eq!(send.is_ok(), qp_state >= QpState::Rts, "{qp_state:?}");
        let recv = qp.post_recv(1, &[]);
        assert_eq!(recv.is_ok(), qp_state >= QpState::Init, "{qp_state:?}");
    }
}

#[test]
fn a_list_is_posted_up_to_its_bad_wr() {
    let qp = Device::open().qp(c::IBV_QPT_RC);
    let mut third = send_wr(3, c::IBV_WR_SEND);
    let mut second = send_wr(2, c::IBV_WR_SEND);
    // This makes the second WR the bad one.
    second.num_sge = -1;
    second.next = &mut third;
    let mut first = send_wr(1, c::IBV_WR_SEND);
    first.next = &mut second;

    let mut bad_wr = ptr::null_mut();
    // SAFETY: The QP is live, and no WR of the list has an SGE.
    let status = unsafe { qp::post_send(qp.verbs, &mut first, &mut bad_wr) };
    assert_eq!(status, EINVAL.0);
    assert_eq!(bad_wr, first.next);
    assert_eq!(qp.sq.count(), 1);
}

#[test]
fn a_full_queue_refuses_wrs_until_a_completion_is_polled() {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_RC);
    for wr_id in 0..DEPTH {
        qp.post_empty_send(wr_id.into()).unwrap();
    }
    assert_eq!(qp.post_empty_send(9), Err(ENOMEM));
    device.complete(qp.cmd.send_cookie, 0);
    assert_eq!(qp.post_empty_send(9), Err(ENOMEM));

    assert_eq!(device.poll_wr_ids(), [0]);
    assert_eq!(qp.post_empty_send(9), Ok(()));
    assert_eq!(qp.post_empty_send(10), Err(ENOMEM));
}

#[test]
fn the_doorbell_rings_only_while_the_device_does_not_poll() {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_RC);
    qp.post_empty_send(1).unwrap();
    assert_eq!(device.take_doorbell(), QP_NUM);

    // The device sets this word of the queue's memory while it polls for new WQEs.
    qp.sq.set_header(header::DEVICE_POLLING, 1);
    qp.post_empty_send(2).unwrap();
    // 0 means that the doorbell has not been written.
    assert_eq!(device.take_doorbell(), 0);
    assert_eq!(qp.sq.count(), 2);
}

#[test]
fn a_receive_wqe_has_its_count_as_its_tag() {
    let qp = Device::open().qp(c::IBV_QPT_RC);
    qp.post_recv(10, &[]).unwrap();
    qp.post_recv(11, &[test_sge(1)]).unwrap();
    let (wqe, sge) = qp.rq.unwrap().recv_wqe::<Sge>(1);
    assert_eq!((wqe.tag, wqe.num_sge), (1, 1));
    assert_eq!(sge, device_sge(1));
}

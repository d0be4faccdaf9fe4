// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What later generations of EFA have added to WQEs: a size of 128 bytes, and IDs of 64 bits.
//!
//! A *wide* WQE has 128 bytes instead of 64, and a *wide* ID has 64 bits instead of 16.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - The string that a rig is made with has settings as for `ferry run --set`.
//! - `send(length)` builds a send WQE.
//! - `execute` posts a WQE, and returns the status of its CQE.
//! - `post_recv(qp, req_id)` posts a receive, whose CQE will carry `req_id`.
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `create_pair_with(peer_nic, adjust)` creates `local` and `peer`.

use ferry_abi::{admin::*, io::*};
use ferry_rig::{
    Rig,
    efa::{DEPTH, Endpoint, use_wide_wqes},
    sub_sge,
};
use std::mem::offset_of;
use zerocopy::IntoBytes;

const MAX_INLINE_DATA: u32 = 80;

/// Returns a wide WQE with inline `data`: an RDMA write to `remote` if that is given, or a send.
fn wide_inline_wqe(local: &Endpoint, remote: Option<Sge>, data: &[u8]) -> TxWqe128 {
    let mut wqe = TxWqe128 {
        head: local.inline_wqe(remote, data.len() as u16),
        ..Default::default()
    };
    // The data of an RDMA write follows its remote address. Data that is too long is cut off.
    let offset = offset_of!(TxWqe, data) + size_of_val(remote.as_slice());
    let space = &mut wqe.as_mut_bytes()[offset..];
    let length = data.len().min(space.len());
    space[..length].copy_from_slice(&data[..length]);
    wqe
}

#[test]
fn wide_wqes_carry_80_inline_bytes_while_the_ring_wraps() {
    // Around the limits of inline data: 32 bytes in a narrow WQE, and 80 in a wide one.
    const LENGTHS: [u32; 7] = [0, 1, 32, 33, 79, 80, 81];
    let mut rig = Rig::new("");
    let (local, peer) = rig.create_pair_with(1, |_, qp| use_wide_wqes(qp));
    for round in 0..3 * DEPTH {
        let length = LENGTHS[round as usize % LENGTHS.len()];
        let fits = length <= MAX_INLINE_DATA;
        let is_write = round % 2 == 0;
        let data = vec![round as u8 + 1; length as usize];
        let target = sub_sge(peer.buffer, 0, length);
        if fits && !is_write {
            rig.post_recv(&peer, 0);
        }
        rig.post_send(
            &local,
            wide_inline_wqe(&local, is_write.then_some(target), &data),
        );
        let expected = if fits {
            CompStatus::Ok
        } else {
            CompStatus::LocalErrorBadLength
        };
        assert_eq!(rig.wait_for_status(&local), expected);
        assert_eq!(rig.read(1, target) == data, fits, "round {round}");
    }

    // 8 bytes of data for a remote buffer of 9.
    let unequal_lengths = wide_inline_wqe(&local, Some(sub_sge(peer.buffer, 0, 9)), &[1; 8]);
    rig.post_send(&local, unequal_lengths);
    assert_eq!(
        rig.wait_for_status(&local),
        CompStatus::LocalErrorQpInternalError
    );
}

#[test]
fn wide_wqes_need_the_feature_and_halve_the_largest_send_queue() {
    let create_error = |settings, depth| {
        let mut rig = Rig::new(settings);
        let command = CreateQp {
            send_queue_depth: depth,
            send_queue_ring_size: depth * size_of::<TxWqe128>() as u32,
            ..rig.create_endpoint(0).create_qp
        };
        rig.try_admin(0, command).err()
    };
    assert_eq!(
        create_error("wide-descriptors=off", 16),
        Some(Status::UnsupportedOpcode)
    );
    // A send queue can have 4096 narrow WQEs, and so 2048 wide ones.
    assert_eq!(create_error("", 2048), None);
    assert_eq!(create_error("", 4096), Some(Status::IllegalParameter));
}

#[test]
fn a_wide_wqe_counts_twice_against_the_limit_of_a_doorbell() {
    // `max-tx-batch=4` lets one doorbell announce 4 narrow WQEs, and so 2 wide ones.
    for (wqe_count, expected_state) in [(2, QpState::Rts), (3, QpState::Error)] {
        let mut rig = Rig::new("max-tx-batch=4");
        let (local, _) = rig.create_pair_with(1, |_, qp| use_wide_wqes(qp));
        for _ in 0..wqe_count {
            rig.write_send_wqe(&local, local.send(8));
        }
        rig.ring_doorbell(0, local.qp.sq_db_offset, wqe_count);
        assert_eq!(rig.qp_state(&local), expected_state);
    }
}

#[test]
fn wide_ids_work_only_if_the_device_the_cq_and_the_qp_have_them() {
    let use_wide_ids = |cq: &mut CreateCq, qp: &mut CreateQp| {
        cq.cq_caps_2 |= CreateCq::SQ_COMP_64_BIT_REQ_ID;
        qp.flags = CreateQp::SQ_64_BIT_REQ_ID;
    };
    let send_with_wide_id = |local: &Endpoint| TxWqe {
        req_id: 1,
        req_id_ex: [2, 3, 4],
        ..local.send(8)
    };

    let mut rig = Rig::new("wide-ids=on");
    let (local, peer) = rig.create_pair_with(1, use_wide_ids);
    rig.post_recv(&peer, 0);
    rig.post_send(&local, send_with_wide_id(&local));
    let cqe = rig.wait_for_cqe(&local);
    assert_eq!(cqe.req_id, 1);
    assert_eq!(cqe.status, CompStatus::Ok as u8);
    // A send's CQE has the rest of the ID where a receive's has its length and its source:
    // `req_id_ex` as three little-endian 16-bit words, and then zeros.
    assert_eq!(cqe.as_bytes()[6..16], [2, 0, 3, 0, 4, 0, 0, 0, 0, 0]);

    let (narrow, _) = rig.srd_pair();
    assert_eq!(
        rig.execute(&narrow, send_with_wide_id(&narrow)),
        CompStatus::LocalErrorQpInternalError
    );
    let wide_qp_on_narrow_cq = CreateQp {
        flags: CreateQp::SQ_64_BIT_REQ_ID,
        ..narrow.create_qp
    };
    assert_eq!(
        rig.admin_error(0, wide_qp_on_narrow_cq),
        Status::IllegalParameter
    );

    let mut rig = Rig::new("");
    let Endpoint {
        mut create_cq,
        mut create_qp,
        ..
    } = rig.create_endpoint(0);
    use_wide_ids(&mut create_cq, &mut create_qp);
    assert_eq!(rig.admin_error(0, create_cq), Status::MalformedRequest);
    assert_eq!(rig.admin_error(0, create_qp), Status::MalformedRequest);
}

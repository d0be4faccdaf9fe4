// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Sends, RDMA reads and RDMA writes that succeed.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - `send(length)` builds a send WQE.
//! - `execute` posts a WQE, and returns the status of its CQE.
//! - `post_recv(qp, req_id)` posts a receive, whose CQE will carry `req_id`.
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `reg_mr(qp, length, access)` registers new memory.
//! - `create_pair_with(peer_nic, adjust)` creates `local` and `peer`.

use super::{srd_rig, with_req_id};
use ferry_abi::{admin::*, io::*};
use ferry_rig::{NICS, Rig, gid, sub_sge};

/// An arbitrary value.
const IMM_DATA: u32 = 0xfeed_f00d;

fn with_imm_data(mut wqe: TxWqe) -> TxWqe {
    wqe.ctrl |= TxWqe::HAS_IMM;
    wqe.immediate_data = IMM_DATA;
    wqe
}

#[test]
fn a_send_is_gathered_and_scattered_on_each_qp_type_and_in_loopback() {
    for (qp_type, grh_size) in [(QpType::Ud, 40), (QpType::Srd, 0)] {
        for peer_nic in NICS {
            let mut rig = Rig::new("");
            let (local, peer) = rig.create_pair_with(peer_nic, |_, qp| qp.qp_type = qp_type as u8);
            let data = rig.fill(0, local.buffer);
            let recv_sges = [
                sub_sge(peer.buffer, 0, 30),
                sub_sge(peer.buffer, 100, 70),
                sub_sge(peer.buffer, 200, 9000),
            ];
            rig.post_recv_sges(&peer, 9, &recv_sges);
            // Together these are one MTU of 8928 bytes.
            let send_sges = [
                sub_sge(local.buffer, 5000, 8000),
                sub_sge(local.buffer, 3, 928),
            ];
            assert_eq!(
                rig.execute(&local, local.send_sges(&send_sges)),
                CompStatus::Ok
            );

            let cqe = rig.wait_for_cqe(&peer);
            assert_eq!(cqe.req_id, 9);
            assert_eq!(cqe.status, CompStatus::Ok as u8);
            assert_eq!(cqe.queue_type(), Some(QueueType::Recv));
            assert_eq!(cqe.qp_num, peer.qp.qp_num);
            assert_eq!(cqe.src_qp_num, local.qp.qp_num);
            assert_eq!(cqe.ah, peer.ah);
            assert_eq!(cqe.byte_len() as usize, grh_size + 8928);
            assert_eq!(cqe.flags & Cqe::HAS_IMM, 0);

            let mut expected = vec![0; grh_size];
            expected.extend(&data[5000..][..8000]);
            expected.extend(&data[3..][..928]);
            expected.resize(30 + 70 + 9000, 0);
            assert!(recv_sges.map(|sge| rig.read(peer_nic, sge)).concat() == expected);
        }
    }
}

#[test]
fn an_inline_send_carries_its_bytes_and_its_immediate_data() {
    let (mut rig, local, peer) = srd_rig("");
    rig.post_recv_sges(
        &peer,
        0,
        &[sub_sge(peer.buffer, 0, 2), sub_sge(peer.buffer, 3, 40)],
    );
    // A send of 5 inline bytes, which the receive splits into 2 and 3 around a gap of one byte.
    let mut send = with_imm_data(local.inline_wqe(None, 5));
    // Every byte of the inline data is an arbitrary 7.
    send.data = [7; 32];
    assert_eq!(rig.execute(&local, send), CompStatus::Ok);
    let cqe = rig.wait_for_cqe(&peer);
    assert_eq!(cqe.byte_len(), 5);
    assert_eq!(cqe.imm, IMM_DATA);
    assert_ne!(cqe.flags & Cqe::HAS_IMM, 0);
    assert_eq!(
        rig.read(1, sub_sge(peer.buffer, 0, 7)),
        [7, 7, 0, 7, 7, 7, 0]
    );
}

#[test]
fn a_cqe_has_the_gid_of_an_unknown_sender_if_the_cq_asks_for_that() {
    for (cq_flag, expected_gid) in [(CreateCq::SET_SRC_ADDR, gid(0)), (0, [0; 16])] {
        let mut rig = Rig::new("");
        let mut local = rig.create_endpoint(0);
        let peer = rig.create_endpoint_with(1, |cq, _| cq.cq_caps_2 |= cq_flag);
        rig.set_destination(&mut local, &peer);
        rig.post_recv(&peer, 0);
        assert_eq!(rig.execute(&local, local.send(0)), CompStatus::Ok);
        let cqe = rig.wait_for_cqe(&peer);
        assert_eq!(cqe.ah, AhId::UNKNOWN);
        assert_eq!(cqe.extension, expected_gid);
    }
}

#[test]
fn a_datagram_that_is_dropped_still_succeeds() {
    let mut rig = Rig::new("");
    let (local, peer) = rig.create_pair(QpType::Ud);
    // The first datagram finds no receive, and the second datagram has the wrong Q_Key.
    assert_eq!(rig.execute(&local, local.send(8)), CompStatus::Ok);
    rig.post_recv(&peer, 0);
    assert_eq!(
        rig.execute(
            &local,
            TxWqe {
                qkey: 1,
                ..local.send(8)
            }
        ),
        CompStatus::Ok
    );
    assert_eq!(rig.poll_cq(&peer), []);
    assert_eq!(rig.counter(1, "rx_drops"), 2);
    assert_eq!(rig.counter(1, "qkey_violations"), 1);
}

/// The rig itself asserts that no single step of the model, a *run*, moves more than a few MiB.
#[test]
fn large_rdma_reads_and_writes_move_every_byte_in_bounded_runs() {
    const LENGTH: u32 = (3 << 20) + 5;
    for peer_nic in NICS {
        let mut rig = Rig::new("");
        let (local, peer) = rig.create_pair_with(peer_nic, |_, _| {});
        let source = rig.reg_mr(&local, LENGTH, access::ALL);
        let read_target = rig.reg_mr(&local, LENGTH, access::ALL);
        let remote = rig.reg_mr(&peer, LENGTH, access::ALL);
        let data = rig.fill(0, source);
        assert_eq!(
            rig.execute(&local, local.rdma_write(remote, source)),
            CompStatus::Ok
        );
        assert_eq!(
            rig.execute(&local, local.rdma_read(remote, read_target)),
            CompStatus::Ok
        );
        assert!(rig.read(peer_nic, remote) == data);
        assert!(rig.read(0, read_target) == data);
        assert_eq!(rig.poll_cq(&peer), []);
        assert_eq!(rig.counter(0, "rdma_write_bytes"), u64::from(LENGTH));
        assert_eq!(
            rig.counter(peer_nic, "rdma_read_resp_bytes"),
            u64::from(LENGTH)
        );
    }
}

#[test]
fn an_rdma_write_with_immediate_data_takes_a_receive_unless_it_is_unsolicited() {
    const LENGTH: u32 = 300_000;
    // Receives 1 and 2 are posted. The send at the end shows which of them is next in line.
    for (qp_flags, next_recv_id) in [(0, 2), (CreateQp::UNSOLICITED_WRITE_RECV, 1)] {
        let mut rig = Rig::new("");
        let (local, peer) = rig.create_pair_with(1, |_, qp| qp.flags = qp_flags);
        let target = rig.reg_mr(&peer, LENGTH, access::ALL);
        let source = rig.reg_mr(&local, LENGTH, access::ALL);
        let data = rig.fill(0, source);
        rig.post_recv(&peer, 1);
        rig.post_recv(&peer, 2);
        let write = with_imm_data(local.rdma_write(target, source));
        assert_eq!(rig.execute(&local, write), CompStatus::Ok);
        let cqe = rig.wait_for_cqe(&peer);
        assert_eq!(cqe.op_type(), Some(SendOpType::RdmaWrite));
        assert_eq!(cqe.byte_len(), LENGTH);
        assert_eq!(cqe.imm, IMM_DATA);
        assert_eq!(cqe.flags & Cqe::UNSOLICITED != 0, qp_flags != 0);
        assert!(rig.read(1, target) == data);

        rig.execute(&local, local.send(8));
        assert_eq!(rig.wait_for_cqe(&peer).req_id, next_recv_id);
    }
}

#[test]
fn an_unsignaled_wr_gets_a_cqe_only_if_it_fails() {
    let (mut rig, local, peer) = srd_rig("");
    rig.post_recv(&peer, 0);
    // The send of 9000 bytes fails, because it is longer than the MTU of 8928 bytes.
    for length in [8, 9000] {
        rig.post_send(
            &local,
            TxWqe {
                ctrl: TxWqe::REQUIRED,
                ..local.send(length)
            },
        );
    }
    assert_eq!(rig.wait_for_cqe(&peer).byte_len(), 8);
    assert_eq!(rig.wait_for_status(&local), CompStatus::LocalErrorBadLength);
}

#[test]
fn doorbells_work_beyond_65536_wrs() {
    const SEED: u64 = 0;
    const RAM_SIZE: usize = 1 << 20;
    // Unlike `Rig::new`, `Rig::powered_on` does not record the NICs' log, which would grow large.
    let mut rig = Rig::powered_on("", SEED, RAM_SIZE);
    for nic in NICS {
        rig.boot(nic);
    }
    let (local, peer) = rig.srd_pair();
    for req_id in (0..=u16::MAX).chain(0..100) {
        rig.post_recv(&peer, req_id);
        assert_eq!(
            rig.execute(&local, with_req_id(local.send(1), req_id)),
            CompStatus::Ok
        );
        assert_eq!(rig.wait_for_cqe(&peer).req_id, req_id);
    }
}

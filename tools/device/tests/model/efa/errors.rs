// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Each status of an EFA completion, from its natural cause. Programs see the status as
//! `vendor_err`, and a test named `err_N_*` causes the status N. The test for 18 is
//! `both_qps_must_agree_on_unsolicited_writes`, in `hardware.rs`.
//!
//! `assert_fails(rig, qp, wqe, vendor_err, reason)` posts `wqe`, and expects that status, with
//! `reason` in the NICs' log, the *trace*.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - The string that a rig is made with has settings as for `ferry run --set`.
//! - `boot(nic)` resets a NIC, and sets up its admin queue again.
//! - `expect_trace(text)` asserts that the NICs have logged `text`.
//! - `send(length)` builds a send WQE.
//! - `execute` posts a WQE, and returns the status of its CQE.
//! - `post_recv(qp, req_id)` posts a receive, whose CQE will carry `req_id`.
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `reg_mr(qp, length, access)` registers new memory.

use super::{srd_rig, with_req_id};
use ferry_abi::{Split64, admin::*, io::*};
use ferry_rig::{Rig, efa::Endpoint, gid, sub_sge};
use std::time::Duration;

/// Asserts that the next CQE of `local` has `vendor_err`, that the trace gives `reason` for it, and
/// that the QP can still send.
#[track_caller]
fn expect_error(rig: &mut Rig, local: &Endpoint, vendor_err: u8, reason: &str) {
    assert_eq!(rig.wait_for_cqe(local).status, vendor_err);
    rig.expect_trace(&format!("vendor_err {vendor_err}: {reason}"));

    // The test may have broken the old peer, so send to a new one.
    let new_peer = rig.create_endpoint(0);
    let mut local = *local;
    rig.set_destination(&mut local, &new_peer);
    rig.post_recv(&new_peer, 0);
    assert_eq!(rig.execute(&local, local.send(8)), CompStatus::Ok);
    // A PD can have only one AH for each address, and the next call of `expect_error` creates this
    // AH again.
    rig.admin(
        0,
        DestroyAh {
            ah: local.ah,
            pd: local.pd,
        },
    );
}

/// Posts `wqe`, and then does as [`expect_error`].
#[track_caller]
fn assert_fails(rig: &mut Rig, local: &Endpoint, wqe: TxWqe, vendor_err: u8, reason: &str) {
    rig.post_send(local, wqe);
    expect_error(rig, local, vendor_err, reason);
}

#[test]
fn err_1_the_error_state_flushes_old_and_new_wrs() {
    let (mut rig, local, _) = srd_rig("");
    rig.post_send(&local, with_req_id(local.send(8), 1));
    rig.post_recv(&local, 2);
    rig.set_qp_state(&local, QpState::Error);
    rig.post_send(&local, with_req_id(local.send(8), 3));
    rig.post_recv(&local, 4);
    rig.run_for_us(100_000);
    let cqes = rig.poll_cq(&local);
    assert!(
        cqes.iter()
            .all(|cqe| cqe.status == CompStatus::Flushed as u8),
        "{cqes:?}"
    );
    let mut req_ids: Vec<u16> = cqes.iter().map(|cqe| cqe.req_id).collect();
    req_ids.sort();
    assert_eq!(req_ids, [1, 2, 3, 4]);
    rig.expect_trace("the QP is in the error state");
}

#[test]
fn err_1_the_ah_is_destroyed() {
    let (mut rig, local, _) = srd_rig("");
    rig.post_send(&local, local.send(8));
    rig.admin(
        0,
        DestroyAh {
            ah: local.ah,
            pd: local.pd,
        },
    );
    expect_error(&mut rig, &local, 1, "its AH was destroyed");
}

#[test]
fn err_2_the_wqe_is_malformed() {
    let (mut rig, local, peer) = srd_rig("");
    let unequal_lengths = local.rdma_write(peer.buffer, sub_sge(local.buffer, 0, 1));
    for (wqe, reason) in [
        (TxWqe::default(), "a required flag is clear"),
        (
            TxWqe {
                reserved: 1,
                ..local.send(8)
            },
            "a reserved bit is set",
        ),
        (
            TxWqe {
                // `length` is the number of SGEs, of which a send can have 2.
                length: 3,
                ..local.send(8)
            },
            "it has too many SGEs",
        ),
        (unequal_lengths, "its local and remote buffers differ"),
    ] {
        assert_fails(
            &mut rig,
            &local,
            wqe,
            2,
            &format!("the WQE is malformed: {reason}"),
        );
    }
}

#[test]
fn err_3_the_operation_is_unsupported() {
    const UNKNOWN_OP_TYPE: u16 = 9;
    let (mut rig, local, _) = srd_rig("");
    let wqe = TxWqe {
        ctrl: TxWqe::REQUIRED | UNKNOWN_OP_TYPE,
        ..local.send(8)
    };
    assert_fails(
        &mut rig,
        &local,
        wqe,
        3,
        "the QP does not support that operation",
    );

    let (local, peer) = rig.create_pair(QpType::Ud);
    let read = local.rdma_read(peer.buffer, local.buffer);
    assert_eq!(
        rig.execute(&local, read),
        CompStatus::LocalErrorUnsupportedOp
    );
    rig.expect_trace("RDMA over UD");
}

#[test]
fn err_4_the_ah_is_missing_or_in_another_pd() {
    let (mut rig, local, _) = srd_rig("");
    let (other, _) = rig.srd_pair();
    // No AH has the number 99.
    for ah in [AhId(99), other.ah] {
        let reason = format!("AH {ah:?} does not exist in the QP's PD");
        assert_fails(
            &mut rig,
            &local,
            TxWqe {
                ah,
                ..local.send(8)
            },
            4,
            &reason,
        );
    }
}

/// Returns SGEs of 8 bytes that the NIC must not write to for `endpoint`, each with the reason that
/// the trace gives. All but the last, whose address wraps, are in the guest's memory.
fn unwritable_sges(rig: &mut Rig, endpoint: &Endpoint) -> [(Sge, &'static str); 6] {
    let in_other_pd = sub_sge(rig.create_endpoint(endpoint.nic).buffer, 0, 8);
    let deregistered = rig.reg_mr(endpoint, 8, access::ALL);
    rig.admin(
        endpoint.nic,
        DeregMr {
            lkey: deregistered.key,
        },
    );
    let read_only = rig.reg_mr(endpoint, 8, access::REMOTE_READ);
    // No MR has the key 999.
    let unknown_key = Sge {
        key: Key(999),
        ..deregistered
    };
    // The last of these 8 bytes is beyond the MR.
    let past_the_end = sub_sge(endpoint.buffer, u64::from(endpoint.buffer.length) - 7, 8);
    let wrapping = Sge {
        length: 8,
        addr: Split64::new(u64::MAX),
        ..endpoint.buffer
    };
    [
        (in_other_pd, "belongs to another PD"),
        (deregistered, "is stale"),
        (read_only, "does not allow"),
        (unknown_key, "names no memory region"),
        (past_the_end, "covers"),
        (wrapping, "covers"),
    ]
}

#[test]
fn err_5_the_lkey_is_bad() {
    let (mut rig, local, peer) = srd_rig("");
    for (sge, reason) in unwritable_sges(&mut rig, &local) {
        let read = local.rdma_read(sub_sge(peer.buffer, 0, 8), sge);
        assert_fails(
            &mut rig,
            &local,
            read,
            5,
            &format!("lkey {:?} {reason}", sge.key),
        );
    }
}

#[test]
fn err_6_the_message_is_too_long() {
    let (mut rig, local, _) = srd_rig("");
    let mut too_much_inline_data = local.send(0);
    too_much_inline_data.ctrl = TxWqe::REQUIRED | TxWqe::INLINE_MSG;
    // The limits are 32 bytes of inline data, and an MTU of 8928 bytes.
    too_much_inline_data.length = 33;
    let huge = sub_sge(local.buffer, 0, 1 << 31);
    for (wqe, reason) in [
        (local.send(8929), "8929 bytes are more than the 8928"),
        (too_much_inline_data, "33 bytes are more than the 32"),
        (local.send_sges(&[huge, huge]), "4294967296 bytes"),
        (local.rdma_write(huge, huge), "2147483648 bytes"),
    ] {
        assert_fails(&mut rig, &local, wqe, 6, reason);
    }
}

#[test]
fn err_7_the_rkey_is_bad() {
    let (mut rig, local, peer) = srd_rig("");
    rig.fill(0, local.buffer);
    let source = sub_sge(local.buffer, 0, 8);
    let targets = unwritable_sges(&mut rig, &peer);
    for (remote, reason) in targets {
        let write = local.rdma_write(remote, source);
        assert_fails(
            &mut rig,
            &local,
            write,
            7,
            &format!("rkey {:?} {reason}", remote.key),
        );
    }
    let [in_guest_memory @ .., _] = targets;
    for (remote, reason) in in_guest_memory {
        assert_eq!(rig.read(1, remote), [0; 8], "{reason}");
    }

    let write_only = rig.reg_mr(&peer, 8, access::REMOTE_WRITE);
    let reason = format!("rkey {:?} does not allow remote reads", write_only.key);
    assert_fails(
        &mut rig,
        &local,
        local.rdma_read(write_only, source),
        7,
        &reason,
    );
}

#[test]
fn err_8_the_peer_is_reset_while_a_send_waits() {
    let (mut rig, local, _) = srd_rig("");
    rig.post_send(&local, local.send(8));
    rig.run_for_us(1000);
    rig.boot(1);
    expect_error(&mut rig, &local, 8, "the peer's device was reset");
}

#[test]
fn err_9_no_qp_takes_the_message() {
    let (mut rig, local, peer) = srd_rig("");
    let send = local.send(8);
    let peer_qp = |reason| format!("the peer's QP {:?} {reason}", peer.qp.qp_num);
    assert_fails(
        &mut rig,
        &local,
        TxWqe { qkey: 1, ..send },
        9,
        &peer_qp("has another qkey"),
    );

    rig.set_qp_state(&peer, QpState::Error);
    assert_fails(&mut rig, &local, send, 9, &peer_qp("is in the error state"));

    rig.set_qp_state(&peer, QpState::Reset);
    assert_fails(
        &mut rig,
        &local,
        send,
        9,
        &peer_qp("is not ready to receive"),
    );

    // A new QP takes the old one's place in the table, but not its number.
    rig.destroy_qp(&peer);
    rig.create_endpoint(1);
    assert_fails(&mut rig, &local, send, 9, &peer_qp("does not exist"));
}

#[test]
fn err_10_comes_after_rnr_retry_retries() {
    // 7 is left out, because it means no limit.
    for rnr_retry in 0..7 {
        let (mut rig, local, _) = srd_rig("");
        let modify = ModifyQp {
            modify_mask: ModifyQp::RNR_RETRY,
            rnr_retry,
            ..local.modify_to(QpState::Rts)
        };
        rig.admin(0, modify);
        assert_fails(
            &mut rig,
            &local,
            local.send(8),
            10,
            "the peer has no receive posted",
        );
        // The peer has dropped the first try and each retry.
        assert_eq!(rig.counter(1, "rx_drops"), u64::from(rnr_retry) + 1);
    }
}

#[test]
fn by_default_a_send_waits_for_a_receive_without_limit() {
    let (mut rig, local, peer) = srd_rig("");
    rig.post_send(&local, local.send(8));
    rig.run_for_us(60_000_000);
    assert_eq!(rig.poll_cq(&local), []);
    rig.post_recv(&peer, 0);
    assert_eq!(rig.wait_for_status(&local), CompStatus::Ok);
    assert_eq!(rig.wait_for_status(&peer), CompStatus::Ok);
}

#[test]
fn err_11_the_receive_is_too_short() {
    let (mut rig, local, peer) = srd_rig("");
    rig.post_recv_sges(&peer, 0, &[sub_sge(peer.buffer, 0, 7)]);
    assert_fails(
        &mut rig,
        &local,
        local.send(8),
        11,
        "8 bytes are more than the 7 of the peer's receive",
    );
    assert_eq!(rig.wait_for_status(&peer), CompStatus::LocalErrorBadLength);
}

#[test]
fn err_12_the_receive_is_faulty() {
    const LOW_LKEY_BITS: u32 = 0xff;
    let (mut rig, local, peer) = srd_rig("");
    for (flipped_bits, receive_status) in [
        (LOW_LKEY_BITS, CompStatus::LocalErrorInvalidLkey),
        (RxDesc::LAST, CompStatus::LocalErrorQpInternalError),
    ] {
        rig.post_recv_tampered(&peer, 0, &[peer.buffer], |desc| {
            desc.lkey_ctrl ^= flipped_bits
        });
        assert_fails(
            &mut rig,
            &local,
            local.send(8),
            12,
            "the peer's receive is faulty",
        );
        assert_eq!(rig.wait_for_status(&peer), receive_status);
    }
}

#[test]
fn err_13_a_peer_that_has_answered_falls_silent() {
    let (mut rig, local, peer) = srd_rig("");
    rig.post_recv(&peer, 0);
    assert_eq!(rig.execute(&local, local.send(8)), CompStatus::Ok);
    rig.network.power_cycle(1);
    assert_fails(
        &mut rig,
        &local,
        local.send(8),
        13,
        "the peer stopped answering",
    );
    // A WR waits one second for a peer that does not answer.
    assert_eq!(rig.now(), Duration::from_secs(1));
    assert_eq!(rig.counter(0, "unresponsive_remote_events"), 1);
}

#[test]
fn err_14_lasts_until_the_peer_has_an_ah_that_points_back() {
    let (mut rig, local, mut peer) = srd_rig("");
    rig.admin(
        1,
        DestroyAh {
            ah: peer.ah,
            pd: peer.pd,
        },
    );
    let wqes = [
        local.rdma_read(peer.buffer, local.buffer),
        local.rdma_write(peer.buffer, local.buffer),
    ];
    for wqe in wqes {
        assert_fails(
            &mut rig,
            &local,
            wqe,
            14,
            "the peer has no AH that points back",
        );
    }
    rig.set_destination(&mut peer, &local);
    for wqe in wqes {
        assert_eq!(rig.execute(&local, wqe), CompStatus::Ok);
    }
}

#[test]
fn err_15_no_one_ever_answers() {
    let (mut rig, local, _) = srd_rig("check-ah-gid=off");
    // The rig has no NIC 7.
    let ah_of_no_nic = rig.admin(
        0,
        CreateAh {
            dest_addr: gid(7),
            pd: local.pd,
        },
    );
    rig.network.power_cycle(1);
    for ah in [ah_of_no_nic, local.ah] {
        assert_fails(
            &mut rig,
            &local,
            TxWqe {
                ah,
                ..local.send(8)
            },
            15,
            "the peer never answered",
        );
    }
    // Each of the two WRs has waited one second for an answer.
    assert_eq!(rig.now(), Duration::from_secs(2));
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Every `vendor_err`, from its natural cause.

use ferry_abi::{admin::*, io::*};
use ferry_rig::{End, Rig, gid, part};
use std::time::Duration;

fn start() -> (Rig, End, End) {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair();
    (rig, a, b)
}

/// Checks the next completion's `vendor_err` and words, and that the QP can still send.
#[track_caller]
fn expect(rig: &mut Rig, a: &End, code: u8, words: &str) {
    assert_eq!(rig.wait(a).status, code);
    rig.expect_trace(&format!("vendor_err {code}: {words}"));
    let (mut a, fresh) = (*a, rig.open(0, |_, _| {}));
    rig.aim(&mut a, &fresh);
    rig.receive(&fresh, 0);
    assert_eq!(rig.perform(&a, a.message(8)), CompStatus::Ok);
    rig.admin(0, DestroyAh { ah: a.ah, pd: a.pd });
}

#[track_caller]
fn fails(rig: &mut Rig, a: &End, request: TxWqe, code: u8, words: &str) {
    rig.post(a, request);
    expect(rig, a, code, words);
}

fn set_rnr_retry(rig: &mut Rig, a: &End, rnr_retry: u8) {
    rig.admin(
        0,
        ModifyQp {
            modify_mask: ModifyQp::RNR_RETRY,
            rnr_retry,
            ..a.transition(QpState::Rts)
        },
    );
}

#[test]
fn err_1_the_error_state_flushes_old_and_new_requests() {
    let (mut rig, a, _) = start();
    rig.post(
        &a,
        TxWqe {
            req_id: 1,
            ..a.message(8)
        },
    );
    rig.receive(&a, 2);
    rig.admin(0, a.transition(QpState::Error));
    rig.post(
        &a,
        TxWqe {
            req_id: 3,
            ..a.message(8)
        },
    );
    rig.receive(&a, 4);
    rig.pass(100_000);
    let mut ended: Vec<_> = rig
        .poll(&a)
        .iter()
        .map(|entry| (entry.req_id, entry.status))
        .collect();
    ended.sort();
    assert_eq!(ended, [(1, 1), (2, 1), (3, 1), (4, 1)]);
    rig.expect_trace("the QP is in the error state");
}

#[test]
fn err_1_the_ah_is_destroyed() {
    let (mut rig, a, _) = start();
    rig.post(&a, a.message(8));
    rig.admin(0, DestroyAh { ah: a.ah, pd: a.pd });
    expect(&mut rig, &a, 1, "its AH was destroyed");
}

#[test]
fn err_2_a_malformed_descriptor() {
    let (mut rig, a, b) = start();
    let uneven = a.request(SendOpType::RdmaWrite, &[b.buffer, part(a.buffer, 0, 1)]);
    for (request, words) in [
        (TxWqe::default(), "a required flag is clear"),
        (
            TxWqe {
                reserved: 1,
                ..a.message(8)
            },
            "a reserved bit is set",
        ),
        (
            TxWqe {
                length: 3,
                ..a.message(8)
            },
            "it has too many SGEs",
        ),
        (uneven, "its local and remote buffers differ"),
    ] {
        fails(
            &mut rig,
            &a,
            request,
            2,
            &format!("the WQE is malformed: {words}"),
        );
    }
}

#[test]
fn err_3_an_unsupported_operation() {
    let (mut rig, a, _) = start();
    let request = TxWqe {
        ctrl: TxWqe::REQUIRED | 9,
        ..a.message(8)
    };
    fails(
        &mut rig,
        &a,
        request,
        3,
        "the QP does not support that operation",
    );
    let (a, b) = rig.pair_with(1, |_, qp| qp.qp_type = QpType::Ud as u8);
    let read = a.request(SendOpType::RdmaRead, &[b.buffer, a.buffer]);
    assert_eq!(rig.perform(&a, read), CompStatus::LocalErrorUnsupportedOp);
    rig.expect_trace("RDMA over UD");
}

#[test]
fn err_4_an_ah_that_is_missing_or_foreign() {
    let (mut rig, a, _) = start();
    for ah in [AhId(99), rig.pair().0.ah] {
        let words = format!("AH {ah:?} does not exist in the QP's PD");
        fails(&mut rig, &a, TxWqe { ah, ..a.message(8) }, 4, &words);
    }
}

/// Buffers that the device may not write to for `end`, each with the reason.
fn bad_buffers(rig: &mut Rig, end: &End) -> [(Sge, &'static str); 6] {
    let foreign = rig.open(end.nic, |_, _| {}).buffer;
    let stale = rig.region(end, 8, access::ALL);
    rig.admin(end.nic, DeregMr { lkey: stale.key });
    let read_only = rig.region(end, 8, access::REMOTE_READ);
    [
        (part(foreign, 0, 8), "belongs to another PD"),
        (stale, "is stale"),
        (read_only, "does not allow"),
        (
            Sge {
                key: Key(999),
                ..stale
            },
            "names no memory region",
        ),
        (
            part(end.buffer, u64::from(end.buffer.length) - 7, 8),
            "covers",
        ),
        (
            Sge {
                length: 8,
                addr: ferry_abi::Split64::new(u64::MAX),
                ..end.buffer
            },
            "covers",
        ),
    ]
}

#[test]
fn err_5_a_bad_lkey() {
    let (mut rig, a, b) = start();
    for (local, words) in bad_buffers(&mut rig, &a) {
        let read = a.request(SendOpType::RdmaRead, &[part(b.buffer, 0, 8), local]);
        fails(
            &mut rig,
            &a,
            read,
            5,
            &format!("lkey {:?} {words}", local.key),
        );
    }
}

#[test]
fn err_6_too_long() {
    let (mut rig, a, _) = start();
    fails(
        &mut rig,
        &a,
        a.message(8929),
        6,
        "8929 bytes are more than the 8928",
    );
    let control = TxWqe::REQUIRED | TxWqe::INLINE_MSG;
    let inline = TxWqe {
        ctrl: control,
        length: 33,
        ..a.message(0)
    };
    fails(&mut rig, &a, inline, 6, "33 bytes are more than the 32");
    let huge = [part(a.buffer, 0, 1 << 31); 2];
    fails(
        &mut rig,
        &a,
        a.request(SendOpType::Send, &huge),
        6,
        "4294967296 bytes",
    );
    fails(
        &mut rig,
        &a,
        a.request(SendOpType::RdmaWrite, &huge),
        6,
        "2147483648 bytes",
    );
}

#[test]
fn err_7_a_bad_rkey() {
    let (mut rig, a, b) = start();
    rig.fill(&a, a.buffer);
    let local = part(a.buffer, 0, 8);
    let bad = bad_buffers(&mut rig, &b);
    for (remote, words) in bad {
        let write = a.request(SendOpType::RdmaWrite, &[remote, local]);
        fails(
            &mut rig,
            &a,
            write,
            7,
            &format!("rkey {:?} {words}", remote.key),
        );
    }
    assert!(
        bad[..5]
            .iter()
            .all(|&(buffer, _)| rig.bytes(&b, buffer) == [0; 8])
    );
    let remote = rig.region(&b, 8, access::REMOTE_WRITE);
    let words = format!("rkey {:?} does not allow remote reads", remote.key);
    fails(
        &mut rig,
        &a,
        a.request(SendOpType::RdmaRead, &[remote, local]),
        7,
        &words,
    );
}

#[test]
fn err_8_the_peer_is_reset_while_a_request_waits() {
    let (mut rig, a, _) = start();
    rig.post(&a, a.message(8));
    rig.pass(1000);
    rig.boot(1);
    expect(&mut rig, &a, 8, "the peer's device was reset");
}

#[test]
fn err_9_no_qp_takes_the_request() {
    let (mut rig, a, b) = start();
    let words = |why| format!("the peer's QP {:?} {why}", b.qp.qp_num);
    fails(
        &mut rig,
        &a,
        TxWqe {
            qkey: 1,
            ..a.message(8)
        },
        9,
        &words("has another qkey"),
    );
    rig.admin(1, b.transition(QpState::Error));
    fails(
        &mut rig,
        &a,
        a.message(8),
        9,
        &words("is in the error state"),
    );
    rig.admin(1, b.transition(QpState::Reset));
    fails(
        &mut rig,
        &a,
        a.message(8),
        9,
        &words("is not ready to receive"),
    );
    rig.admin(
        1,
        DestroyQp {
            qp_handle: b.qp.qp_handle,
        },
    );
    rig.open(1, |_, _| {});
    fails(&mut rig, &a, a.message(8), 9, &words("does not exist"));
}

#[test]
fn err_10_comes_after_as_many_retries_as_were_asked_for() {
    for retries in 0..7 {
        let (mut rig, a, _) = start();
        set_rnr_retry(&mut rig, &a, retries);
        fails(
            &mut rig,
            &a,
            a.message(8),
            10,
            "the peer has no receive posted",
        );
        assert_eq!(rig.count(1, "rx_drops"), u64::from(retries) + 1);
    }
}

#[test]
fn by_default_a_send_waits_for_its_receive_for_ever() {
    let (mut rig, a, b) = start();
    rig.post(&a, a.message(8));
    rig.pass(60_000_000);
    assert_eq!(rig.poll(&a), []);
    rig.receive(&b, 0);
    assert_eq!((rig.wait(&a).status, rig.wait(&b).status), (0, 0));
}

#[test]
fn err_11_the_receive_is_too_short() {
    let (mut rig, a, b) = start();
    rig.receive_with(&b, 0, &[part(b.buffer, 0, 7)], |_| {});
    fails(
        &mut rig,
        &a,
        a.message(8),
        11,
        "8 bytes are more than the 7 of the peer's receive",
    );
    assert_eq!(rig.wait(&b).status, CompStatus::LocalErrorBadLength as u8);
}

#[test]
fn err_12_the_receive_is_faulty() {
    let (mut rig, a, b) = start();
    for (flip, outcome) in [
        (0xff, CompStatus::LocalErrorInvalidLkey),
        (RxDesc::LAST, CompStatus::LocalErrorQpInternalError),
    ] {
        rig.receive_with(&b, 0, &[b.buffer], |descriptor| {
            descriptor.lkey_ctrl ^= flip
        });
        fails(
            &mut rig,
            &a,
            a.message(8),
            12,
            "the peer's receive is faulty",
        );
        assert_eq!(rig.wait(&b).status, outcome as u8);
    }
}

#[test]
fn err_13_a_peer_that_has_answered_falls_silent() {
    let (mut rig, a, b) = start();
    rig.receive(&b, 0);
    assert_eq!(rig.perform(&a, a.message(8)), CompStatus::Ok);
    rig.network.power_cycle(1);
    fails(&mut rig, &a, a.message(8), 13, "the peer stopped answering");
    assert_eq!(rig.now(), Duration::from_secs(1));
    assert_eq!(rig.count(0, "unresponsive_remote_events"), 1);
}

#[test]
fn err_14_lasts_until_the_target_has_an_ah_back() {
    let (mut rig, a, mut b) = start();
    rig.admin(1, DestroyAh { ah: b.ah, pd: b.pd });
    let requests = [SendOpType::RdmaRead, SendOpType::RdmaWrite]
        .map(|op| a.request(op, &[b.buffer, a.buffer]));
    for request in requests {
        fails(
            &mut rig,
            &a,
            request,
            14,
            "the peer has no AH that points back",
        );
    }
    rig.aim(&mut b, &a);
    assert_eq!(
        requests.map(|request| rig.perform(&a, request)),
        [CompStatus::Ok; 2]
    );
}

#[test]
fn err_15_no_one_ever_answers() {
    let mut rig = Rig::new("check-ah-gid=off");
    let (a, _) = rig.pair();
    let nobody = rig.admin(
        0,
        CreateAh {
            dest_addr: gid(7),
            pd: a.pd,
        },
    );
    rig.network.power_cycle(1);
    for ah in [nobody, a.ah] {
        fails(
            &mut rig,
            &a,
            TxWqe { ah, ..a.message(8) },
            15,
            "the peer never answered",
        );
    }
    assert_eq!(rig.now(), Duration::from_secs(2));
}

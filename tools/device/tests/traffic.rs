// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Sends, reads and writes that succeed.

use ferry_abi::{admin::*, io::*};
use ferry_rig::{Rig, gid, part};

fn with_immediate(request: TxWqe) -> TxWqe {
    let control = request.ctrl | TxWqe::HAS_IMM;
    TxWqe {
        ctrl: control,
        immediate_data: 0xfeed_f00d,
        ..request
    }
}

#[test]
fn a_message_is_gathered_and_scattered_on_each_transport_and_path() {
    for (transport, headroom) in [(QpType::Ud, 40), (QpType::Srd, 0)] {
        for far in 0..2 {
            let mut rig = Rig::new("");
            let (a, b) = rig.pair_with(far, |_, qp| qp.qp_type = transport as u8);
            let data = rig.fill(&a, a.buffer);
            let into = [
                part(b.buffer, 0, 30),
                part(b.buffer, 100, 70),
                part(b.buffer, 200, 9000),
            ];
            rig.receive_with(&b, 9, &into, |_| {});
            let from = [part(a.buffer, 5000, 8000), part(a.buffer, 3, 928)];
            assert_eq!(
                rig.perform(&a, a.request(SendOpType::Send, &from)),
                CompStatus::Ok
            );

            let entry = rig.wait(&b);
            assert_eq!(
                (entry.req_id, entry.status, entry.queue_type()),
                (9, 0, Some(QueueType::Recv))
            );
            assert_eq!(
                (entry.qp_num, entry.src_qp_num, entry.ah),
                (b.qp.qp_num, a.qp.qp_num, b.ah)
            );
            assert_eq!(entry.byte_len() as usize, headroom + 8928);
            assert_eq!(entry.flags & Cqe::HAS_IMM, 0);
            let mut expected = [&vec![0; headroom], &data[5000..13000], &data[3..931]].concat();
            expected.resize(9100, 0);
            assert!(into.map(|buffer| rig.bytes(&b, buffer)).concat() == expected);
        }
    }
}

#[test]
fn an_inline_message_carries_its_bytes_and_immediate_data() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair();
    rig.receive_with(
        &b,
        0,
        &[part(b.buffer, 0, 2), part(b.buffer, 3, 40)],
        |_| {},
    );
    let mut request = with_immediate(a.request(SendOpType::Send, &[]));
    request.ctrl |= TxWqe::INLINE_MSG;
    (request.length, request.data) = (5, [7; 32]);
    assert_eq!(rig.perform(&a, request), CompStatus::Ok);
    let entry = rig.wait(&b);
    assert_eq!((entry.byte_len(), entry.imm), (5, 0xfeed_f00d));
    assert_ne!(entry.flags & Cqe::HAS_IMM, 0);
    assert_eq!(rig.bytes(&b, part(b.buffer, 0, 7)), [7, 7, 0, 7, 7, 7, 0]);
}

#[test]
fn an_unknown_sender_shows_its_address_if_the_cq_asks() {
    for (flag, shown) in [(CreateCq::SET_SRC_ADDR, gid(0)), (0, [0; 16])] {
        let mut rig = Rig::new("");
        let (mut a, b) = (
            rig.open(0, |_, _| {}),
            rig.open(1, |cq, _| cq.cq_caps_2 |= flag),
        );
        rig.aim(&mut a, &b);
        rig.receive(&b, 0);
        assert_eq!(rig.perform(&a, a.message(0)), CompStatus::Ok);
        let entry = rig.wait(&b);
        assert_eq!((entry.ah, entry.extension), (AhId::UNKNOWN, shown));
    }
}

#[test]
fn a_datagram_that_no_one_takes_still_succeeds() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair_with(1, |_, qp| qp.qp_type = QpType::Ud as u8);
    assert_eq!(rig.perform(&a, a.message(8)), CompStatus::Ok);
    rig.receive(&b, 0);
    assert_eq!(
        rig.perform(
            &a,
            TxWqe {
                qkey: 1,
                ..a.message(8)
            }
        ),
        CompStatus::Ok
    );
    assert_eq!(rig.poll(&b), []);
    assert_eq!(
        (rig.count(1, "rx_drops"), rig.count(1, "qkey_violations")),
        (2, 1)
    );
}

#[test]
fn large_reads_and_writes_move_every_byte_in_bounded_runs() {
    const LENGTH: u32 = (3 << 20) + 5;
    for far in 0..2 {
        let mut rig = Rig::new("");
        let (a, b) = rig.pair_with(far, |_, _| {});
        let [source, sink, remote] = [a, a, b].map(|end| rig.region(&end, LENGTH, access::ALL));
        let data = rig.fill(&a, source);
        for (operation, local) in [
            (SendOpType::RdmaWrite, source),
            (SendOpType::RdmaRead, sink),
        ] {
            assert_eq!(
                rig.perform(&a, a.request(operation, &[remote, local])),
                CompStatus::Ok
            );
        }
        assert!(rig.bytes(&b, remote) == data && rig.bytes(&a, sink) == data);
        assert_eq!(rig.poll(&b), []);
        let counts = [
            rig.count(0, "rdma_write_bytes"),
            rig.count(far, "rdma_read_resp_bytes"),
        ];
        assert_eq!(counts, [u64::from(LENGTH); 2]);
    }
}

#[test]
fn a_write_with_immediate_data_takes_a_receive_unless_unsolicited() {
    for (flags, unsolicited) in [(0, false), (CreateQp::UNSOLICITED_WRITE_RECV, true)] {
        let mut rig = Rig::new("");
        let (a, b) = rig.pair_with(1, |_, qp| qp.flags = flags);
        let buffers = [b, a].map(|end| rig.region(&end, 300_000, access::ALL));
        let data = rig.fill(&a, buffers[1]);
        rig.receive(&b, 1);
        rig.receive(&b, 2);
        let write = with_immediate(a.request(SendOpType::RdmaWrite, &buffers));
        assert_eq!(rig.perform(&a, write), CompStatus::Ok);
        let entry = rig.wait(&b);
        assert_eq!(entry.op_type(), Some(SendOpType::RdmaWrite));
        assert_eq!((entry.byte_len(), entry.imm), (300_000, 0xfeed_f00d));
        assert_eq!(entry.flags & Cqe::UNSOLICITED != 0, unsolicited);
        assert!(rig.bytes(&b, buffers[0]) == data);
        rig.perform(&a, a.message(8));
        assert_eq!(rig.wait(&b).req_id, if unsolicited { 1 } else { 2 });
    }
}

#[test]
fn an_unsignaled_request_completes_only_if_it_fails() {
    let mut rig = Rig::new("");
    let (a, b) = rig.pair();
    rig.receive(&b, 0);
    for length in [8, 9000] {
        let request = a.message(length);
        rig.post(
            &a,
            TxWqe {
                ctrl: TxWqe::REQUIRED,
                ..request
            },
        );
    }
    assert_eq!(rig.wait(&b).byte_len(), 8);
    assert_eq!(rig.wait(&a).status, CompStatus::LocalErrorBadLength as u8);
}

#[test]
fn doorbells_count_past_their_width() {
    let mut rig = Rig::cold("", 0, 1 << 20);
    (0..2).for_each(|nic| rig.boot(nic));
    let (a, b) = rig.pair();
    for id in (0..=u16::MAX).chain(0..100) {
        rig.receive(&b, id);
        assert_eq!(
            rig.perform(
                &a,
                TxWqe {
                    req_id: id,
                    ..a.message(1)
                }
            ),
            CompStatus::Ok
        );
        assert_eq!(rig.wait(&b).req_id, id);
    }
}

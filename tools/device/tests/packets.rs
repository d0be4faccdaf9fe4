// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The packet link: its bytes, its faults, and what it makes of frames from elsewhere.

use ferry_abi::{
    admin::QpState,
    roce::{
        MULTICAST_QPN, access,
        admin::*,
        io::{AddressVector, DatagramSegment, RdmaSegment, SendWqe, WcStatus, WqeOpcode},
        queue::RingLayout,
    },
};
use ferry_device::mac_address;
use ferry_rig::{
    PAGE, Rig, gid, part,
    roce::{End, QKEY, address_of, page, request},
    wire::{self, BTH},
};

fn pair(transport: QpType) -> (Rig, End, End) {
    let mut rig = Rig::roce("packets");
    let [one, other] = rig.roce_pair(transport, 1 << 20);
    (rig, one, other)
}

fn bytes(hex: &str) -> Vec<u8> {
    let digits = hex.replace(' ', "");
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
        .collect()
}

/// Runs the model, and compares the transport's part of each frame.
#[track_caller]
fn expect(rig: &mut Rig, packets: &[String]) {
    rig.pass(10);
    let frames = rig.frames();
    let found: Vec<&[u8]> = frames.iter().map(|frame| wire::transport(frame)).collect();
    assert_eq!(
        found,
        packets.iter().map(|hex| bytes(hex)).collect::<Vec<_>>()
    );
    for frame in frames {
        let mut sealed = frame.clone();
        wire::seal(&mut sealed);
        assert_eq!(sealed, frame, "its lengths or its CRC are wrong");
    }
}

/// A base transport header, with no padding.
fn bth(opcode: u8, to: QpNumber, asks: bool, psn: u32) -> String {
    format!(
        "{opcode:02x} 40 ffff {:08x} {:08x}",
        to.0,
        (u32::from(asks) << 31) | psn
    )
}

fn aimed(operation: WqeOpcode, remote: RdmaSegment) -> SendWqe {
    let mut descriptor = request(operation, Default::default());
    descriptor.set_segment(&remote);
    descriptor
}

fn remote_of(end: &End) -> (RdmaSegment, String) {
    let (address, key) = (end.buffer.addr.get(), end.buffer.key);
    (
        RdmaSegment {
            remote_addr: address,
            rkey: key,
            ..Default::default()
        },
        format!("{address:016x} {:08x}", key.0),
    )
}

/// Flushes and atomic writes.
fn check_newer_operations(
    rig: &mut Rig,
    one: &mut End,
    (other, remote): (QpNumber, (RdmaSegment, String)),
    service: u8,
) {
    let (remote, place) = remote;
    let srq = if service == 0 {
        String::new()
    } else {
        format!("{:08x}", remote.remote_srqn.0)
    };
    let flush = RdmaSegment {
        operand: 0x123,
        placement_type: access::FLUSH_GLOBAL.into(),
        ..remote
    };
    let cases = [
        (
            WqeOpcode::Flush,
            flush,
            0x1c,
            format!("00000001 {place} 00000123"),
        ),
        (
            WqeOpcode::Flush,
            RdmaSegment {
                whole_mr: 1,
                ..flush
            },
            0x1c,
            format!("00000011 {place} 00000123"),
        ),
        (
            WqeOpcode::AtomicWrite,
            RdmaSegment {
                operand: 0x0807_0605_0403_0201,
                ..remote
            },
            0x1d,
            format!("{place} 00000008 0102030405060708"),
        ),
    ];
    for (psn, (operation, remote, opcode, headers)) in (0..).zip(cases) {
        rig.roce_send(one, aimed(operation, remote), &[]);
        let response = format!(
            "{} 1f{:06x}",
            bth(service | 0x10, one.qp, false, psn),
            psn + 1
        );
        expect(
            rig,
            &[
                format!(
                    "{} {srq} {headers}",
                    bth(service | opcode, other, true, psn)
                ),
                response,
            ],
        );
    }
    assert_eq!(rig.statuses(one, 1), [0; 3]);
    assert_eq!(
        rig.ram[1].read(remote.remote_addr, 8),
        [1, 2, 3, 4, 5, 6, 7, 8]
    );
}

#[test]
fn flushes_and_atomic_writes_have_the_layouts_bytes() {
    let (mut rig, mut one, other) = pair(QpType::Rc);
    check_newer_operations(&mut rig, &mut one, (other.qp, remote_of(&other)), 0);
}

#[test]
fn xrc_requests_name_their_srq() {
    let mut rig = Rig::roce("packets");
    let mut one = rig.roce_end(0, QpType::XrcInitiator, 4096, |_, qp| {
        qp.rq = RingLayout::default()
    });
    let other = rig.roce_end(1, QpType::Rc, 4096, |_, _| {});
    let (xrcd, memory) = (rig.admin(1, AllocXrcd {}), page(rig.ram[1].alloc(PAGE)));
    let shape = RingLayout::for_recv_queue(8, 1).unwrap();
    let srq = rig.admin(
        1,
        CreateSrq {
            memory,
            layout: shape,
            pd: other.pd,
            cqn: other.cq,
            xrcd,
            xrc: 1,
            ..Default::default()
        },
    );
    let target = rig.admin(
        1,
        CreateQp {
            xrcd,
            qp_type: QpType::XrcTarget as u8,
            ..Default::default()
        },
    );
    rig.start_qp(0, one.qp, 1, target);
    rig.start_qp(1, target, 0, one.qp);
    let (remote, place) = remote_of(&other);
    let (remote, srq) = (
        RdmaSegment {
            remote_srqn: srq,
            ..remote
        },
        format!("{:08x}", srq.0),
    );
    check_newer_operations(&mut rig, &mut one, (target, (remote, place.clone())), 0xa0);

    let (word, qp) = (part(one.buffer, 0, 8), one.qp);
    let answer = |opcode, psn: u32, rest: &str| {
        format!("{} 1f{:06x} {rest}", bth(opcode, qp, false, psn), psn + 1)
    };
    let cases = [
        (
            WqeOpcode::RdmaRead,
            0xac,
            "00000008",
            answer(0xb0, 3, "0102030405060708"),
        ),
        (
            WqeOpcode::RdmaWrite,
            0xaa,
            "00000008 0102030405060708",
            answer(0xb1, 4, ""),
        ),
        (
            WqeOpcode::FetchAdd,
            0xb4,
            "0000000000000005 0000000000000006",
            answer(0xb2, 5, "0807060504030201"),
        ),
        (
            WqeOpcode::CompareSwap,
            0xb3,
            "0000000000000005 0000000000000006",
            answer(0xb2, 6, "0807060504030206"),
        ),
    ];
    for (psn, (operation, opcode, rest, answer)) in (3..).zip(cases) {
        rig.roce_send(
            &mut one,
            aimed(
                operation,
                RdmaSegment {
                    operand: 5,
                    compare: 6,
                    ..remote
                },
            ),
            &[word],
        );
        expect(
            &mut rig,
            &[
                format!("{} {srq} {place} {rest}", bth(opcode, target, true, psn)),
                answer,
            ],
        );
    }
    // Each packet has the header. The SRQ is empty, so the answer is an RNR NAK with the QP's timer.
    let long = part(one.buffer, 1024, 2052);
    rig.roce_send(&mut one, aimed(WqeOpcode::Send, remote), &[long]);
    let packet = |opcode, psn, words| {
        format!(
            "{} {srq} {}",
            bth(opcode, target, psn == 9, psn),
            "00000000".repeat(words)
        )
    };
    let nak = format!("{} 2e000007", bth(0xb1, qp, false, 7));
    expect(
        &mut rig,
        &[
            packet(0xa0, 7, 256),
            packet(0xa1, 8, 256),
            packet(0xa2, 9, 1),
            nak,
        ],
    );
}

#[test]
fn a_datagram_has_its_key_its_source_and_padding() {
    let (mut rig, mut one, other) = pair(QpType::Ud);
    let mut send = request(WqeOpcode::Send, one.buffer);
    send.set_segment(&DatagramSegment {
        av: address_of(1),
        remote_qpn: other.qp,
        remote_qkey: QKEY,
        reserved: 0,
    });
    (send.flags, send.imm_data) = (SendWqe::WITH_IMM | SendWqe::SOLICITED, 0x1122_3344);
    rig.ram[0].write(one.buffer.addr.get(), b"x");
    let letter = part(one.buffer, 0, 1);
    rig.roce_send(&mut one, send, &[letter]);
    let (to, from) = (other.qp.0, one.qp.0);
    expect(
        &mut rig,
        &[format!(
            "65 f0 ffff {to:08x} 00000000 {QKEY:08x} {from:08x} 11223344 78000000"
        )],
    );
}

/// Seeded requests of every kind that RC has. Returns the memory of both ends.
fn exercise(rig: &mut Rig) -> [Vec<u8>; 2] {
    const SIZE: u32 = 64 << 10;
    let mut random = fastrand::Rng::with_seed(7);
    let [mut one, mut other] = rig.roce_pair(QpType::Rc, SIZE);
    let patient = QpAttr {
        attr_mask: QpAttr::STATE | QpAttr::RETRY_CNT,
        retry_cnt: 7,
        qp_state: QpState::Rts as u8,
        ..Default::default()
    };
    rig.admin(
        0,
        ModifyQp {
            qp_num: one.qp,
            attr: patient,
        },
    );
    for end in [one, other] {
        let data: Vec<u8> = (0..SIZE).map(|_| random.u8(..)).collect();
        rig.ram[end.nic].write(end.buffer.addr.get(), &data);
    }
    for _ in 0..300 {
        use WqeOpcode::*;
        let operation = [Send, RdmaWrite, RdmaRead, FetchAdd][random.usize(..4)];
        let length = if operation == FetchAdd {
            8
        } else {
            random.u32(..20_000)
        };
        let [near, far] = [one, other].map(|end| part(end.buffer, 8 * random.u64(..4096), length));
        if operation == Send {
            rig.roce_receive(&mut other, &[far]);
        }
        let remote = RdmaSegment {
            remote_addr: far.addr.get(),
            rkey: far.key,
            operand: 3,
            ..Default::default()
        };
        rig.roce_send(&mut one, aimed(operation, remote), &[near]);
        assert_eq!(rig.statuses(&mut one, 200_000), [0], "{operation:?}");
        assert_eq!(
            rig.roce_poll(&mut other).len(),
            usize::from(operation == Send)
        );
    }
    [one, other].map(|end| rig.ram[end.nic].read(end.buffer.addr.get(), SIZE as usize))
}

#[test]
fn both_links_leave_the_same_memory_and_count_the_frames_of_the_wire() {
    let [mut direct, mut packets] = ["", "packets"].map(Rig::roce);
    assert!(exercise(&mut direct) == exercise(&mut packets));
    let frames = packets.frames();
    for nic in 0..2 {
        let sent = frames
            .iter()
            .filter(|frame| frame[6..12] == mac_address(nic));
        let (count, bytes) =
            sent.fold((0, 0), |sum, frame| (sum.0 + 1, sum.1 + frame.len() as u64));
        for rig in [&direct, &packets] {
            assert_eq!(
                [rig.count(nic, "tx_frames"), rig.count(1 - nic, "rx_frames")],
                [count; 2]
            );
            assert_eq!(
                [
                    rig.count(nic, "tx_frame_bytes"),
                    rig.count(1 - nic, "rx_frame_bytes")
                ],
                [bytes; 2]
            );
        }
    }
}

#[test]
fn rc_survives_each_fault_and_a_seed_repeats_it() {
    let healthy = exercise(&mut Rig::roce("packets"));
    let signs = [
        ("loss", "sequence_naks_sent"),
        ("duplicate", "duplicate_requests"),
        ("reorder", "out_of_sequence"),
        ("corrupt", "icrc_errors"),
    ];
    for (fault, sign) in signs {
        let [first, second] = [(); 2].map(|()| {
            let mut rig = Rig::roce("packets");
            rig.inject(&format!("packet-{fault},percent=5"));
            assert!(exercise(&mut rig) == healthy, "{fault}");
            assert!(rig.count(1, sign) > 10, "{fault}");
            rig.frames()
        });
        assert!(first == second, "{fault}");
    }
}

#[test]
fn bad_frames_are_counted_and_change_nothing() {
    let (rig, _, other) = pair(QpType::Rc);
    let (_, place) = remote_of(&other);
    let good = wire::frame(
        0,
        1,
        &bytes(&format!(
            "{} {place} 00000004 01020304",
            bth(0x0a, other.qp, true, 0)
        )),
    );
    let changed = |at: usize, byte: u8| {
        let mut frame = good.clone();
        frame[at] = byte;
        wire::seal(&mut frame);
        frame
    };
    let mut flipped = good.clone();
    flipped[BTH + 28] ^= 1;
    let cases = [
        (flipped, "icrc_errors"),
        (wire::frame(0, 1, &good[BTH..BTH + 8]), "malformed_packets"),
        (wire::frame(0, 1, &good[BTH..BTH + 24]), "malformed_packets"),
        (wire::frame(0, 1, &good[BTH..BTH + 31]), "malformed_packets"),
        (changed(BTH, 0x1f), "malformed_packets"),
        (changed(BTH, 0x0c), "malformed_packets"),
        (changed(BTH + 1, 0x41), "malformed_packets"),
        (changed(BTH + 3, 0x01), "pkey_violations"),
        (changed(BTH + 5, 0x77), "rx_drops"),
        (changed(BTH, 0x2a), "rx_drops"),
        (wire::frame(5, 1, wire::transport(&good)), "rx_drops"),
    ];
    for (index, (frame, counter)) in cases.into_iter().enumerate() {
        let before = rig.count(1, counter);
        assert_eq!(rig.arrive(&frame).len(), 0, "case {index}");
        assert_eq!(rig.count(1, counter), before + 1, "case {index}");
        assert_eq!(rig.ram[1].read(other.buffer.addr.get(), 4), [0; 4]);
    }
    assert_eq!(rig.arrive(&good).len(), 1);
    assert_eq!(rig.ram[1].read(other.buffer.addr.get(), 4), [1, 2, 3, 4]);
}

#[test]
fn a_congestion_notification_is_a_good_packet_that_changes_nothing() {
    let (mut rig, mut one, other) = pair(QpType::Rc);
    // It has the BECN bit, a PSN of 0 and 16 reserved bytes.
    let packet = bytes(&format!(
        "81 00 ffff 40{:06x} 00000000 {}",
        one.qp.0,
        "00".repeat(16)
    ));
    let frame = wire::frame(5, 0, &packet);
    assert_eq!(rig.arrive(&frame).len(), 0);
    let counters = [
        "malformed_packets",
        "rx_drops",
        "rx_frames",
        "rx_frame_bytes",
    ];
    assert_eq!(
        counters.map(|name| rig.count(0, name)),
        [0, 0, 1, frame.len() as u64]
    );
    rig.arrive(&wire::frame(5, 0, &packet[..12]));
    assert_eq!(rig.count(0, "malformed_packets"), 1);
    rig.roce_send(&mut one, request(WqeOpcode::RdmaWrite, other.buffer), &[]);
    assert_eq!(rig.statuses(&mut one, 1), [0]);
}

#[test]
fn a_request_that_cannot_be_carried_out_gets_its_nak() {
    let cases = [
        // Beyond the region, less than it states, a middle with no first, and from the future.
        (0x0a, 0, (1 << 20) - 2, "00000004 01020304", "62"),
        (0x0a, 0, 0, "00000008 01020304", "61"),
        (0x07, 0, 0, "00000004", "61"),
        (0x0a, 3, 0, "00000004 01020304", "60"),
    ];
    for (opcode, psn, offset, rest, syndrome) in cases {
        let (rig, one, other) = pair(QpType::Rc);
        let (address, key) = (other.buffer.addr.get() + offset, other.buffer.key.0);
        let packet = format!(
            "{} {address:016x} {key:08x} {rest}",
            bth(opcode, other.qp, true, psn)
        );
        let answers = rig.arrive(&wire::frame(0, 1, &bytes(&packet)));
        let nak = bytes(&format!("{} {syndrome}000000", bth(0x11, one.qp, false, 0)));
        assert_eq!(
            answers
                .iter()
                .map(|frame| wire::transport(frame))
                .collect::<Vec<_>>(),
            [nak]
        );
        assert_eq!(rig.ram[1].read(address, 2), [0; 2]);
    }
}

#[test]
fn a_vlan_has_its_tag_and_is_kept_from_others() {
    for link in ["", "packets"] {
        for (far, status) in [
            (5, 0),
            (6, WcStatus::RetryExcErr as u8),
            (0, WcStatus::RetryExcErr as u8),
        ] {
            let mut rig = Rig::roce(link);
            for (nic, vlan) in [(0, 5), (1, far)] {
                rig.admin(
                    nic,
                    SetGid {
                        gid: gid(nic),
                        index: 0,
                        mac: mac_address(nic),
                        vlan_id: vlan,
                    },
                );
            }
            let [mut one, other] = rig.roce_pair(QpType::Rc, 4096);
            rig.roce_send(&mut one, request(WqeOpcode::RdmaWrite, other.buffer), &[]);
            assert_eq!(rig.statuses(&mut one, 100_000), [status], "{link} {far}");
            let tags: Vec<_> = rig
                .frames()
                .iter()
                .map(|frame| frame[12..18].to_vec())
                .collect();
            assert!(link.is_empty() || !tags.is_empty());
            assert!(tags.iter().all(|tag| *tag == bytes("8100 0005 86dd")));
        }
    }
}

#[test]
fn a_multicast_leaves_even_if_its_group_is_among_the_senders_gids() {
    let ((mut rig, mut one, mut other), group) = (pair(QpType::Ud), [0xff; 16]);
    rig.admin(
        0,
        SetGid {
            gid: group,
            index: 1,
            mac: mac_address(0),
            vlan_id: 0,
        },
    );
    rig.admin(
        1,
        AttachMcast {
            gid: group,
            qp_num: other.qp,
        },
    );
    let (mut send, room) = (request(WqeOpcode::Send, one.buffer), other.buffer);
    let address = AddressVector {
        dgid: group,
        dmac: [0x33; 6],
        ..address_of(1)
    };
    send.set_segment(&DatagramSegment {
        av: address,
        remote_qpn: QpNumber(MULTICAST_QPN),
        remote_qkey: QKEY,
        reserved: 0,
    });
    rig.roce_receive(&mut other, &[room]);
    rig.roce_send(&mut one, send, &[]);
    assert_eq!(rig.statuses(&mut other, 10), [0]);
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The exact bytes of the kinds of packet that no test against another RoCE implementation covers,
//! and of a datagram's GRH.
//!
//! The RoCE device has two *links*. The *packet link* (the setting `packets`) carries real RoCE v2
//! frames through an emulated Ethernet switch. The *direct link* (the default) hands data straight
//! from one NIC to the other.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `statuses_after_us(qp, micros)` lets `micros` microseconds pass, and polls the QP's CQ.
//! - `roce_endpoint(nic, qp_type, buffer_size)` creates one QP.
//! - `bth(opcode, dest_qp_num, psn)` and `bth_with_ack_req` give a BTH in hexadecimal.

use super::{address_and_rkey, bth, bth_with_ack_req, connected, from_hex, opcode};
use ferry_abi::roce::{
    access,
    admin::{AllocXrcd, CreateQp, CreateSrq, QpNumber, QpType, SetGid, SrqNumber},
    io::{AddressVector, Cqe, GRH_SIZE, RdmaSegment, SendWqe, Sge, WcStatus, WqeOpcode},
    queue::RingLayout,
};
use ferry_rig::{
    NICS, PAGE_SIZE, Rig,
    roce::{
        Endpoint, QKEY, av_of, datagram_wqe, default_gid_entry, rdma_segment, single_page, wqe_with,
    },
    sub_sge, wire,
};
use std::net::Ipv4Addr;

/// Runs the model. Asserts that the transport parts of the frames on the Ethernet are `expected`,
/// in hexadecimal, and that each frame has the right lengths and the right CRC.
#[track_caller]
fn expect_packets(rig: &mut Rig, expected: &[String]) {
    rig.run_for_us(10);
    let frames = rig.take_frames();
    let packets: Vec<&[u8]> = frames
        .iter()
        .map(|frame| wire::transport_part(frame))
        .collect();
    let expected: Vec<Vec<u8>> = expected.iter().map(|hex| from_hex(hex)).collect();
    assert_eq!(packets, expected);
    for frame in frames {
        let mut fixed = frame.clone();
        wire::fix_lengths_and_icrc(&mut fixed);
        assert_eq!(fixed, frame, "its lengths or its CRC are wrong");
    }
}

/// A requester on NIC 0, and what its requests name on NIC 1.
struct Connection {
    local: Endpoint,
    responder: QpNumber,
    remote: Sge,
    /// The SRQ of an XRC connection. An RC connection has none.
    srqn: Option<SrqNumber>,
    next_psn: u32,
}

impl Connection {
    fn service(&self) -> u8 {
        if self.srqn.is_some() {
            opcode::XRC
        } else {
            opcode::RC
        }
    }

    /// Returns the XRCETH in hexadecimal, or nothing for RC.
    fn xrceth(&self) -> String {
        self.srqn
            .map_or(String::new(), |srqn| format!("{:08x}", srqn.0))
    }

    fn segment(&self) -> RdmaSegment {
        RdmaSegment {
            remote_srqn: self.srqn.unwrap_or_default(),
            ..rdma_segment(self.remote)
        }
    }

    /// Asserts that the WR which has just been posted makes one request and gets one response. Each
    /// of the two packets is given as its opcode, and the bytes behind its BTH and any XRCETH or
    /// AETH.
    #[track_caller]
    fn expect_exchange(&mut self, rig: &mut Rig, request: (u8, &str), response: (u8, &str)) {
        let psn = self.next_psn;
        self.next_psn += 1;
        let (request_opcode, request_bytes) = request;
        let (response_opcode, response_bytes) = response;
        let request_bth = bth_with_ack_req(self.service() | request_opcode, self.responder, psn);
        let response_bth = bth(self.service() | response_opcode, self.local.qp_num, psn);
        // The syndrome 0x1f is an ACK without credits. Every message so far was one packet, so the
        // MSN follows the PSN.
        let aeth = format!("1f{:06x}", psn + 1);
        let request = format!("{request_bth} {} {request_bytes}", self.xrceth());
        expect_packets(
            rig,
            &[request, format!("{response_bth} {aeth} {response_bytes}")],
        );
    }

    /// Checks the packets of two flushes, and of an atomic write of the bytes 1 to 8.
    fn check_flushes_and_atomic_write(&mut self, rig: &mut Rig) {
        let remote = address_and_rkey(self.remote);
        let empty_response = (opcode::READ_RESPONSE_ONLY, "");
        // The FETH has the placement type 1 (global visibility), and 0x10 for a whole MR. A flush's
        // operand is the length of its range.
        for (whole_mr, feth) in [(0, "00000001"), (1, "00000011")] {
            let flush = RdmaSegment {
                operand: 0x123,
                placement_type: access::FLUSH_GLOBAL.into(),
                whole_mr,
                ..self.segment()
            };
            rig.roce_post_send(&mut self.local, wqe_with(WqeOpcode::Flush, &flush), &[]);
            let headers = format!("{feth} {remote} 00000123");
            self.expect_exchange(rig, (opcode::FLUSH, &headers), empty_response);
        }
        let write = RdmaSegment {
            operand: 0x0807_0605_0403_0201,
            ..self.segment()
        };
        rig.roce_post_send(
            &mut self.local,
            wqe_with(WqeOpcode::AtomicWrite, &write),
            &[],
        );
        let reth_and_payload = format!("{remote} 00000008 0102030405060708");
        self.expect_exchange(
            rig,
            (opcode::ATOMIC_WRITE, &reth_and_payload),
            empty_response,
        );

        assert_eq!(
            rig.statuses_after_us(&mut self.local, 1),
            [WcStatus::Success; 3]
        );
        assert_eq!(
            rig.read(1, sub_sge(self.remote, 0, 8)),
            [1, 2, 3, 4, 5, 6, 7, 8]
        );
    }
}

#[test]
fn flushes_and_atomic_writes_have_the_right_bytes() {
    let (mut rig, local, peer) = connected("packets", QpType::Rc);
    let mut connection = Connection {
        local,
        responder: peer.qp_num,
        remote: peer.buffer,
        srqn: None,
        next_psn: 0,
    };
    connection.check_flushes_and_atomic_write(&mut rig);
}

/// Connects an XRC initiator on NIC 0 to an XRC target on NIC 1, whose SRQ is empty.
fn xrc_connection(rig: &mut Rig) -> Connection {
    let local = rig.roce_endpoint_with(0, QpType::XrcInitiator, 4096, |_, qp| {
        qp.rq = RingLayout::default()
    });
    // This endpoint only lends its PD, its CQ and its buffer to the SRQ.
    let peer = rig.roce_endpoint(1, QpType::Rc, 4096);
    let xrcd = rig.admin(1, AllocXrcd {});
    let max_wr = 8;
    let max_sge = 1;
    let create_srq = CreateSrq {
        memory: single_page(rig.ram[1].alloc(PAGE_SIZE)),
        layout: RingLayout::for_recv_queue(max_wr, max_sge).unwrap(),
        pd: peer.pd,
        cqn: peer.cqn,
        xrcd,
        xrc: 1,
        ..Default::default()
    };
    let srqn = rig.admin(1, create_srq);
    let create_target = CreateQp {
        xrcd,
        qp_type: QpType::XrcTarget as u8,
        ..Default::default()
    };
    let responder = rig.admin(1, create_target);
    rig.connect_qp(0, local.qp_num, 1, responder);
    rig.connect_qp(1, responder, 0, local.qp_num);
    Connection {
        local,
        responder,
        remote: peer.buffer,
        srqn: Some(srqn),
        next_psn: 0,
    }
}

#[test]
fn every_xrc_request_packet_names_its_srq() {
    use opcode::*;
    let mut rig = Rig::roce("packets");
    let mut connection = xrc_connection(&mut rig);
    connection.check_flushes_and_atomic_write(&mut rig);

    // The remote word is read, written back, increased by 5, and compared with 6 in vain.
    let word = sub_sge(connection.local.buffer, 0, 8);
    let segment = RdmaSegment {
        operand: 5,
        compare: 6,
        ..connection.segment()
    };
    let remote = address_and_rkey(connection.remote);
    let operands = "0000000000000005 0000000000000006";
    for (operation, request_opcode, behind_rkey, response) in [
        (
            WqeOpcode::RdmaRead,
            READ_REQUEST,
            "00000008",
            (READ_RESPONSE_ONLY, "0102030405060708"),
        ),
        (
            WqeOpcode::RdmaWrite,
            WRITE_ONLY,
            "00000008 0102030405060708",
            (ACKNOWLEDGE, ""),
        ),
        (
            WqeOpcode::FetchAdd,
            FETCH_ADD,
            operands,
            (ATOMIC_ACKNOWLEDGE, "0807060504030201"),
        ),
        (
            WqeOpcode::CompareSwap,
            COMPARE_SWAP,
            operands,
            (ATOMIC_ACKNOWLEDGE, "0807060504030206"),
        ),
    ] {
        rig.roce_post_send(
            &mut connection.local,
            wqe_with(operation, &segment),
            &[word],
        );
        connection.expect_exchange(
            &mut rig,
            (request_opcode, &format!("{remote} {behind_rkey}")),
            response,
        );
    }

    // A send of two MTUs of 1024 bytes, and 4 bytes more. The seven requests so far have used the
    // PSNs 0 to 6. The SRQ is empty, so the send gets an RNR NAK with the timer 14, which is the
    // syndrome 0x2e, and with the MSN 7.
    let zeros = sub_sge(connection.local.buffer, 1024, 2052);
    let send = wqe_with(WqeOpcode::Send, &connection.segment());
    rig.roce_post_send(&mut connection.local, send, &[zeros]);
    let responder = connection.responder;
    let packet =
        |bth: String, length| format!("{bth} {} {}", connection.xrceth(), "00".repeat(length));
    let packets = [
        packet(bth(XRC | SEND_FIRST, responder, 7), 1024),
        packet(bth(XRC | SEND_MIDDLE, responder, 8), 1024),
        packet(bth_with_ack_req(XRC | SEND_LAST, responder, 9), 4),
        format!(
            "{} 2e000007",
            bth(XRC | ACKNOWLEDGE, connection.local.qp_num, 7)
        ),
    ];
    expect_packets(&mut rig, &packets);
}

#[test]
fn a_datagram_has_its_qkey_its_source_qp_and_padding() {
    let (mut rig, mut local, peer) = connected("packets", QpType::Ud);
    let mut send = datagram_wqe(av_of(1), peer.qp_num);
    send.flags = SendWqe::WITH_IMM | SendWqe::SOLICITED;
    send.imm_data = 0x1122_3344;
    let payload = sub_sge(local.buffer, 0, 1);
    rig.write(0, payload, b"x");
    rig.roce_post_send(&mut local, send, &[payload]);
    // 0x65 is UD's send with immediate data. 0xf0 is the solicited bit, the MigReq bit and a pad
    // count of 3.
    let bth = format!("65 f0 ffff {:08x} 00000000", peer.qp_num.0);
    let deth = format!("{QKEY:08x} {:08x}", local.qp_num.0);
    // The DETH is followed by the immediate data, and by "x" (0x78) with its padding.
    expect_packets(&mut rig, &[format!("{bth} {deth} 11223344 78000000")]);
}

#[test]
fn on_the_direct_link_a_datagram_has_the_ip_header_that_it_would_have_on_a_wire() {
    const PHASE_BIT: u8 = 1;
    let ipv4_gid = |nic: usize| {
        Ipv4Addr::new(192, 0, 2, nic as u8 + 1)
            .to_ipv6_mapped()
            .octets()
    };
    let (mut rig, mut local, mut peer) = connected("", QpType::Ud);
    for nic in NICS {
        rig.admin(
            nic,
            SetGid {
                gid: ipv4_gid(nic),
                index: 1,
                ..default_gid_entry(nic)
            },
        );
    }
    let av = AddressVector {
        dgid: ipv4_gid(1),
        sgid_index: 1,
        sl_tclass_flowlabel: AddressVector::TRAFFIC_CLASS.put(0x28u8),
        ..av_of(1)
    };
    let payload = sub_sge(local.buffer, 0, 5);
    let target = peer.buffer;
    rig.roce_post_recv(&mut peer, &[target]);
    rig.roce_post_send(&mut local, datagram_wqe(av, peer.qp_num), &[payload]);
    rig.run_for_us(1);

    // IPv4 (0x45), the traffic class 0x28, a length of 60, "don't fragment", a TTL of 64, UDP, the
    // checksum and the two addresses.
    let ip_header = from_hex("45 28 003c 0000 4000 40 11 b685 c0000201 c0000202");
    // An IPv4 header is the second half of the GRH's 40 bytes.
    assert_eq!(rig.read(1, sub_sge(target, 20, 20)), ip_header);
    let [cqe] = rig.roce_poll_cq(&mut peer)[..] else {
        panic!("the receive has not had one CQE")
    };
    assert_eq!(cqe.byte_len, GRH_SIZE as u32 + 5);
    assert_eq!(cqe.src_qp, local.qp_num);
    assert_eq!(cqe.flags, PHASE_BIT | Cqe::GRH | Cqe::IPV4);
}

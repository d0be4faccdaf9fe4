// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a NIC does with frames from another machine that it cannot execute.
//!
//! The setting `packets` makes the NICs exchange real RoCE v2 frames. `receive_from_uplink(frame)`
//! delivers a frame, and returns the frames that answer it.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `statuses_after_us(qp, micros)` lets `micros` microseconds pass, and polls the QP's CQ.
//! - `build_frame(source_nic, destination_nic, bytes)` wraps a packet in a frame.
//! - `bth(opcode, dest_qp_num, psn)` and `bth_with_ack_req` give a BTH in hexadecimal.

use super::{BUFFER_SIZE, address_and_rkey, bth, bth_with_ack_req, connected, from_hex, opcode};
use ferry_abi::roce::{
    admin::QpType,
    io::{WcStatus, WqeOpcode},
};
use ferry_rig::{
    roce::wqe,
    sub_sge,
    wire::{self, BTH, BTH_SIZE},
};

/// The index of a NIC that the rig does not have, for the addresses of a stranger.
const STRANGER: usize = 5;
const RETH_SIZE: usize = 16;

#[test]
fn a_bad_frame_is_counted_and_changes_nothing() {
    const HEADERS_SIZE: usize = BTH_SIZE + RETH_SIZE;
    let (rig, _, peer) = connected("packets", QpType::Rc);
    let target = sub_sge(peer.buffer, 0, 4);
    let bth = bth_with_ack_req(opcode::WRITE_ONLY, peer.qp_num, 0);
    // An RDMA write: the BTH, a RETH that ends with the length 4, and four bytes of payload.
    let write = from_hex(&format!(
        "{bth} {} 00000004 01020304",
        address_and_rkey(target)
    ));
    let valid_frame = wire::build_frame(0, 1, &write);
    let truncated = |length: usize| wire::build_frame(0, 1, &write[..length]);
    let with_bth_byte = |offset: usize, byte: u8| {
        let mut packet = write.clone();
        packet[offset] = byte;
        wire::build_frame(0, 1, &packet)
    };
    let mut corrupted = valid_frame.clone();
    corrupted[BTH + HEADERS_SIZE] ^= 1;

    // In the BTH, byte 0 is the opcode, byte 1 ends with the version, bytes 2 and 3 are the P_Key,
    // and bytes 5 to 7 are the destination QP.
    for (case, frame, counter) in [
        ("a flipped bit", corrupted, "icrc_errors"),
        ("a short BTH", truncated(BTH_SIZE - 4), "malformed_packets"),
        (
            "a short RETH",
            truncated(HEADERS_SIZE - 4),
            "malformed_packets",
        ),
        (
            "no padding",
            truncated(HEADERS_SIZE + 3),
            "malformed_packets",
        ),
        (
            "a reserved opcode",
            with_bth_byte(0, opcode::RESERVED),
            "malformed_packets",
        ),
        (
            "a read with a payload",
            with_bth_byte(0, opcode::READ_REQUEST),
            "malformed_packets",
        ),
        (
            "transport version 1",
            with_bth_byte(1, 0x41),
            "malformed_packets",
        ),
        ("another P_Key", with_bth_byte(3, 0x01), "pkey_violations"),
        ("another QP", with_bth_byte(5, 0x77), "rx_drops"),
        (
            "UC",
            with_bth_byte(0, opcode::UC | opcode::WRITE_ONLY),
            "rx_drops",
        ),
        (
            "another sender",
            wire::build_frame(STRANGER, 1, &write),
            "rx_drops",
        ),
    ] {
        let count_before = rig.counter(1, counter);
        assert_eq!(rig.receive_from_uplink(&frame).len(), 0, "{case}");
        assert_eq!(rig.counter(1, counter), count_before + 1, "{case}");
        assert_eq!(rig.read(1, target), [0; 4], "{case}");
    }
    // The unchanged frame is executed, and gets an ACK.
    assert_eq!(rig.receive_from_uplink(&valid_frame).len(), 1);
    assert_eq!(rig.read(1, target), [1, 2, 3, 4]);
}

#[test]
fn a_congestion_notification_is_a_valid_packet_that_changes_nothing() {
    let (mut rig, mut local, peer) = connected("packets", QpType::Rc);
    // A congestion notification has the opcode 0x81, the BECN bit (0x40), a PSN of 0, and 16
    // reserved bytes.
    let packet = from_hex(&format!(
        "81 00 ffff 40{:06x} 00000000 {}",
        local.qp_num.0,
        "00".repeat(16)
    ));
    let frame = wire::build_frame(STRANGER, 0, &packet);
    assert_eq!(rig.receive_from_uplink(&frame).len(), 0);
    assert_eq!(rig.counter(0, "malformed_packets"), 0);
    assert_eq!(rig.counter(0, "rx_drops"), 0);
    assert_eq!(rig.counter(0, "rx_frames"), 1);
    assert_eq!(rig.counter(0, "rx_frame_bytes"), frame.len() as u64);

    rig.receive_from_uplink(&wire::build_frame(STRANGER, 0, &packet[..BTH_SIZE]));
    assert_eq!(rig.counter(0, "malformed_packets"), 1);
    rig.roce_post_send(&mut local, wqe(WqeOpcode::RdmaWrite, peer.buffer), &[]);
    assert_eq!(rig.statuses_after_us(&mut local, 1), [WcStatus::Success]);
}

#[test]
fn a_request_that_cannot_be_executed_gets_its_nak() {
    use opcode::{ACKNOWLEDGE, WRITE_MIDDLE, WRITE_ONLY};
    const PSN_SEQUENCE_ERROR: u8 = 0x60;
    const INVALID_REQUEST: u8 = 0x61;
    const REMOTE_ACCESS_ERROR: u8 = 0x62;
    let near_the_end = u64::from(BUFFER_SIZE) - 2;
    // `offset` is the target's offset in the MR. `behind_rkey` is the RETH's length and the
    // payload. `syndrome` is that of the NAK's AETH. The responder expects the PSN 0.
    for (request_opcode, psn, offset, behind_rkey, syndrome) in [
        // The write ends beyond the MR.
        (
            WRITE_ONLY,
            0,
            near_the_end,
            "00000004 01020304",
            REMOTE_ACCESS_ERROR,
        ),
        // The payload is shorter than the RETH states.
        (WRITE_ONLY, 0, 0, "00000008 01020304", INVALID_REQUEST),
        // A middle packet comes without a first.
        (WRITE_MIDDLE, 0, 0, "00000004", INVALID_REQUEST),
        // Three packets are missing.
        (WRITE_ONLY, 3, 0, "00000004 01020304", PSN_SEQUENCE_ERROR),
    ] {
        let (rig, local, peer) = connected("packets", QpType::Rc);
        let target = sub_sge(peer.buffer, offset, 2);
        let request_bth = bth_with_ack_req(request_opcode, peer.qp_num, psn);
        let request = format!("{request_bth} {} {behind_rkey}", address_and_rkey(target));
        let answers = rig.receive_from_uplink(&wire::build_frame(0, 1, &from_hex(&request)));

        let nak = format!("{} {syndrome:02x}000000", bth(ACKNOWLEDGE, local.qp_num, 0));
        assert_eq!(answers.len(), 1);
        assert_eq!(wire::transport_part(&answers[0]), from_hex(&nak));
        assert_eq!(rig.read(1, target), [0; 2]);
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The direct link and the packet link give the same results, also when packets suffer faults.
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
//! - `inject(fault)` takes a fault as for `ferry run --fault`.

use ferry_abi::{
    admin::QpState,
    roce::{
        admin::{QpAttr, QpType},
        io::{RdmaSegment, WcStatus, WqeOpcode},
    },
};
use ferry_device::mac_address;
use ferry_rig::{
    NICS, Rig,
    roce::{rdma_segment, wqe_with},
    sub_sge,
    wire::SOURCE_MAC,
};

/// Runs a fixed series of random requests on an RC connection. Returns both buffers' contents.
fn run_workload(rig: &mut Rig) -> [Vec<u8>; 2] {
    use WqeOpcode::{FetchAdd, RdmaRead, RdmaWrite, Send};
    const BUFFER_SIZE: u32 = 64 << 10;
    let mut rng = fastrand::Rng::with_seed(7);
    let [mut local, mut peer] = rig.roce_pair(QpType::Rc, BUFFER_SIZE);
    let many_retries = QpAttr {
        attr_mask: QpAttr::STATE | QpAttr::RETRY_CNT,
        retry_cnt: 7,
        qp_state: QpState::Rts as u8,
        ..Default::default()
    };
    rig.roce_modify_qp(&local, many_retries);
    for endpoint in [local, peer] {
        let data: Vec<u8> = (0..BUFFER_SIZE).map(|_| rng.u8(..)).collect();
        rig.write(endpoint.nic, endpoint.buffer, &data);
    }
    for _ in 0..300 {
        let opcode = [Send, RdmaWrite, RdmaRead, FetchAdd][rng.usize(..4)];
        let length = if opcode == FetchAdd {
            8
        } else {
            rng.u32(..20_000)
        };
        // The offsets are multiples of 8, as an atomic operation needs.
        let local_sge = sub_sge(local.buffer, 8 * rng.u64(..4096), length);
        let remote = sub_sge(peer.buffer, 8 * rng.u64(..4096), length);
        if opcode == Send {
            rig.roce_post_recv(&mut peer, &[remote]);
        }
        let segment = RdmaSegment {
            operand: 3,
            ..rdma_segment(remote)
        };
        rig.roce_post_send(&mut local, wqe_with(opcode, &segment), &[local_sge]);
        assert_eq!(
            rig.statuses_after_us(&mut local, 200_000),
            [WcStatus::Success],
            "{opcode:?}"
        );
        assert_eq!(
            rig.roce_poll_cq(&mut peer).len(),
            usize::from(opcode == Send)
        );
    }
    [rig.read(0, local.buffer), rig.read(1, peer.buffer)]
}

#[test]
fn both_links_leave_the_same_memory_and_count_the_frames_of_the_wire() {
    let mut direct_rig = Rig::roce("");
    let mut packet_rig = Rig::roce("packets");
    assert!(run_workload(&mut direct_rig) == run_workload(&mut packet_rig));
    let frames = packet_rig.take_frames();
    for sender in NICS {
        let receiver = 1 - sender;
        let sent: Vec<_> = frames
            .iter()
            .filter(|frame| frame[SOURCE_MAC] == mac_address(sender))
            .collect();
        let frame_count = sent.len() as u64;
        let byte_count: u64 = sent.iter().map(|frame| frame.len() as u64).sum();
        for rig in [&direct_rig, &packet_rig] {
            assert_eq!(rig.counter(sender, "tx_frames"), frame_count);
            assert_eq!(rig.counter(receiver, "rx_frames"), frame_count);
            assert_eq!(rig.counter(sender, "tx_frame_bytes"), byte_count);
            assert_eq!(rig.counter(receiver, "rx_frame_bytes"), byte_count);
        }
    }
}

#[test]
fn rc_survives_each_packet_fault_and_a_seed_repeats_its_frames() {
    let expected_memory = run_workload(&mut Rig::roce("packets"));
    // Each fault, with the counter that shows that it has happened.
    for (fault, counter) in [
        ("packet-loss", "sequence_naks_sent"),
        ("packet-duplicate", "duplicate_requests"),
        ("packet-reorder", "out_of_sequence"),
        ("packet-corrupt", "icrc_errors"),
    ] {
        let frames_of_a_run = || {
            let mut rig = Rig::roce("packets");
            rig.inject(&format!("{fault},percent=5"));
            assert!(run_workload(&mut rig) == expected_memory, "{fault}");
            // An arbitrary lower bound, which shows that the fault was not a rare one.
            assert!(rig.counter(1, counter) > 10, "{fault}");
            rig.take_frames()
        };
        let first_run = frames_of_a_run();
        let second_run = frames_of_a_run();
        assert!(first_run == second_run, "{fault}");
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Requests that follow an RDMA read: when they may overtake it, and when they must not execute.
//!
//! The RoCE device has two *links*. The *packet link* (the setting `packets`) carries real RoCE v2
//! frames through an emulated Ethernet switch. The *direct link* (the default) hands data straight
//! from one NIC to the other.
//!
//! By default the device treats every WR but an RDMA read as if it had the fence flag. With the
//! setting `always-fence=off`, a request without the flag is sent while earlier reads are
//! outstanding.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`. `local` is a QP on NIC 0 with its
//! CQ and buffer, and `peer` is the QP that it sends to. Lengths, IDs and waiting times are
//! arbitrary unless a name or a comment explains them.
//!
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `statuses_after_us(qp, micros)` lets `micros` microseconds pass, and polls the QP's CQ.

use super::{
    LINKS, connected, expect_page_fault, fail_page_fault, map_pages, post_small_write,
    resolve_page_fault,
};
use ferry_abi::{
    Split64,
    admin::Key,
    roce::{
        access,
        admin::{QpAttr, QpType},
        io::{RdmaSegment, SendWqe, Sge, WcStatus, WqeOpcode},
    },
};
use ferry_rig::{
    PAGE_SIZE, PageAccess, Rig,
    roce::{ALL_ACCESS, Endpoint, rdma_segment, wqe, wqe_with},
    sub_sge,
};

#[test]
fn a_write_overtakes_a_read_only_without_a_fence() {
    for (settings, fence_flag, should_overtake) in [
        ("", 0, false),
        ("always-fence=off", SendWqe::FENCE, false),
        ("always-fence=off", 0, true),
    ] {
        let (mut rig, mut local, peer) = connected(settings, QpType::Rc);
        let read_target = sub_sge(local.buffer, 0, 8);
        let write_source = sub_sge(local.buffer, 8, 8);
        rig.write(0, write_source, b"too soon");
        let mut write = wqe(WqeOpcode::RdmaWrite, peer.buffer);
        write.flags |= fence_flag;
        rig.roce_post_send(
            &mut local,
            wqe(WqeOpcode::RdmaRead, peer.buffer),
            &[read_target],
        );
        rig.roce_post_send(&mut local, write, &[write_source]);
        assert_eq!(rig.statuses_after_us(&mut local, 1), [WcStatus::Success; 2]);
        assert_eq!(rig.read(0, read_target) == b"too soon", should_overtake);
    }
}

/// The ways to make a responder refuse an RDMA read.
#[derive(Clone, Copy, Debug)]
enum BadRead {
    WrongRkey,
    BeyondTheMr,
    QpForbidsReads,
    DmaFault,
    FailedPageFault,
}

impl BadRead {
    const ALL: [Self; 5] = [
        Self::WrongRkey,
        Self::BeyondTheMr,
        Self::QpForbidsReads,
        Self::DmaFault,
        Self::FailedPageFault,
    ];

    /// Sets up the responder `peer`, and returns the range to read.
    fn prepare(self, rig: &mut Rig, peer: &Endpoint) -> Sge {
        let mut remote = rig.roce_reg_mr(1, peer.pd, 2 * PAGE_SIZE as u32, ALL_ACCESS);
        match self {
            Self::WrongRkey => remote.key = Key(remote.key.0 ^ 1),
            Self::BeyondTheMr => remote = sub_sge(remote, 1, remote.length),
            Self::QpForbidsReads => {
                let attr = QpAttr {
                    attr_mask: QpAttr::ACCESS_FLAGS,
                    qp_access_flags: access::REMOTE & !access::REMOTE_READ,
                    ..Default::default()
                };
                rig.roce_modify_qp(peer, attr);
            }
            Self::DmaFault => {
                rig.restrict_page(1, remote.addr.get() + PAGE_SIZE, PageAccess::Unmapped)
            }
            Self::FailedPageFault => remote.key = rig.reg_implicit_odp_mr(peer),
        }
        remote
    }

    fn expected_status(self) -> WcStatus {
        match self {
            Self::WrongRkey | Self::BeyondTheMr | Self::FailedPageFault => WcStatus::RemAccessErr,
            Self::QpForbidsReads => WcStatus::RemInvReqErr,
            Self::DmaFault => WcStatus::RemOpErr,
        }
    }
}

/// Returns a connection on which any request can be sent while an RDMA read is outstanding. The
/// first 8 bytes of the requester's buffer have the value 1.
fn unfenced_connection(link: &str) -> (Rig, Endpoint, Endpoint) {
    let (mut rig, local, peer) = connected(&format!("always-fence=off {link}"), QpType::Rc);
    let two_reads = QpAttr {
        attr_mask: QpAttr::MAX_RD_ATOMIC | QpAttr::MAX_DEST_RD_ATOMIC,
        max_rd_atomic: 2,
        max_dest_rd_atomic: 2,
        ..Default::default()
    };
    rig.roce_modify_qp(&local, two_reads);
    rig.roce_modify_qp(&peer, two_reads);
    rig.write(0, local.buffer, &[1; 8]);
    (rig, local, peer)
}

/// Posts an RDMA read of `remote` into the second page of `local`'s buffer, and returns the SGE.
fn post_read(rig: &mut Rig, local: &mut Endpoint, remote: Sge) -> Sge {
    let target = sub_sge(local.buffer, PAGE_SIZE, remote.length);
    rig.roce_post_send(local, wqe(WqeOpcode::RdmaRead, remote), &[target]);
    target
}

/// Asserts that a request with `opcode` changes nothing if it follows `bad_read`.
fn check_request_behind(bad_read: BadRead, opcode: WqeOpcode, link: &str) {
    let (mut rig, mut local, mut peer) = unfenced_connection(link);
    let source = [sub_sge(local.buffer, 0, 8)];
    let target = sub_sge(peer.buffer, 0, 8);
    let unreadable = bad_read.prepare(&mut rig, &peer);
    rig.roce_post_recv(&mut peer, &[target]);
    post_read(&mut rig, &mut local, unreadable);
    let segment = RdmaSegment {
        operand: 1,
        ..rdma_segment(target)
    };
    let sg_list: &[Sge] = if opcode == WqeOpcode::AtomicWrite {
        &[]
    } else {
        &source
    };
    rig.roce_post_send(&mut local, wqe_with(opcode, &segment), sg_list);
    rig.run_for_us(1);
    for fault in rig.take_page_faults(1) {
        fail_page_fault(&mut rig, fault);
    }

    let case = format!("{opcode:?} behind {bad_read:?} {link}");
    let statuses = rig.statuses_after_us(&mut local, 100_000);
    assert_eq!(
        statuses,
        [bad_read.expected_status(), WcStatus::WrFlushErr],
        "{case}"
    );
    assert_eq!(rig.read(1, target), [0; 8], "{case}");
}

#[test]
fn nothing_is_executed_behind_a_refused_read() {
    use WqeOpcode::{AtomicWrite, FetchAdd, RdmaWrite, Send};
    for link in LINKS {
        for bad_read in BadRead::ALL {
            for opcode in [RdmaWrite, Send, FetchAdd, AtomicWrite] {
                check_request_behind(bad_read, opcode, link);
            }
        }
    }
}

#[test]
fn a_write_behind_a_read_waits_for_the_page_of_that_read() {
    for link in LINKS {
        let (mut rig, mut local, peer) = unfenced_connection(link);
        let unmapped = Sge {
            key: rig.reg_implicit_odp_mr(&peer),
            addr: Split64::new(0x7000_0000),
            length: 8,
        };
        let write_target = sub_sge(peer.buffer, 0, 8);
        let read_target = post_read(&mut rig, &mut local, unmapped);
        post_small_write(&mut rig, &mut local, write_target);
        let fault = expect_page_fault(&mut rig, 10_000);
        assert_eq!(rig.read(1, write_target), [0; 8], "{link}");

        let page = rig.ram[1].alloc_with(b"the page");
        map_pages(&mut rig, unmapped.key, unmapped.addr, &[page]);
        resolve_page_fault(&mut rig, fault);
        assert_eq!(
            rig.statuses_after_us(&mut local, 10_000),
            [WcStatus::Success; 2],
            "{link}"
        );
        assert_eq!(rig.read(0, read_target), b"the page");
        assert_eq!(rig.read(1, write_target), [1; 8]);
    }
}

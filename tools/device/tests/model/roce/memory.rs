// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Page faults of on-demand paging MRs, DMA faults, and an MR with a bound MW.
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
//! - `expect_trace(text)` asserts that the NICs have logged `text`.
//! - `sub_sge(sge, offset, length)` is a part of `sge`.
//! - `statuses_after_us(qp, micros)` lets `micros` microseconds pass, and polls the QP's CQ.
//! - `roce_pair(qp_type, buffer_size)` creates two connected QPs.

use super::{
    connected, expect_page_fault, fail_page_fault, map_pages, post_small_write, resolve_page_fault,
};
use ferry_abi::{
    Split64,
    admin::{DeregMr, Key, QpState, Status},
    roce::{
        admin::{AllocMw, DeallocMw, QpType, QueryQp, UnmapPages},
        io::{BindMwSegment, Sge, WcStatus, WqeOpcode},
    },
};
use ferry_rig::{
    PAGE_SIZE, PageAccess,
    roce::{wqe, wqe_with},
    sub_sge,
};

#[test]
fn a_page_fault_stalls_only_its_own_qp_until_it_is_answered() {
    // An arbitrary page. The MR covers all addresses, and starts with no page mapped.
    const SECOND_PAGE: u64 = 0x7000_1000;
    let (mut rig, mut local, peer) = connected("", QpType::Rc);
    let [mut bystander, bystander_peer] = rig.roce_pair(QpType::Rc, 4096);
    let lkey = rig.reg_implicit_odp_mr(&peer);
    // Four bytes in each of two pages.
    let iova = Split64::new(SECOND_PAGE - 4);
    let remote = Sge {
        key: lkey,
        addr: iova,
        length: 8,
    };
    rig.write(0, local.buffer, b"together");
    post_small_write(&mut rig, &mut local, remote);
    post_small_write(&mut rig, &mut bystander, bystander_peer.buffer);
    let fault = expect_page_fault(&mut rig, 1);
    assert_eq!(fault.lkey, lkey);
    assert_eq!(fault.iova, iova);
    assert_eq!(fault.length, 8);
    // `write` is 1 if the access needs a writable page.
    assert_eq!(fault.write, 1);
    assert_eq!(
        rig.statuses_after_us(&mut bystander, 0),
        [WcStatus::Success]
    );
    // The NIC reports a fault again if it has had no answer for 200 ms.
    assert_eq!(
        expect_page_fault(&mut rig, 300_000),
        fault,
        "it is reported again"
    );

    // Map the pages in descending order, so that the write must be split between them.
    let pages = [peer.buffer.addr.get() + PAGE_SIZE, peer.buffer.addr.get()];
    map_pages(&mut rig, lkey, iova, &pages);
    resolve_page_fault(&mut rig, fault);
    assert_eq!(rig.statuses_after_us(&mut local, 0), [WcStatus::Success]);
    assert_eq!(rig.ram[1].read(pages[0] + PAGE_SIZE - 4, 4), b"toge");
    assert_eq!(rig.ram[1].read(pages[1], 4), b"ther");

    // Without its second page the write faults again, and fails if the driver has no page for it.
    let mapped_pages = rig.counter(1, "mr_pages");
    rig.admin(
        1,
        UnmapPages {
            lkey,
            iova: Split64::new(SECOND_PAGE),
            length: Split64::new(1),
        },
    );
    assert_eq!(rig.counter(1, "mr_pages"), mapped_pages - 1);
    post_small_write(&mut rig, &mut local, remote);
    let fault = expect_page_fault(&mut rig, 1);
    assert_eq!(fault.iova.get(), SECOND_PAGE);
    assert_eq!(fault.length, 4);
    fail_page_fault(&mut rig, fault);
    assert_eq!(
        rig.statuses_after_us(&mut local, 0),
        [WcStatus::RemAccessErr]
    );
}

#[test]
fn a_dma_fault_ends_the_responder_only_if_it_is_in_the_responders_memory() {
    for (faulty_nic, expected_status, peer_state, flushed_receives) in [
        (0, WcStatus::LocQpOpErr, QpState::Rts, 0),
        (1, WcStatus::RemOpErr, QpState::Error, 1),
    ] {
        for opcode in [WqeOpcode::Send, WqeOpcode::RdmaWrite, WqeOpcode::RdmaRead] {
            // The direct link copies a short payload through a buffer, and a long one straight from
            // guest to guest.
            for length in [8, 1 << 16] {
                let (mut rig, mut local, mut peer) = connected("", QpType::Rc);
                let buffers = [local.buffer, peer.buffer].map(|buffer| sub_sge(buffer, 0, length));
                let [local_sge, remote] = buffers;
                let last_byte = buffers[faulty_nic].addr.get() + u64::from(length) - 1;
                rig.restrict_page(faulty_nic, last_byte, PageAccess::Unmapped);
                rig.roce_post_recv(&mut peer, &[remote]);
                rig.roce_post_send(&mut local, wqe(opcode, remote), &[local_sge]);

                assert_eq!(
                    rig.statuses_after_us(&mut local, 1),
                    [expected_status],
                    "{opcode:?} of {length} bytes"
                );
                let peer_attr = rig.admin(
                    1,
                    QueryQp {
                        qp_num: peer.qp_num,
                    },
                );
                assert_eq!(peer_attr.qp_state, peer_state as u8);
                assert_eq!(rig.roce_poll_cq(&mut peer).len(), flushed_receives);
            }
        }
    }
}

#[test]
fn the_requesters_trace_has_the_reason_for_a_refused_rkey_only_on_the_direct_link() {
    // No MR has the key 0x7ff00. The *trace* is the NICs' log.
    for (link, reason) in [
        ("", "failed: rkey 0x7ff00 "),
        ("packets", "failed: the peer denies access"),
    ] {
        let (mut rig, mut local, peer) = connected(link, QpType::Rc);
        post_small_write(
            &mut rig,
            &mut local,
            Sge {
                key: Key(0x7ff00),
                ..peer.buffer
            },
        );
        assert_eq!(
            rig.statuses_after_us(&mut local, 1),
            [WcStatus::RemAccessErr]
        );
        rig.expect_trace(reason);
    }
}

#[test]
fn an_mr_is_busy_while_an_mw_is_bound_to_it() {
    let (mut rig, mut local, _) = connected("", QpType::Rc);
    let lkey = local.buffer.key;
    let rkey = rig.admin(
        0,
        AllocMw {
            pd: local.pd,
            mw_type: 2,
        },
    );
    let bind = BindMwSegment {
        mw_rkey: rkey,
        mr_lkey: lkey,
        addr: local.buffer.addr,
        length: Split64::new(8),
        mw_type: 2,
        ..Default::default()
    };
    rig.roce_post_send(&mut local, wqe_with(WqeOpcode::BindMw, &bind), &[]);
    assert_eq!(rig.statuses_after_us(&mut local, 1), [WcStatus::Success]);
    assert_eq!(rig.admin_error(0, DeregMr { lkey }), Status::ResourceBusy);
    rig.admin(0, DeallocMw { rkey });
    rig.admin(0, DeregMr { lkey });
}

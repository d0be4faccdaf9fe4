// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The objects that the RoCE fuzzers start from: two pairs of connected QPs. Each QP comes with an
//! SRQ, an ordinary MR, an on-demand paging MR, an MR for fast registration and an MW.
//!
//! A `Guest` is the fuzzer's hostile guest. It holds the input and the *rig*, a test bench with two
//! emulated NICs. `input.pick` and `input.below` let that input make a choice.

use super::guest::Guest;
use crate::{
    NICS,
    ram::PAGE_SIZE,
    roce::{Endpoint, single_page},
};
use ferry_abi::{
    admin::Key,
    roce::{
        admin::{AllocMw, AllocXrcd, CreateQp, CreateSrq, QpNumber, QpType, SrqNumber},
        io::Sge,
        queue::{RingLayout, WorkRing},
    },
};

/// The multicast group that the fuzzers use.
pub(super) const MCAST_GID: [u8; 16] = [0xff; 16];

// These sizes are arbitrary.
const SRQ_MAX_WR: u32 = 8;
const SRQ_MAX_SGE: u32 = 3;
const FAST_MR_PAGES: u32 = 4;
const SMALL_BUFFER_SIZE: u32 = 8 << 10;

/// More than the 256 KiB that a QP may send before the NIC serves its next QP, so that the NIC has
/// to interrupt and resume an RC message.
const RC_BUFFER_SIZE: u32 = 300 << 10;
/// The NIC copies this value to the CQEs of an XRC SRQ. An endpoint's own work queues have the
/// cookies 1 and 2.
const SRQ_COOKIE: u32 = 3;

/// The objects of one program: an endpoint (a QP with its PD, CQ and buffer), and more objects in
/// the same PD.
#[derive(Clone, Copy)]
pub(super) struct User {
    pub(super) endpoint: Endpoint,
    /// The QP that takes the peer's requests: an XRC target, or else the endpoint's QP.
    responder: QpNumber,
    /// The endpoint's buffer, with the key of an on-demand paging MR.
    pub(super) odp_buffer: Sge,
    /// The key of an MR for fast registration.
    pub(super) fast_mr: Key,
    pub(super) mw: Key,
    /// The user's SRQ. It is an XRC SRQ if the endpoint's QP is an XRC initiator. Otherwise it is a
    /// plain SRQ, which the endpoint's QP may or may not receive from.
    pub(super) srqn: SrqNumber,
    /// The DMA address of the page that holds the SRQ.
    pub(super) srq_page: u64,
    /// The driver's position in the SRQ's ring.
    pub(super) srq: WorkRing,
}

/// Creates an RC pair and a pair of another type. The first user of each pair is on NIC 0. The peer
/// of the user at index `i` is at index `i ^ 1`.
pub(super) fn create_users(guest: &mut Guest<'_>) -> Vec<User> {
    for nic in NICS {
        guest.rig.start_port(nic);
    }
    let second_qp_type = guest
        .input
        .pick(&[QpType::Ud, QpType::Uc, QpType::XrcInitiator]);
    let mut users = Vec::new();
    for qp_type in [QpType::Rc, second_qp_type] {
        let peer_nic = guest.pick_nic();
        let local = create_user(guest, 0, qp_type);
        let peer = create_user(guest, peer_nic, qp_type);
        connect(guest, &local, &peer);
        connect(guest, &peer, &local);
        users.extend([local, peer]);
    }
    users
}

/// Takes the QPs of `user` to RTS, towards those of `peer`.
fn connect(guest: &mut Guest<'_>, user: &User, peer: &User) {
    let local = &user.endpoint;
    guest
        .rig
        .connect_qp(local.nic, local.qp_num, peer.endpoint.nic, peer.responder);
    // With XRC, a user also has a target QP, whose peer is the other user's initiator QP.
    if user.responder != local.qp_num {
        guest.rig.connect_qp(
            local.nic,
            user.responder,
            peer.endpoint.nic,
            peer.endpoint.qp_num,
        );
    }
}

fn create_user(guest: &mut Guest<'_>, nic: usize, qp_type: QpType) -> User {
    // One byte of input decides both whether the QP uses the SRQ and whether the MW is of type 1 or
    // of type 2. The two choices have nothing else to do with each other.
    let uses_srq = guest.input.below(2) == 0;
    let mw_type = if uses_srq { 2 } else { 1 };
    let rig = &mut guest.rig;
    let srq_page = rig.ram[nic].alloc(PAGE_SIZE);
    let srq_layout = RingLayout::for_recv_queue(SRQ_MAX_WR, SRQ_MAX_SGE).unwrap();
    let mut xrcd = None;
    if qp_type == QpType::XrcInitiator {
        xrcd = Some(rig.admin(nic, AllocXrcd {}));
    }
    let buffer_size = if qp_type == QpType::Rc {
        RC_BUFFER_SIZE
    } else {
        SMALL_BUFFER_SIZE
    };

    // The SRQ needs the endpoint's PD and CQ, and the QP needs the SRQ. So the SRQ is created in
    // the callback, which runs just before the QP is created, and which sets `srqn`.
    let mut srqn = SrqNumber(0);
    let endpoint = rig.roce_endpoint_with(nic, qp_type, buffer_size, |rig, create_qp| {
        let create_srq = CreateSrq {
            memory: single_page(srq_page),
            layout: srq_layout,
            cookie: SRQ_COOKIE,
            pd: create_qp.pd,
            cqn: create_qp.recv_cq,
            xrcd: xrcd.unwrap_or_default(),
            xrc: xrcd.is_some().into(),
            reserved: 0,
        };
        srqn = rig.admin(nic, create_srq);
        // An empty layout means no receive queue. An XRC initiator has none, and nor does a QP that
        // uses an SRQ.
        if xrcd.is_some() {
            create_qp.rq = RingLayout::default();
        } else if uses_srq {
            create_qp.rq = RingLayout::default();
            create_qp.srqn = srqn;
        }
    });
    let mut responder = endpoint.qp_num;
    if let Some(xrcd) = xrcd {
        let create_target = CreateQp {
            xrcd,
            qp_type: QpType::XrcTarget as u8,
            ..Default::default()
        };
        responder = rig.admin(nic, create_target);
    }
    let pd = endpoint.pd;
    User {
        endpoint,
        responder,
        odp_buffer: Sge {
            key: rig.reg_implicit_odp_mr(&endpoint),
            ..endpoint.buffer
        },
        fast_mr: rig.alloc_mr(nic, pd, FAST_MR_PAGES),
        mw: rig.admin(nic, AllocMw { pd, mw_type }),
        srqn,
        srq_page,
        // The SRQ starts at offset 0 of its page.
        srq: WorkRing::new(0, srq_layout),
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The objects that the RoCE fuzzers start from: two pairs of QPs, with each kind of key.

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

/// The objects of one program: an endpoint, and more objects in its PD.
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
    /// An XRC SRQ, or else a plain one that the endpoint's QP may use.
    pub(super) srqn: SrqNumber,
    pub(super) srq_page: u64,
    pub(super) srq: WorkRing,
}

/// Creates an RC pair and a pair of another type. The indices of a user and of its peer differ in
/// the lowest bit.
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
    // One choice decides both whether the QP uses the SRQ and which type the MW has.
    let uses_srq = guest.input.below(2) == 0;
    let mw_type = if uses_srq { 2 } else { 1 };
    let rig = &mut guest.rig;
    let srq_page = rig.ram[nic].alloc(PAGE_SIZE);
    let srq_layout = RingLayout::for_recv_queue(8, 3).unwrap();
    let mut xrcd = None;
    if qp_type == QpType::XrcInitiator {
        xrcd = Some(rig.admin(nic, AllocXrcd {}));
    }
    // An RC message can be longer than what one turn of a QP moves.
    let buffer_size = if qp_type == QpType::Rc {
        300 << 10
    } else {
        8 << 10
    };

    let mut srqn = SrqNumber(0);
    let endpoint = rig.roce_endpoint_with(nic, qp_type, buffer_size, |rig, create_qp| {
        let create_srq = CreateSrq {
            memory: single_page(srq_page),
            layout: srq_layout,
            cookie: 3,
            pd: create_qp.pd,
            cqn: create_qp.recv_cq,
            xrcd: xrcd.unwrap_or_default(),
            xrc: xrcd.is_some().into(),
            reserved: 0,
        };
        srqn = rig.admin(nic, create_srq);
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
        fast_mr: rig.alloc_mr(nic, pd, 4),
        mw: rig.admin(nic, AllocMw { pd, mw_type }),
        srqn,
        srq_page,
        srq: WorkRing::new(0, srq_layout),
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Fuzzes EFA's data path: WQEs, doorbells and changes of state, on QPs that have peers.
//!
//! A `Guest` is the fuzzer's hostile guest. It holds the input and the *rig*, a test bench with two
//! emulated NICs. `input` is the fuzzer's input, read as a series of choices: `below(n)` gives a
//! number below `n`, `one_in(n)` is true once in `n` times, and `pick` takes one of a list, in
//! which a repeated entry is more likely. `mutate` sometimes overwrites random fields. Numbers that
//! have no comment are arbitrary.

use super::{guest::Guest, input::Input};
use crate::{
    NICS,
    admin::entry_of,
    efa::{DEPTH, Endpoint, fast_mr_wqe, use_wide_wqes},
    ram::{PAGE_SHIFT, PAGE_SIZE},
    sub_sge,
};
use ferry_abi::{
    Split64,
    admin::{
        AqEntry, CreateCq, CreateQp, CtrlBuffInfo, DeviceAttrDesc, EqId, GetFeature, Key, QpState,
        QpType, RegMr, access, caps,
    },
    io::{CQ_DB_ARM, FastMrRegReq, SendOpType, Sge, TxWqe},
    page_list::ADDRESS_SIZE,
};
use zerocopy::IntoBytes;

/// The first event queue (EQ) that is created on each NIC.
const EQ: EqId = EqId(0);
/// The MSI-X vector of [`EQ`].
const EQ_VECTOR: u8 = 1;
const LARGE_MR_PAGES: u64 = 80;
const FAST_MR_PAGES: u32 = 8;

/// The objects of one program: an endpoint (a QP with its PD, CQ and buffer), and two more MRs.
pub(super) struct User {
    endpoint: Endpoint,
    /// An SGE that covers a whole MR of scattered pages. The MR is longer than the 256 KiB that a
    /// QP may send before the NIC serves its next QP.
    large_mr: Sge,
    /// The key of an MR for fast registration.
    fast_mr: Key,
}

/// Creates two pairs of users. The peer of the user at index `i` is at index `i ^ 1`.
pub(super) fn create_users(guest: &mut Guest<'_>) -> Vec<User> {
    for nic in NICS {
        guest.rig.create_eq(nic, EQ_VECTOR, DEPTH);
    }
    // Both NICs have the same capabilities, so NIC 0 answers for both.
    let device_caps = guest
        .rig
        .admin(0, GetFeature::<DeviceAttrDesc>::default())
        .device_caps;
    let has_unsolicited_writes = device_caps & caps::UNSOLICITED_WRITE_RECV != 0;
    let second_peer_nic = guest.pick_nic();
    let second_qp_type = guest.input.pick(QpType::ALL);

    let mut users = Vec::new();
    // The first user of each pair is on NIC 0. The first pair is always SRD, to NIC 1.
    for (peer_nic, qp_type) in [(1, QpType::Srd), (second_peer_nic, second_qp_type)] {
        let mut qp_flags = 0;
        if has_unsolicited_writes {
            qp_flags = guest.input.pick(&[0, CreateQp::UNSOLICITED_WRITE_RECV]);
        }
        // The size of a CQE in 32-bit words, with flags.
        let cq_caps_2 = guest.input.pick(&[8, 8 | CreateCq::SET_SRC_ADDR, 4]);
        let has_wide_wqes = guest.input.one_in(2);
        let (local, peer) = guest.rig.create_pair_with(peer_nic, |cq, qp| {
            cq.cq_caps_1 = CreateCq::INTERRUPT_MODE_ENABLED;
            cq.cq_caps_2 = cq_caps_2;
            cq.eqn = EQ;
            qp.qp_type = qp_type as u8;
            qp.flags = qp_flags;
            if has_wide_wqes {
                use_wide_wqes(qp);
            }
        });
        users.push(create_user(guest, local));
        users.push(create_user(guest, peer));
    }
    users
}

fn create_user(guest: &mut Guest<'_>, endpoint: Endpoint) -> User {
    let length = LARGE_MR_PAGES * PAGE_SIZE;
    // The MR ends at the top of the address space, where sums overflow.
    let iova = Split64::new(length.wrapping_neg());
    let mut command = RegMr {
        pd: endpoint.pd,
        iova,
        mr_length: Split64::new(length),
        phys_page_size_shift: PAGE_SHIFT,
        permissions: access::ALL,
        ..Default::default()
    };
    // The MR's pages start at the list's second entry. The first entry is the page of the list
    // itself, which writes to the MR would otherwise destroy.
    command.set_control_buffer(CtrlBuffInfo {
        length: LARGE_MR_PAGES as u32 * ADDRESS_SIZE as u32,
        address: Split64::new(guest.page_list + ADDRESS_SIZE as u64),
    });
    let reply = guest
        .rig
        .try_admin_with_flags(endpoint.nic, command, AqEntry::CTRL_DATA)
        .unwrap();
    User {
        endpoint,
        large_mr: Sge {
            length: length as u32,
            key: reply.lkey,
            addr: iova,
        },
        fast_mr: guest.rig.alloc_mr(endpoint.nic, endpoint.pd, FAST_MR_PAGES),
    }
}

/// Has one of `users` ring a doorbell, change its QP's state, or post WQEs.
pub(super) fn step(guest: &mut Guest<'_>, users: &[User]) {
    let index = guest.input.below(users.len());
    let user = &users[index];
    let peer = &users[index ^ 1];
    let endpoint = &user.endpoint;
    let nic = endpoint.nic;
    match guest.input.below(24) {
        0 => {
            let doorbells = [
                endpoint.qp.sq_db_offset,
                endpoint.qp.rq_db_offset,
                endpoint.cq.db_offset,
            ];
            let doorbell = guest.input.pick(&doorbells);
            let value = guest.input.number() as u32;
            guest.rig.ring_doorbell(nic, doorbell, value);
        }
        1 => {
            guest
                .rig
                .ring_doorbell(nic, endpoint.cq.db_offset, CQ_DB_ARM);
            guest.rig.arm_eq(nic, EQ);
        }
        2 => {
            let state = guest.input.pick(QpState::ALL);
            guest.rig.submit(nic, entry_of(endpoint.modify_to(state)));
        }
        3 => {
            for command in guest.rig.prepare_restart(endpoint) {
                guest.rig.submit(nic, entry_of(command));
            }
        }
        4..=10 => post_recv(guest, user),
        // Write WQEs without ringing the doorbell, so that they wait for a later one.
        11 => {
            write_send_wqes(guest, user, peer);
        }
        _ => {
            let doorbell = write_send_wqes(guest, user, peer);
            guest
                .rig
                .ring_doorbell(nic, endpoint.qp.sq_db_offset, doorbell);
        }
    }
}

fn post_recv(guest: &mut Guest<'_>, user: &User) {
    let input = &mut guest.input;
    let length = input.pick(&[9000, 300, 40, 0]);
    let sges: [Sge; 4] = std::array::from_fn(|_| pick_sge(input, user, length));
    let num_sge = input.pick(&[1, 1, 2, 3, 4]);
    let req_id = 0;
    guest
        .rig
        .post_recv_tampered(&user.endpoint, req_id, &sges[..num_sge], |desc| {
            input.mutate(desc.as_mut_bytes())
        });
}

/// Writes one or more copies of a send WQE, and returns the value for the doorbell.
fn write_send_wqes(guest: &mut Guest<'_>, user: &User, peer: &User) -> u32 {
    let mut wqe = send_wqe(&mut guest.input, user, peer, guest.page_list);
    guest.input.mutate(wqe.as_mut_bytes());
    let copies = guest.input.pick(&[1, 1, 1, 1, 1, 2, 5, 40]);
    let mut doorbell = 0;
    for _ in 0..copies {
        wqe.req_id = wqe.req_id.wrapping_add(1);
        doorbell = guest.rig.write_send_wqe(&user.endpoint, wqe);
    }
    doorbell
}

/// Returns an SGE of `length` bytes in one of a user's MRs, which may be too short for it.
fn pick_sge(input: &mut Input<'_>, user: &User, length: u32) -> Sge {
    let fast_mr = Sge {
        length,
        key: user.fast_mr,
        addr: Split64::new(0),
    };
    let mr = input.pick(&[user.endpoint.buffer, user.large_mr, user.large_mr, fast_mr]);
    let last_offset = u64::from(mr.length.saturating_sub(length.max(1)));
    let offset = input.pick(&[0, 1, PAGE_SIZE - 1, last_offset]);
    sub_sge(mr, offset, length)
}

fn send_wqe(input: &mut Input<'_>, user: &User, peer: &User, page_list: u64) -> TxWqe {
    // 8928 is EFA's MTU.
    let length = input.pick(&[8, 0, 200, 4096, 8928, 300_000]);
    let local = pick_sge(input, user, length);
    let remote = pick_sge(input, peer, length);
    let endpoint = &user.endpoint;
    // The lengths of inline data reach just beyond the limits: 32 bytes, or 80 in a wide WQE.
    let mut wqe = match input.pick(SendOpType::ALL) {
        SendOpType::Send => match input.below(4) {
            3 => endpoint.inline_wqe(None, input.below(34) as u16),
            num_sge => endpoint.send_sges(&[local; 2][..num_sge]),
        },
        SendOpType::RdmaWrite => match input.below(4) {
            0 => {
                let length = input.pick(&[8, 80, 81]);
                endpoint.inline_wqe(Some(sub_sge(remote, 0, length.into())), length)
            }
            _ => endpoint.rdma_write(remote, local),
        },
        SendOpType::RdmaRead => endpoint.rdma_read(remote, local),
        fast_mr_op => {
            let registration = FastMrRegReq {
                lkey: user.fast_mr,
                permissions: access::ALL,
                flags: PAGE_SHIFT | input.pick(&[FastMrRegReq::DIRECT_PBL, 0]),
                mr_length: Split64::new(
                    input.pick(&[u64::from(FAST_MR_PAGES) * PAGE_SIZE, PAGE_SIZE]),
                ),
                pbl: Split64::new(page_list),
                ..Default::default()
            };
            fast_mr_wqe(fast_mr_op, registration)
        }
    };
    wqe.ctrl ^= input.pick(&[0, 0, TxWqe::HAS_IMM, TxWqe::COMP_REQ]);
    wqe
}

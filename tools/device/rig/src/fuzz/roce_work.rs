// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Fuzzes the RoCE device's data path: WQEs, the memory of queues, CQs and page faults.
//!
//! A `Guest` is the fuzzer's hostile guest. It holds the input and the *rig*, a test bench with two
//! emulated NICs. A `User` is the set of objects that one program would have.
//!
//! `input` is the fuzzer's input, read as a series of choices: `below(n)` gives a number below `n`,
//! `one_in(n)` is true once in `n` times, and `pick` takes one of a list, in which a repeated entry
//! is more likely. `mutate` sometimes overwrites random fields. Numbers that have no comment are
//! arbitrary.

use super::{
    guest::Guest,
    input::Input,
    roce_objects::{MCAST_GID, User},
};
use crate::{
    admin::entry_of,
    ram::{PAGE_SHIFT, PAGE_SIZE},
    roce::{ALL_ACCESS, EQ, av_of, datagram_segment},
    sub_sge,
};
use ferry_abi::{
    Split64,
    admin::CtrlBuffInfo,
    roce::{
        MULTICAST_QPN, access,
        admin::{MapPages, QpNumber, ResolveFault},
        io::{AddressVector, BindMwSegment, FastMrRegReq, RdmaSegment, SendWqe, Sge, WqeOpcode},
        queue::{QueueMemory, header},
    },
};
use zerocopy::IntoBytes;

/// A queue in guest memory is a header followed by a ring. This is the index of the ring's first
/// 64-bit word.
const FIRST_RING_WORD: usize = header::SIZE / size_of::<u64>();

/// Has one of `users` post, poll, answer page faults or corrupt a queue. Then runs the model once.
pub(super) fn step(guest: &mut Guest<'_>, users: &mut [User]) {
    let index = guest.input.below(users.len());
    // Users come in pairs, at adjacent indices.
    let peer = users[index ^ 1];
    let user = &mut users[index];
    let num_sge = guest.input.pick(&[1, 1, 0, 3]);
    let mut sg_list: Vec<Sge> = (0..num_sge)
        .map(|_| pick_sge(&mut guest.input, user))
        .collect();
    match guest.input.below(16) {
        0 => corrupt_queue(guest, user),
        1 | 2 => answer_page_faults(guest, user.endpoint.nic),
        3 | 4 => poll_and_arm(guest, user),
        5..=8 => post_recvs(guest, user, &sg_list),
        _ => {
            let wqe = send_wqe(&mut guest.input, user, &peer);
            // A WQE with one of these opcodes is valid only without SGEs.
            if matches!(
                WqeOpcode::from_raw(wqe.opcode),
                Some(WqeOpcode::AtomicWrite | WqeOpcode::Flush)
            ) {
                sg_list.clear();
            }
            guest.rig.roce_post_send(&mut user.endpoint, wqe, &sg_list);
        }
    }
    guest.rig.run_once();
}

/// Overwrites a word of a queue's header, or of its first entry.
fn corrupt_queue(guest: &mut Guest<'_>, user: &User) {
    let endpoint = &user.endpoint;
    let page = guest
        .input
        .pick(&[endpoint.qp_page, endpoint.cq_page, user.srq_page]);
    let word = guest.input.pick(&[
        header::COUNT,
        header::ARM_NEXT_COMP,
        header::ARM_SOLICITED,
        FIRST_RING_WORD,
        FIRST_RING_WORD + 1,
    ]);
    let value = guest.input.number();
    guest.rig.queue_ram(endpoint.nic, page).set(word, value);
}

fn poll_and_arm(guest: &mut Guest<'_>, user: &mut User) {
    let endpoint = &mut user.endpoint;
    guest.rig.roce_poll_cq(endpoint);
    let solicited_only = guest.input.below(2) == 0;
    let memory = guest.rig.queue_ram(endpoint.nic, endpoint.cq_page);
    endpoint.cq.arm(&memory, solicited_only);
    guest.rig.arm_eq(endpoint.nic, EQ);
}

/// Posts a user's whole buffer to its QP's own receive queue, and `sg_list` to its SRQ.
fn post_recvs(guest: &mut Guest<'_>, user: &mut User, sg_list: &[Sge]) {
    let buffer = user.endpoint.buffer;
    guest.rig.roce_post_recv(&mut user.endpoint, &[buffer]);
    let memory = guest.rig.queue_ram(user.endpoint.nic, user.srq_page);
    // The NIC copies a receive's tag to its CQE.
    let tag = guest.input.byte().into();
    user.srq
        .write_recv_wqe(&memory, tag, sg_list.iter().copied());
    user.srq.advance();
    user.srq.publish(&memory);
}

/// Answers each new page fault with up to three pages, which may be read-only or absent.
fn answer_page_faults(guest: &mut Guest<'_>, nic: usize) {
    const READ_WRITE: u64 = MapPages::PRESENT | MapPages::WRITABLE;
    for fault in guest.rig.take_page_faults(nic) {
        let first_page = fault.iova.get() & !(PAGE_SIZE - 1);
        let entries = [0, 1, 2].map(|index| {
            let flags = guest
                .input
                .pick(&[READ_WRITE, READ_WRITE, MapPages::PRESENT, 0]);
            first_page.wrapping_add(index * PAGE_SIZE) | flags
        });
        // The second half of the guest's page list serves as scratch memory.
        let list_address = guest.page_list + PAGE_SIZE / 2;
        guest.rig.ram[nic].write(list_address, entries.as_bytes());
        let list = CtrlBuffInfo {
            length: size_of_val(&entries) as u32,
            address: Split64::new(list_address),
        };
        guest.rig.submit(
            nic,
            entry_of(MapPages {
                list,
                lkey: fault.lkey,
                iova: fault.iova,
            }),
        );
        let failed = guest.input.pick(&[0, 0, 0, 1]);
        guest.rig.submit(
            nic,
            entry_of(ResolveFault {
                token: fault.token,
                failed,
            }),
        );
    }
}

/// Returns an SGE in a user's buffer. It is valid unless it has been mutated.
fn pick_sge(input: &mut Input<'_>, user: &User) -> Sge {
    let buffer = input.pick(&[user.endpoint.buffer, user.endpoint.buffer, user.odp_buffer]);
    let length = input.pick(&[0, 8, 8, 100, 4096, buffer.length]);
    let max_offset = u64::from(buffer.length - length);
    let offset = input.pick(&[0, 8, 4090]).min(max_offset);
    let mut sge = sub_sge(buffer, offset, length);
    let is_mutated = input.one_in(16);
    if is_mutated {
        input.mutate(sge.as_mut_bytes());
    }
    sge
}

fn send_wqe(input: &mut Input<'_>, user: &User, peer: &User) -> SendWqe {
    let endpoint = &user.endpoint;
    let remote = pick_sge(input, peer);
    let local = pick_sge(input, user);
    let mut opcode = input.pick(WqeOpcode::ALL);
    if !opcode.is_supported_on(endpoint.qp_type) {
        opcode = WqeOpcode::Send;
    }
    let send_flag = input.pick(&[0, 0, SendWqe::WITH_IMM, SendWqe::INLINE, SendWqe::WITH_INV]);
    let mut flags = input.byte() & (SendWqe::SIGNALED | SendWqe::FENCE | SendWqe::SOLICITED);
    if opcode == WqeOpcode::Send {
        flags |= send_flag;
    }
    let key_to_invalidate = input.pick(&[user.fast_mr, user.mw, peer.fast_mr, peer.mw]);
    let mut wqe = SendWqe {
        opcode: opcode as u8,
        flags,
        // In a WQE that invalidates an rkey, this field holds that rkey.
        imm_data: key_to_invalidate.0,
        ..Default::default()
    };
    match opcode {
        _ if endpoint.qp_type.is_datagram() => {
            let unicast = datagram_segment(av_of(peer.endpoint.nic), peer.endpoint.qp_num);
            let group_av = AddressVector {
                dgid: MCAST_GID,
                ..Default::default()
            };
            let multicast = datagram_segment(group_av, QpNumber(MULTICAST_QPN));
            wqe.set_segment(&input.pick(&[unicast, multicast]));
        }
        WqeOpcode::RegMr => wqe.set_segment(&FastMrRegReq {
            lkey: user.fast_mr,
            permissions: ALL_ACCESS,
            flags: PAGE_SHIFT,
            reserved: 0,
            iova: endpoint.buffer.addr,
            mr_length: Split64::new(PAGE_SIZE),
            pbl: endpoint.buffer.addr,
        }),
        WqeOpcode::BindMw => wqe.set_segment(&BindMwSegment {
            mw_rkey: user.mw,
            mr_lkey: local.key,
            addr: local.addr,
            length: Split64::new(local.length.into()),
            access: access::REMOTE,
            mw_type: input.pick(&[1, 2]),
            ..Default::default()
        }),
        _ => wqe.set_segment(&RdmaSegment {
            remote_addr: remote.addr.get(),
            rkey: input.pick(&[
                remote.key,
                remote.key,
                remote.key,
                remote.key,
                peer.fast_mr,
                peer.mw,
            ]),
            remote_srqn: peer.srqn,
            operand: 8,
            placement_type: access::FLUSH_GLOBAL.into(),
            ..Default::default()
        }),
    }
    let is_mutated = input.one_in(8);
    if is_mutated {
        input.mutate(wqe.as_mut_bytes());
    }
    wqe
}

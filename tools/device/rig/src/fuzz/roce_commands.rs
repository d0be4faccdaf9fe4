// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Fuzzes the RoCE device's own admin commands, on objects that are in use.
//!
//! A `User` is the set of objects that one program would have. `input` is the fuzzer's input, read
//! as a series of choices: `below(n)` gives a number below `n`, and `pick` takes one of a list, in
//! which a repeated entry is more likely. `mutate` sometimes overwrites random fields. Numbers that
//! have no comment are arbitrary.

use super::{
    guest::Guest,
    input::Input,
    roce_objects::{MCAST_GID, User},
};
use crate::{
    admin::entry_of,
    gid,
    roce::{EQ, Endpoint, single_page},
};
use ferry_abi::{
    Split64,
    admin::{
        AqEntry, CqId, CtrlBuffInfo, DeregMr, DestroyCq, DestroyQp, Opcode, QpHandle, QpState,
    },
    roce::{admin::*, queue::RingLayout, stats::GetPortStats},
};

/// Submits one command for the objects of one of `users`.
pub(super) fn submit(guest: &mut Guest<'_>, users: &[User]) {
    let user = guest.input.pick(users);
    let mut entry = command(&mut guest.input, &user, guest.page_list);
    guest.input.mutate(&mut entry.payload);
    guest.rig.submit(user.endpoint.nic, entry);
}

/// Returns a random command. `page_list` is the address of a valid page list, for `MapPages`.
fn command(input: &mut Input<'_>, user: &User, page_list: u64) -> AqEntry {
    let Endpoint {
        nic,
        pd,
        uar,
        cqn,
        qp_num,
        buffer,
        ..
    } = user.endpoint;
    let srqn = user.srqn;
    let odp_key = user.odp_buffer.key;
    let memory = single_page(input.address());
    let depth = 1 << input.below(7);
    let xrcd = XrcdId(input.below(2) as u16);
    let layout = RingLayout {
        depth,
        // The bytes from one WQE to the next.
        stride: input.pick(&[64, 16, 48, 576]),
    };
    match input.pick(Opcode::ALL) {
        Opcode::CreateCq => entry_of(CreateCq {
            memory,
            depth,
            eqn: EQ,
            flags: input.pick(&[0, CreateCq::TIMESTAMPS]),
        }),
        Opcode::ResizeCq => entry_of(ResizeCq {
            memory,
            depth,
            cqn,
            reserved: 0,
        }),
        Opcode::ModerateCq => entry_of(ModerateCq {
            cqn,
            cq_count: input.below(5) as u16,
            cq_period: input.pick(&[0, 200]),
            reserved: 0,
        }),
        Opcode::DestroyCq => entry_of(DestroyCq {
            cq_idx: CqId(input.below(6) as u16),
        }),

        Opcode::CreateQp => entry_of(CreateQp {
            memory,
            sq: layout,
            rq: layout,
            send_cq: cqn,
            recv_cq: cqn,
            pd,
            uar,
            qp_type: input.pick(QpType::ALL) as u8,
            ..Default::default()
        }),
        Opcode::QueryQp => entry_of(QueryQp { qp_num }),
        Opcode::DestroyQp => entry_of(DestroyQp {
            qp_handle: QpHandle(qp_num.0),
        }),

        Opcode::CreateSrq => entry_of(CreateSrq {
            memory,
            layout,
            cookie: 0,
            pd,
            cqn,
            xrcd,
            xrc: input.below(2) as u8,
            reserved: 0,
        }),
        Opcode::ModifySrq => entry_of(ModifySrq {
            memory,
            depth: input.pick(&[0, depth]),
            srqn,
            srq_limit: 2,
            set_limit: 1,
        }),
        Opcode::QuerySrq => entry_of(QuerySrq { srqn }),
        Opcode::DestroySrq => entry_of(DestroySrq { srqn }),
        Opcode::AllocXrcd => entry_of(AllocXrcd {}),
        Opcode::DeallocXrcd => entry_of(DeallocXrcd { xrcd }),

        Opcode::DeregMr => entry_of(DeregMr {
            lkey: input.pick(&[buffer.key, odp_key, user.fast_mr]),
        }),
        Opcode::ModifyMr => entry_of(ModifyMr {
            lkey: buffer.key,
            pd,
            access: input.byte(),
            reserved: 0,
        }),
        Opcode::AllocMw => entry_of(AllocMw { pd, mw_type: 2 }),
        Opcode::DeallocMw => entry_of(DeallocMw { rkey: user.mw }),
        Opcode::MapPages => entry_of(MapPages {
            // From one entry to twice as many as a command can have.
            list: CtrlBuffInfo {
                length: 8 << input.below(11),
                address: Split64::new(page_list),
            },
            lkey: odp_key,
            iova: Split64::new(input.address()),
        }),
        Opcode::UnmapPages => entry_of(UnmapPages {
            lkey: odp_key,
            iova: Split64::new(input.address()),
            length: Split64::new(input.number()),
        }),
        Opcode::ResolveFault => entry_of(ResolveFault {
            token: input.number() as u32,
            failed: 1,
        }),

        // The RoCE device has no `CreateAh`, so that opcode is used to make `AttachMcast` twice as
        // likely.
        Opcode::AttachMcast | Opcode::CreateAh => entry_of(AttachMcast {
            gid: MCAST_GID,
            qp_num,
        }),
        Opcode::DetachMcast => entry_of(DetachMcast {
            gid: MCAST_GID,
            qp_num,
        }),
        Opcode::SetGid => entry_of(SetGid {
            gid: gid(input.below(3)),
            index: input.below(3) as u32,
            mac: ferry_device::mac_address(nic),
            vlan_id: input.pick(&[0, 5]),
        }),
        Opcode::SetMtu => entry_of(SetMtu {
            mtu: 256 << input.below(6),
        }),
        Opcode::GetPortStats => entry_of(GetPortStats {
            stats_type: input.below(4) as u32,
        }),

        // Every other opcode stands for a change of the QP's state.
        _ => {
            let attr = QpAttr {
                attr_mask: QpAttr::STATE | QpAttr::EN_SQD_ASYNC_NOTIFY,
                qp_state: input.pick(QpState::ALL) as u8,
                sq_draining: 1,
                ..Default::default()
            };
            entry_of(ModifyQp { qp_num, attr })
        }
    }
}

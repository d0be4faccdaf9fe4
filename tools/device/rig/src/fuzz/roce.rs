// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Commands and descriptors of the RoCE device that are valid until they are mutated.

use super::{Guest, PAGE};
use crate::{
    part,
    roce::{ALL_ACCESS, End, QKEY, Words, address_of, page},
};
use ferry_abi::{
    Split64,
    admin::{
        AllocMr, AqEntry, Command, CqId, CtrlBuffInfo, DeregMr, DestroyCq, DestroyQp, EqId, Key,
        Opcode, QpHandle, QpState, RegMr,
    },
    event::AenqGroup,
    roce::{
        MULTICAST_QPN, access,
        admin::*,
        event::PageFault,
        io::{
            AddressVector, BindMwSegment, DatagramSegment, FastMrRegReq, RdmaSegment, SendWqe, Sge,
            WqeOpcode,
        },
        queue::{QueueMemory, RingLayout, WorkRing},
        stats::GetPortStats,
    },
};
use zerocopy::IntoBytes;

const GROUP: [u8; 16] = [0xff; 16];

/// An end, and more objects of its PD.
#[derive(Clone, Copy)]
pub(super) struct Participant {
    end: End,
    on_demand: Sge,
    fast: Key,
    window: Key,
    /// An XRC one, or the one that its QP uses.
    srq: (SrqNumber, u64, WorkRing),
}

fn plain<C: Command>(command: C) -> AqEntry {
    AqEntry::new(&command, 0)
}

impl Guest<'_> {
    fn roce_party(&mut self, nic: usize, transport: QpType) -> (Participant, QpNumber) {
        let (rig, shared) = (&mut self.rig, self.input.below(2) == 0);
        let (memory, shape, mut srq) = (
            rig.ram[nic].alloc(PAGE),
            RingLayout::for_recv_queue(8, 3).unwrap(),
            SrqNumber(0),
        );
        let xrcd = (transport == QpType::XrcInitiator).then(|| rig.admin(nic, AllocXrcd {}));
        let size = if transport == QpType::Rc {
            300 << 10
        } else {
            8 << 10
        };
        let end = rig.roce_end(nic, transport, size, |rig, qp| {
            let (xrc, xrcd) = (xrcd.is_some().into(), xrcd.unwrap_or_default());
            srq = rig.admin(
                nic,
                CreateSrq {
                    memory: page(memory),
                    layout: shape,
                    cookie: 3,
                    pd: qp.pd,
                    cqn: qp.recv_cq,
                    xrcd,
                    xrc,
                    reserved: 0,
                },
            );
            if shared || xrc == 1 {
                (qp.rq, qp.srqn) = (
                    RingLayout::default(),
                    if xrc == 1 { SrqNumber(0) } else { srq },
                );
            }
        });
        let target = |xrcd| CreateQp {
            xrcd,
            qp_type: QpType::XrcTarget as u8,
            ..Default::default()
        };
        let responder = xrcd.map_or(end.qp, |xrcd| rig.admin(nic, target(xrcd)));
        let (pd, length) = (end.pd, Split64::new(u64::MAX));
        let paged = rig.admin(
            nic,
            RegMr {
                pd,
                permissions: ALL_ACCESS | access::ON_DEMAND,
                phys_page_size_shift: 12,
                mr_length: length,
                ..Default::default()
            },
        );
        let party = Participant {
            end,
            on_demand: Sge {
                key: paged.lkey,
                ..end.buffer
            },
            fast: rig
                .admin(
                    nic,
                    AllocMr {
                        pd,
                        reserved: 0,
                        max_pages: 4,
                    },
                )
                .lkey,
            window: rig.admin(
                nic,
                AllocMw {
                    pd,
                    mw_type: 1 + u16::from(shared),
                },
            ),
            srq: (srq, memory, WorkRing::new(0, shape)),
        };
        (party, responder)
    }

    pub(super) fn roce_connect(&mut self) {
        (0..2).for_each(|nic| self.rig.start_port(nic));
        for transport in [
            QpType::Rc,
            self.input
                .pick(&[QpType::Ud, QpType::Uc, QpType::XrcInitiator]),
        ] {
            let pair = [0, self.input.below(2)].map(|nic| self.roce_party(nic, transport));
            for ((party, responder), (peer, its_responder)) in
                [(pair[0], pair[1]), (pair[1], pair[0])]
            {
                self.rig
                    .start_qp(party.end.nic, party.end.qp, peer.end.nic, its_responder);
                if responder != party.end.qp {
                    self.rig
                        .start_qp(party.end.nic, responder, peer.end.nic, peer.end.qp);
                }
                self.roce_parties.push(party);
            }
        }
    }

    fn roce_buffer(&mut self, party: &Participant) -> Sge {
        let whole = self
            .input
            .pick(&[party.end.buffer, party.end.buffer, party.on_demand]);
        let length = self.input.pick(&[0, 8, 8, 100, 4096, whole.length]);
        let mut buffer = part(
            whole,
            self.input
                .pick(&[0, 8, 4090])
                .min((whole.length - length).into()),
            length,
        );
        if self.input.below(16) == 15 {
            self.input.mutate(buffer.as_mut_bytes());
        }
        buffer
    }

    fn roce_descriptor(&mut self, party: &Participant, peer: &Participant) -> SendWqe {
        let (range, own) = (self.roce_buffer(peer), self.roce_buffer(party));
        let input = &mut self.input;
        let operation = input.pick(WqeOpcode::ALL);
        let operation = if operation.is_supported_on(party.end.transport) {
            operation
        } else {
            WqeOpcode::Send
        };
        let extra = input.pick(&[0, 0, SendWqe::WITH_IMM, SendWqe::INLINE, SendWqe::WITH_INV]);
        let mut descriptor = SendWqe {
            opcode: operation as u8,
            flags: (input.byte() & 7)
                | if operation == WqeOpcode::Send {
                    extra
                } else {
                    0
                },
            imm_data: input
                .pick(&[party.fast, party.window, peer.fast, peer.window])
                .0,
            ..Default::default()
        };
        match operation {
            _ if party.end.transport.is_datagram() => {
                let group = (
                    AddressVector {
                        dgid: GROUP,
                        ..Default::default()
                    },
                    QpNumber(MULTICAST_QPN),
                );
                let (address, qp) = input.pick(&[(address_of(peer.end.nic), peer.end.qp), group]);
                descriptor.set_segment(&DatagramSegment {
                    av: address,
                    remote_qpn: qp,
                    remote_qkey: QKEY,
                    reserved: 0,
                });
            }
            WqeOpcode::RegMr => descriptor.set_segment(&FastMrRegReq {
                lkey: party.fast,
                permissions: ALL_ACCESS,
                flags: 12,
                reserved: 0,
                iova: party.end.buffer.addr,
                mr_length: Split64::new(PAGE),
                pbl: party.end.buffer.addr,
            }),
            WqeOpcode::BindMw => descriptor.set_segment(&BindMwSegment {
                mw_rkey: party.window,
                mr_lkey: own.key,
                addr: own.addr,
                length: Split64::new(own.length.into()),
                access: access::REMOTE,
                mw_type: input.pick(&[1, 2]),
                ..Default::default()
            }),
            _ => descriptor.set_segment(&RdmaSegment {
                remote_addr: range.addr.get(),
                rkey: input.pick(&[
                    range.key,
                    range.key,
                    range.key,
                    range.key,
                    peer.fast,
                    peer.window,
                ]),
                remote_srqn: peer.srq.0,
                operand: 8,
                placement_type: access::FLUSH_GLOBAL.into(),
                ..Default::default()
            }),
        }
        if input.below(8) == 7 {
            input.mutate(descriptor.as_mut_bytes());
        }
        descriptor
    }

    /// Posts, polls, answers a page fault, or scribbles on a queue.
    pub(super) fn roce_work(&mut self) {
        let index = self.input.below(self.roce_parties.len());
        let (mut party, peer) = (self.roce_parties[index], self.roce_parties[index ^ 1]);
        let buffers: Vec<Sge> = (0..self.input.pick(&[1, 1, 0, 3]))
            .map(|_| self.roce_buffer(&party))
            .collect();
        let nic = party.end.nic;
        match self.input.below(16) {
            0 => {
                let queue = self
                    .input
                    .pick(&[party.end.qp_page, party.end.cq_page, party.srq.1]);
                Words(&self.rig.ram[nic], queue)
                    .set(self.input.pick(&[0, 1, 2, 16, 17]), self.input.number());
            }
            1 | 2 => self.answer_page_faults(nic),
            3 | 4 => {
                self.rig.roce_poll(&mut party.end);
                party.end.completions.arm(
                    &Words(&self.rig.ram[nic], party.end.cq_page),
                    self.input.below(2) == 0,
                );
                self.rig.arm_eq(nic, EqId(0));
            }
            5..=8 => {
                let whole = party.end.buffer;
                self.rig.roce_receive(&mut party.end, &[whole]);
                let (memory, ring) = (Words(&self.rig.ram[nic], party.srq.1), &mut party.srq.2);
                ring.write_recv_wqe(&memory, self.input.byte().into(), buffers.into_iter());
                ring.advance();
                ring.publish(&memory);
            }
            _ => {
                let descriptor = self.roce_descriptor(&party, &peer);
                let takes_none = [WqeOpcode::AtomicWrite as u8, WqeOpcode::Flush as u8]
                    .contains(&descriptor.opcode);
                self.rig.roce_send(
                    &mut party.end,
                    descriptor,
                    if takes_none { &[] } else { &buffers },
                );
            }
        }
        self.roce_parties[index] = party;
        self.rig.step();
    }

    fn answer_page_faults(&mut self, nic: usize) {
        for event in self
            .rig
            .take_events(nic)
            .iter()
            .filter(|event| event.group == AenqGroup::PageFault as u16)
        {
            let PageFault {
                token,
                lkey: key,
                iova: address,
                ..
            } = zerocopy::transmute!(event.data);
            let entries = [0, 1, 2].map(|n| {
                (address.get() & !(PAGE - 1)).wrapping_add(n * PAGE)
                    | self.input.pick(&[3, 3, 1, 0])
            });
            let place = self.list + PAGE / 2;
            self.rig.ram[nic].write(place, entries.as_bytes());
            let list = CtrlBuffInfo {
                length: size_of_val(&entries) as u32,
                address: Split64::new(place),
            };
            self.rig.submit(
                nic,
                plain(MapPages {
                    list,
                    lkey: key,
                    iova: address,
                }),
                |_| {},
            );
            self.rig.submit(
                nic,
                plain(ResolveFault {
                    token,
                    failed: self.input.pick(&[0, 0, 0, 1]),
                }),
                |_| {},
            );
        }
    }

    pub(super) fn roce_command(&mut self) {
        let party = self.input.pick(&self.roce_parties);
        let (
            End {
                nic,
                pd,
                uar,
                cq,
                qp,
                ..
            },
            srq,
        ) = (party.end, party.srq.0);
        let input = &mut self.input;
        let (memory, depth, xrcd) = (
            page(input.address()),
            1 << input.below(7),
            XrcdId(input.below(2) as u16),
        );
        let shape = RingLayout {
            depth,
            stride: input.pick(&[64, 16, 48, 576]),
        };
        let mut submission = match input.pick(Opcode::ALL) {
            Opcode::CreateCq => plain(CreateCq {
                memory,
                depth,
                eqn: EqId(0),
                flags: input.below(2) as u16,
            }),
            Opcode::ResizeCq => plain(ResizeCq {
                memory,
                depth,
                cqn: cq,
                reserved: 0,
            }),
            Opcode::DestroyCq => plain(DestroyCq {
                cq_idx: CqId(input.below(6) as u16),
            }),
            Opcode::CreateQp => plain(CreateQp {
                memory,
                sq: shape,
                rq: shape,
                send_cq: cq,
                recv_cq: cq,
                pd,
                uar,
                qp_type: input.pick(QpType::ALL) as u8,
                ..Default::default()
            }),
            Opcode::QueryQp => plain(QueryQp { qp_num: qp }),
            Opcode::DestroyQp => plain(DestroyQp {
                qp_handle: QpHandle(qp.0),
            }),
            Opcode::DeregMr => plain(DeregMr {
                lkey: input.pick(&[party.end.buffer.key, party.on_demand.key, party.fast]),
            }),
            Opcode::ModifyMr => plain(ModifyMr {
                lkey: party.end.buffer.key,
                pd,
                access: input.byte(),
                reserved: 0,
            }),
            Opcode::CreateSrq => plain(CreateSrq {
                memory,
                layout: shape,
                cookie: 0,
                pd,
                cqn: cq,
                xrcd,
                xrc: input.below(2) as u8,
                reserved: 0,
            }),
            Opcode::ModifySrq => plain(ModifySrq {
                memory,
                depth: input.pick(&[0, depth]),
                srqn: srq,
                srq_limit: 2,
                set_limit: 1,
            }),
            Opcode::QuerySrq => plain(QuerySrq { srqn: srq }),
            Opcode::DestroySrq => plain(DestroySrq { srqn: srq }),
            Opcode::AllocXrcd => plain(AllocXrcd {}),
            Opcode::DeallocXrcd => plain(DeallocXrcd { xrcd }),
            Opcode::AllocMw => plain(AllocMw { pd, mw_type: 2 }),
            Opcode::DeallocMw => plain(DeallocMw { rkey: party.window }),
            Opcode::AttachMcast | Opcode::CreateAh => plain(AttachMcast {
                gid: GROUP,
                qp_num: qp,
            }),
            Opcode::DetachMcast => plain(DetachMcast {
                gid: GROUP,
                qp_num: qp,
            }),
            Opcode::MapPages => plain(MapPages {
                list: CtrlBuffInfo {
                    length: 8 << input.below(11),
                    address: Split64::new(self.list),
                },
                lkey: party.on_demand.key,
                iova: Split64::new(input.address()),
            }),
            Opcode::UnmapPages => plain(UnmapPages {
                lkey: party.on_demand.key,
                iova: Split64::new(input.address()),
                length: Split64::new(input.number()),
            }),
            Opcode::SetGid => plain(SetGid {
                gid: crate::gid(input.below(3)),
                index: input.below(3) as u32,
                mac: ferry_device::mac_address(nic),
                vlan_id: input.pick(&[0, 5]),
            }),
            Opcode::GetPortStats => plain(GetPortStats {
                stats_type: input.below(4) as u32,
            }),
            Opcode::ModerateCq => plain(ModerateCq {
                cqn: cq,
                cq_count: input.below(5) as u16,
                cq_period: input.pick(&[0, 200]),
                reserved: 0,
            }),
            Opcode::SetMtu => plain(SetMtu {
                mtu: 256 << input.below(6),
            }),
            Opcode::ResolveFault => plain(ResolveFault {
                token: input.number() as u32,
                failed: 1,
            }),
            _ => {
                let (mask, state) = (
                    QpAttr::STATE | QpAttr::EN_SQD_ASYNC_NOTIFY,
                    input.pick(QpState::ALL) as u8,
                );
                plain(ModifyQp {
                    qp_num: qp,
                    attr: QpAttr {
                        attr_mask: mask,
                        qp_state: state,
                        sq_draining: 1,
                        ..Default::default()
                    },
                })
            }
        };
        input.mutate(&mut submission.payload);
        self.rig.submit(nic, submission, |_| {});
    }
}

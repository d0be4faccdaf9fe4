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
        AllocMr, Buffer, Command, CqId, DeregMr, DestroyCq, DestroyQp, EqId, Key, Opcode, QpHandle,
        QpState, RegMr, Submission,
    },
    event::Group,
    roce::{
        MULTICAST_QPN, access,
        admin::*,
        event::PageFault,
        io::{Address, Binding, Datagram, Operation, Registration, Remote, SendDescriptor, Sge},
        queue::{Memory, Shape, WorkRing},
        stats::GetPortStats,
    },
};
use zerocopy::IntoBytes;

const GROUP: [u8; 16] = [0xff; 16];

/// An end, and more objects of its PD.
#[derive(Clone, Copy)]
pub(super) struct Party {
    end: End,
    on_demand: Sge,
    fast: Key,
    window: Key,
    /// An XRC one, or the one that its QP uses.
    srq: (SrqNumber, u64, WorkRing),
}

fn plain<C: Command>(command: C) -> Submission {
    Submission::new(&command, 0)
}

impl Guest<'_> {
    fn roce_party(&mut self, nic: usize, transport: Transport) -> (Party, QpNumber) {
        let (rig, shared) = (&mut self.rig, self.input.below(2) == 0);
        let (memory, shape, mut srq) = (
            rig.ram[nic].alloc(PAGE),
            Shape::for_receives(8, 3).unwrap(),
            SrqNumber(0),
        );
        let xrcd = (transport == Transport::XrcInitiator).then(|| rig.admin(nic, AllocXrcd {}));
        let size = if transport == Transport::Rc {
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
                    shape,
                    cookie: 3,
                    pd: qp.pd,
                    cq: qp.recv_cq,
                    xrcd,
                    xrc,
                    reserved: 0,
                },
            );
            if shared || xrc == 1 {
                (qp.recv, qp.srq) = (Shape::default(), if xrc == 1 { SrqNumber(0) } else { srq });
            }
        });
        let target = |xrcd| CreateQp {
            xrcd,
            transport: Transport::XrcTarget as u8,
            ..Default::default()
        };
        let responder = xrcd.map_or(end.qp, |xrcd| rig.admin(nic, target(xrcd)));
        let (pd, length) = (end.pd, Split64::new(u64::MAX));
        let paged = rig.admin(
            nic,
            RegMr {
                pd,
                access: ALL_ACCESS | access::ON_DEMAND,
                page_shift: 12,
                length,
                ..Default::default()
            },
        );
        let party = Party {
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
                    kind: 1 + u16::from(shared),
                },
            ),
            srq: (srq, memory, WorkRing::new(0, shape)),
        };
        (party, responder)
    }

    pub(super) fn roce_connect(&mut self) {
        (0..2).for_each(|nic| self.rig.start_port(nic));
        for transport in [
            Transport::Rc,
            self.input
                .pick(&[Transport::Ud, Transport::Uc, Transport::XrcInitiator]),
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

    fn roce_buffer(&mut self, party: &Party) -> Sge {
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

    fn roce_descriptor(&mut self, party: &Party, peer: &Party) -> SendDescriptor {
        let (range, own) = (self.roce_buffer(peer), self.roce_buffer(party));
        let input = &mut self.input;
        let operation = input.pick(Operation::ALL);
        let operation = if operation.suits(party.end.transport) {
            operation
        } else {
            Operation::Send
        };
        let extra = input.pick(&[
            0,
            0,
            SendDescriptor::IMMEDIATE,
            SendDescriptor::INLINE,
            SendDescriptor::INVALIDATE,
        ]);
        let mut descriptor = SendDescriptor {
            operation: operation as u8,
            flags: (input.byte() & 7)
                | if operation == Operation::Send {
                    extra
                } else {
                    0
                },
            immediate: input
                .pick(&[party.fast, party.window, peer.fast, peer.window])
                .0,
            ..Default::default()
        };
        match operation {
            _ if party.end.transport.is_datagram() => {
                let group = (
                    Address {
                        gid: GROUP,
                        ..Default::default()
                    },
                    QpNumber(MULTICAST_QPN),
                );
                let (address, qp) = input.pick(&[(address_of(peer.end.nic), peer.end.qp), group]);
                descriptor.aim(&Datagram {
                    address,
                    qp,
                    qkey: QKEY,
                    reserved: 0,
                });
            }
            Operation::Register => descriptor.aim(&Registration {
                key: party.fast,
                access: ALL_ACCESS,
                flags: 12,
                reserved: 0,
                iova: party.end.buffer.address,
                length: Split64::new(PAGE),
                pages: party.end.buffer.address,
            }),
            Operation::Bind => descriptor.aim(&Binding {
                window: party.window,
                region: own.key,
                address: own.address,
                length: Split64::new(own.length.into()),
                access: access::REMOTE,
                kind: input.pick(&[1, 2]),
                ..Default::default()
            }),
            _ => descriptor.aim(&Remote {
                address: range.address.get(),
                key: input.pick(&[
                    range.key,
                    range.key,
                    range.key,
                    range.key,
                    peer.fast,
                    peer.window,
                ]),
                srq: peer.srq.0,
                operand: 8,
                placement: access::FLUSH_GLOBAL.into(),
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
                ring.put_receive(&memory, self.input.byte().into(), buffers.into_iter());
                ring.advance();
                ring.publish(&memory);
            }
            _ => {
                let descriptor = self.roce_descriptor(&party, &peer);
                let takes_none = [Operation::AtomicWrite as u8, Operation::Flush as u8]
                    .contains(&descriptor.operation);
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
            .filter(|event| event.group == Group::PageFault as u16)
        {
            let PageFault {
                token,
                key,
                address,
                ..
            } = zerocopy::transmute!(event.data);
            let entries = [0, 1, 2].map(|n| {
                (address.get() & !(PAGE - 1)).wrapping_add(n * PAGE)
                    | self.input.pick(&[3, 3, 1, 0])
            });
            let place = self.list + PAGE / 2;
            self.rig.ram[nic].write(place, entries.as_bytes());
            let list = Buffer {
                length: size_of_val(&entries) as u32,
                address: Split64::new(place),
            };
            self.rig
                .submit(nic, plain(MapPages { list, key, address }), |_| {});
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
        let shape = Shape {
            depth,
            stride: input.pick(&[64, 16, 48, 576]),
        };
        let mut submission = match input.pick(Opcode::ALL) {
            Opcode::CreateCq => plain(CreateCq {
                memory,
                depth,
                eq: EqId(0),
                options: input.below(2) as u16,
            }),
            Opcode::ResizeCq => plain(ResizeCq {
                memory,
                depth,
                cq,
                reserved: 0,
            }),
            Opcode::DestroyCq => plain(DestroyCq {
                cq: CqId(input.below(6) as u16),
            }),
            Opcode::CreateQp => plain(CreateQp {
                memory,
                send: shape,
                recv: shape,
                send_cq: cq,
                recv_cq: cq,
                pd,
                uar,
                transport: input.pick(Transport::ALL) as u8,
                ..Default::default()
            }),
            Opcode::QueryQp => plain(QueryQp { qp }),
            Opcode::DestroyQp => plain(DestroyQp {
                handle: QpHandle(qp.0),
            }),
            Opcode::DeregMr => plain(DeregMr {
                lkey: input.pick(&[party.end.buffer.key, party.on_demand.key, party.fast]),
            }),
            Opcode::ModifyMr => plain(ModifyMr {
                key: party.end.buffer.key,
                pd,
                access: input.byte(),
                reserved: 0,
            }),
            Opcode::SetGid => plain(SetGid {
                gid: crate::gid(input.below(3)),
                index: input.below(3) as u32,
            }),
            Opcode::CreateSrq => plain(CreateSrq {
                memory,
                shape,
                cookie: 0,
                pd,
                cq,
                xrcd,
                xrc: input.below(2) as u8,
                reserved: 0,
            }),
            Opcode::ModifySrq => plain(ModifySrq {
                memory,
                depth: input.pick(&[0, depth]),
                srq,
                limit: 2,
                set_limit: 1,
            }),
            Opcode::QuerySrq => plain(QuerySrq { srq }),
            Opcode::DestroySrq => plain(DestroySrq { srq }),
            Opcode::AllocXrcd => plain(AllocXrcd {}),
            Opcode::DeallocXrcd => plain(DeallocXrcd { xrcd }),
            Opcode::AllocMw => plain(AllocMw { pd, kind: 2 }),
            Opcode::DeallocMw => plain(DeallocMw { key: party.window }),
            Opcode::AttachGroup | Opcode::CreateAh => plain(AttachGroup { gid: GROUP, qp }),
            Opcode::DetachGroup => plain(DetachGroup { gid: GROUP, qp }),
            Opcode::MapPages => plain(MapPages {
                list: Buffer {
                    length: 8 << input.below(11),
                    address: Split64::new(self.list),
                },
                key: party.on_demand.key,
                address: Split64::new(input.address()),
            }),
            Opcode::UnmapPages => plain(UnmapPages {
                key: party.on_demand.key,
                address: Split64::new(input.address()),
                length: Split64::new(input.number()),
            }),
            Opcode::SetOptions => plain(SetOptions {
                options: SetOptions::BUSY_REGIONS,
            }),
            Opcode::SetSource => plain(SetSource {
                gid: crate::gid(input.below(3)),
                index: input.below(3) as u32,
                mac: ferry_device::mac_address(nic),
                vlan: input.pick(&[0, 5]),
            }),
            Opcode::GetPortStats => plain(GetPortStats {
                set: input.below(4) as u32,
            }),
            Opcode::ModerateCq => plain(ModerateCq {
                cq,
                count: input.below(5) as u16,
                period: input.pick(&[0, 200]),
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
                    QpAttributes::STATE | QpAttributes::DRAINING,
                    input.pick(QpState::ALL) as u8,
                );
                plain(ModifyQp {
                    qp,
                    attributes: QpAttributes {
                        mask,
                        state,
                        draining: 1,
                        ..Default::default()
                    },
                })
            }
        };
        input.mutate(&mut submission.payload);
        self.rig.submit(nic, submission, |_| {});
    }
}

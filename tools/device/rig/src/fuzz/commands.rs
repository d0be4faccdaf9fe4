// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Admin commands that are valid if the objects that they name exist, until they are mutated.

use super::{Guest, PAGE};
use crate::gid;
use ferry_abi::{Split64, admin::*, page_list};

fn plain<C: Command>(command: C) -> Submission {
    Submission::new(&command, 0)
}

impl Guest<'_> {
    pub(super) fn command(&mut self) {
        let nic = self.input.below(2);
        let mut submission = self.valid_command();
        self.input.mutate(&mut submission.payload);
        // Spoiled framing hides the payload, so it is rare.
        let (spoil, input) = (self.input.below(16) == 15, &mut self.input);
        self.rig.submit(nic, submission, |entry| {
            if spoil {
                entry[input.below(entry.len())] ^= input.byte();
            }
        });
    }

    fn valid_command(&mut self) -> Submission {
        let input = &mut self.input;
        let opcode =
            input.pick(&Opcode::ALL[..=Opcode::ALL.partition_point(|&it| it < Opcode::SetGid)]);
        let (id, other) = (input.below(4) as u16, input.below(4) as u16);
        let (pd, uar, eq, handle) = (PdId(id), UarId(other), EqId(id % 2), QpHandle(id.into()));
        let counter = CounterId(other.into());
        let events = CounterEvent::ALL_BITS >> input.below(11);
        let attachment = Attachment {
            counter,
            qp: handle,
            events,
            ..Default::default()
        };
        match opcode {
            Opcode::AllocPd => plain(AllocPd {}),
            Opcode::DeallocPd => plain(DeallocPd { pd }),
            Opcode::AllocUar => plain(AllocUar {}),
            Opcode::DeallocUar => plain(DeallocUar { uar }),
            Opcode::CreateAh => plain(CreateAh {
                gid: gid(other.into()),
                pd,
            }),
            Opcode::DestroyAh => plain(DestroyAh {
                ah: AhId(other),
                pd,
            }),
            Opcode::RegMr => self.registration(pd),
            Opcode::AllocMr => plain(AllocMr {
                pd,
                reserved: 0,
                max_pages: 1 << input.below(12),
            }),
            Opcode::DeregMr => plain(DeregMr {
                lkey: Key(Key::GENERATION.put(other % 2 + 1) | input.below(12) as u32),
            }),
            Opcode::CreateEq => plain(CreateEq {
                depth: 1 << input.below(13),
                vector: other as u8,
                entry_words: 4,
                base: Split64::new(input.address()),
                events: CreateEq::COMPLETION_EVENTS,
            }),
            Opcode::DestroyEq => plain(DestroyEq { eq }),
            Opcode::CreateCq => plain(CreateCq {
                mode: input.pick(&[0, CreateCq::INTERRUPTS]),
                entry: input.pick(&[4, 8, 8 | CreateCq::SOURCE_GID, 8 | CreateCq::WIDE_IDS]),
                depth: 1 << input.below(16),
                eq,
                base: Split64::new(input.address()),
                sub_cqs: input.pick(&[2, 2, 1, 3]),
                uar,
                ..Default::default()
            }),
            Opcode::DestroyCq => plain(DestroyCq { cq: CqId(id) }),
            Opcode::CreateQp => plain(CreateQp {
                pd,
                transport: input.pick(Transport::ALL) as u8,
                flags: input.pick(&[0, CreateQp::UNSOLICITED_WRITES, CreateQp::WIDE_IDS]),
                rq_base: Split64::new(input.address()),
                send_cq: other.into(),
                recv_cq: input.pick(&[other, id]).into(),
                sq_bytes: 64 << input.below(13),
                sq_depth: input.pick(&[0, 1, 16]),
                rq_bytes: (8 << input.below(17)) & !15,
                uar,
                ..Default::default()
            }),
            Opcode::ModifyQp => plain(ModifyQp {
                mask: u32::from(input.byte()) & ModifyQp::ALL,
                handle,
                state: input.pick(QpState::ALL) as u32,
                current_state: input.pick(QpState::ALL) as u32,
                qkey: crate::QKEY,
                rnr_retry: input.below(8) as u8,
                ..Default::default()
            }),
            Opcode::QueryQp => plain(QueryQp { handle }),
            Opcode::DestroyQp => plain(DestroyQp { handle }),
            Opcode::CreateCounter => plain(CreateCounter {
                uar,
                reserved: 0,
                address: Split64::new(input.address()),
            }),
            Opcode::DestroyCounter => plain(DestroyCounter { counter }),
            Opcode::AttachCounter => plain(AttachCounter { attachment }),
            Opcode::DetachCounter => plain(DetachCounter { attachment }),
            Opcode::ModifyCounter => plain(ModifyCounter {
                counter,
                change: input.below(2) as u8,
                reserved: [0; 7],
                value: Split64::new(input.number()),
            }),
            Opcode::GetStats => plain(GetStats {
                kind: input.below(6) as u8,
                ..Default::default()
            }),
            Opcode::GetFeature | Opcode::SetFeature => {
                let buffer = Buffer {
                    length: 180,
                    address: Split64::new(input.address()),
                };
                let header = FeatureHeader {
                    buffer,
                    id: input.below(11) as u8,
                    ..Default::default()
                };
                let enabled = if opcode == Opcode::SetFeature {
                    input.below(32) as u32
                } else {
                    0
                };
                let events = EventsFeature {
                    supported: 0,
                    enabled,
                };
                Submission {
                    opcode: opcode as u8,
                    ..plain(SetFeature { header, events })
                }
            }
            _ => Submission {
                opcode: opcode as u8,
                ..plain(AllocPd {})
            },
        }
    }

    fn registration(&mut self, pd: PdId) -> Submission {
        let input = &mut self.input;
        let count = input.pick(&[1, 4, 5, 512, 513, 2048]);
        let mut command = RegMr {
            pd,
            pages: [Split64::new(input.address()); 4],
            length: Split64::new(count as u64 * PAGE),
            page_shift: input.pick(&[12, 12, 12, 0, 21, 30]),
            access: input.byte() & access::ALL,
            iova: Split64::new(input.address()),
            ..Default::default()
        };
        let (flags, length) = match input.below(3) {
            0 => return plain(command),
            1 => (Submission::BUFFER, count * page_list::ADDRESS_SIZE),
            _ => {
                let blocks = count.div_ceil(page_list::PAGES_PER_BLOCK);
                (
                    Submission::BUFFER | Submission::INDIRECT,
                    page_list::chunk_length(blocks),
                )
            }
        };
        command.set_buffer(Buffer {
            length: length as u32,
            address: Split64::new(self.list),
        });
        Submission::new(&command, flags)
    }
}

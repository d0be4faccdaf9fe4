// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Admin commands that are valid if the objects that they name exist, until they are mutated.

use super::{Guest, PAGE};
use crate::gid;
use ferry_abi::{Split64, admin::*, page_list};

fn plain<C: Command>(command: C) -> AqEntry {
    AqEntry::new(&command, 0)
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

    fn valid_command(&mut self) -> AqEntry {
        let input = &mut self.input;
        let opcode =
            input.pick(&Opcode::ALL[..=Opcode::ALL.partition_point(|&it| it < Opcode::SetGid)]);
        let (id, other) = (input.below(4) as u16, input.below(4) as u16);
        let (pd, uar, eq, handle) = (PdId(id), UarId(other), EqId(id % 2), QpHandle(id.into()));
        let counter = CounterId(other.into());
        let events = CounterEvent::ALL_BITS >> input.below(11);
        let attachment = CounterAttachment {
            cntr_handle: counter,
            qp_handle: handle,
            events,
            ..Default::default()
        };
        match opcode {
            Opcode::AllocPd => plain(AllocPd {}),
            Opcode::DeallocPd => plain(DeallocPd { pd }),
            Opcode::AllocUar => plain(AllocUar {}),
            Opcode::DeallocUar => plain(DeallocUar { uar }),
            Opcode::CreateAh => plain(CreateAh {
                dest_addr: gid(other.into()),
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
                msix_vec: other as u8,
                entry_size_words: 4,
                base_addr: Split64::new(input.address()),
                event_bitmask: CreateEq::COMPLETION_EVENTS,
            }),
            Opcode::DestroyEq => plain(DestroyEq { eqn: eq }),
            Opcode::CreateCq => plain(CreateCq {
                cq_caps_1: input.pick(&[0, CreateCq::INTERRUPT_MODE_ENABLED]),
                cq_caps_2: input.pick(&[
                    4,
                    8,
                    8 | CreateCq::SET_SRC_ADDR,
                    8 | CreateCq::SQ_COMP_64_BIT_REQ_ID,
                ]),
                sub_cq_depth: 1 << input.below(16),
                eqn: eq,
                base_addr: Split64::new(input.address()),
                num_sub_cqs: input.pick(&[2, 2, 1, 3]),
                uar,
                ..Default::default()
            }),
            Opcode::DestroyCq => plain(DestroyCq { cq_idx: CqId(id) }),
            Opcode::CreateQp => plain(CreateQp {
                pd,
                qp_type: input.pick(QpType::ALL) as u8,
                flags: input.pick(&[
                    0,
                    CreateQp::UNSOLICITED_WRITE_RECV,
                    CreateQp::SQ_64_BIT_REQ_ID,
                ]),
                rq_base_addr: Split64::new(input.address()),
                send_cq_idx: other.into(),
                recv_cq_idx: input.pick(&[other, id]).into(),
                send_queue_ring_size: 64 << input.below(13),
                send_queue_depth: input.pick(&[0, 1, 16]),
                recv_queue_ring_size: (8 << input.below(17)) & !15,
                uar,
                ..Default::default()
            }),
            Opcode::ModifyQp => plain(ModifyQp {
                modify_mask: u32::from(input.byte()) & ModifyQp::ALL,
                qp_handle: handle,
                qp_state: input.pick(QpState::ALL) as u32,
                cur_qp_state: input.pick(QpState::ALL) as u32,
                qkey: crate::QKEY,
                rnr_retry: input.below(8) as u8,
                ..Default::default()
            }),
            Opcode::QueryQp => plain(QueryQp { qp_handle: handle }),
            Opcode::DestroyQp => plain(DestroyQp { qp_handle: handle }),
            Opcode::CreateEventCounter => plain(CreateEventCounter {
                uar,
                reserved: 0,
                paddr: Split64::new(input.address()),
            }),
            Opcode::DestroyEventCounter => plain(DestroyEventCounter {
                cntr_handle: counter,
            }),
            Opcode::AttachEventCounter => plain(AttachEventCounter { attachment }),
            Opcode::DetachEventCounter => plain(DetachEventCounter { attachment }),
            Opcode::ModifyEventCounter => plain(ModifyEventCounter {
                cntr_handle: counter,
                operation: input.below(2) as u8,
                reserved: [0; 7],
                value: Split64::new(input.number()),
            }),
            Opcode::GetStats => plain(GetStats {
                stats_type: input.below(6) as u8,
                ..Default::default()
            }),
            Opcode::GetFeature | Opcode::SetFeature => {
                let buffer = CtrlBuffInfo {
                    length: 180,
                    address: Split64::new(input.address()),
                };
                let header = FeatureHeader {
                    control_buffer: buffer,
                    feature_id: input.below(11) as u8,
                    ..Default::default()
                };
                let enabled = if opcode == Opcode::SetFeature {
                    input.below(32) as u32
                } else {
                    0
                };
                let events = AenqDesc {
                    supported_groups: 0,
                    enabled_groups: enabled,
                };
                AqEntry {
                    opcode: opcode as u8,
                    ..plain(SetFeature {
                        header,
                        aenq: events,
                    })
                }
            }
            _ => AqEntry {
                opcode: opcode as u8,
                ..plain(AllocPd {})
            },
        }
    }

    fn registration(&mut self, pd: PdId) -> AqEntry {
        let input = &mut self.input;
        let count = input.pick(&[1, 4, 5, 512, 513, 2048]);
        let mut command = RegMr {
            pd,
            pbl: [Split64::new(input.address()); 4],
            mr_length: Split64::new(count as u64 * PAGE),
            phys_page_size_shift: input.pick(&[12, 12, 12, 0, 21, 30]),
            permissions: input.byte() & access::ALL,
            iova: Split64::new(input.address()),
            ..Default::default()
        };
        let (flags, length) = match input.below(3) {
            0 => return plain(command),
            1 => (AqEntry::CTRL_DATA, count * page_list::ADDRESS_SIZE),
            _ => {
                let blocks = count.div_ceil(page_list::PAGES_PER_BLOCK);
                (
                    AqEntry::CTRL_DATA | AqEntry::CTRL_DATA_INDIRECT,
                    page_list::chunk_length(blocks),
                )
            }
        };
        command.set_control_buffer(CtrlBuffInfo {
            length: length as u32,
            address: Split64::new(self.list),
        });
        AqEntry::new(&command, flags)
    }
}

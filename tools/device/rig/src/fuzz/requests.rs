// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Work for connected QPs, valid until it is mutated.

use super::{Guest, PAGE, Participant};
use crate::{End, part};
use ferry_abi::{Split64, admin::*, io::*};
use zerocopy::IntoBytes;

const LARGE_PAGES: u64 = 80;

impl Guest<'_> {
    /// Makes two pairs. A party's peer is the one whose number differs in the lowest bit.
    pub(super) fn connect(&mut self) {
        let [(eq, _), _] = [0, 1].map(|nic| self.rig.event_queue(nic, 1));
        let may_be_unsolicited = self
            .rig
            .admin(0, GetFeature::<DeviceAttrDesc>::default())
            .device_caps
            & caps::UNSOLICITED_WRITE_RECV
            != 0;
        for (far, transport) in [
            (1, QpType::Srd),
            (self.input.below(2), self.input.pick(QpType::ALL)),
        ] {
            let unsolicited = may_be_unsolicited && self.input.below(2) == 1;
            let entry = self.input.pick(&[8, 8 | CreateCq::SET_SRC_ADDR, 4]);
            let wide = self.input.below(2) == 1;
            let (a, b) = self.rig.pair_with(far, |cq, qp| {
                (cq.cq_caps_1, cq.eqn, cq.cq_caps_2) =
                    (CreateCq::INTERRUPT_MODE_ENABLED, eq, entry);
                if wide {
                    crate::widen(qp);
                }
                qp.qp_type = transport as u8;
                qp.flags = if unsolicited {
                    CreateQp::UNSOLICITED_WRITE_RECV
                } else {
                    0
                };
            });
            for end in [a, b] {
                let party = self.equip(end);
                self.parties.push(party);
            }
        }
    }

    fn equip(&mut self, end: End) -> Participant {
        // The region ends where addresses do.
        let (pd, length) = (end.pd, LARGE_PAGES * PAGE);
        let iova = Split64::new(length.wrapping_neg());
        let mut command = RegMr {
            pd,
            iova,
            mr_length: Split64::new(length),
            phys_page_size_shift: 12,
            permissions: access::ALL,
            ..Default::default()
        };
        let address = Split64::new(self.list + 8);
        command.set_control_buffer(CtrlBuffInfo {
            length: 8 * LARGE_PAGES as u32,
            address,
        });
        let key = self
            .rig
            .command(end.nic, command, AqEntry::CTRL_DATA)
            .unwrap()
            .lkey;
        let fast = self
            .rig
            .admin(
                end.nic,
                AllocMr {
                    pd,
                    reserved: 0,
                    max_pages: 8,
                },
            )
            .lkey;
        Participant {
            end,
            large: Sge {
                length: length as u32,
                key,
                addr: iova,
            },
            fast,
        }
    }

    pub(super) fn work(&mut self) {
        let number = self.input.below(self.parties.len());
        let (party, peer) = (self.parties[number], self.parties[number ^ 1]);
        let end = &party.end;
        match self.input.below(24) {
            0 => {
                let doorbells = [end.qp.sq_db_offset, end.qp.rq_db_offset, end.cq.db_offset];
                self.rig.ring(
                    end.nic,
                    self.input.pick(&doorbells),
                    self.input.number() as u32,
                );
            }
            1 => {
                self.rig.ring(end.nic, end.cq.db_offset, CQ_DB_ARM);
                self.rig.arm_eq(end.nic, EqId(0));
            }
            2 => {
                let state = self.input.pick(QpState::ALL);
                self.modify(end, &[end.transition(state)]);
            }
            3 => {
                let commands = self.rig.restart(end);
                self.modify(end, &commands);
            }
            4..=10 => {
                let length = self.input.pick(&[9000, 300, 40, 0]);
                let buffers = [(); 4].map(|()| self.buffer(&party, length));
                let (count, input) = (self.input.pick(&[1, 1, 2, 3, 4]), &mut self.input);
                self.rig
                    .receive_with(end, 0, &buffers[..count], |descriptor| {
                        input.mutate(descriptor.as_mut_bytes());
                    });
            }
            kind => {
                let mut request = self.request(&party, &peer);
                self.input.mutate(request.as_mut_bytes());
                let mut count = 0;
                for _ in 0..self.input.pick(&[1, 1, 1, 1, 1, 2, 5, 40]) {
                    request.req_id = request.req_id.wrapping_add(1);
                    count = self.rig.stage(end, request);
                }
                if kind != 11 {
                    self.rig.ring(end.nic, end.qp.sq_db_offset, count);
                }
            }
        }
    }

    fn modify(&mut self, end: &End, commands: &[ModifyQp]) {
        for command in commands {
            self.rig.submit(end.nic, AqEntry::new(command, 0), |_| {});
        }
    }

    fn buffer(&mut self, party: &Participant, length: u32) -> Sge {
        let fast = Sge {
            length,
            key: party.fast,
            addr: Split64::new(0),
        };
        let whole = self
            .input
            .pick(&[party.end.buffer, party.large, party.large, fast]);
        let last = u64::from(whole.length.saturating_sub(length.max(1)));
        part(whole, self.input.pick(&[0, 1, PAGE - 1, last]), length)
    }

    fn request(&mut self, party: &Participant, peer: &Participant) -> TxWqe {
        let length = self.input.pick(&[8, 0, 200, 4096, 8928, 300_000]);
        let (near, far) = (self.buffer(party, length), self.buffer(peer, length));
        let input = &mut self.input;
        let mut request = match input.pick(SendOpType::ALL) {
            SendOpType::Send => match input.below(4) {
                3 => {
                    let empty = party.end.request(SendOpType::Send, &[]);
                    let control = empty.ctrl | TxWqe::INLINE_MSG;
                    TxWqe {
                        ctrl: control,
                        length: input.below(34) as u16,
                        ..empty
                    }
                }
                count => party.end.request(SendOpType::Send, &[near; 2][..count]),
            },
            SendOpType::RdmaWrite if input.below(4) == 0 => {
                let count = input.pick(&[8, 80, 81]);
                let write = party
                    .end
                    .request(SendOpType::RdmaWrite, &[part(far, 0, count.into())]);
                TxWqe {
                    ctrl: write.ctrl | TxWqe::INLINE_MSG,
                    length: count,
                    ..write
                }
            }
            rdma @ (SendOpType::RdmaRead | SendOpType::RdmaWrite) => {
                party.end.request(rdma, &[far, near])
            }
            local => {
                let registration = FastMrRegReq {
                    lkey: party.fast,
                    permissions: access::ALL,
                    flags: 12 | input.pick(&[FastMrRegReq::DIRECT_PBL, 0]),
                    mr_length: Split64::new(input.pick(&[8 * PAGE, PAGE])),
                    pbl: Split64::new(self.list),
                    ..Default::default()
                };
                End::local(local, registration)
            }
        };
        request.ctrl ^= input.pick(&[0, 0, TxWqe::HAS_IMM, TxWqe::COMP_REQ]);
        request
    }
}

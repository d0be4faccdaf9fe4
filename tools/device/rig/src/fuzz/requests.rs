// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Work for connected QPs, valid until it is mutated.

use super::{Guest, PAGE, Party};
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
            .admin(0, GetFeature::<DeviceFeature>::default())
            .caps
            & caps::UNSOLICITED_WRITES
            != 0;
        for (far, transport) in [
            (1, Transport::Srd),
            (self.input.below(2), self.input.pick(Transport::ALL)),
        ] {
            let unsolicited = may_be_unsolicited && self.input.below(2) == 1;
            let entry = self.input.pick(&[8, 8 | CreateCq::SOURCE_GID, 4]);
            let wide = self.input.below(2) == 1;
            let (a, b) = self.rig.pair_with(far, |cq, qp| {
                (cq.mode, cq.eq, cq.entry) = (CreateCq::INTERRUPTS, eq, entry);
                if wide {
                    crate::widen(qp);
                }
                qp.transport = transport as u8;
                qp.flags = if unsolicited {
                    CreateQp::UNSOLICITED_WRITES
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

    fn equip(&mut self, end: End) -> Party {
        // The region ends where addresses do.
        let (pd, length) = (end.pd, LARGE_PAGES * PAGE);
        let iova = Split64::new(length.wrapping_neg());
        let mut command = RegMr {
            pd,
            iova,
            length: Split64::new(length),
            page_shift: 12,
            access: access::ALL,
            ..Default::default()
        };
        let address = Split64::new(self.list + 8);
        command.set_buffer(Buffer {
            length: 8 * LARGE_PAGES as u32,
            address,
        });
        let key = self
            .rig
            .command(end.nic, command, Submission::BUFFER)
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
        Party {
            end,
            large: Sge {
                length: length as u32,
                key,
                address: iova,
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
                let doorbells = [end.qp.sq_doorbell, end.qp.rq_doorbell, end.cq.doorbell];
                self.rig.ring(
                    end.nic,
                    self.input.pick(&doorbells),
                    self.input.number() as u32,
                );
            }
            1 => {
                self.rig.ring(end.nic, end.cq.doorbell, CQ_DOORBELL_ARM);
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
                    request.id = request.id.wrapping_add(1);
                    count = self.rig.stage(end, request);
                }
                if kind != 11 {
                    self.rig.ring(end.nic, end.qp.sq_doorbell, count);
                }
            }
        }
    }

    fn modify(&mut self, end: &End, commands: &[ModifyQp]) {
        for command in commands {
            self.rig
                .submit(end.nic, Submission::new(command, 0), |_| {});
        }
    }

    fn buffer(&mut self, party: &Party, length: u32) -> Sge {
        let fast = Sge {
            length,
            key: party.fast,
            address: Split64::new(0),
        };
        let whole = self
            .input
            .pick(&[party.end.buffer, party.large, party.large, fast]);
        let last = u64::from(whole.length.saturating_sub(length.max(1)));
        part(whole, self.input.pick(&[0, 1, PAGE - 1, last]), length)
    }

    fn request(&mut self, party: &Party, peer: &Party) -> SendDescriptor {
        let length = self.input.pick(&[8, 0, 200, 4096, 8928, 300_000]);
        let (near, far) = (self.buffer(party, length), self.buffer(peer, length));
        let input = &mut self.input;
        let mut request = match input.pick(Operation::ALL) {
            Operation::Send => match input.below(4) {
                3 => {
                    let empty = party.end.request(Operation::Send, &[]);
                    let control = empty.control | SendDescriptor::INLINE;
                    SendDescriptor {
                        control,
                        count: input.below(34) as u16,
                        ..empty
                    }
                }
                count => party.end.request(Operation::Send, &[near; 2][..count]),
            },
            Operation::Write if input.below(4) == 0 => {
                let count = input.pick(&[8, 80, 81]);
                let write = party
                    .end
                    .request(Operation::Write, &[part(far, 0, count.into())]);
                SendDescriptor {
                    control: write.control | SendDescriptor::INLINE,
                    count,
                    ..write
                }
            }
            rdma @ (Operation::Read | Operation::Write) => party.end.request(rdma, &[far, near]),
            local => {
                let registration = Registration {
                    key: party.fast,
                    access: access::ALL,
                    flags: 12 | input.pick(&[Registration::DIRECT, 0]),
                    length: Split64::new(input.pick(&[8 * PAGE, PAGE])),
                    pages: Split64::new(self.list),
                    ..Default::default()
                };
                End::local(local, registration)
            }
        };
        request.control ^= input.pick(&[0, 0, SendDescriptor::IMMEDIATE, SendDescriptor::SIGNALED]);
        request
    }
}

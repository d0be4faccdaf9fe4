// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Just enough of a driver for the RoCE device. Its rings are worked by the `abi` crate's own code.

use crate::{PAGE, Ram, Rig, gid};
use ferry_abi::{
    Split64,
    admin::{
        AllocPd, AllocUar, AqEntry, CqId, CreateEq, CtrlBuffInfo, EqId, Key, PdId, QpState, RegMr,
        UarId,
    },
    event::AenqGroup,
    roce::{
        self, access,
        admin::*,
        event::ObjectEvent,
        io::{AddressVector, Cqe, RdmaSegment, SendWqe, Sge, WqeOpcode},
        queue::{Barrier, CompletionRing, CqeFormat, QueueMemory, RingLayout, WorkRing},
    },
};
use zerocopy::IntoBytes;

pub const DEPTH: u32 = 8;
pub const QKEY: u32 = 0x1234;
/// What an end's region allows.
pub const ALL_ACCESS: u8 = !(access::FLUSH_PERSISTENT | access::ON_DEMAND);

/// A queue's pages, which are contiguous.
pub struct Words<'a>(pub &'a Ram, pub u64);

impl QueueMemory for Words<'_> {
    fn get(&self, word: usize) -> u64 {
        self.0.get(self.1 + 8 * word as u64)
    }

    fn set(&self, word: usize, value: u64) {
        self.0.write(self.1 + 8 * word as u64, value.as_bytes());
    }

    fn barrier(&self, _: Barrier) {}
}

/// A QP with all that it needs. Its sends have cookie 1, and its receives 2.
#[derive(Clone, Copy)]
pub struct End {
    pub nic: usize,
    pub pd: PdId,
    pub uar: UarId,
    pub cq: CqId,
    pub qp: QpNumber,
    pub transport: QpType,
    /// All of its region.
    pub buffer: Sge,
    pub cq_page: u64,
    pub qp_page: u64,
    pub completions: CompletionRing,
    pub sends: WorkRing,
    pub receives: WorkRing,
}

/// A queue of one page.
pub fn page(address: u64) -> CtrlBuffInfo {
    CtrlBuffInfo {
        length: 0,
        address: Split64::new(address),
    }
}

pub fn address_of(nic: usize) -> AddressVector {
    AddressVector {
        dgid: gid(nic),
        dmac: ferry_device::mac_address(nic),
        hop_limit: 64,
        ..Default::default()
    }
}

/// A signaled request at `range`, which is the peer's.
pub fn request(operation: WqeOpcode, range: Sge) -> SendWqe {
    let mut descriptor = SendWqe {
        opcode: operation as u8,
        flags: SendWqe::SIGNALED,
        ..Default::default()
    };
    descriptor.set_segment(&RdmaSegment {
        remote_addr: range.addr.get(),
        rkey: range.key,
        ..Default::default()
    });
    descriptor
}

impl Rig {
    /// RoCE NICs with an address, all events, and an armed event queue on vector 1.
    pub fn roce(settings: &str) -> Self {
        let mut rig = Self::new(&format!("roce {settings}"));
        (0..2).for_each(|nic| rig.start_port(nic));
        rig
    }

    pub fn start_port(&mut self, nic: usize) {
        self.enable_events(nic, roce::event::GROUPS & !AenqGroup::KeepAlive.bit());
        self.admin(
            nic,
            SetGid {
                gid: gid(nic),
                index: 0,
                mac: ferry_device::mac_address(nic),
                vlan_id: 0,
            },
        );
        let base = Split64::new(self.ram[nic].alloc(PAGE));
        self.admin(
            nic,
            CreateEq {
                depth: 4,
                msix_vec: 1,
                entry_size_words: 4,
                base_addr: base,
                event_bitmask: CreateEq::COMPLETION_EVENTS,
            },
        );
        self.arm_eq(nic, EqId(0));
        self.step();
        self.take_events(nic);
    }

    /// The new events of objects, each with its object's number.
    pub fn object_events(&mut self, nic: usize) -> Vec<(ObjectEvent, u32)> {
        self.step();
        let events = self
            .take_events(nic)
            .into_iter()
            .filter(|event| event.group == AenqGroup::Object as u16);
        events
            .map(|event| {
                (
                    ObjectEvent::from_raw(event.syndrome).unwrap(),
                    event.data[0],
                )
            })
            .collect()
    }

    /// Registers `size` new bytes, whose addresses are their DMA addresses.
    pub fn roce_region(&mut self, nic: usize, pd: PdId, size: u32, access: u8) -> Sge {
        let address = self.ram[nic].alloc(size.into());
        let pages: Vec<u64> = (0..u64::from(size).div_ceil(PAGE))
            .map(|n| address + n * PAGE)
            .collect();
        let mut command = RegMr {
            pd,
            permissions: access,
            phys_page_size_shift: 12,
            iova: Split64::new(address),
            mr_length: Split64::new(size.into()),
            ..Default::default()
        };
        let list = Split64::new(self.ram[nic].place(pages.as_bytes()));
        command.set_control_buffer(CtrlBuffInfo {
            length: pages.as_bytes().len() as u32,
            address: list,
        });
        let key: Key = self.command(nic, command, AqEntry::CTRL_DATA).unwrap().lkey;
        Sge {
            length: size,
            key,
            addr: Split64::new(address),
        }
    }

    /// An end in the reset state, with a region of `size` bytes. `change` may alter its QP.
    pub fn roce_end(
        &mut self,
        nic: usize,
        transport: QpType,
        size: u32,
        change: impl FnOnce(&mut Self, &mut CreateQp),
    ) -> End {
        let (pd, uar) = (self.admin(nic, AllocPd {}), self.admin(nic, AllocUar {}));
        let [cq_page, qp_page] = [(); 2].map(|()| self.ram[nic].alloc(PAGE));
        let cq = self.admin(
            nic,
            CreateCq {
                memory: page(cq_page),
                depth: 2 * DEPTH,
                eqn: EqId(0),
                flags: 0,
            },
        );
        let (send, recv) = (
            RingLayout::for_send_queue(DEPTH, 3, 64).unwrap(),
            RingLayout::for_recv_queue(DEPTH, 3).unwrap(),
        );
        let mut command = CreateQp {
            memory: page(qp_page),
            sq: send,
            rq: recv,
            send_cookie: 1,
            recv_cookie: 2,
            send_cq: cq,
            recv_cq: cq,
            pd,
            uar,
            qp_type: transport as u8,
            ..Default::default()
        };
        change(self, &mut command);
        End {
            nic,
            pd,
            uar,
            cq,
            transport,
            cq_page,
            qp_page,
            qp: self.admin(nic, command),
            buffer: self.roce_region(nic, pd, size, ALL_ACCESS),
            completions: CompletionRing::new(
                RingLayout::for_cq(2 * DEPTH, CqeFormat::Plain).unwrap(),
            ),
            sends: WorkRing::new(0, send),
            receives: WorkRing::new(send.queue_size(), recv),
        }
    }

    /// Takes a QP from the reset state to RTS, towards `peer` on NIC `to`.
    pub fn start_qp(&mut self, nic: usize, qp: QpNumber, to: usize, peer: QpNumber) {
        let attributes = QpAttr {
            attr_mask: QpAttr::EN_SQD_ASYNC_NOTIFY - 1,
            av: address_of(to),
            qkey: QKEY,
            dest_qp_num: peer,
            qp_access_flags: access::REMOTE,
            path_mtu: 3,
            timeout: 10,
            retry_cnt: 2,
            rnr_retry: 2,
            min_rnr_timer: 14,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            ..Default::default()
        };
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            self.admin(
                nic,
                ModifyQp {
                    qp_num: qp,
                    attr: QpAttr {
                        qp_state: state as u8,
                        ..attributes
                    },
                },
            );
        }
    }

    /// Changes the attributes that `attributes.mask` names.
    pub fn modify_qp(&mut self, end: &End, attributes: QpAttr) {
        self.admin(
            end.nic,
            ModifyQp {
                qp_num: end.qp,
                attr: attributes,
            },
        );
    }

    /// Two ends, on NICs 0 and 1, that are ready to send to each other.
    pub fn roce_pair(&mut self, transport: QpType, size: u32) -> [End; 2] {
        let ends = [0, 1].map(|nic| self.roce_end(nic, transport, size, |_, _| {}));
        (0..2).for_each(|nic| self.start_qp(nic, ends[nic].qp, 1 - nic, ends[1 - nic].qp));
        ends
    }

    /// Rings the doorbell if the device wants that, and says whether it did.
    fn announce(&mut self, end: &End, ring: &WorkRing) -> bool {
        let wanted = ring.publish(&Words(&self.ram[end.nic], end.qp_page));
        if wanted {
            self.ring(end.nic, u32::from(end.uar.0) * roce::UAR_SIZE, end.qp.0);
        }
        wanted
    }

    /// Posts a request, and says whether that took a doorbell.
    pub fn roce_send(&mut self, end: &mut End, mut descriptor: SendWqe, buffers: &[Sge]) -> bool {
        let memory = Words(&self.ram[end.nic], end.qp_page);
        descriptor.count |= end
            .sends
            .write_sg_list(&memory, buffers.iter().copied())
            .unwrap();
        end.sends.write_send_wqe(&memory, descriptor);
        end.sends.advance();
        self.announce(end, &end.sends)
    }

    pub fn roce_receive(&mut self, end: &mut End, buffers: &[Sge]) {
        let memory = Words(&self.ram[end.nic], end.qp_page);
        end.receives
            .write_recv_wqe(&memory, end.receives.head(), buffers.iter().copied())
            .unwrap();
        end.receives.advance();
        self.announce(end, &end.receives);
    }

    /// Reads the new completions, without running the model.
    pub fn roce_poll(&self, end: &mut End) -> Vec<Cqe> {
        let memory = Words(&self.ram[end.nic], end.cq_page);
        let entries = std::iter::from_fn(|| end.completions.next_cqe(&memory))
            .take(2 * DEPTH as usize)
            .collect();
        end.completions.release(&memory);
        entries
    }

    /// Lets `micros` pass, and returns the statuses of the new completions.
    pub fn statuses(&mut self, end: &mut End, micros: u64) -> Vec<u8> {
        self.pass(micros);
        self.roce_poll(end)
            .iter()
            .map(|entry| entry.status)
            .collect()
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Just enough of a driver for the RoCE device. The code for the rings is in `ferry_abi`, and is
//! the same that the kernel driver and the libibverbs provider use.
//!
//! The *rig* is the test bench of the device model: two emulated NICs, 0 and 1, each with a guest's
//! memory, and a simulated clock. To *run the model* is to let the NICs do the work that is due.

use crate::{
    NICS, Rig, gid,
    ram::{PAGE_SHIFT, PAGE_SIZE, Ram},
};
use ferry_abi::{
    Split64,
    admin::{
        AllocPd, AllocUar, AqEntry, CqId, CtrlBuffInfo, EqId, Key, PdId, QpState, RegMr, UarId,
    },
    event::AenqGroup,
    roce::{
        UAR_SIZE, access,
        admin::{CreateCq, CreateQp, ModifyQp, QpAttr, QpNumber, QpType, SetGid},
        event::{self, ObjectEvent, PageFault},
        io::{AddressVector, Cqe, DatagramSegment, RdmaSegment, SendWqe, Sge, WcStatus, WqeOpcode},
        queue::{Barrier, CompletionRing, CqeFormat, QueueMemory, RingLayout, WorkRing},
    },
};
use ferry_device::mac_address;
use zerocopy::IntoBytes;

/// The depth of a send queue and of a receive queue.
pub const DEPTH: u32 = 8;
pub const CQ_DEPTH: u32 = 2 * DEPTH;
/// The Q_Key of every QP. The value is arbitrary.
pub const QKEY: u32 = 0x1234;
/// The access flags of an endpoint's MR.
pub const ALL_ACCESS: u8 = !(access::FLUSH_PERSISTENT | access::ON_DEMAND);
/// Each NIC's only event queue (EQ) for completion events, and its interrupt vector.
pub const EQ: EqId = EqId(0);
pub const EQ_VECTOR: u8 = 1;

const EQ_DEPTH: u32 = 4;
const MAX_SGE: u32 = 3;
const MAX_INLINE_DATA: u32 = 64;

/// The memory of a queue, which is contiguous from `address` on.
pub struct QueueRam<'a> {
    ram: &'a Ram,
    address: u64,
}

impl QueueRam<'_> {
    fn word_address(&self, word: usize) -> u64 {
        self.address + (word * size_of::<u64>()) as u64
    }
}

impl QueueMemory for QueueRam<'_> {
    fn get(&self, word: usize) -> u64 {
        self.ram.read_value(self.word_address(word))
    }

    fn set(&self, word: usize, value: u64) {
        self.ram.write(self.word_address(word), value.as_bytes());
    }

    fn barrier(&self, _: Barrier) {}
}

/// A RoCE QP with a UAR (a doorbell page), a PD, a CQ and a buffer of its own.
#[derive(Clone, Copy)]
pub struct Endpoint {
    pub nic: usize,
    pub pd: PdId,
    pub uar: UarId,
    pub cqn: CqId,
    pub qp_num: QpNumber,
    pub qp_type: QpType,
    /// An SGE that covers a whole MR, which has [`ALL_ACCESS`].
    pub buffer: Sge,
    /// The address of the page with the CQ, and of the page with both work queues.
    pub cq_page: u64,
    pub qp_page: u64,
    pub cq: CompletionRing,
    pub sq: WorkRing,
    pub rq: WorkRing,
}

/// Describes the memory of a queue that fits in the page at `address`, for an admin command.
pub fn single_page(address: u64) -> CtrlBuffInfo {
    CtrlBuffInfo {
        length: 0,
        address: Split64::new(address),
    }
}

/// Returns the address vector that leads straight to `nic`.
pub fn av_of(nic: usize) -> AddressVector {
    AddressVector {
        dgid: gid(nic),
        dmac: mac_address(nic),
        hop_limit: 64,
        ..Default::default()
    }
}

/// Returns the *segment* of a WQE, the part that depends on its opcode, for an access to the start
/// of the peer's buffer `remote`.
pub fn rdma_segment(remote: Sge) -> RdmaSegment {
    RdmaSegment {
        remote_addr: remote.addr.get(),
        rkey: remote.key,
        ..Default::default()
    }
}

/// Returns a signaled WQE with `segment`.
pub fn wqe_with<S: IntoBytes + zerocopy::Immutable>(opcode: WqeOpcode, segment: &S) -> SendWqe {
    let mut wqe = SendWqe {
        opcode: opcode as u8,
        flags: SendWqe::SIGNALED,
        ..Default::default()
    };
    wqe.set_segment(segment);
    wqe
}

/// Returns a signaled WQE for a connected QP that accesses `remote`. A send ignores `remote`.
pub fn wqe(opcode: WqeOpcode, remote: Sge) -> SendWqe {
    wqe_with(opcode, &rdma_segment(remote))
}

/// Returns the segment of a datagram with [`QKEY`].
pub fn datagram_segment(av: AddressVector, remote_qpn: QpNumber) -> DatagramSegment {
    DatagramSegment {
        av,
        remote_qpn,
        remote_qkey: QKEY,
        reserved: 0,
    }
}

/// Returns the signaled WQE of a datagram with [`QKEY`].
pub fn datagram_wqe(av: AddressVector, remote_qpn: QpNumber) -> SendWqe {
    wqe_with(WqeOpcode::Send, &datagram_segment(av, remote_qpn))
}

/// Returns the command that makes `gid(nic)` the first entry of a NIC's GID table, without a VLAN.
pub fn default_gid_entry(nic: usize) -> SetGid {
    SetGid {
        gid: gid(nic),
        index: 0,
        mac: mac_address(nic),
        vlan_id: 0,
    }
}

impl Rig {
    /// Like [`Self::new`], for RoCE NICs on which [`Self::start_port`] has been called.
    pub fn roce(settings: &str) -> Self {
        let mut rig = Self::new(&format!("roce {settings}"));
        for nic in NICS {
            rig.start_port(nic);
        }
        rig
    }

    /// Gives a RoCE NIC its GID and its armed [`EQ`], and enables all asynchronous events but
    /// keep-alives.
    pub fn start_port(&mut self, nic: usize) {
        self.enable_events(nic, event::GROUPS & !AenqGroup::KeepAlive.bit());
        self.admin(nic, default_gid_entry(nic));
        self.create_eq(nic, EQ_VECTOR, EQ_DEPTH);
        // Consume the event with the port's first state.
        self.run_once();
        self.take_events(nic);
    }

    /// Returns the memory of the queue at `address`.
    pub fn queue_ram(&self, nic: usize, address: u64) -> QueueRam<'_> {
        QueueRam {
            ram: &self.ram[nic],
            address,
        }
    }

    /// Runs the model once, and consumes the new asynchronous events. Returns those of CQs, QPs and
    /// SRQs, each with its object's number.
    pub fn take_object_events(&mut self, nic: usize) -> Vec<(ObjectEvent, u32)> {
        self.run_once();
        self.take_events(nic)
            .iter()
            .filter(|event| event.group == AenqGroup::Object as u16)
            .map(|event| {
                (
                    ObjectEvent::from_raw(event.syndrome).unwrap(),
                    event.data[0],
                )
            })
            .collect()
    }

    /// Consumes the new asynchronous events, and returns the page faults among them.
    pub fn take_page_faults(&mut self, nic: usize) -> Vec<PageFault> {
        self.take_events(nic)
            .iter()
            .filter(|event| event.group == AenqGroup::PageFault as u16)
            .map(|event| zerocopy::transmute!(event.data))
            .collect()
    }

    /// Registers `length` new bytes. The MR's addresses are equal to its DMA addresses.
    pub fn roce_reg_mr(&mut self, nic: usize, pd: PdId, length: u32, permissions: u8) -> Sge {
        let address = self.ram[nic].alloc(length.into());
        let pages: Vec<u64> = (address..address + u64::from(length))
            .step_by(PAGE_SIZE as usize)
            .collect();
        let addr = Split64::new(address);
        let mut command = RegMr {
            pd,
            permissions,
            phys_page_size_shift: PAGE_SHIFT,
            iova: addr,
            mr_length: Split64::new(length.into()),
            ..Default::default()
        };
        command.set_control_buffer(CtrlBuffInfo {
            length: pages.as_bytes().len() as u32,
            address: Split64::new(self.ram[nic].alloc_with(pages.as_bytes())),
        });
        let reply = self
            .try_admin_with_flags(nic, command, AqEntry::CTRL_DATA)
            .unwrap();
        Sge {
            length,
            key: reply.lkey,
            addr,
        }
    }

    /// Registers an on-demand paging MR for all addresses, with no page yet, and returns its key.
    pub fn reg_implicit_odp_mr(&mut self, endpoint: &Endpoint) -> Key {
        let command = RegMr {
            pd: endpoint.pd,
            permissions: ALL_ACCESS | access::ON_DEMAND,
            phys_page_size_shift: PAGE_SHIFT,
            mr_length: Split64::new(u64::MAX),
            ..Default::default()
        };
        self.admin(endpoint.nic, command).lkey
    }

    /// Creates an endpoint whose QP is in the reset state.
    pub fn roce_endpoint(&mut self, nic: usize, qp_type: QpType, buffer_size: u32) -> Endpoint {
        self.roce_endpoint_with(nic, qp_type, buffer_size, |_, _| {})
    }

    /// Like [`Self::roce_endpoint`], but `adjust` can change the QP's command first.
    pub fn roce_endpoint_with(
        &mut self,
        nic: usize,
        qp_type: QpType,
        buffer_size: u32,
        adjust: impl FnOnce(&mut Self, &mut CreateQp),
    ) -> Endpoint {
        let pd = self.admin(nic, AllocPd {});
        let uar = self.admin(nic, AllocUar {});
        let cq_page = self.ram[nic].alloc(PAGE_SIZE);
        let qp_page = self.ram[nic].alloc(PAGE_SIZE);
        let create_cq = CreateCq {
            memory: single_page(cq_page),
            depth: CQ_DEPTH,
            eqn: EQ,
            flags: 0,
        };
        let cqn = self.admin(nic, create_cq);
        let sq = RingLayout::for_send_queue(DEPTH, MAX_SGE, MAX_INLINE_DATA).unwrap();
        let rq = RingLayout::for_recv_queue(DEPTH, MAX_SGE).unwrap();
        let mut create_qp = CreateQp {
            memory: single_page(qp_page),
            sq,
            rq,
            // The NIC copies a work queue's cookie to its CQEs. The values are arbitrary.
            send_cookie: 1,
            recv_cookie: 2,
            send_cq: cqn,
            recv_cq: cqn,
            pd,
            uar,
            qp_type: qp_type as u8,
            ..Default::default()
        };
        adjust(self, &mut create_qp);
        let qp_num = self.admin(nic, create_qp);
        Endpoint {
            nic,
            pd,
            uar,
            cqn,
            qp_num,
            qp_type,
            buffer: self.roce_reg_mr(nic, pd, buffer_size, ALL_ACCESS),
            cq_page,
            qp_page,
            cq: CompletionRing::new(RingLayout::for_cq(CQ_DEPTH, CqeFormat::Plain).unwrap()),
            // The send queue is at offset 0 of the page, and the receive queue follows it.
            sq: WorkRing::new(0, sq),
            rq: WorkRing::new(sq.queue_size(), rq),
        }
    }

    /// Takes a QP from the reset state to RTS, with the QP `dest_qp_num` on `peer_nic` as its peer.
    pub fn connect_qp(
        &mut self,
        nic: usize,
        qp_num: QpNumber,
        peer_nic: usize,
        dest_qp_num: QpNumber,
    ) {
        let mut attr = QpAttr {
            // Every attribute but `EN_SQD_ASYNC_NOTIFY`, which is the mask's highest bit.
            attr_mask: QpAttr::EN_SQD_ASYNC_NOTIFY - 1,
            av: av_of(peer_nic),
            qkey: QKEY,
            dest_qp_num,
            qp_access_flags: access::REMOTE,
            // 1024 bytes.
            path_mtu: 3,
            // About 4.2 ms.
            timeout: 10,
            retry_cnt: 2,
            rnr_retry: 2,
            // 1.28 ms.
            min_rnr_timer: 14,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            ..Default::default()
        };
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            attr.qp_state = state as u8;
            self.admin(nic, ModifyQp { qp_num, attr });
        }
    }

    /// Takes the QPs of two endpoints to RTS, each with the other as its peer.
    pub fn connect_endpoints(&mut self, local: &Endpoint, peer: &Endpoint) {
        self.connect_qp(local.nic, local.qp_num, peer.nic, peer.qp_num);
        self.connect_qp(peer.nic, peer.qp_num, local.nic, local.qp_num);
    }

    /// Sets the attributes that `attr.attr_mask` selects.
    pub fn roce_modify_qp(&mut self, endpoint: &Endpoint, attr: QpAttr) {
        let qp_num = endpoint.qp_num;
        self.admin(endpoint.nic, ModifyQp { qp_num, attr });
    }

    /// Creates two endpoints, on NICs 0 and 1, that are ready to send to each other.
    pub fn roce_pair(&mut self, qp_type: QpType, buffer_size: u32) -> [Endpoint; 2] {
        let [local, peer] = NICS.map(|nic| self.roce_endpoint(nic, qp_type, buffer_size));
        self.connect_endpoints(&local, &peer);
        [local, peer]
    }

    /// Hands the new WQEs of `ring` to the device. Returns whether a doorbell was needed, which it
    /// is unless the device is polling the ring.
    fn publish(&mut self, endpoint: &Endpoint, ring: &WorkRing) -> bool {
        let needs_doorbell = ring.publish(&self.queue_ram(endpoint.nic, endpoint.qp_page));
        if needs_doorbell {
            self.ring_doorbell(
                endpoint.nic,
                u32::from(endpoint.uar.0) * UAR_SIZE,
                endpoint.qp_num.0,
            );
        }
        needs_doorbell
    }

    /// Posts a send WQE, and returns whether a doorbell was needed.
    pub fn roce_post_send(
        &mut self,
        endpoint: &mut Endpoint,
        mut wqe: SendWqe,
        sg_list: &[Sge],
    ) -> bool {
        let memory = self.queue_ram(endpoint.nic, endpoint.qp_page);
        // `count` is the WQE's number of SGEs. That field is 0 here unless a fuzzer has corrupted
        // it, and `|=` preserves that corruption.
        wqe.count |= endpoint
            .sq
            .write_sg_list(&memory, sg_list.iter().copied())
            .unwrap();
        endpoint.sq.write_send_wqe(&memory, wqe);
        endpoint.sq.advance();
        self.publish(endpoint, &endpoint.sq)
    }

    pub fn roce_post_recv(&mut self, endpoint: &mut Endpoint, sg_list: &[Sge]) {
        let memory = self.queue_ram(endpoint.nic, endpoint.qp_page);
        // The CQE repeats the tag, which is the WQE's sequence number in its ring.
        let tag = endpoint.rq.head();
        endpoint
            .rq
            .write_recv_wqe(&memory, tag, sg_list.iter().copied())
            .unwrap();
        endpoint.rq.advance();
        self.publish(endpoint, &endpoint.rq);
    }

    /// Returns the new CQEs of an endpoint, without running the model.
    pub fn roce_poll_cq(&self, endpoint: &mut Endpoint) -> Vec<Cqe> {
        let memory = self.queue_ram(endpoint.nic, endpoint.cq_page);
        let cqes = std::iter::from_fn(|| endpoint.cq.next_cqe(&memory))
            .take(CQ_DEPTH as usize)
            .collect();
        endpoint.cq.release(&memory);
        cqes
    }

    /// Runs the model for `micros` microseconds, and returns the statuses of the new CQEs.
    pub fn statuses_after_us(&mut self, endpoint: &mut Endpoint, micros: u64) -> Vec<WcStatus> {
        self.run_for_us(micros);
        self.roce_poll_cq(endpoint)
            .iter()
            .map(|cqe| WcStatus::from_raw(cqe.status).unwrap())
            .collect()
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Queue pairs, and what is posted to them.

use crate::{Rig, admin::Reader, gid};
use ferry_abi::{Split64, admin::*, io::*};
use ferry_device::Region;
use zerocopy::{Immutable, IntoBytes, transmute};

/// Of send and receive queues. A sub-CQ holds twice as many.
pub const DEPTH: u32 = 64;
pub const QKEY: u32 = 0x1122_3344;
const BUFFER_SIZE: u32 = 16 << 10;

/// A QP in RTS with a UAR, a PD, a CQ and a buffer of its own.
#[derive(Clone, Copy)]
pub struct End {
    pub nic: usize,
    /// The commands that made the CQ and the QP.
    pub made: (CreateCq, CreateQp),
    pub pd: PdId,
    pub cq: CreateCqResp,
    pub qp: CreateQpResp,
    /// Allows every access.
    pub buffer: Sge,
    /// Where requests go.
    pub ah: AhId,
    pub peer: Qpn,
    index: usize,
}

pub(crate) struct Progress {
    sent: u32,
    posted: u32,
    sub_cqs: Vec<Reader>,
}

/// `length` bytes of `buffer`, from `offset`.
pub fn part(buffer: Sge, offset: u64, length: u32) -> Sge {
    Sge {
        length,
        addr: Split64::new(buffer.addr.get() + offset),
        ..buffer
    }
}

impl End {
    /// A descriptor for the peer. A read's or write's first buffer is the remote one.
    pub fn request(&self, operation: SendOpType, buffers: &[Sge]) -> TxWqe {
        let count = buffers.len() as u16 - u16::from(operation != SendOpType::Send);
        let (qpn, ah) = (self.peer, self.ah);
        let mut request = TxWqe {
            dest_qp_num: qpn,
            ah,
            length: count,
            qkey: QKEY,
            ..TxWqe::new(operation)
        };
        request.data[..size_of_val(buffers)].copy_from_slice(buffers.as_bytes());
        request
    }

    /// Sends the start of the buffer.
    pub fn message(&self, length: u32) -> TxWqe {
        self.request(SendOpType::Send, &[part(self.buffer, 0, length)])
    }

    /// A fast registration, or an invalidation.
    pub fn local(operation: SendOpType, registration: FastMrRegReq) -> TxWqe {
        TxWqe {
            data: transmute!(registration),
            ..TxWqe::new(operation)
        }
    }

    pub fn transition(&self, state: QpState) -> ModifyQp {
        ModifyQp {
            modify_mask: ModifyQp::QP_STATE | ModifyQp::QKEY,
            qp_handle: self.qp.qp_handle,
            qp_state: state as u32,
            qkey: QKEY,
            ..Default::default()
        }
    }
}

/// Gives a QP descriptors of 128 bytes.
pub fn widen(qp: &mut CreateQp) {
    (qp.send_queue_depth, qp.send_queue_ring_size) = (DEPTH, 2 * qp.send_queue_ring_size);
}

impl Rig {
    /// Makes an end, with commands that `adjust` may change first.
    pub fn open(&mut self, nic: usize, adjust: impl FnOnce(&mut CreateCq, &mut CreateQp)) -> End {
        let (pd, uar) = (self.admin(nic, AllocPd {}), self.admin(nic, AllocUar {}));
        let sub_cqs = self
            .admin(nic, GetFeature::<QueueAttrDesc1>::default())
            .sub_cqs_per_cq;
        let ring_size = u64::from(2 * DEPTH) * size_of::<Cqe>() as u64;
        let base = self.ram[nic].alloc(ring_size * u64::from(sub_cqs));
        let rq_bytes = DEPTH * size_of::<RxDesc>() as u32;
        let mut create_cq = CreateCq {
            cq_caps_2: (size_of::<Cqe>() / 4) as u8,
            sub_cq_depth: 2 * DEPTH as u16,
            base_addr: Split64::new(base),
            num_sub_cqs: sub_cqs,
            uar,
            ..Default::default()
        };
        let mut create_qp = CreateQp {
            pd,
            uar,
            qp_type: QpType::Srd as u8,
            rq_base_addr: Split64::new(self.ram[nic].alloc(rq_bytes.into())),
            recv_queue_ring_size: rq_bytes,
            send_queue_ring_size: DEPTH * size_of::<TxWqe>() as u32,
            ..Default::default()
        };
        adjust(&mut create_cq, &mut create_qp);
        let cq = self.admin(nic, create_cq);
        (create_qp.send_cq_idx, create_qp.recv_cq_idx) = (cq.cq_idx.0.into(), cq.cq_idx.0.into());
        let rings = (0..sub_cqs.into()).map(|n: u64| Reader::new(base + n * ring_size, 2 * DEPTH));
        self.progress.push(Progress {
            sent: 0,
            posted: 0,
            sub_cqs: rings.collect(),
        });
        let mut end = End {
            nic,
            made: (create_cq, create_qp),
            pd,
            cq,
            qp: self.admin(nic, create_qp),
            buffer: Sge::default(),
            ah: AhId::UNKNOWN,
            peer: Qpn(0),
            index: self.progress.len() - 1,
        };
        end.buffer = self.region(&end, BUFFER_SIZE, access::ALL);
        for command in self.restart(&end) {
            self.admin(nic, command);
        }
        end
    }

    /// Forgets what was posted, and returns the commands that take the QP through reset to RTS.
    pub fn restart(&mut self, end: &End) -> [ModifyQp; 4] {
        let progress = &mut self.progress[end.index];
        (progress.sent, progress.posted) = (0, 0);
        [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts].map(|to| end.transition(to))
    }

    /// Makes `from` send to `to`.
    pub fn aim(&mut self, from: &mut End, to: &End) {
        from.ah = self.admin(
            from.nic,
            CreateAh {
                dest_addr: gid(to.nic),
                pd: from.pd,
            },
        );
        from.peer = to.qp.qp_num;
    }

    /// Two ends that send to each other, on NIC 0 and on NIC `far`.
    pub fn pair_with(
        &mut self,
        far: usize,
        adjust: impl Fn(&mut CreateCq, &mut CreateQp),
    ) -> (End, End) {
        let (mut a, mut b) = (self.open(0, &adjust), self.open(far, &adjust));
        self.aim(&mut a, &b);
        self.aim(&mut b, &a);
        (a, b)
    }

    /// An SRD pair between the two NICs.
    pub fn pair(&mut self) -> (End, End) {
        self.pair_with(1, |_, _| {})
    }

    /// Registers new memory by its DMA addresses.
    pub fn region(&mut self, end: &End, length: u32, access: u8) -> Sge {
        let address = Split64::new(self.ram[end.nic].alloc(length.into()));
        let (pd, iova, size) = (end.pd, address, Split64::new(length.into()));
        let command = RegMr {
            pd,
            iova,
            mr_length: size,
            permissions: access,
            ..Default::default()
        };
        Sge {
            length,
            key: self.admin(end.nic, command).lkey,
            addr: address,
        }
    }

    /// Makes an armed EQ of [`DEPTH`] entries, and returns it with the command that made it.
    pub fn event_queue(&mut self, nic: usize, vector: u8) -> (EqId, CreateEq) {
        let base = Split64::new(self.ram[nic].alloc(crate::PAGE));
        let events = CreateEq::COMPLETION_EVENTS;
        let command = CreateEq {
            depth: DEPTH as u16,
            msix_vec: vector,
            entry_size_words: 4,
            base_addr: base,
            event_bitmask: events,
        };
        let eq = self.admin(nic, command);
        self.arm_eq(nic, eq);
        (eq, command)
    }

    pub fn arm_eq(&mut self, nic: usize, eq: EqId) {
        use ferry_abi::regs::{EQ_DB, EQ_DB_ARM};
        self.set_register(nic, EQ_DB, EQ_DB_ARM | u32::from(eq.0));
    }

    /// Fills a buffer from [`Self::region`] with bytes that do not repeat from page to page.
    pub fn fill(&mut self, end: &End, buffer: Sge) -> Vec<u8> {
        let bytes: Vec<u8> = (0..buffer.length).map(|at| (at % 251) as u8 + 1).collect();
        self.ram[end.nic].write(buffer.addr.get(), &bytes);
        bytes
    }

    pub fn bytes(&self, end: &End, buffer: Sge) -> Vec<u8> {
        self.ram[end.nic].read(buffer.addr.get(), buffer.length as usize)
    }

    /// Writes a descriptor without ringing, and returns the count for the doorbell.
    pub fn stage(&mut self, end: &End, request: impl IntoBytes + Immutable) -> u32 {
        let sent = &mut self.progress[end.index].sent;
        let offset = end.qp.llq_descriptors_offset
            + *sent % DEPTH * (end.made.1.send_queue_ring_size / DEPTH);
        self.network.write(
            end.nic,
            Region::SendQueues,
            offset.into(),
            request.as_bytes(),
        );
        *sent += 1;
        *sent
    }

    pub fn post(&mut self, end: &End, request: impl IntoBytes + Immutable) {
        let count = self.stage(end, request);
        self.ring(end.nic, end.qp.sq_db_offset, count);
    }

    /// Posts a receive whose descriptors `tamper` has had its way with.
    pub fn receive_with(
        &mut self,
        end: &End,
        id: u16,
        buffers: &[Sge],
        mut tamper: impl FnMut(&mut RxDesc),
    ) {
        let posted = &mut self.progress[end.index].posted;
        for (
            n,
            &Sge {
                length,
                key,
                addr: address,
            },
        ) in buffers.iter().enumerate()
        {
            let first = if n == 0 { RxDesc::FIRST } else { 0 };
            let last = if n + 1 == buffers.len() {
                RxDesc::LAST
            } else {
                0
            };
            let control = LKEY.put(key.0) | first | last;
            let mut descriptor = RxDesc {
                buf_addr: address,
                req_id: id,
                length: length as u16,
                lkey_ctrl: control,
            };
            tamper(&mut descriptor);
            let offset = u64::from(*posted % DEPTH) * size_of::<RxDesc>() as u64;
            self.ram[end.nic].write(
                end.made.1.rq_base_addr.get() + offset,
                descriptor.as_bytes(),
            );
            *posted += 1;
        }
        let count = *posted;
        self.ring(end.nic, end.qp.rq_db_offset, count);
    }

    /// Posts the end's buffer.
    pub fn receive(&mut self, end: &End, id: u16) {
        self.receive_with(end, id, &[end.buffer], |_| {});
    }

    /// The new entries of the end's CQ.
    pub fn poll(&mut self, end: &End) -> Vec<Cqe> {
        let rings = self.progress[end.index].sub_cqs.iter_mut();
        rings
            .flat_map(|ring| ring.drain::<Cqe>(&self.ram[end.nic]))
            .collect()
    }

    /// Runs the model until the end has a completion, which must come alone.
    #[track_caller]
    pub fn wait(&mut self, end: &End) -> Cqe {
        let mut next = Some(Default::default());
        for _ in 0..10_000 {
            match self.poll(end)[..] {
                [] => self.skip(next.expect("the model is idle, and nothing completed")),
                [entry] => return entry,
                ref entries => panic!("more than one completion: {entries:?}"),
            }
            next = self.step();
        }
        panic!("nothing completed");
    }

    /// Posts a request, and says how it ended.
    #[track_caller]
    pub fn perform(&mut self, end: &End, request: TxWqe) -> CompStatus {
        self.post(end, request);
        let entry = self.wait(end);
        assert_eq!(
            (entry.req_id, entry.qp_num),
            (request.req_id, end.qp.qp_num)
        );
        assert_eq!(entry.queue_type(), Some(QueueType::Send));
        CompStatus::from_raw(entry.status).unwrap()
    }
}

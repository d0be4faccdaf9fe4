// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Just enough of a driver for EFA's QPs: creating them, posting WQEs and polling CQEs.
//!
//! The *rig* is the test bench of the device model: two emulated NICs, 0 and 1, each with a guest's
//! memory, and a simulated clock. To *run the model* is to let the NICs do the work that is due.

use crate::{Rig, gid, ring::RingReader, sub_sge};
use ferry_abi::{
    Split64,
    admin::{
        AhId, AllocPd, AllocUar, CreateAh, CreateCq, CreateCqResp, CreateQp, CreateQpResp,
        DestroyQp, GetFeature, ModifyQp, PdId, QpState, QpType, Qpn, QueryQp, QueueAttrDesc1,
        RegMr, access,
    },
    io::{CompStatus, Cqe, FastMrRegReq, LKEY, QueueType, RxDesc, SendOpType, Sge, TxWqe},
};
use ferry_device::Region;
use std::time::Duration;
use zerocopy::{Immutable, IntoBytes, transmute};

/// The depth of a send queue and of a receive queue.
pub const DEPTH: u32 = 64;
/// The Q_Key of every QP. The value is arbitrary.
pub const QKEY: u32 = 0x1122_3344;
/// An EFA CQ consists of one or more rings, its *sub-CQs*. This is the depth of each sub-CQ.
const SUB_CQ_DEPTH: u32 = 2 * DEPTH;
const BUFFER_SIZE: u32 = 16 << 10;
/// How often [`Rig::wait_for_cqe`] runs the model before it gives up.
const MAX_RUNS_PER_WAIT: usize = 10_000;

/// An EFA QP in RTS, with a UAR (a doorbell page), a PD, a CQ and a buffer of its own.
#[derive(Clone, Copy)]
pub struct Endpoint {
    pub nic: usize,
    pub pd: PdId,
    /// The commands that have created the CQ and the QP, and the replies to them.
    pub create_cq: CreateCq,
    pub create_qp: CreateQp,
    pub cq: CreateCqResp,
    pub qp: CreateQpResp,
    /// An SGE that covers a whole MR, which allows every access.
    pub buffer: Sge,
    /// The destination of the endpoint's WQEs.
    pub ah: AhId,
    pub dest_qp_num: Qpn,
    /// The index of the endpoint's [`QueueState`] in the rig.
    state_index: usize,
}

/// The driver's positions in an endpoint's rings. The rig holds them, so that an [`Endpoint`] can
/// be copied freely.
pub(crate) struct QueueState {
    posted_sends: u32,
    posted_rx_descs: u32,
    sub_cqs: Vec<RingReader>,
}

impl Endpoint {
    /// Returns a signaled WQE for the peer, whose data area starts with `sges`. `length` is the
    /// number of local SGEs among them, or the number of bytes if the data is inline.
    fn wqe(&self, op_type: SendOpType, sges: &[Sge], length: u16) -> TxWqe {
        let mut wqe = TxWqe {
            dest_qp_num: self.dest_qp_num,
            ah: self.ah,
            length,
            qkey: QKEY,
            ..TxWqe::new(op_type)
        };
        wqe.data[..size_of_val(sges)].copy_from_slice(sges.as_bytes());
        wqe
    }

    /// Returns a WQE that sends `sg_list`.
    pub fn send_sges(&self, sg_list: &[Sge]) -> TxWqe {
        self.wqe(SendOpType::Send, sg_list, sg_list.len() as u16)
    }

    /// Returns a WQE that sends the first `length` bytes of the endpoint's buffer.
    pub fn send(&self, length: u32) -> TxWqe {
        self.send_sges(&[sub_sge(self.buffer, 0, length)])
    }

    /// Returns the WQE of an RDMA read or an RDMA write.
    pub fn rdma(&self, op_type: SendOpType, remote: Sge, local: Sge) -> TxWqe {
        let local_sge_count = 1;
        self.wqe(op_type, &[remote, local], local_sge_count)
    }

    pub fn rdma_write(&self, remote: Sge, local: Sge) -> TxWqe {
        self.rdma(SendOpType::RdmaWrite, remote, local)
    }

    pub fn rdma_read(&self, remote: Sge, local: Sge) -> TxWqe {
        self.rdma(SendOpType::RdmaRead, remote, local)
    }

    /// Returns a WQE with `length` bytes of inline data, which are zeros. It is an RDMA write to
    /// `remote` if that is given, and otherwise a send.
    pub fn inline_wqe(&self, remote: Option<Sge>, length: u16) -> TxWqe {
        let mut wqe = match remote {
            Some(remote) => self.wqe(SendOpType::RdmaWrite, &[remote], length),
            None => self.wqe(SendOpType::Send, &[], length),
        };
        wqe.ctrl |= TxWqe::INLINE_MSG;
        wqe
    }

    /// Returns the command that moves the QP to `state`.
    pub fn modify_to(&self, state: QpState) -> ModifyQp {
        ModifyQp {
            modify_mask: ModifyQp::QP_STATE | ModifyQp::QKEY,
            qp_handle: self.qp.qp_handle,
            qp_state: state as u32,
            qkey: QKEY,
            ..Default::default()
        }
    }
}

/// Returns the WQE of a fast registration or of an invalidation.
pub fn fast_mr_wqe(op_type: SendOpType, registration: FastMrRegReq) -> TxWqe {
    TxWqe {
        data: transmute!(registration),
        ..TxWqe::new(op_type)
    }
}

/// Makes `command` create a QP whose send WQEs have 128 bytes instead of 64.
pub fn use_wide_wqes(command: &mut CreateQp) {
    // The NIC takes the size of a WQE from the ring's size and its depth.
    command.send_queue_depth = DEPTH;
    command.send_queue_ring_size *= 2;
}

impl Rig {
    /// Creates an SRD endpoint that has no destination yet.
    pub fn create_endpoint(&mut self, nic: usize) -> Endpoint {
        self.create_endpoint_with(nic, |_, _| {})
    }

    /// Like [`Self::create_endpoint`], but `adjust` can change the commands for the CQ and the QP
    /// before they are run.
    pub fn create_endpoint_with(
        &mut self,
        nic: usize,
        adjust: impl FnOnce(&mut CreateCq, &mut CreateQp),
    ) -> Endpoint {
        let pd = self.admin(nic, AllocPd {});
        let uar = self.admin(nic, AllocUar {});
        let num_sub_cqs = self
            .admin(nic, GetFeature::<QueueAttrDesc1>::default())
            .sub_cqs_per_cq;
        let sub_cq_size = u64::from(SUB_CQ_DEPTH) * size_of::<Cqe>() as u64;
        let cq_address = self.ram[nic].alloc(sub_cq_size * u64::from(num_sub_cqs));
        let rq_size = DEPTH * size_of::<RxDesc>() as u32;
        let mut create_cq = CreateCq {
            // The size of a CQE in 32-bit words.
            cq_caps_2: (size_of::<Cqe>() / 4) as u8,
            sub_cq_depth: SUB_CQ_DEPTH as u16,
            base_addr: Split64::new(cq_address),
            num_sub_cqs,
            uar,
            ..Default::default()
        };
        let mut create_qp = CreateQp {
            pd,
            uar,
            qp_type: QpType::Srd as u8,
            rq_base_addr: Split64::new(self.ram[nic].alloc(rq_size.into())),
            recv_queue_ring_size: rq_size,
            send_queue_ring_size: DEPTH * size_of::<TxWqe>() as u32,
            ..Default::default()
        };
        adjust(&mut create_cq, &mut create_qp);
        let cq = self.admin(nic, create_cq);
        create_qp.send_cq_idx = cq.cq_idx.0.into();
        create_qp.recv_cq_idx = cq.cq_idx.0.into();

        let state_index = self.efa_queues.len();
        self.efa_queues.push(QueueState {
            posted_sends: 0,
            posted_rx_descs: 0,
            sub_cqs: (0..u64::from(num_sub_cqs))
                .map(|index| RingReader::new(cq_address + index * sub_cq_size, SUB_CQ_DEPTH))
                .collect(),
        });
        let mut endpoint = Endpoint {
            nic,
            pd,
            create_cq,
            create_qp,
            cq,
            qp: self.admin(nic, create_qp),
            buffer: Sge::default(),
            ah: AhId::UNKNOWN,
            dest_qp_num: Qpn(0),
            state_index,
        };
        endpoint.buffer = self.reg_mr(&endpoint, BUFFER_SIZE, access::ALL);
        self.restart_qp(&endpoint);
        endpoint
    }

    /// Forgets what has been posted to a QP. Returns the commands that take the QP through the
    /// reset state to RTS, for the caller to run.
    pub fn prepare_restart(&mut self, endpoint: &Endpoint) -> [ModifyQp; 4] {
        let state = &mut self.efa_queues[endpoint.state_index];
        state.posted_sends = 0;
        state.posted_rx_descs = 0;
        [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts]
            .map(|state| endpoint.modify_to(state))
    }

    /// Takes a QP through the reset state to RTS.
    pub fn restart_qp(&mut self, endpoint: &Endpoint) {
        for command in self.prepare_restart(endpoint) {
            self.admin(endpoint.nic, command);
        }
    }

    pub fn set_qp_state(&mut self, endpoint: &Endpoint, state: QpState) {
        self.admin(endpoint.nic, endpoint.modify_to(state));
    }

    pub fn qp_state(&mut self, endpoint: &Endpoint) -> QpState {
        let qp_handle = endpoint.qp.qp_handle;
        let attr = self.admin(endpoint.nic, QueryQp { qp_handle });
        QpState::from_raw(attr.qp_state).unwrap()
    }

    pub fn destroy_qp(&mut self, endpoint: &Endpoint) {
        let qp_handle = endpoint.qp.qp_handle;
        self.admin(endpoint.nic, DestroyQp { qp_handle });
    }

    /// Creates an AH for `peer`, and makes `peer` the destination of the WQEs of `endpoint`.
    pub fn set_destination(&mut self, endpoint: &mut Endpoint, peer: &Endpoint) {
        let command = CreateAh {
            dest_addr: gid(peer.nic),
            pd: endpoint.pd,
        };
        endpoint.ah = self.admin(endpoint.nic, command);
        endpoint.dest_qp_num = peer.qp.qp_num;
    }

    /// Creates two endpoints that send to each other, on NIC 0 and on `peer_nic`. `adjust` can
    /// change both endpoints' commands for the CQ and the QP.
    pub fn create_pair_with(
        &mut self,
        peer_nic: usize,
        adjust: impl Fn(&mut CreateCq, &mut CreateQp),
    ) -> (Endpoint, Endpoint) {
        let mut local = self.create_endpoint_with(0, &adjust);
        let mut peer = self.create_endpoint_with(peer_nic, &adjust);
        self.set_destination(&mut local, &peer);
        self.set_destination(&mut peer, &local);
        (local, peer)
    }

    /// Creates two endpoints of `qp_type` that send to each other, on NICs 0 and 1.
    pub fn create_pair(&mut self, qp_type: QpType) -> (Endpoint, Endpoint) {
        self.create_pair_with(1, |_, command| command.qp_type = qp_type as u8)
    }

    /// Creates two SRD endpoints that send to each other, on NICs 0 and 1.
    pub fn srd_pair(&mut self) -> (Endpoint, Endpoint) {
        self.create_pair(QpType::Srd)
    }

    /// Creates two SRD endpoints that send to each other, both on NIC 0.
    pub fn loopback_pair(&mut self) -> (Endpoint, Endpoint) {
        self.create_pair_with(0, |_, _| {})
    }

    /// Registers `length` new bytes in an endpoint's PD, and returns an SGE for all of them. The
    /// MR's addresses are DMA addresses.
    pub fn reg_mr(&mut self, endpoint: &Endpoint, length: u32, permissions: u8) -> Sge {
        let addr = Split64::new(self.ram[endpoint.nic].alloc(length.into()));
        let command = RegMr {
            pd: endpoint.pd,
            iova: addr,
            mr_length: Split64::new(length.into()),
            permissions,
            ..Default::default()
        };
        let key = self.admin(endpoint.nic, command).lkey;
        Sge { length, key, addr }
    }

    /// Writes a send WQE without ringing the doorbell, and returns the value for the doorbell.
    /// EFA's send queues are in a BAR of the NIC, and not in guest memory.
    pub fn write_send_wqe(&mut self, endpoint: &Endpoint, wqe: impl IntoBytes + Immutable) -> u32 {
        let state = &mut self.efa_queues[endpoint.state_index];
        let wqe_size = endpoint.create_qp.send_queue_ring_size / DEPTH;
        let offset = endpoint.qp.llq_descriptors_offset + state.posted_sends % DEPTH * wqe_size;
        self.network.write(
            endpoint.nic,
            Region::SendQueues,
            offset.into(),
            wqe.as_bytes(),
        );
        state.posted_sends += 1;
        state.posted_sends
    }

    pub fn post_send(&mut self, endpoint: &Endpoint, wqe: impl IntoBytes + Immutable) {
        let doorbell = self.write_send_wqe(endpoint, wqe);
        self.ring_doorbell(endpoint.nic, endpoint.qp.sq_db_offset, doorbell);
    }

    /// Posts a receive of the endpoint's whole buffer. Its CQE will carry `req_id`.
    pub fn post_recv(&mut self, endpoint: &Endpoint, req_id: u16) {
        self.post_recv_sges(endpoint, req_id, &[endpoint.buffer]);
    }

    pub fn post_recv_sges(&mut self, endpoint: &Endpoint, req_id: u16, sg_list: &[Sge]) {
        self.post_recv_tampered(endpoint, req_id, sg_list, |_| {});
    }

    /// Posts a receive, which has one descriptor for each SGE. `tamper` can change each descriptor.
    pub fn post_recv_tampered(
        &mut self,
        endpoint: &Endpoint,
        req_id: u16,
        sg_list: &[Sge],
        mut tamper: impl FnMut(&mut RxDesc),
    ) {
        let state = &mut self.efa_queues[endpoint.state_index];
        for (index, sge) in sg_list.iter().enumerate() {
            let mut desc = RxDesc {
                buf_addr: sge.addr,
                req_id,
                length: sge.length as u16,
                lkey_ctrl: LKEY.put(sge.key.0),
            };
            if index == 0 {
                desc.lkey_ctrl |= RxDesc::FIRST;
            }
            if index + 1 == sg_list.len() {
                desc.lkey_ctrl |= RxDesc::LAST;
            }
            tamper(&mut desc);
            let offset = u64::from(state.posted_rx_descs % DEPTH) * size_of::<RxDesc>() as u64;
            self.ram[endpoint.nic].write(
                endpoint.create_qp.rq_base_addr.get() + offset,
                desc.as_bytes(),
            );
            state.posted_rx_descs += 1;
        }
        let doorbell = state.posted_rx_descs;
        self.ring_doorbell(endpoint.nic, endpoint.qp.rq_db_offset, doorbell);
    }

    /// Returns the new CQEs of an endpoint, without running the model.
    pub fn poll_cq(&mut self, endpoint: &Endpoint) -> Vec<Cqe> {
        let mut cqes = Vec::new();
        for sub_cq in &mut self.efa_queues[endpoint.state_index].sub_cqs {
            cqes.extend(sub_cq.drain::<Cqe>(&self.ram[endpoint.nic]));
        }
        cqes
    }

    /// Runs the model until an endpoint has a CQE, and asserts that it has only one.
    #[track_caller]
    pub fn wait_for_cqe(&mut self, endpoint: &Endpoint) -> Cqe {
        let mut next_run = Some(Duration::ZERO);
        for _ in 0..MAX_RUNS_PER_WAIT {
            let cqes = self.poll_cq(endpoint);
            assert!(cqes.len() <= 1, "more than one completion: {cqes:?}");
            if let Some(&cqe) = cqes.first() {
                return cqe;
            }
            self.advance_clock(next_run.expect("the model is idle, and nothing has completed"));
            next_run = self.run_once();
        }
        panic!("nothing has completed");
    }

    /// Like [`Self::wait_for_cqe`], but returns only the CQE's status.
    #[track_caller]
    pub fn wait_for_status(&mut self, endpoint: &Endpoint) -> CompStatus {
        CompStatus::from_raw(self.wait_for_cqe(endpoint).status).unwrap()
    }

    /// Posts a send WQE, waits for its CQE, and returns its status.
    #[track_caller]
    pub fn execute(&mut self, endpoint: &Endpoint, wqe: TxWqe) -> CompStatus {
        self.post_send(endpoint, wqe);
        let cqe = self.wait_for_cqe(endpoint);
        assert_eq!(cqe.req_id, wqe.req_id);
        assert_eq!(cqe.qp_num, endpoint.qp.qp_num);
        assert_eq!(cqe.queue_type(), Some(QueueType::Send));
        CompStatus::from_raw(cqe.status).unwrap()
    }
}

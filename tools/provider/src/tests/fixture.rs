// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Verbs objects for the tests, with safe wrappers of their verbs and the device's view of their
//! queues.
//!
//! The objects are never destroyed, unless a test calls a destroy verb itself. So every pointer in
//! this module is live.
//!
//! An entry's *count* is its sequence number in its ring, from 0. A CQE names its work queue by a
//! *cookie*, which the provider chooses, and its WR by a *tag*. In a QP's own queues the tag is the
//! WQE's count.

use super::fake_kernel::last_driver_cmd;
use crate::{
    ah, bindings as c,
    context::{Context, DeviceInfo},
    cq,
    error::{Errno, Result, to_result},
    mapping::{Mapping, page_size},
    pd, qp, srq,
};
use ferry_abi::{
    admin::QpState,
    roce::{
        io::{Cqe, RecvWqe, SendWqe},
        queue::{CqeFormat, RingLayout, header},
        user::{CreateQpCmd, CreateSrqCmd, RingCmd},
    },
};
use std::{cell::Cell, ffi::c_int, ptr};
use zerocopy::{FromBytes, IntoBytes};

/// The device's limit for WRs in a queue and for CQEs in a CQ.
pub(super) const DEVICE_MAX_DEPTH: u32 = 64;
/// The `max_send_wr` and `max_recv_wr` of a QP, and the `max_wr` of an SRQ.
pub(super) const DEPTH: u32 = 4;
/// The SGEs that fit in each WQE.
pub(super) const MAX_SGE: usize = 5;
/// The inline bytes that fit in a send WQE.
pub(super) const MAX_INLINE: usize = 80;

/// A queue's memory, as the device accesses it.
#[derive(Clone, Copy)]
pub(super) struct DeviceQueue {
    address: u64,
    layout: RingLayout,
}

impl DeviceQueue {
    /// `address` must come from the command that has created the queue with `layout`.
    pub(super) fn new(address: u64, layout: RingLayout) -> Self {
        Self { address, layout }
    }

    fn pointer<T>(self, offset: usize) -> *mut T {
        assert!(offset + size_of::<T>() <= self.layout.queue_size());
        ptr::with_exposed_provenance_mut(self.address as usize + offset)
    }

    fn read<T: FromBytes>(self, offset: usize) -> T {
        // SAFETY: `pointer` has checked that the value lies in the queue, which is allocated.
        unsafe { self.pointer::<T>(offset).read_unaligned() }
    }

    fn write<T: IntoBytes>(self, offset: usize, value: T) {
        // SAFETY: `pointer` has checked that the value lies in the queue, which is allocated.
        unsafe { self.pointer::<T>(offset).write_unaligned(value) }
    }

    /// Writes one of the words of the queue's [`header`].
    pub(super) fn set_header(self, word: usize, value: u64) {
        self.write(word * size_of::<u64>(), value);
    }

    /// Returns the number of WQEs that the provider has published, or of CQEs that it has released.
    pub(super) fn count(self) -> u64 {
        self.read(header::COUNT * size_of::<u64>())
    }

    /// Reads the send WQE with this `count`, and the SGEs or inline data `T` that follow it.
    pub(super) fn send_wqe<T: FromBytes>(self, count: u32) -> (SendWqe, T) {
        let offset = self.layout.offset(count);
        (self.read(offset), self.read(offset + size_of::<SendWqe>()))
    }

    /// Reads the receive WQE with this `count`, and the SGEs `T` that follow it.
    pub(super) fn recv_wqe<T: FromBytes>(self, count: u32) -> (RecvWqe, T) {
        let offset = self.layout.offset(count);
        (self.read(offset), self.read(offset + size_of::<RecvWqe>()))
    }
}

/// Returns the object that a create verb has returned, or else its `errno`.
fn created<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() {
        return Err(Errno::last());
    }
    Ok(object)
}

/// An open context with a PD and a CQ.
pub(super) struct Device {
    context: &'static Context,
    pub(super) pd: *mut c::ibv_pd,
    pub(super) cq: *mut c::ibv_cq,
    pub(super) cq_queue: DeviceQueue,
    cqes_written: Cell<u32>,
}

impl Device {
    /// The depth of the CQ, which has timestamps.
    pub(super) const CQ_DEPTH: u32 = 8;

    pub(super) fn open() -> Self {
        let attr = c::ibv_device_attr {
            max_qp_wr: DEVICE_MAX_DEPTH as c_int,
            max_srq_wr: DEVICE_MAX_DEPTH as c_int,
            max_cqe: DEVICE_MAX_DEPTH as c_int,
            max_sge: MAX_SGE as c_int,
            max_srq_sge: MAX_SGE as c_int,
            ..Default::default()
        };
        let context: &Context = Box::leak(Box::new(Context::without_kernel(DeviceInfo {
            uar: Mapping::anonymous(page_size()).unwrap(),
            attr,
            max_inline_data: MAX_INLINE as u32,
        })));
        let mut cq_attr = c::ibv_cq_init_attr_ex {
            cqe: Self::CQ_DEPTH,
            wc_flags: c::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP.into(),
            ..Default::default()
        };
        // SAFETY: The context is never freed, and `cq_attr` names no objects.
        let cq = unsafe { cq::create_cq_ex(context.as_verbs(), &mut cq_attr) };
        let cq_layout = RingLayout::for_cq(Self::CQ_DEPTH, CqeFormat::Timestamped).unwrap();
        // Importing a PD needs no command to the kernel. The handle is arbitrary.
        let pd_handle = 1;
        Self {
            context,
            pd: pd::import_pd(context.as_verbs(), pd_handle),
            cq: created(cq).unwrap().cast(),
            cq_queue: DeviceQueue::new(last_driver_cmd::<RingCmd>().memory, cq_layout),
            cqes_written: Cell::new(0),
        }
    }

    /// Returns the QP number that has been written to the doorbell since the last call, or 0.
    pub(super) fn take_doorbell(&self) -> u32 {
        // SAFETY: The doorbell is the first word of the context's UAR, which stays mapped.
        unsafe { self.context.device.uar.start().cast::<u32>().replace(0) }
    }

    /// Returns the attributes of a QP of `qp_type` on this PD and CQ, which supports `ibv_wr_*()`.
    pub(super) fn qp_attr(&self, qp_type: c::ibv_qp_type) -> c::ibv_qp_init_attr_ex {
        c::ibv_qp_init_attr_ex {
            send_cq: self.cq,
            recv_cq: self.cq,
            cap: c::ibv_qp_cap {
                max_send_wr: DEPTH,
                max_recv_wr: DEPTH,
                max_send_sge: MAX_SGE as u32,
                max_recv_sge: MAX_SGE as u32,
                max_inline_data: MAX_INLINE as u32,
            },
            qp_type,
            comp_mask: c::IBV_QP_INIT_ATTR_PD | c::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: self.pd,
            send_ops_flags: c::IBV_QP_EX_WITH_SEND.into(),
            ..Default::default()
        }
    }

    /// Creates a QP in RTS. Unless the creation is meant to fail, `attr` must have the capacities
    /// of [`Self::qp_attr`].
    pub(super) fn create_qp(&self, mut attr: c::ibv_qp_init_attr_ex) -> Result<TestQp> {
        // SAFETY: The context and the objects in `attr` are never freed.
        let verbs = created(unsafe { qp::create_qp_ex(self.context.as_verbs(), &mut attr) })?;
        let cmd: CreateQpCmd = last_driver_cmd();
        // `max_inline_data` can be 0 here, because `MAX_INLINE` bytes fit in the room of the SGEs.
        let sq_layout = RingLayout::for_send_queue(DEPTH, MAX_SGE as u32, 0).unwrap();
        let rq_address = cmd.memory + sq_layout.queue_size() as u64;
        let has_rq = attr.cap.max_recv_wr > 0;
        let qp = TestQp {
            verbs,
            cmd,
            sq: DeviceQueue::new(cmd.memory, sq_layout),
            rq: has_rq.then(|| DeviceQueue::new(rq_address, recv_layout(DEPTH))),
        };
        qp.set_state(QpState::Rts);
        Ok(qp)
    }

    /// Creates a QP of `qp_type` in RTS.
    pub(super) fn qp(&self, qp_type: c::ibv_qp_type) -> TestQp {
        self.create_qp(self.qp_attr(qp_type)).unwrap()
    }

    /// Creates a basic SRQ.
    pub(super) fn srq(&self) -> TestSrq {
        let mut attr = c::ibv_srq_init_attr::default();
        attr.attr.max_wr = DEPTH;
        attr.attr.max_sge = MAX_SGE as u32;
        // SAFETY: The PD is never freed.
        let verbs = created(unsafe { srq::create_srq(self.pd, &mut attr) }).unwrap();
        let cmd: CreateSrqCmd = last_driver_cmd();
        TestSrq {
            verbs,
            queue: DeviceQueue::new(cmd.memory, recv_layout(DEPTH)),
        }
    }

    /// Creates an AH, which has the address vector [`AV`](super::fake_kernel::AV).
    pub(super) fn ah(&self) -> *mut c::ibv_ah {
        // SAFETY: The PD is never freed.
        created(unsafe { ah::create_ah(self.pd, &mut Default::default()) }).unwrap()
    }

    /// Appends `cqe` to the CQ, with its phase bit and a `timestamp`.
    pub(super) fn write_cqe_at_time(&self, mut cqe: Cqe, timestamp: u64) {
        let count = self.cqes_written.get();
        // The phase bit, bit 0 of `flags`, marks a CQE as new. It is 1 on the first pass over the
        // ring, and flips on each further pass.
        let is_even_pass = (count / Self::CQ_DEPTH) % 2 == 0;
        cqe.flags |= u8::from(is_even_pass);
        let offset = self.cq_queue.layout.offset(count);
        self.cq_queue.write(offset + size_of::<Cqe>(), timestamp);
        self.cq_queue.write(offset, cqe);
        self.cqes_written.set(count + 1);
    }

    /// Appends `cqe` to the CQ, with a timestamp of 0.
    pub(super) fn write_cqe(&self, cqe: Cqe) {
        self.write_cqe_at_time(cqe, 0);
    }

    /// Completes successfully the WR that has `tag` on the work queue that has `cookie`.
    pub(super) fn complete(&self, cookie: u32, tag: u32) {
        self.write_cqe(Cqe {
            cookie,
            tag,
            ..Default::default()
        });
    }

    /// Calls `ibv_poll_cq()` with room for `num_entries` completions.
    pub(super) fn poll(&self, num_entries: usize) -> Vec<c::ibv_wc> {
        let mut wcs = vec![c::ibv_wc::default(); num_entries];
        // SAFETY: The CQ is live, and `wcs` has `num_entries` elements.
        let polled = unsafe { cq::poll_cq(self.cq, num_entries as c_int, wcs.as_mut_ptr()) };
        wcs.truncate(polled as usize);
        wcs
    }

    /// Empties the CQ, and returns the `wr_id`s of its completions.
    pub(super) fn poll_wr_ids(&self) -> Vec<u64> {
        let wcs = self.poll(Self::CQ_DEPTH as usize);
        wcs.iter().map(|wc| wc.wr_id).collect()
    }
}

/// Returns the layout of a receive queue or an SRQ of `depth` WQEs.
pub(super) fn recv_layout(depth: u32) -> RingLayout {
    RingLayout::for_recv_queue(depth, MAX_SGE as u32).unwrap()
}

/// Returns an SGE whose fields are arbitrary, but differ from each other and for each `number`.
pub(super) fn test_sge(number: u32) -> c::ibv_sge {
    c::ibv_sge {
        addr: 0x1_0000_0000 + u64::from(number),
        length: 100 + number,
        lkey: 200 + number,
    }
}

/// Returns an unsignaled send WR without SGEs.
pub(super) fn send_wr(wr_id: u64, opcode: c::ibv_wr_opcode) -> c::ibv_send_wr {
    c::ibv_send_wr {
        wr_id,
        opcode,
        ..Default::default()
    }
}

fn recv_wr(wr_id: u64, sg_list: &[c::ibv_sge]) -> c::ibv_recv_wr {
    c::ibv_recv_wr {
        wr_id,
        next: ptr::null_mut(),
        sg_list: sg_list.as_ptr().cast_mut(),
        num_sge: sg_list.len() as c_int,
    }
}

/// A QP, with the device's view of its queues.
pub(super) struct TestQp {
    pub(super) verbs: *mut c::ibv_qp,
    /// The command that has created the QP, which holds the cookies of its queues.
    pub(super) cmd: CreateQpCmd,
    pub(super) sq: DeviceQueue,
    pub(super) rq: Option<DeviceQueue>,
}

impl TestQp {
    /// Reports `qp_state` to the provider, as the device does.
    pub(super) fn set_state(&self, qp_state: QpState) {
        self.sq.set_header(header::QP_STATE, qp_state as u64);
        if let Some(rq) = self.rq {
            rq.set_header(header::QP_STATE, qp_state as u64);
        }
    }

    /// Calls `ibv_modify_qp()` to enter the reset state.
    pub(super) fn reset(&self) -> Result {
        let mut attr = c::ibv_qp_attr {
            qp_state: c::IBV_QPS_RESET,
            ..Default::default()
        };
        // SAFETY: The QP is live.
        to_result(unsafe { qp::modify_qp(self.verbs, &mut attr, c::IBV_QP_STATE as c_int) })
    }

    /// Posts `wr` with `sg_list`. The objects in `wr` must be live, and the SGEs of an inline WR
    /// must describe readable memory.
    pub(super) fn post_send(&self, mut wr: c::ibv_send_wr, sg_list: &[c::ibv_sge]) -> Result {
        wr.sg_list = sg_list.as_ptr().cast_mut();
        wr.num_sge = sg_list.len() as c_int;
        // SAFETY: The QP is live, and `wr` is a list of one WR with `num_sge` SGEs.
        to_result(unsafe { qp::post_send(self.verbs, &mut wr, &mut ptr::null_mut()) })
    }

    /// Posts an unsignaled send of no bytes.
    pub(super) fn post_empty_send(&self, wr_id: u64) -> Result {
        self.post_send(send_wr(wr_id, c::IBV_WR_SEND), &[])
    }

    pub(super) fn post_recv(&self, wr_id: u64, sg_list: &[c::ibv_sge]) -> Result {
        let mut wr = recv_wr(wr_id, sg_list);
        // SAFETY: The QP is live, and `wr` is a list of one WR with `num_sge` SGEs.
        to_result(unsafe { qp::post_recv(self.verbs, &mut wr, &mut ptr::null_mut()) })
    }
}

/// An SRQ, with the device's view of the ring that it was created with.
pub(super) struct TestSrq {
    pub(super) verbs: *mut c::ibv_srq,
    pub(super) queue: DeviceQueue,
}

impl TestSrq {
    pub(super) fn post(&self, wr_id: u64, sg_list: &[c::ibv_sge]) -> Result {
        let mut wr = recv_wr(wr_id, sg_list);
        // SAFETY: The SRQ is live, and `wr` is a list of one WR with `num_sge` SGEs.
        to_result(unsafe { srq::post_srq_recv(self.verbs, &mut wr, &mut ptr::null_mut()) })
    }

    /// Calls `ibv_modify_srq()` to resize the SRQ, and returns its new `max_wr`.
    pub(super) fn resize(&self, max_wr: u32) -> Result<u32> {
        let mut attr = c::ibv_srq_attr {
            max_wr,
            ..Default::default()
        };
        // SAFETY: The SRQ is live.
        to_result(unsafe { srq::modify_srq(self.verbs, &mut attr, c::IBV_SRQ_MAX_WR as c_int) })?;
        Ok(attr.max_wr)
    }
}

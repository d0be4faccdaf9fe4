// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ibv_wr_*()`: a batch of WRs is posted as a whole, or not at all.
//!
//! The test plays the device. `device.complete(cookie, count)` writes a successful CQE: the
//! *cookie* names a work queue, and the *count* names a WQE by its sequence number in that queue,
//! from 0.
//!
//! A queue's `count()` is the number of WQEs that the provider has given to the device, and
//! `send_wqe(n)` reads WQE number `n`. A send WQE's own field `count` is its number of SGEs or of
//! inline bytes. The argument of `Batch::send` and of `post_empty_send` is an arbitrary `wr_id`.
//! Each work queue has room for `DEPTH` WRs.

use super::fixture::{DEPTH, Device, TestQp};
use crate::{
    bindings as c,
    error::{EINVAL, ENOMEM, Result, to_result},
};
use ferry_abi::{
    admin::QpState,
    roce::{
        access,
        io::{RdmaSegment, SendWqe, Sge, WqeOpcode},
    },
};
use zerocopy::transmute;

// These values are arbitrary, since no device executes the WQEs.
const LKEY: u32 = 7;
const LOCAL_ADDR: u64 = 0x1000;
const SGE_LENGTH: u32 = 32;
const RKEY: u32 = 7;
const REMOTE_ADDR: u64 = 0x1000;
const REMOTE_QPN: u32 = 9;
const REMOTE_QKEY: u32 = 0x1111;

/// A batch that this thread has started on a live QP.
struct Batch(*mut c::ibv_qp_ex);

/// Calls one of the functions in the `ibv_qp_ex` of a [`Batch`]. Pointers among the arguments must
/// be valid.
macro_rules! call {
    ($batch:expr, $function:ident($($argument:expr),*)) => {{
        let qp_ex = $batch.0;
        // SAFETY: The QP of a `Batch` is live.
        let function = unsafe { (*qp_ex).$function }.unwrap();
        // SAFETY: Only `Batch::start` calls `wr_start`, and nothing is called after the batch's
        // end.
        unsafe { function(qp_ex, $($argument),*) }
    }};
}

impl Batch {
    fn start(qp: &TestQp) -> Self {
        let batch = Self(qp.verbs.cast());
        call!(batch, wr_start());
        batch
    }

    /// Begins a send with `wr_id`.
    fn send(&self, wr_id: u64) {
        // SAFETY: The QP is live, and this thread is in the batch.
        unsafe { (*self.0).wr_id = wr_id };
        call!(self, wr_send());
    }

    fn complete(self) -> Result {
        to_result(call!(self, wr_complete()))
    }
}

#[test]
fn a_batch_is_published_when_it_is_completed() {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_RC);
    let batch = Batch::start(&qp);
    batch.send(10);
    call!(batch, wr_set_sge(LKEY, LOCAL_ADDR, SGE_LENGTH));
    batch.send(11);
    let mut data = *b"inline";
    let addr = data.as_mut_ptr().cast();
    call!(batch, wr_set_inline_data(addr, data.len()));
    assert_eq!(qp.sq.count(), 0);
    batch.complete().unwrap();
    assert_eq!(qp.sq.count(), 2);

    let (wqe, sge) = qp.sq.send_wqe::<Sge>(0);
    assert_eq!((wqe.flags, wqe.count), (0, 1));
    assert_eq!(
        (sge.key.0, sge.addr.get(), sge.length),
        (LKEY, LOCAL_ADDR, SGE_LENGTH)
    );
    let (wqe, inline_data) = qp.sq.send_wqe::<[u8; 6]>(1);
    assert_eq!((wqe.flags, wqe.count), (SendWqe::INLINE, 6));
    assert_eq!(inline_data, data);
    // WQE number 1 is the second WR, whose `wr_id` is 11.
    device.complete(qp.cmd.send_cookie, 1);
    assert_eq!(device.poll_wr_ids(), [11]);
}

#[test]
fn a_batch_that_overflows_the_queue_posts_nothing_and_frees_its_slots() {
    let qp = Device::open().qp(c::IBV_QPT_RC);
    let batch = Batch::start(&qp);
    // This is one WR more than the queue has room for.
    for wr_id in 0..=DEPTH {
        batch.send(wr_id.into());
    }
    assert_eq!(batch.complete(), Err(ENOMEM));
    assert_eq!(qp.sq.count(), 0);

    let batch = Batch::start(&qp);
    for wr_id in 0..DEPTH {
        batch.send(wr_id.into());
    }
    assert_eq!(batch.complete(), Ok(()));
}

#[test]
fn an_aborted_batch_posts_nothing_and_unlocks_the_queue() {
    let qp = Device::open().qp(c::IBV_QPT_RC);
    let batch = Batch::start(&qp);
    batch.send(1);
    batch.send(2);
    call!(batch, wr_abort());
    qp.post_empty_send(3).unwrap();
    assert_eq!(qp.sq.count(), 1);
}

#[test]
fn a_batch_fails_before_rts_or_with_a_setter_before_its_first_wr() {
    let qp = Device::open().qp(c::IBV_QPT_RC);
    let batch = Batch::start(&qp);
    call!(batch, wr_set_sge(LKEY, LOCAL_ADDR, SGE_LENGTH));
    batch.send(1);
    assert_eq!(batch.complete(), Err(EINVAL));

    qp.set_state(QpState::Rtr);
    let batch = Batch::start(&qp);
    batch.send(1);
    assert_eq!(batch.complete(), Err(EINVAL));
}

#[test]
fn each_datagram_of_a_batch_needs_its_own_destination() {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_UD);
    let ah = device.ah();
    let batch = Batch::start(&qp);
    batch.send(1);
    call!(batch, wr_set_ud_addr(ah, REMOTE_QPN, REMOTE_QKEY));
    batch.send(2);
    assert_eq!(batch.complete(), Err(EINVAL));

    let batch = Batch::start(&qp);
    batch.send(1);
    call!(batch, wr_set_ud_addr(ah, REMOTE_QPN, REMOTE_QKEY));
    assert_eq!(batch.complete(), Ok(()));
}

#[test]
fn a_flush_needs_a_placement_type_and_ignores_sges() {
    let qp = Device::open().qp(c::IBV_QPT_RC);
    let whole_mr = c::IBV_FLUSH_MR as u8;
    // The length is arbitrary.
    let length = 64;
    let no_type = 0;
    let batch = Batch::start(&qp);
    call!(
        batch,
        wr_flush(RKEY, REMOTE_ADDR, length, no_type, whole_mr)
    );
    assert_eq!(batch.complete(), Err(EINVAL));

    let batch = Batch::start(&qp);
    let global = c::IBV_FLUSH_GLOBAL as u8;
    call!(batch, wr_flush(RKEY, REMOTE_ADDR, length, global, whole_mr));
    call!(batch, wr_set_sge(LKEY, LOCAL_ADDR, SGE_LENGTH));
    batch.complete().unwrap();
    let (wqe, ()) = qp.sq.send_wqe(0);
    assert_eq!((wqe.opcode, wqe.count), (WqeOpcode::Flush as u8, 0));
    let segment: RdmaSegment = transmute!(wqe.segment);
    // A flush has its length in `operand`.
    assert_eq!(segment.operand, 64);
    assert_eq!(segment.placement_type, access::FLUSH_GLOBAL.into());
    assert!(segment.flushes_whole_mr());
}

#[test]
fn polling_in_the_middle_of_a_batch_makes_room_for_it() {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_RC);
    for wr_id in 0..DEPTH {
        qp.post_empty_send(wr_id.into()).unwrap();
    }
    device.complete(qp.cmd.send_cookie, 0);
    let batch = Batch::start(&qp);
    assert_eq!(device.poll_wr_ids(), [0]);
    batch.send(9);
    assert_eq!(batch.complete(), Ok(()));
}

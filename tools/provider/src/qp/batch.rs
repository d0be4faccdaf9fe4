// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The extended way to post send WRs, `ibv_wr_*()`.
//!
//! A thread is *in a batch* on a QP from `ibv_wr_start()` until `ibv_wr_complete()` or
//! `ibv_wr_abort()`, and holds the lock of the send queue for all that time. In a batch, a
//! *builder* such as `ibv_wr_send()` begins each WR, and *setters* such as `ibv_wr_set_sge()` add
//! to it. A WQE is therefore finished only when the next WR begins or the batch is completed.
//!
//! Builders and setters return nothing. The batch remembers the first error, and
//! `ibv_wr_complete()` then posts none of its WRs. The builders and setters are in [`verbs`].

mod verbs;

pub(super) use verbs::{set_ops, supported_send_ops};

use super::{Qp, SendQueue, send_wqe::accepts_sends, work_queue::Producer};
use crate::{
    bindings as c,
    error::{EINVAL, Errno, Result, ensure},
    lock::Guard,
    object::VerbsObject,
    queue_pages::RingMemory,
};
use ferry_abi::roce::{
    queue::WorkRing,
    wqe::{InvalidWr, SendWqeBuilder},
};
use std::{ffi::c_int, mem::ManuallyDrop};

/// The progress of the batch that a send queue is in.
#[derive(Default)]
pub(super) struct BatchState {
    /// The ring's head, which is the sequence number of its next WQE, at `ibv_wr_start()`. A failed
    /// or aborted batch rewinds the ring to here.
    start: u32,
    /// The unfinished WQE, whose slot at the head of the ring has been reserved.
    wqe: Option<SendWqeBuilder>,
    /// Whether `wqe` is a datagram, and `ibv_wr_set_ud_addr()` has not been called for it.
    needs_ud_addr: bool,
    /// The first error, which fails the whole batch.
    error: Option<Errno>,
}

/// Writes the unfinished WQE of the batch to the ring, if there is one.
#[inline(always)]
fn finish_wqe(sq: &SendQueue, producer: &mut Producer<BatchState>) -> Result {
    if let Some(wqe) = producer.batch.wqe.take() {
        ensure(!producer.batch.needs_ud_addr, EINVAL)?;
        let memory = sq.queue.memory;
        wqe.finish(&producer.ring, &memory);
        producer.ring.advance();
    }
    Ok(())
}

/// Returns the QP that starts with `qp_ex`, and its send queue.
///
/// # Safety
///
/// `qp_ex` must be a QP that is live for `'a`, and that has been passed to [`set_ops`].
#[inline(always)]
unsafe fn qp_and_sq<'a>(qp_ex: *mut c::ibv_qp_ex) -> (&'a Qp, &'a SendQueue) {
    // SAFETY: `set_ops` requires a `Qp`, and an `ibv_qp_ex` starts with its `ibv_qp`.
    let qp = unsafe { Qp::from_verbs(qp_ex.cast()) };
    // SAFETY: `set_ops` requires the QP to have a send queue.
    let sq = unsafe { qp.sq.as_ref().unwrap_unchecked() };
    (qp, sq)
}

/// Access to the batch that this thread is in, for the length of one `ibv_wr_*()` call.
struct Batch<'a> {
    /// A live QP, whose `wr_id` and `wr_flags` belong to this thread.
    qp_ex: *mut c::ibv_qp_ex,
    qp: &'a Qp,
    sq: &'a SendQueue,
    producer: ManuallyDrop<Guard<'a, Producer<BatchState>>>,
}

impl<'a> Batch<'a> {
    /// Continues the batch on `qp_ex`.
    ///
    /// # Safety
    ///
    /// This thread must be in a batch on `qp_ex`, and have no other `Batch` for it.
    #[inline(always)]
    unsafe fn resume(qp_ex: *mut c::ibv_qp_ex) -> Self {
        // SAFETY: A QP in a batch is live, and has got its `wr_start` from `set_ops`.
        let (qp, sq) = unsafe { qp_and_sq(qp_ex) };
        // SAFETY: `wr_start` has left the lock held by this thread, and only a `Batch` has a guard.
        let producer = unsafe { sq.queue.producer.resume() };
        Self {
            qp_ex,
            qp,
            sq,
            producer,
        }
    }

    /// Ends the batch. The send queue is unlocked when the result is dropped.
    #[inline(always)]
    fn end(self) -> Guard<'a, Producer<BatchState>> {
        ManuallyDrop::into_inner(self.producer)
    }

    /// Runs the body of a builder or a setter, and records its error. Does nothing if the batch has
    /// failed already.
    #[inline(always)]
    fn step(mut self, body: impl FnOnce(&SendQueue, &mut Producer<BatchState>) -> Result) {
        if self.producer.batch.error.is_some() {
            return;
        }
        if let Err(error) = body(self.sq, &mut self.producer) {
            self.producer.batch.error = Some(error);
        }
    }

    /// Finishes the previous WR and begins the next with `wqe`, or fails the batch if `wqe` is an
    /// error.
    #[inline(always)]
    fn try_begin_wr(self, wqe: Result<SendWqeBuilder>) {
        let qp_ex = self.qp_ex;
        self.step(|sq, producer| {
            finish_wqe(sq, producer)?;
            let mut wqe = wqe?;
            // SAFETY: The QP is live, and only the thread in the batch accesses `wr_flags`.
            let wr_flags = unsafe { (*qp_ex).wr_flags };
            sq.rules.apply(&mut wqe, wr_flags)?;
            // SAFETY: The QP is live, and only the thread in the batch accesses `wr_id`.
            let wr_id = unsafe { (*qp_ex).wr_id };
            sq.queue.wr_ids.reserve(&mut producer.ring, wr_id)?;
            producer.batch.wqe = Some(wqe);
            producer.batch.needs_ud_addr = sq.rules.qp_type.is_datagram();
            Ok(())
        });
    }

    /// Finishes the previous WR, and begins the next with `wqe`.
    #[inline(always)]
    fn begin_wr(self, wqe: SendWqeBuilder) {
        self.try_begin_wr(Ok(wqe));
    }

    /// Has `write` give the unfinished WQE its SGEs or inline data, unless its operation has no
    /// data.
    #[inline(always)]
    fn set_data(
        self,
        write: impl FnOnce(
            &mut SendWqeBuilder,
            &WorkRing,
            &RingMemory,
        ) -> std::result::Result<(), InvalidWr>,
    ) {
        self.step(|sq, producer| {
            let wqe = producer.batch.wqe.as_mut().ok_or(EINVAL)?;
            if wqe.has_data() {
                let memory = sq.queue.memory;
                write(wqe, &producer.ring, &memory)?;
            }
            Ok(())
        });
    }
}

/// Implements `ibv_wr_start()`.
///
/// # Safety
///
/// `qp_ex` must be a live QP that has been passed to [`set_ops`].
unsafe extern "C" fn wr_start(qp_ex: *mut c::ibv_qp_ex) {
    // SAFETY: `qp_ex` is live, and has been passed to `set_ops`.
    let (_, sq) = unsafe { qp_and_sq(qp_ex) };
    let mut producer = sq.queue.producer.lock();
    producer.batch.start = producer.ring.head();
    producer.batch.wqe = None;
    producer.batch.error = if accepts_sends(sq.queue.qp_state()) {
        None
    } else {
        Some(EINVAL)
    };
    producer.keep_locked();
}

/// Implements `ibv_wr_complete()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_complete(qp_ex: *mut c::ibv_qp_ex) -> c_int {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    let qp = batch.qp;
    let sq = batch.sq;
    let mut producer = batch.end();
    let start = producer.batch.start;
    let result = match producer.batch.error {
        Some(error) => Err(error),
        None => finish_wqe(sq, &mut producer),
    };
    if let Err(error) = result {
        producer.ring.rewind_to(start);
        return error.0;
    }
    if producer.ring.head() != start {
        sq.queue.publish(&producer.ring, qp.qp_num());
    }
    0
}

/// Implements `ibv_wr_abort()`.
///
/// # Safety
///
/// This thread must be in a batch on `qp_ex`.
unsafe extern "C" fn wr_abort(qp_ex: *mut c::ibv_qp_ex) {
    // SAFETY: This thread is in a batch on `qp_ex`.
    let batch = unsafe { Batch::resume(qp_ex) };
    let mut producer = batch.end();
    let start = producer.batch.start;
    producer.ring.rewind_to(start);
}

// SPDX-License-Identifier: GPL-2.0

//! Polls a kernel client's completion queue (CQ), and checks each completion that the driver gives.
//!
//! A completion names its work request (WR) by a *token*, which the driver got in place of the
//! client's `wr_id`. A *running post* is a call of a post verb that has not returned. The driver
//! still borrows that call's WRs, which the client may free once they complete, so their
//! completions must wait.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use super::{
    notifier::Notifier,
    outstanding::{Outcome, Outstanding, QueueKind, WrRecord},
    qp_ref::Ref, //
};
use crate::{
    bindings,
    support,
    values::wc::{Opcode, Status, Wc}, //
};
use core::mem::MaybeUninit;
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq}, //
};

/// A completion that the driver has given while a running post still borrowed its WR.
struct HeldWc {
    qp: Ref,
    wc: Wc,
}

/// The polling state of a kernel client's CQ.
///
/// A completion that must wait for a post to return is held here. The driver is not polled in the
/// meantime, so completions keep their order, and there is never a second one to hold.
#[pin_data]
pub(crate) struct Poller {
    /// The address of the CQ. It is never dereferenced, only compared with the CQs of a
    /// completion's QP.
    cq: usize,
    notifier: Arc<Notifier>,
    /// The lock is held for the whole of a poll.
    #[pin]
    held: SpinLockIrq<Option<HeldWc>>,
}

impl Poller {
    pub(crate) fn new(
        cq: *mut bindings::ib_cq,
        notifier: &Arc<Notifier>,
    ) -> Result<Pin<KBox<Self>>> {
        let poller = pin_init!(Self {
            cq: cq.addr(),
            notifier: notifier.clone(),
            held <- new_spinlock_irq!(None),
        });
        KBox::pin_init(poller, GFP_KERNEL)
    }

    /// Returns the queue of `qp` that `token` belongs to, if that queue may complete on this CQ.
    fn queue_of<'a>(&self, qp: &'a Ref, token: u64) -> Option<&'a Outstanding> {
        // The payload holds the outstanding WRs of a kernel client's QP. A process's QP has none.
        let queues = qp.0.payload.as_deref()?;
        queues.queue_of(token, self.cq)
    }

    /// Fills the start of `out` with completions, and returns how many there are.
    ///
    /// The held completion comes first, and then those that `poll_driver` pushes. An error of the
    /// driver is returned only if there is no completion to return.
    pub(crate) fn poll(
        &self,
        out: &mut [MaybeUninit<bindings::ib_wc>],
        poll_driver: impl FnOnce(&mut Completions<'_>) -> Result,
    ) -> Result<usize> {
        let mut held = self.held.lock();
        let held_earlier = held.take();
        let mut completions = Completions {
            out,
            filled: 0,
            poller: self,
            held: &mut held,
        };
        if let Some(HeldWc { qp, wc }) = held_earlier {
            // The WR may have been refused since, or its QP reset. `try_push` then fails, but the
            // driver is not at fault, so there is no warning.
            let _ = completions.try_push(&qp, &wc);
        }
        if completions.is_full() {
            return Ok(completions.filled);
        }
        match poll_driver(&mut completions) {
            Err(error) if completions.filled == 0 => Err(error),
            _ => Ok(completions.filled),
        }
    }

    /// Returns whether a client that has just armed the CQ must poll it again.
    ///
    /// While a completion waits for a post, the answer is no, and the client is notified when the
    /// post returns. If an interrupt handler polled until then, the interrupted post would never
    /// return.
    pub(crate) fn has_missed_events(&self, driver_has_more: bool) -> bool {
        let held = self.held.lock();
        let Some(HeldWc { qp, wc }) = &*held else {
            return driver_has_more;
        };
        let Some(queue) = self.queue_of(qp, wc.token) else {
            return true;
        };
        let is_waiting = queue.wait_if_borrowed(wc.token, &self.notifier);
        !is_waiting
    }
}

/// The array of `struct ib_wc` that a kernel client has passed to `ib_poll_cq`.
///
/// # Examples
///
/// ```
/// use rdma::wc::{Completions, Opcode, Status, Wc};
///
/// /// What a device writes to its ring when a receive completes.
/// struct Cqe {
///     token: u64,
///     byte_len: u32,
/// }
///
/// /// The body of a `poll_cq`, for a CQ that one QP's receives complete on.
/// fn poll(qp: &rdma::qp::Ref, ring: &mut impl Iterator<Item = Cqe>, out: &mut Completions<'_>) {
///     while !out.is_full() {
///         let Some(cqe) = ring.next() else { return };
///         let mut wc = Wc::new(cqe.token, Opcode::Recv, Status::Success);
///         wc.byte_len = cqe.byte_len;
///         out.push(qp, &wc);
///     }
/// }
/// ```
pub struct Completions<'a> {
    out: &'a mut [MaybeUninit<bindings::ib_wc>],
    /// The number of elements at the start of `out` that have been written.
    filled: usize,
    poller: &'a Poller,
    held: &'a mut Option<HeldWc>,
}

impl Completions<'_> {
    /// Returns whether no further completion can be pushed.
    ///
    /// Ask after every push: a completion that has to wait for a post ends the poll, whatever room
    /// is left.
    pub fn is_full(&self) -> bool {
        self.filled == self.out.len() || self.held.is_some()
    }

    /// Adds a completion of `qp`. It is dropped if the QP has been destroyed, or `self` is full.
    ///
    /// It is also dropped, with a warning, unless its token stands for an outstanding WR of `qp`
    /// that completes on this CQ. A WR stops being outstanding when it completes, when the driver
    /// refuses it, and when its QP is reset. An unsignaled WR also stops being outstanding when a
    /// later WR completes. A QP cannot complete a WR of its SRQ before the QP has first been
    /// modified.
    ///
    /// If the post of this WR, or of an earlier WR of its queue, is still running, the client gets
    /// the completion only after that post has returned.
    ///
    /// The client does not get the successful completion of an unsignaled WR. A received send whose
    /// `byte_len` exceeds the receive's buffers reaches the client as `IB_WC_GENERAL_ERR`.
    pub fn push(&mut self, qp: &Ref, wc: &Wc) {
        let pushed = self.try_push(qp, wc);
        if pushed.is_err() && support::may_log() {
            pr_warn!("dropped a completion that ends no outstanding request\n");
        }
    }

    /// Like [`Self::push`], but fails with `ENOENT` instead of warning.
    fn try_push(&mut self, qp: &Ref, wc: &Wc) -> Result {
        let raw_qp = qp.0.as_raw();
        if self.is_full() || raw_qp.is_null() {
            return Ok(());
        }
        let queue = self.poller.queue_of(qp, wc.token).ok_or(ENOENT)?;
        match queue.complete(wc.token, &self.poller.notifier) {
            Outcome::Completed(record) => self.write(raw_qp, &record, wc),
            Outcome::Borrowed => {
                *self.held = Some(HeldWc {
                    qp: qp.clone(),
                    wc: *wc,
                });
            }
            Outcome::Unknown => return Err(ENOENT),
        }
        Ok(())
    }

    /// Writes the completion of a WR to the client's array, if the client expects one.
    fn write(&mut self, qp: *mut bindings::ib_qp, record: &WrRecord, wc: &Wc) {
        let Some(slot) = self.out.get_mut(self.filled) else {
            return;
        };
        let mut wc = *wc;
        if wc.status == Status::Success {
            // An unsignaled WR need not have a valid `wr_cqe`, which the RDMA core would call
            // through. So its completion is dropped.
            if !record.signaled {
                return;
            }
            // A client reads `byte_len` bytes from a receive's buffers. So a length beyond the
            // buffers becomes an error. The bytes of an RDMA write with immediate data do not go to
            // those buffers.
            let filled_buffers = QueueKind::of_token(wc.token) == QueueKind::Recv
                && wc.opcode != Opcode::RecvRdmaWithImm;
            if filled_buffers && wc.byte_len > record.recv_length {
                wc.status = Status::GeneralErr;
            }
        }

        // SAFETY: `ib_wc` holds only integers and raw pointers.
        let out = slot.write(unsafe { core::mem::zeroed() });
        out.__bindgen_anon_1.wr_id = record.wr_id;
        out.qp = qp;
        wc.store(out);
        self.filled += 1;
    }
}

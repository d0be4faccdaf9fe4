// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What happens when a QP changes its state (IBA 10.3.1).
//!
//! Terms:
//!
//! - A queue's *header* precedes its ring in guest memory. Software and the device exchange their
//!   positions and flags there.
//! - An entry's *count* is its sequence number in its queue: the number of entries before it.
//! - "IBA" is volume 1 of the InfiniBand Architecture Specification.
//! - An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an
//!   EFA and the RoCE device have in common.
//! - `failure!` only logs a line, which `ferry run` shows if the user's program fails.

use super::{Qp, copy::RunningCopies};
use crate::{
    memory::GuestMemory,
    roce::{
        adapter::Adapter,
        queue::Queue,
        recv_queue::RecvSource,
        transport::{Psn, Responder, TransportAttr},
    },
};
use ferry_abi::{
    admin::QpState,
    roce::{admin::QpAttr, event::ObjectEvent, queue::header},
};
use std::{
    fmt,
    sync::atomic::{Ordering, fence},
};

/// Writes a QP's new state to the header of one of its queues.
fn publish_state(queue: &mut Queue, old_state: QpState, state: QpState, memory: &GuestMemory) {
    if old_state == QpState::Reset {
        // Counts do not restart at 0 after a reset. The device discards the old WQEs by moving on
        // to the count that software has posted up to.
        let count = queue
            .read_header(memory, header::COUNT)
            .unwrap_or(queue.count);
        queue.restart_at(count);
        queue.write_header(memory, header::SUCCEEDED, count);
    }
    queue.write_header(memory, header::QP_STATE, state as u32);
}

impl Qp {
    /// Moves the QP to `state`. In the error state, every WR has been flushed when this returns.
    pub(super) fn enter_state(&mut self, state: QpState, adapter: &mut Adapter) {
        let old_state = self.state;
        self.state = state;
        self.publish_state_to_queues(old_state, &adapter.nic.host.memory);
        match state {
            QpState::Reset => {
                self.reset(adapter);
                return;
            }
            QpState::Error if old_state != QpState::Error => self.stop_and_flush(adapter),
            QpState::Error | QpState::Sqe => self.flush_sends(adapter),
            QpState::Sqd => self.report_if_drained(adapter),
            _ => {}
        }
        self.wake_send_queue(&mut adapter.nic);
    }

    fn publish_state_to_queues(&mut self, old_state: QpState, memory: &GuestMemory) {
        if let RecvSource::Rq { queue, .. } = &self.rq.source {
            // A receive needs a doorbell only in the error state, where it has to be flushed.
            let is_polling = self.state != QpState::Error;
            queue.write_header(memory, header::DEVICE_POLLING, is_polling.into());
        }
        if let Some(sq) = &mut self.sq {
            publish_state(&mut sq.queue, old_state, self.state, memory);
        }
        if let RecvSource::Rq { queue, .. } = &mut self.rq.source {
            publish_state(queue, old_state, self.state, memory);
        }
    }

    fn reset(&mut self, adapter: &mut Adapter) {
        self.attr = QpAttr::default();
        self.transport_attr = TransportAttr::new(self.qp_type, &self.attr);
        if let Some(sq) = &mut self.sq {
            sq.stop_polling(&adapter.nic);
        }
        self.abandon_work(adapter);
    }

    /// Ends all access to guest memory through a QP that has just entered the error state, and
    /// flushes its WRs.
    fn stop_and_flush(&mut self, adapter: &mut Adapter) {
        // Cancel the copies to and from guest memory that have been allowed and have not run yet.
        adapter.nic.host.memory.revoke_grants();
        self.restart_responder(self.responder.expected_psn());
        self.running_copies = RunningCopies::default();
        // Software stores its count and then reads `DEVICE_POLLING`. After this barrier, a receive
        // is either seen by the flush below or followed by a doorbell.
        fence(Ordering::SeqCst);
        self.rq.flush(adapter);
        if matches!(self.rq.source, RecvSource::Srq { .. }) {
            adapter
                .events
                .add_for_object(ObjectEvent::QpLastWqeReached, self.qp_num.0);
        }
        self.flush_sends(adapter);
    }

    /// Makes the responder forget all requests, and expect `rq_psn`.
    pub(super) fn restart_responder(&mut self, rq_psn: Psn) {
        self.responder = Responder::new(rq_psn);
        self.rejection = None;
        self.running_copies.responder = None;
    }

    /// Stops all of the work of a QP that is reset or destroyed. Its own queues get no CQEs.
    pub(crate) fn abandon_work(&mut self, adapter: &mut Adapter) {
        if let Some(sq) = &mut self.sq {
            sq.abandon(self.index, &mut adapter.nic);
        }
        self.responder_turn.abandon(self.index, &mut adapter.nic);
        self.restart_responder(Psn::default());
        self.is_established = false;
        self.running_copies = RunningCopies::default();
        self.rq.abandon(adapter);
        adapter.page_faults.forget_qp(self.index);
        if let Some(checker) = &mut adapter.nic.checker {
            checker.forget_qp(self.qp_num.0);
        }
    }

    /// Raises the "SQ drained" event, if software has asked for it and the send queue has drained.
    pub(super) fn report_if_drained(&mut self, adapter: &mut Adapter) {
        // In the stored attributes, `sq_draining` holds software's `en_sqd_async_notify`.
        let wants_event = self.attr.sq_draining != 0;
        if wants_event && self.state == QpState::Sqd && !self.has_outstanding_sends() {
            self.attr.sq_draining = 0;
            adapter
                .events
                .add_for_object(ObjectEvent::SqDrained, self.qp_num.0);
        }
    }

    /// Enters the error state for a `reason` that no CQE reports, and raises `event` instead.
    pub(super) fn fail_with_event(
        &mut self,
        event: ObjectEvent,
        reason: &dyn fmt::Display,
        adapter: &mut Adapter,
    ) {
        if self.state == QpState::Error {
            return;
        }
        failure!(
            adapter.nic.host,
            "qp {:?} enters the error state: {reason}",
            self.qp_num
        );
        adapter.events.add_for_object(event, self.qp_num.0);
        self.enter_state(QpState::Error, adapter);
    }
}

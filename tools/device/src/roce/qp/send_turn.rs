// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The end of a send queue's turn, and the scheduling of its next turn.
//!
//! While a send queue has a turn coming soon, the device *polls* it: software can post without a
//! doorbell. An idle queue is polled for the NIC's `busy_poll_time`, and then asks for doorbells.
//! Under `ferry run --check`, software is always asked for doorbells.
//!
//! Terms:
//!
//! - A NIC serves its QPs round robin. In one *turn*, a QP sends up to 256 KiB.
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - The *link* is the code that carries bursts to other NICs, directly or as Ethernet frames.
//! - A *DMA grant* lets a long payload be copied from guest to guest while no NIC is locked.
//!   Whatever can take access away, such as an admin command, *revokes* the NIC's grants.
//! - An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an
//!   EFA and the RoCE device have in common.

use super::Qp;
use crate::{
    nic::{Counter, NEXT_RUN, Nic},
    roce::{adapter::Adapter, transport::Response, wr_error::DropReason},
};
use ferry_abi::admin::QpState;
use std::{
    sync::atomic::{Ordering, fence},
    time::Duration,
};

/// What a link reports about the bursts of a turn.
#[derive(Default)]
pub(crate) struct TurnOutcome {
    /// The response that the link gives in place of an unreliable QP's peer.
    pub(crate) link_response: Option<Response>,
    /// The reason for the first burst that was dropped.
    pub(crate) first_drop: Option<DropReason>,
    /// A DMA grant was revoked, so that burst and those after it have not been sent.
    pub(crate) was_revoked: bool,
    /// The peer has responses left that did not fit in the turn.
    pub(crate) peer_has_more: bool,
}

impl Qp {
    /// Gives the send queue a turn now, if WQEs are fetched in the QP's state.
    pub(super) fn wake_send_queue(&mut self, nic: &mut Nic) {
        if self.state == QpState::Rts || self.is_flushing_sends() {
            self.request_turn_at(nic.host.now, nic);
        }
    }

    /// Gives the send queue a turn now, because a page fault that it may wait for is resolved.
    pub(crate) fn resume_after_page_fault(&mut self, nic: &mut Nic) {
        let Some(sq) = &mut self.sq else { return };
        if sq.has_outstanding_wrs() {
            sq.is_page_fault_resolved = true;
            sq.requester.resume_after_page_fault();
            sq.schedule_turn(self.index, nic.host.now, nic);
        }
    }

    /// Gives up the send queue's present turn for one after `delay`.
    pub(crate) fn postpone_turn(&mut self, delay: Duration, nic: &mut Nic) {
        if let Some(sq) = &mut self.sq {
            sq.turn_due = None;
            sq.schedule_turn(self.index, nic.host.now + delay, nic);
        }
    }

    /// Ends the turn that [`Self::transmit`] has begun: runs the retransmission timer, completes
    /// WRs and schedules the next turn.
    pub(crate) fn end_turn(&mut self, outcome: &TurnOutcome, adapter: &mut Adapter) {
        let nic = &mut adapter.nic;
        let now = nic.host.now;
        if let Some(reason) = outcome.first_drop {
            self.record_drop(reason, nic);
        }
        let Some(sq) = &mut self.sq else { return };
        if let Some(response) = &outcome.link_response {
            sq.requester.receive(response, &self.transport_attr, now);
        }
        if outcome.was_revoked {
            sq.requester.rewind();
        }
        // Another thread may have resolved a page fault before this turn's NAK for it arrived.
        if sq.is_page_fault_resolved {
            sq.requester.resume_after_page_fault();
        }
        // The NIC may not do DMA now, so complete nothing, and leave the turn pending.
        if !nic.is_working() {
            sq.schedule_turn(self.index, now, nic);
            return;
        }
        // The timer is checked only after the turn has collected the peer's responses. Otherwise a
        // turn that the host has delayed would look like a peer that does not answer.
        if !outcome.peer_has_more {
            let has_timed_out =
                sq.requester
                    .retry_if_timed_out(&self.transport_attr, now, sq.timeout_reason);
            if has_timed_out {
                nic.counters.add(Counter::RETRANSMIT_TIMEOUTS, 1);
            }
        }
        self.complete_finished_sends(adapter);
        if outcome.peer_has_more {
            self.request_turn_at(now, &mut adapter.nic);
        } else {
            self.schedule_next_turn(&mut adapter.nic);
        }
    }

    /// Keeps the reason why a reliable QP's burst was dropped, and traces it once for each WR.
    fn record_drop(&mut self, reason: DropReason, nic: &Nic) {
        let Some(sq) = &mut self.sq else { return };
        let Some(oldest) = sq.in_flight.front() else {
            return;
        };
        if !self.transport_attr.is_reliable {
            return;
        }
        if let DropReason::Discarded(text) = reason {
            sq.timeout_reason = text;
        }
        let is_new = sq.waiting_tag != Some(oldest.tag);
        sq.waiting_tag = Some(oldest.tag);
        if is_new && !matches!(reason, DropReason::PageFault) {
            trace!(
                nic.host,
                "qp {:?} request {} waits: {reason}", self.qp_num, oldest.tag
            );
        }
    }

    /// Schedules the send queue's next turn, or has software ring the doorbell for it.
    pub(crate) fn schedule_next_turn(&mut self, nic: &mut Nic) {
        if let Some(due) = self.next_turn_due(nic) {
            self.request_turn_at(due, nic);
        }
    }

    /// Returns when the send queue needs a turn. If that is not soon, this stops polling it.
    fn next_turn_due(&mut self, nic: &Nic) -> Option<Duration> {
        let can_fetch = self.can_fetch_wqe();
        let sq = self.sq.as_mut()?;
        let now = nic.host.now;
        let memory = &nic.host.memory;
        // This only asks whether there is a burst, so the limit of 0 bytes does not matter.
        let has_burst = sq.requester.poll(&self.transport_attr, 0).is_some();
        if has_burst || (can_fetch && sq.has_posted_wqes(memory)) {
            return Some(now);
        }
        if can_fetch && self.state == QpState::Rts && now - sq.last_completion < nic.busy_poll_time
        {
            // `NEXT_RUN` is the shortest wait, until a thread next does this NIC's work.
            return Some(now + NEXT_RUN);
        }
        let timers = [
            sq.requester.deadline(),
            sq.next_wr_due(&self.transport_attr),
        ];
        let next_timer = timers.into_iter().flatten().min();
        // A queue that can fetch nothing before its timer's turn needs no doorbell until then.
        if !can_fetch && next_timer.is_some() {
            return next_timer;
        }
        sq.stop_polling(nic);
        // Software stores its number of posted WQEs in the queue's header, and then reads
        // `DEVICE_POLLING` there. After this barrier, a WQE is either seen here or followed by a
        // doorbell.
        fence(Ordering::SeqCst);
        if can_fetch && sq.has_posted_wqes(memory) {
            return Some(now);
        }
        next_timer
    }

    /// Schedules a turn for the send queue, and polls the queue if that turn is imminent.
    fn request_turn_at(&mut self, due: Duration, nic: &mut Nic) {
        let Some(sq) = &mut self.sq else { return };
        if due <= nic.host.now + NEXT_RUN {
            sq.start_polling(nic);
        }
        sq.schedule_turn(self.index, due, nic);
    }
}

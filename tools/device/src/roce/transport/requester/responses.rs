// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What the requester does when a response arrives, or when none does (IBA 9.7.6).
//!
//! The *owner* is the code that drives this state machine and does its I/O: a QP, or a test. "IBA"
//! is volume 1 of the InfiniBand Architecture Specification.
//!
//! To *rewind* is to go back to the oldest unacknowledged packet, and to send again from there.

use super::{Pause, QueuedMessage, Requester, RetryState, WidePsn};
use crate::roce::transport::{
    attr::{TransportAttr, UNRELIABLE_PAGE_WAIT, rnr_delay},
    burst::{Nak, Response},
    error::{RNR_REASON, RequestError},
    message::ATOMIC_SIZE,
    psn::Psn,
};
use ferry_abi::roce::io::WqeOpcode;
use std::time::Duration;

/// The place in a message's local buffers where the data of a response belongs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    /// The position of the message among those that have not completed. The oldest is 0.
    pub(crate) index: usize,
    pub(crate) offset: u32,
    pub(crate) length: u32,
    first_psn: WidePsn,
    packet_count: u32,
}

/// Returns whether an RDMA read response or an atomic ACK is a valid answer to `queued`, of whose
/// response `offset` bytes have arrived.
fn is_valid_response(response: &Response, queued: &QueuedMessage, offset: u32) -> bool {
    let message = &queued.message;
    let Response::Read(packets) = response else {
        return message.opcode.is_atomic();
    };
    let missing_bytes = match message.opcode {
        WqeOpcode::RdmaRead => message.length - offset,
        WqeOpcode::Flush | WqeOpcode::AtomicWrite => 0,
        _ => return false,
    };
    packets.suits_path_mtu(queued.mtu)
        && packets.length <= missing_bytes
        && packets.ends_message == (packets.length == missing_bytes)
}

impl<E: Copy + From<RequestError>> Requester<E> {
    /// Acts on a response. If the response has data for a local buffer, this returns where the data
    /// belongs. The owner then stores the data and calls [`Self::placed`].
    pub(crate) fn receive(
        &mut self,
        response: &Response,
        attr: &TransportAttr,
        now: Duration,
    ) -> Option<Placement> {
        let distance = response.psn().since(Psn::new(self.oldest_unacked));
        let psn = self.oldest_unacked + u64::from(distance);
        // The response is a duplicate (IBA C9-138), or for a packet that was never sent (C9-136).
        if psn >= self.sent_end {
            return None;
        }

        // Every response acknowledges the packets before its own (IBA 9.7.5.1.2).
        let acked_end = match response {
            Response::Ack(_) => psn + 1,
            _ => psn,
        };
        self.acknowledge_before(acked_end, attr, now);
        if self.oldest_unacked < acked_end {
            // The response to an RDMA read or an atomic operation was lost: an implied NAK.
            self.retry_after_gap(attr);
            return None;
        }

        let (length, packet_count) = match *response {
            Response::Ack(_) => return None,
            Response::Nak(_, nak) => {
                self.receive_nak(nak, attr, now);
                return None;
            }
            Response::AtomicAck(..) => (ATOMIC_SIZE, 1),
            Response::Read(packets) => (packets.length, packets.packet_count()),
        };
        let index = self.acked_messages;
        let queued = &self.messages[index];
        let offset = queued.offset_of(psn);
        if !is_valid_response(response, queued, offset) {
            self.fail_oldest_unacked(RequestError::BadResponse);
            return None;
        }
        Some(Placement {
            index,
            offset,
            length,
            first_psn: psn,
            packet_count,
        })
    }

    /// Records that the owner has stored the data of a response. If the requester has moved on
    /// since [`Self::receive`] returned `placement`, this does nothing.
    pub(crate) fn placed(&mut self, placement: &Placement, attr: &TransportAttr, now: Duration) {
        if self.oldest_unacked == placement.first_psn && self.acked_messages < self.messages.len() {
            let end_psn = placement.first_psn + u64::from(placement.packet_count);
            self.advance_to(end_psn, attr, now);
        }
    }

    /// Retries if the retransmission timer has expired (IBA C9-142), and returns whether it had.
    /// `reason` is the owner's best guess at why no response has come.
    pub(crate) fn retry_if_timed_out(
        &mut self,
        attr: &TransportAttr,
        now: Duration,
        reason: &'static str,
    ) -> bool {
        let has_expired = self.timeout_at.is_some_and(|deadline| deadline <= now);
        if has_expired {
            self.retry(attr, reason);
        }
        has_expired
    }

    /// Takes the packets before `end_psn` as acknowledged, but stops at the first message that
    /// needs a response of its own.
    fn acknowledge_before(&mut self, end_psn: WidePsn, attr: &TransportAttr, now: Duration) {
        while self.oldest_unacked < end_psn {
            let queued = &self.messages[self.acked_messages];
            if queued.message.is_rd_atomic() {
                return;
            }
            self.advance_to(end_psn.min(queued.end_psn), attr, now);
        }
    }

    /// Moves `oldest_unacked` on to `psn`, which is within the oldest unacknowledged message or at
    /// its end. That resets the retry counts and restarts the retransmission timer.
    fn advance_to(&mut self, psn: WidePsn, attr: &TransportAttr, now: Duration) {
        let queued = &self.messages[self.acked_messages];
        if psn == queued.end_psn {
            // After a rewind, a message is not outstanding until it has been sent again.
            let is_outstanding = self.acked_messages < self.sent_messages;
            if queued.message.is_rd_atomic() && is_outstanding {
                self.outstanding_rd_atomic -= 1;
            }
            self.acked_messages += 1;
        }
        self.oldest_unacked = psn;
        if self.next_psn < psn {
            // The requester had rewound, and the response to the first try has come after all.
            self.next_psn = psn;
            self.sent_messages = self.acked_messages;
        }
        self.retry_state = RetryState::default();
        self.timeout_at = match attr.ack_timeout {
            Some(timeout) if self.awaits_response() => Some(now + timeout),
            _ => None,
        };
    }

    fn fail_oldest_unacked(&mut self, error: RequestError) {
        self.fail(self.acked_messages, error.into());
    }

    /// Rewinds, and records the retry for diagnostics.
    fn rewind_for_retry(&mut self, reason: &'static str) {
        self.retry_state.total += 1;
        self.retry_state.last_reason = Some(reason);
        self.rewind();
    }

    /// Retransmits at the cost of one of the `retry_cnt` retries, which timeouts and PSN sequence
    /// errors share (IBA C9-212). If none is left, the message fails (IBA C9-143).
    fn retry(&mut self, attr: &TransportAttr, reason: &'static str) {
        if self.retry_state.retries >= attr.retry_cnt {
            self.fail_oldest_unacked(RequestError::RetryExceeded(reason));
        }
        self.retry_state.retries = self.retry_state.retries.saturating_add(1);
        self.rewind_for_retry(reason);
    }

    /// Retransmits after a PSN sequence error (IBA C9-137), but only once for each loss.
    fn retry_after_gap(&mut self, attr: &TransportAttr) {
        if !self.retry_state.has_rewound {
            self.retry(attr, "packets are missing");
        }
    }

    fn receive_nak(&mut self, nak: Nak, attr: &TransportAttr, now: Duration) {
        match nak {
            Nak::Fatal(fatal) => self.fail_oldest_unacked(RequestError::Nak(fatal)),
            Nak::PsnSequence => self.retry_after_gap(attr),
            // The requester has rewound and has sent nothing since, so this NAK is a duplicate.
            Nak::Rnr { .. } | Nak::PageFault if !self.awaits_response() => {}
            Nak::Rnr { timer } => self.receive_rnr_nak(timer, attr, now),
            Nak::PageFault => self.receive_page_fault_nak(attr, now),
        }
    }

    /// Retransmits after the delay that the responder asks for (IBA C9-130), at the cost of one of
    /// the `rnr_retry` retries. If none is left, the message fails (IBA C9-132).
    fn receive_rnr_nak(&mut self, timer: u8, attr: &TransportAttr, now: Duration) {
        let rnr_retries = self.retry_state.rnr_retries;
        if attr.rnr_retry.is_some_and(|limit| rnr_retries >= limit) {
            self.fail_oldest_unacked(RequestError::RnrRetryExceeded);
        }
        self.retry_state.rnr_retries = rnr_retries.saturating_add(1);
        // The NAK shows that the responder can be reached.
        self.retry_state.retries = 0;
        self.rewind_for_retry(RNR_REASON);
        self.pause = Some(Pause {
            until: now + rnr_delay(timer),
            is_for_page: false,
        });
    }

    /// Retransmits once the responder may have its page. That costs no retry, so a reliable message
    /// waits without limit. An unreliable message is lost after [`UNRELIABLE_PAGE_WAIT`].
    fn receive_page_fault_nak(&mut self, attr: &TransportAttr, now: Duration) {
        let first_fault = *self.retry_state.page_fault_since.get_or_insert(now);
        let waited = now - first_fault;
        if !attr.is_reliable && waited >= UNRELIABLE_PAGE_WAIT {
            // Skip the rest of the message. As after any unreliable loss, the WR succeeds.
            let end_psn = self.messages[self.acked_messages].end_psn;
            self.sent_end = self.sent_end.max(end_psn);
            self.advance_to(end_psn, attr, now);
        } else {
            self.retry_state.retries = 0;
            self.pause = Some(Pause {
                until: now + attr.remote_page_wait,
                is_for_page: true,
            });
        }
        self.rewind();
    }
}

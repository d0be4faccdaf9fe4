// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The requester: the half of a QP that sends its own requests (IBA 9.7.3).
//!
//! The requester sends messages in order. After a loss it retransmits everything from the oldest
//! unacknowledged packet on (go-back-N). This file has its state and its sending side, and
//! [`responses`] has what it does when a response arrives or fails to.
//!
//! An unreliable QP gets no responses. For such a QP, the owner acknowledges each burst in the
//! peer's place, once the burst has left.
//!
//! Terms:
//!
//! - A *burst* is a run of consecutive packets of one message, or one acknowledgement.
//! - The *owner* is the code that drives this state machine and does its I/O: a QP, or a test.
//! - "IBA" is volume 1 of the InfiniBand Architecture Specification.

mod responses;

pub(crate) use responses::Placement;

use super::{
    attr::{PAGE_WAIT, TransportAttr},
    burst::{PacketRange, packet_count},
    error::RequestError,
    message::Message,
    psn::Psn,
};
use ferry_abi::roce::io::{SendWqe, WqeOpcode};
use std::{collections::VecDeque, time::Duration};

/// The most messages that a requester holds.
const MAX_MESSAGES: usize = 128;

/// A PSN that is counted in 64 bits, so that it never wraps and can be compared directly.
type WidePsn = u64;

/// A message that has been given its PSNs and has not completed.
struct QueuedMessage {
    message: Message,
    first_psn: WidePsn,
    /// The PSN after the message's last. An RDMA read has a PSN for each packet of its response
    /// (IBA C9-66).
    end_psn: WidePsn,
    /// The path MTU at the time when the PSNs were assigned.
    mtu: u32,
}

impl QueuedMessage {
    /// Returns the offset in the message's payload of the packet with `psn`.
    fn offset_of(&self, psn: WidePsn) -> u32 {
        (psn - self.first_psn) as u32 * self.mtu
    }
}

/// A burst that the owner is to send.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transmission {
    /// The position of the burst's message among those that have not completed. The oldest is 0.
    pub(crate) index: usize,
    /// The offset in the message at which the burst's payload starts.
    pub(crate) offset: u32,
    pub(crate) packets: PacketRange,
    pub(crate) message: Message,
    pub(crate) is_retransmission: bool,
}

/// A time during which the requester sends nothing.
#[derive(Clone, Copy)]
struct Pause {
    until: Duration,
    /// The pause is for a page fault and not for an RNR NAK, so it may end early.
    is_for_page: bool,
}

/// What has happened since a packet was last acknowledged. Each acknowledgement resets it.
#[derive(Default)]
struct RetryState {
    /// The retries that count against `retry_cnt`.
    retries: u8,
    /// The retries that count against `rnr_retry`.
    rnr_retries: u8,
    /// The requester has rewound already, so further signs of a gap are about the same loss.
    has_rewound: bool,
    /// When the responder first reported a page fault.
    page_fault_since: Option<Duration>,
    /// For diagnostics: the retries of both kinds, and the reason for the latest.
    total: u64,
    last_reason: Option<&'static str>,
}

/// An error with which a message will complete, once those before it have completed.
#[derive(Clone, Copy)]
struct PendingError<E> {
    /// The first PSN of the message. Nothing is sent from there on.
    psn: WidePsn,
    error: E,
}

/// The requester of one QP. `E` is the owner's type for the errors with which messages complete.
///
/// The owner [pushes](Self::push) messages, [polls](Self::poll) for bursts to send, passes on the
/// responses that it [receives](Self::receive), and [pops](Self::pop_completed) the results.
///
/// The requester's progress is three PSNs (IBA 9.7.6.1.1), for which
/// `oldest_unacked <= next_psn <= sent_end`.
pub(crate) struct Requester<E> {
    messages: VecDeque<QueuedMessage>,
    /// The oldest packet that has not been acknowledged.
    oldest_unacked: WidePsn,
    /// The next packet to send. A retransmission moves it back.
    next_psn: WidePsn,
    /// The PSN after the newest packet that has ever been sent.
    sent_end: WidePsn,
    /// The number of `messages` that lie wholly before `oldest_unacked`.
    acked_messages: usize,
    /// The number of `messages` that lie wholly before `next_psn`.
    sent_messages: usize,
    /// The messages between `oldest_unacked` and `next_psn` that count against `max_rd_atomic`.
    outstanding_rd_atomic: u8,
    /// When the retransmission timer expires, if it is running (IBA C9-139).
    timeout_at: Option<Duration>,
    pause: Option<Pause>,
    retry_state: RetryState,
    pending_error: Option<PendingError<E>>,
}

impl<E: Copy + From<RequestError>> Requester<E> {
    /// Creates a requester whose first packet will have `sq_psn`.
    pub(crate) fn new(sq_psn: Psn) -> Self {
        let start = WidePsn::from(sq_psn.get());
        Self {
            messages: VecDeque::new(),
            oldest_unacked: start,
            next_psn: start,
            sent_end: start,
            acked_messages: 0,
            sent_messages: 0,
            outstanding_rd_atomic: 0,
            timeout_at: None,
            pause: None,
            retry_state: RetryState::default(),
            pending_error: None,
        }
    }

    /// Returns the PSN that the next message to be pushed will start with.
    pub(crate) fn sq_psn(&self) -> Psn {
        Psn::new(self.first_unassigned_psn())
    }

    fn first_unassigned_psn(&self) -> WidePsn {
        match self.messages.back() {
            Some(newest) => newest.end_psn,
            None => self.next_psn,
        }
    }

    /// Returns whether every message has completed.
    pub(crate) fn is_idle(&self) -> bool {
        self.messages.is_empty()
    }

    /// Returns whether a packet has been sent whose response has not arrived.
    pub(crate) fn awaits_response(&self) -> bool {
        self.oldest_unacked < self.next_psn
    }

    /// Returns how often the oldest unacknowledged packet has been retried.
    pub(crate) fn retry_total(&self) -> u64 {
        self.retry_state.total
    }

    /// Returns why the oldest message makes no progress, if that is known.
    pub(crate) fn stall_reason(&self) -> Option<&'static str> {
        if self.pause.is_some_and(|pause| pause.is_for_page) {
            return Some("a page is missing");
        }
        self.retry_state.last_reason
    }

    /// Returns how many more packets may be sent before an acknowledgement has to arrive.
    fn packets_allowed(&self, attr: &TransportAttr) -> u32 {
        let unacked_packets = self.next_psn - self.oldest_unacked;
        u64::from(attr.max_unacked_packets).saturating_sub(unacked_packets) as u32
    }

    /// Returns whether the requester has sent all of its messages, and has room for another.
    pub(crate) fn wants_message(&self, attr: &TransportAttr) -> bool {
        self.sent_messages == self.messages.len()
            && self.messages.len() < MAX_MESSAGES
            && self.packets_allowed(attr) > 0
            && self.pending_error.is_none()
    }

    /// Appends a message, and assigns it the next PSNs (IBA 9.7.3.1).
    pub(crate) fn push(&mut self, message: Message, attr: &TransportAttr) {
        let first_psn = self.first_unassigned_psn();
        let packets = packet_count(message.length, attr.path_mtu);
        self.messages.push_back(QueuedMessage {
            message,
            first_psn,
            end_psn: first_psn + u64::from(packets),
            mtu: attr.path_mtu,
        });
    }

    /// Returns whether the next packet of `queued` may be sent now.
    fn may_send(&self, queued: &QueuedMessage, attr: &TransportAttr) -> bool {
        if self.pause.is_some() || self.packets_allowed(attr) == 0 {
            return false;
        }
        if self
            .pending_error
            .is_some_and(|failed| failed.psn <= queued.first_psn)
        {
            return false;
        }
        // A fenced request waits for all earlier RDMA reads and atomic operations (IBA C9-31).
        let message = &queued.message;
        let is_fenced = message.has_flag(SendWqe::FENCE)
            || (attr.always_fence && message.opcode != WqeOpcode::RdmaRead);
        if is_fenced && self.outstanding_rd_atomic > 0 {
            return false;
        }
        !message.is_rd_atomic() || self.outstanding_rd_atomic < attr.max_rd_atomic
    }

    /// Returns the next burst, if one may be sent now. Its payload is at most `max_bytes` or one
    /// packet, whichever is more. The owner calls [`Self::transmitted`] once it has sent the burst.
    pub(crate) fn poll(&self, attr: &TransportAttr, max_bytes: u32) -> Option<Transmission> {
        let queued = self.messages.get(self.sent_messages)?;
        if !self.may_send(queued, attr) {
            return None;
        }
        let mut message = queued.message;
        let offset = queued.offset_of(self.next_psn);
        let psn = Psn::new(self.next_psn);
        let packets = if message.is_rd_atomic() {
            // A retried RDMA read asks only for the bytes that are still missing (IBA 9.4.4).
            message.remote.remote_addr = message.remote.remote_addr.wrapping_add(offset.into());
            message.length -= offset;
            PacketRange::empty(psn, queued.mtu)
        } else {
            let max_bytes = max_bytes.min(self.packets_allowed(attr) * queued.mtu);
            PacketRange::next_of_message(psn, offset, message.length, queued.mtu, max_bytes)
        };
        Some(Transmission {
            index: self.sent_messages,
            offset,
            packets,
            message,
            is_retransmission: self.next_psn < self.sent_end,
        })
    }

    /// Records that the burst which [`Self::poll`] has just returned has been sent, and starts the
    /// retransmission timer unless that is running.
    pub(crate) fn transmitted(
        &mut self,
        burst: &Transmission,
        attr: &TransportAttr,
        now: Duration,
    ) {
        let end_psn = self.messages[burst.index].end_psn;
        if burst.message.is_rd_atomic() {
            self.next_psn = end_psn;
            self.outstanding_rd_atomic += 1;
        } else {
            self.next_psn += u64::from(burst.packets.packet_count());
        }
        if self.next_psn == end_psn {
            self.sent_messages += 1;
        }
        self.sent_end = self.sent_end.max(self.next_psn);
        if let (None, Some(timeout)) = (self.timeout_at, attr.ack_timeout) {
            let doublings = self.retry_state.retries.min(attr.max_timeout_doublings);
            self.timeout_at = Some(now + timeout * (1 << doublings));
        }
    }

    /// Makes the message at `index` complete with `error`, once the messages before it have
    /// completed. If several messages fail, only the oldest one's first error is kept.
    pub(crate) fn fail(&mut self, index: usize, error: E) {
        let Some(queued) = self.messages.get(index) else {
            return;
        };
        let psn = queued.first_psn;
        if self.pending_error.is_none_or(|earlier| psn < earlier.psn) {
            self.pending_error = Some(PendingError { psn, error });
        }
    }

    /// Removes the oldest message if it has completed, and returns its result. An error also
    /// discards all later messages, which the owner flushes.
    pub(crate) fn pop_completed(&mut self) -> Option<Result<(), E>> {
        let oldest_psn = self.messages.front()?.first_psn;
        if let Some(failed) = self.pending_error.filter(|failed| failed.psn == oldest_psn) {
            *self = Self::new(self.sq_psn());
            return Some(Err(failed.error));
        }
        if self.acked_messages == 0 {
            return None;
        }
        self.acked_messages -= 1;
        self.sent_messages -= 1;
        self.messages.pop_front();
        Some(Ok(()))
    }

    /// Goes back to the oldest unacknowledged packet. This alone does not count as a retry.
    pub(crate) fn rewind(&mut self) {
        self.next_psn = self.oldest_unacked;
        self.sent_messages = self.acked_messages;
        self.outstanding_rd_atomic = 0;
        self.timeout_at = None;
        self.retry_state.has_rewound = true;
    }

    /// Stops sending, because a page of one of the requester's own buffers is missing.
    pub(crate) fn pause_for_page(&mut self, now: Duration) {
        self.pause = Some(Pause {
            until: now + PAGE_WAIT,
            is_for_page: true,
        });
    }

    /// Ends a pause for a local or a remote page fault, because that fault has been resolved.
    pub(crate) fn resume_after_page_fault(&mut self) {
        if self.pause.is_some_and(|pause| pause.is_for_page) {
            self.pause = None;
        }
    }

    /// Ends a pause whose time is over.
    pub(crate) fn resume_if_due(&mut self, now: Duration) {
        if self.pause.is_some_and(|pause| pause.until <= now) {
            self.pause = None;
        }
    }

    /// Returns when [`Self::resume_if_due`] or [`Self::retry_if_timed_out`] next has work to do.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        let pause_end = self.pause.map(|pause| pause.until);
        [self.timeout_at, pause_end].into_iter().flatten().min()
    }
}

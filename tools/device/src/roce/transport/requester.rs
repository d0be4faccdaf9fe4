// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The requester: sends messages in order, and goes back to the oldest packet that is unanswered.
//!
//! On an unreliable transport the link answers in place of the peer, once it has taken a burst.

use super::{
    Extent, Limits, Message, Nak, Psn, Response,
    burst::{ATOMIC_SIZE, packets},
    limits::{PAGE_WAIT, rnr_delay},
};
use crate::roce::failure::Failure;
use ferry_abi::roce::io::{SendWqe, WqeOpcode};
use std::{collections::VecDeque, time::Duration};

/// The most messages that are under way.
const MAX_MESSAGES: usize = 128;
/// How long an unreliable message waits for its receiver's pages before it is lost.
pub(crate) const UNRELIABLE_PAGE_WAIT: Duration = Duration::from_secs(10);

struct Entry {
    message: Message,
    /// Its packets. These are PSNs that never wrap.
    start: u64,
    end: u64,
    mtu: u32,
}

impl Entry {
    /// How far into the message the packet `at` is.
    fn offset(&self, at: u64) -> u32 {
        (at - self.start) as u32 * self.mtu
    }
}

/// A burst to send. Its payload starts `offset` bytes into the message at `index`, where the
/// oldest is at 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transmission {
    pub(crate) index: usize,
    pub(crate) offset: u32,
    pub(crate) extent: Extent,
    pub(crate) message: Message,
    pub(crate) is_repeat: bool,
}

/// Where a response's payload belongs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    pub(crate) index: usize,
    pub(crate) offset: u32,
    pub(crate) length: u32,
    start: u64,
    packets: u32,
}

#[derive(Clone, Copy)]
struct Pause {
    until: Duration,
    for_page: bool,
}

/// What has gone wrong since the last progress.
#[derive(Default)]
struct Setbacks {
    retries: u8,
    rnr_retries: u8,
    /// It has gone back, so news of missing packets is old.
    went_back: bool,
    paging_since: Option<Duration>,
    /// Retries of every kind, without a limit, and the cause of the last.
    count: u64,
    cause: Option<Failure>,
}

impl Setbacks {
    fn note(&mut self, cause: Failure) {
        (self.count, self.cause) = (self.count + 1, Some(cause));
    }
}

#[derive(Default)]
pub(crate) struct Requester {
    entries: VecDeque<Entry>,
    /// The oldest unanswered packet, and the entry that has it.
    unacked: u64,
    acked_entries: usize,
    /// The next packet to send, and the entry that has it.
    next: u64,
    sent_entries: usize,
    /// After the newest packet that was ever sent.
    sent: u64,
    /// The requests between `unacked` and `next` that count against `max_rd_atomic`.
    responses_due: u8,
    timeout_at: Option<Duration>,
    pause: Option<Pause>,
    setbacks: Setbacks,
    /// With the start of the entry that ends in it. Nothing from there on is sent.
    failure: Option<(u64, Failure)>,
}

impl Requester {
    pub(crate) fn new(psn: Psn) -> Self {
        let start = psn.get().into();
        Self {
            unacked: start,
            next: start,
            sent: start,
            ..Self::default()
        }
    }

    /// That of the next message.
    pub(crate) fn psn(&self) -> Psn {
        Psn::new(self.end())
    }

    fn end(&self) -> u64 {
        self.entries.back().map_or(self.next, |entry| entry.end)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.entries.is_empty()
    }

    /// How often the oldest message has been retried, and why it does not go on.
    pub(crate) fn setback(&self) -> (u64, Option<String>) {
        let cause = match self.setbacks.cause {
            _ if self.pause.is_some_and(|pause| pause.for_page) => Some("a page is missing".into()),
            Some(Failure::Unanswered(why)) => Some(why.into()),
            cause => cause.map(|cause| cause.to_string()),
        };
        (self.setbacks.count, cause)
    }

    /// Whether something has been sent that is not answered.
    pub(crate) fn is_waiting(&self) -> bool {
        self.unacked < self.next
    }

    /// The packets that may yet be sent before an answer comes.
    fn credit(&self, limits: &Limits) -> u32 {
        u64::from(limits.window).saturating_sub(self.next - self.unacked) as u32
    }

    /// Whether it has sent all that it has, and has room for another message.
    pub(crate) fn wants_more(&self, limits: &Limits) -> bool {
        self.sent_entries == self.entries.len()
            && self.entries.len() < MAX_MESSAGES
            && self.credit(limits) > 0
            && self.failure.is_none()
    }

    pub(crate) fn push(&mut self, message: Message, limits: &Limits) {
        let (start, mtu) = (self.end(), limits.mtu);
        let end = start + u64::from(packets(message.length, mtu));
        self.entries.push_back(Entry {
            message,
            start,
            end,
            mtu,
        });
    }

    /// The next burst, with about `room` bytes at most, if one may go now.
    pub(crate) fn poll(&self, limits: &Limits, room: u32) -> Option<Transmission> {
        let entry = self.entries.get(self.sent_entries)?;
        let (mut message, offset, psn) =
            (entry.message, entry.offset(self.next), Psn::new(self.next));
        let has_fence = message.has(SendWqe::FENCE)
            || (limits.always_fence && message.operation != WqeOpcode::RdmaRead);
        if self.pause.is_some()
            || self.failure.is_some_and(|(start, _)| start <= entry.start)
            || self.credit(limits) == 0
            || (has_fence && self.responses_due > 0)
            || (message.awaits_response() && self.responses_due >= limits.max_rd_atomic)
        {
            return None;
        }
        let extent = if message.awaits_response() {
            // A read asks again only for what is missing.
            message.remote.remote_addr = message.remote.remote_addr.wrapping_add(offset.into());
            message.length -= offset;
            Extent::empty(psn, entry.mtu)
        } else {
            Extent::cut(
                psn,
                (offset, message.length),
                entry.mtu,
                room.min(self.credit(limits) * entry.mtu),
            )
        };
        let (index, is_repeat) = (self.sent_entries, self.next < self.sent);
        Some(Transmission {
            index,
            offset,
            extent,
            message,
            is_repeat,
        })
    }

    /// What [`Self::poll`] has just returned has been sent.
    pub(crate) fn transmitted(&mut self, burst: &Transmission, limits: &Limits, now: Duration) {
        let end = self.entries[burst.index].end;
        if burst.message.awaits_response() {
            (self.next, self.responses_due) = (end, self.responses_due + 1);
        } else {
            self.next += u64::from(burst.extent.packets());
        }
        self.sent_entries += usize::from(self.next == end);
        self.sent = self.sent.max(self.next);
        if let Some(timeout) = limits.timeout {
            let factor = 1 << self.setbacks.retries.min(limits.backoff);
            self.timeout_at.get_or_insert(now + timeout * factor);
        }
    }

    /// Ends the message at `index` with `why`, once those before it have ended.
    pub(crate) fn fail(&mut self, index: usize, why: Failure) {
        let Some(&Entry { start, .. }) = self.entries.get(index) else {
            return;
        };
        if self.failure.is_none_or(|(earliest, _)| start < earliest) {
            self.failure = Some((start, why));
        }
    }

    /// The result of the oldest message, if it has ended. After a failure there are no more.
    pub(crate) fn complete(&mut self) -> Option<Result<(), Failure>> {
        let oldest = self.entries.front()?.start;
        if let Some((_, why)) = self.failure.filter(|&(start, _)| start == oldest) {
            *self = Self::new(self.psn());
            return Some(Err(why));
        }
        self.acked_entries = self.acked_entries.checked_sub(1)?;
        self.sent_entries -= 1;
        self.entries.pop_front().map(|_| Ok(()))
    }

    /// Goes back to the oldest unanswered packet, and spends no retry.
    pub(crate) fn rewind(&mut self) {
        (self.next, self.sent_entries) = (self.unacked, self.acked_entries);
        (self.responses_due, self.timeout_at, self.setbacks.went_back) = (0, None, true);
    }

    /// Sends nothing until a page has come.
    pub(crate) fn await_page(&mut self, now: Duration) {
        self.pause = Some(Pause {
            until: now + PAGE_WAIT,
            for_page: true,
        });
    }

    /// A page fault has been answered.
    pub(crate) fn resume(&mut self) {
        self.pause.take_if(|pause| pause.for_page);
    }

    fn retry(&mut self, limits: &Limits, why: &'static str) {
        if self.setbacks.retries >= limits.retries {
            self.fail(self.acked_entries, Failure::Unanswered(why));
        }
        self.setbacks.retries = self.setbacks.retries.saturating_add(1);
        self.setbacks.note(Failure::Unanswered(why));
        self.rewind();
    }

    fn note_gap(&mut self, limits: &Limits) {
        if !self.setbacks.went_back {
            self.retry(limits, "packets are missing");
        }
    }

    /// When [`Self::resume_if_due`] or [`Self::time_out`] next has something to do.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.timeout_at
            .into_iter()
            .chain(self.pause.map(|pause| pause.until))
            .min()
    }

    pub(crate) fn resume_if_due(&mut self, now: Duration) {
        self.pause.take_if(|pause| pause.until <= now);
    }

    /// Tries again if an answer is overdue, and says whether one was. `why` is for the trace.
    pub(crate) fn time_out(&mut self, limits: &Limits, now: Duration, why: &'static str) -> bool {
        let is_overdue = self.timeout_at.is_some_and(|due| due <= now);
        if is_overdue {
            self.retry(limits, why);
        }
        is_overdue
    }

    /// Counts the packets of the oldest unanswered entry as answered, up to `until`.
    fn advance(&mut self, until: u64, limits: &Limits, now: Duration) {
        let entry = &self.entries[self.acked_entries];
        if until == entry.end {
            let was_counted =
                entry.message.awaits_response() && self.acked_entries < self.sent_entries;
            self.responses_due -= u8::from(was_counted);
            self.acked_entries += 1;
        }
        self.unacked = until;
        if self.next < until {
            // It had gone back, and the first answer came after all.
            (self.next, self.sent_entries) = (until, self.acked_entries);
        }
        self.setbacks = Setbacks::default();
        self.timeout_at = limits
            .timeout
            .filter(|_| self.is_waiting())
            .map(|timeout| now + timeout);
    }

    /// Takes the packets before `until` as acknowledged. That stops short at a missing response.
    fn acknowledge(&mut self, until: u64, limits: &Limits, now: Duration) -> bool {
        while self.unacked < until {
            let entry = &self.entries[self.acked_entries];
            if entry.message.awaits_response() {
                self.note_gap(limits);
                return false;
            }
            self.advance(until.min(entry.end), limits, now);
        }
        true
    }

    /// Acts on a response. If its payload is wanted, the owner stores that and calls [`Self::placed`].
    pub(crate) fn receive(
        &mut self,
        response: &Response,
        limits: &Limits,
        now: Duration,
    ) -> Option<Placement> {
        let psn = match *response {
            Response::Ack(psn) | Response::Nak(psn, _) | Response::Atomic(psn, _) => psn,
            Response::Data(extent) => extent.psn,
        };
        let at = self.unacked + u64::from(psn.since(Psn::new(self.unacked)));
        let until = at + u64::from(matches!(response, Response::Ack(_)));
        if at >= self.sent || !self.acknowledge(until, limits, now) {
            return None;
        }
        let (length, packets) = match *response {
            Response::Ack(_) => return None,
            Response::Nak(_, nak) => {
                self.receive_nak(nak, limits, now);
                return None;
            }
            Response::Atomic(..) => (ATOMIC_SIZE, 1),
            Response::Data(extent) => (extent.length, extent.packets()),
        };
        let (index, entry) = (self.acked_entries, &self.entries[self.acked_entries]);
        let (message, offset) = (&entry.message, entry.offset(at));
        let left = if message.operation == WqeOpcode::RdmaRead {
            message.length - offset
        } else {
            0
        };
        let is_valid = match response {
            Response::Data(_) if message.is_atomic() || !message.awaits_response() => false,
            Response::Data(it) => {
                it.fits(entry.mtu) && length <= left && it.last == (length == left)
            }
            _ => message.is_atomic(),
        };
        if !is_valid {
            self.fail(index, Failure::BadResponse);
        }
        is_valid.then_some(Placement {
            index,
            offset,
            length,
            start: at,
            packets,
        })
    }

    pub(crate) fn placed(&mut self, placement: &Placement, limits: &Limits, now: Duration) {
        if self.unacked == placement.start && self.acked_entries < self.entries.len() {
            self.advance(placement.start + u64::from(placement.packets), limits, now);
        }
    }

    fn receive_nak(&mut self, nak: Nak, limits: &Limits, now: Duration) {
        match nak {
            Nak::Error(why) => self.fail(self.acked_entries, why),
            Nak::Sequence => self.note_gap(limits),
            // It has not tried again yet, so this repeats what it knows.
            _ if !self.is_waiting() => {}
            Nak::NotReady(timer) => {
                let spent = self.setbacks.rnr_retries;
                if limits.rnr_retries.is_some_and(|most| spent >= most) {
                    self.fail(self.acked_entries, Failure::NotReady);
                }
                (self.setbacks.rnr_retries, self.setbacks.retries) = (spent.saturating_add(1), 0);
                self.setbacks.note(Failure::NotReady);
                self.rewind();
                self.pause = Some(Pause {
                    until: now + rnr_delay(timer),
                    for_page: false,
                });
            }
            Nak::PageFault => {
                let waited = now - *self.setbacks.paging_since.get_or_insert(now);
                if !limits.reliable && waited >= UNRELIABLE_PAGE_WAIT {
                    let end = self.entries[self.acked_entries].end;
                    self.sent = self.sent.max(end);
                    self.advance(end, limits, now);
                } else {
                    self.setbacks.retries = 0;
                    self.pause = Some(Pause {
                        until: now + limits.page_wait,
                        for_page: true,
                    });
                }
                self.rewind();
            }
        }
    }
}

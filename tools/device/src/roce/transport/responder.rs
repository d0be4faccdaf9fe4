// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The responder: carries out each request once and in order, and answers it.

use super::{Extent, Limits, Message, Nak, Psn, Response, burst::packets};
use crate::roce::failure::Failure;
use ferry_abi::roce::{MAX_MSG_SIZE, io::WqeOpcode};
use std::{cmp::Ordering, collections::VecDeque};

/// A part of a message for the owner to carry out. It starts `offset` bytes into the message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub(crate) message: Message,
    pub(crate) offset: u32,
    pub(crate) extent: Extent,
}

enum Answer {
    /// With the bytes that have been sent.
    Read(Message, u32),
    /// The old value of an atomic operation, or nothing for a flush or an atomic write.
    Result(Option<u64>),
}

/// A request that holds one of the `max_dest_rd_atomic` resources until its response is out.
struct Pending {
    psn: Psn,
    mtu: u32,
    answer: Answer,
    /// The requester may have had the first response after all, and then counts this one as ended.
    is_repeat: bool,
    msn: u32,
}

impl Pending {
    fn last_psn(&self) -> Psn {
        match self.answer {
            Answer::Read(message, _) => self.psn.plus(packets(message.length, self.mtu) - 1),
            Answer::Result(_) => self.psn,
        }
    }
}

#[derive(Default)]
pub(crate) struct Responder {
    expected: Psn,
    /// The message sequence number: how many it has taken in full.
    msn: u32,
    /// The send or write that has begun, and how many of its bytes have come.
    arriving: Option<(Message, u32)>,
    pending: VecDeque<Pending>,
    /// The newest results, since what changes memory must not be done twice.
    saved: VecDeque<(Psn, Option<u64>)>,
    /// The reads that may yet be refused, each as one step for all of its bytes.
    unchecked_reads: VecDeque<Step>,
    /// It goes out after the pending responses.
    acknowledgement: Option<Response>,
    /// The requester has been told that the expected packet is due.
    has_sent_nak: bool,
}

impl Responder {
    pub(crate) fn new(expected: Psn) -> Self {
        Self {
            expected,
            ..Self::default()
        }
    }

    pub(crate) fn psn(&self) -> Psn {
        self.expected
    }

    /// That of the next response.
    pub(crate) fn msn(&self) -> u32 {
        self.pending.front().map_or(self.msn, |pending| pending.msn)
    }

    /// Whether a packet is one of the past, the one that is due, or a later one.
    pub(crate) fn place_of(&self, psn: Psn) -> Ordering {
        match psn.since(self.expected) {
            0 => Ordering::Equal,
            Psn::HALF.. => Ordering::Less,
            _ => Ordering::Greater,
        }
    }

    /// Decides on a burst. The owner carries out the step, if there is one, and then calls
    /// [`Self::accept`] or [`Self::reject`]; with neither, the burst counts as lost.
    ///
    /// The error says why the burst is dropped.
    pub(crate) fn admit(
        &mut self,
        extent: &Extent,
        message: &Message,
        limits: &Limits,
    ) -> Result<Option<Step>, &'static str> {
        if self.has_failed() {
            return Err("the peer's QP is in the error state");
        }
        if !limits.reliable && extent.first {
            (self.expected, self.arriving) = (extent.psn, None);
        }
        match self.place_of(extent.psn) {
            Ordering::Equal => {}
            _ if !limits.reliable => {
                self.arriving = None;
                return Err("the peer missed a part of it");
            }
            Ordering::Less => {
                self.repeat(extent.psn, message, limits);
                return Err("the peer's QP has had that PSN already");
            }
            Ordering::Greater => {
                if !self.has_sent_nak {
                    self.reject(Nak::Sequence, limits);
                }
                return Err("the peer's QP expects another PSN");
            }
        }
        let step = self.check(extent, message, limits).inspect_err(|why| {
            self.reject(Nak::Error(Failure::Invalid(why)), limits);
        })?;
        if message.operation != WqeOpcode::RdmaRead {
            return Ok(Some(step));
        }
        // Its memory is checked as the response goes out, or when another request would pass it.
        self.note_unchecked_read(extent.psn, message, limits);
        self.msn = self.msn.wrapping_add(1);
        self.queue(extent.psn, Answer::Read(*message, 0), limits, false);
        self.expected = extent.psn.plus(packets(message.length, limits.mtu));
        (self.acknowledgement, self.has_sent_nak) = (None, false);
        Ok(None)
    }

    fn note_unchecked_read(&mut self, psn: Psn, message: &Message, limits: &Limits) {
        // A requester sends one more than this only after it has had the response to the oldest.
        if self.unchecked_reads.len() >= limits.max_dest_rd_atomic.into() {
            self.unchecked_reads.pop_front();
        }
        let extent = Extent {
            length: message.length,
            ..Extent::empty(psn, limits.mtu)
        };
        self.unchecked_reads.push_back(Step {
            message: *message,
            offset: 0,
            extent,
        });
    }

    /// The oldest read that has been admitted, but may yet be refused.
    ///
    /// Nothing may be carried out behind a refused request. So before the owner carries out a step,
    /// it checks each of these and calls [`Self::note_readable`], or else rejects the step.
    pub(crate) fn unchecked_read(&self) -> Option<Step> {
        self.unchecked_reads.front().copied()
    }

    /// The bytes of a step of a read have been checked or fetched.
    pub(crate) fn note_readable(&mut self, step: &Step) {
        let last_psn = step.extent.last_psn();
        self.unchecked_reads
            .retain(|read| read.extent.last_psn() != last_psn);
    }

    /// The step for a burst that is next in sequence, if it is a valid one.
    fn check(
        &mut self,
        extent: &Extent,
        given: &Message,
        limits: &Limits,
    ) -> Result<Step, &'static str> {
        let (message, offset) = match self.arriving {
            None if extent.first => (*given, 0),
            // Only a write's first packet says where it goes, and only the last has immediate data.
            Some((first, offset)) if !extent.first && first.operation == given.operation => (
                Message {
                    length: first.length,
                    remote: first.remote,
                    ..*given
                },
                offset,
            ),
            _ => return Err("its packets do not make one message"),
        };
        let (end, stated) = (
            u64::from(offset) + u64::from(extent.length),
            message.length.into(),
        );
        let has_its_length = match message.operation {
            WqeOpcode::Send => true,
            WqeOpcode::RdmaWrite => end <= stated && extent.last == (end == stated),
            _ => extent.last && extent.length == 0,
        };
        if !extent.fits(limits.mtu) {
            return Err("its packets do not have the size of the path's MTU");
        } else if !has_its_length {
            return Err("it does not have the length that it states");
        } else if end.max(stated) > MAX_MSG_SIZE.into() {
            return Err("it is longer than any message may be");
        } else if message.awaits_response() && !self.has_resources(limits) {
            self.pending.retain(|pending| !pending.is_repeat);
            if !self.has_resources(limits) {
                return Err("its QP has no room for more reads and atomics");
            }
        }
        Ok(Step {
            message,
            offset,
            extent: *extent,
        })
    }

    fn has_resources(&self, limits: &Limits) -> bool {
        limits.reliable && self.pending.len() < limits.max_dest_rd_atomic.into()
    }

    fn queue(&mut self, psn: Psn, answer: Answer, limits: &Limits, is_repeat: bool) {
        self.pending.push_back(Pending {
            psn,
            mtu: limits.mtu,
            answer,
            is_repeat,
            msn: self.msn,
        });
    }

    /// Answers a request from the past, which changes nothing.
    fn repeat(&mut self, psn: Psn, message: &Message, limits: &Limits) {
        let age = self.expected.since(psn);
        let answer = match message.operation {
            WqeOpcode::Send | WqeOpcode::RdmaWrite => {
                self.acknowledgement
                    .get_or_insert(Response::Ack(self.expected.previous()));
                return;
            }
            WqeOpcode::RdmaRead if packets(message.length, limits.mtu) > age => return,
            WqeOpcode::RdmaRead => Answer::Read(*message, 0),
            _ => match self.saved.iter().rfind(|saved| saved.0 == psn) {
                Some(&(_, result)) => Answer::Result(result),
                None => return,
            },
        };
        // The requester has gone back, and will ask again for all that follows.
        let expected = self.expected;
        self.pending
            .retain(|pending| expected.since(pending.last_psn()) > age);
        self.acknowledgement
            .take_if(|it| matches!(it, Response::Ack(_)));
        if self.has_resources(limits) {
            self.queue(psn, answer, limits, true);
        }
    }

    /// The step has been carried out. An atomic operation has found `old`.
    pub(crate) fn accept(&mut self, step: &Step, old: Option<u64>, limits: &Limits) {
        let Step {
            message,
            offset,
            extent,
        } = *step;
        self.expected = extent.psn.plus(extent.packets());
        self.msn = self.msn.wrapping_add(extent.last.into());
        self.arriving = (!extent.last).then_some((message, offset + extent.length));
        (self.acknowledgement, self.has_sent_nak) = (None, false);
        if message.awaits_response() {
            self.saved.push_back((extent.psn, old));
            self.saved.drain(
                ..self
                    .saved
                    .len()
                    .saturating_sub(limits.max_dest_rd_atomic.into()),
            );
            self.queue(extent.psn, Answer::Result(old), limits, false);
        } else if limits.reliable {
            self.acknowledgement = Some(Response::Ack(extent.last_psn()));
        }
    }

    /// The expected burst cannot be carried out.
    pub(crate) fn reject(&mut self, nak: Nak, limits: &Limits) {
        if limits.reliable {
            self.acknowledgement = Some(Response::Nak(self.expected, nak));
            self.has_sent_nak = true;
        } else if !matches!(nak, Nak::PageFault) {
            self.arriving = None;
        }
    }

    /// The next response, with about `room` bytes at most. For a read it comes with the step that
    /// says which bytes those are; the owner then calls [`Self::note_readable`], or
    /// [`Self::abort_read`] if they cannot be had.
    pub(crate) fn respond(&mut self, room: u32) -> Option<(Response, Option<Step>)> {
        let Some(Pending {
            psn, mtu, answer, ..
        }) = self.pending.front_mut()
        else {
            return self.acknowledgement.take().map(|response| (response, None));
        };
        let (response, step) = match answer {
            Answer::Result(Some(old)) => (Response::Atomic(*psn, *old), None),
            Answer::Result(None) => (Response::Data(Extent::empty(*psn, *mtu)), None),
            Answer::Read(message, sent) => {
                let (message, offset) = (*message, *sent);
                let extent = Extent::cut(
                    psn.plus(offset / *mtu),
                    (offset, message.length),
                    *mtu,
                    room,
                );
                *sent += extent.length;
                (
                    Response::Data(extent),
                    Some(Step {
                        message,
                        offset,
                        extent,
                    }),
                )
            }
        };
        if step.is_none_or(|step| step.extent.last) {
            self.pending.pop_front();
        }
        Some((response, step))
    }

    /// Sends a NAK in place of the response that [`Self::respond`] has just given, and of all after it.
    pub(crate) fn abort_read(&mut self, step: &Step, nak: Nak) {
        self.pending.clear();
        self.acknowledgement = Some(Response::Nak(step.extent.psn, nak));
    }

    /// Whether the next response is a NAK that ends the connection.
    pub(crate) fn is_about_to_fail(&self) -> bool {
        self.pending.is_empty() && self.has_failed()
    }

    fn has_failed(&self) -> bool {
        matches!(self.acknowledgement, Some(Response::Nak(_, Nak::Error(_))))
    }

    pub(crate) fn has_response(&self) -> bool {
        !self.pending.is_empty() || self.acknowledgement.is_some()
    }
}

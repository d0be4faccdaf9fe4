// SPDX-License-Identifier: GPL-2.0

//! Runs admin commands, and tells a late device from one that has lost its queue.

use super::Hardware;
use crate::hw::{
    admin::{AdminQueue, Slot},
    counters::Counter,
};
use ferry_abi::{
    admin::{AcqEntry, AqEntry, Command, Opcode, Status},
    regs::{self, ResetReason}, //
};
use kernel::{
    fmt,
    prelude::*,
    processor::cpu_relax,
    sync::atomic::{Atomic, Relaxed},
    time::{Delta, Instant, Monotonic}, //
};

/// How long a thread polls for its answer before it sleeps.
const POLL_TIME: Delta = Delta::from_micros(100);
/// The queue is lost after so many timeouts, one after the other, with no answer between.
const MAX_TIMEOUTS: u32 = 3;

/// Why a command has no reply.
pub(crate) enum Failure {
    /// The admin queue is closed.
    NotSent,
    /// With the device's status. It has done nothing.
    Refused(u8),
    /// The device may have done it, or may yet. Its answer would come in the slot.
    Late(Slot, Error),
}

impl Failure {
    /// Whether the device has refused the command with `status`.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(crate) fn is_refusal(&self, status: Status) -> bool {
        matches!(*self, Self::Refused(given) if given == status as u8)
    }

    /// The verb's error, which is `busy` if the device says that the object is in use.
    pub(crate) fn into_error(self, busy: Error) -> Error {
        match self {
            Self::NotSent => ENODEV,
            Self::Late(_, why) => why,
            Self::Refused(status) => match Status::from_raw(status) {
                Some(Status::ResourceAllocationFailure) => ENOMEM,
                Some(Status::UnsupportedOpcode) => EOPNOTSUPP,
                Some(Status::ResourceBusy) => busy,
                _ => EINVAL,
            },
        }
    }
}

/// These are the errors that the C driver of EFA gives.
impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.into_error(EINVAL)
    }
}

pub(crate) fn succeeded(completion: &AcqEntry) -> bool {
    completion.status == Status::Success as u8
}

/// An opcode, by its name.
struct Shown(u8);

impl fmt::Display for Shown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Opcode::from_raw(self.0) {
            Some(opcode) => f.write_fmt(fmt!("{:?}({})", opcode, self.0)),
            None => f.write_fmt(fmt!("{}", self.0)),
        }
    }
}

pub(super) struct Timeouts {
    milliseconds: Atomic<u32>,
    /// Since the last answer. Commands that wait together count once.
    in_a_row: Atomic<u32>,
    /// Completions that ended no command.
    strays: Atomic<u32>,
}

impl Timeouts {
    pub(super) fn new(milliseconds: u32) -> Self {
        Self {
            milliseconds: Atomic::new(milliseconds),
            in_a_row: Atomic::new(0),
            strays: Atomic::new(0),
        }
    }

    pub(super) fn milliseconds(&self) -> u32 {
        self.milliseconds.load(Relaxed)
    }

    /// Takes a hint. Waiting longer than a device asks for does no harm.
    pub(super) fn extend(&self, milliseconds: u32) {
        self.milliseconds
            .store(self.milliseconds().max(milliseconds), Relaxed);
    }

    pub(super) fn note(&self, answer: bool, stray: bool) {
        if answer {
            self.in_a_row.store(0, Relaxed);
        }
        if stray {
            self.strays.add(1, Relaxed);
        }
    }
}

impl Hardware<'_> {
    /// Runs a command whose late answer needs nothing done.
    pub(crate) fn run<C: Command>(&self, command: &C) -> Result<C::Reply> {
        Ok(self.execute(AqEntry::new(command, 0))?.reply::<C>())
    }

    /// Runs a command that takes from the device memory which is not ours to keep. Unless that is
    /// confirmed, the device is fenced. Says whether it was confirmed.
    pub(crate) fn revoke(&self, submission: AqEntry) -> bool {
        let confirmed = self.execute_patiently(submission).is_ok();
        if !confirmed {
            self.fence_for(submission.opcode);
        }
        confirmed
    }

    /// Runs a command whose failure would cost a fence, and so allows it a second timeout.
    pub(crate) fn execute_patiently(&self, submission: AqEntry) -> Result<AcqEntry, Failure> {
        match self.execute(submission) {
            Err(Failure::Late(slot, why)) => match self.await_late_answer(&slot) {
                Some(answer) if succeeded(&answer) => Ok(answer),
                Some(answer) => Err(Failure::Refused(answer.status)),
                None => Err(Failure::Late(slot, why)),
            },
            result => result,
        }
    }

    /// Waits for one more timeout for the answer to a command that has timed out.
    pub(crate) fn await_late_answer(&self, slot: &Slot) -> Option<AcqEntry> {
        if slot.answer().is_none() && !self.admin.is_closed() {
            slot.wait(self.timeouts.milliseconds());
            // Only the interrupt may be late.
            self.reap();
        }
        slot.answer()
    }

    pub(crate) fn fence_for(&self, opcode: u8) {
        self.fence(fmt!(
            "did not confirm {}, and could still reach a client's memory",
            Shown(opcode)
        ));
    }

    /// Runs a command. This allocates nothing.
    pub(crate) fn execute(&self, submission: AqEntry) -> Result<AcqEntry, Failure> {
        let result = self.exchange(submission).and_then(|completion| {
            if succeeded(&completion) {
                return Ok(completion);
            }
            complain!(
                self,
                "admin command {} failed with status {}\n",
                Shown(submission.opcode),
                completion.status
            );
            Err(Failure::Refused(completion.status))
        });
        result.inspect_err(|_| self.counters.add(Counter::Failed, 1))
    }

    /// A quick answer comes sooner than a sleeper could be woken. Unless the command is `alone`
    /// this looks only once, since other senders need the CPU.
    fn watch(&self, slot: &Slot, alone: bool) -> Option<AcqEntry> {
        let mut start = None;
        loop {
            self.reap();
            let answer = slot.answer();
            if answer.is_some()
                || !alone
                || start
                    .get_or_insert_with(Instant::<Monotonic>::now)
                    .elapsed()
                    >= POLL_TIME
            {
                return answer;
            }
            cpu_relax();
        }
    }

    fn exchange(&self, submission: AqEntry) -> Result<AcqEntry, Failure> {
        let (slot, alone) = AdminQueue::acquire(&self.admin).ok_or(Failure::NotSent)?;
        let Timeouts {
            in_a_row, strays, ..
        } = &self.timeouts;
        let (timeouts_before, strays_before) = (in_a_row.load(Relaxed), strays.load(Relaxed));
        let ring = |count: u16| self.registers.write(regs::AQ_PROD_DB, count.into());
        slot.submit(&self.rings.submissions, submission, ring)
            .map_err(|_| Failure::NotSent)?;
        self.counters.add(Counter::Submitted, 1);

        if let Some(completion) = self.watch(&slot, alone) {
            return Ok(completion);
        }
        let in_time = slot.wait(self.timeouts.milliseconds());
        if !in_time {
            // Only the interrupt may be late.
            self.reap();
        }
        match slot.answer() {
            Some(completion) => return Ok(completion),
            None if in_time => return Err(Failure::Late(slot, ENODEV)),
            None => self.counters.add(Counter::Unanswered, 1),
        }

        let (opcode, full) = (Shown(submission.opcode), slot.mark_late());
        let counted = in_a_row
            .cmpxchg(timeouts_before, timeouts_before + 1, Relaxed)
            .is_ok();
        let reason = ResetReason::AdminTimeout;
        if strays.load(Relaxed) != strays_before {
            self.lose_admin_queue(reason, fmt!("gave a corrupt answer to {}", opcode));
        } else if full || (counted && timeouts_before + 1 >= MAX_TIMEOUTS) {
            self.lose_admin_queue(reason, fmt!("has stopped answering commands"));
        } else {
            complain!(self, "admin command {} has timed out\n", opcode);
        }
        Err(Failure::Late(slot, ETIME))
    }
}

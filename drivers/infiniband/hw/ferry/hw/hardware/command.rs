// SPDX-License-Identifier: GPL-2.0

//! Runs admin commands, and handles their timeouts.
//!
//! One timeout fails only its own verb, because the device may merely be slow. A timeout closes the
//! admin queue, which then takes no more commands, in three cases: it is the last of
//! `MAX_CONSECUTIVE_TIMEOUTS` in a row, the commands of all slots have timed out, or a corrupt or
//! unexpected completion has arrived while the command was in flight.
//!
//! A command in flight occupies a *slot* of the admin queue, in which its completion arrives even
//! after a timeout.

use super::Hardware;
use crate::hw::{
    admin::{AdminQueue, Processed, Slot},
    counters::Counter, //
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

/// How long a thread polls for its command's completion before it sleeps.
const POLL_TIME: Delta = Delta::from_micros(100);
/// The admin queue is closed after this many timeouts with no completion between them.
const MAX_CONSECUTIVE_TIMEOUTS: u32 = 3;

/// Why an admin command has not succeeded.
pub(crate) enum CommandError {
    /// The command was not sent, because the admin queue is closed, or because it would destroy an
    /// object whose number cannot be trusted.
    NotSent,
    /// The device has completed the command with this [`Status`], and has changed nothing.
    Refused(u8),
    /// The command has timed out, or the admin queue was closed while it was in flight.
    ///
    /// The device may have carried the command out, or may yet do so. A late completion will arrive
    /// in the slot. The error is the one for the verb.
    Unanswered(Slot, Error),
}

impl CommandError {
    /// Returns whether the device has refused the command with `status`.
    #[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
    pub(crate) fn is_refusal(&self, status: Status) -> bool {
        matches!(*self, Self::Refused(actual) if actual == status as u8)
    }

    /// Returns the error for the verb. The error is `busy_error` if the object is in use.
    pub(crate) fn into_errno(self, busy_error: Error) -> Error {
        match self {
            Self::NotSent => ENODEV,
            Self::Unanswered(_, error) => error,
            Self::Refused(status) => match Status::from_raw(status) {
                Some(Status::ResourceAllocationFailure) => ENOMEM,
                Some(Status::UnsupportedOpcode) => EOPNOTSUPP,
                Some(Status::ResourceBusy) => busy_error,
                _ => EINVAL,
            },
        }
    }
}

/// Gives the same errors as the kernel's `efa` driver.
impl From<CommandError> for Error {
    fn from(error: CommandError) -> Self {
        error.into_errno(EINVAL)
    }
}

/// Returns whether `completion` reports that its command was carried out.
pub(crate) fn succeeded(completion: &AcqEntry) -> bool {
    completion.status == Status::Success as u8
}

/// Displays an opcode with its name, as in `CreateQp(1)`.
struct OpcodeName(u8);

impl fmt::Display for OpcodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Opcode::from_raw(self.0) {
            Some(opcode) => f.write_fmt(fmt!("{:?}({})", opcode, self.0)),
            None => f.write_fmt(fmt!("{}", self.0)),
        }
    }
}

/// The timeout of admin commands, and the counts that tell a slow device from a broken one.
pub(super) struct Timeouts {
    timeout_ms: Atomic<u32>,
    /// The timeouts since the last completion. Commands that were in flight together count as one.
    consecutive: Atomic<u32>,
    /// This count goes up whenever a completion is ignored as corrupt or unexpected.
    bad_completions: Atomic<u32>,
}

/// The counts of [`Timeouts`] just before a command was sent.
struct CountsAtStart {
    consecutive: u32,
    bad_completions: u32,
}

impl Timeouts {
    pub(super) fn new(timeout_ms: u32) -> Self {
        Self {
            timeout_ms: Atomic::new(timeout_ms),
            consecutive: Atomic::new(0),
            bad_completions: Atomic::new(0),
        }
    }

    pub(super) fn timeout_ms(&self) -> u32 {
        self.timeout_ms.load(Relaxed)
    }

    /// Makes the timeout at least `timeout_ms`. Waiting longer than a device asks for does no harm.
    pub(super) fn raise_to(&self, timeout_ms: u32) {
        let longer = self.timeout_ms().max(timeout_ms);
        self.timeout_ms.store(longer, Relaxed);
    }

    /// Updates the counts after completions have been processed.
    pub(super) fn record(&self, processed: &Processed) {
        if processed.completed > 0 {
            self.consecutive.store(0, Relaxed);
        }
        if processed.bad.is_some() {
            self.bad_completions.add(1, Relaxed);
        }
    }

    fn counts(&self) -> CountsAtStart {
        CountsAtStart {
            consecutive: self.consecutive.load(Relaxed),
            bad_completions: self.bad_completions.load(Relaxed),
        }
    }

    /// Counts a command's timeout, and returns whether there have now been too many in a row.
    fn count_timeout(&self, at_start: &CountsAtStart) -> bool {
        // If the count has changed since the command was sent, then either another command has
        // completed, or one that was in flight at the same time has been counted already. Either
        // way the exchange fails, and this timeout is not counted.
        let raised = at_start.consecutive + 1;
        let exchange = self
            .consecutive
            .cmpxchg(at_start.consecutive, raised, Relaxed);
        exchange.is_ok() && raised >= MAX_CONSECUTIVE_TIMEOUTS
    }
}

impl Hardware<'_> {
    /// Runs `command`, and returns its reply.
    ///
    /// If the command times out, nothing acts on a late completion. So this method is not for
    /// commands that create an object or give the device memory.
    pub(crate) fn run<C: Command>(&self, command: &C) -> Result<C::Reply> {
        let completion = self.execute(AqEntry::new(command, AqEntry::NO_FLAGS))?;
        Ok(completion.reply::<C>())
    }

    /// Runs a command that ends the device's access to memory which the driver cannot keep.
    ///
    /// Returns whether the device has confirmed the command. Without a confirmation, the device is
    /// reset.
    pub(crate) fn revoke(&self, command: AqEntry) -> bool {
        let is_confirmed = self.execute_with_second_timeout(command).is_ok();
        if !is_confirmed {
            self.reset_after_unconfirmed(command.opcode);
        }
        is_confirmed
    }

    /// Runs a command whose failure would lead to a reset, and so waits for up to two timeouts in
    /// place of one.
    pub(crate) fn execute_with_second_timeout(
        &self,
        command: AqEntry,
    ) -> Result<AcqEntry, CommandError> {
        let (slot, error) = match self.execute(command) {
            Err(CommandError::Unanswered(slot, error)) => (slot, error),
            result => return result,
        };
        match self.wait_for_late_completion(&slot) {
            Some(completion) if succeeded(&completion) => Ok(completion),
            Some(completion) => Err(CommandError::Refused(completion.status)),
            None => Err(CommandError::Unanswered(slot, error)),
        }
    }

    /// Waits for one more timeout for the completion of a command that has timed out.
    pub(crate) fn wait_for_late_completion(&self, slot: &Slot) -> Option<AcqEntry> {
        if slot.completion().is_none() && !self.admin.is_closed() {
            slot.wait(self.timeouts.timeout_ms());
            // The completion may be in the ring even though its interrupt has not arrived.
            self.process_admin_completions();
        }
        slot.completion()
    }

    /// Resets the device, because it has not confirmed a command that ends its access to memory
    /// which the driver cannot keep.
    pub(crate) fn reset_after_unconfirmed(&self, opcode: u8) {
        self.reset_after_error(fmt!(
            "did not confirm {}, and could still reach a client's memory",
            OpcodeName(opcode)
        ));
    }

    /// Runs a command that is already in an `AqEntry`, and returns its successful completion.
    ///
    /// This allocates nothing, so it can be used during memory reclaim.
    pub(crate) fn execute(&self, command: AqEntry) -> Result<AcqEntry, CommandError> {
        let error = match self.submit_and_wait(command) {
            Ok(completion) if succeeded(&completion) => return Ok(completion),
            Ok(completion) => {
                warn_ratelimited!(
                    self,
                    "admin command {} failed with status {}\n",
                    OpcodeName(command.opcode),
                    completion.status
                );
                CommandError::Refused(completion.status)
            }
            Err(error) => error,
        };
        self.counters.add(Counter::CmdsErr, 1);
        Err(error)
    }

    /// Sends a command, and returns its completion, whatever status that has.
    fn submit_and_wait(&self, command: AqEntry) -> Result<AcqEntry, CommandError> {
        let slot = AdminQueue::acquire(&self.admin).ok_or(CommandError::NotSent)?;
        let counts_at_start = self.timeouts.counts();
        let ring_doorbell = |value: u16| self.registers.write(regs::AQ_PROD_DB, value.into());
        slot.submit(&self.rings.aq, command, ring_doorbell)
            .map_err(|_| CommandError::NotSent)?;
        self.counters.add(Counter::SubmittedCmds, 1);

        if let Some(completion) = self.poll_for_completion(&slot) {
            return Ok(completion);
        }
        let was_woken = slot.wait(self.timeouts.timeout_ms());
        if !was_woken {
            // The completion may be in the ring even though its interrupt has not arrived.
            self.process_admin_completions();
        }
        if let Some(completion) = slot.completion() {
            return Ok(completion);
        }
        if was_woken {
            // Without a completion, only the closing of the admin queue ends the wait early.
            return Err(CommandError::Unanswered(slot, ENODEV));
        }
        self.handle_timeout(&slot, command.opcode, &counts_at_start);
        Err(CommandError::Unanswered(slot, ETIME))
    }

    /// Polls for a completion for up to [`POLL_TIME`], since a quick command completes sooner than
    /// an interrupt could wake a sleeping thread.
    ///
    /// If other commands are in flight, this looks only once, because their senders need the CPU.
    fn poll_for_completion(&self, slot: &Slot) -> Option<AcqEntry> {
        let poll = || {
            self.process_admin_completions();
            slot.completion()
        };
        let mut completion = poll();
        if completion.is_some() || !slot.was_only_one {
            return completion;
        }
        let start = Instant::<Monotonic>::now();
        while completion.is_none() && start.elapsed() < POLL_TIME {
            cpu_relax();
            completion = poll();
        }
        completion
    }

    /// Counts and logs a command's timeout, and closes the admin queue if the device seems broken.
    fn handle_timeout(&self, slot: &Slot, opcode: u8, counts_at_start: &CountsAtStart) {
        self.counters.add(Counter::NoCompletionCmds, 1);
        let all_slots_timed_out = slot.mark_timed_out();
        let too_many_in_a_row = self.timeouts.count_timeout(counts_at_start);
        // A bad completion while the command was in flight was probably this command's. Then no
        // good one will follow, so the admin queue is closed without more timeouts.
        let got_bad_completion =
            self.timeouts.bad_completions.load(Relaxed) != counts_at_start.bad_completions;

        let opcode = OpcodeName(opcode);
        let reason = ResetReason::AdminTimeout;
        if got_bad_completion {
            self.close_admin_queue(reason, fmt!("gave a corrupt answer to {}", opcode));
        } else if all_slots_timed_out || too_many_in_a_row {
            self.close_admin_queue(reason, fmt!("has stopped answering commands"));
        } else {
            warn_ratelimited!(self, "admin command {} has timed out\n", opcode);
        }
    }
}

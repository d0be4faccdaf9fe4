// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How the supervisor ends a run early, after a failure, a signal or a timeout.
//!
//! In `Diagnosing` it collects what may explain the failure, and in `Flushing` it waits for the
//! output to be written. After a signal or the timeout both phases have short deadlines, so the run
//! ends even if a guest, the device server or the output's reader has stopped answering.
//!
//! The *supervisor* is the state machine that decides what a run does next. A *round* is one
//! execution of the user's command in all guests; `--repeat` asks for several. A kernel's *report*
//! is a warning or an oops. A guest is named by its index in the run.

use super::{Phase, Supervisor, event::Action};
use crate::run::outcome::{Abort, TIMED_OUT};
use ferry_protocol::{FAILED, wire::Process};
use std::time::Duration;

/// How long a kernel gets to finish its report, and the guests and the device server to answer.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the output's reader gets after the run's timeout.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// Replaces both `DIAGNOSIS_TIMEOUT` and `FLUSH_TIMEOUT` after a signal.
const SIGNAL_TIMEOUT: Duration = Duration::from_millis(250);
/// The running processes are listed for the guests whose index is below this number, and for any
/// guest with a process that is blocked in the kernel.
const MAX_LISTED_GUESTS: usize = 8;

fn describe(process: &Process) -> String {
    let name = process.command.escape_debug();
    if process.is_blocked {
        format!("{name} (blocked in the kernel)")
    } else {
        name.to_string()
    }
}

impl Supervisor {
    /// Records why the run ends, and gives the round that it interrupts the same status.
    pub(super) fn record_abort(&mut self, abort: Abort) {
        let is_between_rounds = matches!(self.phase, Phase::Cleaning | Phase::Preparing);
        if !is_between_rounds {
            if let Some(round) = self.outcome.rounds.last_mut() {
                round.status = abort.status;
                round.duration = self.now - round.start;
            }
        }
        self.outcome.abort = Some(abort);
    }

    /// Enters `Diagnosing`. If the run has been aborted already, the first reason stays.
    pub(super) fn abort(&mut self, abort: Abort) {
        if self.outcome.abort.is_some() {
            return;
        }
        let timeout = if abort.is_signal {
            SIGNAL_TIMEOUT
        } else {
            DIAGNOSIS_TIMEOUT
        };
        let commands_timed_out = abort.status == TIMED_OUT && self.phase == Phase::Running;
        self.record_abort(abort);
        self.enter(Phase::Diagnosing, Some(timeout));
        if !self.awaits_inspection {
            self.awaits_inspection = true;
            self.actions.push(Action::InspectDevice);
        }
        for guest in &mut self.guests {
            guest.is_awaited = false;
        }
        if commands_timed_out {
            self.ask_all_guests(Phase::Diagnosing, timeout, Action::ListProcesses);
        }
    }

    /// Has a guest's kernel log printed at the end of the aborted run.
    fn show_kernel_log(&mut self, guest: usize) {
        if let Some(abort) = &mut self.outcome.abort {
            if !abort.guests_to_log.contains(&guest) {
                abort.guests_to_log.push(guest);
            }
        }
    }

    /// Adds a line to those that the run prints before the reason for its abort.
    fn explain(&mut self, line: String) {
        self.outcome.explanation.push(line);
    }

    /// Aborts the run because of one guest.
    pub(super) fn fail_guest(&mut self, guest: usize, reason: &str) {
        let name = self.name(guest);
        self.abort(Abort::new(FAILED, format!("{name} failed: {reason}")));
        self.show_kernel_log(guest);
    }

    /// Aborts the run because a guest's kernel has printed a warning or an oops.
    pub(super) fn fail_guest_kernel(&mut self, guest: usize) {
        let first_line = self.guests[guest].kernel_report.clone().unwrap_or_default();
        self.record_incident("kernel", &self.name(guest), &first_line);
        self.fail_guest(guest, "its kernel reported a fault");
    }

    /// Aborts the run, or ends it at once if it is already aborting, as on a second Ctrl-C.
    pub(super) fn handle_signal(&mut self, signal: i32) {
        match self.outcome.abort {
            Some(_) => self.finish(),
            None => self.abort(Abort::signal(signal)),
        }
    }

    /// Records what a guest was still running when the run timed out.
    pub(super) fn handle_process_list(&mut self, guest: usize, processes: &[Process]) {
        let has_blocked = processes.iter().any(|process| process.is_blocked);
        let descriptions: Vec<String> = processes.iter().map(describe).collect();
        let list = descriptions.join(", ");
        if !list.is_empty() && (guest < MAX_LISTED_GUESTS || has_blocked) {
            self.explain(format!("{} still runs: {list}", self.name(guest)));
        }
        if has_blocked {
            self.show_kernel_log(guest);
        }
        self.mark_answered(guest);
    }

    /// Enters `Flushing`, the last phase of an aborted run.
    pub(super) fn flush(&mut self) {
        let missing = self.barrier.missing_guests();
        if !missing.is_empty() {
            let names: Vec<String> = missing.iter().map(|&guest| self.name(guest)).collect();
            self.explain(format!("ferry-barrier is waiting for {}", names.join(", ")));
        }
        let timeout = if self.outcome.was_interrupted() {
            Some(SIGNAL_TIMEOUT)
        } else {
            // A slow reader may use what is left of the run's time.
            let time_left = |timeout: Duration| timeout.saturating_sub(self.now).max(FLUSH_TIMEOUT);
            self.plan.timeout.map(time_left)
        };
        self.enter(Phase::Flushing, timeout);
        self.actions.push(Action::DrainOutput);
    }

    /// Aborts the run, and shows the kernel logs of the guests that have not answered.
    fn abort_for_silent_guests(&mut self, mut abort: Abort) {
        abort.guests_to_log = self.awaited_guests();
        self.abort(abort);
    }

    /// Handles the expiry of the phase's deadline or of the run's timeout.
    pub(super) fn handle_deadline(&mut self) {
        let run_timed_out = self.plan.timeout.is_some_and(|timeout| timeout <= self.now);
        match self.phase {
            Phase::Diagnosing => {
                for guest in self.awaited_guests() {
                    self.explain(format!("{} does not answer", self.name(guest)));
                    self.show_kernel_log(guest);
                }
                self.flush();
            }
            Phase::Flushing | Phase::Done => self.finish(),

            // `Running` and `Draining` have no deadline of their own, so the run's timeout has
            // expired.
            Phase::Running => self.abort(Abort::timeout()),
            Phase::Draining => {
                self.explain("the command's output is not being read".into());
                self.abort(Abort::timeout());
            }
            _ if run_timed_out => self.abort_for_silent_guests(Abort::timeout()),

            Phase::Booting if self.plan.can_fall_back_to_tcg => {
                self.fall_back_to_tcg("no init has run in time");
            }
            Phase::Booting => {
                self.abort_for_silent_guests(Abort::new(TIMED_OUT, "the guests did not boot"));
            }
            Phase::Syncing | Phase::Cleaning => {
                self.abort_for_silent_guests(Abort::new(TIMED_OUT, "a guest stopped answering"));
            }
            Phase::Preparing | Phase::Inspecting => {
                self.abort(Abort::new(FAILED, "the emulated device stopped answering"));
            }
            // `ferry up` has had no client for its idle timeout, and shuts down normally.
            Phase::Serving => self.sync_guests(),
        }
    }
}

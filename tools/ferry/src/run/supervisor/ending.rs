// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Ending a run early, and finding out what to say about it.

use super::{Action, Phase, Supervisor, TIMED_OUT, TIMEOUT_REACHED};
use crate::run::outcome::Abort;
use ferry_protocol::{FAILED, wire::Process};
use std::time::Duration;

/// For a kernel to finish its report, and for the guests and the device to say what they wait for.
const DIAGNOSIS_TIME: Duration = Duration::from_secs(2);
/// For the output's reader, after the timeout.
const FLUSH_TIME: Duration = Duration::from_secs(1);
/// In place of each of those, after a signal.
const SIGNAL_TIME: Duration = Duration::from_millis(250);
/// Of so many guests, the processes are named.
const LISTED_GUESTS: usize = 8;

impl Supervisor {
    pub(super) fn record_abort(&mut self, abort: Abort) {
        let is_over = matches!(self.phase, Phase::Cleaning | Phase::Preparing);
        if let Some(round) = self.outcome.rounds.last_mut().filter(|_| !is_over) {
            (round.status, round.time) = (abort.status, self.now - round.start);
        }
        self.outcome.abort = Some(abort);
    }

    /// The first cause stands.
    pub(super) fn abort(&mut self, abort: Abort) {
        if self.outcome.abort.is_some() {
            return;
        }
        let limit = if abort.is_signal {
            SIGNAL_TIME
        } else {
            DIAGNOSIS_TIME
        };
        let asks_guests = abort.status == TIMED_OUT && self.phase == Phase::Running;
        self.record_abort(abort);
        self.enter(Phase::Diagnosing, Some(limit));
        if !std::mem::replace(&mut self.awaits_device, true) {
            self.actions.push(Action::Inspect);
        }
        self.guests
            .iter_mut()
            .for_each(|guest| guest.is_awaited = false);
        if asks_guests {
            self.ask_all(Phase::Diagnosing, limit, Action::ListProcesses);
        }
    }

    fn suspect(&mut self, guest: usize) {
        let abort = self
            .outcome
            .abort
            .as_mut()
            .filter(|abort| !abort.suspects.contains(&guest));
        abort
            .into_iter()
            .for_each(|abort| abort.suspects.push(guest));
    }

    pub(super) fn blame(&mut self, guest: usize, why: &str) {
        self.abort(Abort::new(
            FAILED,
            format!("{} failed: {why}", self.plan.names[guest]),
        ));
        self.suspect(guest);
    }

    pub(super) fn blame_kernel(&mut self, guest: usize) {
        let (name, line) = (
            self.plan.names[guest].clone(),
            self.guests[guest].report.clone(),
        );
        self.find("kernel", &name, &line.unwrap_or_default());
        self.blame(guest, "its kernel reported a fault");
    }

    pub(super) fn interrupt(&mut self, signal: i32) {
        match self.outcome.abort {
            Some(_) => self.enter(Phase::Done, None),
            None => self.abort(Abort::signal(signal)),
        }
    }

    pub(super) fn take_processes(&mut self, guest: usize, processes: &[Process]) {
        let describe = |it: &Process| {
            let state = if it.is_blocked {
                " (blocked in the kernel)"
            } else {
                ""
            };
            format!("{}{state}", it.command.escape_debug())
        };
        let list = Vec::from_iter(processes.iter().map(describe)).join(", ");
        let is_blocked = processes.iter().any(|process| process.is_blocked);
        if !list.is_empty() && (guest < LISTED_GUESTS || is_blocked) {
            self.outcome
                .explanation
                .push(format!("{} still runs: {list}", self.plan.names[guest]));
        }
        if is_blocked {
            self.suspect(guest);
        }
        self.answered(guest);
    }

    pub(super) fn flush(&mut self) {
        let awaited = self
            .barrier
            .awaited()
            .into_iter()
            .map(|it| self.plan.names[it].as_str());
        let awaited = Vec::from_iter(awaited).join(", ");
        if !awaited.is_empty() {
            self.outcome
                .explanation
                .push(format!("ferry-barrier is waiting for {awaited}"));
        }
        let limit = match &self.outcome.abort {
            Some(abort) if abort.is_signal => Some(SIGNAL_TIME),
            _ => self
                .plan
                .timeout
                .map(|end| end.saturating_sub(self.now).max(FLUSH_TIME)),
        };
        self.enter(Phase::Flushing, limit);
        self.actions.push(Action::Drain);
    }

    /// The phase's limit has come, or the run's timeout.
    pub(super) fn expire(&mut self) {
        let is_timeout = self.plan.timeout.is_some_and(|timeout| timeout <= self.now);
        let time_out = |reason, suspects| Abort {
            suspects,
            ..Abort::new(TIMED_OUT, reason)
        };
        match self.phase {
            Phase::Diagnosing => {
                for guest in self.awaited() {
                    let name = &self.plan.names[guest];
                    self.outcome
                        .explanation
                        .push(format!("{name} does not answer"));
                    self.suspect(guest);
                }
                self.flush();
            }
            Phase::Flushing | Phase::Done => self.enter(Phase::Done, None),
            Phase::Running => self.abort(time_out(TIMEOUT_REACHED, Vec::new())),
            Phase::Draining => {
                self.outcome
                    .explanation
                    .push("the command's output is not being read".into());
                self.abort(time_out(TIMEOUT_REACHED, Vec::new()))
            }
            _ if is_timeout => self.abort(time_out(TIMEOUT_REACHED, self.awaited())),
            Phase::Booting if self.plan.may_leave_kvm => self.leave_kvm("no init has run in time"),
            Phase::Booting => self.abort(time_out("the guests did not boot", self.awaited())),
            Phase::Settling | Phase::Cleaning => {
                self.abort(time_out("a guest stopped answering", self.awaited()))
            }
            Phase::Preparing | Phase::Inspecting => {
                self.abort(Abort::new(FAILED, "the emulated device stopped answering"))
            }
            Phase::Serving => self.settle(),
        }
    }
}

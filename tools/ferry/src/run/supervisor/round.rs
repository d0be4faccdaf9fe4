// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The supervisor's phases of one *round*: one execution of the command in all guests, from
//! preparing the device to judging the result.
//!
//! The *supervisor* is the state machine that decides what a run does next. The *device server* is
//! the host process that emulates the RDMA NICs of all guests. A *finding* is a mistake in a
//! program's use of RDMA that `ferry run --check` has detected.

use super::{ANSWER_TIMEOUT, Phase, Supervisor, barrier::Barrier, event::Action};
use crate::run::outcome::{Abort, Round, SeededFinding, command_failure};
use ferry_protocol::{
    FAILED,
    check::{self, Finding},
    control::Inspection,
};

impl Supervisor {
    /// Returns the device server's random seed for the next round. Each round adds 1 to the run's
    /// seed.
    fn next_seed(&self) -> u64 {
        let rounds_so_far = self.outcome.rounds.len() as u64;
        self.plan.seed.wrapping_add(rounds_so_far)
    }

    /// Returns whether the latest round has failed, through a command or through a finding.
    fn last_round_failed(&self) -> bool {
        let last_round = self.outcome.rounds.last();
        last_round.is_some_and(|round| round.status != 0)
    }

    /// Enters `Preparing`, in which the device server gets the round's seed and faults.
    pub(super) fn prepare_round(&mut self) {
        self.enter(Phase::Preparing, Some(ANSWER_TIMEOUT));
        let new_seed = if self.outcome.rounds.is_empty() {
            None
        } else {
            Some(self.next_seed())
        };
        self.actions.push(Action::PrepareDevice { new_seed });
    }

    /// Enters `Running`, or for `ferry up` enters `Serving`.
    pub(super) fn start_round(&mut self) {
        // Only `ferry up` has an idle timeout.
        if self.plan.idle_timeout.is_some() {
            self.enter(Phase::Serving, self.plan.idle_timeout);
            self.actions.push(Action::AcceptClients);
            return;
        }
        let round = self.outcome.rounds.len();
        let seed = self.next_seed();
        self.enter(Phase::Running, None);
        self.actions.push(Action::StartRound {
            round,
            seed,
            previous_failed: self.last_round_failed(),
        });
        self.outcome.rounds.push(Round {
            seed,
            statuses: vec![None; self.guests.len()],
            start: self.now,
            ..Default::default()
        });

        self.barrier = Barrier::new(self.guests.len());
        for (index, guest) in self.guests.iter_mut().enumerate() {
            guest.is_awaited = self.plan.has_command[index];
            guest.ran_out_of_memory = false;
            if !self.plan.has_command[index] {
                let reason = format!("{} runs no command", self.plan.names[index]);
                self.barrier.exclude(index, reason, &mut self.actions);
            }
        }
    }

    /// Records the exit status of a guest's command, and ends the round if that was the last one.
    pub(super) fn handle_command_exit(&mut self, guest: usize, status: u8) {
        // After `--fail-fast` has ended the round, other commands can still exit during `Syncing`.
        if !matches!(self.phase, Phase::Running | Phase::Syncing) {
            return;
        }
        let Some(round) = self.outcome.rounds.last_mut() else {
            return;
        };
        round.statuses[guest] = Some(status);
        if round.status == 0 {
            round.status = status;
        }
        if self.phase != Phase::Running {
            return;
        }

        // A failure is printed at once if others are running, since they may wait for this guest
        // forever.
        let name = self.name(guest);
        let others_running = self.awaited_guests().iter().any(|&other| other != guest);
        if status != 0 && others_running {
            let failure = command_failure(&name, status);
            if self.plan.fail_fast {
                self.print(format!("{failure}; --fail-fast ends the others"));
                self.sync_guests();
                return;
            }
            self.print(format!("{failure}; others are still running"));
        }
        let reason = format!("{name}'s command has ended");
        self.barrier.exclude(guest, reason, &mut self.actions);
        self.mark_answered(guest);
    }

    /// Enters `Syncing`, in which the guests write their shared directories back and flush their
    /// kernel logs.
    pub(super) fn sync_guests(&mut self) {
        self.ask_all_guests(Phase::Syncing, ANSWER_TIMEOUT, Action::Sync);
    }

    /// Enters `Inspecting`, in which the device server reports on the round.
    pub(super) fn inspect_device(&mut self) {
        self.enter(Phase::Inspecting, Some(ANSWER_TIMEOUT));
        self.awaits_inspection = true;
        self.actions.push(Action::InspectDevice);
    }

    /// Returns whether a file of `--suppress` lists `finding`.
    fn is_suppressed(&self, finding: &Finding) -> bool {
        let mut files = self.plan.suppressions.iter();
        files.any(|file| file.matches(finding))
    }

    /// Adds findings to the outcome, and prints those that no earlier round has had.
    fn record_findings(&mut self, findings: Vec<Finding>) {
        let seed = self.outcome.latest_seed();
        let mut lines = Vec::new();
        for finding in findings {
            if let Some(&index) = self.finding_indices.get(&finding.identity) {
                let known = &mut self.outcome.findings[index].finding;
                known.count = known.count.saturating_add(finding.count);
            } else {
                let index = self.outcome.findings.len();
                self.finding_indices.insert(finding.identity.clone(), index);
                lines.extend(finding.lines());
                self.outcome.findings.push(SeededFinding { seed, finding });
            }
        }
        // The lines go as one action, since the printer's queue has a limited number of entries.
        if !lines.is_empty() {
            self.print(lines.join("\n"));
        }
    }

    /// Takes the device server's report of its errors, findings and counters, which decides whether
    /// the round has failed.
    pub(super) fn handle_inspection(&mut self, inspection: Inspection) {
        let Inspection {
            dma_faults,
            explanation,
            mut findings,
            counters,
            recording_failure: _,
        } = inspection;
        self.awaits_inspection = false;
        self.outcome.counters = counters;

        let mut dma_fault_lines = Vec::new();
        for (nic, description) in dma_faults {
            // A NIC is called `guestN`, or `guestN.nicK` if its guest has several.
            let guest_name = nic.split('.').next().unwrap_or(&nic);
            self.record_incident("dma-fault", guest_name, &description);
            dma_fault_lines.push(format!("{nic} {description}"));
        }

        let total = findings.len();
        findings.retain(|finding| !self.is_suppressed(finding));
        let suppressed = total - findings.len();
        let check_status = if findings.is_empty() { 0 } else { check::FOUND };
        self.record_findings(findings);
        if suppressed > 0 {
            self.print(format!(
                "--suppress has left out {suppressed} of {total} findings"
            ));
        }

        if self.outcome.abort.is_some() {
            // The device server's explanation goes before the lines about the guests' processes.
            self.outcome.explanation.splice(..0, explanation);
            self.advance_if_complete();
        } else if !dma_fault_lines.is_empty() {
            self.outcome.explanation = explanation;
            self.record_abort(Abort::new(FAILED, dma_fault_lines.join("; ")));
            self.flush();
        } else {
            self.conclude_round(explanation, check_status);
        }
    }

    /// Gives the round its final status, prints why it has failed if it has, and enters `Draining`.
    /// `check_status` becomes the status of a round whose commands have all succeeded.
    fn conclude_round(&mut self, explanation: Vec<String>, check_status: u8) {
        let command_failures = self.outcome.command_failures();
        let mut lines = Vec::new();
        // `ferry up` has no round.
        if let Some(round) = self.outcome.rounds.last_mut() {
            round.duration = self.now - round.start;
            if round.status == 0 {
                round.status = check_status;
            } else {
                lines.clone_from(&explanation);
                round.explanation = explanation;
            }
            lines.extend(command_failures);
            if round.status != 0 && self.plan.rounds > 1 {
                let Round { seed, status, .. } = round;
                lines.push(format!("seed {seed} failed with status {status}"));
            }
        }
        for line in lines {
            self.print(line);
        }
        // A slow reader delays the next round, so that output cannot pile up in memory.
        self.enter(Phase::Draining, None);
        self.actions.push(Action::DrainOutput);
    }

    /// Ends the run, or enters `Cleaning` if another round follows.
    pub(super) fn continue_after_round(&mut self) {
        let rounds_left = self.plan.rounds - self.outcome.rounds.len();
        if rounds_left == 0 || (self.last_round_failed() && self.plan.fail_fast) {
            self.finish();
        } else if let Some(guest) = self.guests.iter().position(|guest| guest.is_down) {
            let reason = format!("it is down, with {rounds_left} of the rounds still to run");
            self.fail_guest(guest, &reason);
        } else {
            self.ask_all_guests(Phase::Cleaning, ANSWER_TIMEOUT, Action::KillProcesses);
        }
    }
}

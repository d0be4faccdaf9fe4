// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! One execution of the command, from preparing the device to judging the result.

use super::{ANSWER_TIMEOUT, Action, Barrier, Phase, Supervisor};
use crate::run::outcome::{self, Abort, Round};
use ferry_protocol::{FAILED, check, control::Inspection};

impl Supervisor {
    fn next_seed(&self) -> u64 {
        self.plan
            .seed
            .wrapping_add(self.outcome.rounds.len() as u64)
    }

    pub(super) fn prepare_round(&mut self) {
        self.enter(Phase::Preparing, Some(ANSWER_TIMEOUT));
        let seed = (!self.outcome.rounds.is_empty()).then(|| self.next_seed());
        self.actions.push(Action::Prepare(seed));
    }

    pub(super) fn start_round(&mut self) {
        if self.plan.idle.is_some() {
            self.enter(Phase::Serving, self.plan.idle);
            return self.actions.push(Action::Serve);
        }
        let (seed, count) = (self.next_seed(), self.guests.len());
        self.enter(Phase::Running, None);
        self.actions
            .push(Action::Start(self.outcome.rounds.len(), seed));
        let statuses = vec![None; count];
        self.outcome.rounds.push(Round {
            seed,
            statuses,
            start: self.now,
            ..Default::default()
        });
        self.barrier = Barrier::new(count);
        for (index, guest) in self.guests.iter_mut().enumerate() {
            (guest.is_awaited, guest.ran_out_of_memory) = (self.plan.has_command[index], false);
            if !guest.is_awaited {
                let why = format!("{} runs no command", self.plan.names[index]);
                self.barrier.lose(index, why, &mut self.actions);
            }
        }
    }

    pub(super) fn end_command(&mut self, guest: usize, status: u8) {
        let is_open = matches!(self.phase, Phase::Running | Phase::Settling);
        let Some(round) = self.outcome.rounds.last_mut().filter(|_| is_open) else {
            return;
        };
        round.statuses[guest] = Some(status);
        round.status = if round.status == 0 {
            status
        } else {
            round.status
        };
        if self.phase != Phase::Running {
            return;
        }
        let name = self.plan.names[guest].clone();
        let has_company = self.awaited().iter().any(|&other| other != guest);
        if status != 0 && has_company && self.plan.fail_fast {
            self.say(format!(
                "{}; --fail-fast ends the others",
                outcome::failure(&name, status)
            ));
            return self.settle();
        } else if status != 0 && has_company {
            self.say(format!(
                "{}; others are still running",
                outcome::failure(&name, status)
            ));
        }
        self.barrier.lose(
            guest,
            format!("{name}'s command has ended"),
            &mut self.actions,
        );
        self.answered(guest);
    }

    pub(super) fn settle(&mut self) {
        self.ask_all(Phase::Settling, ANSWER_TIMEOUT, Action::Settle);
    }

    pub(super) fn inspect(&mut self) {
        self.enter(Phase::Inspecting, Some(ANSWER_TIMEOUT));
        self.awaits_device = true;
        self.actions.push(Action::Inspect);
    }

    /// Says those that no round has had before, and whether there are any at all.
    fn take_findings(&mut self, mut findings: Vec<check::Finding>) -> bool {
        let before = findings.len();
        findings.retain(|finding| {
            !self
                .plan
                .suppressions
                .iter()
                .any(|file| file.cover(finding))
        });
        let (has_any, suppressed) = (!findings.is_empty(), before - findings.len());
        let seed = self
            .outcome
            .rounds
            .last()
            .map_or(self.plan.seed, |round| round.seed);
        let mut lines = Vec::new();
        for finding in findings {
            let known = &mut self.outcome.mistakes;
            if let Some(&index) = self.mistake_indices.get(&finding.identity) {
                known[index].1.count = known[index].1.count.saturating_add(finding.count);
            } else {
                self.mistake_indices
                    .insert(finding.identity.clone(), known.len());
                lines.extend(finding.lines());
                known.push((seed, finding));
            }
        }
        // They go as one message, since only so many messages may wait for a slow reader.
        if !lines.is_empty() {
            self.say(lines.join("\n"));
        }
        if suppressed > 0 {
            self.say(format!(
                "--suppress has left out {suppressed} of {before} findings"
            ));
        }
        has_any
    }

    pub(super) fn take_inspection(&mut self, found: Inspection) {
        (self.awaits_device, self.outcome.counters) = (false, found.counters);
        for (nic, words) in &found.dma_faults {
            self.find("dma-fault", nic.split('.').next().unwrap_or(nic), words);
        }
        let has_findings = self.take_findings(found.findings);
        if self.outcome.abort.is_some() {
            self.outcome.explanation.splice(..0, found.explanation);
            return self.advance();
        } else if !found.dma_faults.is_empty() {
            let faults = found
                .dma_faults
                .iter()
                .map(|(nic, words)| format!("{nic} {words}"));
            self.outcome.explanation = found.explanation;
            self.record_abort(Abort::new(FAILED, Vec::from_iter(faults).join("; ")));
            return self.flush();
        }
        let mut lines = self.outcome.failures();
        if let Some(round) = self.outcome.rounds.last_mut() {
            round.time = self.now - round.start;
            if round.status != 0 {
                lines.splice(..0, found.explanation.iter().cloned());
                round.explanation = found.explanation;
            }
            if round.status == 0 && has_findings {
                round.status = check::FOUND;
            }
            if round.status != 0 && self.plan.rounds > 1 {
                lines.push(format!(
                    "seed {} failed with status {}",
                    round.seed, round.status
                ));
            }
        }
        lines.into_iter().for_each(|line| self.say(line));
        // A reader that is slow holds the next round up, so that output cannot pile up.
        self.enter(Phase::Draining, None);
        self.actions.push(Action::Drain);
    }

    pub(super) fn follow_round(&mut self) {
        let rounds = &self.outcome.rounds;
        let has_failed = rounds.last().is_some_and(|round| round.status != 0);
        let left = self.plan.rounds - rounds.len();
        if left == 0 || (has_failed && self.plan.fail_fast) {
            self.enter(Phase::Done, None);
        } else if let Some(guest) = self.guests.iter().position(|guest| guest.is_down) {
            self.blame(
                guest,
                &format!("it is down, with {left} of the rounds still to run"),
            );
        } else {
            self.ask_all(Phase::Cleaning, ANSWER_TIMEOUT, Action::Clean);
        }
    }
}

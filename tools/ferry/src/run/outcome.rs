// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The result of a run, and the summary that Ferry prints at the end of one that has failed.
//!
//! A *finding* is a mistake in a program's use of RDMA that `ferry run --check` has detected. The
//! *seed* is the random seed of the emulated device, with which `--seed` can repeat its choices.

use ferry_protocol::{FAILED, check, signal_status};
use serde::Serialize;
use std::{collections::BTreeMap, time::Duration};

/// The exit status after a timeout, as `timeout(1)` has it.
pub(super) const TIMED_OUT: u8 = 124;
/// The status of a command whose guest powered off or rebooted while the command ran.
pub(super) const WENT_DOWN: u8 = 255;

/// The summary lists at most this many seeds of failed rounds. A file of `--report` has them all.
const MAX_LISTED_SEEDS: usize = 50;

/// One execution of the command in all guests. A run has several with `--repeat`.
#[derive(Clone, Debug, Default)]
pub(super) struct Round {
    pub(super) seed: u64,
    /// The run's status if the run was aborted in this round. Otherwise the first status other than
    /// 0 from any guest, or [`check::FOUND`] if `--check` has found something.
    pub(super) status: u8,
    /// The status of each guest's command, by the guest's index. `None` if the guest had no
    /// command, or the command did not exit.
    pub(super) statuses: Vec<Option<u8>>,
    /// When the round began, counted from the start of the run.
    pub(super) start: Duration,
    pub(super) duration: Duration,
    /// Lines from the emulated device that may explain a failure, such as its errors.
    pub(super) explanation: Vec<String>,
}

/// A problem that a guest's kernel or its device has reported, as opposed to the command's status
/// or a finding of `--check`. The fields are the keys of an entry under `findings` in the JSON
/// report.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(super) struct Incident {
    /// `kernel`, `driver`, `out-of-memory` or `dma-fault`.
    pub(super) kind: &'static str,
    pub(super) guest: String,
    pub(super) seed: u64,
    pub(super) message: String,
}

/// A finding of `--check`, with the seed of the round in which it first occurred.
#[derive(Debug)]
pub(super) struct SeededFinding {
    pub(super) seed: u64,
    pub(super) finding: check::Finding,
}

/// Why a run has ended early.
#[derive(Clone, Debug)]
pub(super) struct Abort {
    pub(super) status: u8,
    pub(super) reason: String,
    /// Whether a signal has ended the run. The user knows that, so no summary is printed.
    pub(super) is_signal: bool,
    /// The indices of the guests whose kernel logs may explain the failure, and are printed.
    pub(super) guests_to_log: Vec<usize>,
}

impl Abort {
    pub(super) fn new(status: u8, reason: impl Into<String>) -> Self {
        Self {
            status,
            reason: reason.into(),
            is_signal: false,
            guests_to_log: Vec::new(),
        }
    }

    pub(super) fn timeout() -> Self {
        Self::new(TIMED_OUT, "the run reached its --timeout")
    }

    pub(super) fn signal(signal: i32) -> Self {
        let name = signal_hook::low_level::signal_name(signal).unwrap_or("a signal");
        Self {
            is_signal: true,
            ..Self::new(signal_status(signal), format!("{name} ended the run"))
        }
    }
}

impl From<anyhow::Error> for Abort {
    fn from(error: anyhow::Error) -> Self {
        Self::new(FAILED, format!("{error:#}"))
    }
}

/// Everything that is known about how a run went.
#[derive(Debug, Default)]
pub(super) struct Outcome {
    /// The guests' names, by index.
    pub(super) names: Vec<String>,
    /// The first round's seed.
    pub(super) seed: u64,
    /// Whether the summary of a failure names the seed, as it does only with an emulated device.
    pub(super) seed_matters: bool,
    pub(super) rounds: Vec<Round>,
    /// Why the run has ended early, if it has.
    pub(super) abort: Option<Abort>,
    /// The lines that may explain the abort.
    pub(super) explanation: Vec<String>,
    pub(super) incidents: Vec<Incident>,
    pub(super) findings: Vec<SeededFinding>,
    /// The NICs' counters, by the NIC's name and then by the counter's.
    pub(super) counters: BTreeMap<String, BTreeMap<String, u64>>,
    pub(super) duration: Duration,
}

/// Returns the line that reports the failure of one guest's command.
pub(super) fn command_failure(guest_name: &str, status: u8) -> String {
    format!("{guest_name}'s command failed with status {status}")
}

impl Outcome {
    fn failed_rounds(&self) -> impl Iterator<Item = &Round> {
        self.rounds.iter().filter(|round| round.status != 0)
    }

    /// Returns the round that decides the exit status: the first in which a command failed, or else
    /// the first with findings of `--check`.
    fn deciding_round(&self) -> Option<&Round> {
        let mut failed = self.failed_rounds();
        let command_failed = failed.find(|round| round.status != check::FOUND);
        command_failed.or(self.failed_rounds().next())
    }

    /// Returns the run's exit status.
    pub(super) fn status(&self) -> u8 {
        match &self.abort {
            Some(abort) => abort.status,
            None => self.deciding_round().map_or(0, |round| round.status),
        }
    }

    /// Returns the seed of the latest round, or before any round the seed that the first will have.
    pub(super) fn latest_seed(&self) -> u64 {
        self.rounds.last().map_or(self.seed, |round| round.seed)
    }

    /// Returns whether a signal has ended the run.
    pub(super) fn was_interrupted(&self) -> bool {
        self.abort.as_ref().is_some_and(|abort| abort.is_signal)
    }

    /// Returns the indices of the guests whose kernel logs are printed before the summary.
    pub(super) fn guests_to_log(&self) -> &[usize] {
        match &self.abort {
            Some(abort) if !abort.is_signal => &abort.guests_to_log,
            _ => &[],
        }
    }

    /// Returns a line for each status with which commands have failed in the latest round. A run
    /// with one guest gets no line, since the run's exit status is the command's.
    pub(super) fn command_failures(&self) -> Vec<String> {
        let Some(round) = self.rounds.last() else {
            return Vec::new();
        };
        if self.names.len() == 1 {
            return Vec::new();
        }
        let mut guests_by_status = BTreeMap::<u8, Vec<&str>>::new();
        for (name, &status) in self.names.iter().zip(&round.statuses) {
            if let Some(status @ 1..) = status {
                guests_by_status.entry(status).or_default().push(name);
            }
        }
        let mut lines = Vec::new();
        for (status, guests) in guests_by_status {
            lines.push(match guests[..] {
                [name] => command_failure(name, status),
                _ => {
                    let names = guests.join(", ");
                    format!("the command failed with status {status} in {names}")
                }
            });
        }
        lines
    }

    /// Returns the line that lists the seeds of the failed rounds, if the run had several rounds.
    fn failed_seeds_line(&self) -> Option<String> {
        let failed = self.failed_rounds().count();
        let total = self.rounds.len();
        if failed == 0 || total == 1 {
            return None;
        }
        let mut line = format!("{failed} of {total} rounds failed; their seeds:");
        for round in self.failed_rounds().take(MAX_LISTED_SEEDS) {
            line += &format!(" {}", round.seed);
        }
        if failed > MAX_LISTED_SEEDS {
            line += " ...";
        }
        Some(line)
    }

    /// Returns the last lines that the run prints. There are none after a success or a signal.
    pub(super) fn summary(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if self.was_interrupted() {
            return lines;
        }
        if let Some(abort) = &self.abort {
            lines.extend(self.explanation.iter().cloned());
            lines.extend(self.command_failures());
            lines.push(abort.reason.clone());
        }
        lines.extend(self.failed_seeds_line());

        let status = self.status();
        if status != 0 && self.seed_matters {
            let seed = match self.deciding_round() {
                Some(round) if self.abort.is_none() => round.seed,
                _ => self.latest_seed(),
            };
            lines.push(format!(
                "the run failed with status {status}; its --seed was {seed}"
            ));
        }
        lines
    }
}

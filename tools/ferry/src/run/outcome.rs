// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What has come of a run, and the words for it.

use ferry_protocol::check;
use serde::Serialize;
use std::{collections::BTreeMap, time::Duration};

/// Failed seeds beyond these are only counted, though a report has them all.
const LISTED_SEEDS: usize = 50;

/// One execution of the command in the guests.
#[derive(Clone, Debug, Default)]
pub(super) struct Round {
    pub(super) seed: u64,
    /// The run's, if it ended early in this round, and else the first that was not 0.
    pub(super) status: u8,
    /// Each guest's; `None` if it had no command, or that did not end.
    pub(super) statuses: Vec<Option<u8>>,
    pub(super) start: Duration,
    pub(super) time: Duration,
    pub(super) explanation: Vec<String>,
}

/// Something wrong that is not the command's status.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(super) struct Finding {
    pub(super) kind: &'static str,
    pub(super) guest: String,
    pub(super) seed: u64,
    pub(super) message: String,
}

/// Why a run has ended early.
#[derive(Clone, Debug)]
pub(super) struct Abort {
    pub(super) status: u8,
    pub(super) reason: String,
    /// It needs no words.
    pub(super) is_signal: bool,
    /// The guests whose kernel logs may explain it.
    pub(super) suspects: Vec<usize>,
}

#[derive(Debug, Default)]
pub(super) struct Outcome {
    pub(super) names: Vec<String>,
    pub(super) seed: u64,
    pub(super) rounds: Vec<Round>,
    pub(super) abort: Option<Abort>,
    /// What explains the abort.
    pub(super) explanation: Vec<String>,
    pub(super) findings: Vec<Finding>,
    /// What `--check` has found, each with the seed of its first round.
    pub(super) mistakes: Vec<(u64, check::Finding)>,
    pub(super) counters: BTreeMap<String, BTreeMap<String, u64>>,
    pub(super) time: Duration,
}

impl Abort {
    pub(super) fn new(status: u8, reason: impl Into<String>) -> Self {
        Self {
            status,
            reason: reason.into(),
            is_signal: false,
            suspects: Vec::new(),
        }
    }

    pub(super) fn signal(signal: i32) -> Self {
        let name = signal_hook::low_level::signal_name(signal).unwrap_or("a signal");
        Self {
            is_signal: true,
            ..Self::new(128 + signal as u8, format!("{name} ended the run"))
        }
    }
}

pub(super) fn failure(name: &str, status: u8) -> String {
    format!("{name}'s command failed with status {status}")
}

impl Outcome {
    fn failed(&self) -> impl Iterator<Item = &Round> {
        self.rounds.iter().filter(|round| round.status != 0)
    }

    /// The first round that has failed otherwise comes before those that only have findings.
    fn worst(&self) -> Option<&Round> {
        self.failed()
            .min_by_key(|round| round.status == check::FOUND)
    }

    pub(super) fn status(&self) -> u8 {
        let first = self.worst().map(|round| round.status);
        self.abort
            .as_ref()
            .map(|abort| abort.status)
            .or(first)
            .unwrap_or(0)
    }

    /// A line for each status that the latest round has failed with, unless there is only one guest.
    pub(super) fn failures(&self) -> Vec<String> {
        let statuses = self.rounds.last().map_or(&[][..], |round| &round.statuses);
        let mut names = BTreeMap::<u8, Vec<&str>>::new();
        for (name, status) in self
            .names
            .iter()
            .zip(statuses)
            .filter(|_| self.names.len() > 1)
        {
            status
                .filter(|&it| it != 0)
                .into_iter()
                .for_each(|it| names.entry(it).or_default().push(name));
        }
        let line = |(status, names): (u8, Vec<&str>)| match names[..] {
            [name] => failure(name, status),
            _ => format!(
                "the command failed with status {status} in {}",
                names.join(", ")
            ),
        };
        names.into_iter().map(line).collect()
    }

    /// What is said last. The seed of a run that `has_device` decides something.
    pub(super) fn last_words(&self, has_device: bool) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(abort) = &self.abort {
            if abort.is_signal {
                return lines;
            }
            lines.extend(self.explanation.iter().cloned().chain(self.failures()));
            lines.push(abort.reason.clone());
        }
        let seeds = Vec::from_iter(self.failed().map(|round| round.seed.to_string()));
        if self.rounds.len() > 1 && !seeds.is_empty() {
            let listed = seeds[..seeds.len().min(LISTED_SEEDS)].join(" ");
            let more = if seeds.len() > LISTED_SEEDS {
                " ..."
            } else {
                ""
            };
            let (failed, all) = (seeds.len(), self.rounds.len());
            lines.push(format!(
                "{failed} of {all} rounds failed; their seeds: {listed}{more}"
            ));
        }
        let status = self.status();
        if status != 0 && has_device {
            let round = if self.abort.is_some() {
                self.rounds.last()
            } else {
                self.worst()
            };
            let seed = round.map_or(self.seed, |round| round.seed);
            lines.push(format!(
                "the run failed with status {status}; its --seed was {seed}"
            ));
        }
        lines
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--report`: a run's results as JSON, or as JUnit XML.

mod junit;

use super::outcome::{Outcome, Round};
use crate::cli::Format;
use anyhow::{Context, Result};
use ferry_protocol::stdio::{self, Blocking, Stream};
use serde_json::json;
use std::{collections::BTreeMap, fs::File, io::Write, path::PathBuf};

/// Of the JSON. It changes only if a key goes, or changes its meaning.
const VERSION: u32 = 1;
/// Of each stream, so many bytes at its end are kept.
const KEPT_BYTES: usize = 64 << 10;
/// Output is kept of the last round, and of so many that have failed.
const KEPT_ROUNDS: usize = 20;

/// The end of a stream.
#[derive(Clone, Default)]
struct Tail {
    bytes: Vec<u8>,
    /// Of the whole stream.
    length: u64,
}

impl Tail {
    fn text(&self) -> String {
        let kept = &self.bytes[self.bytes.len().saturating_sub(KEPT_BYTES)..];
        let text = String::from_utf8_lossy(kept);
        match self.length - kept.len() as u64 {
            0 => text.into(),
            missing => format!("[{missing} earlier bytes are left out]\n{text}"),
        }
    }
}

/// What the guests have printed, by round.
#[derive(Default)]
pub(super) struct Captures {
    rounds: BTreeMap<usize, Vec<[Tail; 2]>>,
    keeps_last: bool,
}

impl Captures {
    pub(super) fn begin(&mut self, round: usize, guests: usize) {
        if !std::mem::take(&mut self.keeps_last) || self.rounds.len() > KEPT_ROUNDS {
            self.rounds.pop_last();
        }
        self.rounds.insert(round, vec![Default::default(); guests]);
    }

    pub(super) fn keep(&mut self, has_failed: bool) {
        self.keeps_last |= has_failed;
    }

    pub(super) fn add(&mut self, guest: usize, stream: Stream, bytes: &[u8]) {
        let Some(guests) = self.rounds.values_mut().next_back() else {
            return;
        };
        let tail = &mut guests[guest][stream as usize];
        tail.bytes.extend(bytes);
        tail.length += bytes.len() as u64;
        if tail.bytes.len() > 2 * KEPT_BYTES {
            tail.bytes = tail.bytes[tail.bytes.len() - KEPT_BYTES..].into();
        }
    }

    fn texts(&self, round: usize, guest: usize) -> [Option<String>; 2] {
        [0, 1].map(|stream| Some(self.rounds.get(&round)?[guest][stream].text()))
    }
}

/// All that a report is made of.
pub(super) struct Results {
    pub(super) outcome: Outcome,
    pub(super) captures: Captures,
    /// For each guest, whether it had a command.
    pub(super) has_command: Vec<bool>,
}

impl Results {
    /// The index, the name and the status of each guest that had a command.
    fn guests<'a>(
        &'a self,
        round: &'a Round,
    ) -> impl Iterator<Item = (usize, &'a str, Option<u8>)> {
        let all = self.outcome.names.iter().zip(&round.statuses).enumerate();
        let all = all.map(|(index, (name, status))| (index, name.as_str(), *status));
        all.filter(|&(index, ..)| self.has_command[index])
    }

    fn json(&self) -> Result<String> {
        let describe = |(number, round): (usize, &Round)| {
            let guests = self.guests(round).map(|(index, name, status)| {
                let [stdout, stderr] = self.captures.texts(number, index);
                json!({ "name": name, "status": status, "stdout": stdout, "stderr": stderr })
            });
            json!({
                "seed": round.seed,
                "status": round.status,
                "seconds": round.time.as_secs_f64(),
                "guests": Vec::from_iter(guests),
                "explanation": round.explanation,
            })
        };
        let outcome = &self.outcome;
        let error = outcome
            .abort
            .as_ref()
            .map(|abort| json!({ "message": abort.reason, "explanation": outcome.explanation }));
        let mistakes = outcome.mistakes.iter().map(|(seed, it)| {
            json!({
                "kind": it.kind,
                "guest": it.guest,
                "seed": seed,
                "message": it.summary,
                "count": it.count,
                "details": it.details,
                "callers": it.callers,
            })
        });
        let findings = outcome
            .findings
            .iter()
            .map(|finding| json!(finding))
            .chain(mistakes);
        let all = json!({
            "version": VERSION,
            "status": outcome.status(),
            "seed": outcome.seed,
            "seconds": outcome.time.as_secs_f64(),
            "error": error,
            "rounds": Vec::from_iter(outcome.rounds.iter().enumerate().map(describe)),
            "findings": Vec::from_iter(findings),
            "counters": outcome.counters,
        });
        Ok(serde_json::to_string_pretty(&all)? + "\n")
    }
}

pub(super) struct Reports(Vec<(PathBuf, Format, Blocking<File>)>);

fn problem(path: &std::path::Path) -> String {
    format!("--report: cannot write {}", path.display())
}

impl Reports {
    /// Before the run, so that a wrong path costs nothing, and an old report cannot pass for new.
    pub(super) fn create(wanted: &[(PathBuf, Format)]) -> Result<Self> {
        let create = |(path, format): &(PathBuf, Format)| {
            Ok((
                path.clone(),
                *format,
                stdio::create(path).with_context(|| problem(path))?,
            ))
        };
        wanted.iter().map(create).collect::<Result<_>>().map(Self)
    }

    pub(super) fn write(self, results: &Results) -> Result<()> {
        let each = self.0.into_iter().map(|(path, format, mut file)| {
            let text = if format == Format::Json {
                results.json()
            } else {
                junit::write(results)
            };
            text.and_then(|text| Ok(file.write_all(text.as_bytes())?))
                .with_context(|| problem(&path))
        });
        Vec::from_iter(each).into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn captures_keep_the_ends_of_failed_rounds_and_the_last() {
        let mut captures = Captures::default();
        for round in 0..100 {
            captures.begin(round, 1);
            (0..3).for_each(|_| captures.add(0, Stream::Out, &[b'a'; KEPT_BYTES]));
            captures.add(0, Stream::Out, b"end\xff");
            captures.keep(round % 2 == 1);
        }
        let kept = (1..2 * KEPT_ROUNDS).step_by(2).chain([99]);
        assert!(captures.rounds.keys().copied().eq(kept));
        let [Some(out), Some(err)] = captures.texts(1, 0) else {
            panic!("round 1 is lost")
        };
        assert!(out.starts_with("[131076 earlier bytes") && out.ends_with("aend\u{fffd}"));
        assert_eq!(err, "");
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Prints and counts results.

use std::{
    fmt::Write,
    process::ExitCode,
    sync::{Mutex, PoisonError},
    time::Instant,
};

/// So much of each failure's reason comes again at the end, which is all that some CI services show.
const REPEATED_LINES: usize = 12;

/// All results of a run.
pub(crate) struct Tally {
    start: Instant,
    /// Each test's name, and the reason if it failed.
    results: Mutex<Vec<(String, Option<String>)>>,
}

/// Takes the results of one job.
pub(crate) struct Report<'a> {
    tally: &'a Tally,
    last: Instant,
}

impl Tally {
    pub(crate) fn new() -> Self {
        Self {
            start: Instant::now(),
            results: Mutex::default(),
        }
    }

    pub(crate) fn report(&self) -> Report<'_> {
        Report {
            tally: self,
            last: Instant::now(),
        }
    }

    /// The time since the start, which each line begins with.
    fn clock(&self) -> String {
        let seconds = self.start.elapsed().as_secs();
        format!("{:2}:{:02}", seconds / 60, seconds % 60)
    }

    pub(crate) fn announce(&self, part: &str) {
        println!("{} part {part}", self.clock());
    }

    pub(crate) fn finish(self) -> ExitCode {
        let results = self
            .results
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner);
        let (passed, failed): (Vec<_>, Vec<_>) = results.iter().partition(|(_, why)| why.is_none());
        for (name, why) in &failed {
            println!("failed: {name}");
            let lines: Vec<&str> = why.iter().flat_map(|why| why.lines()).collect();
            let tail = &lines[lines.len().saturating_sub(REPEATED_LINES)..];
            for line in tail {
                println!("    {line}");
            }
        }
        println!("{} passed, {} failed", passed.len(), failed.len());
        if failed.is_empty() && !passed.is_empty() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        }
    }
}

impl Report<'_> {
    /// A test's duration counts from the job's last result, so the first includes the boot.
    pub(crate) fn record(&mut self, name: &str, result: Result<(), String>) {
        let took = std::mem::replace(&mut self.last, Instant::now())
            .elapsed()
            .as_secs_f32();
        let verdict = if result.is_ok() { "ok" } else { "FAILED" };
        let mut text = format!("{} {verdict:6} {took:5.1}s {name}", self.tally.clock());
        for line in result
            .as_ref()
            .err()
            .into_iter()
            .flat_map(|why| why.lines())
        {
            let _ = write!(text, "\n    {line}");
        }
        // In one piece, or the other lane's lines could come between.
        println!("{text}");
        let mut results = self
            .tally
            .results
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        results.push((name.into(), result.err()));
    }
}

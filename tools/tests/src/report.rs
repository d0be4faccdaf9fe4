// SPDX-License-Identifier: GPL-2.0

//! Chooses tests by name, and prints and counts their results.

use std::{panic::UnwindSafe, process::ExitCode, time::Instant};

pub(crate) struct Report {
    words: Vec<String>,
    passed: usize,
    failed: Vec<String>,
    start: Instant,
}

impl Report {
    pub(crate) fn new(words: Vec<String>) -> Self {
        Self { words, passed: 0, failed: Vec::new(), start: Instant::now() }
    }

    pub(crate) fn wants(&self, name: &str) -> bool {
        self.words.is_empty() || self.words.iter().any(|word| name.contains(word))
    }

    pub(crate) fn record(&mut self, name: &str, result: Result<(), String>) {
        let seconds = self.start.elapsed().as_secs();
        let time = format!("{:2}:{:02}", seconds / 60, seconds % 60);
        match result {
            Ok(()) => {
                println!("{time} ok     {name}");
                self.passed += 1;
            }
            Err(why) => {
                println!("{time} FAILED {name}");
                why.lines().for_each(|line| println!("    {line}"));
                self.failed.push(name.into());
            }
        }
    }

    /// Runs a test that fails by panicking, which also prints why.
    pub(crate) fn test(&mut self, name: &str, test: impl FnOnce() + UnwindSafe) {
        if self.wants(name) {
            self.record(name, std::panic::catch_unwind(test).map_err(|_| String::new()));
        }
    }

    pub(crate) fn finish(self) -> ExitCode {
        self.failed.iter().for_each(|name| println!("failed: {name}"));
        println!("{} passed, {} failed", self.passed, self.failed.len());
        if self.failed.is_empty() && self.passed > 0 {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        }
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How long each job is expected to take, so that the runner can start the longest first.
//!
//! A file of durations has a line `SECONDS NAME` for each job.
//!
//! A *job* is work for one thread, such as a boot, that yields the results of one or more tests. A
//! *set* is the tests of one make target, or of one part of `make stress`.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

/// The durations that are kept in the repository.
const CHECKED_IN: &str = include_str!("../../durations.txt");
/// Has a file for each set of tests, from its last whole run. These override [`CHECKED_IN`].
const MEASURED_DIR: &str = "build/tests/durations";
/// The guess for a job that has neither a checked-in nor a measured duration.
const DEFAULT_SECONDS: u64 = 10;

/// The durations of one set's jobs.
pub(super) struct Durations {
    file: PathBuf,
    expected: BTreeMap<String, u64>,
    measured: BTreeMap<String, u64>,
}

impl Durations {
    pub(super) fn load(set_name: &str) -> Self {
        let file = Path::new(MEASURED_DIR).join(format!("{set_name}.txt"));
        let last_run = fs::read_to_string(&file).unwrap_or_default();
        let lines = CHECKED_IN.lines().chain(last_run.lines());
        Self {
            file,
            expected: lines.filter_map(parse_line).collect(),
            measured: BTreeMap::new(),
        }
    }

    pub(super) fn expected_seconds(&self, job: &str) -> u64 {
        self.expected.get(job).copied().unwrap_or(DEFAULT_SECONDS)
    }

    pub(super) fn record(&mut self, job: &str, duration: Duration) {
        self.measured.insert(job.into(), duration.as_secs());
    }

    /// Replaces the set's file with what this run has measured.
    pub(super) fn save(self) {
        let mut text = String::new();
        for (job, seconds) in &self.measured {
            text += &format!("{seconds} {job}\n");
        }
        fs::create_dir_all(MEASURED_DIR).expect("cannot make a directory for the durations");
        fs::write(self.file, text).expect("cannot write the durations");
    }
}

/// A job's name and seconds, or `None` for a comment.
fn parse_line(line: &str) -> Option<(String, u64)> {
    let (seconds, job) = line.split_once(' ')?;
    Some((job.into(), seconds.parse().ok()?))
}

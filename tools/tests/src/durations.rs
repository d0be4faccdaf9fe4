// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How long each job is known to take, as lines of seconds and a name.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::Duration,
};

const RECORDED: &str = include_str!("../durations.txt");
/// This machine's own, which go before the recorded ones. Each set of tests has a file here.
const LATEST: &str = "build/tests/durations";
/// For a job that has never run.
const UNKNOWN_SECONDS: u64 = 10;

pub(crate) struct Durations {
    file: PathBuf,
    known: BTreeMap<String, u64>,
    measured: Mutex<BTreeMap<String, u64>>,
}

impl Durations {
    pub(crate) fn load(set: &str) -> Self {
        let file = Path::new(LATEST).join(format!("{set}.txt"));
        let latest = fs::read_to_string(&file).unwrap_or_default();
        let entries = RECORDED.lines().chain(latest.lines()).filter_map(|line| {
            let (seconds, name) = line.split_once(' ')?;
            Some((name.into(), seconds.parse().ok()?))
        });
        Self {
            file,
            known: entries.collect(),
            measured: Mutex::default(),
        }
    }

    pub(crate) fn of(&self, job: &str) -> u64 {
        self.known.get(job).copied().unwrap_or(UNKNOWN_SECONDS)
    }

    pub(crate) fn note(&self, job: String, time: Duration) {
        self.measured
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(job, time.as_secs());
    }

    /// Writes what this run has measured, and nothing else.
    pub(crate) fn save(self) {
        let measured = self
            .measured
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner);
        let lines = Vec::from_iter(measured.iter().map(|(job, time)| format!("{time} {job}\n")));
        fs::create_dir_all(LATEST).expect("cannot make a directory for the durations");
        fs::write(self.file, lines.concat()).expect("cannot write the durations");
    }
}

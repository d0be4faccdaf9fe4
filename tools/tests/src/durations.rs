// SPDX-License-Identifier: GPL-2.0

//! How long each job is known to take, as lines of seconds and a name.

use std::{
    collections::BTreeMap,
    fs,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

const RECORDED: &str = include_str!("../durations.txt");
/// This machine's own, which go before the recorded ones.
const LATEST: &str = "build/tests/durations.txt";
/// For a job that has never run.
const UNKNOWN_SECONDS: u64 = 10;

pub(crate) struct Durations(Mutex<BTreeMap<String, u64>>);

impl Durations {
    pub(crate) fn load() -> Self {
        let latest = fs::read_to_string(LATEST).unwrap_or_default();
        let entries = RECORDED.lines().chain(latest.lines()).filter_map(|line| {
            let (seconds, name) = line.split_once(' ')?;
            Some((name.into(), seconds.parse().ok()?))
        });
        Self(Mutex::new(entries.collect()))
    }

    fn table(&self) -> MutexGuard<'_, BTreeMap<String, u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn of(&self, job: &str) -> u64 {
        self.table().get(job).copied().unwrap_or(UNKNOWN_SECONDS)
    }

    pub(crate) fn note(&self, job: String, time: Duration) {
        self.table().insert(job, time.as_secs());
    }

    pub(crate) fn save(&self) {
        let lines =
            Vec::from_iter(self.table().iter().map(|(job, time)| format!("{time} {job}\n")));
        fs::write(LATEST, lines.concat()).expect("cannot write the durations");
    }
}

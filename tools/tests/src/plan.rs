// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Chooses tests by name, and runs a job on each core, the longest first.

use crate::{
    durations::Durations,
    report::{Report, Tally},
};
use std::{
    any::Any,
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::Mutex,
    thread,
    time::Instant,
};

/// Work that depends on no other, and the name that it fails under if it panics.
type Job = (String, Box<dyn FnOnce(&mut Report<'_>) + Send>);

thread_local! {
    static PANICKED_AT: Cell<Option<String>> = const { Cell::new(None) };
}

pub(crate) struct Plan {
    words: Vec<String>,
    jobs: Vec<Job>,
    /// These run after the others, one at a time.
    alone: Vec<Job>,
    /// A line for each job that cannot run here.
    skipped: Vec<String>,
}

fn explain(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or_default();
    format!("{}{text}", PANICKED_AT.take().unwrap_or_default())
}

pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

impl Plan {
    pub(crate) fn new(words: Vec<String>) -> Self {
        Self {
            words,
            jobs: Vec::new(),
            alone: Vec::new(),
            skipped: Vec::new(),
        }
    }

    pub(crate) fn wants(&self, name: &str) -> bool {
        self.words.is_empty() || self.words.iter().any(|word| name.contains(word))
    }

    /// Those of `names` that are wanted with `start` in front.
    pub(crate) fn pick(&self, start: &str, names: impl IntoIterator<Item = String>) -> Vec<String> {
        names
            .into_iter()
            .filter(|name| self.wants(&format!("{start}{name}")))
            .collect()
    }

    /// Adds work that records its own results.
    pub(crate) fn add(&mut self, name: &str, job: impl FnOnce(&mut Report<'_>) + Send + 'static) {
        self.jobs.push((name.into(), Box::new(job)));
    }

    /// Adds a test that fails by panicking.
    pub(crate) fn test(&mut self, name: &str, test: impl FnOnce() + Send + 'static) {
        if self.wants(name) {
            let own = name.to_owned();
            self.add(name, move |report| {
                test();
                report.record(&own, Ok(()));
            });
        }
    }

    /// The same for one that needs the host to itself.
    pub(crate) fn test_alone(&mut self, name: &str, test: impl FnOnce() + Send + 'static) {
        let others = self.jobs.len();
        self.test(name, test);
        self.alone.extend(self.jobs.drain(others..));
    }

    /// Reports the jobs that `add` adds as skipped. They count as neither passed nor failed.
    pub(crate) fn skip(&mut self, why: &str, add: impl FnOnce(&mut Self)) {
        let others = self.jobs.len();
        add(self);
        let lines = self
            .jobs
            .drain(others..)
            .map(|(name, _)| format!("skipped: {name}: {why}"));
        self.skipped.extend(lines);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.alone.is_empty() && self.skipped.is_empty()
    }

    /// Runs the jobs. Their durations are kept under the name of the `set`.
    pub(crate) fn run(mut self, set: &str, tally: &Tally) {
        panic::set_hook(Box::new(|info| {
            PANICKED_AT.set(info.location().map(|place| format!("{place}: ")));
        }));
        let durations = Durations::load(set);
        let run = |(name, job): Job| {
            let start = Instant::now();
            let mut report = tally.report();
            if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(|| job(&mut report))) {
                report.record(&name, Err(explain(&*panic)));
            }
            durations.note(name, start.elapsed());
        };
        self.jobs.sort_by_cached_key(|(name, _)| durations.of(name));
        let jobs = Mutex::new(self.jobs);
        let next = || jobs.lock().ok()?.pop();
        thread::scope(|scope| {
            for _ in 0..cores() {
                scope.spawn(|| {
                    while let Some(job) = next() {
                        run(job);
                    }
                });
            }
        });
        for job in self.alone {
            run(job);
        }
        // A job of which only a part has run says nothing of the whole.
        if self.words.is_empty() {
            durations.save();
        }
        for line in self.skipped {
            println!("{line}");
        }
    }
}

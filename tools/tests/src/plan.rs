// SPDX-License-Identifier: GPL-2.0

//! Chooses tests by name, and runs them in two lanes side by side.

use crate::report::{Report, Tally};
use std::{
    any::Any,
    cell::Cell,
    collections::VecDeque,
    panic::{self, AssertUnwindSafe},
    process::ExitCode,
    sync::Mutex,
    thread,
};

/// Work that depends on no other, and the name that it fails under if it panics.
type Job = (String, Box<dyn FnOnce(&mut Report<'_>) + Send>);

thread_local! {
    static PANICKED_AT: Cell<Option<String>> = const { Cell::new(None) };
}

pub(crate) struct Plan {
    words: Vec<String>,
    jobs: VecDeque<Job>,
}

fn explain(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
    format!("{}{text}", PANICKED_AT.take().unwrap_or_default())
}

impl Plan {
    pub(crate) fn new(words: Vec<String>) -> Self {
        Self { words, jobs: VecDeque::new() }
    }

    pub(crate) fn wants(&self, name: &str) -> bool {
        self.words.is_empty() || self.words.iter().any(|word| name.contains(word))
    }

    /// Adds work that records its own results.
    pub(crate) fn add(&mut self, name: &str, job: impl FnOnce(&mut Report<'_>) + Send + 'static) {
        self.jobs.push_back((name.into(), Box::new(job)));
    }

    /// The same for results that are chosen together, by the start of their names.
    pub(crate) fn group(&mut self, start: &str, job: fn(&mut Report<'_>)) {
        if self.wants(start) {
            self.add(start, job);
        }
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

    /// One lane starts at each end of the plan. The debug kernel's suites belong near the ends: they
    /// are the longest, and lose least time beside each other.
    pub(crate) fn run(self) -> ExitCode {
        panic::set_hook(Box::new(|info| {
            PANICKED_AT.set(info.location().map(|place| format!("{place}: ")));
        }));
        let (tally, jobs) = (Tally::new(), Mutex::new(self.jobs));
        let lane = |take: fn(&mut VecDeque<Job>) -> Option<Job>| {
            let next = || take(&mut *jobs.lock().ok()?);
            while let Some((name, job)) = next() {
                let mut report = tally.report();
                if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(|| job(&mut report))) {
                    report.record(&name, Err(explain(&*panic)));
                }
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| lane(VecDeque::pop_back));
            lane(VecDeque::pop_front);
        });
        tally.finish()
    }
}

// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A job: work that one thread does, such as a boot, and that yields the results of some tests.

use parking_lot::Mutex;
use std::time::{Duration, Instant};

/// A test's result. The error is the text that explains the failure.
pub(crate) type Verdict = Result<(), String>;

/// The results that a job has recorded, by the tests' full names.
#[derive(Default)]
pub(crate) struct Results(Vec<(String, Verdict)>);

impl Results {
    pub(crate) fn record(&mut self, name: &str, verdict: Verdict) {
        // Most results are printed only when all jobs have run, so a failure is also shown at once.
        if let Err(reason) = &verdict {
            eprintln!("ferry-tests: {name} has failed:\n{reason}");
        }
        self.0.push((name.into(), verdict));
    }

    fn take(&mut self, name: &str) -> Option<Verdict> {
        let index = self.0.iter().position(|(recorded, _)| recorded == name)?;
        let (_, verdict) = self.0.remove(index);
        Some(verdict)
    }
}

/// Which tests a job has.
pub(super) enum Tests {
    /// The tests' full names. A test for which the job records no result has failed.
    Listed(Vec<String>),
    /// Only running the job shows its tests, as with KUnit. The job's name is their common prefix.
    Discovered,
}

/// When a job runs.
#[derive(Clone, Copy)]
pub(super) enum Schedule {
    /// Beside others, one on each core.
    Parallel,
    /// After the parallel jobs, with the host to itself.
    Alone,
    /// Never, for the reason given. Its tests count as neither passed nor failed.
    Skipped(&'static str),
}

type Work = Box<dyn FnOnce(&mut Results) + Send>;

/// The part of a job that changes as it runs.
struct Progress {
    /// `None` once the job has started.
    work: Option<Work>,
    results: Results,
    /// `None` until the job has ended without a panic.
    duration: Option<Duration>,
}

pub(super) struct Job {
    /// The job's name in `tools/tests/durations.txt`, which has how long each job is expected to
    /// take.
    pub(super) name: String,
    pub(super) tests: Tests,
    pub(super) schedule: Schedule,
    /// Locked for as long as the job runs. A panic does not poison the lock, so the job's other
    /// tests can still fetch the results that were recorded before the panic.
    progress: Mutex<Progress>,
}

impl Job {
    pub(super) fn new(
        name: &str,
        tests: Tests,
        schedule: Schedule,
        work: impl FnOnce(&mut Results) + Send + 'static,
    ) -> Self {
        let progress = Progress {
            work: Some(Box::new(work)),
            results: Results::default(),
            duration: None,
        };
        Self {
            name: name.into(),
            tests,
            schedule,
            progress: Mutex::new(progress),
        }
    }

    /// Runs the job. If another thread has started it, this waits for its end.
    pub(super) fn run_once(&self) {
        let mut progress = self.progress.lock();
        let Some(work) = progress.work.take() else {
            return;
        };
        let start = Instant::now();
        work(&mut progress.results);
        progress.duration = Some(start.elapsed());
    }

    /// Runs the job if need be, and takes the result of one of its tests.
    pub(super) fn result_of(&self, test_name: &str) -> Verdict {
        self.run_once();
        match self.progress.lock().results.take(test_name) {
            Some(verdict) => verdict,
            None => Err(format!(
                "the job {} ended with no result for this test",
                self.name
            )),
        }
    }

    /// Takes the results that [`Self::result_of`] has not been asked for.
    pub(super) fn take_remaining_results(&self) -> Vec<(String, Verdict)> {
        std::mem::take(&mut self.progress.lock().results.0)
    }

    pub(super) fn duration(&self) -> Option<Duration> {
        self.progress.lock().duration
    }
}

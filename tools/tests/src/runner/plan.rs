// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The list of jobs to which each module adds its tests. It keeps only what the filter selects.
//!
//! A *job* is work for one thread, such as a boot, that yields the results of one or more tests. A
//! *set* is the tests of one make target, or of one part of `make stress`. The filter has the words
//! of `make test TEST=...`.

use super::{
    filter::Filter,
    job::{Job, Results, Schedule, Tests},
};

/// Adds functions as tests, each under the name `GROUP/FUNCTION`.
macro_rules! add_tests {
    ($plan:expr, $group:literal, [$($test:ident),+ $(,)?]) => {
        $($plan.test(concat!($group, "/", stringify!($test)), $test);)+
    };
}
pub(crate) use add_tests;

/// The selected jobs of one set of tests.
pub(crate) struct Plan {
    filter: Filter,
    jobs: Vec<Job>,
    /// The schedule of the jobs that are added next.
    schedule: Schedule,
}

impl Plan {
    pub(crate) fn new(filter: Filter) -> Self {
        Self {
            filter,
            jobs: Vec::new(),
            schedule: Schedule::Parallel,
        }
    }

    pub(crate) fn filter(&self) -> &Filter {
        &self.filter
    }

    /// Adds a test that fails by panicking.
    pub(crate) fn test(&mut self, name: &str, test: impl FnOnce() + Send + 'static) {
        if !self.filter.selects(name) {
            return;
        }
        let test_name = name.to_owned();
        self.job(name, vec![name.into()], move |results| {
            test();
            results.record(&test_name, Ok(()));
        });
    }

    /// Adds a test that needs the host to itself, such as one that measures time.
    pub(crate) fn test_alone(&mut self, name: &str, test: impl FnOnce() + Send + 'static) {
        self.with_schedule(Schedule::Alone, |plan| plan.test(name, test));
    }

    /// Adds a job that records a result for each of `tests`. The caller passes only the tests that
    /// the filter selects, and the job is left out if there are none.
    pub(crate) fn job(
        &mut self,
        name: &str,
        tests: Vec<String>,
        work: impl FnOnce(&mut Results) + Send + 'static,
    ) {
        if !tests.is_empty() {
            self.jobs
                .push(Job::new(name, Tests::Listed(tests), self.schedule, work));
        }
    }

    /// Adds a job whose tests are known only once it has run. Their names start with `prefix`, and
    /// `work` records those that the filter selects.
    pub(crate) fn discovering_job(
        &mut self,
        prefix: &str,
        work: impl FnOnce(&mut Results) + Send + 'static,
    ) {
        self.jobs
            .push(Job::new(prefix, Tests::Discovered, self.schedule, work));
    }

    /// Reports the tests that `add` adds as skipped.
    pub(crate) fn skip(&mut self, reason: &'static str, add: impl FnOnce(&mut Self)) {
        self.with_schedule(Schedule::Skipped(reason), add);
    }

    /// Gives `schedule` to the jobs that `add` adds, unless an outer `skip` has skipped them.
    fn with_schedule(&mut self, schedule: Schedule, add: impl FnOnce(&mut Self)) {
        let outer_schedule = self.schedule;
        if !matches!(outer_schedule, Schedule::Skipped(_)) {
            self.schedule = schedule;
        }
        add(self);
        self.schedule = outer_schedule;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// The jobs, without the discovering ones of which the filter can select nothing.
    pub(super) fn into_jobs(mut self) -> Vec<Job> {
        let mut listed_names = Vec::new();
        for job in &self.jobs {
            if let Tests::Listed(names) = &job.tests {
                listed_names.extend_from_slice(names);
            }
        }
        self.jobs.retain(|job| match job.tests {
            Tests::Listed(_) => true,
            Tests::Discovered => self.filter.may_select_under(&job.name, &listed_names),
        });
        self.jobs
    }
}

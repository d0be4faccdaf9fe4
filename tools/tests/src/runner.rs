// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs a [`Plan`], the list of selected tests, with `libtest-mimic`. That library has the thread
//! pool, and prints the results.
//!
//! The library's unit is a `Trial`, and each test is one. But many tests share a boot, so the unit
//! of work is a *job*, which yields the results of several tests. A job's first trial runs the
//! whole job, and its other trials only fetch their results. The first trials of all jobs are
//! queued ahead of the others, so no thread waits for a result while a job has yet to start.

mod durations;
mod filter;
mod job;
mod plan;

pub(crate) use filter::Filter;
pub(crate) use job::{Results, Verdict};
pub(crate) use plan::{Plan, add_tests};

use durations::Durations;
use job::{Job, Schedule, Tests};
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use parking_lot::Mutex;
use std::{
    cmp::Reverse,
    panic::{self, AssertUnwindSafe},
    process::ExitCode,
    sync::Arc,
    thread,
};

/// The host's cores, and so the number of jobs that run at a time.
pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Prints the names of a plan's tests. A job that discovers its tests is shown as `PREFIX*`.
pub(crate) fn list(plan: Plan) {
    let mut trials = Vec::new();
    for job in plan.into_jobs() {
        let names = match job.tests {
            Tests::Listed(names) => names,
            Tests::Discovered => vec![format!("{}*", job.name)],
        };
        for name in names {
            trials.push(Trial::test(name, || Ok(())));
        }
    }
    let arguments = Arguments {
        list: true,
        ..Arguments::default()
    };
    let _ = libtest_mimic::run(&arguments, trials);
}

/// The totals over all calls of `libtest-mimic`.
#[derive(Default)]
struct Totals {
    passed: usize,
    failed: Vec<Failure>,
}

/// A test that has failed.
struct Failure {
    name: String,
    /// The test's error, or the message of its panic.
    reason: String,
}

/// How many lines from the end of each failure's reason are repeated at the end of the run.
const REPEATED_LINES: usize = 12;

impl Failure {
    /// The test's name and the end of its reason, for readers who see only the end of the log.
    fn summary(&self) -> String {
        let lines: Vec<&str> = self.reason.trim_end().lines().collect();
        let first_repeated = lines.len().saturating_sub(REPEATED_LINES);
        let mut summary = format!("failed: {}\n", self.name);
        for line in &lines[first_repeated..] {
            summary += &format!("  | {line}\n");
        }
        summary
    }
}

/// Runs plans, and adds up their results.
#[derive(Default)]
pub(crate) struct Runner {
    totals: Arc<Mutex<Totals>>,
    /// The name of each job that cannot run on this host, with the reason.
    skipped: Vec<String>,
    /// Where the library prints each test's result, in place of standard output.
    output_file: Option<String>,
}

impl Runner {
    /// Runs a plan's jobs, the longest first. `set_name`, the make target or the part of
    /// `make stress`, names the file that keeps the jobs' durations.
    pub(crate) fn run(&mut self, set_name: &str, plan: Plan) {
        let mut durations = Durations::load(set_name);
        let selects_all = plan.filter().selects_all();
        let mut jobs: Vec<Arc<Job>> = plan.into_jobs().into_iter().map(Arc::new).collect();
        jobs.sort_by_key(|job| Reverse(durations.expected_seconds(&job.name)));

        let mut parallel = Vec::new();
        let mut alone = Vec::new();
        let mut skipped_trials = Vec::new();
        for job in &jobs {
            match job.schedule {
                Schedule::Parallel => parallel.push(job),
                Schedule::Alone => alone.push(job),
                Schedule::Skipped(reason) => {
                    self.skipped.push(format!("{}: {reason}", job.name));
                    skipped_trials.extend(skipped_trials_of(job, reason));
                }
            }
        }
        let mut parallel_trials = self.trials_of(&parallel);
        parallel_trials.append(&mut skipped_trials);
        self.run_trials(parallel_trials, cores());
        self.run_trials(self.trials_of(&alone), 1);

        // What is left are the results of the tests that were not known before their job ran.
        let mut discovered_trials = Vec::new();
        for job in &jobs {
            for (name, verdict) in job.take_remaining_results() {
                discovered_trials.push(self.test_trial(name, || verdict));
            }
            if let Some(duration) = job.duration() {
                durations.record(&job.name, duration);
            }
        }
        self.run_trials(discovered_trials, 1);

        // With a filter, a job may have run only some of its tests, so its duration would mislead
        // the next run.
        if selects_all {
            durations.save();
        }
    }

    /// Has `libtest-mimic` run `trials`, on as many threads as `threads` says.
    fn run_trials(&self, trials: Vec<Trial>, threads: usize) {
        if trials.is_empty() {
            return;
        }
        let arguments = Arguments {
            test_threads: Some(threads),
            logfile: self.output_file.clone(),
            ..Arguments::default()
        };
        // The trials keep the totals themselves, since the library's conclusion has no names.
        let _ = libtest_mimic::run(&arguments, trials);
    }

    /// The trials of `jobs`: first the one that runs each job, and then all that only fetch a
    /// result.
    fn trials_of(&self, jobs: &[&Arc<Job>]) -> Vec<Trial> {
        let mut running = Vec::new();
        let mut fetching = Vec::new();
        for &job in jobs {
            let Tests::Listed(names) = &job.tests else {
                running.push(self.discovery_trial(Arc::clone(job)));
                continue;
            };
            for (index, name) in names.iter().enumerate() {
                let job = Arc::clone(job);
                let test_name = name.clone();
                let trial = self.test_trial(name.clone(), move || job.result_of(&test_name));
                if index == 0 {
                    running.push(trial);
                } else {
                    fetching.push(trial);
                }
            }
        }
        running.append(&mut fetching);
        running
    }

    /// A trial that counts as one test.
    fn test_trial(&self, name: String, test: impl FnOnce() -> Verdict + Send + 'static) -> Trial {
        let totals = Arc::clone(&self.totals);
        self.trial(name, move || {
            test()?;
            totals.lock().passed += 1;
            Ok(())
        })
    }

    /// A trial that runs a job whose tests are not known yet. It is counted, as a failure, only
    /// if the job panics.
    fn discovery_trial(&self, job: Arc<Job>) -> Trial {
        self.trial(format!("{}*", job.name), move || {
            job.run_once();
            Ok(())
        })
    }

    /// A trial that is added to the failures if `body` returns an error or panics.
    fn trial(&self, name: String, body: impl FnOnce() -> Verdict + Send + 'static) -> Trial {
        let totals = Arc::clone(&self.totals);
        Trial::test(name.clone(), move || {
            let Err(reason) = verdict_of(body) else {
                return Ok(());
            };
            let error = Failed::from(&reason);
            totals.lock().failed.push(Failure { name, reason });
            Err(error)
        })
    }

    /// Whether the filter has selected any test so far, even one that was skipped.
    pub(crate) fn has_found_tests(&self) -> bool {
        let totals = self.totals.lock();
        totals.passed > 0 || !totals.failed.is_empty() || !self.skipped.is_empty()
    }

    /// Prints the skipped jobs, the failures, and last the totals, which `.ci/run` reads. The exit
    /// code is a failure also if no test has passed.
    pub(crate) fn finish(self) -> ExitCode {
        let totals = self.totals.lock();
        for job in &self.skipped {
            println!("skipped: {job}");
        }
        for failure in &totals.failed {
            print!("{}", failure.summary());
        }
        println!("{} passed, {} failed", totals.passed, totals.failed.len());
        if totals.failed.is_empty() && totals.passed > 0 {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        }
    }
}

/// Runs a test, and turns its panic into an error with the panic's message.
fn verdict_of(test: impl FnOnce() -> Verdict) -> Verdict {
    let payload = match panic::catch_unwind(AssertUnwindSafe(test)) {
        Ok(verdict) => return verdict,
        Err(payload) => payload,
    };
    // A panic's payload is a `String` if its message has arguments, and otherwise a `&str`.
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    let literal = payload.downcast_ref::<&str>().copied();
    let message = formatted.or(literal).unwrap_or("the test has panicked");
    Err(message.into())
}

/// Trials that report each test of `job` as ignored. A job that discovers its tests gets none.
fn skipped_trials_of(job: &Job, reason: &'static str) -> Vec<Trial> {
    let Tests::Listed(names) = &job.tests else {
        return Vec::new();
    };
    let skipped_trial =
        |name| Trial::ignorable_test(name, move || Ok(Completion::ignored_with(reason)));
    names.iter().map(skipped_trial).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs the tests that `add` plans, and returns how many passed and which failed.
    fn totals_of(words: &[&str], add: impl FnOnce(&mut Plan)) -> (usize, Vec<String>) {
        let words: Vec<String> = words.iter().map(ToString::to_string).collect();
        let mut plan = Plan::new(Filter::new(&words, &[]));
        add(&mut plan);
        // On standard output, these results would be taken for those of cargo's own tests.
        let mut runner = Runner {
            output_file: Some("/dev/null".into()),
            ..Runner::default()
        };
        runner.run("unit-test", plan);
        let totals = std::mem::take(&mut *runner.totals.lock());
        let failures = totals.failed.into_iter();
        let mut names: Vec<String> = failures.map(|failure| failure.name).collect();
        names.sort();
        (totals.passed, names)
    }

    #[test]
    fn runner_keeps_the_message_of_a_panic() {
        let literal = verdict_of(|| panic!("as the test intends"));
        assert_eq!(literal, Err("as the test intends".into()));
        let status = std::hint::black_box(3);
        let formatted = verdict_of(|| panic!("status {status}"));
        assert_eq!(formatted, Err("status 3".into()));
    }

    #[test]
    fn runner_repeats_the_end_of_a_reason() {
        let failure = Failure {
            name: "a/fails".into(),
            reason: format!("first\n{}last\n\n", "middle\n".repeat(REPEATED_LINES - 1)),
        };
        let middle = "  | middle\n".repeat(REPEATED_LINES - 1);
        let expected = format!("failed: a/fails\n{middle}  | last\n");
        assert_eq!(failure.summary(), expected);
    }

    #[test]
    fn runner_fails_a_panic_and_a_missing_result() {
        let (passed, failed) = totals_of(&["a/"], |plan| {
            plan.test("a/passes", || {});
            plan.test("a/panics", || panic!("as the test intends"));
            let names = vec!["a/missing".into(), "a/reported".into()];
            plan.job("a", names, |results| results.record("a/reported", Ok(())));
        });
        assert_eq!(passed, 2);
        assert_eq!(failed, ["a/missing", "a/panics"]);
    }

    #[test]
    fn runner_counts_neither_skipped_nor_unselected_tests() {
        let totals = totals_of(&["a/", "b/"], |plan| {
            plan.skip("it is a test", |plan| plan.test("a/skipped", || {}));
            plan.test("b/selected", || {});
            plan.test("c/unselected", || {});
        });
        assert_eq!(totals, (1, Vec::new()));
    }

    #[test]
    fn runner_counts_each_discovered_test_once() {
        let (passed, failed) = totals_of(&["a/"], |plan| {
            plan.discovering_job("a/", |results| {
                results.record("a/passes", Ok(()));
                results.record("a/fails", Err("as the test intends".into()));
            });
        });
        assert_eq!(passed, 1);
        assert_eq!(failed, ["a/fails"]);
    }
}

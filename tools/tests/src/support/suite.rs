// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs a *suite*: many test cases in one boot of the guests.
//!
//! A *case* is a function `case_NAME` of a script in `tools/tests/guest`, or a `TEST(NAME)` of the
//! `verbs` program in `tools/tests/verbs`. In the guest, `tools/tests/guest/run.sh` runs the cases
//! that it is given, and reports in KTAP. `run.sh` stops at a failure, which may have left the
//! guest in a bad state, and the cases that remain get a new boot.
//!
//! A *job* is work for one thread, such as a boot, that yields the results of one or more tests.

use super::{
    ferry::{ferry, ferry_run},
    ktap::{self, Status},
    outcome::{Outcome, Run},
};
use crate::runner::{Plan, Results};
use std::{process::Command, sync::LazyLock};

/// The directory that a case's file is relative to.
const TESTS_DIR: &str = "tools/tests/";

/// A `TEST()` of a `verbs` program.
pub(crate) struct CTest {
    /// Relative to `tools/tests`.
    pub(crate) file: String,
    line: u32,
    pub(crate) name: String,
}

/// Asks a build of the `verbs` program for its tests. The tests of each file come in the order in
/// which the file defines them.
pub(crate) fn list_c_tests(program: &str) -> Vec<CTest> {
    // The program needs the guests' libraries, so it runs in their root file system.
    let listing = ferry(&format!(
        "toolchain --offline --guest-root -- {program} --list"
    ))
    .succeed();
    let mut tests = Vec::new();
    for line in listing.stdout.lines() {
        let words: Vec<&str> = line.split(' ').collect();
        let [path, line_number, name] = words[..] else {
            panic!("{program} --list has printed {line:?}")
        };
        tests.push(CTest {
            file: path.trim_start_matches(TESTS_DIR).into(),
            line: line_number.parse().expect("a test's line is not a number"),
            name: name.into(),
        });
    }
    tests.sort_by_key(|test| test.line);
    tests
}

/// The names of all cases of a file, in the order in which it defines them.
fn list_cases(file: &str) -> Vec<String> {
    static C_TESTS: LazyLock<Vec<CTest>> = LazyLock::new(|| list_c_tests("build/tests/verbs"));

    let names: Vec<String> = if file.ends_with(".c") {
        let tests = C_TESTS.iter().filter(|test| test.file == file);
        tests.map(|test| test.name.clone()).collect()
    } else {
        let mut list = Command::new("tools/tests/guest/list_cases.sh");
        let listing = list.arg(format!("{TESTS_DIR}{file}")).succeed();
        listing.stdout.lines().map(String::from).collect()
    };
    assert!(!names.is_empty(), "{file} has no cases");
    names
}

struct Case {
    /// Relative to `tools/tests`.
    file: &'static str,
    name: String,
    /// What comes before the case's name in the name of its test.
    group: String,
}

impl Case {
    /// The name by which the test is selected and reported.
    fn test_name(&self) -> String {
        format!("{}/{}", self.group, self.name)
    }

    /// The argument for `run.sh`, which is also the case's name in KTAP.
    fn id(&self) -> String {
        format!("{TESTS_DIR}{}:{}", self.file, self.name)
    }
}

/// Cases that share a boot, and the way to boot for them. They run in the order of their addition.
#[must_use]
pub(crate) struct Suite {
    name: String,
    /// The prefix of the names of the cases that are added next.
    group: String,
    /// Turns `options` into a command that boots guests and runs its further arguments in them.
    launcher: fn(&str) -> Command,
    options: String,
    /// `NAME=VALUE` words for the guests.
    environment: String,
    cases: Vec<Case>,
    /// Runs on the host before the first boot.
    set_up: fn(),
}

impl Suite {
    /// A suite without cases, which boots with `ferry run --share . OPTIONS`. `name` names the
    /// suite's job. It is also the prefix of the tests' names, until `group` sets another.
    pub(crate) fn new(name: &str, options: &str) -> Self {
        Self {
            name: name.into(),
            group: name.into(),
            launcher: |options| ferry_run(&format!("--share . {options}")),
            options: options.into(),
            environment: String::new(),
            cases: Vec::new(),
            set_up: || {},
        }
    }

    /// Sets the cases' environment variables, as `NAME=VALUE` words.
    pub(crate) fn environment(mut self, assignments: &str) -> Self {
        self.environment = assignments.into();
        self
    }

    /// Boots with the command that `launcher` makes of the suite's options.
    pub(crate) fn launcher(mut self, launcher: fn(&str) -> Command) -> Self {
        self.launcher = launcher;
        self
    }

    /// Has `set_up` run on the host before the first boot.
    pub(crate) fn set_up(mut self, set_up: fn()) -> Self {
        self.set_up = set_up;
        self
    }

    /// Names the cases that are added from here on `GROUP/CASE`. They still share the boot.
    pub(crate) fn group(mut self, group: &str) -> Self {
        self.group = group.into();
        self
    }

    /// Adds all cases of the files, whose paths are relative to `tools/tests`.
    pub(crate) fn files(mut self, files: &[&'static str]) -> Self {
        for file in files {
            self = self.cases(file, &list_cases(file));
        }
        self
    }

    /// Adds some cases of a file.
    pub(crate) fn cases(mut self, file: &'static str, names: &[impl AsRef<str>]) -> Self {
        for name in names {
            self.cases.push(Case {
                file,
                name: name.as_ref().into(),
                group: self.group.clone(),
            });
        }
        self
    }

    /// Of the cases so far, keeps those whose name `keep` accepts.
    pub(crate) fn only(mut self, keep: impl Fn(&str) -> bool) -> Self {
        self.cases.retain(|case| keep(&case.name));
        self
    }

    /// Removes a case, which must have been added.
    pub(crate) fn without(self, name: &str) -> Self {
        let has_case = self.cases.iter().any(|case| case.name == name);
        assert!(has_case, "{} has no case {name}", self.name);
        self.only(|case| case != name)
    }

    /// Adds the selected cases to the plan, as one job.
    pub(crate) fn add_to(mut self, plan: &mut Plan) {
        self.cases
            .retain(|case| plan.filter().selects(&case.test_name()));
        let tests = self.cases.iter().map(Case::test_name).collect();
        plan.job(&self.name.clone(), tests, move |results| self.run(results));
    }

    fn run(&self, results: &mut Results) {
        (self.set_up)();
        let mut pending: Vec<&Case> = self.cases.iter().collect();
        while !pending.is_empty() {
            let outcome = self.boot(&pending);
            pending = self.record(results, &pending, &outcome);
        }
    }

    fn boot(&self, cases: &[&Case]) -> Outcome {
        let mut command = (self.launcher)(&self.options);
        command.arg("env").args(self.environment.split_whitespace());
        command.arg("tools/tests/guest/run.sh");
        command.args(cases.iter().map(|case| case.id()));
        command.outcome()
    }

    /// Records the results of one boot, at least one. Returns the cases that need another boot.
    fn record<'a>(
        &self,
        results: &mut Results,
        cases: &[&'a Case],
        outcome: &Outcome,
    ) -> Vec<&'a Case> {
        let report = ktap::parse(&outcome.stdout).pop().unwrap_or_default();
        let mut unreported = Vec::new();
        let mut has_failure = false;
        for &case in cases {
            match report.result_of(&case.id()) {
                None => unreported.push(case),
                Some(result) if result.status == Status::Passed => {
                    results.record(&case.test_name(), Ok(()));
                }
                Some(result) => {
                    has_failure = true;
                    let reason = format!("{}{}", result.log, outcome.stderr);
                    results.record(&case.test_name(), Err(reason));
                }
            }
        }
        if has_failure {
            return unreported;
        }

        if !unreported.is_empty() {
            // `ferry run` has ended in the middle of the first unreported case, as it does on a
            // kernel warning.
            let interrupted = unreported.remove(0);
            let reason = format!("the guest has reported no result for this case; {outcome}");
            results.record(&interrupted.test_name(), Err(reason));
        } else if !report.is_complete() || outcome.status != Some(0) {
            let reason = format!("each case has passed, but the run has not; {outcome}");
            results.record(&self.name, Err(reason));
        }
        unreported
    }
}

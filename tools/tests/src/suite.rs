// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The cases of the scripts in `guest/` and of the program in `verbs/`, many to a boot.

use crate::{ferry, plan::Plan, report::Report};
use std::{
    fs,
    io::{BufRead, BufReader, Read, Seek},
    process::{Command, Stdio},
};

struct Case {
    /// Under `tools/tests`.
    file: &'static str,
    name: String,
    /// What its full name starts with.
    group: String,
}

impl Case {
    fn full_name(&self) -> String {
        format!("{}/{}", self.group, self.name)
    }
}

#[must_use]
pub(crate) struct Suite {
    name: String,
    /// The group of the cases that are added next.
    group: String,
    /// Makes of `options` the start of a command that runs the rest in guests.
    launcher: fn(&str) -> Command,
    options: String,
    /// `NAME=VALUE` words for the guests.
    environment: String,
    cases: Vec<Case>,
    /// What the host does before the first boot.
    set_up: fn(),
}

/// The cases that a file defines, in order.
fn cases_of(file: &str) -> Vec<String> {
    let source =
        fs::read_to_string(format!("tools/tests/{file}")).expect("cannot read a test's source");
    let case = |line: &str| {
        let rest = line.strip_prefix("case_").or(line.strip_prefix("TEST("))?;
        Some(rest.split(['(', ')']).next()?.to_owned())
    };
    source.lines().filter_map(case).collect()
}

impl Suite {
    pub(crate) fn new(name: &str, options: &str) -> Self {
        Self {
            name: name.into(),
            group: name.into(),
            launcher: |options| ferry::run(&format!("--share . {options}")),
            options: options.into(),
            environment: String::new(),
            cases: Vec::new(),
            set_up: || {},
        }
    }

    pub(crate) fn environment(self, words: &str) -> Self {
        Self {
            environment: words.into(),
            ..self
        }
    }

    pub(crate) fn launcher(self, launcher: fn(&str) -> Command) -> Self {
        Self { launcher, ..self }
    }

    pub(crate) fn after(self, set_up: fn()) -> Self {
        Self { set_up, ..self }
    }

    /// Gives the cases that follow other names, in the same boot.
    pub(crate) fn group(self, name: &str) -> Self {
        Self {
            group: name.into(),
            ..self
        }
    }

    /// Adds all cases of the files.
    pub(crate) fn files(self, files: &[&'static str]) -> Self {
        files
            .iter()
            .fold(self, |suite, file| suite.cases(file, &cases_of(file)))
    }

    /// Adds some cases of a file.
    pub(crate) fn cases(mut self, file: &'static str, names: &[impl ToString]) -> Self {
        let case = |name: String| Case {
            file,
            name,
            group: self.group.clone(),
        };
        self.cases
            .extend(names.iter().map(ToString::to_string).map(case));
        self
    }

    pub(crate) fn only(mut self, keeps: impl Fn(&str) -> bool) -> Self {
        self.cases.retain(|case| keeps(&case.name));
        self
    }

    pub(crate) fn without(mut self, name: &str) -> Self {
        let before = self.cases.len();
        self.cases.retain(|case| case.name != name);
        assert!(
            self.cases.len() < before,
            "{} has no case {name}",
            self.name
        );
        self
    }

    pub(crate) fn add_to(mut self, plan: &mut Plan) {
        let mut cases = std::mem::take(&mut self.cases);
        cases.retain(|case| plan.wants(&case.full_name()));
        if cases.is_empty() {
            return;
        }
        plan.add(&self.name.clone(), move |report| {
            (self.set_up)();
            let mut rest = &cases[..];
            while !rest.is_empty() {
                rest = self.boot(report, rest);
            }
        });
    }

    /// Runs cases until one fails, which may have spoilt the guest. Returns those after it.
    fn boot<'c>(&self, report: &mut Report<'_>, cases: &'c [Case]) -> &'c [Case] {
        let mut errors = tempfile::tempfile().expect("cannot make a file");
        let mut command = (self.launcher)(&self.options);
        command.arg("env").args(self.environment.split_whitespace());
        command.arg("tools/tests/guest/run.sh");
        command.args(
            cases
                .iter()
                .map(|case| format!("tools/tests/{}:{}", case.file, case.name)),
        );
        command
            .stdout(Stdio::piped())
            .stderr(errors.try_clone().expect("cannot share a file"));
        let mut child = command.spawn().expect("cannot run ferry");

        let (mut waiting, mut notes) = (cases.iter(), String::new());
        let mut next = || waiting.next().map(Case::full_name);
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).split(b'\n');
        for line in lines.map_while(Result::ok) {
            if line.starts_with(b"ok ") {
                report.record(&next().expect("too many results"), Ok(()));
            } else {
                notes += &format!(
                    "{}\n",
                    String::from_utf8_lossy(&line).trim_start_matches("# ")
                );
            }
        }

        let succeeded = child.wait().is_ok_and(|status| status.success());
        let _ = errors
            .rewind()
            .and_then(|()| errors.read_to_string(&mut notes));
        // The first case without a result is the one that the run ended in.
        if let Some(name) = next().or((!succeeded).then(|| self.name.clone())) {
            report.record(&name, Err(notes));
        }
        waiting.as_slice()
    }
}

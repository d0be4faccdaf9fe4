// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--report`: writes a run's results to files, as JSON or as JUnit XML.
//!
//! A *round* is one execution of the user's command in all guests; `--repeat` asks for several.

mod json;
mod junit;

use super::{
    captures::{Capture, Captures},
    outcome::Outcome,
};
use crate::cli::{ReportFile, ReportFormat};
use anyhow::{Context, Result};
use ferry_protocol::stdio::{self, Blocking};
use std::{fs::File, io::Write};

/// Everything that goes into a report.
pub(super) struct Results {
    pub(super) outcome: Outcome,
    /// The end of each command's output.
    pub(super) captures: Captures,
    /// For each guest, whether it had a command.
    pub(super) has_command: Vec<bool>,
}

/// The result of one guest's command in one round.
struct CommandResult<'a> {
    guest_name: &'a str,
    /// `None` if the command did not exit.
    status: Option<u8>,
    /// `None` if the round's output was not kept.
    output: Option<&'a Capture>,
}

impl Results {
    /// Returns the result of each guest that had a command in the round with this index.
    fn commands(&self, round: usize) -> Vec<CommandResult<'_>> {
        let mut commands = Vec::new();
        for (guest, name) in self.outcome.names.iter().enumerate() {
            if self.has_command[guest] {
                commands.push(CommandResult {
                    guest_name: name,
                    status: self.outcome.rounds[round].statuses[guest],
                    output: self.captures.get(round, guest),
                });
            }
        }
        commands
    }
}

fn cannot_write(report: &ReportFile) -> String {
    format!("--report: cannot write {}", report.path.display())
}

/// A report whose file has been created.
struct OpenReport {
    report: ReportFile,
    file: Blocking<File>,
}

impl OpenReport {
    fn write(&mut self, results: &Results) -> Result<()> {
        let text = match self.report.format {
            ReportFormat::Json => json::format(results)?,
            ReportFormat::Junit => junit::format(results)?,
        };
        self.file.write_all(text.as_bytes())?;
        Ok(())
    }
}

/// The open files of all `--report` options.
pub(super) struct Reports(Vec<OpenReport>);

impl Reports {
    /// Creates the files. That is done before the run, so that a wrong path fails at once, and an
    /// old report cannot be mistaken for a new one.
    pub(super) fn create(reports: &[ReportFile]) -> Result<Self> {
        let mut open_reports = Vec::new();
        for report in reports {
            let file = stdio::create(&report.path).with_context(|| cannot_write(report))?;
            let report = report.clone();
            open_reports.push(OpenReport { report, file });
        }
        Ok(Self(open_reports))
    }

    /// Writes every report, even if one fails. Returns the first error.
    pub(super) fn write(self, results: &Results) -> Result<()> {
        let mut overall = Ok(());
        for mut open in self.0 {
            let result = open.write(results);
            if overall.is_ok() {
                overall = result.with_context(|| cannot_write(&open.report));
            }
        }
        overall
    }
}

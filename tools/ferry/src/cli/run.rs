// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The options of `ferry run`, `up`, `on` and `down`, which say what runs in the guests.

use super::{
    guests::GuestOptions,
    values::{self, ReportFile, Variable},
};
use crate::suppressions::Suppressions;
use clap::{
    Args,
    builder::{OsStringValueParser, TypedValueParser},
};
use ferry_protocol::wire;
use std::{ffi::OsString, time::Duration};

const MAX_REPEATS: usize = 10_000;

#[derive(Args)]
pub(crate) struct RunOptions {
    #[command(flatten)]
    pub(crate) guests: GuestOptions,
    /// Fail the run if it takes longer than this, boot included: seconds, or a time such as 5m
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    pub(crate) timeout: Option<Duration>,
    /// Run the shell command SCRIPT in one guest, instead of COMMAND; repeatable
    #[arg(long, num_args = 2, value_names = ["GUEST", "SCRIPT"])]
    on: Vec<OsString>,
    /// Begin each line of output with its guest's name
    #[arg(long)]
    pub(crate) prefix: bool,
    /// End the run as soon as the command fails in any guest
    #[arg(long)]
    pub(crate) fail_fast: bool,
    /// Run the command N times without rebooting, each time with the next seed
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::count(MAX_REPEATS))]
    pub(crate) repeat: usize,
    /// Write the results as JSON or as JUnit XML, by the file's extension; repeatable
    #[arg(long = "report", value_name = "FILE.json|FILE.xml", value_parser = values::report)]
    pub(crate) reports: Vec<ReportFile>,
    /// Find mistakes in the programs' use of RDMA, of all kinds or only these; 'help' lists the
    /// kinds
    #[arg(long, value_name = "KIND,...", num_args = 0..=1, require_equals = true)]
    #[arg(value_delimiter = ',', default_missing_value = "all")]
    check: Vec<String>,
    /// Suppress the findings of --check that match a KIND:PATTERN line in FILE; repeatable
    #[arg(long = "suppress", value_name = "FILE", requires = "check")]
    #[arg(value_parser = Suppressions::read)]
    pub(crate) suppressions: Vec<Suppressions>,
    /// The command to run as root in every guest, with FERRY_RANK, FERRY_GUESTS and FERRY_SEED set
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct NameOptions {
    /// The cluster's name, to tell several clusters apart
    #[arg(long, default_value = "default", value_parser = values::cluster_name)]
    pub(crate) name: String,
}

#[derive(Args)]
pub(crate) struct UpOptions {
    #[command(flatten)]
    pub(crate) guests: GuestOptions,
    #[command(flatten)]
    pub(crate) cluster: NameOptions,
    /// Shut the cluster down once no `ferry on` has run for this long
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = values::duration)]
    pub(crate) idle: Duration,
    /// Run as the cluster's background process; standard input is a socket to the waiting
    /// `ferry up`
    #[arg(long, hide = true)]
    pub(crate) serve: bool,
}

#[derive(Args)]
pub(crate) struct OnOptions {
    #[command(flatten)]
    pub(crate) cluster: NameOptions,
    /// Set an environment variable for this command, as for `ferry run`; repeatable
    #[arg(long, value_name = "KEY=VALUE")]
    #[arg(value_parser = OsStringValueParser::new().try_map(values::variable))]
    pub(crate) env: Vec<Variable>,
    /// The guest, such as guest1 or 1
    #[arg(value_parser = values::guest)]
    pub(crate) guest: usize,
    /// The command to run as root, in the current directory if that is shared [default: a shell]
    #[arg(last = true)]
    pub(crate) command: Vec<OsString>,
}

/// One `--on GUEST SCRIPT`.
struct GuestScript<'a> {
    guest_number: usize,
    script: &'a OsString,
}

fn shell_command(script: impl Into<OsString>) -> Vec<OsString> {
    vec!["/bin/sh".into(), "-c".into(), script.into()]
}

/// Returns the command that starts an interactive shell in a guest.
pub(crate) fn interactive_shell() -> Vec<OsString> {
    shell_command(wire::SHELL)
}

impl RunOptions {
    /// Parses the values of `--on`, which clap gives as one flat list.
    fn guest_scripts(&self) -> Result<Vec<GuestScript<'_>>, String> {
        let mut scripts = Vec::new();
        for pair in self.on.chunks_exact(2) {
            let guest_number = values::guest(&pair[0].to_string_lossy())
                .map_err(|error| format!("--on: {error}"))?;
            scripts.push(GuestScript {
                guest_number,
                script: &pair[1],
            });
        }
        Ok(scripts)
    }

    /// Returns whether the user has given no command, and so gets a shell in the first guest.
    pub(crate) fn is_interactive(&self) -> bool {
        self.command.is_empty() && self.on.is_empty()
    }

    /// Returns the command of the guest at `index`, or `None` if that guest runs none.
    pub(crate) fn command(&self, index: usize) -> Option<Vec<OsString>> {
        let number = self.guests.cluster.guest_number(index);
        let scripts = self.guest_scripts().ok()?;
        if let Some(on) = scripts.iter().find(|on| on.guest_number == number) {
            Some(shell_command(on.script))
        } else if !self.command.is_empty() {
            Some(self.command.clone())
        } else if self.is_interactive() && index == 0 {
            Some(interactive_shell())
        } else {
            None
        }
    }

    /// Fills in what follows from `--on` and `--check`, and rejects options that contradict each
    /// other.
    pub(super) fn validate(&mut self) -> Result<(), String> {
        let scripts = self.guest_scripts()?;
        let mut numbers: Vec<usize> = scripts.iter().map(|on| on.guest_number).collect();
        numbers.sort_unstable();
        if let Some(&highest) = numbers.last() {
            self.guests.cluster.grow_to_include(highest);
        }
        let existing = self.guests.cluster.guest_numbers();
        if let Some(number) = numbers.iter().find(|number| !existing.contains(number)) {
            return Err(format!("--on: the run has no guest{number}"));
        }
        if let Some(pair) = numbers.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(format!("--on: guest{} is given twice", pair[0]));
        }
        if self.repeat > 1 && self.is_interactive() {
            return Err("--repeat needs a command".into());
        }
        self.guests.model.set_checks(&self.check)?;
        self.guests.validate()
    }
}

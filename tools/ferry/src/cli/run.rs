// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The options that say what runs in the guests: those of `ferry run`, `up`, `on` and `down`.

use super::{
    GuestOptions,
    values::{Variable, cluster_name, count, duration, guest, report, variable},
};
use crate::suppressions::Suppressions;
use clap::{
    Args,
    builder::{OsStringValueParser, TypedValueParser},
};
use ferry_protocol::wire;
use std::{ffi::OsString, path::PathBuf, time::Duration};

const MAX_REPEATS: u64 = 10_000;

#[derive(Args)]
pub(crate) struct RunOptions {
    #[command(flatten)]
    pub(crate) guests: GuestOptions,
    /// Fail the run if it takes longer, boot included: seconds, or a time such as 5m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) timeout: Option<Duration>,
    /// A shell command for one guest, in place of COMMAND; repeatable
    #[arg(long, num_args = 2, value_names = ["GUEST", "SCRIPT"])]
    on: Vec<OsString>,
    /// Begin each line of output with its guest's name
    #[arg(long)]
    pub(crate) prefix: bool,
    /// End the run as soon as the command has failed in one guest
    #[arg(long)]
    pub(crate) fail_fast: bool,
    /// Run the command N times in one boot, each under the next seed
    #[arg(long, value_name = "N", default_value = "1", value_parser = count(MAX_REPEATS))]
    pub(crate) repeat: usize,
    /// Write the results as JSON or as JUnit XML; repeatable
    #[arg(long = "report", value_name = "FILE.json|FILE.xml", value_parser = report)]
    pub(crate) reports: Vec<(PathBuf, super::Format)>,
    /// Find the programs' RDMA mistakes, of all kinds or of these; 'help' lists them
    #[arg(long, value_name = "KIND,...", num_args = 0..=1, require_equals = true)]
    #[arg(value_delimiter = ',', default_missing_value = "all")]
    check: Vec<String>,
    /// Leave out the findings that FILE names, as KIND:PATTERN on each line; repeatable
    #[arg(long = "suppress", value_name = "FILE", requires = "check", value_parser = Suppressions::read)]
    pub(crate) suppressions: Vec<Suppressions>,
    /// Runs as root in every guest, with FERRY_RANK, FERRY_GUESTS and FERRY_SEED set
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct NameOptions {
    /// Which cluster, if there are to be several
    #[arg(long, default_value = "default", value_parser = cluster_name)]
    pub(crate) name: String,
}

#[derive(Args)]
pub(crate) struct UpOptions {
    #[command(flatten)]
    pub(crate) guests: GuestOptions,
    #[command(flatten)]
    pub(crate) cluster: NameOptions,
    /// End the cluster once no `ferry on` has run for so long
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = duration)]
    pub(crate) idle: Duration,
    /// Be the cluster's process. Standard input is a socket to the `ferry up` that waits for it.
    #[arg(long, hide = true)]
    pub(crate) serve: bool,
}

#[derive(Args)]
pub(crate) struct OnOptions {
    #[command(flatten)]
    pub(crate) cluster: NameOptions,
    /// Set a variable for this command, as for `ferry run`; repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = OsStringValueParser::new().try_map(variable))]
    pub(crate) env: Vec<Variable>,
    /// Such as guest1, or 1
    #[arg(value_parser = guest)]
    pub(crate) guest: usize,
    /// Runs as root, in the current directory if that is shared [default: a shell]
    #[arg(last = true)]
    pub(crate) command: Vec<OsString>,
}

fn script(text: impl Into<OsString>) -> Vec<OsString> {
    vec!["/bin/sh".into(), "-c".into(), text.into()]
}

/// The command that is an interactive shell.
pub(crate) fn shell() -> Vec<OsString> {
    script(wire::SHELL)
}

impl RunOptions {
    /// Each `--on`, with its guest's number.
    fn scripts(&self) -> Result<Vec<(usize, &OsString)>, String> {
        let each = |pair: &'_ [OsString]| guest(&pair[0].to_string_lossy());
        let numbers = self
            .on
            .chunks_exact(2)
            .map(each)
            .collect::<Result<Vec<_>, _>>();
        let numbers = numbers.map_err(|why| format!("--on: {why}"))?;
        Ok(numbers
            .into_iter()
            .zip(self.on.iter().skip(1).step_by(2))
            .collect())
    }

    pub(crate) fn is_shell(&self) -> bool {
        self.command.is_empty() && self.on.is_empty()
    }

    /// What a guest runs, if anything.
    pub(crate) fn command(&self, index: usize) -> Option<Vec<OsString>> {
        let (number, scripts) = (self.guests.cluster.number(index), self.scripts().ok()?);
        match scripts.into_iter().find(|&(guest, _)| guest == number) {
            Some((_, text)) => Some(script(text)),
            None if self.is_shell() => (index == 0).then(shell),
            None => Some(self.command.clone()).filter(|command| !command.is_empty()),
        }
    }

    pub(super) fn check(&mut self) -> Result<(), String> {
        let mut numbers = Vec::from_iter(self.scripts()?.into_iter().map(|(guest, _)| guest));
        numbers.sort_unstable();
        numbers
            .last()
            .into_iter()
            .for_each(|&last| self.guests.cluster.reach(last));
        let known = self.guests.cluster.numbers();
        if let Some(number) = numbers.iter().find(|number| !known.contains(number)) {
            return Err(format!("--on: the run has no guest{number}"));
        } else if let Some(pair) = numbers.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(format!("--on: guest{} is given twice", pair[0]));
        } else if self.repeat > 1 && self.is_shell() {
            return Err("--repeat needs a command".into());
        }
        self.guests.model.set_checks(&self.check)?;
        self.guests.check()
    }
}

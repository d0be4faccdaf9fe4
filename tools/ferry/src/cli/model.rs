// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The options of the emulated device.

use super::{
    ClusterOptions,
    values::{profile, setting},
};
use crate::checks;
use clap::{Args, ValueEnum};
use ferry_device::{Check, Config, Fault, Model, Profile};
use std::{io::Write, path::PathBuf};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Doorbell {
    /// poll, unless --check or a limit on batches needs each doorbell seen
    Auto,
    /// Each doorbell is a message from QEMU
    Trap,
    /// The device watches busy queues in shared memory
    Poll,
}

#[derive(Args)]
pub(crate) struct ModelOptions {
    /// How the device learns of posted work [default: auto]
    #[arg(long, ignore_case = true)]
    pub(super) doorbell: Option<Doorbell>,
    /// The generation of EFA: efa0, efa1, efa2 or efa3 [default: efa2]
    #[arg(long, value_name = "NAME", value_parser = profile)]
    pub(super) profile: Option<Profile>,
    /// Change a limit, capability or identity of the device; 'help' lists the keys
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    pub(super) set: Vec<String>,
    /// Inject a fault; 'help' lists them
    #[arg(long, value_name = "SPEC")]
    pub(crate) fault: Vec<String>,
    /// Decides the order of deliveries and the chances of faults [default: random]
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<u64>,
    /// Write decoded admin commands, work requests and completions to FILE
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,
    /// Those of `ferry run --check`.
    #[arg(skip)]
    pub(crate) checks: Vec<Check>,
}

/// Prints `text` and ends the program if one of `words` is `help`.
pub(super) fn offer_help(words: &[String], text: impl Fn() -> String) {
    if words.iter().any(|word| word.eq_ignore_ascii_case("help")) {
        let _ = std::io::stdout().write_all(text().as_bytes());
        std::process::exit(0);
    }
}

impl ModelOptions {
    /// Whether the doorbells of a device with `config` are polled.
    pub(crate) fn polls(&self, config: &Config) -> bool {
        match self.doorbell.unwrap_or(Doorbell::Auto) {
            Doorbell::Auto => self.checks.is_empty() && !config.limits_batches(),
            chosen => chosen == Doorbell::Poll,
        }
    }

    /// Takes the words of `--check`.
    pub(super) fn set_checks(&mut self, words: &[String]) -> Result<(), String> {
        offer_help(words, checks::help);
        for word in words {
            self.checks
                .extend(checks::kinds(word).map_err(|why| format!("--check: {why}"))?);
        }
        match !self.checks.is_empty() && self.doorbell == Some(Doorbell::Poll) {
            true => Err(
                "--check needs to see each doorbell, so it cannot go with --doorbell poll".into(),
            ),
            false => Ok(()),
        }
    }

    /// The profile's settings, and on top of those the user's.
    pub(crate) fn settings(&self) -> Vec<&str> {
        let mut all: Vec<&str> = self
            .profile
            .into_iter()
            .flat_map(Profile::settings)
            .collect();
        all.extend(
            self.set
                .iter()
                .map(String::as_str)
                .filter(|&word| word != "help"),
        );
        all
    }

    /// The settings and the faults, checked together with `cluster`.
    pub(crate) fn parse(&self, cluster: &ClusterOptions) -> Result<(Config, Vec<Fault>), String> {
        let model = cluster
            .model()
            .ok_or("--device: only efa and roce are emulated")?;
        if self.profile.is_some() && model != Model::Efa {
            return Err("--profile is only for --device efa".into());
        }
        offer_help(&self.fault, Fault::help);
        let config = Config::new(model, &self.settings()).map_err(|why| format!("--set: {why}"))?;
        offer_help(&self.set, || config.clone().help());
        let faults = self
            .fault
            .iter()
            .map(|spec| Fault::parse(spec, cluster.numbers())?.check_nics(cluster.nics));
        let faults: Vec<_> = faults
            .collect::<Result<_, _>>()
            .map_err(|why| format!("--fault: {why}"))?;
        cluster.check(&faults).map(|()| (config, faults))
    }
}

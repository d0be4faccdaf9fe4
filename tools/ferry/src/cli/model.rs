// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The options of the emulated device: its limits and capabilities, faults to inject, and tracing.

use super::{cluster::ClusterOptions, values};
use crate::checks;
use clap::{Args, ValueEnum};
use ferry_device::{Check, Config, Fault, Model, Profile};
use std::{
    io::{self, Write},
    path::PathBuf,
    process,
};

/// How the emulated device notices that a program has posted WRs.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Doorbell {
    /// poll, unless --check or a limit on the WRs per doorbell needs to see each doorbell write
    Auto,
    /// QEMU traps each doorbell write and forwards it to the device
    Trap,
    /// The device polls busy queues in shared memory
    Poll,
}

#[derive(Args)]
pub(crate) struct ModelOptions {
    /// How the device notices posted work requests [default: auto]
    #[arg(long, ignore_case = true)]
    pub(super) doorbell: Option<Doorbell>,
    /// The generation of EFA to emulate: efa0, efa1, efa2 or efa3 [default: efa2]
    #[arg(long, value_name = "NAME", value_parser = values::profile)]
    pub(super) profile: Option<Profile>,
    /// Change a limit, capability or ID of the device; 'help' lists the keys; repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::setting)]
    pub(super) set: Vec<String>,
    /// Inject a fault, as KIND[,KEY=VALUE...]; 'help' lists the kinds; repeatable
    #[arg(long, value_name = "SPEC")]
    pub(crate) fault: Vec<String>,
    /// The random seed for the order of delivery and for probabilistic faults [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Write decoded admin commands, work requests and completions to FILE
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,
    /// The kinds of `ferry run --check`, which [`Self::set_checks`] fills in.
    #[arg(skip)]
    pub(crate) checks: Vec<Check>,
}

/// The parsed form of `--profile`, `--set` and `--fault`.
pub(crate) struct ModelSetup {
    pub(crate) config: Config,
    /// In the order of [`ModelOptions::fault`].
    pub(crate) faults: Vec<Fault>,
}

/// If one of an option's `values` is `help`, prints the help text and exits the process.
pub(super) fn exit_if_help_requested(values: &[String], help: impl Fn() -> String) {
    if values.iter().any(|text| text.eq_ignore_ascii_case("help")) {
        let _ = io::stdout().write_all(help().as_bytes());
        process::exit(0);
    }
}

impl ModelOptions {
    /// Returns the value of `--seed`, or else a new random seed that is short enough to type.
    pub(crate) fn choose_seed(&self) -> u64 {
        self.seed.unwrap_or_else(|| fastrand::u32(..).into())
    }

    /// Returns whether a device with `config` polls its queues, rather than wait for doorbells.
    pub(crate) fn polls(&self, config: &Config) -> bool {
        match self.doorbell.unwrap_or(Doorbell::Auto) {
            Doorbell::Auto => self.checks.is_empty() && !config.limits_batches(),
            Doorbell::Trap => false,
            Doorbell::Poll => true,
        }
    }

    /// Parses the values of `--check` into [`Self::checks`].
    pub(super) fn set_checks(&mut self, names: &[String]) -> Result<(), String> {
        exit_if_help_requested(names, checks::help);
        for name in names {
            let kinds = checks::parse_kinds(name).map_err(|error| format!("--check: {error}"))?;
            self.checks.extend(kinds);
        }
        if !self.checks.is_empty() && self.doorbell == Some(Doorbell::Poll) {
            return Err(
                "--check needs to see each doorbell, so it cannot go with --doorbell poll".into(),
            );
        }
        Ok(())
    }

    /// Returns the device's settings as `KEY=VALUE`: first those of `--profile`, then those of
    /// `--set`, which override them.
    pub(crate) fn settings(&self) -> Vec<&str> {
        let mut settings: Vec<&str> = Vec::new();
        if let Some(profile) = self.profile {
            for setting in profile.settings() {
                settings.push(setting);
            }
        }
        for setting in &self.set {
            // `--set help` asks for the list of keys, and is no setting.
            if setting != "help" {
                settings.push(setting);
            }
        }
        settings
    }

    /// Parses the settings and the faults, and validates them together with `cluster`.
    pub(crate) fn resolve(&self, cluster: &ClusterOptions) -> Result<ModelSetup, String> {
        let Some(model) = cluster.model() else {
            return Err("--device: only efa and roce are emulated".into());
        };
        if self.profile.is_some() && model != Model::Efa {
            return Err("--profile is only for --device efa".into());
        }
        exit_if_help_requested(&self.fault, Fault::help);
        let config =
            Config::new(model, &self.settings()).map_err(|error| format!("--set: {error}"))?;
        // This help shows the values that the other settings have given.
        exit_if_help_requested(&self.set, || config.clone().help());

        let mut faults = Vec::new();
        for spec in &self.fault {
            let fault = Fault::parse(spec, cluster.guest_numbers())
                .and_then(|fault| fault.check_nics(cluster.nics))
                .map_err(|error| format!("--fault: {error}"))?;
            faults.push(fault);
        }
        cluster.validate(&faults)?;
        Ok(ModelSetup { config, faults })
    }
}
